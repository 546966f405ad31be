"""From the examples that a caller gives to each input's encoded column."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.cells import cells_of
from fnets.runtime.inputs import IS_UNKNOWN, Input, Prompts, Text, Words, collecting_marks, cut_together, mark
from fnets.runtime.messages import describe, show, show_all
from fnets.runtime.ragged import is_ragged
from fnets.runtime.tokenizing import check_texts


def encode_examples(inputs: Mapping[str, Input], examples: Any, first: int) -> tuple[Any, ...]:
    """Each input's array or Ragged, from the values of one input or from examples of several."""
    if len(inputs) == 1:
        return tuple(one.encode(examples, first) for one in inputs.values())
    return encode_all(inputs, columns_in(examples, list(inputs)), first)


def encode_all(inputs: Mapping[str, Input], columns: Iterable[Any], first: int = 0) -> tuple[Any, ...]:
    """Each input's column, encoded. If there are several, an error says which it is about."""
    encoded = []
    for (name, one), column in zip(inputs.items(), columns, strict=True):
        try:
            encoded.append(one.encode(column, first))
        except (ValueError, TypeError) as error:
            if len(inputs) > 1:
                error.args = (f"The input {show(name)}: {error}",)
            raise
    return cut_together(list(inputs.values()), encoded, first)


def columns_in(examples: Any, names: list[str]) -> list[Any]:
    """The values of each input, from a table, a dict of columns, dicts or tuples."""

    def named(row: Any) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        if isinstance(row, Sequence | np.ndarray) and not isinstance(row, str) and len(row) == len(names):
            return dict(zip(names, row, strict=True))
        return {}

    def check(keys: Collection[Any], where: str) -> None:
        absent = [name for name in names if name not in keys]
        if absent:
            raise ValueError(
                f"This model takes the inputs {show_all(names)}, but {where} has no {show(absent[0])}. Give a table "
                "with those columns, or for each example a dict with those keys or a tuple in that order."
            )

    if isinstance(examples, Mapping) or hasattr(examples, "columns") or hasattr(examples, "column_names"):
        check(list(getattr(examples, "column_names", None) or getattr(examples, "columns", examples)), "the table")
        return [examples[name] if is_ragged(examples[name]) else list(cells_of(examples[name], name)) for name in names]
    rows = list(map(named, examples))
    for number, row in enumerate(rows):
        check(row, f"example {number} (from 0)")
    return [[row[name] for row in rows] for name in names]


def listed_examples(inputs: Mapping[str, Input], examples: Any) -> Any:
    """The examples in a form that can be read twice: a dict for each if there are several inputs.

    A text for a tagger then knows where its words are.
    """
    if len(inputs) > 1:
        columns = columns_in(examples, list(inputs))
        if len(set(map(len, columns))) > 1:
            lengths = ", ".join(f"{show(name)} has {len(own):,}" for name, own in zip(inputs, columns, strict=True))
            raise ValueError(f"Each input needs a value for each example, but {lengths}.")
        return [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]
    if is_ragged(examples):
        return examples
    check_texts(examples)
    (one,) = inputs.values()
    if isinstance(one, Words):
        return list(map(one.split, examples))
    return list(examples)


def warn_of_guesses(inputs: Mapping[str, Input], encoded: Sequence[Any], first: int) -> None:
    """Call each input's `warn`. An example is unknown only if all its inputs are, since any one may decide."""
    if len(inputs) == 1:
        next(iter(inputs.values())).warn(encoded[0], first)
        return
    unknown = np.arange(len(encoded[0]))
    for one, column in zip(inputs.values(), encoded, strict=True):
        with collecting_marks() as marks:
            one.warn(column, first)
        own = [example for found in marks if found.name == IS_UNKNOWN for example in found.examples]
        unknown = unknown[np.isin(unknown, own)]
    if len(unknown):
        mark(
            IS_UNKNOWN,
            unknown,
            f"In {len(unknown):,} of {len(encoded[0]):,} examples, the model knows none of the inputs, first in "
            f"example {first + unknown[0]} (from 0). Their answers are guesses; check their language and encoding.",
        )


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
    return {name: one.with_prompt(prompt) if isinstance(one, Text) else one for name, one in inputs.items()}


def probes_of(inputs: Mapping[str, Input]) -> list[tuple[Any, ...]]:
    """Synthetic encoded batches, the more searching first."""
    found = [one.probes() for one in inputs.values()]
    batches = []
    for number in range(max(map(len, found))):
        members = [own[min(number, len(own) - 1)] for own in found]
        examples = np.arange(min(map(len, members)))
        batches.append(tuple(member[examples] for member in members))
    return batches
