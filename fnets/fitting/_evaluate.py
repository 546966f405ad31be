"""Scoring a model on labelled examples."""

import warnings
from typing import Any

from fnets._examples import Dataset, warn_of_overlap
from fnets.data import read_like
from fnets.fitting._examples import without_weightless
from fnets.fitting._inputs import encode_checked
from fnets.fitting._starts import choose_start
from fnets.inference import Model, dataset_scores
from fnets.runtime import Ids, describe, reading_of, show
from fnets.tasks import Report, Task, grouped, towers_of


def _task_for_scoring(task: Task, data: Dataset, unknown_labels: str) -> Task:
    if unknown_labels not in ("error", "wrong"):
        raise ValueError(f"unknown_labels must be 'error' or 'wrong', but got {show(unknown_labels)}.")
    if unknown_labels == "wrong":
        return task.with_unknown_labels(data)
    return task


def evaluate(model: Model, data: Any, *, unknown_labels: str = "error") -> Report:
    """Score a trained or loaded model on labelled examples: a `Dataset`, or anything that `fnets.read` takes.

    If a table has the columns that the model was trained on, those columns are read. A label that the model lacks is an
    error. With `unknown_labels="wrong"`, its examples count as wrong answers instead.
    """
    if not isinstance(model, Model):
        raise TypeError(f"evaluate takes what fit or load returns, then the data, but got {describe(model)} first.")
    data = read_like(reading_of(model), data)
    if not len(data):
        raise ValueError("There are no examples to score. Give at least one.")
    task = _task_for_scoring(model.task_spec, data, unknown_labels)
    data = task.conform(data)
    warn_of_overlap(model.training_hashes, data, "evaluated")
    scores = dataset_scores(model, data)
    return task.report(grouped(scores, towers_of(model.task_spec, data)), data)


def check_test(
    test: Dataset,
    data: Dataset,
    valid: Dataset | None,
    start_from: Model | None,
    task: Task | str | None,
    vocab_size: int | None,
    tokenizer: Any,
    unknown_labels: str,
) -> None:
    """Raise now what scoring `test` would raise after training on `data` with these options."""
    start = choose_start(start_from, task, tokenizer=tokenizer)
    with warnings.catch_warnings(action="ignore"):  # Training and scoring will give the same warnings.
        learned, _ = start.task_for(without_weightless(data), {})
        _task_for_scoring(learned, test, unknown_labels).conform(test)
    if len(data.kinds) == 1 and test.has_ids != data.has_ids:
        raise ValueError("The training and the test examples must both hold texts, or both ids. Give them in one form.")
    if test.has_ids and start_from is not None:
        encode_checked(start_from.inputs, test)
    elif test.has_ids:
        held_out = valid.texts if valid else ()
        ids = Ids.learn(data.texts, held_out=held_out, vocab_size=vocab_size)
        encode_checked({Ids.default_name: ids}, test)
