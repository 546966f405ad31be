"""Columns inside a column of dicts, such as "translation.en"."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fnets._tables.header import Header
from fnets._tables.options import Wanted
from fnets._tables.table import AbsentCell, Row, Table


def _inside(cell: Any, path: str) -> Any:
    """The value under a key, or under several keys with dots between them. An empty path gives the cell itself."""
    if not path or isinstance(cell, AbsentCell):
        return cell
    if not isinstance(cell, Mapping):
        return AbsentCell(path, [])
    if path in cell:
        return cell[path]
    key, _, rest = path.partition(".")
    if rest and key in cell:
        return _inside(cell[key], rest)
    return AbsentCell(path, list(cell))


def with_nested_columns(table: Table, wanted: Wanted) -> Table:
    """With a further column for each wanted name that starts with a column's name and a dot."""
    header = Header(table.columns, table.name)
    names = (str(name) for name in [*wanted.named, *wanted.trained_inputs, *wanted.trained_labels])
    nested = list(dict.fromkeys(name for name in names if name not in header and name.partition(".")[0] in header))
    if not nested or table.choice is not None:
        return table
    outer = list(range(len(table.columns)))
    paths = [""] * len(table.columns)
    for name in nested:
        outer_name, _, path = name.partition(".")
        outer.append(header.find(outer_name))
        paths.append(path)

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        own_paths = [paths[column] for column in columns]
        for position, cells in table.rows([outer[column] for column in columns]):
            yield position, [_inside(cell, path) for cell, path in zip(cells, own_paths, strict=True)]

    return dataclasses.replace(
        table,
        columns=[*table.columns, *nested],
        rows=rows,
        class_names=lambda column: () if paths[column] else table.class_names(column),
        declared=lambda column: None if paths[column] else table.declared(column),
    )
