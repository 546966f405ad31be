"""Hashed n-grams: their keys, a table of those that are known, and each sequence's set of them.

Every token ends one n-gram of each order, so arrays are flat `[orders * capacity]`, one order after the other. An
n-gram that would reach back past its sequence's start has a mark there instead.

The table is a set-associative cache. A key picks a bucket of four adjacent slots, which one read from memory brings in,
and is compared with all four. So n-grams do not share rows, and an unknown one gets none. Repeats within a sequence are
found by scatters, since a sort is a hundred times slower.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnets import _watch
from fnets._shapes import iota, keep_rows, owners, take_rows, widen

WAYS = 4


def _mix(x: Any) -> Any:
    """A bijection of uint32 in which each bit depends on all. Saved tables depend on it."""
    x = x * np.uint32(0x9E3779B1)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return x ^ (x >> np.uint32(13))


def ngram_keys(ids: Any, first: Any, orders: int, xp: Any = jnp) -> list[Any]:
    """For each order, the uint32 key of the n-gram that ends at each token. `first` marks the sequences' first tokens."""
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
    """The first slot of its bucket that holds each key, or -1."""
    start = lax.rem(keys, np.uint32(table.shape[0] // WAYS)).astype(jnp.int32) * WAYS
    slot = jnp.full(keys.shape, -1, jnp.int32)
    for way in reversed(range(WAYS)):
        slot = jnp.where(take_rows(table, start + way) == keys, start + way, slot)
    return slot


def _without_repeats(rows: jax.Array, owner: jax.Array) -> jax.Array:
    """`rows` with -1 wherever the same owner had that row before.

    Entries are hashed to cells, and the earliest in each cell wins it. That settles the winner and its repeats. The
    others try again under another hash, and as few are left, three or four rounds settle all.
    """
    count = rows.shape[0]
    entry, cells = iota(count), 4 * count
    pair = _mix(rows.astype(jnp.uint32)) + owner.astype(jnp.uint32)
    pending, dropped, kept = np.int8(1), np.int8(0), np.int8(2)

    def settle(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        salt, state = carry
        cell = lax.rem(_mix(pair + salt * (owner.astype(jnp.uint32) + 1)), jnp.asarray(cells).astype(jnp.uint32))
        cell = jnp.where(state == pending, cell.astype(jnp.int32), cells)
        winners = jnp.full(cells, count - 1, jnp.int32).at[cell].min(entry, mode="drop", wrap_negative_indices=False)
        winner = take_rows(winners, jnp.minimum(cell, cells - 1))
        same = (state == pending) & (take_rows(rows, winner) == rows) & (take_rows(owner, winner) == owner)
        return _mix(salt), jnp.where(same, jnp.where(winner == entry, kept, dropped), state)

    start = jnp.uint32(1), jnp.where(rows >= 0, pending, dropped)
    _, state = lax.while_loop(lambda carry: jnp.any(carry[1] == pending), settle, start)
    return jnp.where(state == kept, rows, -1)


def _by_sequence(x: jax.Array, owner: jax.Array, sequences: Any, orders: int) -> jax.Array:
    tokens = functools.reduce(operator.add, list(x.reshape(orders, owner.shape[0], *x.shape[1:])))
    return jax.ops.segment_sum(tokens, owner, sequences)


@functools.partial(jax.jit, static_argnames=("orders", "size"))
def ngram_features(
    ids: jax.Array, offsets: jax.Array, table: jax.Array | None, scale: jax.Array | None, orders: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each sequence as a sparse vector of length 1, with an entry for each of its distinct n-grams.

    Args:
        table: the key in each of the `size` slots. Without it, every n-gram is hashed straight to a row.
        scale: the entry for each slot, before the vector is normalised.

    Returns:
        Rows, of which -1 is none, and their values, both `[orders * capacity]`; and each token's sequence.
    """
    sequences, owner = offsets.shape[0] - 1, owners(offsets, ids.shape[0])
    first = (owner != jnp.roll(owner, 1)) | (iota(ids.shape[0]) == 0)
    keys, each = jnp.concatenate(ngram_keys(ids, first, orders)), jnp.concatenate([owner] * orders)
    keys = lax.optimization_barrier(keys)
    rows = lax.rem(keys, np.uint32(size)).astype(jnp.int32) if table is None else _find(keys, table)
    rows = _without_repeats(jnp.where(each < sequences, rows, -1), each)
    values = jnp.ones(rows.shape, jnp.float32) if scale is None else take_rows(scale, jnp.maximum(rows, 0))
    values = keep_rows(rows >= 0, values.astype(jnp.float32))
    squares = _by_sequence(values * values, owner, sequences + 1, orders)
    return rows, values * take_rows(lax.rsqrt(jnp.maximum(squares, 1)), each), owner


def sparse_product(rows: jax.Array, values: jax.Array, owner: jax.Array, w: jax.Array, sequences: Any) -> jax.Array:
    """The vectors of `ngram_features` times `w[size, width]`, as `[sequences, width]` in at least float32."""
    found = widen(keep_rows(rows >= 0, _watch.lookup(w, rows, distinct=False)))
    terms = found * values.astype(found.dtype)[:, None]
    return _by_sequence(terms, owner, sequences, int(rows.shape[0] // owner.shape[0]))
