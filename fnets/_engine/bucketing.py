"""Which examples share a shard, and which shape it is padded to, so that few shapes are compiled and little is padding.

Training learns its shapes from its batches. It pads with copies of a real example, because zeros can give NaN
gradients. Prediction has fixed shapes, so that equal requests give equal bits and all can be compiled ahead, and it
pads with empty sequences.
"""

import bisect
import collections
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._core import Ragged, ceil_div, round_coarsely
from fnets._engine.packing import PaddedSize, Piece, Shards, count_tokens
from fnets._engine.replicas import Replicas
from fnets.ops import current_tuning, tuned_for
from fnets.runtime import is_ragged, round_up

LEAST_TOKENS = 64
_TOKENS_FOR_A_SLOT = 16
_REQUEST_ROOMS = (LEAST_TOKENS, 256, 1024, 4096)
_REQUEST_CHUNK = _REQUEST_ROOMS[-1]
_MOST_TOKENS_IN_A_REQUEST = 65536
_MOST_EXAMPLES_IN_A_REQUEST = 4096
BULK_CHUNK = 65536
_BULK_AT_ONCE = 4 * BULK_CHUNK  # Over all devices: those of a CPU share its memory.
_BULK_SLOTS = 2048

_PATIENCE = 8  # Batches that run in a shape far too large before they get one of their own.
_CHEAP_TOKEN = 100_000  # Operations.
_SMALL_SHARD = 4096  # Tokens. If they are cheap, half as many more cost less than the step's fixed work.


def _deal(work: np.ndarray, shards: int, slots: int) -> tuple[list[Any], int]:
    """Heaviest first, each to the lightest shard that has a slot left. Returns the shards and the heaviest load."""
    dealt: list[list[int]] = [[] for _ in range(shards)]
    unfilled = [(0, shard) for shard in range(shards)]
    heaviest = 0
    weights = work.tolist()
    for item in np.argsort(-work, kind="stable").tolist():
        load, shard = heapq.heappop(unfilled)
        dealt[shard].append(item)
        heaviest = max(heaviest, load + weights[item])
        if len(dealt[shard]) < slots:
            heapq.heappush(unfilled, (load + weights[item], shard))
    return [np.array(items, np.intp) for items in dealt], heaviest


def _balance(work: np.ndarray, shards: int, slots: int) -> tuple[list[Any], int]:
    """The positions of each shard's examples, and the slots of a shard."""
    if shards == 1:
        return [np.arange(len(work))], slots
    positions, heaviest = _deal(work, shards, slots)
    if heaviest > 1.1 * work.sum() / shards + 256:  # More slots mean another compilation, so they must be worth it.
        free, lighter = _deal(work, shards, len(work))
        if heaviest > 1.1 * lighter + 256:
            return free, max(slots, round_up(max(map(len, free)), 1))
    return positions, slots


