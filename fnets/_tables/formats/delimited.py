"""CSV, TSV, and lines that are split at spaces or at a string such as "::"."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

from fnets._tables.formats.base import Format
from fnets._tables.formats.dialect import choose_layout, quoting_of
from fnets._tables.formats.grid import table_of_grid
from fnets._tables.formats.quoting import quoted_rows, tabbed_rows
from fnets._tables.names import number_of, roles_named
from fnets._tables.options import NO_QUOTING, Query, Wanted
from fnets._tables.table import Row, Table
from fnets.runtime import Lines


def read_delimited(lines: Lines, query: Query, preferred_separator: str) -> Table:
    head = lines.head()
    split = _splitter(head, query)
    layout = choose_layout(head, preferred_separator, split, query, lines.name)

    def all_rows(has_header: bool) -> Iterator[Row]:
        assert layout is not None
        first_line, first_cells = layout.rows[0]
        separator = layout.separator
        rest = itertools.islice(lines, first_line - 1, None)
        if split is not None:
            return enumerate(map(split, rest), first_line)
        if separator == "\t" and len(first_cells) > 1 and query.options.quoting is None:
            return tabbed_rows(rest, first_line, len(first_cells), lines.name)
        has_spaces = has_header and len(first_cells) > 1 and f"{separator} " in head[first_line - 1]
        dialect = {"delimiter": separator, "skipinitialspace": has_spaces or separator == " "}
        return quoted_rows(rest, first_line, dialect | quoting_of(query.options), lines.name)

    return table_of_grid(layout, all_rows, query, lines.name)


def _splitter(head: list[str], query: Query) -> Callable[[str], list[str]] | None:
    """A function from a line to its cells, for a separator without quoting. None if the CSV parser is needed."""
    options = query.options
    if len(options.separator or "") > 1:
        return lambda line: line.rstrip("\r\n").split(options.separator)
    if options.separator != " " or options.quoting not in (None, NO_QUOTING):
        return None
    first_line = options.header_line or 1
    filled = [line for line in head[first_line - 1 :] if line.strip()]
    if not filled or (options.quoting is None and _is_quoted_as_r_writes(filled)):
        return None
    splits = _splits_at_spaces(filled, query)
    counts_from_the_end = any(number < 0 for number in _numbers_named(query.wanted))
    if counts_from_the_end:
        return lambda line: line.strip().rsplit(None, splits)
    return lambda line: line.strip().split(None, splits)


def _numbers_named(wanted: Wanted) -> list[int]:
    """The columns that the user has given by number."""
    return [number for number in map(number_of, wanted.named) if number is not None]


def _is_quoted_as_r_writes(lines: list[str]) -> bool:
    are_whole_cells = all(re.fullmatch(r'(?:(?:"(?:[^"]|"")*+"|[^\s"]++)\s*+)++', line.strip()) for line in lines)
    return are_whole_cells and all('"' in line for line in lines[1:] or lines)


def _splits_at_spaces(lines: list[str], query: Query) -> int:
    """How often a line is split, so that the last cell is the rest of it. With -1, it is split at every space."""
    wanted = query.wanted
    first_cells = lines[0].split()
    has_header = query.options.header or (query.options.header is None and roles_named(first_cells, wanted))
    are_alike = len({len(line.split()) for line in lines}) == 1
    if wanted.is_wide or (are_alike and not wanted.writes):
        return -1
    if not has_header:
        return max([1, *_numbers_named(wanted)])
    ends_with_a_class = not wanted.writes and roles_named(first_cells[-1:], Wanted(inputs=("",), labels=wanted.labels))
    if ends_with_a_class:  # It must not swallow the words of a text.
        return -1
    return len(first_cells) - 1


_OPTIONS = ("encoding", "separator", "quoting", "header")
FORMATS = [
    Format("csv", functools.partial(read_delimited, preferred_separator=","), suffixes=(".csv",), options=_OPTIONS),
    Format(
        "tsv", functools.partial(read_delimited, preferred_separator="\t"), suffixes=(".tsv", ".tab"), options=_OPTIONS
    ),
]
