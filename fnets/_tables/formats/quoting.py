"""Splitting lines into cells, of which some may be in quotation marks."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fnets._tables.formats.dialect import csv
from fnets._tables.table import Row
from fnets.runtime import too_long

_LINES_AHEAD = 10_000
_CHARACTERS_AHEAD = 20_000_000
_QUOTED = r'"(?:[^"]++|"")*+"'
_WELL_QUOTED = re.compile(rf'(?:(?:{_QUOTED}|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+')
_OPEN_CELL = re.compile(r'"(?:[^"]++|"")*+')
_WITH_DOUBLED_MARKS = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+){2,}+"(?:\t|\r?$)')


def quoted_rows(lines: Iterable[str], first: int, dialect: dict[str, Any], name: str) -> Iterator[Row]:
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


def _split(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _lines_ahead(lines: Iterator[str]) -> tuple[list[str], bool]:
    """The next lines, and whether they are the last."""
    ahead = []
    size = 0
    for line in lines:
        ahead.append(line)
        size += len(line)
        if len(ahead) == _LINES_AHEAD or size > _CHARACTERS_AHEAD:
            return ahead, False
    return ahead, True


def _is_well_quoted(text: str, is_whole: bool) -> bool:
    """Whether a writer of CSV could have written it, so that every mark encloses a cell or is doubled inside one."""
    found = _WELL_QUOTED.match(text)
    assert found is not None
    return found.end() == len(text) or (not is_whole and bool(_OPEN_CELL.fullmatch(text, found.end())))


def tabbed_rows(lines: Iterator[str], number: int, width: int, name: str) -> Iterator[Row]:
    """Some writers of TSV quote cells as CSV does, and others never quote, so that a text may open with a lone mark.

    The marks are text unless all of them are valid quoting. That is decided where a cell first opens with one.
    """
    has_plain_marks = False
    for line in lines:
        if line.startswith('"') or '\t"' in line:
            break
        has_plain_marks = has_plain_marks or '"' in line
        yield number, _split(line)
        number += 1
    else:
        return
    ahead, is_whole = _lines_ahead(itertools.chain([line], lines))
    text = "".join(ahead)
    is_valid = not has_plain_marks and _is_well_quoted(text, is_whole)
    has_a_row_on_each_line = all(line.count("\t") == width - 1 for line in ahead if line.strip())
    joins_cells = is_valid and any("\t" in cell for cell in re.findall(_QUOTED, text))
    if not has_a_row_on_each_line or (is_valid and not joins_cells):
        yield from quoted_rows(itertools.chain(ahead, lines), number, {"delimiter": "\t"}, name)
        return
    for at, line in enumerate(ahead, number):
        if _WITH_DOUBLED_MARKS.search(line):
            raise ValueError(
                f"Line {at} of {name} has a cell in quotation marks, but in other lines the marks are ordinary text. "
                "If all marks are text, give quoting='none' (--quoting none). If they enclose cells, give "
                "quoting='\"'."
            )
    yield from enumerate(map(_split, itertools.chain(ahead, lines)), number)
