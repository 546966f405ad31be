"""Dealing the cells of each example to a packer for each input."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fnets._examples import Store, pair_names
from fnets.data._packing import ColumnPacker
from fnets.data._reading_plan import RawExample, Reading
from fnets.data._values import ValuePacker
from fnets.runtime import Input, show_all

MISSING_TEXT = "Read {rows} whose text is missing as an empty text"
_ROWS_AT_ONCE = 256


class Packers:
    """A packer for each input. The first example tells how many there are, if the options do not.

    Attributes:
        are_named: whether the inputs are kept apart, under their names.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.by_name: dict[str, ColumnPacker] = {}
        self.are_named = False
        self._waiting: list[tuple[Sequence[Any], int, bool]] = []

    def _names_and_kinds(self, cell: Any) -> tuple[Sequence[Any], Sequence[type[Input] | None]]:
        reading = self._reading
        asked = reading.wanted.inputs
        if reading.has_series:
            return (), reading.kinds
        if reading.wanted.pairs and isinstance(cell, tuple | list):
            candidates = (reading.names_of(reading.choice.inputs), asked, reading.trained.text)
            names = next((own for own in candidates if len(own) == len(cell)), pair_names(len(cell)))
            return names, (reading.kinds * len(cell))[: len(cell)]
        named = reading.input_names or asked[: len(reading.kinds)]
        if named:
            return named, reading.kinds
        if isinstance(cell, Mapping) and cell:
            return tuple(cell), ()
        return (), reading.kinds

    def _packer(self, number: int, name: str | None, kind: type[Input] | None) -> ColumnPacker:
        reading = self._reading
        if kind is None:
            may_be_values = name is not None
        else:
            may_be_values = kind.form in ("number", "date")
        if not may_be_values:
            return ColumnPacker(name, kind, reading.place, takes_messages=reading.wanted.writes and kind is None)
        notations = reading.trained.notations
        columns = reading.choice.inputs
        is_string = number < len(columns) and reading.table.declared(columns[number]) == "string"
        notation = notations[number] if number < len(notations) else None
        return ValuePacker(name, kind, reading, notation, is_string)

    def _start(self, cell: Any) -> None:
        names, kinds = self._names_and_kinds(cell)
        for number, (name, kind) in enumerate(itertools.zip_longest(map(str, names), kinds[: len(names)])):
            self.by_name[name] = self._packer(number, name, kind)
        self.are_named = bool(self.by_name)
        if not self.are_named:
            self.by_name["text"] = self._packer(0, None, next(iter(kinds), None))

    def cells_of(self, example: RawExample) -> Sequence[Any]:
        """A cell for each packer."""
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
        return cells

    def add(self, cells: Sequence[Any], position: int, *, keeps_words: bool) -> None:
        """Named inputs are packed a block of rows at a time, which is far quicker for a wide table."""
        if not self.are_named:
            if not self.by_name["text"].add(cells[0], position, keeps_words=keeps_words):
                self._reading.notices.count(MISSING_TEXT, position)
            return
        self._waiting.append((cells, position, keeps_words))
        if len(self._waiting) == _ROWS_AT_ONCE:
            self._pack_waiting()

    def _pack_waiting(self) -> None:
        if not self._waiting:
            return
        rows, positions, keeps_words = zip(*self._waiting, strict=True)
        self._waiting = []
        for packer, cells in zip(self.by_name.values(), zip(*rows, strict=True), strict=True):
            packer.add_all(cells, positions, keeps_words)

    def finish(self, positions: Sequence[int]) -> dict[str, Store]:
        self._pack_waiting()
        return {name: packer.finish(positions) for name, packer in self.by_name.items()}

    def survey(self, example: RawExample) -> None:
        cells = self.cells_of(example)
        for packer, cell in zip(self.by_name.values(), cells, strict=True):
            packer.survey(cell)

    def input_of(self, example: RawExample) -> Any:
        """For a row that is not kept: its input, or a dict of several."""
        cells = self.cells_of(example)
        packers = self.by_name.values()
        values = [packer.value_of(cell, example.position) for packer, cell in zip(packers, cells, strict=True)]
        if values[0] is None and not self.are_named:
            self._reading.notices.count(MISSING_TEXT, example.position)
        values = ["" if value is None else value for value in values]
        if len(values) == 1:
            return values[0]
        return dict(zip(self.by_name, values, strict=True))

    def close(self) -> None:
        for packer in self.by_name.values():
            packer.spool.close()
