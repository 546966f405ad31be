"""From a cell, as a file or a table has it, to an input or a label."""

import datetime
import enum
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnets._messages import show
from fnets.data._notices import MAX_LENGTH


class BadCell(Exception):
    """Its message continues "The text in line 3 of 'train.csv' ..."."""


class Parts(tuple[Any, ...]):
    """The cells of a row's several text columns."""


def text_getter(columns: Sequence[int]) -> Callable[[Any], Any]:
    """A function from a row's cells to its text cell."""
    get = operator.itemgetter(*columns)
    return get if len(columns) == 1 else lambda cells: Parts(get(cells))


def _joined(parts: Parts) -> str | None:
    texts = [text for text in map(plain, parts) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise BadCell("has a list in one of its columns, but only strings can be joined. Name one text column")
    return " ".join(filter(None, texts)) if texts else None


def plain(cell: Any) -> Any:
    """The cell as a string, a list of other cells, or None if its value is missing."""
    if isinstance(cell, enum.Enum):
        return cell.value if isinstance(cell.value, str) else cell.name
    if isinstance(cell, str):
        return str(cell)
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, list | tuple):
        return _joined(cell) if isinstance(cell, Parts) else list(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if isinstance(cell, float | np.floating):  # A column of whole numbers with a gap in it becomes one of floats.
        return None if np.isnan(cell) else str(int(cell)) if float(cell).is_integer() else str(cell)
    if isinstance(cell, numbers.Number | np.bool_ | datetime.date):
        return str(cell)
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise BadCell("is bytes that are not UTF-8. Decode it first") from None
    for method in ("tolist", "to_list", "as_py"):
        if hasattr(cell, method):
            return plain(getattr(cell, method)())
    raise BadCell(f"is {show(cell)}, of type {type(cell).__name__}. Give a string, or a list of them")


def ids_of(items: list[Any]) -> np.ndarray | None:
    """The items as int32, or None if they are words."""
    if isinstance(items[0], str):
        for item in items:
            if not isinstance(item, str):
                raise BadCell(f"has {show(item)} among its words. Make every word a string")
        return None
    if len(items) > MAX_LENGTH:
        raise BadCell(f"has more than the limit of {MAX_LENGTH:,} ids. Cut it, or split it into parts")
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int | np.integer) or not 0 <= item < 2**31:
            raise BadCell(f"holds {show(item)}. Give words as strings, or ids as whole numbers from 0 to 2**31 - 1")
    return np.array(items, "<i4")


def labels_of(cell: Any, separator: str | None) -> str | list[str] | None:
    """One label, several, or None if the cell has none."""
    value = cell if type(cell) is str else plain(cell)
    if isinstance(value, list):
        items = [item if type(item) is str else plain(item) for item in value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            raise BadCell(f"is {show(value)}, with an entry that is empty or is itself a list. Give a list of names")
        return items
    if value is None or not value.strip():
        return None
    return value if separator is None else [part.strip() for part in value.split(separator) if part.strip()]
