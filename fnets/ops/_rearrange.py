"""Operators that move tokens about. Each works on the innermost sequences and keeps the levels around them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Array,
    Batch,
    Ragged,
    align,
    as_int32,
    as_integers,
    as_pooled,
    capacity,
    ceil_div,
    either,
    entry_flags,
    expect_array,
    expect_ragged,
    grouped_like,
    iota,
    is_derivative,
    is_real,
    is_traced,
    keep_rows,
    one_per_sequence,
    refuse,
    resize,
    sequence_at,
    spoil,
    spoil_even_if_empty,
    spoil_sequences,
    take_rows,
    take_tokens,
)
from fnets.ops._integers import int32_if_short
from fnets.ops._tokens import (
    at_least_one_row,
    expect_ids,
    locate,
    neighbours,
    rows_of_sequences,
)
from fnets.runtime import MAX_LENGTH, check_offsets, describe, expect_count, offsets_of, round_up, show


def sequence_positions(x: Ragged) -> Ragged:
    """The position of each token in its sequence, from 0.

    >>> sequence_positions(Ragged.from_sequences([[4, 7], [], [9, 1, 1]])).to_list()
    [[0, 1], [], [0, 1, 2]]
    """
    expect_ragged(x, "sequence_positions", "'x'")
    return Ragged(keep_rows(is_real(x), locate(x.offsets[-1], capacity(x))[1]), x.offsets)


def sequence_reverse(x: Ragged) -> Ragged:
    """Each sequence from its last token to its first."""
    expect_ragged(x, "sequence_reverse", "'x'")
    owner, position = locate(x.offsets[-1], capacity(x))
    return take_tokens(x, rows_of_sequences(x.offsets[-1][1:], owner) - 1 - position, x.offsets, takes_all=True)


def sequence_shift(x: Ragged, shift: int = 1, *, pad_value: float = 0) -> Ragged:
    """Move the tokens of each sequence `shift` positions later, or earlier if it is negative. The lengths stay.

    Tokens of any shape `[...]` keep that shape. Positions that no token moves to get `pad_value`.

    >>> x = Ragged.from_sequences([[4, 7, 2], [], [9]])
    >>> sequence_shift(x).to_list(), sequence_shift(x, -1, pad_value=-100).to_list()
    ([[0, 4, 7], [], [0]], [[7, 2, -100], [], [-100]])
    """
    expect_ragged(x, "sequence_shift", "'x'")
    if isinstance(shift, bool) or not isinstance(shift, int | np.integer) or abs(int(shift)) > MAX_LENGTH:
        raise ValueError(
            f"sequence_shift: 'shift' must be a Python integer of at most {MAX_LENGTH:,} either way, but got "
            f"{show(shift)}. For a shift that varies, use sequence_take."
        )
    ((source, is_inside),) = neighbours(x, [-int(shift)])
    moved = keep_rows(is_inside, take_rows(x.values, source), pad_value)
    return Ragged(keep_rows(is_real(x), moved), x.offsets)


def sequence_flatten(x: Ragged) -> Ragged:
    """Join the innermost sequences of each group into one, which removes a level.

    >>> sequence_flatten(Ragged.from_sequences([[[1, 2], [3]], [[4]]])).to_list()
    [[1, 2, 3], [4]]
    """
    if expect_ragged(x, "sequence_flatten", "'x'").levels < 2:
        raise ValueError("sequence_flatten: 'x' must have two or more levels, but has one. It is flat already.")
    tokens = iota(capacity(x))
    joined = take_rows(x.offsets[-1], x.offsets[-2])
    return take_tokens(x, tokens, (*x.offsets[:-2], joined), takes_all=True)


def sequence_concat(parts: Sequence[Ragged]) -> Ragged:
    """Join the parts in time: sequence i of the result is sequence i of each part in turn.

    To join along the width, use `Ragged.map`.
    """
    if not isinstance(parts, list | tuple) or not parts:
        raise TypeError(f"sequence_concat: 'parts' must be a list of Raggeds, but got {describe(parts)}. Pass [x, y].")
    first = expect_ragged(parts[0], "sequence_concat", "part 0")
    parts = list(parts)
    lengths = []
    bad = None
    for number, part in enumerate(parts):
        expect_ragged(part, "sequence_concat", f"part {number}")
        if (part.row_shape, part.dtype) != (first.row_shape, first.dtype):
            raise ValueError(
                f"sequence_concat: part {number} holds {part.dtype}{list(part.row_shape)}, but part 0 holds "
                f"{first.dtype}{list(first.row_shape)}. Project or cast them to one kind of token."
            )
        part, differs = grouped_like(part, first, f"sequence_concat: part {number}")
        parts[number] = part
        bad = either(bad, differs)
        own: Any = jnp.diff(part.offsets[-1])
        if part.levels > 1:
            own = Ragged(own, part.offsets[:-1])
        lengths.append(one_per_sequence(own, first, "sequence_concat", f"part {number}"))
    offsets = offsets_of(jnp.sum(jnp.stack(lengths), 0, dtype=jnp.int32))
    total = sum(map(capacity, parts))
    joined = jnp.zeros((total, *first.row_shape), first.dtype)
    start = offsets[:-1]
    for part, length in zip(parts, lengths, strict=True):
        owner, position = locate(part.offsets[-1], capacity(part))
        target = jnp.where(is_real(part), rows_of_sequences(start, owner) + position, total)
        joined = joined.at[target].set(part.values, mode="drop")
        start = start + length
    return spoil_even_if_empty(Ragged(joined, (*first.offsets[:-1], offsets)), bad)


def sequence_slice(x: Ragged, start: int | Batch, length: int | Batch) -> Ragged:
    """`sequence[start : start + length]` of each sequence, which must lie within it.

    `start` and `length` are each one integer, or one for each sequence.
    """
    expect_ragged(x, "sequence_slice", "'x'")
    available = jnp.diff(x.offsets[-1])
    if x.levels > 1:
        exists = is_real(Ragged(available, x.offsets[:-1]))
    else:
        exists = jnp.ones(available.shape, bool)

    def each(value: Any, argument: str) -> jax.Array:
        if isinstance(value, int | np.integer):
            return jnp.where(exists, jnp.int32(value), 0)
        if not isinstance(value, Ragged):
            value = as_integers(value, f"sequence_slice: {argument}")
        return as_int32(one_per_sequence(value, x, "sequence_slice", argument))

    first = each(start, "'start'")
    count = each(length, "'length'")
    bad = refuse(
        (first < 0) | (count < 0) | (count > available - first),
        "sequence_slice: {length} tokens from position {start} do not lie within sequence {sequence}, which has "
        "{available}. Limit them with jnp.minimum and x.lengths.",
        lambda at: {
            "length": count[at],
            "start": first[at],
            "available": available[at],
            "sequence": sequence_at(x.offsets[:-1], at),
        },
    )
    first = jnp.clip(first, 0, available)  # A slice that runs over still stays in its sequence.
    offsets = offsets_of(jnp.clip(count, 0, available - first))
    owner, position = locate(offsets, capacity(x))
    sliced = take_tokens(x, rows_of_sequences(x.offsets[-1][:-1] + first, owner) + position, (*x.offsets[:-1], offsets))
    return spoil_even_if_empty(sliced, bad)


def sequence_expand_as(x: Batch, y: Ragged) -> Ragged:
    """Row i of `x[sequences, ...]`, repeated for each token of sequence i of `y`: the reverse of a pool."""
    expect_ragged(y, "sequence_expand_as", "'y'")
    rows = one_per_sequence(x, y, "sequence_expand_as", "'x'")
    return Ragged(keep_rows(is_real(y), rows_of_sequences(rows, locate(y.offsets[-1], capacity(y))[0])), y.offsets)


def sequence_expand(x: Batch, y: Ragged, *, max_tokens: int | None = None) -> Ragged:
    """Item i of `x`, repeated `y.lengths[i]` times. The result has a level more, which groups each item's copies.

    Args:
        x: an array, whose items are rows, or a Ragged of one level, whose items are sequences.
        max_tokens: a bound on the tokens of the result. Needed only to repeat sequences under `jit`.

    >>> sequence_expand(Ragged.from_sequences([[1, 2], [3]]), Ragged.from_sequences([[0], [0, 0]])).to_list()
    [[[1, 2]], [[3], [3]]]
    """
    expect_ragged(y, "sequence_expand", "'y'")
    if y.levels == 1:
        entries = capacity(y)
    else:
        entries = y.offsets[1].shape[0] - 1
    groups = Ragged(jnp.zeros(entries), y.offsets[:1])
    if not isinstance(x, Ragged):
        return sequence_expand_as(one_per_sequence(x, groups, "sequence_expand", "'x'"), groups)
    expect_ragged(x, "sequence_expand", "'x'", levels=1)
    lengths = sequence_expand_as(one_per_sequence(x.lengths, groups, "sequence_expand", "'x'"), groups).values
    offsets = offsets_of(lengths)
    if max_tokens is None:
        if is_traced(x.offsets, y.offsets):
            raise TypeError("sequence_expand: the result's size is unknown under jit. Pass a bound as max_tokens.")
        max_tokens = round_up(np.dot(np.diff(x.offsets[0]), np.diff(y.offsets[0])))
    overflows = refuse(
        offsets[-1:] > max_tokens,
        "sequence_expand: the result has {tokens} tokens, more than max_tokens={limit}. Raise max_tokens.",
        lambda _: {"tokens": offsets[-1], "limit": max_tokens},
    )
    is_cut = None
    if overflows is not None:
        offsets, is_cut = _cut_to_fit(offsets, jnp.asarray(y.offsets[0]), max_tokens)
    copy, position = locate(offsets, max_tokens)
    starts = sequence_expand_as(x.offsets[0][:-1], groups).values
    copies = take_tokens(x, take_rows(starts, copy) + position, (y.offsets[0], jnp.minimum(offsets, max_tokens)))
    return spoil_sequences(copies, is_cut)


def _cut_to_fit(offsets: jax.Array, groups: jax.Array, room: int) -> tuple[jax.Array, jax.Array]:
    """The offsets of the copies within `room` tokens, and which copies are cut.

    A group stays whole if that leaves a token for each later group, in which to show that it was cut. In a cut group
    each copy keeps one token, or only the first copy does if there is no room for more.
    """
    lengths = jnp.diff(offsets)
    bounds = take_rows(offsets, groups)
    filled = jnp.cumsum(jnp.diff(bounds) > 0, dtype=jnp.int32)
    is_cut = entry_flags(bounds[1:] + filled[-1:] - filled > room, groups, lengths.shape[0])
    one_each = jnp.where(is_cut, jnp.minimum(lengths, 1), lengths)
    is_later_copy = locate(groups, lengths.shape[0])[1] > 0
    return offsets_of(jnp.where((one_each.sum() > room) & is_cut & is_later_copy, 0, one_each)), is_cut


def sequence_select(x: Ragged, keep: Ragged) -> Ragged:
    """The tokens of `x` whose flag in `keep` is true. A sequence left with none stays, empty."""
    expect_ragged(x, "sequence_select", "'x'")
    keep, bad = align(keep, x, "sequence_select", "'keep'")
    if keep.dtype != bool or keep.row_shape:
        raise TypeError(f"sequence_select: 'keep' must hold one bool for each token, but holds {keep.dtype}.")
    flags = keep.values & is_real(x)
    if bad is not None:
        x = spoil_sequences(x, bad)
        flags |= entry_flags(bad, x.offsets[-1], capacity(x))
    before = offsets_of(flags.astype(jnp.int32))
    target = jnp.where(flags, before[:-1], capacity(x))
    source = jnp.zeros(capacity(x), jnp.int32).at[target].set(iota(capacity(x)), mode="drop")
    return take_tokens(x, source, (*x.offsets[:-1], take_rows(before, x.offsets[-1])))


def sequence_erase(ids: Ragged, tokens: Sequence[int]) -> Ragged:
    """Remove from `ids` every id that `tokens` lists. A sequence that loses all its ids stays, empty."""
    expect_ids(ids, "sequence_erase")
    unwanted = as_integers(tokens, "sequence_erase: 'tokens'")
    dtype = int32_if_short(ids.dtype)  # In a shorter dtype, a listed id might wrap round.
    keep = ids.map(lambda values: (values.astype(dtype)[:, None] != unwanted.astype(dtype)[None]).all(1))
    return sequence_select(ids, keep)


def sequence_enumerate(ids: Ragged, window: int, *, pad_value: int = 0) -> Ragged:
    """Token t becomes the ids from t to `t + window - 1`, with `pad_value` past the end of its sequence.

    >>> sequence_enumerate(Ragged.from_sequences([[4, 7], [9]]), 2).to_list()
    [[[4, 7], [7, 0]], [[9, 0]]]
    """
    expect_ids(ids, "sequence_enumerate")
    values = ids.values
    shifts = range(expect_count(window, "sequence_enumerate", "'window'"))
    columns = [keep_rows(inside, take_rows(values, at), pad_value) for at, inside in neighbours(ids, shifts)]
    return Ragged(keep_rows(is_real(ids), jnp.stack(columns, 1)), ids.offsets)


def sequence_mask(lengths: Any, max_length: int | None = None) -> jax.Array:
    """bool `[sequences, max_length]`, true at each position before its sequence's length. It is for padded code.

    `max_length` defaults to the greatest length, and must be given under `jit`.

    >>> sequence_mask([2, 0]).tolist()
    [[True, True], [False, False]]
    """
    lengths = as_integers(lengths, "sequence_mask: 'lengths'")
    if max_length is None and is_traced(lengths):
        raise TypeError("sequence_mask: the greatest length is unknown under jit. Pass max_length.")
    if max_length is None:
        max_length = int(np.max(lengths, initial=0))
    if not jax.export.is_symbolic_dim(max_length) and (np.asarray(max_length).dtype.kind not in "iu" or max_length < 0):
        raise ValueError(f"sequence_mask: 'max_length' must be a whole number from 0 up, but got {max_length!r}.")
    refuse(
        lengths < 0,
        "sequence_mask: sequence {sequence} has the length {length}. Give lengths of at least 0.",
        lambda at: {"sequence": at, "length": jnp.asarray(lengths)[at]},
    )
    return iota(max_length)[None] < jnp.asarray(lengths)[:, None]


def lod_reset(x: Batch, like: Ragged | Sequence[int] | Array) -> Ragged:
    """Cut the tokens of a Ragged, or the rows of an array, into the sequences of `like`, a Ragged or a list of offsets.

    The new sequences must hold all the tokens. An array with as many rows as `like.values` has its padding too. A
    gradient or a tangent from JAX has no offsets, and gets the offsets of `like`.

    >>> lod_reset(Ragged.from_sequences([[4, 7], [9, 1]]), [0, 1, 4]).to_list()
    [[4], [7, 9, 1]]
    """
    who = "lod_reset"
    if isinstance(x, Ragged) and is_derivative(x):
        x = x.values
    tokens: Any
    if isinstance(x, Ragged):
        values = x.values
        tokens = x.offsets[-1][-1]
    else:
        values = x
        tokens = expect_array(x, who, "'x'").shape[0]
    if isinstance(like, Ragged) and not isinstance(x, Ragged) and tokens == capacity(like):
        return Ragged(values, like.offsets)
    if isinstance(like, Ragged):
        offsets = like.offsets
    else:
        offsets = (as_integers(like, f"{who}: the offsets"),)
    if not is_traced(offsets):  # The number of tokens may still be traced, so their end is checked below.
        known = np.asarray(offsets[-1])
        check_offsets(known, known.max(initial=0), f"{who}: the offsets", "tokens")
    bounds = jnp.asarray(offsets[-1])
    bad = refuse(
        ((bounds[0] != 0) | (bounds[-1] != tokens) | (jnp.diff(bounds) < 0).any())[None],
        who + ": the offsets must rise from 0 to the {tokens} tokens of 'x', but run from {first} to {last}.",
        lambda _: {"tokens": tokens, "first": bounds[0], "last": bounds[-1]},
    )
    return Ragged(spoil(at_least_one_row(values), bad), offsets)


def sequence_reshape(x: Ragged, width: int) -> Ragged:
    """The numbers of each sequence, in their order, as vectors `[width]`. They must fill whole vectors.

    >>> sequence_reshape(Ragged.from_offsets([[1, 2], [3, 4], [5, 6], [7, 8]], [0, 2, 4]), 4).to_list()
    [[[1, 2, 3, 4]], [[5, 6, 7, 8]]]
    """
    who = "sequence_reshape"
    each = math.prod(expect_ragged(x, who, "'x'").row_shape)
    width = expect_count(width, who, "'width'")
    # Each run of `old` tokens makes `new` tokens.
    old = width // math.gcd(each, width)
    new = each // math.gcd(each, width)
    lengths = jnp.diff(x.offsets[-1])
    bad = refuse(
        lengths % old != 0,
        f"{who}: sequence {{sequence}} has {{tokens}} tokens of {each} numbers, which do not fill vectors of {width}. "
        f"Cut it to a multiple of {old} tokens with ops.sequence_slice.",
        lambda at: {"sequence": sequence_at(x.offsets[:-1], at), "tokens": lengths[at]},
    )
    # Even where nothing raises, the tokens that are left over still stay out of the next sequence.
    if old == 1:
        whole = x
    else:
        whole = sequence_slice(x, 0, as_pooled(lengths // old * old, x))
    groups = ceil_div(capacity(whole), old)
    values = resize(keep_rows(is_real(whole), whole.values), groups * old).reshape(groups * new, width)
    reshaped = Ragged(values, (*x.offsets[:-1], whole.offsets[-1] // old * new))
    if old == 1:
        return reshaped
    return spoil_even_if_empty(reshaped, bad)
