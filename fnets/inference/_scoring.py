"""From examples to scores that can be trusted, and to records that say what was cut or unknown."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import describe, warn_the_caller
from fnets.data import Dataset, one_input, stacked
from fnets.inference._encoding import encode_examples, listed_examples, warn_of_guesses
from fnets.inputs import IS_CUT, Input, Prompts, Text, collecting_marks
from fnets.tasks import NOT_FINITE, has_built_in_scores


class NotFinite(ValueError):
    """The scores of the example with this number hold NaN or infinity. `name` says better which example it is."""

    def __init__(self, example: int, name: str | None = None) -> None:
        super().__init__(NOT_FINITE.format(example=name or f"example {example} (from 0)"))
        self.example = example
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.example, self.name)


def refuse_not_finite(scores: np.ndarray, first: int = 0) -> None:
    """`scores` is `[examples, ...]`, and the examples count from `first`."""
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        raise NotFinite(first + int(is_finite.reshape(len(scores), -1).all(1).argmin()))


def encoded_scores(model: Any, encoded: tuple[Any, ...], first: int = 0) -> Any:
    """`Model.run`, which refuses NaN and infinity."""
    scores = model.run(encoded)
    if isinstance(scores, np.ndarray) and has_built_in_scores(model.task_spec):
        refuse_not_finite(scores, first)
    return scores


def scores_of(model: Any, inputs: Mapping[str, Input], examples: Any, first: int) -> Any:
    """`Model.scores`, with these inputs in place of the model's."""
    encoded = encode_examples(inputs, examples, first)
    scores = encoded_scores(model, encoded, first)
    warn_of_guesses(inputs, encoded, first)
    model.task_spec.warn(scores, first)
    return scores


def records_of(model: Any, examples: Any, first: int, warn: bool) -> list[dict[str, Any]]:
    """`Model.records`."""
    examples = listed_examples(model.inputs, examples)
    with collecting_marks() as marks:
        scores = model.scores(examples, first=first)
    records = [record | {IS_CUT: False} for record in model.task_spec.records(list(examples), scores)]
    for found in marks:
        for example in found.examples:
            records[example][found.name] = True
        if warn:
            warn_the_caller(found.message)
    return records


def has_prompts(inputs: Mapping[str, Input]) -> bool:
    return any(isinstance(one, Text) and one.prompts.texts for one in inputs.values())


def with_prompt(inputs: Mapping[str, Input], prompt: str | None) -> Mapping[str, Input]:
    """The inputs that put the prompt of this name before each text. With None, they keep their default."""
    if prompt is None:
        return inputs
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a name such as 'query' or 'document', but got {describe(prompt)}.")
    if not has_prompts(inputs):
        Prompts(default=prompt)  # It refuses other names than the usual two.
        return inputs
    return {name: one._with_prompt(prompt) if isinstance(one, Text) else one for name, one in inputs.items()}


def dataset_scores(model: Any, data: Dataset) -> Any:
    """The scores of each example or, for a task that compares, of each of its inputs in turn."""
    if not model.task_spec.compares:
        return _located_scores(model, model.inputs, data)
    if data.label_form != "none" or not has_prompts(model.inputs):
        return _located_scores(model, model.inputs, stacked(data))
    # Each first text looks for its partner, as a query does among documents.
    prompts = ["query"] + ["document"] * (len(data.kinds) - 1)
    columns = [
        _located_scores(model, with_prompt(model.inputs, prompt), one_input(data, name))
        for name, prompt in zip(data.kinds, prompts, strict=True)
    ]
    return np.stack(columns, 1).reshape(len(data) * len(columns), -1)


def _located_scores(model: Any, inputs: Mapping[str, Input], data: Dataset) -> Any:
    try:
        return scores_of(model, inputs, data.texts if len(data.kinds) == 1 else data.inputs, 0)
    except NotFinite as error:
        raise NotFinite(error.example, f"the example at {data.origin(error.example)}") from None
