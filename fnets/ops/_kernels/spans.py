"""Attention for a few queries at a time, each group over its own span of a table that all share.

That is what one step of a decoder needs. A loop whose trip count is the longest span takes a tile of keys from each,
and keeps a running softmax. So the table is stored once, and no bound on the spans enters the compile key. The backward
pass computes the weights again from the saved normalisers.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import ceil_div, iota, keep_rows, take_rows, vary, with_derivatives

_LOWEST = -1e30
_MOST_TERMS = 8


class Spans(NamedTuple):
    """Span i holds rows `starts[i]` to `starts[i] + lengths[i]` of the table, or those that `pointers` lists there."""

    starts: jax.Array
    lengths: jax.Array
    pointers: jax.Array | None = None


def _tile(spans: Spans, number: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The rows of a tile, `[spans, size]`, and which are inside. The rest repeat the first, so no NaN gets in."""
    position = number * size + iota(size)[None]
    inside = position < spans.lengths[:, None]
    at = jnp.where(spans.lengths > 0, spans.starts, 0)[:, None] + jnp.where(inside, position, 0)
    if spans.pointers is not None:
        at = take_rows(spans.pointers, at)
    return at, inside


def _scores(q: jax.Array, keys: jax.Array, w: jax.Array | None) -> jax.Array:
    """`[spans, queries, keys, heads]`, from `[spans, queries, heads, size]` and `[spans, keys, heads, size]`."""
    if w is None:  # On a CPU, a product and a sum take up to ten times as long as this.
        return jnp.einsum("nmhd,nthd->nmth", q, keys)
    return jnp.einsum("nmthd,hd->nmth", jnp.tanh(q[:, :, None] + keys[:, None]), w)


def _mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.einsum("nmth,nthd->nmhd", weights, values)


def _mix_rows(weights: jax.Array, v: jax.Array, rows: jax.Array) -> jax.Array:
    """`_mix` of `v[rows]`. XLA fuses a sum of a few terms with their lookups, where a product would copy each twice."""
    tile = rows.shape[1]
    if tile > _MOST_TERMS:
        return _mix(weights, take_rows(v, rows))
    terms = (weights[:, :, key, :, None] * take_rows(v, rows[:, key])[:, None] for key in range(tile))
    return functools.reduce(operator.add, terms)


def _over_tiles(spans: Spans, size: int, visit: Any, carry: Any) -> Any:
    tiles = ceil_div(spans.lengths.max(initial=0), size)
    return lax.fori_loop(jnp.int32(0), tiles, lambda n, carry: visit(*_tile(spans, n, size), carry), vary(carry, spans))


def _forward(size: int, q: Any, k: Any, v: Any, w: Any, spans: Spans, save: bool) -> tuple[jax.Array, jax.Array]:
    if v is None:
        v = k

    def visit(rows: jax.Array, inside: jax.Array, carry: Any) -> Any:
        out, top, total = carry
        scores = jnp.where(inside[:, None, :, None], _scores(q, take_rows(k, rows), w), -jnp.inf)
        new_top = jnp.maximum(top, scores.max(2))
        weights = jnp.exp(scores - new_top[:, :, None])
        shrink = jnp.exp(top - new_top)
        return out * shrink[..., None] + _mix_rows(weights, v, rows), new_top, total * shrink + weights.sum(2)

    zeros = jnp.zeros(q.shape[:3], q.dtype)
    carry = (jnp.zeros((*q.shape[:3], v.shape[2]), q.dtype), zeros + _LOWEST, zeros)
    out, top, total = _over_tiles(spans, size, visit, carry)
    total = jnp.where(total == 0, 1, total)
    return keep_rows(spans.lengths > 0, out / total[..., None]), top + jnp.log(total)


def _backward(size: int, operands: Any, out: jax.Array, normaliser: jax.Array, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, w, spans = operands
    values = k if v is None else v
    mean = (out * d_out).sum(3)[:, :, None]

    def visit(rows: jax.Array, inside: jax.Array, totals: Any) -> Any:
        d_q, d_k, d_v, d_w = totals
        scores, pull = jax.vjp(_scores, q, take_rows(k, rows), w)
        weights = jnp.where(inside[:, None, :, None], jnp.exp(scores - normaliser[:, :, None]), 0)
        d_weights, d_values = jax.vjp(_mix, weights, take_rows(values, rows))[1](d_out)
        d_these, d_keys, d_scorer = pull(jnp.where(inside[:, None, :, None], weights * (d_weights - mean), 0))
        target = jnp.where(inside, rows, k.shape[0])
        if v is None:
            d_k = d_k.at[target].add(d_keys + d_values, mode="drop")
        else:
            d_k = d_k.at[target].add(d_keys, mode="drop")
            d_v = d_v.at[target].add(d_values, mode="drop")
        d_q = d_q + d_these
        if w is not None:
            d_w = d_w + d_scorer
        return d_q, d_k, d_v, d_w

    d_q, *others = _over_tiles(spans, size, visit, jax.tree.map(jnp.zeros_like, (q, k, v, w)))
    return keep_rows(spans.lengths > 0, d_q), *others, None


def span_attention(
    q: jax.Array, k: jax.Array, v: jax.Array | None, w: jax.Array | None, spans: Spans, tile: int
) -> jax.Array:
    """Values `[spans, queries, heads, size]`, from scaled queries of that shape and tables `[rows, heads, size]`.

    A score is `q · k`, or `w · tanh(q + k)` given `w[heads, size]`. An empty span gives zeros. Without `v`, the keys
    are the values too.
    """
    operands = vary((q, k, v, w, spans))
    return with_derivatives(functools.partial(_forward, tile), functools.partial(_backward, tile), *operands)


def one_span_attention(
    q: jax.Array, k: jax.Array, v: jax.Array | None, w: jax.Array | None, span: Spans, tile: int
) -> Any:
    """`span_attention` with no axis of spans. Under `vmap`, the tables and their gradients stay shared."""

    def batched(
        own: tuple[jax.Array, Spans], shared: tuple[jax.Array, jax.Array | None, jax.Array | None]
    ) -> jax.Array:
        return span_attention(own[0], *shared, own[1], tile)

    def alone(own: Any, shared: Any) -> jax.Array:
        return batched(jax.tree.map(lambda x: x[None], own), shared)[0]

    mapped = jax.custom_batching.custom_vmap(alone)

    @mapped.def_vmap
    def together(count: Any, is_mapped: Any, own: Any, shared: Any) -> tuple[jax.Array, bool]:
        own_is_mapped, shared_is_mapped = is_mapped
        if any(jax.tree.leaves(shared_is_mapped)):
            in_axes = jax.tree.map(lambda flag: 0 if flag else None, (own_is_mapped, shared_is_mapped))
            return jax.vmap(alone, in_axes)(own, shared), True
        own = jax.tree.map(lambda x, flag: x if flag else lax.broadcast(x, (count,)), own, own_is_mapped)
        return batched(own, shared), True

    return mapped((q, span), (k, v, w))
