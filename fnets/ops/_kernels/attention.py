"""The attention kernel: memory grows with the tokens, not with their square.

A tile of queries is part of one long sequence, or several whole short ones. It visits only the tiles of keys that
belong to those sequences, and keeps a running softmax. A small batch is one tile, with no loop. The backward pass
computes the weights again from each query's saved normaliser. Tiles are gathered straight from the distinct rows, and
gradients are scattered straight back, so queries, keys and values never exist for every token.

Where order plays no part, a word that a sequence repeats asks its query once, and is one key whose weight is multiplied
by its count. That leaves a quarter of the pairs in IMDB's reviews. Where it does, a sequence's queries stand for its
last keys, so the distance of two tokens is that of their rows among the keys. A window narrows the keys that a tile
visits.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Size,
    ceil_div,
    dictionary,
    iota,
    is_static,
    keep_rows,
    once,
    owners,
    resize,
    take_rows,
    unstable,
    vary,
)
from fnets.ops._kernels.dropout import surviving_pairs
from fnets.ops._kernels.tuning import Tuning, by_tokens
from fnets.runtime import offsets_of

_keep = lax.optimization_barrier
_LOWEST = -1e30
_ADDITIVE_TILE = 4  # How many times shorter it is, since it has one more axis.


@dataclasses.dataclass(frozen=True)
class _Options:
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


class _Tokens(NamedTuple):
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
    """`[heads, rows, size]`, without NaN or infinity. Sequences share tiles, and a weight of zero stops neither."""
    _, heads, size = table.shape
    tile = take_rows(table.reshape(-1, size), _rows_of_heads(table, index)).reshape(heads, -1, size)
    return jnp.where(jnp.isfinite(tile), tile, 0)


def _scatter(total: jax.Array, index: jax.Array, wanted: jax.Array, tile: jax.Array) -> jax.Array:
    flat = total.reshape(-1, total.shape[2])
    at = jnp.where(jnp.tile(wanted, total.shape[1]), _rows_of_heads(total, index), -1)
    return (
        flat.at[at].add(tile.reshape(-1, tile.shape[2]), mode="drop", wrap_negative_indices=False).reshape(total.shape)
    )


def _distances(options: _Options, layout: _Tokens, start: jax.Array, at: jax.Array) -> jax.Array:
    """`[queries, keys]`: how many positions each key of a tile comes after each query."""
    if layout.query_place is None:
        places = start + iota(options.query_tile)
    else:
        places = _slice(layout.query_place, start, options.query_tile)
    return (at + iota(options.key_tile))[None] - places[:, None]


def _place_of(layout: _Tokens, query: jax.Array) -> jax.Array:
    if layout.query_place is None:
        return query
    return layout.query_place[query]


def _bias_of_tile(options: _Options, layout: _Tokens, bias: jax.Array, start: jax.Array, at: jax.Array) -> jax.Array:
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

    def biased(self, scores: jax.Array) -> jax.Array:
        if self.added is None:
            return scores
        return scores + self.added

    def drop(self, weights: jax.Array) -> jax.Array:
        if self.dropout is None:
            return weights
        return weights * self.dropout


def _over_keys(
    options: _Options, layout: _Tokens, bias: Any, start: jax.Array, end: jax.Array, visit: Any, carry: Any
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
        pairs = _Pairs(allowed[None], None, None)
        if layout.log_count is not None:
            pairs = pairs._replace(added=_slice(layout.log_count, at, options.key_tile)[None, None])
        if bias is not None:
            pairs = pairs._replace(added=_bias_of_tile(options, layout, bias, start, at))
        if layout.key is not None:
            kept = surviving_pairs(layout.key, options.dropout, (options.heads, *allowed.shape), start, at)
            pairs = pairs._replace(dropout=kept.astype(options.dtype) / (1 - options.dropout))
        return visit(at, pairs, carry)

    if options.is_whole:
        return step(jnp.int32(0), carry)
    tiles = ceil_div(last - first, options.key_tile)
    return lax.fori_loop(jnp.int32(0), tiles, lambda n, x: step(first + n * options.key_tile, x), vary(carry, layout))


def _over_queries(options: _Options, layout: _Tokens, visit: Callable[..., Any], carry: Any) -> Any:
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


def _forward(
    options: _Options, q: Any, k: Any, v: Any, w: Any, bias: Any, layout: _Tokens
) -> tuple[jax.Array, jax.Array]:
    _, heads, size = v.shape

    def attend(start: jax.Array, end: jax.Array, buffers: tuple[jax.Array, jax.Array]) -> Any:
        queries = options.queries(q, _slice(layout.query_index, start, options.query_tile))

        def visit(at: jax.Array, pairs: _Pairs, carry: Any) -> Any:
            out, top, total = carry
            keys = _gather(k, _slice(layout.key_index, at, options.key_tile))
            values = _gather(v, _slice(layout.value_index, at, options.key_tile))
            scores = jnp.where(pairs.allowed, pairs.biased(options.scores(queries, keys, w)), -jnp.inf)
            # In a whole tile XLA would work the mask out again beside each exponential, one entry at a time.
            scores = once(scores) if options.is_whole else _keep(scores)
            new_top = _keep(jnp.maximum(top, scores.max(2)))
            weights, shrink = _keep((jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)))
            return (
                out * shrink[..., None] + options.weighted(pairs.drop(weights), values),
                new_top,
                total * shrink + weights.sum(2),
            )

        zeros = jnp.zeros((heads, options.query_tile), q.dtype)
        carry = (jnp.zeros((heads, options.query_tile, size), q.dtype), zeros + _LOWEST, zeros)
        out, top, total = _over_keys(options, layout, bias, start, end, visit, carry)
        total = jnp.where(total == 0, 1, total)
        sound = _slice(layout.sound, start, options.query_tile)
        tiles = (keep_rows(sound, (out / total[..., None]).swapaxes(0, 1), jnp.nan), (top + jnp.log(total)).T)
        return tuple(lax.dynamic_update_slice_in_dim(b, t, start, 0) for b, t in zip(buffers, tiles, strict=True))

    rows = layout.query_index.shape[0]
    buffers = (jnp.zeros((rows, heads, size), q.dtype), jnp.zeros((rows, heads), q.dtype))
    return _over_queries(options, layout, attend, buffers)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Any, k: Any, v: Any, w: Any, bias: Any, layout: _Tokens) -> jax.Array:
    return _forward(options, q, k, v, w, bias, layout)[0]


def _attend_forward(options: _Options, *operands: Any) -> tuple[jax.Array, Any]:
    out, normaliser = _forward(options, *operands)
    return out, (*operands, out, normaliser)


def _attend_backward(options: _Options, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, w, bias, layout, out, normaliser = residuals

    def attend(start: jax.Array, end: jax.Array, totals: Any) -> Any:
        index = _slice(layout.query_index, start, options.query_tile)
        wanted = start + iota(options.query_tile) < end
        queries = options.queries(q, index)
        wanted &= _slice(layout.sound, start, options.query_tile)
        tile, d_tile = (keep_rows(wanted, _slice(x, start, options.query_tile)) for x in (out, d_out))
        mean = _keep((tile * d_tile).sum(2).T[:, None])
        d_tile = d_tile.swapaxes(0, 1)
        # A weight of zero would not keep one sequence's NaN from the others' values. Its own get it back from the keys.
        d_finite = _keep(jnp.where(jnp.isfinite(d_tile), d_tile, 0))
        shift = _keep(_slice(normaliser, start, options.query_tile).T[:, None])

        def visit(at: jax.Array, pairs: _Pairs, carry: Any) -> Any:
            # With the keys first, only one of the five products needs a tile transposed.
            (d_queries, d_k, d_v, d_w, d_bias) = carry
            pairs = jax.tree.map(lambda x: x.swapaxes(1, 2), pairs)
            key_index, value_index = (_slice(a, at, options.key_tile) for a in (layout.key_index, layout.value_index))
            keys = _gather(k, key_index)
            values = _gather(v, value_index)
            weights = _keep(
                jnp.where(pairs.allowed, jnp.exp(pairs.biased(options.scores(keys, queries, w)) - shift), 0)
            )
            d_scores = _keep(
                jnp.where(pairs.allowed, weights * (pairs.drop(options.scores(values, d_finite)) - mean), 0)
            )
            if w is None:
                d_keys = options.weighted(d_scores, queries)
                d_these = options.weighted(_keep(d_scores.swapaxes(1, 2)), keys)
            else:
                d_keys, d_these, d_scorer = jax.vjp(options.scores, keys, queries, w)[1](d_scores)
                d_w += d_scorer
            if bias is not None:
                _, pull_back = jax.vjp(lambda bias: _bias_of_tile(options, layout, bias, start, at), bias)
                d_bias += pull_back(d_scores.swapaxes(1, 2))[0]
            used = pairs.allowed[0].any(1)
            d_k = _scatter(d_k, key_index, used, d_keys)
            d_values = jnp.where(
                jnp.isfinite(d_keys[..., :1]), options.weighted(pairs.drop(weights), d_finite), jnp.nan
            )
            d_v = _scatter(d_v, value_index, used, d_values)
            return d_queries + d_these, d_k, d_v, d_w, d_bias

        d_queries, *rest = _over_keys(options, layout, bias, start, end, visit, (jnp.zeros_like(queries), *totals[1:]))
        return _scatter(totals[0], index, wanted, d_queries * options.scale), *rest

    return *_over_queries(options, layout, attend, jax.tree.map(jnp.zeros_like, (q, k, v, w, bias))), None


_attend.defvjp(_attend_forward, _attend_backward)


class _Merged(NamedTuple):
    offsets: jax.Array
    indices: tuple[jax.Array, ...]  # Each [tokens]: the index of each distinct token, then padding.
    counts: jax.Array  # [tokens]: how many tokens each stands for.
    place: jax.Array  # [tokens]: the distinct token that stands for each token.


def _merge_repeats(offsets: jax.Array, *indices: jax.Array) -> _Merged:
    """Make one of the tokens of a sequence that agree in all these indices. Their order is lost."""
    tokens = indices[0].shape[0]
    position = iota(tokens)
    *columns, token = lax.sort((owners(offsets, tokens), *indices, position), num_keys=1 + len(indices))
    before = jnp.maximum(position - 1, 0)
    differs = functools.reduce(jnp.logical_or, (column != take_rows(column, before) for column in columns))
    real = position < offsets[-1]
    firsts = offsets_of(((differs | (position == 0)) & real).astype(jnp.int32))
    rank = jnp.where(real, firsts[1:] - 1, tokens)
    zeros = jnp.zeros(tokens, jnp.int32)
    return _Merged(
        take_rows(firsts, offsets),
        tuple(zeros.at[rank].set(column, mode="drop") for column in columns[1:]),
        zeros.at[rank].add(1, mode="drop"),
        zeros.at[token].set(jnp.where(real, rank, position)),
    )


class Side(NamedTuple):
    """The queries, or the keys and their values: each token's row in their tables."""

    offsets: jax.Array
    indices: tuple[jax.Array, ...]


