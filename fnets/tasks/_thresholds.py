"""Precision against recall, and the threshold that meets a goal."""

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime import show

ThresholdSpec = float | str | Mapping[str, float | str]
"""A probability or a goal, or a dict of those by label. A goal is "f1", "precision=P" or "recall=R"."""

_GOAL = re.compile(r"f1|(precision|recall)\s*=\s*(0?\.\d*[1-9]\d*|1(?:\.0*)?)")


class UnreachableGoal(ValueError):
    """No threshold meets the goal on the examples.

    Attributes:
        model: the trained model, without that threshold.
    """

    model: Any = None


class Goal(NamedTuple):
    measure: str
    least: float = 0.0


class Curve(NamedTuple):
    """The precision and the recall of a label at each threshold. There is a point wherever the recall rises.

    The label is given to the examples whose probability is above the threshold.
    """

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def average_precision(self) -> float:
        """The mean of the precisions at which the right answers are found."""
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    @property
    def f1(self) -> np.ndarray:
        """The harmonic mean of precision and recall at each threshold."""
        return 2 * self.precision * self.recall / (self.precision + self.recall)


def curve_of(scores: np.ndarray, is_right: np.ndarray, expected: int | None = None) -> Curve:
    """The curve of some candidate answers. `expected` counts all right answers, also those that are no candidates."""
    everything = np.sort(scores.astype(np.float64))
    right = np.sort(scores[is_right].astype(np.float64))
    cuts = np.unique(right)[::-1]
    below = np.searchsorted(everything, cuts)
    hits = len(right) - np.searchsorted(right, cuts)
    next_lower = np.where(below > 0, everything[below - 1], 0)
    thresholds = (cuts + next_lower) / 2
    precision = hits / (len(scores) - below)
    recall = hits / max(expected or len(right), 1)
    return Curve(thresholds, precision, recall)


def parse_threshold(given: Any) -> float | Goal:
    if isinstance(given, numbers.Real) and not isinstance(given, bool) and 0 <= float(given) <= 1:
        return float(given)
    if isinstance(given, str):
        match = _GOAL.fullmatch(given.strip().lower())
        if match and match[1]:
            return Goal(match[1], float(match[2]))
        if match:
            return Goal("f1")
    raise ValueError(
        f"A threshold is a probability from 0 to 1, or a goal such as 'f1', 'precision=0.9' or 'recall=0.8', but got "
        f"{show(given)}."
    )


def has_goal(spec: ThresholdSpec | None) -> bool:
    """Whether any threshold is a goal, which must be fitted on examples. A malformed threshold raises ValueError."""
    if spec is None:
        entries = []
    elif isinstance(spec, Mapping):
        entries = list(spec.values())
    else:
        entries = [spec]
    thresholds = [parse_threshold(entry) for entry in entries]
    return any(isinstance(threshold, Goal) for threshold in thresholds)


def threshold_for(goal: Goal, curve: Curve, whose: str) -> float:
    """The threshold with the best F1, the best recall at the goal's precision, or the best precision at its recall."""
    if not len(curve.thresholds):
        raise UnreachableGoal(
            f"The examples have no right answer for {whose}, so no threshold can be fitted on them. Give other "
            "examples, or a probability as the threshold."
        )
    if goal.measure == "f1":
        return float(curve.thresholds[curve.f1.argmax()])
    if goal.measure == "precision":
        wanted = curve.precision
        other = curve.recall
        other_measure = "recall"
    else:
        wanted = curve.recall
        other = curve.precision
        other_measure = "precision"
    if wanted.max() < goal.least:
        raise UnreachableGoal(
            f"No threshold gives {whose} a {goal.measure} of {goal.least:.1%} on these examples. The best is "
            f"{wanted.max():.1%}, at a {other_measure} of {other[wanted == wanted.max()].max():.1%}. Ask for less, or "
            "train a better model."
        )
    return float(curve.thresholds[np.where(wanted >= goal.least, other, -1).argmax()])
