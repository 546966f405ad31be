"""Packing a column that may be numbers or dates, which only all its cells together can tell."""

import array
import contextlib
import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnets._examples import Store, end_to_end
from fnets._tables import is_name_of_a_text
from fnets.data._kinds import LONGEST_VALUE, are_codes, guess_kind
from fnets.data._numbers import read_column, read_numbers
from fnets.data._packing import ColumnPacker
from fnets.data._reading_plan import Reading
from fnets.runtime import (
    PLAIN,
    BadCell,
    Category,
    ColumnReader,
    Date,
    DateReader,
    Input,
    Notation,
    Number,
    NumberReader,
    is_time_alone,
    is_typed_number,
    parse_number,
    plain,
)

_TYPED = {int, float, np.float64, np.int64, type(None)}


def reader_for(kind: type[Input] | None, asked: Notation, trained: Notation | None) -> ColumnReader | None:
    """What reads the strings of this kind, if they have a notation."""
    if kind is not None and kind.form == "number":
        return NumberReader(asked, trained)
    if kind is not None and kind.form == "date":
        return DateReader(asked, trained)
    return None


def _store_of_texts(texts: Sequence[str]) -> Store:
    buffer, offsets = end_to_end([text.encode() for text in texts])
    return Store("text", buffer, offsets)


class ValuePacker(ColumnPacker):
    """For a column of numbers or of dates, and for a named column that has no kind.

    A cell that is a number already is kept in an array beside the texts, and has an empty text in its place.

    Args:
        trained: the notation of this input in training, if there is a model.
        is_declared_string: whether the source says that its cells are strings.
    """

    def __init__(
        self,
        name: str | None,
        kind: type[Input] | None,
        reading: Reading,
        trained: Notation | None,
        is_declared_string: bool,
    ) -> None:
        super().__init__(name, None, reading.place)
        self.noun = "value"
        self._own_kind = kind
        self._reading = reading
        self._trained = trained
        self._is_declared_string = is_declared_string
        self._typed = array.array("d")
        self._reader = reader_for(kind, reading.notation, trained)

    def _parsed(self, cell: Any, position: int) -> Any:
        """A float, or any other cell as the kind parses it."""
        kind = self._own_kind
        try:
            if kind is not None and kind.parse is not parse_number:
                cell = kind.parse(cell)
            is_number = is_typed_number(cell) and not (kind is None and isinstance(cell, bool))
            if is_number or (isinstance(self._reader, NumberReader) and not isinstance(cell, str)):
                return parse_number(cell)
        except BadCell as error:
            raise ValueError(f"{self.where(position)} {error}.") from None
        return cell

    def add(self, cell: Any, position: int, *, keeps_words: bool) -> bool:
        cell = self._parsed(cell, position)
        if type(cell) is not float:
            self._typed.append(math.nan)
            return super().add(cell, position, keeps_words=keeps_words and self._own_kind is None)
        self._typed.append(cell)
        placeholder = None if math.isnan(cell) else ""
        return super().add(placeholder, position, keeps_words=False)

    def add_all(self, cells: Sequence[Any], positions: Sequence[int], keeps_words: Sequence[bool]) -> None:
        """Cells that are all plain numbers, or all short strings, need no look at each."""
        types = set(map(type, cells))
        has_own_parse = self._own_kind not in (None, Number, Date)
        if has_own_parse or self.form not in (None, "text"):
            super().add_all(cells, positions, keeps_words)
        elif types == {str} and all(map(str.isascii, cells)) and max(map(len, cells)) < LONGEST_VALUE:
            self._typed.frombytes(np.full(len(cells), np.nan).tobytes())
            self.add_ascii(cells)
        elif types <= _TYPED and types != {type(None)} and _are_finite(cells):
            self._typed.frombytes(np.array(cells, np.float64).tobytes())
            self.add_ascii([""] * len(cells))
        else:
            super().add_all(cells, positions, keeps_words)

    def survey(self, cell: Any) -> None:
        if self._reader is not None and isinstance(cell, str):
            with contextlib.suppress(BadCell):  # `value_of` says where it is.
                self._reader.survey(cell)

    def value_of(self, cell: Any, position: int) -> Any:
        if self._reader is None:
            return super().value_of(cell, position)
        cell = self._parsed(cell, position)
        try:
            if isinstance(self._reader, DateReader):
                text = str(plain(cell) or "")
                return _in_iso_form(text, self._reader.read(text)) or None
            if isinstance(cell, str):
                return self._reader.read(cell)
        except BadCell as error:
            raise ValueError(f"{self.where(position)} {error}.") from None
        return cell

    @property
    def notation(self) -> Notation:
        if self._reader is None:
            return PLAIN
        return self._reader.notation

    def finish(self, positions: Sequence[int]) -> Store:
        def where(row: int) -> str:
            return self.where(positions[row])

        store = super().finish(positions)
        if store.form != "text" and self._own_kind is not None:
            raise ValueError(f"{where(0)} is a list, but a {self._own_kind.name} is one value. Name another kind.")
        if store.form != "text":
            return store
        typed = np.frombuffer(self._typed)
        is_typed = ~np.isnan(typed)
        texts = store.texts(LONGEST_VALUE)
        kind = self._own_kind or self._guessed_kind(texts, int(is_typed.sum()), where)
        self._reader = self._reader or reader_for(kind, self._reading.notation, self._trained)
        if kind is not None and isinstance(self._reader, NumberReader):
            numbers = np.where(is_typed, typed, read_numbers(texts, self._reader, where)).astype("<f8")
            return Store("number", bytearray(numbers.tobytes()), 8 * np.arange(len(numbers) + 1), kind.name)
        if is_typed.any():
            texts = [plain(number) or store[row] for row, number in enumerate(typed.tolist())]
            store = _store_of_texts(texts)
        if isinstance(self._reader, DateReader):
            moments = read_column(texts, self._reader, where)
            store = _store_of_texts(list(map(_in_iso_form, texts, moments)))
        if kind is None:
            return store
        return store.with_kind(kind.name, is_category=kind is Category, is_guessed=self._own_kind is None)

    def _guessed_kind(self, texts: list[str], typed: int, where: Callable[[int], str]) -> type[Input] | None:
        """A model's only input, and a column with a name such as "review", is no category."""
        reading = self._reading
        is_text_likely = reading.wanted.pairs or reading.expected_form in ("tokens", "per word")
        if self._is_declared_string and not is_text_likely and are_codes(texts):
            return Category
        numbers = NumberReader(PLAIN).read_plain(texts)
        if numbers is not None and (typed or not np.isnan(numbers).all()):
            return Number
        kind = guess_kind(texts, typed, where, is_text_likely=is_text_likely)
        if kind is Category and (len(reading.kinds) == 1 or is_name_of_a_text(self.name)):
            return None
        return kind


def _are_finite(cells: Sequence[Any]) -> bool:
    try:
        return not np.isinf(np.array(cells, np.float64)).any()
    except OverflowError:
        return False


def _in_iso_form(text: str, moment: datetime.datetime | None) -> str:
    """The date or time as ISO 8601 writes it, without the time at midnight. A text in that form stays as it is."""
    if moment is None:
        return ""
    if text.startswith(moment.date().isoformat()):
        return text
    if is_time_alone(text):
        return moment.time().isoformat()
    return str(moment).removesuffix(" 00:00:00")
