"""Cutting any number of sequences into chunks of a few fixed shapes, and laying a chunk out in one array.

Shapes depend on the input alone, so equal inputs give equal bits. A request goes in small chunks, of which there are
eight shapes: one sequence or several, in 64, 256, 1,024 or 4,096 tokens. Bulk goes in large chunks, in which words
repeat more, with one shape for the whole call. Where there is a chunk for each device, they share the work evenly. A
sequence too long for a chunk gets one of its own.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnets._ids import encode_ids, fill_ids
from fnets._lookups import dictionary
from fnets._ragged import Ragged
from fnets._shapes import ceil_div, round_up

LEAST_TOKENS = 64
REQUEST_CHUNK = 4096
_TOKENS_FOR_A_SLOT = 16
_FEW_TOKENS = 256
_MOST_TOKENS_IN_A_REQUEST = 65536
_MOST_SEQUENCES_IN_A_REQUEST = 4096
_BULK_CHUNK = 65536
_BULK_AT_ONCE = 4 * _BULK_CHUNK  # Over all devices: those of a CPU share its memory.
_BULK_SLOTS = 2048


class Fixed(NamedTuple):
    """The sizes that a stored program cannot vary."""

    slots: int | None = None
    tokens: int | None = None


class Shape(NamedTuple):
    """The room for distinct ids, for tokens, and for the sequences of each level, outermost first."""

    distinct: int
    tokens: int
    slots: tuple[int, ...]

    @property
    def lengths(self) -> list[int]:
        return [self.distinct, self.tokens, *(slots + 1 for slots in self.slots)]

    def unpack(self, packed: Any) -> Ragged:
        edges = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        distinct, index, *offsets = (packed[start:stop] for start, stop in edges)
        return Ragged(dictionary(distinct, index), tuple(offsets))


class Chunk(NamedTuple):
    """Neighbouring sequences, dictionary-encoded."""

    distinct: np.ndarray
    positions: np.ndarray
    offsets: Sequence[np.ndarray]

    @classmethod
    def cut(cls, ids: Ragged, sequences: range, room: int) -> "Chunk":
        """Finding the distinct ids is skipped where `room` holds an entry for each token, or for each possible id."""
        start, stop, levels = sequences.start, sequences.stop, []
        for offsets in ids.offsets:
            own = offsets[start : stop + 1]
            start, stop = int(own[0]), int(own[-1])
            levels.append(own - start if start else own)
        values = np.asarray(ids.values[start:stop])
        if len(values) <= min(room, _FEW_TOKENS):
            return cls(values, np.arange(len(values)), levels)
        if (top := int(values.view(np.uint32).max())) < room:
            return cls(np.arange(top + 1), values, levels)
        return cls(*encode_ids(values), levels)

    def pack(self, shape: Shape) -> np.ndarray:
        """One array, because each costs a transfer. The last offsets are repeated as filler."""
        packed = np.zeros(sum(shape.lengths), np.int32)
        packed[: shape.distinct] = fill_ids(self.distinct, shape.distinct)
        packed[shape.distinct : shape.distinct + len(self.positions)] = self.positions
        at = shape.distinct + shape.tokens
        for offsets, slots in zip(self.offsets, shape.slots, strict=True):
            packed[at : at + len(offsets)] = offsets
            if len(offsets) <= slots:
                packed[at + len(offsets) : at + slots + 1] = offsets[-1]
            at += slots + 1
        return packed


def rung(size: int, least: int) -> int:
    """The least power of two that is at least both."""
    return 1 << (max(size, least) - 1).bit_length()


def request_shape(sequences: int, tokens: int, levels: int, fixed: Fixed) -> Shape:
    room = LEAST_TOKENS
    while room < tokens or room < sequences * _TOKENS_FOR_A_SLOT:
        room *= 4 if room < REQUEST_CHUNK else 2
    slots = fixed.slots or (1 if sequences == 1 else room // _TOKENS_FOR_A_SLOT)
    room = fixed.tokens or room
    return Shape(room, room, (slots, *[room] * (levels - 1)))


def request_shapes(levels: int, fixed: Fixed) -> list[Shape]:
    rooms = (64, 256, 1024, REQUEST_CHUNK)
    return list(dict.fromkeys(request_shape(count, room, levels, fixed) for room in rooms for count in (1, 2)))


def shared_shape(levels: int, fixed: Fixed) -> Shape:
    """The shape of a request's chunks when they run on all devices."""
    return request_shape(2, REQUEST_CHUNK, levels, fixed)


