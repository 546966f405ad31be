"""Series from a long table, which has a row for each frame, and from a wide table, with a row for each series."""

import array
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fnets._examples import Store
from fnets._tables import Choice
from fnets.data._kinds import LONGEST_VALUE
from fnets.data._packers import Packers
from fnets.data._reading_plan import RawExample, Reading
from fnets.data._values import ValuePacker
from fnets.runtime import (
    UNNAMED,
    BadCell,
    Date,
    Number,
    SeveralCells,
    is_blank,
    parse_category,
    parse_date,
    show,
    spelling_key,
    without_closing_gaps,
)

_SECONDS_OF_A_DAY = 86_400


def _cells(example: RawExample) -> Sequence[Any]:
    if isinstance(example.input, SeveralCells):
        return example.input
    return [example.input]


def with_wide_series(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """All cells of the table have one notation."""
    rows = []
    positions = array.array("q")
    packer = ValuePacker(None, Number, reading, None, is_declared_string=False)
    with contextlib.closing(packer.spool):
        for example in examples:
            cells = _cells(example)
            positions.extend([example.position] * len(cells))
            packer.add_all(cells, positions[-len(cells) :], [False] * len(cells))
            rows.append(dataclasses.replace(example, input=None))
        values = packer.finish(positions).numbers().reshape(len(rows), len(reading.choice.inputs), 1)
    for example, frames in zip(rows, values, strict=True):
        example.input = without_closing_gaps(frames)
        yield example


def _step_numbers(store: Store) -> np.ndarray | None:
    """What the frames are sorted by. None for a column that holds neither numbers nor dates."""
    if store.form == "number":
        return store.numbers()
    if store.kind == Date.name:
        moments = np.array(list(map(parse_date, store.texts(LONGEST_VALUE))), "datetime64[s]")
        return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return None


def _in_order(rows: np.ndarray, steps: list[np.ndarray]) -> np.ndarray:
    """The rows by their steps. Steps that repeat, as an hour does when the clocks go back, tell no order."""
    if not steps:
        return rows
    distinct, order = np.unique(np.stack([column[rows] for column in steps], 1), axis=0, return_index=True)
    if len(distinct) < len(rows):
        return rows
    return rows[order]


def _label_of(rows: list[RawExample], reading: Reading) -> Any:
    """The series' label, which need stand in only one row. For a tagger, a label for each frame."""
    if reading.expected_form == "per word" and reading.wanted.labelled:
        return [row.label for row in rows]
    filled = [row for row in rows if not is_blank(row.label)] or rows
    keys = [spelling_key(str(row.label)) for row in filled]
    other = next((row for row, key in zip(filled, keys, strict=True) if key != keys[0]), None)
    if other is not None and reading.wanted.labelled:
        raise ValueError(
            f"The series {show(rows[0].group)} has the label {show(filled[0].label)} in "
            f"{reading.place(filled[0].position)}, and {show(other.label)} in {reading.place(other.position)}. Give a "
            "series one label or, for a label on each frame, give task='tag' (--task tag)."
        )
    return filled[0].label


def with_long_series(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """The frames are in the order of any columns with names such as "step" or "time", and else in that of the rows."""
    choice = reading.choice
    names = tuple(str(reading.table.columns[column]) for column in [*choice.inputs, *choice.steps])
    kinds = (Number,) * len(choice.inputs) + (None,) * len(choice.steps)
    as_columns = dataclasses.replace(
        reading,
        kinds=kinds,
        input_names=names,
        choice=Choice([*choice.inputs, *choice.steps]),
        trained=UNNAMED,
        expected_form=None,
    )
    rows: list[RawExample] = []
    by_series: dict[str, list[int]] = {}
    with contextlib.closing(Packers(as_columns)) as packers:
        for example in examples:
            try:
                series = parse_category(example.group)
            except BadCell as error:
                raise ValueError(f"The series in {reading.place(example.position)} {error}.") from None
            if not series:
                raise ValueError(f"No series is named in {reading.place(example.position)}. Name it in every row.")
            by_series.setdefault(series, []).append(len(rows))
            example.input = dict(zip(names, [*_cells(example), *example.steps], strict=True))
            packers.add(packers.cells_of(example), example.position, keeps_words=False)
            rows.append(RawExample(example.position, None, example.label, example.weight, series))
        stores = list(packers.finish([row.position for row in rows]).values())
    if not rows:
        return
    values = np.stack([store.numbers() for store in stores[: len(choice.inputs)]], 1)
    steps = [numbers for numbers in map(_step_numbers, stores[len(choice.inputs) :]) if numbers is not None]
    if len(steps) == 1 and stores[-1].kind == Date.name and np.all((steps[0] >= 0) & (steps[0] < _SECONDS_OF_A_DAY)):
        steps = []  # A time of day alone starts again at midnight.
    gaps = np.flatnonzero(np.isnan(np.column_stack([values, *steps])).any(1))
    if len(gaps):
        raise ValueError(
            f"A value of the series is missing in {reading.place(rows[gaps[0]].position)}. Fill it in, or remove the "
            "row."
        )
    for numbers in by_series.values():
        order = _in_order(np.array(numbers), steps)
        own = [rows[number] for number in order]
        first = rows[numbers[0]]
        yield RawExample(first.position, values[order], _label_of(own, reading), first.weight, first.group)
