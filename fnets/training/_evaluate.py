"""Scoring a trained model on labelled examples."""

import warnings
from typing import Any

import numpy as np

from fnets._inference._model import Model, predictor_of, scores_of
from fnets._inference._report import Report
from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets._messages import show
from fnets.data import Dataset
from fnets.data._dataset import respelled
from fnets.data._labels import known_spellings
from fnets.data._read import read_like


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


def spelled_as(task: Task, data: Dataset) -> Dataset:
    """The examples, with the model's spelling for each label that differs from it only in case or spacing."""
    names = set(data.labels) if data.task == "classify" else set().union(*data.labels)
    if not (spelling := known_spellings(names, task.labels)):
        return data
    changes = [f"{show(theirs)} as {show(ours)}" for theirs, ours in spelling.items()]
    found = ([own] if isinstance(own, str) else own for own in data.labels)
    first = next(number for number, own in enumerate(found) if not spelling.keys().isdisjoint(own))
    warnings.warn(
        f"Some labels differ from the model's only in case or spacing. Read {', '.join(changes[:5])}"
        f"{', ...' * (len(changes) > 5)}; the first is {data.origin(first)}.",
        stacklevel=3,
    )
    return respelled(data, spelling)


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
    """Score a trained or loaded model on labelled examples: a `Dataset`, or anything that `fnets.read` takes.

    Where a table has the columns that the model was trained on, those are read.
    """
    if not isinstance(model, Model):
        raise TypeError(f"evaluate takes what fit or load returns, then the data, but got {describe(model)} first.")
    predictor = predictor_of(model)
    data = spelled_as(predictor.task, read_like(predictor.columns, data))
    targets = targets_of(predictor.task, data)
    warn_of_overlap(predictor.trained_on, data, "evaluated")
    return predictor.task.report(scores_of(model, data.texts), targets, data)
