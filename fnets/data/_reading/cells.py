"""From a cell of an input's column to a number, to frames, or to the bytes that a Dataset keeps."""

import array
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnets._core import count_of, show
from fnets.data._dataset import Form, Store, pack_frames
from fnets.data._limits import MAX_LENGTH, Spool, not_unicode, too_long
from fnets.data._reading.source import BadCell, Kind, ids_of, plain
from fnets.data._reading.structure import is_printed_list, printed_list, words_of

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_FORMS = {"text": "one string", "words": "a list of words", "ids": "a list of ids", "vectors": "a list of floats"}


def parse_number(cell: Any) -> float:
    """NaN stands for a missing one."""
    value = cell if isinstance(cell, int | float | np.number | np.bool_) else plain(cell)
    if value is None or (isinstance(value, str) and value.strip().lower() in _MISSING):
        return math.nan
    try:
        if not math.isinf(number := float(value)):
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise BadCell(f"is {show(value)}, which is not a number. Write it like 1234.5, or leave it empty if it is missing")


def _numbers_in(cell: Any) -> Any:
    """A table of text holds a list in its printed form, or as numbers with spaces between them."""
    if not isinstance(cell, str):
        return cell
    try:
        text = cell if is_printed_list(cell) else f"[{','.join(cell.split())}]"
        return printed_list(text, lambda item: int(item) if item.isdecimal() else float(item))
    except ValueError:
        raise BadCell(f"is {show(cell)}, which is not a list of numbers. Write it like [0.5, 2] or [[1, 2]]") from None


def parse_frames(cell: Any, width: int | None) -> np.ndarray:
    """`[time, width]`, in float32 if they come so, and else in float64.

    A flat list has a width of 1, and a missing cell has no frames.
    """
    value = cell if isinstance(cell, np.ndarray) and cell.dtype != object else plain(_numbers_in(cell))
    if value is None:
        value = ()
    is_float32 = isinstance(value, np.ndarray) and value.dtype == np.float32
    try:
        frames = np.asarray(value, np.float32 if is_float32 else np.float64)
    except (ValueError, TypeError, OverflowError):
        raise BadCell("has frames of different widths, or one that is not numbers. Give [time, width] floats") from None
    if frames.ndim not in (1, 2) or (len(frames) and not frames.size):
        raise BadCell(f"has the shape {list(frames.shape)}. Give [time, width] floats, or a flat list for a width of 1")
    if not len(frames):
        return frames.reshape(0, width or 0)
    frames = frames.reshape(len(frames), -1)
    if len(frames) > MAX_LENGTH:
        raise BadCell(f"has more than the limit of {MAX_LENGTH:,} frames. Cut it, or split it into parts")
    if width not in (None, frames.shape[1]):
        raise BadCell(
            f"has frames of {count_of(frames.shape[1], 'number')}, but the width is {width}. Give [time, width] "
            "floats for each example, with time first. A single example goes in a list too"
        )
    if not (is_finite := np.abs(frames) <= np.finfo(np.float32).max).all():
        frame, feature = np.argwhere(~is_finite)[0]
        raise BadCell(f"has {frames[frame, feature]} in frame {frame}, feature {feature} (from 0). Fill in or drop it")
    return frames


def parse_category(cell: Any) -> str:
    """Its name, which is the same for 7, 7.0, "7" and "7.0". The empty string stands for a missing one."""
    if isinstance(value := plain(cell), list):
        raise BadCell(f"is the list {show(value)}, but a category is one value. Read a list of them as text")
    name = (value or "").strip()
    return name[:-2] if re.fullmatch(r"-?[0-9]+\.0", name) else name


