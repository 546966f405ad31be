"""From the examples that a caller gives to each input's encoded column."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.cells import SeveralCells, cells_of, is_missing, plain, spelling_key
from fnets.runtime.inputs import (
    IS_UNKNOWN,
    Input,
    Prompts,
    Text,
    Words,
    collecting_marks,
    cut_together,
    mark,
    marked_examples,
)
from fnets.runtime.joining import join_columns
from fnets.runtime.messages import describe, show, show_all
from fnets.runtime.ragged import is_ragged
from fnets.runtime.tokenizing import check_texts


def is_table(examples: Any) -> bool:
    return isinstance(examples, Mapping) or hasattr(examples, "columns") or hasattr(examples, "column_names")


def _names_in(table: Any) -> list[Any]:
    return list(getattr(table, "column_names", None) or getattr(table, "columns", table))


def _joined(examples: Any, names: list[str]) -> Any:
    """The values in these columns of a table or of dicts. The texts of several columns are joined."""
    first, *others = columns_in(examples, names)
    if not others:
        return first
    return [plain(SeveralCells(cells)) for cells in zip(first, *others, strict=True)]


def with_dicts_read(examples: list[Any], names: list[str]) -> list[Any]:
    """The values of a model's only input. An example is such a value, or a dict with the columns that make one."""
    rows = [example if isinstance(example, Mapping) else dict.fromkeys(names) for example in examples]
    pairs = zip(examples, _joined(rows, names), strict=True)
    return [value if isinstance(example, Mapping) else example for example, value in pairs]


def _has_a_column(example: Any, names: list[str]) -> bool:
    if not isinstance(example, Mapping):
        return False
    return not {spelling_key(str(key)) for key in example}.isdisjoint(map(spelling_key, names))


def only_input_in(examples: Any, trained_on: Sequence[str]) -> Any:
    """The values of a model's only input, if the examples are a table or dicts. Any others are returned as they are.

    The values are in the columns that the model was `trained_on`, whose texts are joined, or else in the only column.
    """
    names = list(trained_on)
    if is_table(examples):
        present = _names_in(examples)
        if len(present) == 1 and len(names) <= 1:
            names = present
        return _joined(examples, names) if names else examples
    # An input's own values may be dicts, with other keys.
    if names and type(examples) is list and any(_has_a_column(example, names) for example in examples):
        return with_dicts_read(examples, names)
    return examples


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

    def keys_among(keys: Collection[Any], where: str, remedy: str) -> list[Any]:
        """The key for each input. It may differ from the input's name in letter case or spacing."""
        if all(name in keys for name in names):
            return names
        by_spelling = collections.defaultdict(list)
        for key in keys:
            by_spelling[spelling_key(str(key))].append(key)
        found: list[Any] = []
        for name in names:
            candidates = [name] if name in keys else by_spelling[spelling_key(name)]
            if len(candidates) != 1 or (name not in keys and candidates[0] in names):
                raise ValueError(
                    f"This model takes the inputs {show_all(names)}, but {where} has no {show(name)}. {remedy}"
                )
            found += candidates
        return found

    if is_table(examples):
        keys = keys_among(dict.fromkeys(_names_in(examples)), "the table", "Give it all those columns.")
        return [_values_of(examples[key], key) for key in keys]
    rows = []
    for number, example in enumerate(examples):
        if isinstance(example, Mapping):
            remedy = "Give it all those keys. A missing value is None, or null in JSON."
        else:
            remedy = "Give a table with those columns, or for each example a dict, or a tuple in that order."
        row = named(example)
        rows.append([row[key] for key in keys_among(row, f"example {number} (from 0)", remedy)])
    return [[row[column] for row in rows] for column in range(len(names))]


def _values_of(column: Any, name: object) -> Any:
    if is_ragged(column):
        return column
    return list(cells_of(column, name))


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
        return [one.split("" if is_missing(text) else text) for text in examples]
    return list(examples)


def warn_of_guesses(inputs: Mapping[str, Input], encoded: Sequence[Any], first: int) -> None:
    """Call each input's `warn`. An example is unknown only if all its inputs are, since any one may decide."""
    if len(inputs) == 1:
        next(iter(inputs.values())).warn(encoded[0], first)
        return
    unknown = np.arange(len(encoded[0]))
    for one, column in zip(inputs.values(), encoded, strict=True):
        if not len(unknown):
            return
        with collecting_marks() as marks:
            one.warn(column, first)
        unknown = unknown[np.isin(unknown, marked_examples(marks, IS_UNKNOWN))]
    if len(unknown):
        mark(
            IS_UNKNOWN,
            unknown,
            f"In {len(unknown):,} of {len(encoded[0]):,} examples, the model knows none of the inputs, first in "
            f"example {first + unknown[0]} (from 0). Their answers are guesses; check their language and encoding.",
        )


def unknown_inputs(inputs: Mapping[str, Input], encoded: Sequence[Any]) -> list[list[str]] | None:
    """For each example, the inputs whose value is new to the model. None if no input can tell."""
    found = {name: one.unknown_examples(x) for (name, one), x in zip(inputs.items(), encoded, strict=True)}
    if all(examples is None for examples in found.values()):
        return None
    unknown: list[list[str]] = [[] for _ in range(len(encoded[0]))]
    for name, examples in found.items():
        if examples is None:
            continue
        for example in examples:
            unknown[example].append(name)
    return unknown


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
    prompted = {name: one.with_prompt(prompt) for name, one in inputs.items() if isinstance(one, Text)}
    return {**inputs, **prompted}


def probes_of(inputs: Mapping[str, Input]) -> list[tuple[Any, ...]]:
    """Synthetic batches as the program takes them, the most demanding first."""
    found = [one.probes() for one in inputs.values()]
    batches = []
    for number in range(max(map(len, found))):
        members = [own[min(number, len(own) - 1)] for own in found]
        examples = np.arange(min(map(len, members)))
        batches.append(join_columns(inputs, [member[examples] for member in members]))
    return batches
