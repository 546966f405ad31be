"""Having each input parse its cells, and packing the values end to end."""

import array
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets._examples import Store, StoredForm, pack_frames, pair_names
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import (
    MAX_LENGTH,
    BadCell,
    Input,
    Spool,
    ids_of,
    not_unicode,
    number_or_infinity,
    parse_frames,
    plain,
    show,
    show_all,
    too_long,
)

_FORMS = {"text": "one string", "words": "a list of words", "ids": "a list of ids", "vectors": "a list of floats"}


def _holds_frames(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.size > 0 and (value.ndim > 1 or value.dtype.kind == "f") and value.dtype.kind in "biuf"
    if not isinstance(value, list) or not value or isinstance(value[0], str):
        return False
    return isinstance(value[0], list | tuple | np.ndarray) or any(isinstance(x, float | np.floating) for x in value)


class ColumnPacker:
    """Checks the cells of one input, and packs them.

    Args:
        name: its column, if the caller named it.
        kind: its class. With None, or one that has no form, the cells tell what they are.
    """

    def __init__(self, name: str | None, kind: type[Input] | None, place: Callable[[int], str]) -> None:
        self._name = name
        self._kind = kind
        self._place = place
        self._declared = None if kind is None else kind.form
        self._form: StoredForm | None = "text" if self._declared == "category" else self._declared
        self._width: int | None = None
        self._offsets = array.array("q", [0])
        self.spool = Spool()

    def _where(self, position: int) -> str:
        thing = "text" if self._name is None else f"input {show(self._name)}"
        return f"The {thing} in {self._place(position)}"

    def check(self, cell: Any, position: int, *, keeps_words: bool) -> tuple[Any, StoredForm | None, bytes]:
        """The cell's value, which is None if it is missing; its form, unless it could be of any; and its bytes."""
        try:
            value = cell if self._kind is None else self._kind.parse(cell)
            if not (self._declared or type(value) is str or _holds_frames(value)):
                value = plain(value)
            if self._form == "number":
                return value, "number", np.array(value, "<f8").tobytes()
            if self._declared == "vectors" or _holds_frames(value):
                frames = parse_frames(value, self._width)
                self._width = frames.shape[1] or None
                return frames, "vectors", pack_frames(frames)
            return value, *self._pack_tokens(value, position, keeps_words and self._kind is None)
        except BadCell as error:
            raise ValueError(f"{self._where(position)} {error}.") from None
        except UnicodeEncodeError:
            raise not_unicode(self._where(position)) from None

    def _pack_tokens(self, value: Any, position: int, keeps_words: bool) -> tuple[StoredForm | None, bytes]:
        if isinstance(value, str):
            if len(value) > MAX_LENGTH:
                raise too_long(self._where(position))
            return "text", value.encode()
        if not value:
            return None, b""
        ids = ids_of(value)
        if ids is not None:
            return "ids", ids.tobytes()
        _, joined = self._pack_tokens(" ".join(value), position, keeps_words)
        if keeps_words or self._declared == "words":
            return "words", json.dumps(value, ensure_ascii=False).encode()
        return "text", joined

    def add(self, cell: Any, position: int, *, keeps_words: bool) -> bool:
        """Returns whether the cell had a value. Without `keeps_words`, a list of words is a text that was split."""
        value, form, data = self.check(cell, position, keeps_words=keeps_words)
        self._form = self._form or form
        if form and self._form and form != self._form:
            remedy = "Give them all in one form."
            if "vectors" in (form, self._form):
                remedy += " If all are series of numbers, name the kind 'vectors'."
            raise ValueError(
                f"{self._where(position)} is {_FORMS[form]}, but the first one is {_FORMS[self._form]}. {remedy}"
            )
        self.spool.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        return value is not None

    def finish(self, positions: Sequence[int]) -> Store:
        """A named column that has no kind, and whose strings are all numbers, is one of numbers."""
        store = Store(
            self._form or "text",
            self.spool.contents(),
            np.array(self._offsets),
            kind=None if self._kind is None else self._kind.name,
            width=self._width or 0,
            is_category=self._declared == "category",
        )
        if self._name is None or self._kind is not None or store.form != "text":
            return store
        numbers = np.fromiter((number_or_infinity(store[row]) for row in range(len(positions))), "<f8")
        words = np.flatnonzero(np.isinf(numbers)).tolist()
        found = np.isfinite(numbers).sum()
        if found and not words:
            return Store("number", bytearray(numbers.tobytes()), 8 * np.arange(len(numbers) + 1))
        if found > len(words):
            raise ValueError(
                f"{self._where(positions[words[0]])} is {show(store[words[0]])}, but most of that column is numbers. "
                "Correct it, or name the column's kind: 'number', 'category' or 'text'."
            )
        return store


class Packers:
    """A packer for each input. The first example tells how many there are, if the options do not.

    Attributes:
        are_named: whether the inputs are kept apart, under their names.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.by_name: dict[str, ColumnPacker] = {}
        self.are_named = False

    def _start(self, cell: Any) -> None:
        reading = self._reading
        asked = reading.wanted.inputs
        keys = tuple(cell) if isinstance(cell, Mapping) else ()
        names: Sequence[Any] = reading.input_names or asked[: len(reading.kinds)] or keys
        kinds = reading.kinds if asked or not names else ()
        if reading.wanted.pairs and isinstance(cell, tuple | list):
            candidates = (reading.names_of(reading.choice.inputs), asked, reading.trained.text)
            names = next((own for own in candidates if len(own) == len(cell)), pair_names(len(cell)))
            kinds = (reading.kinds * len(cell))[: len(cell)]
        for name, kind in itertools.zip_longest(map(str, names), kinds[: len(names)]):
            self.by_name[name] = ColumnPacker(name, kind, reading.place)
        self.are_named = bool(self.by_name)
        if not self.are_named:
            self.by_name["text"] = ColumnPacker(None, next(iter(kinds), None), reading.place)

    def split(self, example: RawExample) -> Iterable[tuple[ColumnPacker, Any]]:
        """Each packer with its cell."""
        cells = example.input
        if not self.by_name:
            self._start(cells)
        if self.are_named and isinstance(cells, Mapping):
            cells = tuple(cells[name] for name in self.by_name if name in cells)
        elif len(self.by_name) == 1:
            cells = (cells,)
        if not isinstance(cells, tuple | list) or len(cells) != len(self.by_name):
            raise ValueError(
                f"Expected the inputs {show_all(list(self.by_name))} in {self._reading.place(example.position)}. Give "
                "a dict with those keys, or a tuple in that order."
            )
        return zip(self.by_name.values(), cells, strict=True)

    def close(self) -> None:
        for packer in self.by_name.values():
            packer.spool.close()