def _cuts(ends: np.ndarray, tokens: int, slots: int) -> list[range]:
    cuts, start = [], 0
    while start < len(ends) - 1:
        stop = int(ends.searchsorted(ends[start] + tokens, side="right")) - 1
        cuts.append(range(start, min(max(stop, start + 1), start + slots)))
        start = cuts[-1].stop
    return cuts


def _even_cuts(ends: np.ndarray, tokens: int, slots: int, devices: int) -> list[range]:
    """Chunks as small as they can be without another round of the devices, so that none waits for a fuller one."""
    cuts = _cuts(ends, tokens, slots)
    if devices == 1 or not devices <= len(cuts) <= 16 * devices:
        return cuts
    most = ceil_div(len(cuts), devices) * devices
    least = bisect.bisect_left(range(tokens), True, key=lambda size: len(_cuts(ends, size, slots)) <= most, lo=1)
    return _cuts(ends, least, slots)


def plan(ids: Ragged, devices: int, fixed: Fixed) -> tuple[list[tuple[range, Shape]], list[range], Shape | None]:
    """The chunks for one device, with their shapes; the chunks for all devices; and the shape that those start with."""
    count, levels, marks = len(ids), ids.levels, [ids.offsets[0]]
    if count == levels == 1 and not fixed.tokens:
        return [(range(1), request_shape(1, int(marks[0][1]), 1, fixed))], [], None
    for offsets in ids.offsets[1:]:
        marks.append(offsets[marks[-1]])
    sizes = np.diff(marks).max(0)  # Inner sequences may be empty, and so outnumber their tokens.
    if fixed.tokens and sizes.max() > fixed.tokens:
        raise ValueError(
            f"Sequence {sizes.argmax()} has {sizes.max():,} tokens, but this model was saved with a capacity of "
            f"{fixed.tokens:,}. Shorten it, or save the model with a greater capacity."
        )
    ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    is_bulk = ends[-1] > _MOST_TOKENS_IN_A_REQUEST or count > _MOST_SEQUENCES_IN_A_REQUEST
    tokens, slots = REQUEST_CHUNK, REQUEST_CHUNK // _TOKENS_FOR_A_SLOT
    if is_bulk:
        share = min(int(1.1 * ends[-1]), _BULK_AT_ONCE) // devices
        tokens, slots = min(rung(share, REQUEST_CHUNK), _BULK_CHUNK), _BULK_SLOTS
    tokens, slots = fixed.tokens or tokens, fixed.slots or slots
    loads = {cut: int(ends[cut.stop] - ends[cut.start]) for cut in _even_cuts(ends, tokens, slots, devices)}
    alone = [(cut, request_shape(1, load, levels, fixed)) for cut, load in loads.items() if load > tokens]
    cuts = [cut for cut, load in loads.items() if load <= tokens]
    if not cuts:
        return alone, [], None
    most, heaviest = max(map(len, cuts)), max(loads[cut] for cut in cuts)
    shape = request_shape(most, heaviest, levels, fixed)
    if not is_bulk:
        if 1 < devices <= len(cuts):
            return alone, cuts, shared_shape(levels, fixed)
        return alone + [(cut, shape) for cut in cuts], [], None
    if not fixed.tokens:
        room = rung(heaviest, REQUEST_CHUNK)
        inner = (rung(max(int(mark[cut.stop] - mark[cut.start]) for cut in cuts), room // 8) for mark in marks[:-1])
        distinct = min(room // 4, round_up(int(np.asarray(ids.values).view(np.uint32).max(initial=0)) + 1, 1024))
        shape = Shape(distinct, room, (fixed.slots or rung(most, 256), *inner))
    return alone, cuts, shape
