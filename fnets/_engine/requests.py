"""How prediction cuts its input into chunks, and which shape it pads them to.

The shapes are fixed, so that equal requests give equal bits and all can be compiled ahead. It pads with empty
sequences.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._core import Ragged, ceil_div
from fnets._engine.packing import PaddedSize, Piece, Shards
from fnets._engine.replicas import Replicas
from fnets.runtime import cut_into_chunks, example_sizes, is_ragged, round_up, running_totals, starts_by_level

LEAST_TOKENS = 64
_TOKENS_FOR_A_SLOT = 16
_REQUEST_ROOMS = (LEAST_TOKENS, 256, 1024, 4096)
_SHORT_ROOMS = (13, 28)  # With an encoder's [CLS] and [SEP], they fill the tiles of five rows in which XLA multiplies.
_TOKENS_WORTH_A_DEVICE = 512  # For a large model.
_REQUEST_CHUNK = _REQUEST_ROOMS[-1]
MOST_TOKENS_IN_A_REQUEST = 65536
MOST_EXAMPLES_IN_A_REQUEST = 4096
BULK_CHUNK = 65536
_BULK_AT_ONCE = 4 * BULK_CHUNK  # Over all devices: those of a CPU share its memory.
_BULK_SLOTS = 2048


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest power of two that is at least `size` and at least `least`."""
    return 1 << (max(size, least) - 1).bit_length()


def _even_chunks(ends: np.ndarray, tokens: int, slots: int, devices: int, *, is_shared: bool) -> list[range]:
    """Chunks as small as they can be without another round of the devices, so that none waits for a fuller one.

    Fewer chunks than devices stay as they are, unless the work `is_shared` in any case.
    """
    chunks = cut_into_chunks(ends, tokens, slots)
    if devices == 1 or len(chunks) > 16 * devices or (len(chunks) < devices and not is_shared):
        return chunks
    most = ceil_div(len(chunks), devices) * devices
    least = bisect.bisect_left(
        range(tokens), True, key=lambda size: len(cut_into_chunks(ends, size, slots)) <= most, lo=1
    )
    return cut_into_chunks(ends, least, slots)


