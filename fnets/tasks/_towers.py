"""For a task that compares an example's inputs: they share one `Input`, and go through the module as one batch."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fnets._core import Ragged, in_mode, store_of
from fnets._examples import Dataset, stacked
from fnets.runtime import is_ragged
from fnets.tasks._base import Task


def towers_of(task: type[Task] | Task, data: Dataset) -> int:
    """How many values of an example the module gets one after the other."""
    if task.compares:
        return len(data.kinds)
    return 1


def as_seen(task: type[Task] | Task, data: Dataset) -> Dataset:
    """The examples as the inputs and the module see them."""
    if task.compares:
        return stacked(data)
    return data


def grouped(x: Any, towers: int) -> Any:
    """An array or a Ragged with an entry for each value, regrouped to have an entry for each example."""
    if towers == 1:
        return x
    if is_ragged(x):
        return Ragged(store_of(x), (np.arange(0, len(x) + 1, towers, dtype=np.int32), *x.offsets))
    return x.reshape(-1, towers, *x.shape[1:])


def ungrouped(x: Any, towers: int) -> Any:
    """The reverse of `grouped`, on the host or under a trace, where padding follows the last example's values."""
    if towers == 1:
        return x
    if isinstance(x, np.ndarray | jax.Array):
        return x.reshape(-1, *x.shape[2:])
    return Ragged(store_of(x), (x.offsets[1][: len(x) * towers + 1], *x.offsets[2:]))


@dataclasses.dataclass(frozen=True)
class Towers:
    """A net that runs the net inside it on each of an example's `count` values, and gives `[examples, count, ...]`.

    With a count of 1, it is the net itself.
    """

    net: Any
    count: int

    def apply(self, variables: Any, x: Any, *arguments: Any, rngs: Any, train: bool) -> Any:
        net, flags = in_mode(self.net, train=train)
        outputs = net.apply(variables, ungrouped(x, self.count), *arguments, rngs=rngs, **flags)
        return grouped(outputs, self.count)
