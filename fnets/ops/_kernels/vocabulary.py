"""The log-probabilities of given tokens under a softmax over a large vocabulary, without all the logits at once.

The rows go a chunk at a time, in a loop that ends with the last real row. The forward pass also finds each row's own
gradient, so the logits are computed again only if the table is trained. Otherwise XLA drops that loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import ceil_div, iota, keep_rows, sum_dtype, take_rows, unstable, vary, widen, with_derivatives

Visit = Callable[[Callable[[jax.Array], jax.Array], jax.Array, jax.Array, Any], Any]


def _product(a: jax.Array, b: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.matmul(a.astype(like.dtype), b.astype(like.dtype), preferred_element_type=sum_dtype(like.dtype))


def _over_chunks(chunk: int, rows: jax.Array, count: jax.Array, visit: Visit, carry: Any) -> Any:
    """Call `visit(part_of, start, is_new, carry)`. The last chunk may overlap the one before it."""
    size = unstable.min_dim(chunk, rows.shape[0])

    def step(number: jax.Array, carry: Any) -> Any:
        start = jnp.minimum(number * size, rows.shape[0] - size)
        is_new = start + iota(size) >= number * size
        return visit(lambda x: lax.dynamic_slice_in_dim(x, start, size), start, is_new, carry)

    return lax.fori_loop(jnp.int32(0), ceil_div(count, size), step, vary(carry, rows, count))


def _forward(
    chunk: int, x: jax.Array, table: jax.Array, tokens: jax.Array, count: jax.Array, save: bool
) -> tuple[jax.Array, list[jax.Array]]:
    """For each row the log-probability; and the softmax's normaliser and, with `save`, the gradient."""

    def visit(part_of: Any, start: jax.Array, _: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        logits = _product(part_of(x), table.T, table)
        tops = logits.max(1)
        weights = lax.optimization_barrier(jnp.exp(logits - tops[:, None]))
        totals = weights.sum(1)
        normalisers = tops + jnp.log(totals)
        chosen = jnp.take_along_axis(logits, part_of(tokens)[:, None], 1)[:, 0]
        parts = [chosen - normalisers, normalisers]
        if save:
            expected = _product(weights, table, table) / totals[:, None]
            parts.append(widen(take_rows(table, part_of(tokens))) - expected)
        return [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(results, parts, strict=True)]

    shapes = [x.shape[:1], x.shape[:1]]
    if save:
        shapes.append(x.shape)
    zeros = vary([jnp.zeros(shape, sum_dtype(table.dtype)) for shape in shapes], table, tokens)
    is_real = iota(x.shape[0]) < count
    logs, *saved = (keep_rows(is_real, result) for result in _over_chunks(chunk, x, count, visit, zeros))
    return logs, saved


def _backward(chunk: int, operands: Any, _: jax.Array, saved: list[jax.Array], d_logs: jax.Array) -> tuple[Any, ...]:
    x, table, tokens, count = operands
    normalisers, gradients = saved
    d_logs = keep_rows(iota(x.shape[0]) < count, d_logs)
    weighted = widen(x) * d_logs[:, None]

    def visit(part_of: Any, start: jax.Array, is_new: jax.Array, total: jax.Array) -> jax.Array:
        logits = _product(table, part_of(x).T, table)
        is_counted = is_new & (start + iota(is_new.shape[0]) < count)
        probabilities = jnp.where(is_counted[None], jnp.exp(logits - part_of(normalisers)[None]), 0)
        return total - _product(probabilities, part_of(weighted), table)

    d_table = jax.ops.segment_sum(weighted, tokens, table.shape[0])
    d_table = _over_chunks(chunk, x, count, visit, d_table)
    return (gradients * d_logs[:, None]).astype(x.dtype), d_table.astype(table.dtype), None, None


def token_log_probabilities(
    x: jax.Array, table: jax.Array, tokens: jax.Array, count: jax.Array, chunk: int
) -> jax.Array:
    """`log_softmax(x @ table.T)` at `tokens[rows]`, for the first `count` rows of `x[rows, width]`; then zeros."""
    is_real = iota(x.shape[0]) < count
    operands = vary((keep_rows(is_real, x), table, keep_rows(is_real, tokens), count))
    return with_derivatives(functools.partial(_forward, chunk), functools.partial(_backward, chunk), *operands)
