"""A text on each line, with no labels."""

import re
from collections.abc import Iterator

from fnets._tables.formats.base import Format
from fnets._tables.names import key_of, roles_named
from fnets._tables.options import Query, Wanted
from fnets._tables.table import Row, Table, lines_of, unlabelled_texts
from fnets.runtime import Lines

_MOST_LINES_TO_A_HEADER = 5


def read_plain_lines(lines: Lines, query: Query) -> Table:
    if query.wanted.labelled and not query.wanted.writes:
        raise ValueError(f"Plain lines of text have no labels, so {lines.name} cannot be read as examples that way.")

    def rows() -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if query.options.format is None and number <= _MOST_LINES_TO_A_HEADER:
                _refuse_a_table(line, number, query.wanted, lines.name)
            if line.strip() or not query.wanted.labelled:
                yield number, (line.rstrip("\r\n"),)

    return unlabelled_texts(lines.name, rows(), lines_of(lines.name))


def _is_header(line: str, number: int, wanted: Wanted) -> bool:
    cells = [cell.strip('"') for cell in re.split("[,\t;|]", line[:1000].strip())]
    if len(cells) == 1:
        return number == 1 and key_of(cells[0]) in ("text", *map(key_of, wanted.trained_inputs))
    named = roles_named(cells, wanted)
    return named == 2 or (named == 1 and not any(cell.startswith(" ") for cell in cells))


def _refuse_a_table(line: str, number: int, wanted: Wanted, name: str) -> None:
    if re.match(r'\s*\{\s*"[^"]*"\s*:', line):
        format = "jsonl"
    elif _is_header(line, number, wanted):
        format = "tsv" if "\t" in line else "csv"
    else:
        return
    raise ValueError(
        f"Line {number} of {name} looks like part of a table. If it is one, give the format {format!r} (--format "
        f"{format}). If each line is one text, give the format 'lines'."
    )


FORMATS = [Format("lines", read_plain_lines)]
