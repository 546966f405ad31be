"""One input's values, packed end to end in a buffer, and views of some of its rows."""

import itertools
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from fnets.runtime import count_of, show

StoredForm = Literal["text", "words", "ids", "number", "vectors", "messages"]


def pack_frames(frames: np.ndarray) -> bytes:
    """The frames as float32 if that holds them exactly. Otherwise as float64, which one more byte marks."""
    with np.errstate(over="ignore"):
        narrow = frames.astype("<f4", copy=False)
    if np.array_equal(narrow, frames):
        return narrow.tobytes()
    return frames.astype("<f8").tobytes() + b"\0"


def _unpack_frames(data: bytes) -> np.ndarray:
    is_float64 = len(data) % 2 == 1
    if is_float64:
        return np.frombuffer(data[:-1], "<f8")
    return np.frombuffer(data, "<f4")


def _unpack_json_list(data: bytes) -> list[Any]:
    if not data:
        return []
    return json.loads(data)


DECODERS: dict[StoredForm, Callable[[Any], Any]] = {
    "text": lambda data: data.decode(),
    "words": _unpack_json_list,
    "messages": _unpack_json_list,
    "ids": lambda data: np.frombuffer(data, "<i4").tolist(),
    "number": lambda data: np.frombuffer(data, "<f8").item(),
    "vectors": _unpack_frames,
}


def end_to_end(parts: Sequence[bytes | bytearray]) -> tuple[bytearray, np.ndarray]:
    """The buffer and the offsets of a `Store` with these rows."""
    offsets = np.cumsum([0, *map(len, parts)])
    return bytearray().join(parts), offsets


class Store:
    """One input's values end to end: texts as UTF-8, words and messages as JSON, and numbers in little-endian order.

    Attributes:
        kind: the name of the kind of input that it is for, if that was given or follows from its form.
        is_category: whether its texts are the names of categories.
        is_guessed: whether the reader chose that kind for a column that could also be read as a text.
    """

    def __init__(
        self,
        form: StoredForm,
        buffer: bytearray | mmap.mmap,
        offsets: np.ndarray,
        kind: str | None = None,
        width: int = 0,
        is_category: bool = False,
        is_guessed: bool = False,
    ) -> None:
        self.form = form
        if kind is None and form in ("ids", "number", "vectors"):
            kind = form
        self.kind = kind
        self.width = width
        self.is_category = is_category
        self.is_guessed = is_guessed
        self._buffer = buffer
        self._offsets = offsets.data  # Indexing a memoryview is several times as fast as indexing an array.
        self._decode = DECODERS[form]

    def raw(self, row: int) -> bytes | bytearray:
        return self._buffer[self._offsets[row] : self._offsets[row + 1]]

    def __getitem__(self, row: int) -> Any:
        value = self._decode(self.raw(row))
        if self.width:
            return value.reshape(-1, self.width)
        return value

    def arguments_for(self, rows: np.ndarray) -> tuple[Any, ...]:
        """The arguments of a store that holds these rows alone."""
        buffer, offsets = end_to_end([self.raw(row) for row in rows.data])
        return self.form, buffer, offsets, self.kind, self.width, self.is_category, self.is_guessed

    def with_kind(self, kind: str | None, *, is_category: bool = False, is_guessed: bool = False) -> "Store":
        return Store(self.form, self._buffer, np.asarray(self._offsets), kind, self.width, is_category, is_guessed)

    def numbers(self) -> np.ndarray:
        """All rows of a store of numbers, as float64."""
        return np.frombuffer(self._buffer, "<f8")

    def texts(self, most_bytes: int) -> list[str]:
        """All rows of a store of texts, of which each is cut after so many bytes."""
        ranges = itertools.pairwise(self._offsets)
        return [self._buffer[start : min(end, start + most_bytes)].decode(errors="ignore") for start, end in ranges]


class SideBySide:
    """Several stores, whose rows are dicts with a value from each store."""

    def __init__(self, stores: dict[str, Store]) -> None:
        self.stores = stores

    def __getitem__(self, row: Any) -> Any:
        return {name: store[row] for name, store in self.stores.items()}


class Column(Sequence[Any]):
    """Some rows of the inputs or the labels. It behaves as a list that cannot change, and copies nothing."""

    def __init__(self, items: Store | SideBySide | list[Any], rows: np.ndarray) -> None:
        self._items = items
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = select_rows(self._rows, index)
        if isinstance(rows, int):
            return self._items[rows]
        return Column(self._items, rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self._items.__getitem__, self._rows.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self._items, Store) and self._items.form == "number":
            return np.asarray(self._items.numbers()[self._rows], dtype)
        return np.array(list(self), dtype)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Column | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(map(_equal, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        shown = [show(item) for item in self[:3]]
        if len(self) > len(shown):
            shown.append(f"... {len(self) - len(shown):,} more")
        return f"[{', '.join(shown)}]"


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b)


def select_rows(rows: np.ndarray, index: Any) -> Any:
    """The row for an integer; an array of rows for a slice, indices or a mask."""
    if isinstance(index, slice):
        return rows[index]
    if type(index) is int and -len(rows) <= index < len(rows):
        return rows.item(index)
    chosen = np.asarray(index)
    are_integers = chosen.dtype.kind in "iu"
    is_mask = chosen.dtype.kind == "b" and chosen.ndim == 1
    if chosen.ndim > 1 or (chosen.size and not are_integers and not is_mask):
        raise TypeError(
            f"Choose examples with an integer, a slice, or a list of integers, not with {show(index)}. "
            "The columns are .texts and .labels."
        )
    try:
        if chosen.ndim == 0:
            return int(rows[chosen])
        if chosen.size:
            return rows[chosen]
        return rows[:0]
    except IndexError:
        raise IndexError(f"The index {show(index)} does not fit {count_of(len(rows), 'example')}.") from None
