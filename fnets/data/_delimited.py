"""CSV and TSV: finding the separator and the header, and checking each row against them."""

import collections
import dataclasses
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fnets._messages import count_of, show, show_all
from fnets.data._columns import find_columns, key_of, number_of, roles_named
from fnets.data._lines import Lines
from fnets.data._notices import MAX_LENGTH, too_long
from fnets.data._source import Record, Request, Source, lines_of

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_SEPARATORS = ",\t;|"
_MOST_TITLE_ROWS = 30
_MOST_COLUMNS = 20_000  # A spreadsheet has 16,384.


def _private_csv() -> Any:
    """Another instance of the standard parser, since its limit on a cell's size is shared by all who use one."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LENGTH)
    return module


_csv = _private_csv()


@dataclasses.dataclass(frozen=True)
class _Layout:
    separator: str
    rows: list[Row]  # The first few, from the header on.
    named: int  # How many of the two columns the header names.
    regularity: float  # The share of rows as wide as the header, if that has several cells.


def read_delimited(lines: Lines, request: Request, preferred: str) -> Source:
    head = lines.head()
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    separators = [declared[1]] if declared else [preferred, *_SEPARATORS.replace(preferred, "")]
    layouts = [layout for s in separators if (layout := _layout(head, s, request, bool(declared), lines.name))]
    if not layouts:
        return Source(lines.name, (), lines_of(lines.name))
    layout = max(layouts, key=lambda layout: (layout.named, layout.regularity))
    first, header = layout.rows[0]
    if len(header) > _MOST_COLUMNS:
        raise ValueError(
            f"Line {first} of {lines.name} has more than the limit of {_MOST_COLUMNS:,} columns. Is it a table?"
        )
    spaced = len(header) > 1 and bool(re.search(re.escape(layout.separator) + " ", head[first - 1]))
    unnamed = None if layout.named else _columns_without_header(layout.rows, request)
    if unnamed:
        text, label = unnamed
        if any(line.strip() for line in head[bool(declared) : first - 1]):
            request.notices.add(f"Skipped the lines above line {first} of {lines.name}, where the table starts.")
    else:
        try:
            text, label = find_columns([name.strip() for name in header], request, lines.name)
        except ValueError as error:
            if layout.named:
                raise
            raise ValueError(f"{error} If line {first} is not a header, add one, or give the file's format.") from None
        if not layout.named and key_of(header[text]) != key_of(request.text):
            request.notices.add(
                f"Took line {first} of {lines.name} for the header: {show_all(header)}. "
                "If it is an example, add a header above it."
            )
    rest = itertools.islice(lines, first - 1, None)
    if layout.separator == "\t" and len(header) > 1:
        rows = _tabbed_rows(rest, first, len(header), lines.name)
    else:
        rows = _rows(rest, first, layout.separator, spaced and not unnamed, lines.name)
    if not unnamed:
        header = next(rows)[1]
    records = _records(rows, header, not unnamed, text, label, layout.separator, request, lines.name)
    return Source(lines.name, records, lines_of(lines.name))


def _layout(head: list[str], separator: str, request: Request, skip: int, name: str) -> _Layout | None:
    """How the first lines read with this separator."""
    rows: list[Row] = []
    reader, line = _csv.reader(head[skip:], delimiter=separator, skipinitialspace=True), skip + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells[: _MOST_COLUMNS + 1]))
            line = skip + reader.line_num + 1
    except _csv.Error:
        if not rows:
            raise too_long(f"A cell in line {line} of {name}") from None
    if not rows:
        return None
    usual = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    top = [cells for _, cells in rows[:_MOST_TITLE_ROWS]]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in top]
    plain = next((i for i, cells in enumerate(top) if len(cells) >= usual and filled[i] >= min(usual, 2)), 0)
    # A row that names both columns is the header wherever it stands. One name is too little to pass over a full row.
    named = [roles_named(cells, request) for cells in top]
    start = next((i for i, count in enumerate(named) if count == 2), None)
    if start is None:
        full = next((i for i in range(len(top)) if filled[i] >= usual), plain)
        start = next((i for i in range(full + 1) if named[i] and (filled[i] > 1 or i in (0, plain))), plain)
    width = len(top[start])
    regularity = sum(len(cells) == width for _, cells in rows[start:]) / len(rows) if width > 1 else 0
    return _Layout(separator, rows[start:], named[start], regularity)


def _columns_without_header(rows: list[Row], request: Request) -> tuple[int, int | None] | None:
    """The text and label columns, if the first row is an example: its label is one that other rows have too."""
    first = rows[0][1]
    width = len(first)
    columns = list(zip(*(cells for _, cells in rows if len(cells) == width), strict=True))
    repeats = [i for i, column in enumerate(columns) if column[0].strip() and column[0] in column[1:]]
    text, label = number_of(request.text), number_of(request.label)
    if (text is None and request.text is not None) or (label is None and request.label is not None):
        return None
    if any(number is not None and not -width <= number < width for number in (text, label)):
        return None
    if width == 2 and text is None and label is None:
        distinct = [len(set(column)) for column in columns]
        label = distinct.index(min(distinct)) if 2 * min(distinct) <= max(distinct) else None
    if width == 2 and (text is None) != (label is None):
        text, label = (1 - label % 2, label) if label is not None else (text, 1 - (text or 0) % 2)
    if text is None or (label is None and request.labelled):
        return None
    if not (repeats if label is None else label % width in repeats) or (
        label is not None and (text - label) % width == 0
    ):
        return None
    return text % width, label % width if label is not None and request.labelled else None


def _rows(lines: Iterable[str], first: int, separator: str, spaced: bool, name: str) -> Iterator[Row]:
    reader, line = _csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True), first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except _csv.Error as error:
        where = f"the row that starts on line {line} of {name}"
        if "limit" in str(error):
            raise ValueError(f"{too_long(f'A cell in {where}')} Or is a quotation mark never closed?") from None
        raise ValueError(
            f"A quotation mark in {where} is not closed where its cell ends. "
            'Put such a cell in quotation marks, and double those inside it: "a ""fine"" film".'
        ) from None


def _tabbed_rows(lines: Iterator[str], number: int, width: int, name: str) -> Iterator[Row]:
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

    for line in following():
        start, cells = number - 1, line.rstrip("\r\n").split("\t")
        if line.startswith('"') or '\t"' in line:
            try:
                cells = next(_csv.reader([line], delimiter="\t", strict=True))
            except _csv.Error as error:
                if len(cells) != width or ("end of data" in str(error) and not a_row_follows()):
                    cells = next(_rows(itertools.chain([line], following()), start, "\t", False, name))[1]
        yield start, cells


def _records(
    rows: Iterator[Row],
    header: list[str],
    is_header: bool,
    text: int,
    label: int | None,
    separator: str,
    request: Request,
    name: str,
) -> Iterator[Record]:
    width = len(header)
    while is_header and width > max(text, label or 0) + 1 and not header[width - 1].strip():
        width -= 1
    blank: list[int] = []
    for line, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"Line {line} of {name} has {len(cells)} cells, but the {'header' if is_header else 'first row'} has "
                f"{width}. Put a cell that holds {show(separator)} in quotation marks, or name the extra column."
            )
        if label is None:
            if width == 1 and not cells:  # An empty text, unless the file ends with it.
                blank.append(line)
            elif width == 1 or len(cells) > 1 or "".join(cells).strip():
                if len(cells) <= text:
                    raise ValueError(
                        f"Line {line} of {name} has {count_of(len(cells), 'cell')}, and so no text in column "
                        f"{show(header[text])}. Put a cell that holds a line break in quotation marks."
                    )
                if len(cells) < width:
                    request.notices.count("Read {rows} with fewer cells than the header", line)
                elif width > 1 and not any(cells):
                    request.notices.count("Read {rows} of empty cells as an empty text", line)
                yield from ((empty, "", None) for empty in blank)
                blank.clear()
                yield line, cells[text], None
        elif len(cells) >= width and cells[label].strip() and (cells[label] != header[label] or not is_header):
            yield line, cells[text], cells[label]
        elif not any(cell.strip() for cell in cells):
            continue
        elif len(cells) <= max(text, label):
            request.notices.count("Skipped {rows} with no label or no text, for want of cells", line)
        elif is_header and cells[text].lstrip("\ufeff") == header[text] and cells[label] == header[label]:
            request.notices.count("Skipped {rows} in which the header is repeated", line)
        else:
            if len(cells) < width:
                request.notices.count("Read {rows} with fewer cells than the header", line)
            yield line, cells[text], cells[label]
