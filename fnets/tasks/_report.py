"""How well a model did on labelled examples."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fnets._core import plain_json
from fnets._views import shortened
from fnets.tasks._coverage import CoverageCurve
from fnets.tasks._report_view import ReportView
from fnets.tasks._thresholds import Curve

MISTAKES_KEPT = 20


class Scores(NamedTuple):
    """Precision, recall and F1 of one label, and the number of times that it was the right answer."""

    precision: float
    recall: float
    f1: float
    support: int


def scores_of_counts(correct: int, predicted: int, expected: int) -> Scores:
    return Scores(
        precision=float(correct / max(predicted, 1)),
        recall=float(correct / max(expected, 1)),
        f1=float(2 * correct / max(predicted + expected, 1)),
        support=int(expected),
    )


class Mistake(NamedTuple):
    """A wrong answer, with any probability that the model gave it, and the example's place in its file."""

    text: Any
    expected: Any
    predicted: Any
    probability: float | None
    origin: str


def _for_json(value: Any) -> Any:
    """An example's input. Frames are too many to list, and JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _for_json(own) for name, own in value.items()}
    if isinstance(value, np.ndarray):
        return shortened(value)
    if value != value:
        return None
    return value


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `fnets.evaluate` returns. Print it for a table. A field that the task does not fill is None or empty.

    Attributes:
        examples: how many were scored.
        accuracy: the share of texts whose answer is wholly right; for tags, the share of words.
        precision, recall, f1: over all answers together; for tags, over spans.
        by_label: the `Scores` of each label, or of each type of span.
        loss: the mean cross-entropy of the probabilities; for numbers, the mean squared error in standard deviations
            of the training targets; None for tags, sequences and pairs.
        confusion: counts `[expected, predicted]` in the order of the model's labels, if each text has one label.
            An example that gets no answer is not counted.
        mistakes: the most confident wrong answers, worst first; for sequences, those that need the most edits.
        other_metrics: by name, the scores that have no field here. They are attributes too: for numbers, `rmse`,
            `mae`, `pearson` and `spearman`; for sequences, `error_rate` (edits for each word), `bleu` and `chrf`.
            What is undefined is None, and one that the task lacks is an AttributeError.
        by_target: the `other_metrics` of each numeric target.
        points: `[examples, targets, 2]`, the expected and the predicted numbers of up to 2,000 examples.
        curves: the `Curve` of precision against recall for each label that occurs, where texts get probabilities.
        coverage: the share of texts that get an answer, if the model may abstain. `precision` is then the accuracy on
            the answered texts.
        coverage_curve: for a classifier that gives one label, the arrays `min_confidence`, `coverage` and `precision`,
            each `[points]`. Point `n` is what `model.with_min_confidence(min_confidence[n])` scores on these examples.
    """

    examples: int
    accuracy: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    by_label: dict[str, Scores] = dataclasses.field(default_factory=dict)
    loss: float | None = None
    confusion: np.ndarray | None = None
    mistakes: list[Mistake] = dataclasses.field(default_factory=list)
    other_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    by_target: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    points: np.ndarray | None = None
    curves: dict[str, Curve] = dataclasses.field(default_factory=dict)
    coverage: float | None = None
    coverage_curve: CoverageCurve | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("other_metrics", ()):
            raise AttributeError(f"This report has no score {name!r}.")
        return self.other_metrics[name]

    @property
    def _scores_labels(self) -> bool:
        """Whether `f1` sums up `by_label`, and is not just one of a task's own metrics."""
        return self.f1 is not None and "f1" not in self.other_metrics

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the labels that occur, in which a rare label counts as much as a common label."""
        if "macro_f1" in self.other_metrics:
            return self.other_metrics["macro_f1"]
        f1s = [scores.f1 for scores in self.by_label.values() if scores.support]
        if not f1s:
            return 0.0
        return float(np.mean(f1s))

    @property
    def average_precision(self) -> float | None:
        """The mean average precision of the labels that occur. For one label, see `curves[label]`."""
        if "average_precision" in self.other_metrics:
            return self.other_metrics["average_precision"]
        if not self.curves:
            return None
        return float(np.mean([curve.average_precision for curve in self.curves.values()]))

    def to_dict(self) -> dict[str, Any]:
        """The report in types that JSON can hold, without the arrays `points`, `curves` and `coverage_curve`.

        Each of the `other_metrics` has a key of its own.
        """
        fields = dict(vars(self))
        for name in ("other_metrics", "points", "curves", "coverage_curve"):
            del fields[name]
        if not self.by_target:
            del fields["by_target"]
        if self.coverage is None:
            del fields["coverage"]
        fields["accuracy"] = plain_json(self.accuracy)
        fields["loss"] = plain_json(self.loss)
        fields["macro_f1"] = self.macro_f1 if self._scores_labels else None
        fields["by_label"] = {label: scores._asdict() for label, scores in self.by_label.items()}
        if self.confusion is not None:
            fields["confusion"] = self.confusion.tolist()
        fields["mistakes"] = [mistake._asdict() | {"text": _for_json(mistake.text)} for mistake in self.mistakes]
        if self.curves:
            fields["average_precision"] = self.average_precision
            fields["average_precision_by_label"] = {
                label: curve.average_precision for label, curve in self.curves.items()
            }
        return fields | self.other_metrics

    def __repr__(self) -> str:
        return ReportView(self, self._scores_labels).text()

    def _repr_html_(self) -> str:
        return ReportView(self, self._scores_labels).html()