def _round(size: float) -> int:
    step = 1 << max(int(size).bit_length() - 5, 5)
    return (int(size) // step + 1) * step


def _with_spare(size: int) -> float:
    """Three standard deviations of a count, and at least 6%."""
    return size + max(3 * math.sqrt(size), 0.06 * size)


class LearnedBuckets:
    """Deals a batch to shards of about equal tokens, in a shape that is known if one fits, or else a new one with room.

    A shape is a shard's slots, followed by the sizes that vary: each Ragged's tokens, distinct ids and inner sequences.

    Args:
        microbatches: the shards of each device.
        token_cost: the arithmetic that a token of padding causes, where that is known.
        adds_examples: False for a function that may mix its examples, and so would see the copies that fill a shape.
    """

    def __init__(
        self, replicas: Replicas, microbatches: int = 1, token_cost: int = 0, *, adds_examples: bool = True
    ) -> None:
        self._shards = replicas.count * microbatches
        self._token_cost = token_cost
        self._mine = [device * microbatches + number for device in replicas.mine for number in range(microbatches)]
        with tuned_for(replicas.platform):
            self._compilation_cost = current_tuning().compilation_cost
        self._known: list[tuple[int, ...]] = []
        self._oversized: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._adds_examples = adds_examples

    def state(self) -> Any:
        """What a resumed run needs to choose the same shapes, as JSON."""
        return self._known, list(self._oversized.items())

    def restore(self, state: Any) -> bool:
        """Take up what `state` gave. That is only a hint, so one in an unknown form is dropped."""
        try:
            known = [tuple(map(int, shape)) for shape in state[0]]
            oversized = collections.Counter({tuple(key): count for key, count in state[1]})
        except (TypeError, ValueError, LookupError):
            return False
        self._known = known
        self._oversized = oversized
        return True

    def reserve(self, batch: Any, heaviest: Sequence[np.ndarray], slots: int | None) -> None:
        """Start with a shape for the batches that have the most tokens. Their other sizes may not be the greatest."""
        cuts = [self._cut(batch, examples, slots) for examples in heaviest]
        slots, *sizes = map(max, zip(*((slots, *sizes) for _, slots, sizes in cuts), strict=True))
        pieces = cuts[0][0].pieces[self._mine[0]]
        is_tokens = [number == 0 for piece in pieces for number, _ in enumerate(_varying_sizes([piece]))]
        padded_sizes = (size if exact else _with_spare(size) for size, exact in zip(sizes, is_tokens, strict=True))
        if self._token_cost < _CHEAP_TOKEN and max(sizes, default=0) <= _SMALL_SHARD:
            self._known.append((slots, *[round_coarsely(max(sizes, default=0))] * len(sizes)))
        else:
            self._known.append((slots, *map(_round, padded_sizes)))

    def split(self, batch: Any, examples: np.ndarray | None = None, slots: int | None = None) -> Shards:
        """These examples of a batch on the host, by default all. `slots` is a shard's, if the caller knows it."""
        shards, slots, sizes = self._cut(batch, examples, slots)
        chosen = iter(self._choose(slots, sizes))

        def padded_size(piece: Piece) -> PaddedSize:
            if not piece.offsets:
                return PaddedSize(slots)
            tokens = next(chosen)
            distinct = 0 if piece.distinct is None else next(chosen)
            return PaddedSize(tokens, distinct, (slots, *(next(chosen) for _ in piece.offsets[1:])))

        shards.padded_sizes = list(map(padded_size, shards.pieces[self._mine[0]]))
        return shards

    def _cut(self, batch: Any, examples: np.ndarray | None, slots: int | None) -> tuple[Shards, int, list[int]]:
        members, tree = jax.tree.flatten(batch, is_leaf=is_ragged)
        if examples is None:
            examples = np.arange(len(members[0]))
        work = 1 + count_tokens(members, examples)
        needed = ceil_div(len(examples), self._shards)
        if not self._adds_examples:
            slots = needed
        else:
            slots = max(slots or self._choose_slots(needed, work), needed)
        positions, slots = _balance(work, self._shards, slots)
        pieces = {}
        for number in range(self._shards):  # Cutting the other processes' too takes less time than asking their sizes.
            which = np.full(slots, examples[work.argmin()])
            which[: len(positions[number])] = examples[positions[number]]
            pieces[number] = [Piece.cut(x, which) for x in members]
        sizes = [max(column) for column in zip(*map(_varying_sizes, pieces.values()), strict=True)]
        return Shards(tree, {number: pieces[number] for number in self._mine}, (), positions, examples), slots, sizes

    def _choose_slots(self, needed: int, work: np.ndarray) -> int:
        """Batches may differ in their number of examples, as those that fill a token budget do."""
        if not self._known:
            return needed
        fitting = [shape for shape in self._known if shape[0] >= needed]
        if fitting:
            slots, *sizes = min(fitting)
            copies = (slots - needed) * int(work.min())
            if copies <= work.sum() / self._shards:
                return slots
            self._oversized["slots", needed.bit_length()] += 1
            if self._oversized["slots", needed.bit_length()] <= _PATIENCE and copies <= slots + sum(sizes):
                return slots
        return round_up(int(1.25 * needed), 1)

    def _choose(self, slots: int, sizes: Sequence[int]) -> tuple[int, ...]:
        known = [shape[1:] for shape in self._known if shape[0] == slots and len(shape) == len(sizes) + 1]
        fitting = [
            shape for shape in known if all(capacity >= size for capacity, size in zip(shape, sizes, strict=True))
        ]
        if fitting:
            best = min(fitting, key=sum)
            key = (slots, sum(sizes).bit_length())
            if sum(best) <= 2.5 * sum(sizes) + 2048:
                if sizes:
                    return self._tightened(best, sizes[0], slots)
                return best
            self._oversized[key] += 1
            if self._oversized[key] <= _PATIENCE and sum(best) <= 16 * sum(sizes) + 65536:
                return best
        # Totals over more examples vary less, and the first size, the tokens, varies most.
        spread = min(1.7 / math.sqrt(self._shards * slots), 0.6)
        shape = tuple(_round(size * (1 + spread / (2 if number else 1))) for number, size in enumerate(sizes))
        for other in known:  # Grow past near neighbours, or sizes that peak in turn would each cost a compilation.
            if sum(other) <= 1.25 * sum(shape):
                shape = tuple(map(max, shape, other))
        self._known.append((slots, *shape))
        return shape

    def _tightened(self, shape: tuple[int, ...], tokens: int, slots: int) -> tuple[int, ...]:
        """A shape with less padding, once batches of this size have spent on padding what compiling it costs."""
        snug = round_up(tokens)
        if shape[0] > 1.1 * snug:
            self._oversized[slots, snug, "operations"] += (shape[0] - snug) * self._token_cost
            if self._oversized[slots, snug, "operations"] > self._compilation_cost:
                shape = (snug, *shape[1:])
                self._known.append((slots, *shape))
        return shape


def _varying_sizes(pieces: Sequence[Piece]) -> Iterator[int]:
    for piece in pieces:
        if piece.offsets:
            padded_size = piece.needs()
            yield from (padded_size.rows,) if piece.distinct is None else (padded_size.rows, padded_size.distinct)
            yield from padded_size.sequences[1:]


def power_of_two(size: int, least: int = 1) -> int:
    """The least power of two that is at least both."""
    return 1 << (max(size, least) - 1).bit_length()


def _chunks(ends: np.ndarray, tokens: int, slots: int) -> list[range]:
    chunks = []
    start = 0
    while start < len(ends) - 1:
        stop = int(ends.searchsorted(ends[start] + tokens, side="right")) - 1
        chunks.append(range(start, min(max(stop, start + 1), start + slots)))
        start = chunks[-1].stop
    return chunks


def _even_chunks(ends: np.ndarray, tokens: int, slots: int, devices: int) -> list[range]:
    """Chunks as small as they can be without another round of the devices, so that none waits for a fuller one."""
    chunks = _chunks(ends, tokens, slots)
    if devices == 1 or not devices <= len(chunks) <= 16 * devices:
        return chunks
    most = ceil_div(len(chunks), devices) * devices
    least = bisect.bisect_left(range(tokens), True, key=lambda size: len(_chunks(ends, size, slots)) <= most, lo=1)
    return _chunks(ends, least, slots)


class FixedBuckets(NamedTuple):
    """Cuts any number of examples into chunks of neighbours, in a few shapes that depend on the input alone.

    A request goes in small chunks, of which there are eight shapes: one example or several, in 64, 256, 1,024 or 4,096
    tokens. Bulk goes in large chunks, in which words repeat more, with one shape for the whole call. Where there is a
    chunk for each device, they share the work evenly. An example too long for a chunk gets one of its own.

    Attributes:
        slots, tokens: the sizes that a stored program cannot vary.
    """

    slots: int | None = None
    tokens: int | None = None

    def _request_size(self, examples: int, tokens: int, levels: int) -> PaddedSize:
        capacity = LEAST_TOKENS
        while capacity < tokens or capacity < examples * _TOKENS_FOR_A_SLOT:
            capacity *= 4 if capacity < _REQUEST_CHUNK else 2
        slots = self.slots or (1 if examples == 1 else capacity // _TOKENS_FOR_A_SLOT)
        capacity = self.tokens or capacity
        return PaddedSize(capacity, capacity, (slots, *[capacity] * (levels - 1)))

    def plan(self, members: Sequence[Any], devices: int) -> list[tuple[list[range], PaddedSize]]:
        """Rounds of a chunk for one device or for each, with the room that each Ragged starts with."""
        count = len(members[0])
        raggeds = [x for x in members if is_ragged(x)]
        levels = max((x.levels for x in raggeds), default=1)
        if count == levels == len(raggeds) == 1 and not self.tokens:  # The usual request: every microsecond shows.
            return [([range(1)], self._request_size(1, int(raggeds[0].offsets[0][1]), 1))]
        starts = [list(itertools.accumulate(x.offsets, lambda outer, inner: inner[outer])) for x in raggeds]
        sizes = np.diff([np.zeros(count + 1, np.int32), *itertools.chain(*starts)]).max(0)  # Sequences count as tokens.
        if self.tokens and sizes.max() > self.tokens:
            raise ValueError(
                f"Sequence {sizes.argmax()} has {sizes.max():,} tokens, but this model was saved with a capacity of "
                f"{self.tokens:,}. Shorten it, or save the model with a greater capacity."
            )
        ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        is_bulk = ends[-1] > _MOST_TOKENS_IN_A_REQUEST or count > _MOST_EXAMPLES_IN_A_REQUEST
        tokens = _REQUEST_CHUNK
        slots = _REQUEST_CHUNK // _TOKENS_FOR_A_SLOT
        if is_bulk:
            share = min(int(1.1 * ends[-1]), _BULK_AT_ONCE) // devices
            tokens = min(power_of_two(share, _REQUEST_CHUNK), BULK_CHUNK)
            slots = _BULK_SLOTS
        tokens = self.tokens or tokens
        slots = self.slots or slots
        loads = {
            chunk: int(ends[chunk.stop] - ends[chunk.start]) for chunk in _even_chunks(ends, tokens, slots, devices)
        }
        rounds = [([chunk], self._request_size(1, load, levels)) for chunk, load in loads.items() if load > tokens]
        chunks = [chunk for chunk, load in loads.items() if load <= tokens]
        if not chunks:
            return rounds
        most = max(map(len, chunks))
        heaviest = max(loads[chunk] for chunk in chunks)
        padded_size = self._request_size(most, heaviest, levels)
        if is_bulk and not self.tokens:
            padded_size = self._bulk_size(raggeds, starts, chunks, power_of_two(heaviest, _REQUEST_CHUNK))
        elif not is_bulk and 1 < devices <= len(chunks):
            padded_size = self._request_size(2, _REQUEST_CHUNK, levels)
        elif not is_bulk:
            devices = 1
        chunks += [range(0)] * (-len(chunks) % devices)
        return rounds + [(chunks[first : first + devices], padded_size) for first in range(0, len(chunks), devices)]

    def _bulk_size(
        self, raggeds: list[Ragged], starts: list[list[np.ndarray]], chunks: list[range], tokens: int
    ) -> PaddedSize:
        """`starts` holds, for each Ragged and level, where each example's entries begin."""
        inner = [
            power_of_two(max(int(level[c.stop] - level[c.start]) for level in filter(np.size, depth) for c in chunks))
            for depth in itertools.zip_longest(*(own[:-1] for own in starts), fillvalue=())
        ]
        top = max((int(x.values.max(initial=0)) for x in raggeds if x.dtype == np.int32), default=tokens)
        slots = self.slots or power_of_two(max(map(len, chunks)), 256)
        return PaddedSize(
            tokens, min(tokens // 4, round_up(top + 1, 1024)), (slots, *(max(n, tokens // 8) for n in inner))
        )

    def split(self, batch: Any, replicas: Replicas) -> Iterator[Shards]:
        """The shards of each round, for a batch on the host."""
        members, tree = jax.tree.flatten(batch, is_leaf=is_ragged)
        return _cut_rounds(members, tree, self.plan(members, replicas.count), replicas)

    def every_request(self, like: Any, replicas: Replicas) -> Iterator[Shards]:
        """Shards with no examples, in every shape that a request for batches like this one can have."""
        members, tree = jax.tree.flatten(like, is_leaf=is_ragged)
        levels = max((x.levels for x in members if is_ragged(x)), default=1)
        padded_sizes = dict.fromkeys(
            self._request_size(count, size, levels) for size in _REQUEST_ROOMS for count in (1, 2)
        )
        shared = ([range(0)] * replicas.count, self._request_size(2, _REQUEST_CHUNK, levels))
        return _cut_rounds(
            members, tree, [*(([range(0)], padded_size) for padded_size in padded_sizes), shared], replicas
        )


def _cut_rounds(
    members: Sequence[Any], tree: Any, rounds: list[tuple[list[range], PaddedSize]], replicas: Replicas
) -> Iterator[Shards]:
    grown: dict[
        PaddedSize, PaddedSize
    ] = {}  # PaddedSize for distinct ids is a guess, which grows when a chunk has more.
    for chunks, planned in rounds:
        padded_size = grown.get(planned, planned)
        mine = replicas.mine if len(chunks) > 1 else [0]
        pieces = {number: [Piece.cut(x, chunks[number], padded_size.distinct) for x in members] for number in mine}
        if padded_size.distinct < padded_size.rows:
            most = [max(piece.needs().distinct for own in pieces.values() for piece in own)]
            distinct = (replicas.greatest(most) if len(chunks) > 1 else most)[0]
            if distinct > padded_size.distinct:
                padded_size = grown[planned] = padded_size._replace(distinct=power_of_two(distinct))
        padded_sizes = [
            PaddedSize(padded_size.rows, padded_size.distinct, padded_size.sequences[: x.levels])
            if is_ragged(x)
            else PaddedSize(padded_size.sequences[0])
            for x in members
        ]
        yield Shards(tree, pieces, padded_sizes, chunks)
