"""Keys and values in pages, for a decoder whose sequences come and go.

A lane holds the hypotheses of one sequence, and owns any number of pages. So the work follows the tokens that are
cached, and not the longest sequence. All hypotheses of a lane share its pages, and each sees only the slots of its own
past. A beam is therefore reordered without moving a key.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import take_rows

_LOWEST = -1e30


class Pages(NamedTuple):
    """Cached keys and values. Each matrix lies as the right side of its product needs it, which halves the time."""

    keys: jax.Array  # [pages, kv_heads, size, slots]
    values: jax.Array  # [pages, kv_heads, slots, size]


def _written(table: jax.Array, rows: jax.Array, slots: jax.Array, slot_axis: int) -> jax.Array:
    """`table`, with `rows` in these slots. Every axis gets an index, or XLA would transpose the table and back."""
    page_size = table.shape[slot_axis]
    page = slots // page_size
    zeros = jnp.zeros_like(slots)
    index = [page, zeros, zeros, zeros]
    index[slot_axis] = slots % page_size
    axes = lax.ScatterDimensionNumbers((1, 2), (0, slot_axis), (0, 1, 2, 3))
    rows = rows.reshape(rows.shape[0], table.shape[1], -1)
    return lax.scatter(table, jnp.stack(index, 1), rows, axes, mode="drop")


def write_pages(pages: Pages, keys: jax.Array, values: jax.Array, slots: jax.Array) -> Pages:
    """Put `keys` and `values`, each `[rows, kv_heads * size]`, in these slots. A slot past the last is left out."""
    return Pages(_written(pages.keys, keys, slots, 3), _written(pages.values, values, slots, 2))


def paged_attention(
    queries: jax.Array, pages: Pages, owners: jax.Array, is_seen: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    """`softmax(q kᵀ + bias) v` over the slots that each hypothesis sees, or zeros if it sees none.

    Args:
        queries: `[lanes, beam, heads, size]`, like the result. They are not scaled here.
        owners: `[pages]`, the lane of each page. A free page has any lane, and no slot that is seen.
        is_seen: bool `[pages, beam, slots]`.
        bias: `[pages, beam, slots, heads]`.
    """
    lanes, beam, heads, size = queries.shape
    count, kv_heads, _, slots = pages.keys.shape
    group = heads // kv_heads
    queries = queries.reshape(lanes, beam, kv_heads, group, size).swapaxes(1, 2)
    queries = take_rows(queries.reshape(lanes, kv_heads, beam * group, size), owners)
    scores = jnp.einsum("pkqd,pkds->pkqs", queries, pages.keys).reshape(count, kv_heads, beam, group, slots)
    if bias is not None:
        scores += bias.reshape(count, beam, slots, kv_heads, group).transpose(0, 3, 1, 4, 2)
    is_seen = is_seen[:, None, :, None]
    scores = lax.optimization_barrier(jnp.where(is_seen, scores, _LOWEST))
    tops = take_rows(jax.ops.segment_max(scores.max(-1), owners, lanes), owners)
    weights = lax.optimization_barrier(jnp.where(is_seen, jnp.exp(scores - tops[..., None]), 0))
    weights = weights.reshape(count, kv_heads, beam * group, slots)
    sums = jax.ops.segment_sum(jnp.einsum("pkqs,pksd->pkqd", weights, pages.values), owners, lanes)
    totals = jax.ops.segment_sum(weights.sum(-1), owners, lanes)
    attended = sums / jnp.where(totals == 0, 1, totals)[..., None]
    return attended.reshape(lanes, kv_heads, beam, group, size).swapaxes(1, 2).reshape(lanes, beam, heads, size)
