"""Label Studio's full JSON: tasks, each with its `data`, and `annotations` with a `result` for each control."""

from collections.abc import Iterable, Mapping
from typing import Any

from fnets._tables.options import Query
from fnets._tables.table import Item, Notices
from fnets.runtime import show_all

_ANSWERS = ("choices", "taxonomy", "rating", "number", "text")  # The keys of a value that is about the whole text.


def is_label_studio_task(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("data"), Mapping) and _annotations(item) is not None


def _annotations(task: Mapping[str, Any]) -> list[Any] | None:
    found = task.get("annotations", task.get("completions"))  # The second is their name before version 1.0.
    if isinstance(found, list):
        return [x for x in found if isinstance(x, Mapping)]
    return None


def _answers(annotation: Mapping[str, Any]) -> dict[str, Any]:
    """By control, its spans or its answer. Relations, and what is said of single spans, have no place in an example."""
    answers: dict[str, Any] = {}
    results = annotation.get("result")
    for result in results if isinstance(results, list) else ():
        if not isinstance(result, Mapping) or not isinstance(value := result.get("value"), Mapping):
            continue
        control = str(result.get("from_name") or "label")
        if "start" in value and "labels" in value:
            answers.setdefault(control, []).append(value)
        elif "start" not in value and (key := next((key for key in _ANSWERS if key in value), None)):
            if key == "taxonomy":
                answer = [" > ".join(map(str, path)) for path in value[key]]
            else:
                answer = value[key]
            answers[control] = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    return answers


def _chosen(position: int, task: Mapping[str, Any], notices: Notices) -> dict[str, Any] | None:
    done = [x for x in _annotations(task) or () if not x.get("was_cancelled")]
    truths = [x for x in done if x.get("ground_truth")]
    answers = list(map(_answers, truths or done))
    if not answers:
        notices.count("Skipped {rows} with no annotation", position)
    elif any(other != answers[0] for other in answers):
        notices.count("Took the first of annotations that disagree, in {rows}", position)
    return next(iter(answers), None)


def label_studio_rows(items: Iterable[Item], query: Query, name: str) -> tuple[Iterable[Item], str | None]:
    """The data of each annotated task with a key for each control, and the key of the labels."""
    wanted = query.wanted
    if not wanted.labelled:
        return ((position, item["data"] if is_label_studio_task(item) else item) for position, item in items), None
    tasks = []
    controls: dict[str, None] = {}
    for position, item in items:
        if not is_label_studio_task(item):
            raise ValueError(f"Item {position} of {name} is no task of Label Studio's, as the first is. Remove it.")
        answers = _chosen(position, item, query.notices)
        if answers is not None:
            controls |= dict.fromkeys(answers)
            tasks.append((position, item["data"], answers))
    candidates = list(controls) or ["label"]
    if len(candidates) > 1:
        candidates = [control for control in wanted.trained_labels if control in controls]
    if not candidates and not wanted.labels:
        raise ValueError(
            f"The annotations in {name} are of several controls: {show_all(list(controls))}. Name one with --label, or "
            "in Python with label=."
        )
    unanswered = dict.fromkeys(controls or ["label"])
    rows = [(position, {**data, **unanswered, **answers}) for position, data, answers in tasks]
    return rows, next(iter(candidates), None)
