"""The workbooks of Excel and of LibreOffice. A sheet is read as the same table in CSV would be."""

import contextlib
import dataclasses
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from fnets._tables.formats.base import Format
from fnets._tables.formats.dialect import Layout, filled_rows, layout_of
from fnets._tables.formats.grid import table_of_grid
from fnets._tables.names import number_of
from fnets._tables.options import Query
from fnets._tables.table import Row, Table, rows_of
from fnets.runtime import PathLike, import_extra, open_file, plain, show, show_all, show_path

_MOST_BYTES = 1_000_000_000  # Unpacked.
_MOST_CELLS = 50_000_000
_ROWS_SEEN = 300
_LAST_CELL = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+[0-9]+:([A-Z]{1,3})([0-9]{1,7})"')


def _column_number(letters: bytes) -> int:
    """1 for b"A", and 27 for b"AA"."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _refuse_huge(path: PathLike) -> None:
    """The library takes memory for every cell up to a sheet's last, even if all the others are empty."""
    if not zipfile.is_zipfile(path):
        return
    remedy = "Delete what is not needed, or save the sheet as CSV"
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
            raise ValueError(f"{show_path(path)} unpacks to more than the limit of {_MOST_BYTES:,} bytes. {remedy}.")
        for member in archive.infolist():
            with archive.open(member) as file:
                found = _LAST_CELL.search(file.read(4096))
            if found is None:
                continue
            if _column_number(found[1]) * int(found[2]) > _MOST_CELLS:
                raise ValueError(
                    f"A sheet of {show_path(path)} reaches to the cell {(found[1] + found[2]).decode()}, past the "
                    f"limit of {_MOST_CELLS:,} cells. {remedy}."
                )


def _sheets(path: PathLike, asked: str | int | None) -> dict[str, list[list[Any]]]:
    """The cells of the sheet that was asked for, or else of each that is not hidden."""
    calamine = import_extra("python_calamine", "excel", "Reading a workbook")
    with open_file(path) as file:
        try:
            _refuse_huge(path)
            workbook = calamine.CalamineWorkbook.from_filelike(file)
            visible = calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
            if asked is not None:
                names = [_sheet_named(asked, workbook.sheet_names, show_path(path))]
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names}
            return {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
        except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise ValueError(
                f"{show_path(path)} cannot be read as a workbook ({show(str(error), 120)}). Save it again without a "
                "password or, if it is text, give its format, such as 'csv'."
            ) from None


def _sheet_named(asked: str | int, names: list[str], workbook: str) -> str:
    number = number_of(asked)
    alike = [name for name in names if isinstance(asked, str) and name.casefold() == asked.casefold()]
    if alike:
        return alike[0]
    if number is None or not -len(names) <= number < len(names):
        raise ValueError(f"There is no sheet {show(asked)} in {workbook}. Its sheets, from 0, are: {show_all(names)}.")
    return names[number]


def _has_fraction(cell: Any) -> bool:
    return type(cell) is float and not cell.is_integer()


def _as_text(cells: list[list[Any]], first_line: int) -> Iterator[Row]:
    for line, row in enumerate(cells[first_line - 1 :], first_line):
        yield line, [plain(cell) or "" for cell in row]


def _layout(cells: list[list[Any]], query: Query) -> Layout | None:
    first_line = query.options.header_line or 1
    rows = filled_rows(itertools.islice(_as_text(cells, first_line), _ROWS_SEEN))
    if not rows:
        return None
    return layout_of(rows, ",", query)


def _first_filled_column(row: list[Any]) -> int:
    return next((column for column, cell in enumerate(row) if cell != ""), len(row))


def _without_empty_columns(cells: list[list[Any]]) -> list[list[Any]]:
    """A table need not start in the first column."""
    first = min(map(_first_filled_column, cells), default=0)
    return [row[first:] for row in cells]


@contextlib.contextmanager
def read_workbook(path: PathLike, query: Query) -> Iterator[Table]:
    """Without the option `sheet`, it reads the sheet whose header has the most wanted names."""
    sheets = {name: _without_empty_columns(cells) for name, cells in _sheets(path, query.options.sheet).items()}
    layouts = {name: _layout(cells, query) for name, cells in sheets.items()}
    named = {name: layout.roles_named for name, layout in layouts.items() if layout is not None}
    best = [name for name in named if named[name] == max(named.values())]
    if len(best) > 1:
        raise ValueError(f"{show_path(path)} has the sheets {show_all(best)}. Name one with sheet= (--sheet).")
    sheet = next(iter(best or sheets), "")
    cells = sheets.get(sheet, [])
    layout = layouts.get(sheet)
    name = f"the sheet {show(sheet)} in {show_path(path)}"
    first_line = layout.rows[0][0] if layout else 1
    table = table_of_grid(layout, lambda _: _as_text(cells, first_line), query, name)

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        """A number with a fraction stays a float, so that its notation is never in doubt."""
        for line, texts in table.rows(columns):
            typed = [cells[line - 1][column] for column in columns]
            yield line, [cell if _has_fraction(cell) else text for cell, text in zip(typed, texts, strict=True)]

    yield dataclasses.replace(table, rows=rows, place=rows_of(name))


FORMATS = [
    Format(
        "workbook",
        read_path=read_workbook,
        suffixes=(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
        options=("header", "sheet"),
    )
]
