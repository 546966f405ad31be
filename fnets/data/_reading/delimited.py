"""CSV and TSV: finding the columns, and checking each row against the header."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fnets._core import count_of, show, show_all
from fnets.data._limits import too_long
from fnets.data._reading.columns import find_columns, number_of
from fnets.data._reading.dialect import (
    MOST_COLUMNS,
    Layout,
    Row,
    choose_layout,
    csv,
    is_example,
    label_by_repeats,
    quoting_of,
)
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Record, Request, Source, lines_of, text_getter

_AS_LINES = " If each line is one text, give the format 'lines' (--format lines)."
_NO_HEADER = "give header=False (--no-header)"
_SHORT_ROWS = "Read {rows} with fewer cells than the header"

Chosen = tuple[list[int], int | None]


class _Table(NamedTuple):
    name: str
    header: list[str]  # Or else the first row.
    has_header: bool
    separator: str
    texts: list[int]
    label: int | None


def read_delimited(lines: Lines, request: Request, preferred: str) -> Source:
    head, name = lines.head(), lines.name
    if (layout := choose_layout(head, preferred, request, name)) is None:
        if type(request.header) is int:
            raise ValueError(f"{name} has no header on line {request.header}, or that is too far down. Check header=.")
        return Source(name, (), lines_of(name))
    first, header = layout.rows[0]
    if len(header) > MOST_COLUMNS:
        raise ValueError(f"Line {first} of {name} has more than the limit of {MOST_COLUMNS:,} columns. Is it a table?")
    unnamed = _by_number(layout, request, name)
    texts, label = unnamed or _by_header(layout, request, name)
    if layout.passed_over or (
        unnamed and any(re.search(r"\w", line) and "sep=" not in line for line in head[: first - 1])
    ):
        request.notices.add(
            f"Skipped the lines above line {first} of {name}, where the table seems to start. To say which line is its "
            f"header, give header= (--header); if it has none, {_NO_HEADER}."
        )
    rest = itertools.islice(lines, first - 1, None)
    if layout.separator == "\t" and len(header) > 1 and request.quoting is None:
        rows = _tabbed_rows(rest, first, len(header), request, name)
    else:
        spaced = not unnamed and len(header) > 1 and layout.separator + " " in head[first - 1]
        dialect = {"delimiter": layout.separator, "skipinitialspace": spaced or layout.separator == " "}
        rows = _rows(rest, first, dialect | quoting_of(request), name)
    header = header if unnamed else next(rows)[1]
    width = len(header)
    while not unnamed and width > max(*texts, label or 0) + 1 and not header[width - 1].strip():
        width -= 1
    del request.found.header[width:]
    if request.text and request.label is not None:
        rows = _without_spare_cells(rows, width, len(header), request)
    table = _Table(name, header[:width], not unnamed, layout.separator, texts, label)
    rows = _checked(rows, table, request)
    records = _inputs(rows, table, request) if label is None else _labelled(rows, table, label, request)
    return Source(name, records, lines_of(name))


def _by_number(layout: Layout, request: Request, name: str) -> Chosen | None:
    """The columns of a table that has no header, or None if it has one."""
    if request.header or (request.header is None and layout.named):
        return None
    numbers = list(range(len(layout.rows[0][1])))
    asked = request if request.asked_columns else dataclasses.replace(request, label=label_by_repeats(layout.rows))
    try:
        texts, label = find_columns(numbers, asked, name)
    except ValueError as error:
        if request.header is None:
            return None
        raise ValueError(f"{error} With no header, columns have numbers from 0, as in text=1, label=0.") from None
    repeated = label if label is not None or asked.label is None else numbers[number_of(asked.label) or 0]
    return (texts, label) if request.header is False or is_example(layout.rows, repeated, request) else None


def _by_header(layout: Layout, request: Request, name: str) -> Chosen:
    (line, header), lines = layout.rows[0], "" if request.labelled else _AS_LINES
    try:
        chosen = find_columns([cell.strip() for cell in header], request, name)
    except ValueError as error:
        if layout.named or request.header or "Did you mean" in str(error):
            raise
        raise ValueError(
            f"{error} If line {line} is not a header, {_NO_HEADER} and the columns' numbers from 0, as in text=1, "
            f"label=0. If its cells are split wrongly, give separator= (--separator).{lines}"
        ) from None
    may_be_example = layout.named == 1 and is_example(layout.rows, None, request)
    if request.header is None and (not layout.named or layout.may_be_prose or may_be_example):
        request.notices.add(
            f"Took line {line} of {name} for the header: {show_all(header)}. If it is an example, {_NO_HEADER}; if "
            f"not, header=True (--header {line}).{lines}"
        )
    return chosen


def _without_spare_cells(rows: Iterator[Row], named: int, width: int, request: Request) -> Iterator[Row]:
    """Those under the header's last cells, which are empty. The columns were named, so these are not wanted."""
    for line, cells in rows:
        if any(map(str.strip, cells[named:width])) and len(cells) <= width:
            remedy = "If a text runs on into them, put it in quotation marks."
            request.notices.count("Left out the cells of columns with no name, in {rows}", line, remedy)
        yield line, cells[:named] if len(cells) <= width else cells


