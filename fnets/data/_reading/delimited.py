"""CSV and TSV: finding the separator and the header, and checking each row against them."""

import collections
import dataclasses
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fnets._core import count_of, show, show_all
from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.columns import find_columns, number_of, roles_named
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Record, Request, Source, lines_of, text_getter

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # For a table of one column.
_AS_LINES = " If each line is one text, give the format 'lines' (--format lines)."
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
    if not (request.labelled or declared):
        layout = _one_column(head, layouts, layout, request, lines.name) or layout
    first, header = layout.rows[0]
    if len(header) > _MOST_COLUMNS:
        raise ValueError(
            f"Line {first} of {lines.name} has more than the limit of {_MOST_COLUMNS:,} columns. Is it a table?"
        )
    spaced = len(header) > 1 and bool(re.search(re.escape(layout.separator) + " ", head[first - 1]))
    unnamed = None if layout.named else _columns_without_header(layout.rows, request)
    if unnamed:
        texts, label = unnamed
        request.found.header = list(map(str, range(len(header))))
        if any(line.strip() for line in head[bool(declared) : first - 1]):
            request.notices.add(f"Skipped the lines above line {first} of {lines.name}, where the table starts.")
    else:
        try:
            texts, label = find_columns([name.strip() for name in header], request, lines.name)
        except ValueError as error:
            if layout.named or "Did you mean" in str(error):
                raise
            remedy = f"If line {first} is not a header, add one"
            remedy += ", or give the file's format." if request.labelled else f".{_AS_LINES}"
            raise ValueError(f"{error} {remedy}") from None
        if not layout.named and not _heads_numbers(layout.rows):
            request.notices.add(
                f"Took line {first} of {lines.name} for the header: {show_all(header)}. "
                f"If it is an example, add a header above it.{'' if request.labelled else _AS_LINES}"
            )
    rest = itertools.islice(lines, first - 1, None)
    if layout.separator == "\t" and len(header) > 1:
        rows = _tabbed_rows(rest, first, len(header), lines.name)
    else:
        rows = _rows(rest, first, layout.separator, spaced and not unnamed, lines.name)
    if not unnamed:
        header = next(rows)[1]
    width = len(header)
    while not unnamed and width > max(*texts, label or 0) + 1 and not header[width - 1].strip():
        width -= 1
    del request.found.header[width:]
    records = _records(rows, header[:width], not unnamed, texts, label, layout.separator, request, lines.name)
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


def _one_column(head: list[str], layouts: list[_Layout], best: _Layout, request: Request, name: str) -> _Layout | None:
    """The layout of texts alone under a header of one cell. Their writer had no reason to quote a comma."""
    whole = _layout(head, _NO_SEPARATOR, request, 0, name)
    if whole is None or any(separator in whole.rows[0][1][0] for separator in _SEPARATORS):
        return None

    def is_prose(layout: _Layout) -> bool:
        """Whether most rows have a space after each separator."""
        packed = re.compile(re.escape(layout.separator) + "(?! )")
        split = sum(len(cells) > 1 and bool(packed.search(head[line - 1])) for line, cells in layout.rows)
        return 2 * split < max(len(layout.rows) - 1, 1)

    if not all(map(is_prose, layouts)):
        return None
    line, header = best.rows[0]
    if len(header) == 1 or not best.named or any(len(cells) != len(header) for _, cells in best.rows):
        return whole
    if best.named == 1 and not request.text:  # A title above a table with spaces, or a text with a column's name in it.
        request.notices.add(f"Took line {line} of {name} for the header: {show_all(header)}.{_AS_LINES}")
    return None


def _heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row is plainly a header: it has a word above a column of numbers, dates or codes."""
    columns = zip(*(cells for _, cells in rows if len(cells) == len(rows[0][1])), strict=True)
    return any(
        len(below) >= 3
        and re.search(r"[^\W\d]", top)
        and not re.search(r"\d", top)
        and all(re.fullmatch(r"[A-Za-z#_-]{0,8}\d[\d.,:/TZ +-]*", cell) for cell in below)
        for top, *below in columns
    )


def _columns_without_header(rows: list[Row], request: Request) -> tuple[list[int], int | None] | None:
    """The text and label columns, if the first row is an example: its label is one that other rows have too."""
    first = rows[0][1]
    width = len(first)
    columns = list(zip(*(cells for _, cells in rows if len(cells) == width), strict=True))
    repeats = [i for i, column in enumerate(columns) if column[0].strip() and column[0] in column[1:]]
    texts = [number for column in request.text if (number := number_of(column)) is not None]
    label = number_of(request.label)
    if len(texts) < len(request.text) or (label is None and request.label is not None):
        return None
    if any(number is not None and not -width <= number < width for number in (*texts, label)):
        return None
    texts, label = [text % width for text in texts], None if label is None else label % width
    if request.pairs:  # Only a score tells an example from a header.
        has_score = label is not None and re.fullmatch(r"[-+.\d]+", first[label].strip())
        return (texts, label) if len(texts) > 1 and has_score and label not in texts else None
    if width == 2 and not texts and label is None:
        distinct = [len(set(column)) for column in columns]
        label = distinct.index(min(distinct)) if 2 * min(distinct) <= max(distinct) else None
    if width == 2 and not texts and label is not None:
        texts = [1 - label]
    elif width == 2 and len(texts) == 1 and label is None:
        label = 1 - texts[0]
    if not texts or (label is None and request.labelled):
        return None
    if not (repeats if label is None else label in repeats) or label in texts:
        return None
    return texts, label if request.labelled else None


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
    texts: list[int],
    label: int | None,
    separator: str,
    request: Request,
    name: str,
) -> Iterator[Record]:
    width, text, last = len(header), text_getter(texts), max(texts)
    blank: list[int] = []
    for line, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"Line {line} of {name} has {len(cells)} cells, but the {'header' if is_header else 'first row'} has "
                f"{width}. Put a cell that holds {show(separator)} in quotation marks, or name the extra column."
                + _AS_LINES
                * (not request.labelled)
            )
        if label is None and request.labelled and (cells[:width] == header or not any(map(str.strip, cells))):
            continue
        if label is None:
            if width == 1 and not cells:  # An empty text, unless the file ends with it.
                blank.append(line)
            elif width == 1 or len(cells) > 1 or "".join(cells).strip():
                if len(cells) <= last:
                    raise ValueError(
                        f"Line {line} of {name} has {count_of(len(cells), 'cell')}, and so no text in column "
                        f"{show(header[last])}. Put a cell that holds a line break in quotation marks."
                    )
                if len(cells) < width:
                    request.notices.count("Read {rows} with fewer cells than the header", line)
                elif width > 1 and not any(cells):
                    request.notices.count("Read {rows} of empty cells as an empty text", line)
                yield from ((empty, "", None) for empty in blank)
                blank.clear()
                yield line, text(cells), cells[:width] if request.whole_rows else None
        elif len(cells) >= width and cells[label].strip() and (cells[label] != header[label] or not is_header):
            yield line, text(cells), cells[label]
        elif not any(cell.strip() for cell in cells):
            continue
        elif len(cells) <= max(last, label):
            request.notices.count("Skipped {rows} with no label or no text, for want of cells", line)
        elif is_header and cells[last].lstrip("\ufeff") == header[last] and cells[label] == header[label]:
            request.notices.count("Skipped {rows} in which the header is repeated", line)
        else:
            if len(cells) < width:
                request.notices.count("Read {rows} with fewer cells than the header", line)
            yield line, text(cells), cells[label]
