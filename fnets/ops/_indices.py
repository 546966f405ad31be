"""Operators on positions that count within a sequence: reading at them, adding into them, and finding them by order."""

from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Batch,
    Pooled,
    Ragged,
    align,
    as_int32,
    as_numbers,
    as_pooled,
    capacity,
    either,
    expect_integers,
    expect_ragged,
    iota,
    is_real,
    keep_rows,
    one_per_sequence,
    owners,
    per_row,
    refuse,
    resize,
    sequence_at,
    spoil_sequences,
    take_rows,
    widen,
)
from fnets.ops._integers import int32_if_short
from fnets.ops._rearrange import sequence_flatten, sequence_positions, sequence_reverse, sequence_slice
from fnets.ops._tokens import any_in_sequence, beside
from fnets.runtime import expect_count


def _rows(index: Ragged, x: Ragged, who: str, argument: str) -> tuple[jax.Array, jax.Array | None]:
    """The row of `x` for each entry of `index`, or -1 for padding and mistakes; and the sequences to spoil."""
    if index.dtype == bool:
        raise TypeError(f"{who}: 'index' must be positions, but holds flags. To keep some tokens, use sequence_select.")
    expect_integers(index, who, "'index'")
    starts, lengths, regrouped = beside(x, index, None, who, argument)
    offsets = index.offsets[-1]
    owner = owners(offsets, capacity(index))
    positions = as_int32(jnp.asarray(index.values))
    start, length = (take_rows(resize(column, offsets.shape[0]), owner) for column in (starts, lengths))
    is_inside = (positions >= 0) & (positions < per_row(length, positions))
    is_outside = keep_rows(is_real(index), ~is_inside, False).reshape(capacity(index), -1)

    def offender(token: Any) -> dict[str, Any]:
        position = positions.reshape(is_outside.shape)[token, is_outside[token].argmax()]
        return {"index": position, "sequence": sequence_at(index.offsets, token), "length": length[token]}

    fault = f"{who}: index {{index}} is outside sequence {{sequence}} of {argument}, which has {{length}} tokens."
    bad = refuse(
        is_outside.any(1),
        f"{fault} An index counts within its own sequence, from 0.",
        offender,
        special=[(lambda found: found["index"] < 0, f"{fault} If it means none, drop it with ops.sequence_select.")],
    )
    if bad is not None:
        bad = any_in_sequence(bad, offsets)
    return jnp.where(is_inside, per_row(start, positions) + positions, -1), either(bad, regrouped)


def _take_one_each(x: Ragged, index: Any, who: str) -> Pooled:
    """Each index becomes a sequence of one token."""
    count = x.offsets[-1].shape[0] - 1
    if not isinstance(index, Ragged):
        index = as_numbers(index, f"{who}: 'index'")
    if isinstance(index, Ragged) or index.ndim:
        positions = one_per_sequence(index, x, who, "'index'")
    else:
        positions = jnp.broadcast_to(index, (count,))
    offsets = iota(count + 1)
    if x.levels > 1:
        offsets = jnp.minimum(offsets, x.offsets[-2][-1])
    as_sequences = Ragged(resize(positions, count + 1), (*x.offsets[:-1], offsets))
    return as_pooled(resize(_take(x, as_sequences, who).values, count), x)


def _take(x: Ragged, index: Ragged, who: str) -> Ragged:
    if index.levels > x.levels:
        return Ragged(_take(x, sequence_flatten(index), who).values, index.offsets)
    rows, bad = _rows(index, x, who, "'x'")
    taken = keep_rows(rows >= 0, take_rows(x.values, jnp.maximum(rows, 0)))
    return spoil_sequences(Ragged(taken, index.offsets), bad)


def sequence_take(x: Ragged, index: Batch | int) -> Pooled:
    """The tokens of each sequence of `x` at the positions in `index`, which count from that sequence's start.

    A position outside its sequence, a negative one too, is an error, and gives NaN under a `jit` of your own.

    Args:
        index: a Ragged of integers with as many sequences as `x`, of any lengths. A token may hold several, such as
            the `[2]` ends of an edge, and further levels may group them. Or one entry for each sequence, in the form
            of a pool, `[sequences, ...]`; or one integer for all. In a nested `x`, positions count within the innermost
            sequences, and `index` needs a sequence or an entry for each of those.

    Returns:
        The form of `index`, with a token of `x` in place of each integer.

    >>> x = Ragged.from_sequences([[10, 20, 30], [40, 50]])
    >>> sequence_take(x, Ragged.from_sequences([[2, 2], [0]])).to_list()
    [[30, 30], [40]]
    >>> sequence_take(x, jnp.array([0, 1])).tolist()
    [10, 50]
    """
    who = "sequence_take"
    expect_ragged(x, who, "'x'")
    if isinstance(index, Ragged) and index.levels >= x.levels:
        return _take(x, expect_ragged(index, who, "'index'"), who)
    return _take_one_each(x, index, who)