def _rows(lines: Iterable[str], first: int, dialect: dict[str, Any], name: str) -> Iterator[Row]:
    reader, line = csv.reader(lines, strict=True, **dialect), first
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


def _tabbed_rows(lines: Iterator[str], number: int, width: int, request: Request, name: str) -> Iterator[Row]:
    """Some writers of TSV quote cells as CSV does, and others never quote, so that a text may open with a lone mark."""
    ahead: collections.deque[str] = collections.deque()

    def following() -> Iterator[str]:
        nonlocal number
        while line := ahead.popleft() if ahead else next(lines, ""):
            number += 1
            yield line

    def a_row_follows() -> bool:
        while (not ahead or not ahead[-1].strip()) and (line := next(lines, "")):
            ahead.append(line)
        return not ahead or not ahead[-1].strip() or ahead[-1].count("\t") >= width - 1

    unquoted = bare = 0  # The first line on which marks were taken off, and the first on which they stayed.
    for line in following():
        start = number - 1
        cells = raw = line.rstrip("\r\n").split("\t")
        if line.startswith('"') or '\t"' in line:
            try:
                cells = next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error as error:
                if len(cells) != width or ("end of data" in str(error) and not a_row_follows()):
                    cells = next(_rows(itertools.chain([line], following()), start, {"delimiter": "\t"}, name))[1]
        if '"' in line:
            unquoted, bare = (unquoted, bare or start) if cells == raw else (unquoted or start, bare)
        yield start, cells
    if unquoted and bare:
        request.notices.add(
            f"Took the quotation marks off cells, first on line {unquoted} of {name}, though line {bare} has some that "
            "are ordinary text. If all are, give quoting='none' (--quoting none)."
        )


def _checked(rows: Iterator[Row], table: _Table, request: Request) -> Iterator[Row]:
    """Refuse rows that are too long. Where examples are wanted, leave out empty rows and repeats of the header."""
    width, columns = len(table.header), table.texts if table.label is None else [*table.texts, table.label]
    heading, last = [(column, table.header[column]) for column in columns], max(columns)
    for line, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            expected = f"the header has {width} with a name" if table.has_header else f"the first row has {width}"
            raise ValueError(
                f"Line {line} of {table.name} has {len(cells)} cells, but {expected}. Put a cell that holds "
                f"{show(table.separator)} in quotation marks, or name the extra column. separator= and quoting= say "
                f"how cells are split.{'' if request.labelled else _AS_LINES}"
            )
        may_be_header = table.has_header and len(cells) > last and cells[last] == table.header[last]
        if request.labelled and may_be_header and all(cells[at].lstrip("\ufeff") == name for at, name in heading):
            request.notices.count("Skipped {rows} in which the header is repeated", line)
        elif not request.labelled or any(map(str.strip, cells)):
            yield line, cells


def _labelled(rows: Iterator[Row], table: _Table, label: int, request: Request) -> Iterator[Record]:
    text, last = text_getter(table.texts), max(*table.texts, label)
    for line, cells in rows:
        if len(cells) <= last:
            request.notices.count("Skipped {rows} with no label or no text, for want of cells", line)
            continue
        if len(cells) < len(table.header):
            request.notices.count(_SHORT_ROWS, line)
        yield line, text(cells), cells[label]


def _inputs(rows: Iterator[Row], table: _Table, request: Request) -> Iterator[Record]:
    width, text, last = len(table.header), text_getter(table.texts), max(table.texts)
    blank: list[int] = []
    for line, cells in rows:
        if width == 1 and not cells:  # An empty text, unless the file ends with it.
            blank.append(line)
        elif width == 1 or len(cells) > 1 or "".join(cells).strip():
            if len(cells) <= last:
                raise ValueError(
                    f"Line {line} of {table.name} has {count_of(len(cells), 'cell')}, and so no text in column "
                    f"{show(table.header[last])}. Put a cell that holds a line break in quotation marks."
                )
            if len(cells) < width:
                request.notices.count(_SHORT_ROWS, line)
            elif width > 1 and not any(cells):
                request.notices.count("Read {rows} of empty cells as an empty text", line)
            yield from ((empty, "", None) for empty in blank)
            blank.clear()
            yield line, text(cells), cells[:width] if request.whole_rows else None
