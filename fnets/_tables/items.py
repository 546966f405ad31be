"""A table from items, as JSON Lines and Python's lists hold them: dicts, or tuples that have no names."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from fnets._tables.label_studio import is_label_studio_task, label_studio_rows
from fnets._tables.names import key_of
from fnets._tables.options import Query
from fnets._tables.prodigy import accepted_tasks, prodigy_label_key
from fnets._tables.table import AbsentCell, Item, Row, Table, labelled_texts, unlabelled_texts
from fnets.runtime import SeveralCells, is_conversation, is_number, peek, show

_ITEMS_SEEN = 100  # Before their keys are judged, since the first few may lack the label.


def table_of_items(items: Iterable[Item], query: Query, name: str, place: Callable[[int], str]) -> Table:
    wanted = query.wanted
    seen = _ITEMS_SEEN if wanted.labelled else 1
    head, items = peek(items, seen)
    items, label_column = _without_tool_wrapping(head, items, query, name, place)
    head, items = peek(items, seen)
    if head and isinstance(head[0][1], Mapping):
        table = _table_of_dicts(head, items, query, name, place)
        return dataclasses.replace(table, label_column=label_column)
    if wanted.writes and head and all(isinstance(item, str) or is_conversation(item) for _, item in head):
        return unlabelled_texts(name, ((position, (item,)) for position, item in items), place)
    if wanted.pairs:
        has_scores = _have_scores(item for _, item in head)
        rows = ((position, _split_score(item, place(position), has_scores)) for position, item in items)
    elif wanted.labelled:
        rows = ((position, _text_and_label(item, position, place)) for position, item in items)
    else:
        rows = ((position, _text_alone(item)) for position, item in items)
    return labelled_texts(name, rows, place)


def _without_tool_wrapping(
    head: list[Item], items: Iterator[Item], query: Query, name: str, place: Callable[[int], str]
) -> tuple[Iterable[Item], str | None]:
    """An annotation tool's tasks as plain dicts, and the key of their labels."""
    if head and is_label_studio_task(head[0][1]):
        return label_studio_rows(items, query, name, place)
    if head and query.wanted.labelled:
        key = prodigy_label_key([item for _, item in head], query.wanted)
        if key is not None:
            return accepted_tasks(items, key, query.notices), key
    return items, None


def _table_of_dicts(
    head: list[Item], items: Iterator[Item], query: Query, name: str, place: Callable[[int], str]
) -> Table:
    """A key that a row lacks is a missing cell. The table's reader says which keys every row must have."""
    names = _names_in([item for _, item in head if isinstance(item, Mapping)])
    known_keys = set(map(key_of, names))

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        keys = [names[column] for column in columns]
        is_whole_row = len(set(columns)) == len(names) < len(columns) and not query.wanted.labelled
        for position, item in items:
            if not isinstance(item, Mapping):
                raise ValueError(
                    f"Expected a dict, as in the rows above, in {place(position)}, but found {show(item)}. Give every "
                    "example in one form."
                )
            if is_whole_row and not known_keys.issuperset(map(key_of, item)):
                query.notices.count("Left out keys that the first row lacks, in {rows}", position)
            yield position, [_cell_of(item, key, names) for key in keys]

    return Table(name, names, rows, place)


def _cell_of(item: Mapping[Any, Any], key: Any, names: Sequence[Any]) -> Any:
    if key in item:
        return item[key]
    for other, value in item.items():
        if key_of(other) == key_of(key) and other not in names:
            return value
    return AbsentCell(key, list(item))


def _names_in(rows: list[Mapping[Any, Any]]) -> list[Any]:
    """The keys of all rows. Two spellings of a key are one column, with the earlier spelling, unless a row has both."""
    names: list[Any] = []
    for row in reversed(rows):
        absent = {key_of(name): number for number, name in enumerate(names) if name not in row}
        known = set(names)
        for key in row:
            if key in known:
                continue
            twin = absent.pop(key_of(key), None)
            if twin is None or any(key in other and names[twin] in other for other in rows):
                names.append(key)
            else:
                names[twin] = key
    return names


def is_annotated(item: Any) -> bool:
    """Whether it is one of spaCy's pairs, of a text and a dict."""
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping)


def _text_alone(item: Any) -> tuple[Any, None]:
    if is_annotated(item):
        return item[0], None
    return item, None


def _text_and_label(item: Any, position: int, place: Callable[[int], str]) -> tuple[Any, ...]:
    is_sequence = isinstance(item, Sized) and isinstance(item, Iterable)
    if not is_sequence or isinstance(item, str | bytes | set | Mapping) or len(item) != 2:
        raise ValueError(
            f"Expected a text with its label in {place(position)}, but found {show(item)}. "
            "Give (text, label) pairs or dicts; two lists go in a tuple, (texts, labels)."
        )
    return tuple(item)


def _may_have_score(item: Any) -> bool:
    if not isinstance(item, tuple | list | np.ndarray):
        return False
    if len(item) == 2:
        return isinstance(item[0], tuple | Mapping)
    return len(item) > 2


def _have_scores(items: Iterable[Any]) -> bool:
    """Whether most items end in a score and not in a text. A score may be written as a string, or be missing."""
    found = [is_number(item[-1]) for item in items if _may_have_score(item)]
    return 2 * sum(found) > len(found)


def _split_score(item: Any, where: str, has_scores: bool) -> tuple[Any, Any]:
    """The values and any score of `(a, b)`, `(a, b, score)` or `((a, b), score)`."""
    if not isinstance(item, tuple | list | np.ndarray) or len(item) < 2:
        raise ValueError(
            f"Expected a pair of texts in {where}, but found {show(item)}. Give (a, b), (a, b, score) or dicts."
        )
    if not (isinstance(item[-1], numbers.Real | np.bool_) or (has_scores and _may_have_score(item))):
        return SeveralCells(item), None
    if len(item) == 2:
        return item[0], item[1]
    return SeveralCells(item[:-1]), item[-1]
