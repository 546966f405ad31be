"""Attention with its weights written out: for one query in each sequence, and for plots."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Ragged,
    as_pooled,
    capacity,
    entry_flags,
    is_real,
    is_traced,
    keep_rows,
    resize,
    spoil_sequences,
    take_rows,
)
from fnets.ops._dense import dropout as drop
from fnets.ops._kernels import Closure
from fnets.ops._order import Order, query_positions
from fnets.ops._pool import sequence_pool, sequence_softmax
from fnets.ops._rearrange import sequence_expand_as, sequence_positions
from fnets.runtime import round_up


def query_scale(size: int, w: jax.Array | None) -> float:
    """The factor on queries of this head size. Additive attention, which has `w`, leaves them as they are."""
    if w is None:
        return 1 / math.sqrt(size)
    return 1.0


def _pair_scores(q: Any, k: jax.Array, w: jax.Array | None) -> jax.Array:
    """`[n, heads]`, from n pairs of a query and a key."""
    q = q * query_scale(q.shape[-1], w)
    if w is None:
        return (q * k).sum(-1)
    return (jnp.tanh(q + k) * w[None]).sum(-1)


def attention_pool(q: Any, k: Ragged, v: Ragged, w: Any, dropout: float, key: Any) -> tuple[Any, Ragged]:
    """One query for each sequence: a softmax over its tokens, then a weighted sum."""
    weights = sequence_softmax(sequence_expand_as(q, k).map(lambda q, k: _pair_scores(q, k, w), k))
    return sequence_pool(v.map(lambda v, p: v * p[..., None], drop(weights, dropout, key)), "sum"), weights


def all_weights(
    q: Ragged, k: Ragged, key_offsets: Any, w: Any, order: Order, score_mod: Closure | None, bad: jax.Array | None
) -> Ragged:
    """Every weight, nested by sequence, query and key. All are NaN in the sequences that are `bad`."""
    if is_traced(q.offsets, k.offsets):
        pairs = capacity(q) * capacity(k)
    else:
        lengths = np.diff(q.offsets[-1])
        pairs = round_up(np.dot(lengths, resize(np.diff(k.offsets[-1]), len(lengths))))
    keys_each = sequence_expand_as(as_pooled(jnp.diff(key_offsets), q), q).values
    grid = Ragged(jnp.zeros(pairs), (*q.offsets, jnp.cumulative_sum(keys_each, include_initial=True, dtype=jnp.int32)))
    first_key = sequence_expand_as(as_pooled(key_offsets[:-1], q), q)
    position = sequence_positions(grid).values
    at = sequence_expand_as(first_key, grid).values + position
    keys = keep_rows(is_real(grid), take_rows(k.values, at))
    scores = _pair_scores(sequence_expand_as(q, grid).values, keys, w)
    if order.causal:
        of_queries = query_positions(q, k)
    else:
        of_queries = sequence_positions(q)
    query_position = sequence_expand_as(of_queries, grid).values
    distance = position - query_position
    if order.position_bias is not None:
        reach = order.position_bias.shape[1] // 2
        scores += take_rows(order.position_bias.T, jnp.clip(distance, -reach, reach) + reach)
    if score_mod is not None:
        scores = jax.vmap(score_mod)(scores, query_position, position)
    if order.causal:
        scores = keep_rows(distance <= 0, scores, -jnp.inf)
    if order.window is not None:
        scores = keep_rows(jnp.abs(distance) <= order.window, scores, -jnp.inf)
    # A query from which every key is hidden gets weights of zero, and not NaN.
    weights = sequence_softmax(Ragged(jnp.maximum(scores, jnp.finfo(scores.dtype).min), grid.offsets))
    weights = Ragged(weights.values * (scores != -jnp.inf).astype(scores.dtype), grid.offsets)
    if bad is None:
        return weights
    return spoil_sequences(weights, entry_flags(bad, q.offsets[-1], capacity(q)))
