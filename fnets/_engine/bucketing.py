"""How training deals a batch to shards, and which shape it pads them to.

It learns its shapes from its batches, so that few are compiled and little is padding. It pads with copies of a real
example, because zeros can give NaN gradients.
"""

import collections
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fnets._core import ceil_div, round_coarsely
from fnets._engine.packing import PaddedSize, Piece, Shards, count_tokens
from fnets._engine.replicas import Replicas
from fnets.ops import current_tuning, tuned_for
from fnets.runtime import is_ragged, round_up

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


def _holds(shape: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(capacity >= size for capacity, size in zip(shape, sizes, strict=True))


class LearnedBuckets:
    """Deals a batch to shards of about equal tokens. It pads them to a known shape if any fits, or else to a new shape.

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
        """Take up what `state` gave, and return True. The state is only a hint, so an unknown form is dropped."""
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
        shapes = [(own_slots, *own_sizes) for _, own_slots, own_sizes in cuts]
        slots, *sizes = map(max, zip(*shapes, strict=True))
        greatest = max(sizes, default=0)
        if self._token_cost < _CHEAP_TOKEN and greatest <= _SMALL_SHARD:
            self._known.append((slots, *[round_coarsely(greatest)] * len(sizes)))
            return
        first_shards = cuts[0][0]
        is_tokens = []
        for piece in first_shards.pieces[self._mine[0]]:
            is_tokens += [number == 0 for number, _ in enumerate(_varying_sizes([piece]))]
        padded_sizes = (size if exact else _with_spare(size) for size, exact in zip(sizes, is_tokens, strict=True))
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
        fitting = [shape for shape in known if _holds(shape, sizes)]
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
        tokens = [_round(size * (1 + spread)) for size in sizes[:1]]
        others = [_round(size * (1 + spread / 2)) for size in sizes[1:]]
        shape = (*tokens, *others)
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
            yield padded_size.rows
            if piece.distinct is not None:
                yield padded_size.distinct
            yield from padded_size.sequences[1:]
