"""The input of a number."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.inputs.base import ALL_NUMBERS, Input, parse_each
from fnets.runtime.notation import PLAIN, Notation, NumberReader, SingleCells, parse_number
from fnets.runtime.scaling import learn_scaling

_MOST_KNOTS = 64


def _as_numbers(values: Iterable[Any], notation: Notation, first: int = 0) -> np.ndarray:
    """float64 `[values]`, with NaN for a missing one."""
    if hasattr(values, "__array__") or (type(values) is list and set(map(type, values)) <= {int, float}):
        numbers = np.asarray(values)
        if numbers.ndim == 1 and numbers.dtype.kind in "biuf" and not np.isinf(numbers).any():
            return numbers.astype(np.float64)
    parse = SingleCells(functools.partial(parse_number, trained=notation), NumberReader(PLAIN, notation))
    return np.array(parse_each(parse, values, first), np.float64)


def _knots(standardised: np.ndarray, min_count: int) -> list[float]:
    """The means of equally large groups of neighbouring values. So no knot is a single example's value."""
    ordered = np.sort(standardised)
    groups = max(min(len(ordered) // min_count, _MOST_KNOTS), 1)
    starts = np.arange(groups + 1) * len(ordered) // groups
    totals = np.concatenate([[0], ordered.cumsum()])
    means = np.diff(totals[starts]) / np.maximum(np.diff(starts), 1)
    return np.unique(means.round(9)).tolist()


class Number(Input):
    """A number, as float32 `[examples, 1]`: standardised by the training mean and standard deviation.

    A missing number (None, NaN, an empty cell, "NA", "null" or "?") counts as the mean, and so gives 0.

    Args:
        flags_missing: add a second column, which is 1 for a missing number. `learn` does so if training has any.
        limits: the least and the greatest that the result may be.
        knots: for a number that is joined with the other numbers of its table, rising results between which the
            training examples are evenly spread. It then gives `[examples, 1, 3]`: the result, its rank among the
            knots from -1 to 1, and the flag.
        notation: how a string is read: its `decimal` mark, where it could be read two ways, and its `unit`.
    """

    name = "number"
    default_model = "tabular"
    form = "number"
    parse = staticmethod(parse_number)

    def __init__(
        self,
        mean: float = 0.0,
        scale: float = 1.0,
        *,
        flags_missing: bool = False,
        limits: Sequence[float] | None = None,
        knots: Sequence[float] | None = None,
        notation: Mapping[str, Any] | None = None,
    ) -> None:
        self.mean = mean
        self.scale = scale
        self.flags_missing = flags_missing
        self.limits = None if limits is None else list(limits)
        self.knots = None if knots is None else list(knots)
        self.notation = from_known_keys(Notation, notation or {})
        self.joined_in = ALL_NUMBERS if knots else None
        self.samples = [mean + scale * z for z in (0.5, -1.0, 2.0, 0.0)]

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        min_count: int = 1,
        notation: Notation = PLAIN,
        joined: bool = False,
        robust: bool = True,
    ) -> Self:
        """The input for these training values.

        Args:
            joined: with knots, each of which stands for at least `min_count` examples.
            robust: leave wild values, such as a code for "not known", out of the mean and the scale. A number counts
                only up to the training range's own width outside that range, so a constant column has no effect.
        """
        numbers = _as_numbers(values, notation)
        present = numbers[~np.isnan(numbers)]
        mean, scale, limits = learn_scaling(present, robust=robust)
        number = cls(mean, scale)
        number.flags_missing = len(present) < len(numbers)
        if limits is not None:
            number.limits = list(limits)
        number.notation = notation
        if joined:
            number.knots = _knots(number._standardised(present), min_count)
            number.joined_in = ALL_NUMBERS
        return number

    @property
    def options(self) -> dict[str, Any]:
        return {
            "mean": self.mean,
            "scale": self.scale,
            "flags_missing": self.flags_missing,
            "limits": self.limits,
            "knots": self.knots,
            "notation": self.notation._asdict(),
        }

    def _standardised(self, numbers: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            standardised = (numbers - self.mean) / self.scale
        if self.limits:
            return standardised.clip(*self.limits)
        return standardised

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        numbers = self._standardised(_as_numbers(values, self.notation, first))
        huge = np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)
        if len(huge):
            raise ValueError(f"Example {first + huge[0]} (from 0) is too large for float32. Check its units.")
        is_missing = np.isnan(numbers)
        numbers[is_missing] = 0
        if self.knots:
            if len(self.knots) > 1:
                ranks = np.interp(numbers, self.knots, np.linspace(-1, 1, len(self.knots)))
            else:
                ranks = np.zeros_like(numbers)
            flags = is_missing & self.flags_missing
            return np.stack([numbers, ranks, flags], 1).astype(np.float32)[:, None]
        if self.flags_missing:
            return np.stack([numbers, is_missing], 1).astype(np.float32)
        return numbers.astype(np.float32)[:, None]

    def is_blank(self, encoded: np.ndarray) -> bool:
        return not np.ptp(encoded, 0).any()
