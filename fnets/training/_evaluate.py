"""Scoring a trained model on labelled examples."""

import warnings
from typing import Any

import numpy as np

from fnets._inference._model import Model
from fnets._inference._report import Report
from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets.data import Dataset, read


def text_hashes(data: Dataset) -> np.ndarray:
    return np.fromiter(
        (hash(text if isinstance(text, str) else tuple(text)) for text in data.texts), np.int64, len(data)
    )


def warn_of_overlap(trained_on: np.ndarray | None, data: Dataset, what: str) -> None:
    if trained_on is not None and len(seen := np.flatnonzero(np.isin(text_hashes(data), trained_on))):
        warnings.warn(
            f"{len(seen):,} of the {len(data):,} {what} texts also occur in the training data, first at "
            f"{data.origin(int(seen[0]))}. They make the score look better than it will be on new texts.",
            stacklevel=3,
        )


def targets_of(task: Task, data: Dataset, *, training: bool = False) -> Any:
    if not len(data):
        raise ValueError("There are no examples to score. Give at least one.")
    if data.task != task.name and (task.name, data.task) != ("multilabel", "classify"):
        raise ValueError(
            f"The model's task is {task.name!r}, but these examples' labels are for {data.task!r}. Read them as the "
            "training data was read."
        )
    return task.targets(data) if training else task.expected(data)


def evaluate(model: Model, data: Any) -> Report:
    """Score a trained or loaded model on labelled examples: a `Dataset`, or anything that `fnets.read` takes."""
    if not isinstance(model, Model):
        raise TypeError(f"evaluate takes what fit or load returns, then the data, but got {describe(model)} first.")
    data = read(data)
    targets = targets_of(model._task, data)
    warn_of_overlap(model._trained_on, data, "evaluated")
    return model._task.report(model._scores(data.texts), targets, data)
