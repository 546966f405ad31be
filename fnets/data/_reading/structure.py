"""Lists and dicts in a cell, which a table of text holds as JSON, or as Python or NumPy printed them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import show
from fnets.data._reading.source import BadCell

_NESTED = re.compile(r"""\s*(\{\s*["'].*\}|\[\s*([\[({].*)?\])\s*""", re.DOTALL)
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""", re.DOTALL)
_WRAPPERS = ("entities", "cats", "choices")  # The keys under which spaCy's pairs and Label Studio's tables have them.


def _parsed(text: str) -> Any:
    """The text itself if it is neither JSON nor a literal of Python."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def annotation_in(cell: Any) -> Any:
    """The dict or the nested list that a cell holds. Any other cell is returned as it is."""
    cell = _parsed(cell) if isinstance(cell, str) and _NESTED.fullmatch(cell) else cell
    cell = cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype == object else cell
    if isinstance(cell, Mapping):
        return next((cell[key] for key in _WRAPPERS if isinstance(cell.get(key), list | tuple | Mapping)), cell)
    return cell


def is_blank(cell: Any) -> bool:
    """Whether it is missing, or holds nothing."""
    cell = annotation_in(cell)
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, list | tuple | Mapping):
        return not cell
    return cell is None or type(cell).__name__ == "NAType" or (isinstance(cell, float) and np.isnan(cell))


def is_printed_list(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]")


def printed_list(text: str) -> list[Any]:
    """The items of a flat list. NumPy prints no commas between them."""
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        items = _ITEM.findall(text.strip()[1:-1])
    if "..." in items:
        raise BadCell(f"is {show(text)}, a list that was cut short when it was printed. Save it as JSON Lines instead")
    return [_parsed(item) if item[0] in "'\"" else item for item in items]
