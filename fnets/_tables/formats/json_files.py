"""JSON Lines, and one JSON document that holds a table."""

import functools
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from fnets._tables.formats.base import Format
from fnets._tables.items import is_annotated, table_of_items
from fnets._tables.names import key_of, roles_named
from fnets._tables.options import Query, Wanted
from fnets._tables.table import Table, lines_of, rows_of
from fnets.runtime import Lines, is_conversation, peek, show_all

_OPEN_ENDED = re.compile(r"\s*\[\s*\{|.*[\[{,]\s*$")  # The start of a document, and of no line of examples.
_SEQUENCE_NAMES = {"tokens", "words", "ids", "inputids"}


def _holds_rows(part: Any) -> bool:
    return isinstance(part, list) and any(isinstance(x, list | dict) for x in part)


def _may_be_words(lists: dict[str, list[Any]]) -> bool:
    cells = itertools.chain.from_iterable(lists.values())
    return not any(isinstance(cell, list | dict) or " " in str(cell) for cell in cells)


def _parse(text: str, line: int, name: str) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        line = line + error.lineno - 1
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError):
        cause = "It nests too deeply, or has a number that is too long"
    raise ValueError(
        f"Line {line} of {name} is not valid JSON. {cause}. "
        'Write one object on each line, such as {"text": "A fine film.", "label": "pos"}.'
    )


def read_json(lines: Lines, query: Query, *, is_by_line: bool) -> Table:
    """`is_by_line` says that an object on a single line is one example, where it could also be a dict of columns."""
    name = lines.name
    rest = iter(lines)
    numbered = ((number, line) for number, line in enumerate(rest, 1) if line.strip())
    first, numbered_lines = peek(numbered, 1)
    if first and _OPEN_ENDED.match(first[0][1].lstrip("\ufeff")):
        number, line = first[0]
        return _document(_parse(line + "".join(rest), number, name), query, name, is_by_line)
    parsed = ((number, _parse(line.rstrip(), number, name)) for number, line in numbered_lines)
    head, items = peek(parsed, 1)
    if head and _may_be_table(head[0][1], query.wanted, is_by_line):
        head, items = peek(items, 2)
        if len(head) == 1:
            return _document(head[0][1], query, name, is_by_line)
    return table_of_items(items, query, name, lines_of(name))


def _may_be_table(value: Any, wanted: Wanted, is_by_line: bool) -> bool:
    """Whether a file of this line alone holds many examples: pairs, or what pandas writes."""

    def is_row(x: Any) -> bool:
        return isinstance(x, list) and (len(x) == 2 or wanted.pairs) and (wanted.labelled or is_annotated(x))

    if isinstance(value, dict):
        return not _is_example(value, wanted, is_by_line)
    return isinstance(value, list) and all(map(is_row, value))


def _is_example(document: dict[str, Any], wanted: Wanted, is_by_line: bool) -> bool:
    """Whether an object is one example, and not a table."""
    parts = list(document.values())
    if wanted.writes and any(is_conversation(part) and "role" in part[0] for part in parts):
        return True
    data = document.get("data")
    has_columns_and_data = isinstance(document.get("columns"), list) and isinstance(data, list)
    if has_columns_and_data or (parts and all(isinstance(part, dict) for part in parts)):
        return False
    if not roles_named(list(document), wanted):
        wraps_rows = isinstance(data, list) or (not data and any(map(_holds_rows, parts)))
        return not wraps_rows
    if not all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return True
    if any(map(_holds_rows, parts)):
        return False
    return is_by_line or _is_sentence(document, wanted)


def _is_sentence(lists: dict[str, list[Any]], wanted: Wanted) -> bool:
    """Whether lists of one length are words and their tags, and not columns."""
    keys = set(map(key_of, lists))
    if keys & _SEQUENCE_NAMES and "text" not in keys:
        return True
    has_tags = any("O" in part for part in lists.values())
    return (wanted.words or has_tags) and _may_be_words(lists)


def _document(value: Any, query: Query, name: str, is_by_line: bool) -> Table:
    if not isinstance(value, dict):
        items = value
    elif _is_example(value, query.wanted, is_by_line):
        items = [value]
    else:
        items = _rows(value, query, name)
    return table_of_items(enumerate(items), query, name, rows_of(name))


def _rows(document: dict[str, Any], query: Query, name: str) -> Iterable[Any]:
    """The rows of the layouts that pandas writes, or of a dict of columns."""
    parts = list(document.values())
    columns = document.get("columns")
    data = document.get("data")
    if isinstance(columns, list) and isinstance(data, list):
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise ValueError(f"The rows in 'data' of {name} must each have a cell for each of its 'columns'.")
        return (dict(zip(map(str, columns), row, strict=True)) for row in data)
    keys_are_columns = roles_named(list(document), query.wanted) > 0
    if parts and all(isinstance(part, dict) for part in parts):
        if not keys_are_columns:
            return parts
        rows = dict.fromkeys(row for part in parts for row in part)
        return ({key: part.get(row) for key, part in document.items()} for row in rows)
    if keys_are_columns and all(isinstance(part, list) for part in parts):
        if query.options.format is None and _may_be_words(document):
            raise ValueError(
                f"Cannot tell what the lists of {name} are. If they are columns, with an example for each entry, give "
                "the format 'json' (--format json). If they are the words and tags of one sentence, give 'jsonl'."
            )
        return (dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True))
    if isinstance(data, list):
        return data
    lists = [key for key, part in document.items() if _holds_rows(part)]
    raise ValueError(
        f"{name} is one JSON object, with the keys {show_all(list(document))}. Save the examples alone, or in "
        f"Python pass one list: fnets.read(json.load(file)[{show_all(lists[-1:])}])."
    )


def _has_objects(head: list[str]) -> bool:
    first_lines = [line for line in head if line.strip()][:3]
    return bool(first_lines) and all(re.match(r'\s*\{\s*".*\}\s*$', line) for line in first_lines)


FORMATS = [
    Format("json", functools.partial(read_json, is_by_line=False), suffixes=(".json",)),
    Format(
        "jsonl",
        functools.partial(read_json, is_by_line=True),
        suffixes=(".jsonl", ".ndjson"),
        has_named_columns=True,
        has_lines=_has_objects,
    ),
]
