"""CSV and TSV: finding the separator and the header in the first lines, where no option gives them.

The header is the first line in which some separator gives the wanted names. Where no line has any, the table starts at
the first line that is as wide as most.
"""

import collections
import importlib.util
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fnets._tables.names import number_of, roles_named
from fnets._tables.options import NO_QUOTING, FileOptions, Query, Wanted
from fnets._tables.table import Row
from fnets.runtime import MAX_LENGTH, too_long

MOST_COLUMNS = 20_000  # A spreadsheet has 16,384.
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # For a table of one column.
_MOST_TITLE_ROWS = 30


def _private_csv() -> Any:
    """A private copy of the standard parser's module, since the limit on a cell's size is global to that module."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LENGTH)
    return module


csv = _private_csv()


def quoting_of(options: FileOptions) -> dict[str, Any]:
    if options.quoting == NO_QUOTING:
        return {"quoting": csv.QUOTE_NONE}
    return {"quotechar": options.quoting or '"'}


class Layout(NamedTuple):
    """How the first lines read under one separator."""

    roles_named: int  # How many of the text and the label the first row names.
    regularity: float  # The share of rows as wide as the first, if that has several cells.
    separator: str
    rows: list[Row]  # The first few, from the header on.
    has_full_rows_above: bool
    has_words_above: bool
    may_be_prose: bool = False  # The header may be a text that has a column's name in it.


def filled_rows(rows: Iterable[Row]) -> list[Row]:
    return [(line, cells) for line, cells in rows if "".join(cells).strip()]


def _first_rows(head: list[str], separator: str, skip: int, options: FileOptions, name: str) -> list[Row]:
    rows: list[Row] = []
    reader = csv.reader(head[skip:], delimiter=separator, skipinitialspace=True, **quoting_of(options))
    line = skip + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells[: MOST_COLUMNS + 1]))
            line = skip + reader.line_num + 1
    except csv.Error:
        if not rows:
            raise too_long(f"A cell in line {line} of {name}") from None
    return rows


def layout_of(rows: list[Row], separator: str, query: Query) -> Layout:
    """Where the table starts, below any titles.

    A title is a row with gaps, or stands alone, or has an empty line below it. Only such rows are passed over.
    """
    usual_width = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    top = rows[:_MOST_TITLE_ROWS]
    named = [roles_named(cells, query.wanted) for _, cells in top]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    wide = [n for n, (_, cells) in enumerate(top) if len(cells) >= usual_width and filled[n] >= min(usual_width, 2)]
    wide = wide or [0]
    full = [n for n in wide if filled[n] >= usual_width] or wide[:1]
    last_lines = [line + "".join(cells).count("\n") for line, cells in top]
    after_a_gap = [n for n in range(1, len(top)) if top[n][0] > last_lines[n - 1] + 1]
    # A full row that names nothing may be a title, so the row below it may be the header.
    last_candidate = full[0]
    if not named[last_candidate]:
        last_candidate += 1
    naming_both = [n for n in range(len(top)) if named[n] == 2 and (n <= last_candidate or n in after_a_gap)]
    naming_one = [n for n in range(full[0] + 1) if named[n] and (filled[n] > 1 or n in (0, wide[0]))]
    candidates = naming_both or naming_one or wide
    start = candidates[0]
    header = query.options.header
    if query.wanted.is_wide and (header is False or (header is None and not named[start])):  # Rows differ in width.
        start = next((n for n, count in enumerate(filled) if count > 1), 0)
    elif header is not None:
        start = 0
    width = len(top[start][1])
    regularity = 0.0
    if width > 1:
        regularity = sum(len(cells) == width for _, cells in rows[start:]) / len(rows)
    full_above = [n for n in full if n < start]
    is_title = len(full_above) == 1 and any(full[0] < n <= start for n in after_a_gap)
    has_words_above = any(re.search(r"\w", cell) for _, cells in rows[:start] for cell in cells)
    has_full_rows_above = bool(full_above) and not is_title
    return Layout(named[start], regularity, separator, rows[start:], has_full_rows_above, has_words_above)


def choose_layout(
    head: list[str], preferred: str, split: Callable[[str], list[str]] | None, query: Query, name: str
) -> Layout | None:
    """The layout whose header names the most roles and, on a tie, whose rows are most alike in width.

    `split` gives a line's cells, for a separator without quoting.
    """
    options = query.options
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', "".join(head[:1]), re.IGNORECASE)
    given = options.separator
    skip = 0
    if declaration:
        given = given or declaration[1]
        skip = 1
    if options.header_line is not None:
        skip = options.header_line - 1
    if given:
        separators = [given]
    else:
        separators = list(dict.fromkeys(preferred + _SEPARATORS + _NO_SEPARATOR))
    layouts = []
    for separator in separators:
        if split is None:
            rows = _first_rows(head, separator, skip, options, name)
        else:
            rows = filled_rows(enumerate(map(split, head[skip:]), skip + 1))
        if rows:
            layouts.append(layout_of(rows, separator, query))
    best = max(layouts, key=lambda layout: (layout.roles_named, layout.regularity), default=None)
    if best is None or query.wanted.labelled or given or not _are_prose(head, layouts):
        return best
    width = len(best.rows[0][1])
    if best.roles_named and width > 1 and all(len(cells) == width for _, cells in best.rows):
        return best._replace(may_be_prose=best.roles_named == 1 and not query.wanted.inputs)
    return layouts[-1]


def _are_prose(head: list[str], layouts: list[Layout]) -> bool:
    """Whether these may be texts alone, under a header of one cell. Their writer had no reason to quote a comma."""

    def is_prose(layout: Layout) -> bool:
        packed = re.compile(re.escape(layout.separator) + "(?! )")
        split = sum(len(cells) > 1 and bool(packed.search(head[line - 1])) for line, cells in layout.rows)
        return 2 * split < max(len(layout.rows) - 1, 1)

    _, unsplit_header = layouts[-1].rows[0]
    return set(_SEPARATORS).isdisjoint(unsplit_header[0]) and all(map(is_prose, layouts))


def label_by_repeats(rows: list[Row]) -> int | None:
    """Which of two unnamed columns holds the labels: it has at most half as many different cells as the other."""
    if len(rows[0][1]) != 2:
        return None
    columns = zip(*(cells for _, cells in rows if len(cells) == 2), strict=True)
    distinct = [len(set(column)) for column in columns]
    if 2 * min(distinct) > max(distinct):
        return None
    return distinct.index(min(distinct))


def starts_with_an_example(rows: list[Row], label: int | None, wanted: Wanted) -> bool:
    """Whether the first row's label occurs again, or is a score. With None, any of its cells may be the label."""
    first = rows[0][1]
    if any(number_of(column) is None for column in wanted.named):
        return False
    if wanted.pairs:
        return label is not None and bool(re.fullmatch(r"[-+.\d]+", first[label].strip()))

    def occurs_again(column: int) -> bool:
        below = [cells[column] for _, cells in rows[1:] if column < len(cells)]
        return bool(first[column].strip()) and first[column] in below

    if label is None:
        return any(map(occurs_again, range(len(first))))
    return occurs_again(label)
