"""The two passes of attention, whose memory grows with the tokens and not with their square.

A tile of queries is part of one long sequence, or several whole short ones. It visits only the tiles of keys that
belong to those sequences, and keeps a running softmax. A small batch is one tile, with no loop. The backward pass
computes the weights again from each query's saved normaliser. Tiles are gathered straight from the distinct rows, and
gradients are scattered straight back, so queries, keys and values never exist for every token.

Where order plays a part, a sequence's queries stand for its last keys, so the distance of two tokens is that of their
rows among the keys. A window narrows the keys that a tile visits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Size, ceil_div, iota, is_static, keep_rows, once, take_rows, vary, with_derivatives
from fnets.ops._kernels.closures import Closure, add_gradients, pull_back
from fnets.ops._kernels.dropout import surviving_pairs
from fnets.ops._kernels.finite import Side, finite_part, spoiled_tangents

_keep = lax.optimization_barrier
_LOWEST = -1e30


@dataclasses.dataclass(frozen=True)
class Options:
    query_tile: Size
    key_tile: Size
    causal: bool
    window: int | None
    dropout: float
    heads: int
    scale: float  # Of the queries.
    dtype: Any
    product_dtype: Any  # Of the operands of matrix products. They are summed in `dtype`.
    is_whole: bool = False  # One tile holds all the queries, and one all the keys.

    def product(self, axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
        a = a.astype(self.product_dtype)
        b = b.astype(self.product_dtype)
        return jnp.einsum(axes, a, b, preferred_element_type=self.dtype)

    def queries(self, table: jax.Array, index: jax.Array) -> jax.Array:
        return _gather(table, index) * self.scale

    def scores(self, a: jax.Array, b: jax.Array, w: jax.Array | None = None) -> jax.Array:
        """`[heads, m, n]`, from `a[heads, m, size]` and `b[heads, n, size]`."""
        if w is None:
            return self.product("hmd,hnd->hmn", a, b)
        return jnp.einsum("hmnd,hd->hmn", jnp.tanh(a[:, :, None] + b[:, None]), w)

    def weighted(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        """`[heads, m, size]`, from `weights[heads, m, n]` and `rows[heads, n, size]`."""
        return self.product("hmn,hnd->hmd", weights, rows)


class Operands(NamedTuple):
    """All that has a gradient. The first three are tables `[rows, heads, size]`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    w: jax.Array | None
    bias: jax.Array | None
    score_mod: Closure | None


class Layout(NamedTuple):
    """Arrays by token are a tile longer than the tokens, so that any tile can be sliced from them."""

    query_offsets: jax.Array
    key_offsets: jax.Array
    query_owner: jax.Array
    key_owner: jax.Array
    query_index: jax.Array
    key_index: jax.Array
    value_index: jax.Array
    log_count: jax.Array | None  # For each key.
    query_place: jax.Array | None  # For each query, its row among the keys. With None, that is its own row.
    sound: jax.Array  # For each query: whether all that its sequence holds is finite.
    key: jax.Array | None


