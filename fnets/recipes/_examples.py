"""What a recipe is shown of the training data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnets._engine import take
from fnets._examples import Dataset
from fnets.runtime import Input, Tokenizer
from fnets.tasks import Task, towers_of, ungrouped


@dataclasses.dataclass(frozen=True)
class EncodedExamples:
    """The examples of a run, as the net and the loss get them.

    Attributes:
        task: the task, with the labels that it has learned.
        inputs: each input by name, as it was learned.
        data: all the examples, including any that are held out. For a stream, the examples that first fill the buffer.
        batch: a dict of "inputs", "targets" and any "weights", each with an entry for every example of `data`.
        rows: the indices in `data` of the examples that are trained on.
        validation: the validation examples and a tuple of their encoded inputs, or None.
        min_count: the option `min_count` of `fit`.
    """

    task: Task
    inputs: dict[str, Input]
    data: Dataset
    batch: dict[str, Any]
    rows: np.ndarray
    validation: tuple[Dataset, tuple[Any, ...]] | None
    min_count: int

    @property
    def towers(self) -> int:
        """How many inputs of one example go through the net separately. It is 1 unless the task compares them."""
        return towers_of(self.task, self.data)

    @property
    def ids(self) -> Any:
        """What the net takes for all the examples: an array, a Ragged, or a dict of several."""
        return ungrouped(self.batch["inputs"], self.towers)

    @property
    def targets(self) -> Any:
        """The targets of all the examples, as the task's method `targets` returned them."""
        return self.batch["targets"]

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the input, if there is only one input and it is a text."""
        first, *others = self.inputs.values()
        if others:
            return None
        return getattr(first, "tokenizer", None)


class Features:
    """The examples' features, which are the input of the net's head, computed with the first parameters.

    Nothing is computed until it is used.

    Args:
        compute: a function from a tuple of encoded inputs to their features.
    """

    def __init__(self, compute: Callable[[tuple[Any, ...]], Any], examples: EncodedExamples) -> None:
        self._compute = compute
        self._examples = examples

    def _of(self, inputs: Any) -> Any:
        if len(self._examples.inputs) > 1:
            return self._compute(tuple(inputs.values()))
        return self._compute((inputs,))

    def of_rows(self, rows: np.ndarray) -> Any:
        """The features of the examples with these indices, `[rows, width]`."""
        return self._of(take(self._examples.batch["inputs"], rows))

    @functools.cached_property
    def of_all(self) -> Any:
        """The features of every example of the batch, `[examples, width]`."""
        return self._of(self._examples.batch["inputs"])

    @functools.cached_property
    def of_validation(self) -> Any:
        """The features of the validation examples, or None."""
        if self._examples.validation is None:
            return None
        _, encoded = self._examples.validation
        return self._compute(encoded)

    def as_examples(self) -> EncodedExamples:
        """The examples with their features in place of their inputs."""
        examples = self._examples
        validation = None
        if examples.validation is not None:
            data, _ = examples.validation
            validation = (data, (self.of_validation,))
        return dataclasses.replace(examples, batch=examples.batch | {"inputs": self.of_all}, validation=validation)


def precomputed(examples: EncodedExamples, precompute: Callable[[Any], Any]) -> EncodedExamples:
    """The examples with what `precompute` gives in place of their one input, wherever that is not None."""
    if len(examples.inputs) > 1 or examples.towers > 1:
        return examples
    inputs = precompute(examples.batch["inputs"])
    if inputs is None:
        return examples
    validation = examples.validation
    if validation is not None:
        data, encoded = validation
        held_out = precompute(encoded[0])
        if held_out is not None:
            validation = (data, (held_out,))
    return dataclasses.replace(examples, batch=examples.batch | {"inputs": inputs}, validation=validation)
