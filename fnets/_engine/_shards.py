"""The host's half of the engine: cutting a batch into shards of one shape, and putting results back in order.

Shards have equal numbers of slots. A spare slot holds a copy of the batch's shortest example and has no weight. An
empty sequence or a row of zeros there could send NaN back through a user's normalisation; a real example cannot.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fnets._inputs import as_numbers, describe, is_array, refuse_foreign
from fnets._lookups import dictionary
from fnets._names import named_leaves, structure
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._shapes import is_traced, round_up

_MOST_IDS_FOR_A_SCRATCH_TABLE = 1 << 24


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


def token_counts(x: Ragged, which: np.ndarray) -> np.ndarray:
    starts, ends = which, which + 1
    for offsets in x.offsets:
        starts, ends = offsets[starts], offsets[ends]
    return ends - starts


def encode_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, and the place among them of each. A scratch table does it without a sort."""
    if not len(ids) or ids.min() < 0 or (top := int(ids.max())) > _MOST_IDS_FOR_A_SCRATCH_TABLE:
        distinct, index = np.unique(ids, return_inverse=True)
        return distinct, index.astype(np.int32)
    scratch, wide, token = np.empty(top + 1, np.int32), ids.astype(np.intp), np.arange(len(ids), dtype=np.int32)
    scratch[wide] = token
    distinct = np.sort(ids[scratch.take(wide) == token])  # In order, a table's rows are read and written faster.
    scratch[distinct] = token[: len(distinct)]
    return distinct, scratch.take(wide)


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
    slots = max(slots, -(-len(work) // shards))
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


def _stack(parts: Sequence[np.ndarray], rows: int, repeat: int | None = None) -> np.ndarray:
    """Fill each part up with zeros, or with its entry at `repeat`."""
    out = np.zeros((len(parts), rows, *parts[0].shape[1:]), parts[0].dtype)
    for row, part in zip(out, parts, strict=True):
        row[: len(part)] = part
        if repeat is not None and len(part):
            row[len(part) :] = part[repeat]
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
            store = dictionary(_stack(distinct, next(room), repeat=0), store)
        outer, *inner = zip(*(piece.offsets for piece in pieces), strict=True)
        return Ragged(store, (np.stack(outer), *(_stack(level, next(room) + 1, repeat=-1) for level in inner)))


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


class Capacities:
    """Chooses shapes so that few are compiled: one that is known if it fits, or else a new one with room to spare."""

    _PATIENCE = 8  # Batches that run in a shape far too large before they get one of their own.

    _OPERATIONS_IN_A_COMPILATION = 2e12  # What a CPU does in the time that a large model takes to compile.

    def __init__(self, token_cost: int = 0) -> None:
        """`token_cost` is the arithmetic that a row of filler causes, where that is known."""
        self._token_cost = token_cost
        self.restore(((), ()))

    def restore(self, state: Any) -> None:
        self._known = [tuple(shape) for shape in state[0]]
        self._oversized = collections.Counter({tuple(key): count for key, count in state[1]})

    def _tightened(self, shape: tuple[int, ...], tokens: int, slots: int) -> tuple[int, ...]:
        """A shape with less filler, once batches of this size have spent on filler what compiling it costs."""
        snug = round_up(tokens)
        if shape[0] > 1.1 * snug:
            self._oversized[slots, snug, "operations"] += (shape[0] - snug) * self._token_cost
            if self._oversized[slots, snug, "operations"] > self._OPERATIONS_IN_A_COMPILATION:
                shape = (snug, *shape[1:])
                self._known.append((slots, *shape))
        return shape

    def state(self) -> Any:
        """What a resumed run needs to choose the same shapes, as JSON."""
        return self._known, list(self._oversized.items())

    def reserve(self, sizes: Sequence[int], shards: Shards) -> None:
        """Start with a shape for the batch that has the most tokens. Its other sizes may not be the greatest."""
        shape = (_round(size * (1.06 if number else 1)) for number, size in enumerate(sizes))
        self._known.append((shards.examples.shape[1], *shape))

    def choose(self, sizes: Sequence[int], shards: Shards) -> tuple[int, ...]:
        slots = shards.examples.shape[1]
        known = [shape[1:] for shape in self._known if shape[0] == slots and len(shape) == len(sizes) + 1]
        fitting = [shape for shape in known if all(room >= size for room, size in zip(shape, sizes, strict=True))]
        if fitting:
            best, key = min(fitting, key=sum), (slots, sum(sizes).bit_length())
            if sum(best) <= 2.5 * sum(sizes) + 2048:
                return self._tightened(best, sizes[0], slots) if sizes else best
            self._oversized[key] += 1
            if self._oversized[key] <= self._PATIENCE and sum(best) <= 16 * sum(sizes) + 65536:
                return best
        # Totals over more examples vary less, and the first size, the tokens, varies most.
        spread = min(1.7 / math.sqrt(shards.examples.size), 0.6)
        shape = tuple(_round(size * (1 + spread / (2 if number else 1))) for number, size in enumerate(sizes))
        for other in known:  # Grow past near neighbours, or sizes that peak in turn would each cost a compilation.
            if sum(other) <= 1.25 * sum(shape):
                shape = tuple(map(max, shape, other))
        self._known.append((slots, *shape))
        return shape


def _round(size: float) -> int:
    step = 1 << max(int(size).bit_length() - 5, 5)
    return (int(size) // step + 1) * step
