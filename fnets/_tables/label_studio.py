"""Label Studio's full JSON: tasks, each with its `data`, and `annotations` with a `result` for each control."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fnets._tables.names import key_of
from fnets._tables.options import Query
from fnets._tables.table import Item, Row, Table
from fnets.runtime import annotation_in, show_all

_ANSWERS = ("choices", "taxonomy", "rating", "number", "text")  # The keys of a value that is about the whole text.


def is_label_studio_task(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("data"), Mapping) and _annotations(item) is not None


def _annotations(task: Mapping[str, Any]) -> list[Any] | None:
    found = task.get("annotations", task.get("completions"))  # The second is their name before version 1.0.
    if isinstance(found, list):
        return [x for x in found if isinstance(x, Mapping)]
    return None


def _answers(annotation: Mapping[str, Any]) -> dict[str, Any]:
    """Each control's spans or answer. Relations, and what is said of single spans, have no place in an example."""
    results = annotation.get("result")
    if not isinstance(results, list):
        return {}
    answers: dict[str, Any] = {}
    for result in results:
        if not isinstance(result, Mapping):
            continue
        value = result.get("value")
        if not isinstance(value, Mapping):
            continue
        control = str(result.get("from_name") or "label")
        if "start" in value and "labels" in value:
            answers.setdefault(control, []).append(value)
        elif "start" not in value and any(key in value for key in _ANSWERS):
            answers[control] = _answer_for_whole_text(value)
    return answers


def _answer_for_whole_text(value: Mapping[str, Any]) -> Any:
    key = next(key for key in _ANSWERS if key in value)
    answer = value[key]
    if key == "taxonomy":
        answer = [" > ".join(map(str, path)) for path in answer]
    if isinstance(answer, list) and len(answer) == 1:
        return answer[0]
    return answer


def _counted_answers(task: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The answers of the ground truth or, if there is none, of each annotation that was not cancelled."""
    done = [x for x in _annotations(task) or () if not x.get("was_cancelled")]
    truths = [x for x in done if x.get("ground_truth")]
    return list(map(_answers, truths or done))


def _ballot(answer: Any) -> str:
    """What equal answers share, in whatever order their choices or spans were made."""
    answer = annotation_in(answer)
    if isinstance(answer, list | tuple):
        return repr(sorted(map(_ballot, answer)))
    if isinstance(answer, Mapping) and "start" in answer:
        return repr([answer.get(key) for key in ("start", "end", "labels")])
    return repr(answer)


def _majority(answers: list[Any], ballots: Sequence[Hashable], where: str) -> Any:
    (winner, votes), *others = collections.Counter(ballots).most_common(2)
    if others and others[0][1] == votes:
        raise ValueError(
            f"The annotations of {where} disagree, and none has a majority. Mark one as the ground truth, or remove "
            "the others."
        )
    return answers[ballots.index(winner)]


def with_majorities(table: Table, query: Query) -> Table:
    """For JSON-MIN and CSV, which have a row for each annotation. Any other table is returned as it is."""
    if not query.wanted.labelled or not {"id", "annotator", "annotation_id"} <= set(table.columns):
        return table
    task_column = list(table.columns).index("id")

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        tasks: dict[str, list[Row]] = {}
        for position, (*cells, task) in table.rows([*columns, task_column]):
            tasks.setdefault(str(task), []).append((position, cells))
        for own in tasks.values():
            ballots = [tuple(map(_ballot, cells)) for _, cells in own]
            yield _majority(own, ballots, f"the task in {table.place(own[0][0])}")

    return dataclasses.replace(table, rows=rows)


def _data_of(item: Any) -> Any:
    if is_label_studio_task(item):
        return item["data"]
    return item


def label_studio_rows(
    items: Iterable[Item], query: Query, name: str, place: Callable[[int], str]
) -> tuple[Iterable[Item], str | None]:
    """The data of each annotated task with a key for each control, and the key of the labels."""
    wanted = query.wanted
    if not wanted.labelled:
        return ((position, _data_of(item)) for position, item in items), None
    tasks = []
    controls: dict[str, None] = {}
    for position, item in items:
        if not is_label_studio_task(item):
            raise ValueError(f"Item {position} of {name} is no task of Label Studio's, as the first is. Remove it.")
        annotations = _counted_answers(item)
        if annotations:
            for answers_by_control in annotations:
                controls |= dict.fromkeys(answers_by_control)
            tasks.append((position, item["data"], annotations))
        else:
            query.notices.count("Skipped {rows} with no annotation", position)
    candidates = list(controls) or ["label"]
    if len(candidates) > 1:
        candidates = [control for control in wanted.trained_labels if control in controls]
    if not candidates and not wanted.labels:
        raise ValueError(
            f"The annotations in {name} are of several controls: {show_all(list(controls))}. Name one with --label, or "
            "in Python with label=."
        )
    read = set(map(key_of, [*wanted.named, *candidates]))
    rows = []
    for position, data, annotations in tasks:
        row = dict(data)
        for control in controls or ["label"]:
            answers = [own.get(control) for own in annotations]
            if key_of(control) not in read:  # A tie there does no harm.
                answers = answers[:1]
            row[control] = _majority(answers, list(map(_ballot, answers)), f"the task in {place(position)}")
        rows.append((position, row))
    return rows, next(iter(candidates), None)
