"""Rows of cells, as a CSV file or a sheet has them: the header, and each row checked against it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fnets._tables.columns import choose_by_name
from fnets._tables.formats.dialect import MOST_COLUMNS, Layout, label_by_repeats, starts_with_an_example
from fnets._tables.options import Query
from fnets._tables.table import Choice, Notices, Row, Table, labelled_texts, lines_of, picker
from fnets.runtime import count_of, show, show_all

_AS_LINES = " If each line is one text, give the format 'lines' (--format lines)."
_NO_HEADER = "give header=False (--no-header)"


def table_of_grid(layout: Layout | None, all_rows: Callable[[bool], Iterator[Row]], query: Query, name: str) -> Table:
    """`all_rows(has_header)` gives the rows from the layout's first on. Without a layout, there are none."""
    options = query.options
    if layout is None and options.header_line is not None:
        raise ValueError(f"{name} has no header on line {options.header}, or that is too far down. Check header=.")
    if layout is None:
        return labelled_texts(name, (), lines_of(name))
    first_line, first_cells = layout.rows[0]
    if len(first_cells) > MOST_COLUMNS:
        raise _too_wide(first_line, name)
    numbered = _choice_without_header(layout, query, name)
    choice = numbered or _choice_by_header(layout, query, name)
    if layout.has_full_rows_above or (numbered is not None and layout.has_words_above):
        query.notices.add(f"Skipped the lines above line {first_line} of {name}, where the table starts.")
    rows = all_rows(numbered is None)
    width = len(first_cells)
    if choice.is_wide and all(column < min(choice.inputs, default=0) for column in choice.labels):
        width, rows = _filled_up(rows, width, numbered is None, name)
    if numbered is not None:
        columns: list[Any] = list(range(width))
        label_column = str(choice.labels[0]) if choice.labels else None
        rows = _as_wide_as(columns, None, rows, layout.separator, query, name)
        return Table(name, columns, picker(rows), lines_of(name), label_column=label_column)
    header = next(rows)[1]
    width = len(header)
    last_chosen = max(choice.columns)
    while width > last_chosen + 1 and not header[width - 1].strip():
        width -= 1
    if query.wanted.inputs and query.wanted.labels and width < len(header):
        rows = _without_spare_cells(rows, width, len(header), query.notices)
    heading = {column: header[column] for column in choice.columns}
    columns = [cell.strip() for cell in header[:width]]
    rows = _as_wide_as(columns, heading, rows, layout.separator, query, name)
    return Table(name, columns, picker(rows), lines_of(name))


def _too_wide(line: int, name: str) -> ValueError:
    return ValueError(f"Line {line} of {name} has more than the limit of {MOST_COLUMNS:,} columns. Is it a table?")


def _filled_up(rows: Iterator[Row], width: int, has_header: bool, name: str) -> tuple[int, Iterator[Row]]:
    """The width of the header or of the longest row, and the rows padded to that width. A series may end early."""
    if not has_header:
        listed = []
        for line, cells in rows:
            if len(cells) > MOST_COLUMNS:
                raise _too_wide(line, name)
            width = max(width, len(cells))
            listed.append((line, cells))
        rows = iter(listed)

    def padded(cells: Sequence[Any]) -> list[Any]:
        padding = [""] * (width - len(cells))
        return [*cells, *padding]

    return width, ((line, padded(cells)) for line, cells in rows if cells)


def _choice_without_header(layout: Layout, query: Query, name: str) -> Choice | None:
    """The columns of a table that has no header, or None if it has one."""
    header = query.options.header
    if header or (header is None and layout.roles_named):
        return None
    numbers = list(range(len(layout.rows[0][1])))
    wanted = query.wanted
    guessed_label = None
    if not wanted.named:
        guessed_label = label_by_repeats(layout.rows)
        if guessed_label is None and header is False and layout.separator == " " and len(numbers) == 2:
            guessed_label = 1  # As in a dictionary, a word is followed by what it stands for.
    if guessed_label is not None:
        wanted = dataclasses.replace(wanted, labels=(guessed_label,))
    try:
        choice = choose_by_name(numbers, wanted, name)
    except ValueError as error:
        if header is None:
            return None
        raise ValueError(f"{error} With no header, columns have numbers from 0, as in text=1, label=0.") from None
    if guessed_label is not None:
        choice = choice._replace(labels=[guessed_label])
    first_label = next(iter(choice.labels), None)
    if header is False or starts_with_an_example(layout.rows, first_label, query.wanted):
        return choice
    return None


