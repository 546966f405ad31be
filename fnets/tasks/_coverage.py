"""What a classifier gains and loses by abstaining, for each minimum confidence."""

from typing import NamedTuple

import numpy as np

_MOST_DECIMALS = 12


class CoverageCurve(NamedTuple):
    """What `evaluate` would report for `model.with_min_confidence(c)`, as arrays `[points]` in the order of rising `c`.

    Answers of equal confidence are withheld together, so there is a point for each distinct confidence.

    Attributes:
        min_confidence: the `c` of each point, from 0. Of all values that give the point, it has the fewest decimals.
        coverage: the share of all examples that get an answer.
        precision: the accuracy on the answered examples.
    """

    min_confidence: np.ndarray
    coverage: np.ndarray
    precision: np.ndarray


def _roundest_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each interval, a number inside it with the fewest decimals. An interval too narrow for one gives `low`."""
    middle = (low + high) / 2
    roundest = low
    for decimals in range(_MOST_DECIMALS, 0, -1):
        rounded = middle.round(decimals)
        roundest = np.where((low < rounded) & (rounded < high), rounded, roundest)
    return roundest


def coverage_curve(confidence: np.ndarray, is_right: np.ndarray) -> CoverageCurve:
    """The curve of the answers `[examples]`. An example with a confidence of 0 is never answered."""
    levels = np.unique(confidence[confidence > 0])
    answered = len(confidence) - np.searchsorted(np.sort(confidence), levels)
    right = is_right.sum() - np.searchsorted(np.sort(confidence[is_right]), levels)
    min_confidence = np.zeros(len(levels))
    min_confidence[1:] = _roundest_between(levels[:-1].astype(np.float64), levels[1:].astype(np.float64))
    return CoverageCurve(min_confidence, answered / len(confidence), right / answered)
