"""The host's half of the engine: cutting a batch into shards of one shape, and putting results back in order.

Shards have equal numbers of slots. A spare slot holds a copy of the batch's shortest example and has no weight. An
empty sequence or a row of zeros there could send NaN back through a user's normalisation; a real example cannot.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fnets._ids import encode_ids, fill_ids, token_counts
from fnets._inputs import as_numbers, describe, is_array, refuse_foreign
from fnets._lookups import dictionary
from fnets._names import named_leaves, structure
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._shapes import ceil_div, is_traced, round_up


def check_batch(batch: Any) -> int:
    """The number of examples, on which all members must agree."""
    members = named_leaves(batch, "batch")
    for name, member in members.items():
        refuse_foreign(member, f"The batch member '{name}'")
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
    def move(name: str, x: Any) -> Any:
        if is_ragged(x):
            return Ragged(np.asarray(x.values), tuple(map(np.asarray, x.offsets)))
        return as_numbers(np.asarray(x), f"The batch member '{name}'")

    if is_traced(batch):
        raise TypeError("A batch is split on the host, so this cannot run under jit or grad. It compiles by itself.")
    return structure(batch).unflatten([move(*pair) for pair in named_leaves(batch, "batch").items()])


def _deal(work: np.ndarray, shards: int, slots: int) -> tuple[list[list[int]], int]:
    """Heaviest first, each to the lightest shard that has a slot left. Returns the hands and the heaviest load."""
    hands: list[list[int]] = [[] for _ in range(shards)]
    open_hands, heaviest, weights = [(0, shard) for shard in range(shards)], 0, work.tolist()
    for item in np.argsort(-work, kind="stable").tolist():
        load, shard = heapq.heappop(open_hands)
        hands[shard].append(item)
        heaviest = max(heaviest, load + weights[item])
        if len(hands[shard]) < slots:
            heapq.heappush(open_hands, (load + weights[item], shard))
    return hands, heaviest


def _balance(work: np.ndarray, shards: int, slots: int) -> tuple[list[Any], int]:
    slots = max(slots, ceil_div(len(work), shards))
    if shards == 1:
        return [np.arange(len(work))], slots
    hands, heaviest = _deal(work, shards, slots)
    if heaviest > 1.1 * work.sum() / shards + 256:  # More slots mean another compilation, so they must be worth it.
        free, lighter = _deal(work, shards, len(work))
        if heaviest > 1.1 * lighter + 256:
            return free, max(slots, round_up(max(map(len, free)), 1))
    return hands, slots


@dataclasses.dataclass
class Shards:
    """A batch in pieces that have yet to be filled up to one shape."""

    tree: Any
    examples: np.ndarray  # [shards, slots]: which example each slot holds, for all shards.
    counts: np.ndarray  # [shards]: how many of the first slots are not spare.
    pieces: list[list[Any]]  # For each member, for each of this process's shards: an array, or a Ragged's arrays.

    def sizes(self) -> list[int]:
        """The lengths that vary from batch to batch."""
        ragged = (shards for shards in self.pieces if isinstance(shards[0], _Piece))
        return [max(column) for shards in ragged for column in zip(*(piece.sizes() for piece in shards), strict=True)]

    def stack(self, capacities: Iterable[int]) -> Any:
        """The batch with a first axis of shards. `capacities` answer to `sizes`."""
        room = iter(capacities)
        members = [_Piece.stack(p, room) if isinstance(p[0], _Piece) else np.stack(p) for p in self.pieces]
        return self.tree.unflatten(members)


def _stack(parts: Sequence[np.ndarray], rows: int, repeat_last: bool = False) -> np.ndarray:
    """Fill each part up with zeros, or with its last entry."""
    out = np.zeros((len(parts), rows, *parts[0].shape[1:]), parts[0].dtype)
    for row, part in zip(out, parts, strict=True):
        row[: len(part)] = part
        if repeat_last:
            row[len(part) :] = part[-1]
    return out


@dataclasses.dataclass
class _Piece:
    values: np.ndarray  # For ids, the index into `distinct`.
    distinct: np.ndarray | None
    offsets: list[np.ndarray]

    @classmethod
    def cut(cls, x: Ragged, which: np.ndarray) -> "_Piece":
        values, offsets = select_sequences(x, which)
        if values.ndim > 1 or values.dtype.kind not in "iu":
            return cls(values, None, offsets)
        distinct, index = encode_ids(values)
        return cls(index, distinct, offsets)

    def sizes(self) -> list[int]:
        arrays = [self.values] if self.distinct is None else [self.values, self.distinct]
        return [*map(len, arrays), *(len(level) - 1 for level in self.offsets[1:])]

    @staticmethod
    def stack(pieces: list["_Piece"], room: Any) -> Ragged:
        store: Any = _stack([piece.values for piece in pieces], next(room))
        if distinct := [piece.distinct for piece in pieces if piece.distinct is not None]:
            store = dictionary(np.stack(list(map(fill_ids, distinct, itertools.repeat(next(room))))), store)
        outer, *inner = zip(*(piece.offsets for piece in pieces), strict=True)
        return Ragged(store, (np.stack(outer), *(_stack(level, next(room) + 1, repeat_last=True) for level in inner)))


def split(batch: Any, which: np.ndarray, shards: int, mine: Iterable[int], slots: int = 1) -> Shards:
    """Deal the examples `which` of a batch on the host to shards of about equal tokens. Cut out those in `mine`."""
    members, tree = jax.tree.flatten(batch, is_leaf=is_ragged)
    work = sum((token_counts(x, which) for x in members if is_ragged(x)), np.ones(len(which), np.int64))
    hands, slots = _balance(work, shards, slots)
    examples = np.full((shards, slots), which[work.argmin()])
    for row, hand in zip(examples, hands, strict=True):
        row[: len(hand)] = which[hand]
    rows = [examples[shard] for shard in mine]
    pieces = [[_Piece.cut(x, row) if is_ragged(x) else x[row] for row in rows] for x in members]
    return Shards(tree, examples, np.array([len(hand) for hand in hands], np.int32), pieces)


def join(outputs: Any, shards: Shards) -> Any:
    """Results with a first axis of shards, as one batch in the order of the examples' numbers."""
    slots = shards.examples.shape[1]
    real = np.flatnonzero(np.arange(slots)[None] < shards.counts[:, None])
    order = real[np.argsort(shards.examples.reshape(-1)[real])]

    def one(x: Any) -> Any:
        if not is_ragged(x):
            return x.reshape(-1, *x.shape[2:])[order]
        # Laid end to end, each shard's filler becomes one more sequence at every level, which nothing selects.
        values, levels = np.asarray(x.values), []
        for depth, offsets in enumerate(x.offsets):
            stride = x.offsets[depth + 1].shape[1] if depth + 1 < x.levels else values.shape[1]
            levels.append((offsets + stride * np.arange(len(offsets))[:, None]).reshape(-1))
        joined = Ragged(values.reshape(-1, *values.shape[2:]), tuple(levels))
        values, levels = select_sequences(joined, order + order // slots)
        return Ragged.from_offsets(values, *levels)

    return jax.tree.map(one, outputs, is_leaf=is_ragged)
