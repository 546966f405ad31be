"""Standardising numbers so that a few wild values do not decide the scale."""

import math
from typing import NamedTuple

import numpy as np

_LEAST_SPREAD = 1e-12  # Below this share of its mean, a feature is constant.
_TRIMMED = 0.02  # Of the distinct values, at each end.
_WILD = 10  # Times the range of the others.
_SAMPLE = 100_000


def usual_range(numbers: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of `[values]` that are not wild.

    A value is wild if it lies over ten times the range of the middle 96% outside that range. Equal values count once,
    so a code such as 999999 for "not known" is wild however many rows have it.
    """
    distinct = np.unique(numbers[:: math.ceil(len(numbers) / _SAMPLE)]).astype(np.float64)
    trimmed = max(math.ceil(_TRIMMED * len(distinct)), min(len(distinct) // 10, 3))
    if len(distinct) > 2 * trimmed + 1:
        low = distinct[trimmed]
        high = distinct[-1 - trimmed]
        reach = _WILD * (high - low)
        numbers = numbers[(numbers >= low - reach) & (numbers <= high + reach)]
    return float(numbers.min()), float(numbers.max())


class Scaling(NamedTuple):
    """A number becomes `(number - mean) / scale`, within the `limits`."""

    mean: float = 0.0
    scale: float = 1.0
    limits: tuple[int, int] | None = None


def learn_scaling(numbers: np.ndarray, *, robust: bool) -> Scaling:
    """The mean and the standard deviation of `[values]`. A constant gets the scale 1.

    If `robust`, wild values are left out, and the limits lie one range's width outside the range of the other values.
    So a constant's limits are both 0. Limits are whole numbers, and so do not give away a training example's value.
    """
    limits_of_a_constant = (0, 0) if robust else None
    if not len(numbers):
        return Scaling(limits=limits_of_a_constant)
    if robust:
        low, high = usual_range(numbers)
        numbers = numbers[(numbers >= low) & (numbers <= high)]
    mean = float(numbers.mean(dtype=np.float64))
    spread = float(numbers.std(dtype=np.float64))
    if spread <= _LEAST_SPREAD * abs(mean):
        return Scaling(mean, 1.0, limits_of_a_constant)
    if not robust:
        return Scaling(mean, spread)
    least = math.floor((2 * low - high - mean) / spread)
    greatest = math.ceil((2 * high - low - mean) / spread)
    return Scaling(mean, spread, (least, greatest))
