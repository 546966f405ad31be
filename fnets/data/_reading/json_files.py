"""JSON Lines, and one JSON document that holds a table."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fnets._core import peek, show_all
from fnets.data._reading.columns import key_of, roles_named
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Item, Request, Source, lines_of, rows_of
from fnets.data._reading.tables import is_annotated, item_records

_OPEN_ENDED = re.compile(r"\s*\[\s*\{|.*[\[{,]\s*$")  # The start of a document, and of no line of examples.
_SEQUENCE_NAMES = {"tokens", "words", "ids", "inputids"}


def read_json(lines: Lines, request: Request) -> Source:
    rest = iter(lines)
    numbered = ((number, line) for number, line in enumerate(rest, 1) if line.strip())
    number, line = next(numbered, (1, ""))
    if _OPEN_ENDED.match(line.lstrip("\ufeff")):
        return _document(_parse(line + "".join(rest), number, lines.name), request, lines.name)
    every = itertools.chain([(number, line)] if line else [], numbered)
    items: Iterator[Item] = ((n, _parse(own.rstrip(), n, lines.name)) for n, own in every)
    head, items = peek(items, 1)
    if head and _may_be_table(head[0][1], request):
        head, items = peek(items, 2)
        if len(head) == 1:
            return _document(head[0][1], request, lines.name)
    return Source(lines.name, item_records(items, request, lines.name, lines_of(lines.name)), lines_of(lines.name))


def _may_be_table(value: Any, request: Request) -> bool:
    """Whether a file of this line alone holds many examples: pairs, or what pandas writes."""
    if isinstance(value, dict):
        return not _is_example(value, request)
    return isinstance(value, list) and all(
        isinstance(x, list) and (len(x) == 2 or request.pairs) and (request.labelled or is_annotated(x)) for x in value
    )


def _is_example(document: dict[str, Any], request: Request) -> bool:
    """Whether an object is one example, and not a table."""
    parts, data = list(document.values()), document.get("data")
    if parts and (
        all(isinstance(x, dict) for x in parts) or all(isinstance(x, list) for x in (document.get("columns"), data))
    ):
        return False
    if not roles_named(list(document), request):
        return not (isinstance(data, list) or (not data and any(map(_holds_rows, parts))))
    if not all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return True
    return not any(map(_holds_rows, parts)) and _is_sentence(document, request)


def _holds_rows(part: Any) -> bool:
    return isinstance(part, list) and any(isinstance(x, list | dict) for x in part)


def _may_be_words(lists: dict[str, list[Any]]) -> bool:
    return not any(isinstance(cell, list | dict) or " " in str(cell) for part in lists.values() for cell in part)


def _is_sentence(lists: dict[str, list[Any]], request: Request) -> bool:
    """Whether lists of one length are words and their tags, and not columns."""
    keys, has_tags = set(map(key_of, lists)), any("O" in part for part in lists.values())
    if request.found.format == "jsonl" or (keys & _SEQUENCE_NAMES and "text" not in keys):
        return True
    return (request.expected_form == "per word" or has_tags) and _may_be_words(lists)


def _document(value: Any, request: Request, name: str) -> Source:
    items = enumerate(_rows(value, request, name) if isinstance(value, dict) else value)
    return Source(name, item_records(items, request, name, rows_of(name)), rows_of(name))


def _rows(document: dict[str, Any], request: Request, name: str) -> Iterable[Any]:
    """Those of the layouts that pandas writes, or of a dict of columns."""
    if _is_example(document, request):
        return [document]
    parts, columns, data = list(document.values()), document.get("columns"), document.get("data")
    if isinstance(columns, list) and isinstance(data, list):
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise ValueError(f"The rows in 'data' of {name} must each have a cell for each of its 'columns'.")
        return (dict(zip(map(str, columns), row, strict=True)) for row in data)
    is_named = roles_named(list(document), request) > 0
    if parts and all(isinstance(part, dict) for part in parts):
        rows = dict.fromkeys(row for part in parts for row in part)
        return ({key: part.get(row) for key, part in document.items()} for row in rows) if is_named else parts
    if is_named and all(isinstance(part, list) for part in parts):
        if request.format is None and _may_be_words(document):
            request.notices.add(
                f"Read the lists of {name} as columns, with an example for each entry. If they are the words and tags "
                "of one sentence, give the format 'jsonl' (--format jsonl); if not, 'json'."
            )
        return (dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True))
    if isinstance(data, list):
        return data
    lists = [key for key, part in document.items() if _holds_rows(part)]
    raise ValueError(
        f"{name} is one JSON object, with the keys {show_all(list(document))}. Save the examples alone, or in "
        f"Python pass one list: fnets.read(json.load(file)[{show_all(lists[-1:])}])."
    )


def _parse(text: str, line: int, name: str) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError):
        cause = "It nests too deeply, or has a number that is too long"
    raise ValueError(
        f"Line {line} of {name} is not valid JSON. {cause}. "
        'Write one object on each line, such as {"text": "A fine film.", "label": "pos"}.'
    )
