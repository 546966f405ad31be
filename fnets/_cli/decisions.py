"""The flags that say how probabilities become answers."""

import dataclasses
from argparse import Namespace
from typing import Any

from fnets._core import show
from fnets.data import Dataset
from fnets.inference import Model
from fnets.tasks import Task, ThresholdSpec, has_goal

_METHODS = {
    "threshold": "with_threshold",
    "min_confidence": "with_min_confidence",
    "span_confidence": "with_span_confidence",
    "top": "top_k",
}


def _value(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def threshold_of(options: Namespace) -> ThresholdSpec | None:
    """What the flags --threshold stand for in Python."""
    flags = [flag.rpartition(":") for flag in options.threshold or ()]
    if len(flags) == 1 and not flags[0][1]:
        return _value(flags[0][2])
    if not all(colon for _, colon, _ in flags) or len({label for label, _, _ in flags}) < len(flags):
        raise ValueError("Give --threshold once, or once for each of some labels, as in --threshold spam:0.3.")
    return {label: _value(value) for label, _, value in flags} or None


def check_decisions(task: Task | type[Task], options: Namespace) -> None:
    """Refuse flags that do not suit the task, before any work."""
    for flag, method in _METHODS.items():
        if (value := getattr(options, flag, None)) is not None and value is not False and method not in task.methods:
            raise ValueError(f"--{flag.replace('_', '-')} cannot apply to the task {show(task.name)}. Leave it out.")
    if options.min_confidence is not None and not 0 <= options.min_confidence <= 1:
        raise ValueError(f"--min-confidence must be a probability from 0 to 1, but got {options.min_confidence}.")


def with_confidence(model: Model, options: Namespace) -> Model:
    """The model as --min-confidence and --span-confidence change it."""
    model = model if options.min_confidence is None else model.with_min_confidence(options.min_confidence)
    return model.with_span_confidence() if getattr(options, "span_confidence", False) else model


def decided(model: Model, options: Namespace, data: Dataset | None = None) -> Model:
    """The model as all the flags change it. A goal is fitted on `data`."""
    check_decisions(model.task_spec, options)
    threshold, per_label = threshold_of(options), getattr(options, "per_label", False)
    if has_goal(threshold) != (data is not None) or (per_label and data is None):
        raise ValueError(
            "A goal is fitted on examples that are kept for that, and a probability needs none. To fit one, run: "
            "fnets decide MODEL FILE --threshold f1 -o MODEL"
        )
    if threshold is not None:
        model = model.with_threshold(threshold, data, per_label=per_label)
    task: Any = (model := with_confidence(model, options)).task_spec
    top = getattr(options, "top", None)
    return model if top is None else dataclasses.replace(model, task_spec=task.with_top(top))