def _choice_by_header(layout: Layout, query: Query, name: str) -> Choice:
    line, header = layout.rows[0]
    is_header_given = query.options.header is not None
    as_lines = "" if query.wanted.labelled else _AS_LINES
    try:
        choice = choose_by_name([cell.strip() for cell in header], query.wanted, name)
    except ValueError as error:
        if layout.roles_named or is_header_given or "Did you mean" in str(error):
            raise
        raise ValueError(
            f"{error} If line {line} is not a header, {_NO_HEADER} and the columns' numbers from 0, as in text=1, "
            f"label=0. If its cells are split wrongly, give separator= (--separator).{as_lines}"
        ) from None
    may_be_example = layout.roles_named == 1 and starts_with_an_example(layout.rows, None, query.wanted)
    if not is_header_given and (not layout.roles_named or layout.may_be_prose or may_be_example):
        raise ValueError(
            f"Cannot tell whether line {line} of {name} is the header: {show_all(header)}. If it is, give "
            f"header={line} (--header {line}). If it is an example, {_NO_HEADER}.{as_lines}"
        )
    return choice


def _without_spare_cells(rows: Iterator[Row], named: int, width: int, notices: Notices) -> Iterator[Row]:
    """Leave out the cells under the empty end of the header. The user has named the columns that are wanted."""
    for line, cells in rows:
        if len(cells) > width:
            yield line, cells
            continue
        if any(map(str.strip, cells[named:])):
            remedy = "If a text runs on into them, put it in quotation marks."
            notices.count("Left out the cells of columns with no name, in {rows}", line, remedy)
        yield line, cells[:named]


def _as_wide_as(
    columns: list[Any], heading: dict[int, str] | None, rows: Iterator[Row], separator: str, query: Query, name: str
) -> Iterator[Row]:
    """The rows, of which each must have a cell for every column. Empty rows and repeats of the header are left out.

    `heading` has the header's cells in the chosen columns. Where each row must get an answer, a row of empty cells
    stays, and so does an empty line in a table of one column, unless the file ends with it.
    """
    width = len(columns)
    labelled = query.wanted.labelled
    empty_lines: list[int] = []
    for line, cells in rows:
        if not any(map(str.strip, cells)):
            if labelled or (width > 1 and len(cells) <= 1):
                continue
            if not cells:
                empty_lines.append(line)
                continue
            if width > 1:
                query.notices.count("Read {rows} of empty cells as an empty text", line)
                cells = [""] * width
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise _other_width(line, len(cells), width, heading is not None, separator, labelled, name)
        if labelled and heading and all(cells[n].lstrip("\ufeff") == cell for n, cell in heading.items()):
            query.notices.count("Skipped {rows} in which the header is repeated", line)
            continue
        while empty_lines:
            yield empty_lines.pop(0), [""]
        yield line, cells


def _other_width(
    line: int, cells: int, width: int, has_header: bool, separator: str, labelled: bool, name: str
) -> ValueError:
    if has_header:
        expected = f"the header has {width} with a name"
    else:
        expected = f"the first row has {width}"
    if cells < width:
        remedy = "Put a cell that holds a line break in quotation marks, or give the row all its cells"
    else:
        remedy = f"Put a cell that holds {show(separator)} in quotation marks, or name the extra column"
    message = (
        f"Line {line} of {name} has {count_of(cells, 'cell')}, but {expected}. {remedy}. separator= and quoting= say "
        "how cells are split."
    )
    if not labelled:
        message += _AS_LINES
    return ValueError(message)
