"""The arrays that a model's program takes: one for each input, but one for all the columns that are joined.

A program then compiles as quickly for a thousand columns as for ten.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.inputs import ALL_CATEGORIES, ALL_NUMBERS, Input


def inputs_by_array(inputs: Mapping[str, Input]) -> dict[str, list[int]]:
    """For each array by name, the numbers of the inputs that are in it."""
    arrays: dict[str, list[int]] = {}
    for number, (name, one) in enumerate(inputs.items()):
        if name in (ALL_NUMBERS, ALL_CATEGORIES) and not one.joined_in:
            raise ValueError(f"An input cannot be called {name!r}, which stands for several columns. Rename it.")
        arrays.setdefault(one.joined_in or name, []).append(number)
    return arrays


def join_columns(inputs: Mapping[str, Input], encoded: Sequence[Any]) -> tuple[Any, ...]:
    """Each array of `inputs_by_array`, from each input's own. Joined columns lie along axis 1."""
    if not any(one.joined_in for one in inputs.values()):
        return tuple(encoded)
    arrays = []
    for numbers in inputs_by_array(inputs).values():
        if len(numbers) == 1:
            arrays.append(encoded[numbers[0]])
        else:
            arrays.append(np.concatenate([encoded[number] for number in numbers], 1))
    return tuple(arrays)


def is_one_array(names: Sequence[str]) -> bool:
    """Whether a net gets the array itself, and not a dict of arrays with these names."""
    return len(names) == 1 and names[0] not in (ALL_NUMBERS, ALL_CATEGORIES)


def stored_names(names: Sequence[str]) -> list[str]:
    """What an artifact calls inputs or arrays. Symbolic sizes are named after them, so they must be identifiers."""
    if all(name.isascii() and name.isidentifier() and name != "answer" for name in names):
        return list(names)
    return [f"input{number}" for number in range(len(names))]
