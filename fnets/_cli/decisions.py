"""The flags that say how a model's scores become answers."""

import shlex
from argparse import Namespace
from typing import Any

from fnets._examples import Dataset
from fnets.inference import Model
from fnets.runtime import GENERATION_OPTIONS, show, show_path
from fnets.tasks import Task, ThresholdSpec, has_goal

_METHODS = {
    "threshold": "with_threshold",
    "min_confidence": "with_min_confidence",
    "span_confidence": "with_span_confidence",
    "top": "top_k",
}


def _cannot_apply(option: str, task: str) -> ValueError:
    return ValueError(f"--{option.replace('_', '-')} cannot apply to the task {show(task)}. Leave it out.")


def generation_options(options: Namespace) -> dict[str, Any]:
    """The options of `generate` that were given as flags."""
    return {name: vars(options)[name] for name in GENERATION_OPTIONS if vars(options)[name] is not None}


def with_generation(model: Model, options: Namespace) -> Model:
    given = generation_options(options)
    if not given:
        return model
    if "generate" not in model.task_spec.methods:
        raise _cannot_apply(next(iter(given)), model.task)
    return model.with_generation(**given)


def _value(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def threshold_of(options: Namespace) -> ThresholdSpec | None:
    """What the flags --threshold stand for in Python."""
    flags = options.threshold
    if not flags:
        return None
    if len(flags) == 1 and ":" not in flags[0]:
        return _value(flags[0])
    by_label = {}
    for flag in flags:
        label, colon, value = flag.rpartition(":")
        if not colon or label in by_label:
            raise ValueError("Give --threshold once, or once for each of some labels, as in --threshold spam:0.3.")
        by_label[label] = _value(value)
    return by_label


def check_decisions(task: Task | type[Task], options: Namespace) -> None:
    """Refuse flags that do not suit the task, before any work."""
    for flag, method in _METHODS.items():
        value = getattr(options, flag, None)
        if value is not None and value is not False and method not in task.methods:
            raise _cannot_apply(flag, task.name)
    if options.min_confidence is not None and not 0 <= options.min_confidence <= 1:
        raise ValueError(f"--min-confidence must be a probability from 0 to 1, but got {options.min_confidence}.")
    lists_only = getattr(options, "top", None) is not None and not (options.json or options.csv)
    if lists_only and (options.threshold or options.min_confidence is not None):
        ignored = "--threshold" if options.threshold else "--min-confidence"
        raise ValueError(
            f"--top lists the likeliest labels whatever {ignored} says. Leave one of them out, or add --json or --csv, "
            "which give both the answer and the list."
        )


def with_confidence(model: Model, options: Namespace) -> Model:
    """The model as --min-confidence and --span-confidence change it."""
    if options.min_confidence is not None:
        model = model.with_min_confidence(options.min_confidence)
    if getattr(options, "span_confidence", False):
        return model.with_span_confidence()
    return model


def decided(model: Model, options: Namespace, data: Dataset | None = None) -> Model:
    """The model as all the flags change it. A goal is fitted on `data`."""
    check_decisions(model.task_spec, options)
    threshold = threshold_of(options)
    per_label = getattr(options, "per_label", False)
    if has_goal(threshold) and data is None:
        flags = " ".join(f"--threshold {shlex.quote(flag)}" for flag in options.threshold)
        raise ValueError(
            f"A goal is fitted on examples that are kept for that. Run: fnets decide MODEL FILE {flags} -o MODEL"
        )
    if per_label and not has_goal(threshold):
        raise ValueError("--per-label fits a goal for each label. Give one, as in --threshold f1, or leave it out.")
    if data is not None and not has_goal(threshold):
        raise ValueError(
            f"{show_path(options.file)} would serve only to fit a goal, and none is given. Leave the file out, or "
            "give a goal, as in --threshold f1."
        )
    if threshold is not None:
        model = model.with_threshold(threshold, data, per_label=per_label)
    model = with_confidence(model, options)
    task: Any = model.task_spec
    top = getattr(options, "top", None)
    if top is None:
        return model
    return model.replace(task_spec=task.with_top(top))
