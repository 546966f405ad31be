"""Label Studio's full JSON: tasks, each with its `data`, and `annotations` with a `result` for each control."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fnets._core import show_all
from fnets.data._reading.source import Item, Request

_ANSWERS = ("choices", "taxonomy", "rating", "number", "text")  # The keys of a value that is about the whole text.


def is_task(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("data"), Mapping) and _annotations(item) is not None


def _annotations(task: Mapping[str, Any]) -> list[Any] | None:
    found = task.get("annotations", task.get("completions"))  # The second is their name before version 1.0.
    return [x for x in found if isinstance(x, Mapping)] if isinstance(found, list) else None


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
            answer = [" > ".join(map(str, path)) for path in value[key]] if key == "taxonomy" else value[key]
            answers[control] = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    return answers


def _chosen(position: int, task: Mapping[str, Any], request: Request) -> dict[str, Any] | None:
    done = [x for x in _annotations(task) or () if not x.get("was_cancelled")]
    truths = [x for x in done if x.get("ground_truth")]
    answers = list(map(_answers, truths or done))
    if not answers:
        request.notices.count("Skipped {rows} with no annotation", position)
    elif any(other != answers[0] for other in answers):
        request.notices.count("Took the first of annotations that disagree, in {rows}", position)
    return next(iter(answers), None)


def data_of(items: Iterable[Item]) -> Iterator[Item]:
    return ((position, item["data"] if is_task(item) else item) for position, item in items)


def rows_of_tasks(items: Iterable[Item], request: Request, name: str) -> tuple[list[Item], str | int]:
    """The data of each annotated task with a key for each control, and the column of the labels."""
    tasks = [(position, item, _chosen(position, item, request) if is_task(item) else {}) for position, item in items]
    controls = list(dict.fromkeys(control for *_, answers in tasks for control in answers or ()))
    if request.label is None and len(controls) > 1 and request.trained.label not in controls:
        raise ValueError(
            f"The annotations in {name} are of several controls: {show_all(controls)}. Name one with --label, or in "
            "Python with label=."
        )
    rows = [
        (position, {**item["data"], **dict.fromkeys(controls or ["label"]), **answers} if is_task(item) else item)
        for position, item, answers in tasks
        if answers is not None
    ]
    default = request.trained.label if len(controls) > 1 else next(iter(controls), "label")
    return rows, str(default) if request.label is None else request.label
