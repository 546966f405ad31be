"""What all metrics share: their arguments as flat arrays, and their totals."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import Ragged, aligned, as_numbers, expect_integers, is_traced, owners, per_row, refuse
from fnets.runtime import describe


class Entries:
    """The arguments of a count as flat arrays of one kind, NumPy's or JAX's, and the example that owns each row."""

    def __init__(self, who: str, **arguments: Any) -> None:
        self.who = who
        self.xp: Any = jnp if is_traced(arguments) else np
        given = {f"'{name}'": x for name, x in arguments.items()}
        self.like = next((x for x in given.values() if isinstance(x, Ragged)), None)
        if self.like is None:
            self.arrays = [self.xp.asarray(as_numbers(x, f"{who}: {name}")) for name, x in given.items()]
            if len({array.shape[:1] for array in self.arrays}) > 1 or not self.arrays[0].ndim:
                found = " and ".join(f"{name} is {describe(x)}" for name, x in zip(given, self.arrays, strict=True))
                raise ValueError(f"{who} needs one entry for each example on the first axis, but {found}.")
            self.examples = self.arrays[0].shape[0]
            self.owner = self.xp.arange(self.examples, dtype=np.int32)
        else:
            self.arrays = [self.xp.asarray(aligned(x, self.like, who, name).values) for name, x in given.items()]
            self.examples = self.like.offsets[0].shape[0] - 1
            self.owner = self.owners(self.like.offsets)
        self.real = self.owner < self.examples

    def owners(self, levels: tuple[Any, ...]) -> Any:
        """For each row, its sequence in the outermost of these levels."""
        bounds = self.xp.asarray(levels[0])
        rows = self.arrays[0].shape[0]
        for offsets in levels[1:]:
            bounds = self.xp.asarray(offsets)[bounds]
        if self.xp is jnp:
            return owners(bounds, rows)
        return np.searchsorted(bounds[1:], np.arange(rows), "right")

    def check_range(self, labels: Any, count: int, noun: str, of: str) -> None:
        expect_integers(labels, self.who, f"the {noun}s")
        if labels.dtype.itemsize < 4:  # JAX would wrap the count round, so that 256 classes of bytes became 0.
            labels = labels.astype(np.int32)
        bad = ((labels < 0) | (labels >= count)) & per_row(self.real, labels)
        each = math.prod(labels.shape[1:])
        refuse(
            bad.reshape(-1),
            f"{self.who}: {noun} {{value}} of example {{sequence}} is outside the {count} {of}, 0 to {count - 1}. "
            f"Correct the {noun}.",
            lambda at: {"value": labels.reshape(-1)[at], "sequence": self.owner[at // each]},
        )

    def totals(self, rows: Any) -> Any:
        """The sum of each example's rows."""
        if self.xp is jnp:
            return jax.ops.segment_sum(rows, self.owner, self.examples)
        totals = np.zeros((self.examples, *rows.shape[1:]), rows.dtype)
        np.add.at(totals, self.owner[self.real], rows[self.real])
        return totals

    def pair_totals(self, first: Any, second: Any) -> Any:
        """`[examples, 2]`: the sum of all of each example's entries in either array."""
        axes = tuple(range(1, first.ndim))
        return self.totals(self.xp.stack([part.sum(axes, dtype=first.dtype) for part in (first, second)], 1))


class Metric:
    _totals: np.ndarray
    _settings: tuple[Any, ...] = ()

    def count(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def update(self, *arguments: Any, **keywords: Any) -> Self:
        """Add a batch to the totals. The arguments are those of `count`."""
        return self.add(self.count(*arguments, **keywords))

    def add(self, counts: Any) -> Self:
        """Add the result of `count` to the totals. Further leading axes, such as an axis of devices, are summed too."""
        counts = self._concrete(counts)
        shape = self._totals.shape
        if counts.shape[-len(shape) :] != shape:
            raise ValueError(f"{type(self).__name__}.add takes the result of count, but got {describe(counts)}.")
        self._totals = self._totals + counts.sum(tuple(range(counts.ndim - len(shape))), dtype=self._totals.dtype)
        return self

    def merge(self, other: Self) -> Self:
        """Add the totals of another metric of the same kind and settings."""
        if type(other) is not type(self) or other._settings != self._settings:
            raise ValueError(f"{type(self).__name__}.merge needs a metric of the same kind and settings as its own.")
        self._totals = self._totals + other._totals
        return self

    def reset(self) -> None:
        """Set the totals back to zero."""
        self._totals = np.zeros_like(self._totals)

    def _concrete(self, counts: Any) -> np.ndarray:
        if is_traced(counts):
            raise TypeError(
                f"{type(self).__name__} keeps its totals on the host, so it cannot be updated under jit. "
                "Return metric.count(...) from the function, and pass that to metric.add outside."
            )
        if isinstance(counts, Ragged):
            return np.asarray(counts.values)[: int(counts.offsets[-1][-1])]
        return np.asarray(counts)


def ratio(part: Any, whole: Any, empty: float = math.nan) -> float:
    if whole:
        return float(part / whole)
    return empty
