"""Prodigy's annotations: each task has an `answer`, and only those that were accepted are examples."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fnets._tables.options import Query, Wanted
from fnets._tables.table import Item, Notices, Row, Table
from fnets.runtime import annotation_in, is_blank

_ANSWERS = ("accept", "reject", "ignore")
_LABEL_KEYS = ("accept", "label", "spans")  # A task with a label may have spans too, which only show what matched.
_SKIPPED = "Skipped {rows} whose answer is not 'accept'"


def prodigy_label_key(head: Sequence[Any], wanted: Wanted) -> str | None:
    """The key of the labels, if these are Prodigy's tasks."""
    if "answer" in wanted.labels or not all(isinstance(x, Mapping) and x.get("answer") in _ANSWERS for x in head):
        return None
    if wanted.labels:
        return str(wanted.labels[0])
    for key in _LABEL_KEYS:
        if any(key in task for task in head):
            return key
    return None


def _chosen_options(task: Mapping[str, Any]) -> Any:
    """The option that was chosen, or a list of them where the task allows several."""
    chosen = task["accept"]
    config = task.get("config")
    if len(chosen) > 1 or (isinstance(config, Mapping) and config.get("choice_style") == "multiple"):
        return chosen
    return next(iter(chosen), None)


def accepted_tasks(items: Iterable[Item], key: str, notices: Notices) -> Iterator[Item]:
    for position, task in items:
        if not isinstance(task, Mapping):
            yield position, task
        elif task.get("answer") != "accept":
            notices.count(_SKIPPED, position)
        elif key == "accept" and isinstance(task.get(key), list):
            yield position, {**task, key: _chosen_options(task)}
        elif key == "spans":
            yield position, {key: None, **task}
        else:
            yield position, task


def without_rejected_rows(table: Table, query: Query) -> Table:
    """For Prodigy's tasks in a data frame or in CSV. Any other table is returned as it is."""
    if not query.wanted.labelled or not {"answer", "_task_hash"} <= set(table.columns):
        return table
    answer = list(table.columns).index("answer")

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        for position, (*cells, verdict) in table.rows([*columns, answer]):
            if verdict == "accept" or answer in columns:
                yield position, cells
            else:
                query.notices.count(_SKIPPED, position)

    return dataclasses.replace(table, rows=rows)


class SomeSpans(list[Any]):
    """Spans that were each accepted on their own. They say nothing of the other words of their text."""


def with_merged_decisions(table: Table, query: Query) -> Table:
    """The interface "ner" asks about one span at a time. Its tasks become one row for each text."""
    if not query.wanted.labelled or not {"_view_id", "text", "spans"} <= set(table.columns):
        return table
    view, text, spans = map(list(table.columns).index, ("_view_id", "text", "spans"))

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        if spans not in columns:
            yield from table.rows(columns)
            return
        at = list(columns).index(spans)
        merged: list[Row] = []
        by_text: dict[str, SomeSpans] = {}
        for position, (*cells, interface, own_text) in table.rows([*columns, view, text]):
            own = annotation_in(cells[at])
            if interface != "ner" or is_blank(own):  # To accept no span is to say that the text has none.
                merged.append((position, cells))
            elif own_text in by_text:
                by_text[own_text].extend(own)
            else:
                by_text[own_text] = SomeSpans(own)
                cells[at] = by_text[own_text]
                merged.append((position, cells))
        yield from merged

    return dataclasses.replace(table, rows=rows)
