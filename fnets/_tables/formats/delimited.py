"""CSV and TSV: the header, and each row checked against it."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fnets._tables.columns import choose_by_name
from fnets._tables.formats.base import Format
from fnets._tables.formats.dialect import (
    MOST_COLUMNS,
    Layout,
    choose_layout,
    csv,
    label_by_repeats,
    quoting_of,
    starts_with_an_example,
)
from fnets._tables.options import FileOptions, Query
from fnets._tables.table import Choice, Notices, Row, Table, labelled_texts, lines_of, picker
from fnets.runtime import Lines, count_of, show, show_all, too_long

_AS_LINES = " If each line is one text, give the format 'lines' (--format lines)."
_NO_HEADER = "give header=False (--no-header)"


def read_delimited(lines: Lines, query: Query, preferred_separator: str) -> Table:
    head = lines.head()
    name = lines.name
    options = query.options
    layout = choose_layout(head, preferred_separator, query, name)
    if layout is None and type(options.header) is int:
        raise ValueError(f"{name} has no header on line {options.header}, or that is too far down. Check header=.")
    if layout is None:
        return labelled_texts(name, (), lines_of(name))
    first_line, first_cells = layout.rows[0]
    if len(first_cells) > MOST_COLUMNS:
        raise ValueError(
            f"Line {first_line} of {name} has more than the limit of {MOST_COLUMNS:,} columns. Is it a table?"
        )
    numbered = _choice_without_header(layout, query, name)
    has_header = numbered is None
    choice = numbered or _choice_by_header(layout, query, name)
    has_words_above = any(re.search(r"\w", line) and "sep=" not in line for line in head[: first_line - 1])
    if layout.has_full_rows_above or (not has_header and has_words_above):
        query.notices.add(f"Skipped the lines above line {first_line} of {name}, where the table starts.")
    rows = _parsed_rows(lines, layout, has_header, options)
    if not has_header:
        columns: list[Any] = list(range(len(first_cells)))
        label_column = str(choice.labels[0]) if choice.labels else None
        rows = _as_wide_as(columns, None, rows, layout.separator, query, name)
        return Table(name, columns, picker(rows), lines_of(name), label_column=label_column)
    header = next(rows)[1]
    width = len(header)
    while width > max(choice.columns) + 1 and not header[width - 1].strip():
        width -= 1
    if query.wanted.inputs and query.wanted.labels and width < len(header):
        rows = _without_spare_cells(rows, width, len(header), query.notices)
    heading = {column: header[column] for column in choice.columns}
    columns = [cell.strip() for cell in header[:width]]
    return Table(
        name, columns, picker(_as_wide_as(columns, heading, rows, layout.separator, query, name)), lines_of(name)
    )


def _choice_without_header(layout: Layout, query: Query, name: str) -> Choice | None:
    """The columns of a table that has no header, or None if it has one."""
    header = query.options.header
    if header or (header is None and layout.roles_named):
        return None
    numbers = list(range(len(layout.rows[0][1])))
    wanted = query.wanted
    repeating = None if wanted.named else label_by_repeats(layout.rows)
    if repeating is not None:
        wanted = dataclasses.replace(wanted, labels=(repeating,))
    try:
        choice = choose_by_name(numbers, wanted, name)
    except ValueError as error:
        if header is None:
            return None
        raise ValueError(f"{error} With no header, columns have numbers from 0, as in text=1, label=0.") from None
    if repeating is not None:
        choice = choice._replace(labels=[repeating])
    if header is False or starts_with_an_example(layout.rows, next(iter(choice.labels), None), query.wanted):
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


def _parsed_rows(lines: Lines, layout: Layout, has_header: bool, options: FileOptions) -> Iterator[Row]:
    """All rows, from the layout's first on."""
    first_line, first_cells = layout.rows[0]
    separator = layout.separator
    has_spaces = has_header and len(first_cells) > 1 and f"{separator} " in lines.head()[first_line - 1]
    rest = itertools.islice(lines, first_line - 1, None)
    if separator == "\t" and len(first_cells) > 1 and options.quoting is None:
        return _tabbed_rows(rest, first_line, len(first_cells), lines.name)
    dialect = {"delimiter": separator, "skipinitialspace": has_spaces or separator == " ", **quoting_of(options)}
    return _rows(rest, first_line, dialect, lines.name)


def _rows(lines: Iterable[str], first: int, dialect: dict[str, Any], name: str) -> Iterator[Row]:
    reader = csv.reader(lines, strict=True, **dialect)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        where = f"the row that starts on line {line} of {name}"
        if "limit" in str(error):
            raise ValueError(f"{too_long(f'A cell in {where}')} Or is a quotation mark never closed?") from None
        raise ValueError(
            f"A quotation mark in {where} is not closed where its cell ends. "
            'Put such a cell in quotation marks, and double those inside it: "a ""fine"" film". '
            "If the marks are ordinary text, give quoting='none' (--quoting none)."
        ) from None


def _tabbed_rows(lines: Iterator[str], number: int, width: int, name: str) -> Iterator[Row]:
    """Some writers of TSV quote cells as CSV does, and others never quote, so that a text may open with a lone mark."""
    ahead: collections.deque[str] = collections.deque()

    def following() -> Iterator[str]:
        nonlocal number
        while True:
            line = ahead.popleft() if ahead else next(lines, "")
            if not line:
                return
            number += 1
            yield line

    def a_row_follows() -> bool:
        while not ahead or not ahead[-1].strip():
            line = next(lines, "")
            if not line:
                return True
            ahead.append(line)
        return ahead[-1].count("\t") >= width - 1

    first_quoted = None
    first_with_plain_marks = None
    for line in following():
        start = number - 1
        as_split = line.rstrip("\r\n").split("\t")
        cells: Sequence[str] = as_split
        if line.startswith('"') or '\t"' in line:
            try:
                cells = next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error as error:
                if len(cells) != width or ("end of data" in str(error) and not a_row_follows()):
                    cells = next(_rows(itertools.chain([line], following()), start, {"delimiter": "\t"}, name))[1]
        if cells != as_split:
            first_quoted = first_quoted or start
        elif '"' in line:
            first_with_plain_marks = first_with_plain_marks or start
        if first_quoted and first_with_plain_marks:
            raise ValueError(
                f"Line {first_quoted} of {name} has a cell in quotation marks, but in line {first_with_plain_marks} "
                "the marks are ordinary text. If all marks are text, give quoting='none' (--quoting none). If they "
                "enclose cells, give quoting='\"'."
            )
        yield start, cells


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
    remedy = f"Put a cell that holds {show(separator)} in quotation marks, or name the extra column"
    if cells < width:
        remedy = "Put a cell that holds a line break in quotation marks, or give the row all its cells"
    return ValueError(
        f"Line {line} of {name} has {count_of(cells, 'cell')}, but {expected}. {remedy}. separator= and quoting= say "
        f"how cells are split.{'' if labelled else _AS_LINES}"
    )


_OPTIONS = ("separator", "quoting", "header", "sentence")
FORMATS = [
    Format("csv", functools.partial(read_delimited, preferred_separator=","), suffixes=(".csv",), options=_OPTIONS),
    Format(
        "tsv", functools.partial(read_delimited, preferred_separator="\t"), suffixes=(".tsv", ".tab"), options=_OPTIONS
    ),
]
