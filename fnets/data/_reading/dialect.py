"""CSV and TSV: guessing the separator and the header from the first lines, where no option gives them."""

import collections
import importlib.util
import re
from typing import Any, NamedTuple

from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.columns import number_of, roles_named
from fnets.data._reading.source import NO_QUOTING, Request

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

MOST_COLUMNS = 20_000  # A spreadsheet has 16,384.
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # For a table of one column.
_MOST_TITLE_ROWS = 30


def _private_csv() -> Any:
    """Another instance of the standard parser, since its limit on a cell's size is shared by all who use one."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LENGTH)
    return module


csv = _private_csv()


def quoting_of(request: Request) -> dict[str, Any]:
    return {"quoting": csv.QUOTE_NONE} if request.quoting == NO_QUOTING else {"quotechar": request.quoting or '"'}


class Layout(NamedTuple):
    named: int  # How many of the two columns the first row names.
    regularity: float  # The share of rows as wide as that, if it has several cells.
    separator: str
    rows: list[Row]  # The first few, from the header on.
    passed_over: list[Row]  # Those above them that could be examples.
    may_be_prose: bool = False  # The header may be a text that has a column's name in it.


def _first_rows(head: list[str], separator: str, skip: int, request: Request, name: str) -> list[Row]:
    rows: list[Row] = []
    reader, line = csv.reader(head[skip:], delimiter=separator, skipinitialspace=True, **quoting_of(request)), skip + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells[: MOST_COLUMNS + 1]))
            line = skip + reader.line_num + 1
    except csv.Error:
        if not rows:
            raise too_long(f"A cell in line {line} of {name}") from None
    return rows


def _layout(rows: list[Row], separator: str, request: Request) -> Layout:
    """A title is a row with gaps, or stands alone, or has an empty line below it. So only those are passed over."""
    usual, top = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0][0], rows[:_MOST_TITLE_ROWS]
    named = [roles_named(cells, request) for _, cells in top]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    plain = [i for i, (_, cells) in enumerate(top) if len(cells) >= usual and filled[i] >= min(usual, 2)] or [0]
    full = [i for i in plain if filled[i] >= usual] or plain[:1]
    last_lines = [line + "".join(cells).count("\n") for line, cells in top]
    after_gap = [i for i in range(1, len(top)) if top[i][0] > last_lines[i - 1] + 1]
    both = (i for i in sorted({*range(full[0] + 1 + (not named[full[0]])), *after_gap}) if named[i : i + 1] == [2])
    one = (i for i in range(full[0] + 1) if named[i] and (filled[i] > 1 or i in (0, plain[0])))
    start = 0 if request.header is not None else next(both, next(one, plain[0]))
    above = [top[i] for i in full if i < start]
    regularity = sum(len(cells) == len(top[start][1]) > 1 for _, cells in rows[start:]) / len(rows)
    is_title = len(above) == 1 and any(full[0] < i <= start for i in after_gap)
    return Layout(named[start], regularity, separator, rows[start:], [] if is_title else above)


def choose_layout(head: list[str], preferred: str, request: Request, name: str) -> Layout | None:
    """With the separator under which the header names most, and then the rows are most alike."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    given = request.separator or (declared[1] if declared else "")
    skip = request.header - 1 if type(request.header) is int else int(bool(declared))
    tried = {s: _first_rows(head, s, skip, request, name) for s in given or preferred + _SEPARATORS + _NO_SEPARATOR}
    layouts = [_layout(rows, separator, request) for separator, rows in tried.items() if rows]
    best = max(layouts, key=lambda layout: layout[:2], default=None)
    if best is None or request.labelled or given or not _are_prose(head, layouts):
        return best
    is_table = best.named and all(len(cells) == len(best.rows[0][1]) > 1 for _, cells in best.rows)
    return best._replace(may_be_prose=best.named == 1 and not request.text) if is_table else layouts[-1]


def _are_prose(head: list[str], layouts: list[Layout]) -> bool:
    """Whether these may be texts alone, under a header of one cell. Their writer had no reason to quote a comma."""

    def is_prose(layout: Layout) -> bool:
        packed = re.compile(re.escape(layout.separator) + "(?! )")
        split = sum(len(cells) > 1 and bool(packed.search(head[line - 1])) for line, cells in layout.rows)
        return 2 * split < max(len(layout.rows) - 1, 1)

    return not set(_SEPARATORS) & set(layouts[-1].rows[0][1][0]) and all(map(is_prose, layouts))


def label_by_repeats(rows: list[Row]) -> int | None:
    """Of two columns with no names, the one that has at most half as many different cells."""
    distinct = [len(set(column)) for column in zip(*(cells for _, cells in rows if len(cells) == 2), strict=True)]
    return distinct.index(min(distinct)) if len(rows[0][1]) == 2 and 2 * min(distinct) <= max(distinct) else None


def is_example(rows: list[Row], label: int | None, request: Request) -> bool:
    """Whether the first row is one: its label occurs again, or it has a score."""
    (_, first), columns = rows[0], range(len(rows[0][1])) if label is None else [label]
    if any(number_of(column) is None for column in request.asked_columns):
        return False
    if request.pairs:
        return label is not None and bool(re.fullmatch(r"[-+.\d]+", first[label].strip()))
    return any(first[i].strip() and cells[i : i + 1] == [first[i]] for _, cells in rows[1:] for i in columns)
