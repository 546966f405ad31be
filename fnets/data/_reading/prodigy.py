"""Prodigy's annotations: each task has an `answer`, and only those that were accepted are examples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fnets.data._reading.source import Item, Request

_ANSWERS = ("accept", "reject", "ignore")
_LABEL_KEYS = ("accept", "label", "spans")  # A task with a label may have spans too, which only show what matched.


def key_of_labels(head: Sequence[Any], request: Request) -> str | int | None:
    """The key of the labels, if these are Prodigy's tasks."""
    if request.label == "answer" or not all(isinstance(x, Mapping) and x.get("answer") in _ANSWERS for x in head):
        return None
    key = next((key for key in _LABEL_KEYS if any(key in task for task in head)), None)
    return key if request.label is None else request.label


def accepted(items: Iterable[Item], key: str | int, request: Request) -> Iterator[Item]:
    for position, task in items:
        if isinstance(task, Mapping) and task.get("answer") != "accept":
            request.notices.count("Skipped {rows} whose answer is not 'accept'", position)
        elif isinstance(task, Mapping) and key == "accept" and isinstance(chosen := task.get(key), list):
            config = task.get("config")
            may_be_several = len(chosen) > 1 or (
                isinstance(config, Mapping) and config.get("choice_style") == "multiple"
            )
            yield position, {**task, key: chosen if may_be_several else next(iter(chosen), None)}
        else:
            yield position, {key: None, **task} if isinstance(task, Mapping) and key == "spans" else task
