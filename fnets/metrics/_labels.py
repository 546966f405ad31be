"""Means, and metrics of a label for each example or token."""

from typing import Any, Self

import numpy as np

from fnets._core import Ragged, expect_integers, is_float, per_row, refuse, sum_dtype
from fnets.metrics._base import Entries, Metric, ratio
from fnets.runtime import expect_count


class Mean(Metric):
    """The weighted mean of every entry seen, added up in float64.

    >>> Mean().update([1.0, 3.0]).update([6.0], weights=[2.0]).read()
    4.0
    """

    def __init__(self) -> None:
        self._totals = np.zeros(2, np.float64)

    def count(self, values: Any, weights: Any = None) -> Any:
        """`[examples, 2]`, the weighted sum and the weight, from `values[examples, ...]` or a Ragged.

        `weights` has the leading axes of `values`. An entry of weight zero is left out, even if it is NaN.
        """
        if weights is None:
            entries = Entries("Mean", values=values)
        else:
            entries = Entries("Mean", values=values, weights=weights)
        xp = entries.xp
        values = entries.arrays[0]
        dtype: Any
        if xp is np:
            dtype = np.float64
        elif is_float(values):
            dtype = sum_dtype(values.dtype)
        else:
            dtype = np.float32
        if weights is None:
            weights = xp.ones(values.shape, dtype)
        else:
            weights = entries.arrays[1].astype(dtype)
        if weights.shape != values.shape[: weights.ndim]:
            raise ValueError(f"Mean: 'weights' must have the leading axes of {values.shape}, but has {weights.shape}.")
        weights = xp.broadcast_to(per_row(weights, values), values.shape)
        return entries.pair_totals(xp.where(weights != 0, values.astype(dtype), 0) * weights, weights)

    def read(self) -> float:
        """The mean so far; NaN before any entry."""
        return ratio(*self._totals)


class Accuracy(Metric):
    """The share of examples, or of a Ragged's tokens, whose label is among the `k` best scores.

    Of equal scores the earlier class ranks higher, as with `argmax`.

    >>> Accuracy().update([[0.1, 0.9], [0.8, 0.2]], [1, 1]).read()
    0.5
    """

    def __init__(self, k: int = 1) -> None:
        self._k = expect_count(k, "Accuracy", "'k'")
        self._settings = (k,)
        self._totals = np.zeros(2, np.int64)

    def count(self, scores: Any, labels: Any) -> Any:
        """`[examples, 2]`, the numbers of correct and of all entries, from `scores[..., classes]` and `labels[...]`.

        With `k=1`, the scores may be predicted labels instead.
        """
        entries = Entries("Accuracy", scores=scores, labels=labels)
        xp = entries.xp
        scores, labels = entries.arrays
        if scores.shape == labels.shape and not is_float(scores) and self._k == 1:
            expect_integers(labels, "Accuracy", "the labels")
            right = scores.astype(np.int32) == labels.astype(np.int32)
        elif scores.shape[:-1] == labels.shape:
            entries.check_range(labels, scores.shape[-1], "label", "classes")
            classes = xp.arange(scores.shape[-1], dtype=np.int32).reshape((1,) * labels.ndim + (-1,))
            label = labels.astype(np.int32)[..., None]
            own = xp.take_along_axis(scores, xp.clip(label, 0, scores.shape[-1] - 1), -1)
            ahead = ~(scores <= own) | ((scores == own) & (classes < label))
            right = (ahead.sum(-1) < self._k) & ((classes == label) & (own == own)).any(-1)
        else:
            raise ValueError(
                f"Accuracy: 'scores' must be [..., classes] and 'labels' [...], but their shapes are {scores.shape} "
                f"and {labels.shape}. Give a score for each class and one integer for each entry."
            )
        return entries.pair_totals(right.astype(np.int32), xp.ones(right.shape, np.int32))

    def read(self) -> float:
        """The accuracy so far; NaN before any entry."""
        return ratio(*self._totals)


class AUC(Metric):
    """The area under the ROC curve: the share of pairs in which the positive outscores the negative.

    As in Fluid, a probability falls in bin `floor(p * thresholds)`, and a pair within one bin counts a half.

    >>> AUC().update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]).read()
    0.75
    """

    def __init__(self, thresholds: int = 4095) -> None:
        self._thresholds = expect_count(thresholds, "AUC", "'thresholds'")
        self._settings = (thresholds,)
        self._totals = np.zeros((thresholds + 1, 2), np.int64)

    def count(self, probabilities: Any, labels: Any) -> Any:
        """Each entry's cell in the histogram, `2 * bin + label`, in the form of the labels, which are 0 or 1.

        `probabilities` are those of class 1, or `[..., 2]` for both classes.
        """
        entries = Entries("AUC", probabilities=probabilities, labels=labels)
        xp = entries.xp
        scores, labels = entries.arrays
        if scores.shape not in (labels.shape, (*labels.shape, 2)):
            raise ValueError(
                f"AUC: 'probabilities' must be {labels.shape} like the labels, or have a last axis of 2 classes, but "
                f"are {scores.shape}. Give the probability of class 1."
            )
        if scores.shape != labels.shape:
            scores = scores[..., 1]
        scores = scores.astype(np.float32)
        if labels.dtype == bool:
            labels = labels.astype(np.int32)
        entries.check_range(labels, 2, "label", "classes")
        valid = (scores >= 0) & (scores <= 1) & (labels >= 0) & (labels <= 1)
        refuse(
            ~valid.all(tuple(range(1, valid.ndim))) & entries.real,
            "AUC: a probability of example {sequence} is not between 0 and 1. Pass logits through a softmax first.",
            lambda at: {"sequence": entries.owner[at]},
        )
        bins = (xp.where(valid, scores, 0) * np.float32(self._thresholds)).astype(np.int32)
        cells = xp.where(valid, 2 * bins + labels.astype(np.int32), -1)
        if entries.like is None:
            return cells
        return Ragged(cells, entries.like.offsets)

    def add(self, counts: Any) -> Self:
        """Add the result of `count` to the totals."""
        cells = self._concrete(counts).reshape(-1)
        if is_float(cells) or ((cells < 0) | (cells >= self._totals.size)).any():
            raise ValueError("AUC.add takes the result of count, on probabilities from 0 to 1 and labels 0 and 1.")
        self._totals = self._totals + np.bincount(cells, minlength=self._totals.size).reshape(-1, 2)
        return self

    def read(self) -> float:
        """The area so far; NaN until both classes have been seen."""
        negative, positive = self._totals.T.astype(np.float64)
        return ratio(positive @ (np.cumsum(negative) - negative / 2), positive.sum() * negative.sum())
