"""From probabilities to one label, or to any number of labels, by thresholds."""

import copy
import itertools
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from fnets.runtime.calling import as_names, expect_count
from fnets.runtime.messages import show, show_all
from fnets.runtime.outputs.base import LabelForm, LabelOutput

_NO_AND_YES = (
    ("0", "1"),
    ("-1", "1"),
    ("0.0", "1.0"),
    ("false", "true"),
    ("no", "yes"),
    ("neg", "pos"),
    ("negative", "positive"),
    ("irrelevant", "relevant"),
    ("label_0", "label_1"),
)


def positive_label(labels: Sequence[str]) -> str | None:
    """The label that means yes, among two such as "no" and "yes". None if their names do not tell."""
    if len(labels) != 2:
        return None
    for negative, positive in itertools.permutations(labels):
        if (negative.lower(), positive.lower()) in _NO_AND_YES:
            return positive
        if re.fullmatch(f"(not|non|no)[ _-]?{re.escape(positive)}", negative, re.IGNORECASE):
            return positive
    return None


def _as_confidence(least: Any) -> float:
    if not isinstance(least, numbers.Real) or not 0 <= float(least) <= 1:
        raise ValueError(f"The minimum confidence must be a probability from 0 to 1, but got {show(least)}.")
    return float(least)


class ClassOutput(LabelOutput):
    """One label for each example, from probabilities `[examples, labels]`. `fnets.tasks.Classify` has the arguments."""

    name = "classify"
    label_form: ClassVar[LabelForm] = "one"
    methods = ("predict", "probabilities", "explain", "top_k", "with_threshold", "with_min_confidence")
    _answer_key = "label"
    _default_threshold = np.nan
    _top: int | None = None

    def __init__(
        self, labels: Sequence[str], thresholds: Mapping[str, float] | None = None, min_confidence: float | None = None
    ) -> None:
        super().__init__(labels)
        self.min_confidence = None if min_confidence is None else _as_confidence(min_confidence)
        self.thresholds = {self._known(label): float(value) for label, value in (thresholds or {}).items()}

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.thresholds:
            options["thresholds"] = self.thresholds
        if self.min_confidence is not None:
            options["min_confidence"] = self.min_confidence
        return options

    def _known(self, label: Any) -> str:
        if str(label) not in self.label_numbers:
            raise ValueError(f"A threshold is for {show(label)}, but the labels are {show_all(self.labels, 10)}.")
        return str(label)

    def _with(self, **attributes: Any) -> Self:
        task = copy.copy(self)
        vars(task).update(attributes)
        return task

    def with_min_confidence(self, least: float) -> Self:
        """A copy that withholds a label whose probability is not above `least`, and gives no label in its place."""
        return self._with(min_confidence=_as_confidence(least))

    @property
    def _cuts(self) -> np.ndarray:
        """`[1, labels]`: each label's threshold. Where labels exclude each other, one without a threshold has NaN."""
        return np.array([[self.thresholds.get(label, self._default_threshold) for label in self.labels]])

    def _answers(self, scores: np.ndarray) -> np.ndarray:
        """The number of each example's label, or -1."""
        answers = scores.argmax(1)
        if self.thresholds:
            # A label above its threshold beats a label without a threshold. A label below its threshold is never given.
            cuts = self._cuts
            priorities = np.where(np.isnan(cuts), scores, -1)
            priorities = np.where(scores > cuts, scores + np.float64(2), priorities)
            answers = np.where(priorities.max(1) < 0, -1, priorities.argmax(1))
        if self.min_confidence is None:
            return answers
        confidences = scores[np.arange(len(scores)), answers]
        return np.where(confidences > np.float64(self.min_confidence), answers, -1)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [self.labels[number] if number >= 0 else None for number in self._answers(scores).tolist()]

    def top_k(self, scores: np.ndarray, k: int) -> list[list[tuple[str, float]]]:
        """Each example's `k` likeliest labels with their probabilities, whatever the thresholds."""
        best = np.argsort(-scores, 1, kind="stable")[:, : expect_count(k, "top_k", "k")]
        rows = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        return [[(self.labels[number], p) for number, p in zip(*row, strict=True)] for row in rows]

    def with_top(self, k: int) -> Self:
        """For `fnets predict`: the task whose records list so many labels."""
        return self._with(_top=expect_count(k, "--top", "the number of labels"))

    def complement(self, scores: np.ndarray, column: int) -> np.ndarray:
        """The probability that each example does not have this label, for `Model.explain`."""
        return np.delete(scores, column, 1).sum(1)

    def records(self, values: Sequence[Any], scores: np.ndarray) -> list[dict[str, Any]]:
        records = [
            {self._answer_key: answer, "probabilities": dict(zip(self.labels, row, strict=True))}
            for answer, row in zip(self.decode(scores), scores.tolist(), strict=True)
        ]
        if self._top:
            for record, best in zip(records, self.top_k(scores, self._top), strict=True):
                record["top"] = [label for label, _ in best]
        return records

    def _labels_in(self, record: dict[str, Any]) -> tuple[str, ...]:
        return as_names(record[self._answer_key] or ())

    def fields(self, record: dict[str, Any]) -> list[str]:
        if "top" in record:
            return list(record["top"])
        return list(self._labels_in(record))

    def headings(self) -> list[str]:
        headings = ["label", *(f"p({label})" for label in self.labels)]
        if self._top:
            headings.append("top")
        return headings

    def cells(self, record: dict[str, Any]) -> list[str]:
        cells = ["|".join(self._labels_in(record))]
        cells += [f"{p:.6g}" for p in record["probabilities"].values()]
        if self._top:
            cells.append("|".join(record["top"]))
        return cells


class MultilabelOutput(ClassOutput):
    """Each label whose probability is above its threshold, which by default is one half."""

    name = "multilabel"
    label_form = "several"
    _answer_key = "labels"
    _default_threshold = 0.5

    @property
    def _cuts(self) -> np.ndarray:
        return np.maximum(super()._cuts, self.min_confidence or 0.0)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [[self.labels[number] for number in np.flatnonzero(row).tolist()] for row in scores > self._cuts]

    def complement(self, scores: np.ndarray, column: int) -> np.ndarray:
        return np.maximum(1 - scores[:, column], 1e-8)