def sequence_segment_sum(x: Ragged, index: Ragged, like: Ragged) -> Ragged:
    """Add each token of `x` into the position that `index` names, in a Ragged with the lengths of `like`.

    It is the transpose of `sequence_take`, and has its errors. A position that no token names gets zeros. Flags and
    short integers are summed as int32.

    Args:
        index: an integer for each token of `x`.
        like: a Ragged with as many sequences. Only its lengths count.

    >>> messages = Ragged.from_sequences([[1, 2, 4], [8]])
    >>> receivers = Ragged.from_sequences([[2, 0, 2], [1]])
    >>> nodes = Ragged.from_sequences([[0, 0, 0], [0, 0]])
    >>> sequence_segment_sum(messages, receivers, nodes).to_list()
    [[2, 0, 5], [0, 8]]
    """
    who = "sequence_segment_sum"
    expect_ragged(x, who, "'x'")
    expect_ragged(like, who, "'like'")
    index, misaligned = align(index, x, who, "'index'")
    if index.row_shape:
        raise ValueError(
            f"{who}: 'index' must hold one position for each token, but holds {index.row_shape}. Choose a column, as "
            "in index.map(lambda rows: rows[:, 0])."
        )
    rows, bad = _rows(index, like, who, "'like'")
    _, _, bad = beside(x, like, either(bad, misaligned), who, "'x'")
    dtype = int32_if_short(x.dtype)
    sums = jax.ops.segment_sum(widen(jnp.asarray(x.values).astype(dtype)), rows, capacity(like))
    return spoil_sequences(Ragged(sums.astype(dtype), like.offsets), bad)


def _order(x: Ragged, descending: bool, who: str) -> Ragged:
    if expect_ragged(x, who, "'x'").row_shape or jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(
            f"{who}: 'x' must hold one real number for each token, but holds {x.dtype}{list(x.row_shape)}. Choose a "
            "column, as in x.map(lambda rows: rows[:, 0])."
        )
    positions = jnp.asarray(sequence_positions(x).values)
    owner = owners(x.offsets[-1], capacity(x))
    keys = jax.lax.stop_gradient(jnp.asarray(x.values))
    if descending:
        rising = -jax.lax.sort((owner, keys, -positions), num_keys=3)[2]
        return sequence_reverse(Ragged(rising, x.offsets))
    return Ragged(jax.lax.sort((owner, keys, positions), num_keys=3)[2], x.offsets)


def sequence_argsort(x: Ragged, *, descending: bool = False) -> Ragged:
    """The int32 positions that put each sequence of numbers in order, for `sequence_take`.

    Equal numbers keep their order, and NaN counts as the greatest.

    >>> sequence_argsort(Ragged.from_sequences([[30, 10, 20], [], [5, 5]])).to_list()
    [[1, 2, 0], [], [0, 1]]
    """
    return _order(x, descending, "sequence_argsort")


def sequence_top_k(x: Ragged, k: int) -> tuple[Ragged, Ragged]:
    """The `k` greatest numbers of each sequence, the greatest first, and their int32 positions.

    A shorter sequence gives all that it has. Equal numbers keep their order, and NaN counts as the greatest.

    >>> values, positions = sequence_top_k(Ragged.from_sequences([[10, 30, 20], [], [5]]), 2)
    >>> values.to_list(), positions.to_list()
    ([[30, 20], [], [5]], [[1, 2], [], [0]])
    """
    who = "sequence_top_k"
    order = _order(x, True, who)
    counts = jnp.minimum(jnp.diff(x.offsets[-1]), min(expect_count(k, who, "'k'"), jnp.iinfo(jnp.int32).max))
    positions = sequence_slice(order, 0, as_pooled(counts, x))
    return _take(x, positions, who), positions
