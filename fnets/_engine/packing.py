"""Cutting a batch into shards, packing each into a few arrays of a fixed shape, and putting results back in order.

A batch is any pytree of arrays and Raggeds that share their first axis. Each of those is a member.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._core import (
    Ragged,
    as_numbers,
    dictionary,
    encode_ids,
    expect_fits_jax,
    is_array,
    is_traced,
    named_leaves,
    structure,
)
from fnets.runtime import (
    describe,
    is_ragged,
    join_examples,
    refuse_foreign,
    select_sequences,
    slice_sequences,
    token_counts,
)

_FEW_IDS = 256  # Finding the distinct ones among fewer takes longer than looking all of them up.


def count_examples(batch: Any) -> int:
    """The number of examples, on which all members must agree."""
    members = named_leaves(batch, "batch")
    for name, member in members.items():
        refuse_foreign(member, f"The batch member '{name}'")
        if isinstance(member, str):
            raise TypeError(f"The batch member '{name}' is a string. Encode raw values first, or call fnets.fit.")
        if not (is_ragged(member) or (is_array(member) and member.ndim)):
            raise TypeError(
                f"The batch member '{name}' is {describe(member)}, but each must be an array or a Ragged with one "
                "entry for each example. Turn a list into one with np.asarray or Ragged.from_sequences."
            )
    sizes = {name: len(member) for name, member in members.items()}
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"'{name}' has {size}" for name, size in sizes.items())
        raise ValueError(
            f"The members of a batch must have the same number of examples on their first axis, but {found}."
        )
    if not any(sizes.values()):
        raise ValueError("The batch has no examples. Give at least one.")
    return next(iter(sizes.values()))


def on_host(batch: Any) -> Any:
    """The batch in NumPy arrays, after checking it."""

    def move(name: str, x: Any) -> Any:
        what = f"The batch member '{name}'"
        if is_ragged(x):
            x = Ragged(np.asarray(x.values), tuple(map(np.asarray, x.offsets)))
            values = x.values[: x.offsets[-1][-1]]
        else:
            x = as_numbers(np.asarray(x), what)
            values = x
        expect_fits_jax(values, what)
        return x

    count_examples(batch)
    if is_traced(batch):
        raise TypeError("A batch is split on the host, so this cannot run under jit or grad. It compiles by itself.")
    return structure(batch).unflatten([move(*pair) for pair in named_leaves(batch, "batch").items()])


def count_tokens(batch: Any, which: np.ndarray) -> np.ndarray:
    """The tokens of each of these examples, over all the Raggeds of a batch on the host."""
    counts = (token_counts(x, which) for x in jax.tree.leaves(batch, is_leaf=is_ragged) if is_ragged(x))
    return sum(counts, np.zeros(len(which), np.int64))


class PaddedSize(NamedTuple):
    """The sizes of a member: its rows or tokens, and for a Ragged its distinct ids and the sequences of each level."""

    rows: int
    distinct: int = 0
    sequences: tuple[int, ...] = ()

    @property
    def slots(self) -> int:
        """The number of examples that it has room for."""
        if self.sequences:
            return self.sequences[0]
        return self.rows


class Piece(NamedTuple):
    """Some examples of one member, not yet padded. An array has no offsets, and ids are an index into `distinct`."""

    values: np.ndarray
    distinct: np.ndarray | None = None
    offsets: Sequence[np.ndarray] = ()

    @classmethod
    def cut(cls, x: Any, which: range | np.ndarray, room_for_ids: int = 0) -> "Piece":
        """Finding the distinct ids is skipped where `room_for_ids` holds each token, or each possible id."""
        if not is_ragged(x):
            if isinstance(which, range):
                return cls(x[which.start : which.stop])
            return cls(x[which])
        if isinstance(which, range):
            values, offsets = slice_sequences(x, which)
        else:
            values, offsets = select_sequences(x, which)
        if values.ndim > 1 or values.dtype.kind not in "iu":
            return cls(values, None, offsets)
        if len(values) <= min(room_for_ids, _FEW_IDS):
            return cls(np.arange(len(values), dtype=np.int32), values, offsets)
        if room_for_ids and values.dtype == np.int32:
            top = int(values.view(np.uint32).max())  # Without its sign, a negative id is too great.
            if top < room_for_ids:
                return cls(values, np.arange(top + 1, dtype=np.int32), offsets)
        distinct, index = encode_ids(values)
        return cls(index, distinct, offsets)

    def needs(self) -> PaddedSize:
        distinct = 0 if self.distinct is None else len(self.distinct)
        return PaddedSize(len(self.values), distinct, tuple(len(level) - 1 for level in self.offsets))

    def arrays(self, padded_size: PaddedSize) -> Iterator[tuple[np.ndarray, int, Any]]:
        """Each array with its padded length and its padding. An embedding knows padding by the first distinct id."""
        if self.distinct is None or padded_size.rows <= _FEW_IDS:
            yield self.values, padded_size.rows, 0
        else:  # Spread over all rows, since on an accelerator the gradients that go to one row wait for each other.
            padding = np.arange(padded_size.rows - len(self.values)) % max(len(self.distinct), 1)
            yield self.values, padded_size.rows, padding
        if self.distinct is not None:
            first_id = self.distinct[0] if len(self.distinct) else 0
            yield self.distinct, padded_size.distinct, first_id
        for level, count in zip(self.offsets, padded_size.sequences, strict=True):
            yield level.astype(np.int32, copy=False), count + 1, level[-1]


class Shard(NamedTuple):
    """What a compiled function gets: a padded batch, whose first so many `examples` are real."""

    batch: Any
    examples: jax.Array
    number: jax.Array  # Among the shards of all devices.
    flags: jax.Array  # Whole numbers from the host.


class Shape(NamedTuple):
    """All that a compiled program knows of its shards."""

    tree: Any
    members: tuple[tuple[bool, int], ...]  # Whether each has distinct ids, and its levels.
    lengths: tuple[int | None, ...]  # Of each array that lies in the buffer of integers, and None for the others.

    def unpack(self, packed: Sequence[jax.Array]) -> Shard:
        """Under a trace: one shard from its packed arrays."""
        integers = packed[0]
        others = iter(packed[1:])
        start = 0
        found = []
        for length in self.lengths:
            if length is None:
                found.append(next(others))
            else:
                found.append(integers[start : start + length])
                start += length
        arrays = iter(found)
        members = []
        for has_ids, levels in self.members:
            member: Any = next(arrays)
            if has_ids:
                member = dictionary(next(arrays), member)
            if levels:
                member = Ragged(member, tuple(itertools.islice(arrays, levels)))
            members.append(member)
        batch = self.tree.unflatten(members)
        return Shard(batch, examples=integers[start], number=integers[start + 1], flags=integers[start + 2 :])


@dataclasses.dataclass
class Shards:
    """One or more shards for each device, not yet padded to their common shape."""

    tree: Any
    pieces: dict[int, list[Piece]]  # For each shard of this process, by its number, a piece of each member.
    padded_sizes: Sequence[PaddedSize]
    positions: Sequence[Any]  # For every shard: where in the batch its real examples were.
    names: np.ndarray | None = None  # For each position, the number by which messages call it, if that is another.

    def pack(self, flags: Sequence[int] = ()) -> tuple[Shape, list[np.ndarray]]:
        """Arrays with a first axis of shards. All vectors of int32 share one, because each array costs a transfer."""
        parts = []  # For each shard, what `Piece.arrays` gives for all its members.
        for pieces in self.pieces.values():
            own: list[tuple[np.ndarray, int, Any]] = []
            for piece, padded_size in zip(pieces, self.padded_sizes, strict=True):
                own.extend(piece.arrays(padded_size))
            parts.append(own)
        lengths = tuple(length if x.ndim == 1 and x.dtype == np.int32 else None for x, length, _ in parts[0])
        total = sum(filter(None, lengths))
        packed = [np.empty((len(parts), total + 2 + len(flags)), np.int32)]
        start = 0
        packed[0][:, total:] = [(len(self.positions[number]), number, *flags) for number in self.pieces]
        for column, in_buffer in zip(zip(*parts, strict=True), lengths, strict=True):
            like, length, _ = column[0]
            if in_buffer is None:
                target = np.empty((len(parts), length, *like.shape[1:]), like.dtype)
                packed.append(target)
            else:
                target = packed[0][:, start : start + length]
                start += length
            for shard, (array, _, padding) in enumerate(column):
                target[shard, : len(array)] = array
                target[shard, len(array) :] = padding
        first_pieces = next(iter(self.pieces.values()))
        members = tuple((piece.distinct is not None, len(piece.offsets)) for piece in first_pieces)
        return Shape(self.tree, members, lengths), packed


def take(batch: Any, which: np.ndarray) -> Any:
    """These examples of a batch on the host."""
    return jax.tree.map(lambda x: x[which], batch, is_leaf=is_ragged)


def concatenate(batches: Sequence[Any], counts: Sequence[int]) -> Any:
    """The first `counts[i]` examples of each batch on the host, end to end."""
    return jax.tree.map(lambda *parts: join_examples(parts, counts), *batches, is_leaf=is_ragged)


def join(results: Sequence[tuple[Any, Any]]) -> Any:
    """The results of shards as one batch, in input order. Each result comes after the positions of its examples."""
    positions, outputs = zip(*results, strict=True)
    joined = concatenate(outputs, list(map(len, positions)))
    if len(results) == 1:
        return joined
    order = np.concatenate(positions)
    if (np.diff(order) > 0).all():
        return joined
    return take(joined, np.argsort(order))
