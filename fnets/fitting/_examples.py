"""Holding examples out for validation, and encoding all of them for training."""

import dataclasses
from typing import Any

import numpy as np

from fnets._core import real_arrays
from fnets._engine import take
from fnets._examples import Dataset, by_example, checksums, one_input
from fnets.fitting._inputs import encode_checked
from fnets.fitting._settings import Settings
from fnets.inference import as_given
from fnets.recipes import EncodedExamples
from fnets.runtime import Input
from fnets.tasks import Task, as_seen, grouped, towers_of


@dataclasses.dataclass(frozen=True)
class Split:
    """The examples of a run, before they are encoded.

    Attributes:
        data: the training examples and those that were held out of them.
        targets: the targets of all of `data`.
        rows, held_out_rows: the indices in `data` of the training examples, and of the held-out examples.
        validation: the held-out examples or, if `is_given`, the examples of the option `valid`.
        sample: for a stream, a sample of its numbers, dates and categories, taken from a whole pass.
    """

    task: Task
    data: Dataset
    targets: Any
    rows: np.ndarray
    held_out_rows: np.ndarray
    validation: Dataset
    is_given: bool
    sample: Dataset | None = None

    def columns_to_learn_from(self, min_count: int) -> dict[str, Dataset]:
        """For each input by name, examples that have that input alone."""
        data = self.to_learn_from(min_count)
        columns = {name: one_input(data, name) for name in data.kinds}
        if self.sample is None or self.task.compares:
            return columns
        return columns | {name: one_input(self.sample, name) for name in self.sample.kinds}

    def to_learn_from(self, min_count: int) -> Dataset:
        """The training examples for a vocabulary. A word in both texts of a pair counts for one example."""
        if self.task.compares and min_count > 1:
            return by_example(self.data[self.rows])
        return as_seen(self.task, self.data[self.rows])


def without_weightless(data: Dataset) -> Dataset:
    """The examples whose weight is above 0. The others must leave no trace, not even in a vocabulary."""
    if data.weights is None:
        return data
    if not data.weights.any():
        raise ValueError("Every example has the weight 0, so there is nothing to train on. Check the weights.")
    return data[data.weights > 0]


def hold_out(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples to train on and to validate on. Each stratum gives its share, and keeps at least one."""
    order = np.random.default_rng([seed, 0]).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    held_out_so_far = np.floor(np.arange(len(order) + 1) * fraction + 0.5)
    chosen = np.diff(held_out_so_far) > 0
    _, first_of_each_stratum = np.unique(strata[order], return_index=True)
    chosen[first_of_each_stratum] = False
    return np.sort(order[~chosen]), np.sort(order[chosen])


def _are_alike(values: Any, rows: np.ndarray) -> bool:
    """Whether these examples of an array, a Ragged or a pytree of those are all the same."""
    first = real_arrays(take(values, rows[:1]))
    for row in rows[1:]:
        other = real_arrays(take(values, np.array([row])))
        if not all(np.array_equal(first[name], other[name]) for name in first):
            return False
    return True


def _check_learnable(batch: dict[str, Any], is_blank: bool, data: Dataset, rows: np.ndarray, min_count: int) -> None:
    """Refuse training examples in which nothing varies, or nothing that `min_count` has left."""
    may_be_too_rare = is_blank or (_are_alike(batch["inputs"], rows) and not _are_alike(batch["targets"], rows))
    if min_count > 1 and may_be_too_rare and not _are_alike(checksums(data), rows):
        raise ValueError(
            f"No word or value that the model can read, and that tells the training examples apart, occurs in "
            f"{min_count} of them, so there is nothing to learn from. Check that the right column is the input, and "
            "give more examples, or pass min_count=1 (--min-count 1), with which the model stores what a single "
            "example says."
        )
    if is_blank:
        raise ValueError(
            f"No example, from {data.origin(0)} on, has a word or a value that the model can read and that varies, so "
            "there is nothing to learn from. Check that the right column is the input."
        )


def split_examples(task: Task, data: Dataset, valid: Dataset | None, settings: Settings) -> Split:
    targets = task.targets(data)
    fraction = settings.valid_fraction if valid is None else 0
    rows, held_out_rows = hold_out(task.strata(targets), fraction, settings.seed)
    if valid is None:
        validation = data[held_out_rows]
    else:
        validation = task.conform(valid)
    if settings.patience is not None and not len(validation):
        raise ValueError("patience needs validation examples. Give valid, or a valid_fraction above 0.")
    if settings.class_weights is not None:
        task = task.weighted(settings.class_weights, data[rows])
    return Split(task, data, targets, rows, held_out_rows, validation, is_given=valid is not None)


def training_batch(task: Task, inputs: Any, targets: Any) -> dict[str, Any]:
    inputs, targets = task.for_training(inputs, targets)
    return {"inputs": inputs, "targets": targets}


def encode_split(split: Split, inputs: dict[str, Input], min_count: int, *, in_shares: bool) -> EncodedExamples:
    task = split.task
    data = split.data
    towers = towers_of(task, data)
    encoded = encode_checked(inputs, as_seen(task, data), in_shares=in_shares)
    batch = training_batch(task, grouped(as_given(inputs, encoded), towers), split.targets)
    if data.weights is not None:  # With a mean of 1, their unit does not change the learning rate.
        relative = data.weights / data.weights.max()
        batch["weights"] = (relative / relative[split.rows].mean()).astype(np.float32)
    is_blank = all(one.is_blank(x) for one, x in zip(inputs.values(), encoded, strict=True))
    _check_learnable(batch, is_blank, data, split.rows, min_count)
    task.check_examples(batch["inputs"], split.targets, data.origin)
    validation = None
    if split.is_given:
        validation = split.validation, encode_checked(inputs, as_seen(task, split.validation), in_shares=in_shares)
    elif len(split.validation):
        values = split.held_out_rows[:, None] * towers + np.arange(towers)[None]
        validation = split.validation, take(encoded, values.ravel())
    return EncodedExamples(task.trained_on(batch["inputs"]), inputs, data, batch, split.rows, validation, min_count)
