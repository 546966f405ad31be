"""From a table's rows to raw examples, through the stages that the reading needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from fnets._tables import AbsentCell, Row, unchosen
from fnets.data._conversations import with_conversations
from fnets.data._labels import flag_of, with_plain_labels
from fnets.data._reading_plan import RawExample, Reading
from fnets.data._series import with_long_series, with_wide_series
from fnets.data._text_lists import with_single_partners, with_single_references
from fnets.runtime import SeveralCells, is_number, peek, show, show_all

_ROWS_SEEN = 20


def examples_of(reading: Reading, kept: Sequence[int] = ()) -> Iterator[RawExample]:
    """The examples with their inputs and plain labels, however many rows or cells they take in the source."""
    examples = _raw_examples(reading, kept)
    if reading.choice.is_wide:
        examples = with_wide_series(examples, reading)
    elif reading.has_series:
        examples = with_long_series(examples, reading)
    if reading.wanted.writes:
        examples = with_conversations(examples, reading)
    if reading.wanted.pairs:
        examples = with_single_partners(examples, reading)
    elif reading.form == "tokens" and reading.wanted.labelled:
        examples = with_single_references(examples, reading)
    return with_plain_labels(examples, reading)


def _raw_examples(reading: Reading, kept: Sequence[int]) -> Iterator[RawExample]:
    """The chosen cells of each row. Where no labels are wanted, the cells of the `kept` columns take their place."""
    choice = reading.choice
    inputs = len(choice.inputs)
    labels = len(choice.labels)
    after_steps = inputs + labels + len(choice.steps)
    further = len(choice.columns)
    for position, cells in _rows(reading, [*choice.columns, *kept]):
        if AbsentCell in map(type, cells):
            cells = _without_absent_cells(cells, inputs, reading.place(position))
        if inputs == 1:
            example = RawExample(position, cells[0])
        else:
            example = RawExample(position, SeveralCells(cells[:inputs]))
        if labels == 1:
            example.label = cells[inputs]
        elif labels:
            example.label = list(cells[inputs : inputs + labels])
        elif kept:
            example.label = cells[further:]
        if choice.sentence is not None or choice.series is not None:
            example.steps = cells[inputs + labels : after_steps]
            example.group = cells[after_steps]
        if choice.weight is not None:
            example.weight = cells[further - 1]
        yield example


def _without_absent_cells(cells: Sequence[Any], inputs: int, where: str) -> list[Any]:
    for cell in cells[:inputs]:
        if isinstance(cell, AbsentCell):
            raise ValueError(f"There is no {show(cell.key)} in {where}, whose keys are: {show_all(cell.keys)}.")
    return [None if isinstance(cell, AbsentCell) else cell for cell in cells]


def _rows(reading: Reading, columns: list[int]) -> Iterator[Row]:
    """The table's rows. Pairs without scores are refused if a column that was not chosen could hold scores."""
    table = reading.table
    wanted = reading.wanted
    if not wanted.pairs or wanted.without_label or reading.choice.labels or reading.trained.text:
        return table.rows(columns)
    others = unchosen(table.columns, reading.choice)
    head, rows = peek(table.rows([*columns, *others]), _ROWS_SEEN)
    for number, column in enumerate(others, len(columns)):
        cells = [row[number] for _, row in head if not isinstance(row[number], AbsentCell)]
        if cells and all(is_number(cell) or flag_of(cell) is not None for cell in cells) and any(cells):
            name = show(table.columns[column])
            raise ValueError(
                f"The column {name} of {table.name} could score the pairs. If it does, give label={name} (--label). If "
                "every pair is a match, give label=False (--no-label)."
            )
    return rows
