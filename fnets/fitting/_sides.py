"""For a task that compares an example's inputs: they share one `Input`, and go through the module as one batch."""

from typing import Any

import jax
import numpy as np

from fnets._core import Ragged, is_ragged, store_of
from fnets.data import Dataset, stacked
from fnets.tasks import Task


def sides_of(task: type[Task] | Task, data: Dataset) -> int:
    """How many values of an example the module gets one after the other."""
    return len(data.kinds) if task.compares else 1


def as_seen(task: type[Task] | Task, data: Dataset) -> Dataset:
    """The examples as the inputs and the module see them."""
    return stacked(data) if task.compares else data


def grouped(x: Any, sides: int) -> Any:
    """An array or a Ragged with an entry for each value, as one with an entry for each example."""
    if sides == 1:
        return x
    if is_ragged(x):
        return Ragged(store_of(x), (np.arange(0, len(x) + 1, sides, dtype=np.int32), *x.offsets))
    return x.reshape(-1, sides, *x.shape[1:])


def ungrouped(x: Any, sides: int) -> Any:
    """The reverse, on the host or under a trace, where padding follows the last example's values."""
    if sides == 1:
        return x
    if isinstance(x, np.ndarray | jax.Array):
        return x.reshape(-1, *x.shape[2:])
    return Ragged(store_of(x), (x.offsets[1][: len(x) * sides + 1], *x.offsets[2:]))
