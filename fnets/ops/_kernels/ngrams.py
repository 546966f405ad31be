"""Hashed n-grams: their keys, a table of those that are known, and each sequence's set of them.

Every token ends one n-gram of each order, so arrays are flat `[orders * capacity]`, one order after the other. An
n-gram that would reach back past its sequence's start has a mark there instead.

The table is a set-associative cache. A key picks a bucket of four adjacent slots, which one read from memory brings in,
and is compared with all four. So n-grams do not share rows, and an unknown one gets none. Row 0 stands for none, and is
multiplied by zero: skipping it would cost a branch that the processor cannot guess. Repeats within a sequence are found
by scatters, which are many times faster than a sort.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnets._core import ceil_div, iota, is_listened_to, lookup, owners, sum_dtype, take_rows, vary, widen

WAYS = 4
_MANY_CLASSES = 16
_BLOCK_TOKENS = 256


def _mix(x: Any) -> Any:
    """A bijection of uint32 in which each bit depends on all. Saved tables depend on it."""
    x = x * np.uint32(0x9E3779B1)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return x ^ (x >> np.uint32(13))


def ngram_keys(ids: Any, first: Any, orders: int, xp: Any = jnp) -> list[Any]:
    """For each order, the uint32 key of the n-gram that ends at each token. `first` marks where sequences start."""
    word = _mix(ids.astype(np.uint32) + np.uint32(1))
    keys = [word]
    for order in range(1, orders):
        before = xp.where(first, np.uint32(order), xp.roll(keys[-1], 1))
        keys.append(_mix(before * np.uint32(0xC2B2AE35) + word + np.uint32(order)))
    return keys


def place(keys: np.ndarray, buckets: int) -> np.ndarray:
    """On the host: a slot for each of these distinct keys, or -1 where earlier keys have filled its bucket."""
    number = np.arange(len(keys))
    packed = np.sort((keys % np.uint32(buckets)).astype(np.int64) << 32 | number)
    bucket = packed >> 32
    way = number - np.maximum.accumulate(np.where(np.diff(bucket, prepend=-1) > 0, number, 0))
    slots = np.empty(len(keys), np.int64)
    slots[packed & 0xFFFFFFFF] = np.where(way < WAYS, bucket * WAYS + way, -1)
    return slots


def _find(keys: jax.Array, table: jax.Array) -> jax.Array:
    """The row of each key, which is one more than its slot in `table`, or 0."""
    start = lax.rem(keys, np.uint32(table.shape[0] // WAYS)).astype(jnp.int32) * WAYS
    hits = ((take_rows(table, start + way) == keys).astype(jnp.int32) * (start + way + 1) for way in range(WAYS))
    return functools.reduce(jnp.maximum, hits)


def _without_repeats(rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """`rows` with 0 wherever the same owner had that row before.

    Each entry goes to the cell `hash(row) + owner`, and the earliest in a cell wins it. Entries with the winner's row
    have its owner too, so they are settled. The others try another hash, and being few, need only three or four rounds.
    """
    count = rows.shape[0]
    entry, spare = iota(count), 2 * count + sequences

    def settle(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        salt, state = carry  # An entry that is not settled yet holds minus its row.
        cell = lax.rem(_mix(state.astype(jnp.uint32) + salt), jnp.asarray(2 * count).astype(jnp.uint32))
        cell = jnp.where(state < 0, cell.astype(jnp.int32) + owner, spare)
        winners = jnp.full(spare + 1, count, jnp.int32).at[cell].min(entry, mode="promise_in_bounds")
        winner = take_rows(winners, cell)
        settled = take_rows(rows, winner) == -state
        return salt + np.uint32(0x3C6EF372), jnp.where(settled, jnp.where(winner == entry, -state, 0), state)

    return lax.while_loop(lambda carry: carry[1].min() < 0, settle, (jnp.uint32(0), vary(-rows, owner)))[1]


@functools.partial(jax.jit, static_argnames=("orders", "size"))
def ngram_rows(
    ids: jax.Array, offsets: jax.Array, table: jax.Array | None, orders: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """The rows, from 1 to `size`, of each sequence's distinct n-grams; all other entries are 0.

    Args:
        table: the key in each of `size` slots. Without it, every n-gram is hashed straight to a row.

    Returns:
        The rows, `[orders * capacity]`, and each token's sequence.
    """
    sequences, owner = offsets.shape[0] - 1, owners(offsets, ids.shape[0])
    first = (owner != jnp.roll(owner, 1)) | (iota(ids.shape[0]) == 0)
    keys, each = jnp.concatenate(ngram_keys(ids, first, orders)), jnp.concatenate([owner] * orders)
    rows = lax.rem(keys, np.uint32(size)).astype(jnp.int32) + 1 if table is None else _find(keys, table)
    return _without_repeats(jnp.where(each < sequences, rows, 0), each, sequences), owner


def sum_ngrams(x: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """The sum for each sequence of `x[orders * capacity, ...]`."""
    by_order = x.reshape(int(x.shape[0] // owner.shape[0]), owner.shape[0], *x.shape[1:])
    return jax.ops.segment_sum(functools.reduce(operator.add, list(by_order)), owner, sequences)


def _sum_at_once(w: jax.Array, values: jax.Array, rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    found = widen(lookup(w, rows, distinct=False))
    return sum_ngrams(found * values.astype(found.dtype)[:, None], owner, sequences)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _sum_in_blocks(w: jax.Array, values: jax.Array, rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    capacity = owner.shape[0]
    size, by_order = jax.core.min_dim(capacity, _BLOCK_TOKENS), (int(rows.shape[0] // capacity), capacity)

    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(number * size, capacity - size)  # The last block may overlap the one before.
        own = jnp.where(start + iota(size) >= number * size, lax.dynamic_slice_in_dim(owner, start, size), sequences)
        block = (lax.dynamic_slice_in_dim(x.reshape(by_order), start, size, 1).reshape(-1) for x in (values, rows))
        weights, found = next(block), widen(take_rows(w, next(block)))
        by_token = (found * weights.astype(found.dtype)[:, None]).reshape(by_order[0], size, w.shape[1])
        return total.at[own].add(functools.reduce(operator.add, list(by_token)), mode="drop")

    blocks = ceil_div((owner < sequences).sum(dtype=jnp.int32), size)
    zeros = jnp.zeros((sequences, w.shape[1]), sum_dtype(w.dtype))
    return lax.fori_loop(jnp.int32(0), blocks, add, vary(zeros, w, values, rows, owner))


@_sum_in_blocks.defjvp
def _derivative(sequences: Any, primals: Any, tangents: Any) -> Any:
    rows, owner = primals[2:]
    return jax.jvp(lambda w, values: _sum_at_once(w, values, rows, owner, sequences), primals[:2], tangents[:2])


def sum_weighted_rows(w: jax.Array, values: jax.Array, rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """Each sequence's sum of `w[rows] * values`, in at least float32. The engine can update `w` by rows.

    Prediction with many classes goes through the tokens in blocks, so its memory is not that of `[tokens, classes]`.
    """
    in_blocks = w.shape[1] >= _MANY_CLASSES and not is_listened_to()
    return (_sum_in_blocks if in_blocks else _sum_at_once)(w, values, rows, owner, sequences)
