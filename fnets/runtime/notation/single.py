"""Cells that are read one by one, as a model reads the values that it is given."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from fnets.runtime.messages import show
from fnets.runtime.notation.base import ColumnReader, says_missing
from fnets.runtime.printed import BadCell

T = TypeVar("T")


class SingleCells(Generic[T]):
    """Parses each cell of a column by itself, so that no answer depends on its batch mates.

    A cell with two readings is read as in training. If another cell shows that the column is not written so, as
    02/25/2024 does for a model that was trained on 25/02/2024, that reading is probably wrong, and is refused.

    Args:
        parse: gives the value of one cell.
        reader: for that kind of cell, with the notation of training.
    """

    def __init__(self, parse: Callable[[Any], T], reader: ColumnReader) -> None:
        self._parse = parse
        self._reader = reader
        self._shown: dict[Hashable, str] = {}  # For each convention, a cell that fits no other.
        self._assumed: dict[Hashable, str] = {}  # For each convention, a cell that was taken to follow it.

    def __call__(self, cell: Any) -> T:
        value = self._parse(cell)
        if isinstance(cell, str) and not says_missing(cell):
            self._note(cell)
            self._refuse_a_conflict(cell)
        return value

    def _note(self, text: str) -> None:
        readings = self._reader.readings(text)
        if len(readings) == 1:
            self._shown.setdefault(next(iter(readings)), text)
        elif len(set(readings.values())) > 1:
            self._assumed.setdefault(self._reader.usual_convention(text), text)

    def _refuse_a_conflict(self, text: str) -> None:
        for assumed, unclear in self._assumed.items():
            for shown, clear in self._shown.items():
                if shown != assumed:
                    raise BadCell(
                        f"is {show(text)}. Its column has {show(clear)}, which is not written as in training, so "
                        f"{show(unclear)} could be read in two ways. {self._reader.remedy}"
                    )