def _holds_frames(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.size > 0 and (value.ndim > 1 or value.dtype.kind == "f") and value.dtype.kind in "biuf"
    if not isinstance(value, list) or not value or isinstance(value[0], str):
        return False
    return isinstance(value[0], list | tuple | np.ndarray) or any(isinstance(x, float | np.floating) for x in value)


def _number_or_infinity(cell: Any) -> float:
    try:
        return parse_number(cell)
    except BadCell:
        return math.inf


def is_number(cell: Any) -> bool:
    """A missing one counts."""
    return _number_or_infinity(cell) != math.inf


KINDS = {
    "text": Kind(),
    "characters": Kind(),
    "number": Kind(form="number", parse=parse_number),
    "category": Kind(form="text", parse=parse_category, is_category=True),
    "vectors": Kind(form="vectors", parse=lambda cell: cell),
    "ids": Kind(form="ids", parse=lambda cell: plain(_numbers_in(cell))),
    "words": Kind(form="words", parse=lambda cell: plain(words_of(cell))),
}


class ColumnPacker:
    """Checks the cells of one input, and packs them end to end.

    Args:
        name: its column, if the caller named it.
        kind: its kind of input. If that has no name, the cells tell.
    """

    def __init__(self, name: str | None, kind: Kind, place: Callable[[int], str]) -> None:
        self._name, self._kind, self._place = name, kind, place
        self._form = kind.form
        self._width: int | None = None
        self._offsets, self.spool = array.array("q", [0]), Spool()

    def _where(self, position: int) -> str:
        return f"The {'text' if self._name is None else f'input {show(self._name)}'} in {self._place(position)}"

    def check(self, cell: Any, position: int, *, keeps_words: bool) -> tuple[Any, Form | None, bytes]:
        """The cell's value, which is None if it is missing; its form, unless it could be of any; and its bytes."""
        try:
            if self._kind.parse:
                value = self._kind.parse(cell)
            else:
                value = cell if type(cell) is str or _holds_frames(cell) else plain(cell)
            if self._form == "number":
                return value, "number", np.array(value, "<f8").tobytes()
            if self._kind.form == "vectors" or _holds_frames(value):
                frames = parse_frames(value, self._width)
                self._width = frames.shape[1] or None
                return frames, "vectors", pack_frames(frames)
            return value, *self._pack_tokens(value, position, keeps_words and self._kind.name is None)
        except BadCell as error:
            raise ValueError(f"{self._where(position)} {error}.") from None
        except UnicodeEncodeError:
            raise not_unicode(self._where(position)) from None

    def _pack_tokens(self, value: Any, position: int, keeps_words: bool) -> tuple[Form | None, bytes]:
        if isinstance(value, str):
            if len(value) > MAX_LENGTH:
                raise too_long(self._where(position))
            return "text", value.encode()
        if not value:
            return None, b""
        if (ids := ids_of(value)) is not None:
            return "ids", ids.tobytes()
        _, joined = self._pack_tokens(" ".join(value), position, keeps_words)
        if keeps_words or self._kind.form == "words":
            return "words", json.dumps(value, ensure_ascii=False).encode()
        return "text", joined

    def add(self, cell: Any, position: int, *, keeps_words: bool) -> bool:
        """Returns whether the cell had a value. Without `keeps_words`, a list of words is a text that was split."""
        value, form, data = self.check(cell, position, keeps_words=keeps_words)
        self._form = self._form or form
        if form and form != self._form:
            remedy = (
                " If all are series of numbers, name the kind 'vectors'." if "vectors" in (form, self._form) else ""
            )
            raise ValueError(
                f"{self._where(position)} is {_FORMS[form]}, but the first one is {_FORMS[self._form or form]}. "
                f"Give them all in one form.{remedy}"
            )
        self.spool.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        return value is not None

    def finish(self, positions: Sequence[int]) -> Store:
        """A named column that has no kind, and whose strings are all numbers, is one of numbers."""
        offsets, kind = np.array(self._offsets), self._kind
        store = Store(
            self._form or "text", self.spool.contents(), offsets, kind.name, self._width or 0, kind.is_category
        )
        if self._name is None or kind.name is not None or store.form != "text":
            return store
        numbers = np.fromiter((_number_or_infinity(store[row]) for row in range(len(positions))), "<f8")
        words, found = np.flatnonzero(np.isinf(numbers)).tolist(), np.isfinite(numbers).sum()
        if found and not words:
            return Store("number", bytearray(numbers.tobytes()), 8 * np.arange(len(numbers) + 1))
        if found > len(words):
            raise ValueError(
                f"{self._where(positions[words[0]])} is {show(store[words[0]])}, but most of that column is numbers. "
                "Correct it, or name the column's kind: 'number', 'category' or 'text'."
            )
        return store