class _Arranged(NamedTuple):
    offsets: jax.Array
    owner: jax.Array
    indices: tuple[jax.Array, ...]
    merged: _Merged | None


def _spoiled(side: Side, tables: Sequence[jax.Array]) -> jax.Array:
    """For each sequence, how many of its tokens have NaN or infinity in one of the tables.

    A sum finds those several times faster than a test of each entry, and tables that are indexed alike share one.
    """
    if len(side.indices) == 1 and len({table.shape for table in tables}) == 1:
        tables = [functools.reduce(operator.add, tables)]
    sums = [table.reshape(table.shape[0], -1).sum(1) for table in tables]
    by_token = functools.reduce(operator.add, map(take_rows, sums, itertools.cycle(side.indices)))
    flags = (~jnp.isfinite(by_token)).astype(jnp.int32)
    return jax.ops.segment_sum(flags, owners(side.offsets, flags.shape[0]), side.offsets.shape[0])


@functools.partial(
    jax.jit,
    static_argnames=("scale", "repeats", "causal", "earlier_keys", "window", "dropout", "product_dtype", "tuning"),
)
def tiled_attention(
    tables: Sequence[jax.Array],
    queries: Side,
    keys: Side | None,
    w: jax.Array | None,
    bias: jax.Array | None,
    key: jax.Array | None,
    *,
    scale: float,
    repeats: tuple[bool, bool],
    causal: bool,
    earlier_keys: bool,
    window: int | None,
    dropout: float,
    product_dtype: Any,
    tuning: Tuning,
) -> Any:
    """Values `[tokens, heads, size]`, from tables `[rows, heads, size]` of queries, of keys and of values.

    A score is `scale * q · k`, or `w · tanh(scale * q + k)` given `w[heads, size]`. Without `keys`, the queries' index
    serves all three tables. `repeats` says whether a row may occur twice among the queries, and among the keys.
    `earlier_keys` says whether a sequence may have keys before that of its first query. `bias` and `window` are those
    of `scaled_dot_product_attention`.
    """
    q, k, v = tables
    # The tiles leave NaN out, so it is put back in the result.
    if keys is None:
        spoiled = _spoiled(queries, [q, k, v])
    else:
        spoiled = _spoiled(queries, [q]) + _spoiled(keys, [k, v])
    may_merge = not (causal or dropout) and window is None and bias is None

    longest_tile = max(tuning.tiles)

    def arranged(side: Side, merge: bool) -> _Arranged:
        size = side.indices[0].shape[0] + longest_tile
        if merge and may_merge:
            merged = _merge_repeats(side.offsets, *side.indices)
        else:
            merged = None
        offsets, indices = side if merged is None else (merged.offsets, merged.indices)
        return _Arranged(offsets, owners(offsets, size), tuple(resize(index, size) for index in indices), merged)

    asking = arranged(queries, repeats[0])
    asked = asking if keys is None else arranged(keys, repeats[1])
    if asked.merged is None:
        counts = None
    else:
        counts = resize(asked.merged.counts, asked.owner.shape[0])
    places = None
    if earlier_keys:
        shifts = resize(asked.offsets[1:] - asking.offsets[1:], asking.offsets.shape[0])
        places = iota(asking.owner.shape[0]) + take_rows(shifts, asking.owner)
    layout = _Tokens(
        asking.offsets,
        asked.offsets,
        asking.owner,
        asked.owner,
        asking.indices[0],
        asked.indices[0],
        asked.indices[-1],
        None if counts is None else jnp.log(jnp.maximum(counts, 1).astype(q.dtype)),
        places,
        take_rows(spoiled == 0, asking.owner) | (iota(asking.owner.shape[0]) >= asking.offsets[-1]),
        key if dropout else None,
    )
    sides = (queries, keys or queries)
    operands = vary((q, k, v, w, bias, layout))
    sizes = [side.indices[0].shape[0] for side in sides]
    shrink = 1 if w is None else _ADDITIVE_TILE

    def attend(tiles: Sequence[Size], *, is_whole: bool = False) -> jax.Array:
        options = _Options(
            tiles[0], tiles[1], causal, window, dropout, q.shape[1], scale, q.dtype, product_dtype, is_whole
        )
        return _attend(options, *operands)

    def in_tiles(*tiles: int) -> jax.Array:
        return attend(
            [min(n // shrink, size) if is_static(size) else n // shrink for n, size in zip(tiles, sizes, strict=True)]
        )

    def in_suitable_tiles() -> jax.Array:
        short, usual, long = tuning.tiles
        seem_short = [
            is_static(n, s.offsets.size) and n < tuning.short_sequences * s.offsets.size
            for n, s in zip(sizes, sides, strict=True)
        ]
        may_be_padded = seem_short[0] or not is_static(sizes[0])
        if short == long or not may_be_padded or dropout or any(repeats):
            return in_tiles(*(short if is_short else usual for is_short in seem_short))
        # A prediction's shape has room for many short sequences, and says nothing of those that came.
        are_short = queries.offsets[-1] < usual * (jnp.diff(queries.offsets) > 0).sum(dtype=jnp.int32)
        return lax.cond(are_short, lambda: in_tiles(short, short), lambda: in_tiles(long, long))

    whole = functools.partial(attend, sizes, is_whole=True)
    out = by_tokens(unstable.max_dim(*sizes) * shrink, whole, in_suitable_tiles)
    if asking.merged is None:
        return out[: queries.indices[0].shape[0]]
    return dictionary(out, asking.merged.place)
