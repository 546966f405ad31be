"""From a cell of a table to a string, a list, frames or a category."""

import datetime
import enum
import itertools
import numbers
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fnets.runtime.limits import MAX_LENGTH
from fnets.runtime.messages import count_of, show, show_all
from fnets.runtime.printed import BadCell, is_printed_list, printed_list

ROWS_AT_ONCE = 1024  # Cells of Arrow that become Python's at a time.


def plain(cell: Any) -> Any:
    """The cell as a string, a list of other cells, or None if its value is missing."""
    if isinstance(cell, enum.Enum):
        if isinstance(cell.value, str):
            return cell.value
        return cell.name
    if isinstance(cell, str):
        return str(cell)
    if is_missing(cell):
        return None
    if isinstance(cell, list | tuple):
        if isinstance(cell, SeveralCells):
            return _joined(cell)
        return list(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if isinstance(cell, float | np.floating):  # A column of whole numbers with a gap in it becomes one of floats.
        if float(cell).is_integer():
            return str(int(cell))
        return str(cell)
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return plain(cell.astype(f"{cell.dtype.char}8[us]").item())
    if isinstance(cell, datetime.timedelta):
        return plain(cell.total_seconds())
    if isinstance(cell, numbers.Number | np.bool_ | datetime.date | datetime.time):
        return str(cell)
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise BadCell("is bytes that are not UTF-8. Decode it first") from None
    for method in ("tolist", "to_list", "as_py"):
        if hasattr(cell, method):
            return plain(getattr(cell, method)())
    if hasattr(cell, "columns"):
        raise BadCell("is a whole table. For frames, call .to_numpy() on each, with the columns in one order")
    raise BadCell(f"is {show(cell)}, of type {type(cell).__name__}. Give a string, or a list of them")


def is_missing(cell: Any) -> bool:
    """Whether it is None, NaN, or a missing value of pandas."""
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def is_list(cell: Any) -> bool:
    """Whether the cell is a list, a tuple, or an array with one axis."""
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)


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
            raise BadCell(
                f"holds {show(item)}. Give words as strings, or ids as whole numbers from 0 to 2**31 - 1; for a "
                "series of numbers, name the kind 'vectors'"
            )
    return np.array(items, "<i4")


def _int_or_float(item: str) -> int | float:
    if item.isdecimal():
        return int(item)
    return float(item)


def numbers_in(cell: Any) -> Any:
    """The numbers in a string, which is a printed list or has spaces between them. Other cells stay as they are."""
    if not isinstance(cell, str):
        return cell
    try:
        if is_printed_list(cell):
            return printed_list(cell, _int_or_float)
        return printed_list(f"[{','.join(cell.split())}]", _int_or_float)
    except ValueError:
        raise BadCell(f"is {show(cell)}, which is not a list of numbers. Write it like [0.5, 2] or [[1, 2]]") from None


def parse_frames(cell: Any, width: int | None) -> np.ndarray:
    """`[time, width]`, in float32 if they come so, and else in float64.

    A flat list has a width of 1, and a missing cell has no frames.
    """
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        value = cell
    else:
        value = plain(numbers_in(cell))
    if value is None:
        value = ()
    is_float32 = isinstance(value, np.ndarray) and value.dtype == np.float32
    dtype = np.float32 if is_float32 else np.float64
    try:
        frames: np.ndarray = np.asarray(value, dtype)
    except (ValueError, TypeError, OverflowError):
        raise BadCell("has frames of different widths, or one that is not numbers. Give [time, width] floats") from None
    if frames.ndim not in (1, 2) or (len(frames) and not frames.size):
        raise BadCell(f"has the shape {list(frames.shape)}. Give [time, width] floats, or a flat list for a width of 1")
    if not len(frames):
        return frames.reshape(0, width or 0)
    frames = frames.reshape(len(frames), -1)
    if len(frames) > MAX_LENGTH:
        raise BadCell(f"has more than the limit of {MAX_LENGTH:,} frames. Cut it, or split it into parts")
    if width not in (None, frames.shape[1]):
        raise BadCell(
            f"has frames of {count_of(frames.shape[1], 'number')}, but the width is {width}. Give [time, width] "
            "floats for each example, with time first. A single example goes in a list too"
        )
    is_finite = np.abs(frames) <= np.finfo(np.float32).max
    if not is_finite.all():
        frame, feature = np.argwhere(~is_finite)[0]
        shown = show(float(frames[frame, feature]))
        raise BadCell(f"has {shown} in frame {frame}, feature {feature} (from 0). Fill in or drop it")
    return frames


def parse_category(cell: Any) -> str:
    """The category's name, which is the same for 7, 7.0, "7" and "7.0". A missing value gives the empty string."""
    value = plain(cell)
    if isinstance(value, list):
        raise BadCell(f"is the list {show(value)}, but a category is one value. Read a list of them as text")
    name = (value or "").strip()
    if re.fullmatch(r"-?[0-9]+\.0", name):
        return name[:-2]
    return name


def cells_of(column: Any, name: object) -> Iterator[Any]:
    if hasattr(column, "columns"):  # A table, which would give its names.
        names = list(getattr(column, "column_names", column.columns))
        if len(names) != 1:
            raise TypeError(
                f"Expected one column for {show(name)}, but got a table of {show_all(names, 5)}. Pass one whole table "
                "instead, and name its columns with text= or inputs=, and label=."
            )
        column = column[names[0]]
    if hasattr(column, "to_pylist"):
        slices = (column.slice(start, ROWS_AT_ONCE).to_pylist() for start in range(0, len(column), ROWS_AT_ONCE))
        return itertools.chain.from_iterable(slices)
    if str(getattr(column, "dtype", "")) in ("float64", "int64") and getattr(column, "ndim", None) == 1:
        numbers = np.asarray(column)  # Python's own numbers are several times as quick to go through.
        blocks = (numbers[start : start + ROWS_AT_ONCE].tolist() for start in range(0, len(numbers), ROWS_AT_ONCE))
        return itertools.chain.from_iterable(blocks)
    if not isinstance(column, Iterable) and hasattr(column, "to_list"):  # A Ragged.
        column = column.to_list()
    if isinstance(column, str | bytes | Mapping | set) or not isinstance(column, Iterable):
        raise TypeError(
            f"The column {show(name)} must be a list with an entry for each example, not {show(column)}. If this dict "
            "is one example, put it in a list."
        )
    return iter(column)


class SeveralCells(tuple[Any, ...]):
    """The cells of a row's several text columns."""


def _joined(parts: SeveralCells) -> str | None:
    texts = [text for text in map(plain, parts) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise BadCell("has a list in one of its columns, but only strings can be joined. Name one text column")
    if not texts:
        return None
    return " ".join(filter(None, texts))


def spelling_key(name: str) -> str:
    """A key that is equal for names that differ only in letter case, spacing or Unicode form."""
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def without_closing_gaps(frames: np.ndarray) -> np.ndarray:
    """`[time, width]` without the frames of NaN by which a table makes short series as long as the others."""
    filled = np.flatnonzero(~np.isnan(frames).all(1))
    return frames[: filled.max(initial=-1) + 1]