class FixedBuckets(NamedTuple):
    """Cuts any number of examples into chunks of neighbours, in a few shapes that depend on the input alone.

    A request goes in small chunks, of which there are eight shapes: one example or several, in 64, 256, 1,024 or 4,096
    tokens. Bulk goes in large chunks, in which words repeat more, with one shape for the whole call. Where there is a
    chunk for each device, they share the work evenly. An example too long for a chunk gets one of its own.

    Attributes:
        slots, tokens: the sizes that a stored program cannot vary.
        least_tokens: the least capacity that the program takes.
        is_large: whether the model has so many weights that each row counts. One example then gets a shape of 13, 28
            or 64 tokens, or else the shape of several. The devices share a request from 512 tokens each.
    """

    slots: int | None = None
    tokens: int | None = None
    least_tokens: int = _SHORT_ROOMS[0]
    is_large: bool = False

    def _request_size(self, examples: int, tokens: int, levels: int) -> PaddedSize:
        """The least shape for a chunk of so many examples and tokens, on one device."""
        rooms: Sequence[int] = _REQUEST_ROOMS
        is_single = examples == 1 and not self.slots
        if self.is_large:
            is_single &= tokens <= LEAST_TOKENS or tokens > _REQUEST_CHUNK  # So that it has no more shapes in all.
            if is_single:
                rooms = [room for room in (*_SHORT_ROOMS, LEAST_TOKENS) if room >= self.least_tokens]
        needed = tokens if is_single else max(tokens, examples * _TOKENS_FOR_A_SLOT)
        capacity = next((room for room in rooms if room >= needed), power_of_two(needed))
        slots = 1 if is_single else capacity // _TOKENS_FOR_A_SLOT
        return self._padded_size(slots, capacity, levels)

    def _shared_size(self, examples: int, tokens: int, levels: int) -> PaddedSize:
        """The shape for chunks of a request that run side by side, of up to so many examples and tokens."""
        capacity = _REQUEST_CHUNK
        if self.is_large and max(tokens, examples * _TOKENS_FOR_A_SLOT) <= _REQUEST_CHUNK // 2:
            capacity //= 2
        return self._padded_size(capacity // _TOKENS_FOR_A_SLOT, capacity, levels)

    def _padded_size(self, slots: int, capacity: int, levels: int) -> PaddedSize:
        capacity = self.tokens or capacity
        return PaddedSize(capacity, capacity, (self.slots or slots, *[capacity] * (levels - 1)))

    def _is_worth_sharing(self, tokens: int, devices: int) -> bool:
        return self.is_large and tokens > devices * _TOKENS_WORTH_A_DEVICE

    def plan(self, members: Sequence[Any], devices: int) -> list[tuple[list[range], PaddedSize]]:
        """Rounds of a chunk for one device or for each, with the room that each Ragged starts with."""
        count = len(members[0])
        raggeds = [x for x in members if is_ragged(x)]
        levels = max((x.levels for x in raggeds), default=1)
        if count == levels == len(raggeds) == 1 and not self.tokens:  # The usual request: every microsecond shows.
            return [([range(1)], self._request_size(1, int(raggeds[0].offsets[0][1]), 1))]
        sizes = example_sizes(members)
        if self.tokens and sizes.max() > self.tokens:
            raise ValueError(
                f"Sequence {sizes.argmax()} has {sizes.max():,} tokens, but this model was saved with a capacity of "
                f"{self.tokens:,}. Shorten it, or save the model with a greater capacity."
            )
        ends = running_totals(sizes)
        is_bulk = ends[-1] > MOST_TOKENS_IN_A_REQUEST or count > MOST_EXAMPLES_IN_A_REQUEST
        tokens = _REQUEST_CHUNK
        slots = _REQUEST_CHUNK // _TOKENS_FOR_A_SLOT
        if is_bulk:
            share = min(int(1.1 * ends[-1]), _BULK_AT_ONCE) // devices
            tokens = min(power_of_two(share, _REQUEST_CHUNK), BULK_CHUNK)
            slots = _BULK_SLOTS
        tokens = self.tokens or tokens
        slots = self.slots or slots
        chunks = _even_chunks(ends, tokens, slots, devices, is_shared=self._is_worth_sharing(int(ends[-1]), devices))
        loads = {chunk: int(ends[chunk.stop] - ends[chunk.start]) for chunk in chunks}
        rounds = [([chunk], self._request_size(1, load, levels)) for chunk, load in loads.items() if load > tokens]
        chunks = [chunk for chunk, load in loads.items() if load <= tokens]
        if not chunks:
            return rounds
        most = max(map(len, chunks))
        heaviest = max(loads[chunk] for chunk in chunks)
        padded_size = self._request_size(most, heaviest, levels)
        if is_bulk and not self.tokens:
            padded_size = self._bulk_size(raggeds, chunks, power_of_two(heaviest, _REQUEST_CHUNK))
        elif not is_bulk and 1 < devices <= len(chunks):
            padded_size = self._shared_size(most, heaviest, levels)
        elif not is_bulk:
            devices = 1
        chunks += [range(0)] * (-len(chunks) % devices)
        return rounds + [(chunks[first : first + devices], padded_size) for first in range(0, len(chunks), devices)]

    def _bulk_size(self, raggeds: list[Ragged], chunks: list[range], tokens: int) -> PaddedSize:
        inner_starts = [starts_by_level(x)[:-1] for x in raggeds]
        inner = []  # The room for sequences on each inner level.
        for of_level in itertools.zip_longest(*inner_starts):
            most = max(_most_in_a_chunk(starts, chunks) for starts in of_level if starts is not None)
            inner.append(max(power_of_two(most), tokens // 8))
        top = max((int(x.values.max(initial=0)) for x in raggeds if x.dtype == np.int32), default=tokens)
        distinct = min(tokens // 4, round_up(top + 1, 1024))
        slots = self.slots or power_of_two(max(map(len, chunks)), 256)
        return PaddedSize(tokens, distinct, (slots, *inner))

    def split(self, batch: Any, replicas: Replicas) -> Iterator[Shards]:
        """The shards of each round, for a batch on the host."""
        members, tree = jax.tree.flatten(batch, is_leaf=is_ragged)
        return _cut_rounds(members, tree, self.plan(members, replicas.count), replicas)

    def every_request(self, like: Any, replicas: Replicas, examples: int, tokens: int) -> Iterator[Shards]:
        """Shards with no examples, in every shape that a request for batches like this one can have.

        A request has up to so many `examples`, each of up to so many `tokens`.
        """
        members, tree = jax.tree.flatten(like, is_leaf=is_ragged)
        levels = max((x.levels for x in members if is_ragged(x)), default=1)
        total = min(examples * tokens, MOST_TOKENS_IN_A_REQUEST)
        most_examples = self.slots or _REQUEST_CHUNK // _TOKENS_FOR_A_SLOT
        most_tokens = self.tokens or _REQUEST_CHUNK
        fullest = (min(examples, most_examples), min(total, most_tokens))
        alone = [self._request_size(1, size, levels) for size in _sizes_up_to(tokens)]
        if examples > 1:
            alone += [self._request_size(2, size, levels) for size in _sizes_up_to(fullest[1])]
            alone += [self._request_size(count, 0, levels) for count in range(2, fullest[0] + 1)]
        rounds = [([range(0)], size) for size in dict.fromkeys(alone)]
        may_be_cut = total > most_tokens or examples > most_examples or self._is_worth_sharing(total, replicas.count)
        if may_be_cut and examples >= replicas.count > 1:
            shared = [self._shared_size(1, 0, levels), self._shared_size(*fullest, levels)]
            rounds += [([range(0)] * replicas.count, size) for size in dict.fromkeys(shared)]
        return _cut_rounds(members, tree, rounds, replicas)


def _most_in_a_chunk(starts: np.ndarray, chunks: list[range]) -> int:
    """The most entries of a level that any chunk has. The entries of example i begin at `starts[i]`."""
    return max(int(starts[chunk.stop] - starts[chunk.start]) for chunk in chunks)


def _sizes_up_to(tokens: int) -> list[int]:
    """Sizes of up to so many `tokens`, which between them reach every shape."""
    limits = (*_SHORT_ROOMS, *(1 << bits for bits in range(tokens.bit_length())))
    return [*(size for size in limits if size < tokens), tokens]


def _cut_rounds(
    members: Sequence[Any], tree: Any, rounds: list[tuple[list[range], PaddedSize]], replicas: Replicas
) -> Iterator[Shards]:
    grown: dict[PaddedSize, PaddedSize] = {}  # The room for distinct ids is a guess, which grows when a chunk has more.
    for chunks, planned in rounds:
        padded_size = grown.get(planned, planned)
        mine = replicas.mine if len(chunks) > 1 else [0]
        pieces = {number: [Piece.cut(x, chunks[number], padded_size.distinct) for x in members] for number in mine}
        if padded_size.distinct < padded_size.rows:
            distinct = max(piece.needs().distinct for own in pieces.values() for piece in own)
            if len(chunks) > 1:
                (distinct,) = replicas.greatest([distinct])
            if distinct > padded_size.distinct:
                padded_size = padded_size._replace(distinct=power_of_two(distinct))
                grown[planned] = padded_size
        padded_sizes = []
        for x in members:
            if is_ragged(x):
                sequences = padded_size.sequences[: x.levels]
                padded_sizes.append(PaddedSize(padded_size.rows, padded_size.distinct, sequences))
            else:
                padded_sizes.append(PaddedSize(padded_size.slots))
        yield Shards(tree, pieces, padded_sizes, chunks)
