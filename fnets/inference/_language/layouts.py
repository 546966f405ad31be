"""Laying sequences end to end in the rows of one pass, on the host."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnets.inference._language.sizes import CHUNK_ROWS, KEYS_FOR_A_ROW, LEAST_ROWS, ROWS_FOR_A_SEQUENCE, room_for
from fnets.runtime import offsets_of


def padded(values: np.ndarray, size: int, padding: int = 0) -> np.ndarray:
    """The values and then the padding, as int32 `[size]`. Unlike `resize`, it never cuts values off."""
    result = np.full(size, padding, np.int32)
    result[: len(values)] = values
    return result


def _flat(parts: Sequence[np.ndarray], size: int) -> np.ndarray:
    return padded(np.concatenate([np.zeros(0, np.int32), *parts]), size)


def _offsets(parts: Sequence[np.ndarray], sequences: int) -> np.ndarray:
    return offsets_of(padded(np.fromiter(map(len, parts), np.int32), sequences))


class Keys(NamedTuple):
    """For each sequence, the rows that it attends to."""

    offsets: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, seen: Sequence[np.ndarray], room: int) -> "Keys":
        """For the sequences of a layout that has so many rows."""
        size = KEYS_FOR_A_ROW * room
        while size < sum(map(len, seen)):
            size *= KEYS_FOR_A_ROW
        return cls(_offsets(seen, room // ROWS_FOR_A_SEQUENCE), _flat(seen, size))


class Layout(NamedTuple):
    """The padded arrays of one pass, and the `rows` of each sequence's tokens."""

    ids: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray
    keys: Keys
    rows: list[np.ndarray]

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], shared: Sequence[int] = (), least_rows: int = 0) -> "Layout":
        """`shared[i]` is how many first tokens sequence i shares with the sequence before it, whose rows it reuses."""
        rows: list[np.ndarray] = []
        starts = list(shared) or [0] * len(sequences)
        used = 0
        for ids, start in zip(sequences, starts, strict=True):
            own = np.arange(used, used + len(ids) - start)
            used += len(own)
            if start:
                own = np.concatenate([rows[-1][:start], own])
            rows.append(own)
        room = room_for(max(used, ROWS_FOR_A_SEQUENCE * len(sequences), least_rows), LEAST_ROWS)
        new_ids = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
        positions = [np.arange(start, len(ids)) for ids, start in zip(sequences, starts, strict=True)]
        offsets = _offsets(new_ids, room // ROWS_FOR_A_SEQUENCE)
        return cls(_flat(new_ids, room), _flat(positions, room), offsets, Keys.of(rows, room), rows)


def fill_chunks(sizes: Sequence[int]) -> list[list[int]]:
    """The numbers of the items in each chunk of rows. The largest go first, and the smallest fill what is left."""
    waiting = collections.deque(sorted(range(len(sizes)), key=sizes.__getitem__))
    chunks = []
    while waiting:
        chunk = [waiting.pop()]
        room = max(room_for(sizes[chunk[0]], LEAST_ROWS), CHUNK_ROWS) - sizes[chunk[0]]
        while waiting and sizes[waiting[0]] <= room:
            if sizes[waiting[-1]] <= room:
                chunk.append(waiting.pop())
            else:
                chunk.append(waiting.popleft())
            room -= sizes[chunk[-1]]
        chunks.append(chunk)
    return chunks
