"""Lists and dicts in a cell, which a table of text holds as JSON, or as Python or NumPy printed them."""

import ast
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fnets.runtime.messages import show

_NESTED = re.compile(r"""\s*(\{\s*["'].*\}|\[\s*([\[({].*)?\])\s*""", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"{_QUOTED}|[][]|[^][\s,]+", re.DOTALL)
_SCALAR = re.compile(rf"{_QUOTED}|\bnp\.\w+\(({_QUOTED}|[^()]*)\)|\bnp\.(True|False)_", re.DOTALL)  # NumPy 2's.
_WORDS = re.compile(rf"\s*[\[(](?:\s*(?:{_QUOTED}|\.\.\.),?)*+\s*[\])]\s*", re.DOTALL)
_TUPLE_OR_SET = re.compile(r"\s*(\((?! ).*\)|\{.+\}|set\(\))\s*", re.DOTALL)
_WRAPPERS = ("entities", "cats", "choices")  # The keys under which spaCy and Label Studio keep annotations.


class BadCell(Exception):
    """Its message continues "The text in line 3 of 'train.csv' ..."."""


def _without_numpy(text: str) -> str:
    if "np." in text:
        return _SCALAR.sub(lambda found: found[1] or found[2] or found[0], text)
    return text


def _parsed(text: str) -> Any:
    """The value that the text spells in JSON or as a literal of Python, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(_without_numpy(text.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def structure_in(cell: Any) -> Any:
    """The dict or the nested list that a cell holds. Any other cell is returned as it is."""
    if isinstance(cell, str) and _NESTED.fullmatch(cell):
        return _parsed(cell)
    return cell


def annotation_in(cell: Any) -> Any:
    """An annotation, without the dict that a tool wraps around it."""
    cell = structure_in(cell)
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        for key in _WRAPPERS:
            if isinstance(cell.get(key), list | tuple | Mapping):
                return cell[key]
    return cell


def is_blank(cell: Any) -> bool:
    """Whether it is missing, or holds nothing."""
    cell = annotation_in(cell)
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, list | tuple | Mapping):
        return not cell
    return cell is None or type(cell).__name__ == "NAType" or (isinstance(cell, float) and math.isnan(cell))


def is_printed_list(cell: Any) -> bool:
    """Whether the cell is a string that spells a list, a tuple or a set."""
    if not isinstance(cell, str):
        return False
    if cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        return True
    return bool(_TUPLE_OR_SET.fullmatch(cell)) and isinstance(_parsed(cell), tuple | set)


def printed_list(text: str, bare: Callable[[str], Any] = str) -> list[Any]:
    """The items of a printed list, with or without commas. Outside JSON, `bare` reads each unquoted item."""
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        items = _ITEM.findall(_without_numpy(text.strip().removeprefix("set"))[1:-1])
    if "..." in items:
        raise BadCell(f"is {show(text)}, a list that was cut short when it was printed. Save it as JSON Lines instead")
    lists: list[list[Any]] = [[]]
    for item in items:
        if item == "[":
            lists.append([])
        elif item == "]" and len(lists) > 1:
            lists[-2].append(lists[-1])
            lists.pop()
        elif item[0] in "'\"":
            lists[-1].append(_parsed(item))
        else:
            lists[-1].append(bare(item))
    if len(lists) > 1:
        raise BadCell(f"is {show(text)}, in which a bracket is never closed. Close it")
    return lists[0]


def printed_words(cell: Any) -> Any:
    """The words of a printed list. Any other cell, such as the text "[ sic ]", is returned as it is."""
    is_printed = isinstance(cell, str) and _WORDS.fullmatch(_without_numpy(cell)) and is_printed_list(cell)
    if is_printed:
        return printed_list(cell)
    return cell


def words_of(cell: Any) -> Any:
    """The items of a list, printed or not, or of a text that has spaces between them."""
    cell = printed_words(cell)
    if isinstance(cell, str):
        return cell.split()
    return cell