def _slice(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def _rows_of_heads(table: jax.Array, index: jax.Array) -> jax.Array:
    """Where these rows of `table[rows, heads, size]` lie when it is laid flat, head by head. It saves a transpose."""
    return (index[None] * table.shape[1] + iota(table.shape[1])[:, None]).reshape(-1)


def _gather(table: jax.Array, index: jax.Array) -> jax.Array:
    """`[heads, rows, size]`, without NaN or infinity."""
    _, heads, size = table.shape
    return finite_part(take_rows(table.reshape(-1, size), _rows_of_heads(table, index)).reshape(heads, -1, size))


def _scatter(total: jax.Array, index: jax.Array, wanted: jax.Array, tile: jax.Array) -> jax.Array:
    flat = total.reshape(-1, total.shape[2])
    at = jnp.where(jnp.tile(wanted, total.shape[1]), _rows_of_heads(total, index), -1)
    flat = flat.at[at].add(tile.reshape(-1, tile.shape[2]), mode="drop", wrap_negative_indices=False)
    return flat.reshape(total.shape)


def _distances(options: Options, layout: Layout, start: jax.Array, at: jax.Array) -> jax.Array:
    """`[queries, keys]`: how many positions each key of a tile comes after each query."""
    if layout.query_place is None:
        places = start + iota(options.query_tile)
    else:
        places = _slice(layout.query_place, start, options.query_tile)
    return (at + iota(options.key_tile))[None] - places[:, None]


def _positions(options: Options, layout: Layout, start: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions in their sequences of a tile's queries, `[1, queries, 1]`, and of its keys, `[1, 1, keys]`."""
    owner = _slice(layout.query_owner, start, options.query_tile)
    if layout.query_place is None:
        of_queries = start + iota(options.query_tile) - take_rows(layout.query_offsets, owner)
    else:
        of_queries = _slice(layout.query_place, start, options.query_tile) - take_rows(layout.key_offsets, owner)
    first_keys = take_rows(layout.key_offsets, _slice(layout.key_owner, at, options.key_tile))
    of_keys = at + iota(options.key_tile) - first_keys
    return of_queries[None, :, None], of_keys[None, None]


def _place_of(layout: Layout, query: jax.Array) -> jax.Array:
    if layout.query_place is None:
        return query
    return layout.query_place[query]


def _bias_of_tile(options: Options, layout: Layout, bias: jax.Array, start: jax.Array, at: jax.Array) -> jax.Array:
    """`[heads, queries, keys]`. Each row is the one above it moved on by one, so a reshape does what a gather would."""
    heads = bias.shape[0]
    reach = bias.shape[1] // 2
    rows = options.query_tile
    columns = options.key_tile
    # The rows of several sequences may not follow each other, and JAX cannot bound the slice below for open sizes.
    if layout.query_place is not None or not is_static(rows, columns):
        distances = _distances(options, layout, start, at)
        return jnp.moveaxis(take_rows(bias.T, jnp.clip(distances, -reach, reach) + reach), 2, 0)
    distances = at - start - (rows - 1) + iota(rows + columns)
    line = take_rows(bias.T, jnp.clip(distances, -reach, reach) + reach).T
    skewed = lax.slice_in_dim(jnp.tile(line, (1, rows)), rows - 1, rows - 1 + rows * (rows + columns - 1), axis=1)
    return lax.slice_in_dim(skewed.reshape(heads, rows, rows + columns - 1), 0, columns, axis=2)


class _Pairs(NamedTuple):
    """What holds for the pairs of a tile. Each array broadcasts to `[heads, queries, keys]`, or to its transpose."""

    allowed: jax.Array
    added: jax.Array | None  # To the scores: the log of a key's count, or the bias of a distance.
    dropout: jax.Array | None  # Zero, or what makes up for the weights that are dropped.
    positions: tuple[jax.Array, jax.Array] | None  # Of the query and of the key, for a `score_mod`.

    def modified(self, scores: jax.Array, score_mod: Closure | None) -> jax.Array:
        if self.added is not None:
            scores += self.added
        if score_mod is None or self.positions is None:
            return scores
        # On a pair from two sequences, the function might have NaN for a gradient.
        query, key = (jnp.where(self.allowed, position, 0)[0] for position in self.positions)
        for_a_row = jax.vmap(score_mod, (1, 0, 0), 1)
        return jax.vmap(for_a_row, (1, 0, 0), 1)(jnp.where(self.allowed, scores, 0), query, key)

    def drop(self, weights: jax.Array) -> jax.Array:
        if self.dropout is None:
            return weights
        return weights * self.dropout


def _over_keys(
    options: Options, layout: Layout, operands: Operands, start: jax.Array, end: jax.Array, visit: Any, carry: Any
) -> Any:
    """Call `visit(at, pairs, carry)` for each tile of keys of these queries."""
    query = start + iota(options.query_tile)
    owner = jnp.where(query < end, _slice(layout.query_owner, start, options.query_tile), -1)
    first = layout.key_offsets[layout.query_owner[start]]
    last = layout.key_offsets[layout.query_owner[end - 1] + 1]
    if options.causal:
        last = jnp.minimum(last, _place_of(layout, end - 1) + 1)
    if options.window is not None:
        first = jnp.maximum(first, _place_of(layout, start) - options.window)
        last = jnp.minimum(last, _place_of(layout, end - 1) + 1 + options.window)

    def step(at: jax.Array, carry: Any) -> Any:
        allowed = owner[:, None] == _slice(layout.key_owner, at, options.key_tile)[None]
        distance = _distances(options, layout, start, at)
        if options.causal:
            allowed &= distance <= 0
        if options.window is not None:
            allowed &= jnp.abs(distance) <= options.window
        pairs = _Pairs(allowed[None], None, None, None)
        if layout.log_count is not None:
            pairs = pairs._replace(added=_slice(layout.log_count, at, options.key_tile)[None, None])
        if operands.bias is not None:
            pairs = pairs._replace(added=_bias_of_tile(options, layout, operands.bias, start, at))
        if operands.score_mod is not None:
            pairs = pairs._replace(positions=_positions(options, layout, start, at))
        if layout.key is not None:
            kept = surviving_pairs(layout.key, options.dropout, (options.heads, *allowed.shape), start, at)
            pairs = pairs._replace(dropout=kept.astype(options.dtype) / (1 - options.dropout))
        return visit(at, pairs, carry)

    if options.is_whole:
        return step(jnp.int32(0), carry)
    tiles = ceil_div(last - first, options.key_tile)
    return lax.fori_loop(jnp.int32(0), tiles, lambda n, x: step(first + n * options.key_tile, x), vary(carry, layout))


def _over_queries(options: Options, layout: Layout, visit: Callable[..., Any], carry: Any) -> Any:
    """Call `visit(start, end, carry)` for each tile of queries, in order."""
    offsets = layout.query_offsets
    size = options.query_tile
    if options.is_whole:
        return visit(jnp.int32(0), offsets[-1], carry)

    def step(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        start, carry = state
        sequence = layout.query_owner[start]
        whole = (start == offsets[sequence]) & (offsets[sequence + 1] <= start + size)
        end = jnp.where(
            whole, offsets[layout.query_owner[start + size]], jnp.minimum(start + size, offsets[sequence + 1])
        )
        return end, visit(start, end, carry)

    return lax.while_loop(lambda state: state[0] < offsets[-1], step, vary((jnp.int32(0), carry), layout))[1]


class _Normalisers(NamedTuple):
    """`[queries, heads]` each. Their sum would lose the second part where a mask adds a large number to all scores."""

    top: jax.Array
    log_total: jax.Array


def _zeros_by_query(operands: Operands, layout: Layout) -> jax.Array:
    """Their tangent is NaN in each sequence from whose tangents the tiles leave something out."""
    of_queries = spoiled_tangents(Side(layout.query_offsets, (layout.query_index,)), [operands.q])
    keys = Side(layout.key_offsets, (layout.key_index, layout.value_index))
    by_sequence = of_queries + spoiled_tangents(keys, [operands.k, operands.v])
    is_real = iota(layout.query_owner.shape[0]) < layout.query_offsets[-1]
    return keep_rows(is_real, take_rows(by_sequence, layout.query_owner))


def _forward(options: Options, operands: Operands, layout: Layout, save: bool) -> tuple[jax.Array, _Normalisers]:
    q, k, v, w, _, score_mod = operands
    _, heads, size = v.shape
    zeros_by_query = _zeros_by_query(operands, layout)

    def attend(start: jax.Array, end: jax.Array, buffers: Any) -> Any:
        queries = options.queries(q, _slice(layout.query_index, start, options.query_tile))

        def visit(at: jax.Array, pairs: _Pairs, carry: Any) -> Any:
            out, top, total = carry
            keys = _gather(k, _slice(layout.key_index, at, options.key_tile))
            values = _gather(v, _slice(layout.value_index, at, options.key_tile))
            scores = jnp.where(pairs.allowed, pairs.modified(options.scores(queries, keys, w), score_mod), -jnp.inf)
            # In a whole tile XLA would work the mask out again beside each exponential, one entry at a time.
            scores = once(scores) if options.is_whole else _keep(scores)
            new_top = _keep(jnp.maximum(top, lax.stop_gradient(scores).max(2)))
            weights, shrink = _keep((jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)))
            return (
                out * shrink[..., None] + options.weighted(pairs.drop(weights), values),
                new_top,
                total * shrink + weights.sum(2),
            )

        zeros = jnp.zeros((heads, options.query_tile), q.dtype)
        carry = (jnp.zeros((heads, options.query_tile, size), q.dtype), zeros + _LOWEST, zeros)
        out, top, total = _over_keys(options, layout, operands, start, end, visit, carry)
        total = jnp.where(total == 0, 1, total) + _slice(zeros_by_query, start, options.query_tile)[None]
        sound = _slice(layout.sound, start, options.query_tile)
        out = keep_rows(sound, (out / total[..., None]).swapaxes(0, 1), jnp.nan)
        tiles = (out, _Normalisers(top.T, jnp.log(total).T))
        return jax.tree.map(
            lambda buffer, tile: lax.dynamic_update_slice_in_dim(buffer, tile, start, 0), buffers, tiles
        )

    rows = layout.query_index.shape[0]
    zeros = jnp.zeros((rows, heads), q.dtype)
    buffers = (jnp.zeros((rows, heads, size), q.dtype), _Normalisers(zeros, zeros))
    return _over_queries(options, layout, attend, buffers)


def _backward(
    options: Options, inputs: tuple[Operands, Layout], out: jax.Array, normalisers: _Normalisers, d_out: jax.Array
) -> tuple[Operands, None]:
    operands, layout = inputs
    q, k, v, w, bias, score_mod = operands

    def attend(start: jax.Array, end: jax.Array, totals: Operands) -> Operands:
        index = _slice(layout.query_index, start, options.query_tile)
        wanted = start + iota(options.query_tile) < end
        queries = options.queries(q, index)
        wanted &= _slice(layout.sound, start, options.query_tile)
        tile, d_tile = (keep_rows(wanted, _slice(x, start, options.query_tile)) for x in (out, d_out))
        mean = _keep((tile * d_tile).sum(2).T[:, None])
        # A weight of zero would not keep one sequence's NaN from the others' values. Its own get it back from the keys.
        d_finite = _keep(finite_part(d_tile.swapaxes(0, 1)))
        top, log_total = _keep([_slice(part, start, options.query_tile).T[:, None] for part in normalisers])

        def visit(at: jax.Array, pairs: _Pairs, totals: Operands) -> Operands:
            # With the keys first, only one of the five products needs a tile transposed.
            d_queries, d_k, d_v, d_w, d_bias, d_mod = totals
            pairs = jax.tree.map(lambda x: x.swapaxes(1, 2), pairs)
            key_index, value_index = (_slice(a, at, options.key_tile) for a in (layout.key_index, layout.value_index))
            keys = _gather(k, key_index)
            values = _gather(v, value_index)
            scores = options.scores(keys, queries, w)
            weights = _keep(jnp.where(pairs.allowed, jnp.exp(pairs.modified(scores, score_mod) - top - log_total), 0))
            d_scores = _keep(
                jnp.where(pairs.allowed, weights * (pairs.drop(options.scores(values, d_finite)) - mean), 0)
            )
            if score_mod is not None:
                d_scores, d_tile_mod = pull_back(lambda point: pairs.modified(*point), (scores, score_mod), d_scores)
                d_mod = add_gradients(d_mod, d_tile_mod)
            if w is None:
                d_keys = options.weighted(d_scores, queries)
                d_these = options.weighted(_keep(d_scores.swapaxes(1, 2)), keys)
            else:
                d_keys, d_these, d_scorer = jax.vjp(options.scores, keys, queries, w)[1](d_scores)
                d_w += d_scorer
            if bias is not None:
                bias_of_tile = functools.partial(_bias_of_tile, options, layout, start=start, at=at)
                d_bias += pull_back(bias_of_tile, bias, d_scores.swapaxes(1, 2))
            used = pairs.allowed[0].any(1)
            d_k = _scatter(d_k, key_index, used, d_keys)
            d_values = options.weighted(pairs.drop(weights), d_finite) + 0 * d_keys[..., :1]
            d_v = _scatter(d_v, value_index, used, d_values)
            return Operands(d_queries + d_these, d_k, d_v, d_w, d_bias, d_mod)

        sums = _over_keys(options, layout, operands, start, end, visit, totals._replace(q=jnp.zeros_like(queries)))
        return sums._replace(q=_scatter(totals.q, index, wanted, sums.q * options.scale))

    return _over_queries(options, layout, attend, jax.tree.map(jnp.zeros_like, operands)), None


def attend_in_tiles(options: Options, operands: Operands, layout: Layout) -> jax.Array:
    """`[queries, heads, size]`, with a row for each entry of `layout.query_index`."""
    forward = functools.partial(_forward, options)
    backward = functools.partial(_backward, options)
    return with_derivatives(forward, backward, operands, layout)
