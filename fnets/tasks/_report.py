"""How well a model did on labelled examples, and how that is shown."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fnets._core import plain_json
from fnets._views import block, count_cell, format_score, format_scores, html_table, scatter, shortened, text_table
from fnets.runtime import printable
from fnets.tasks._thresholds import Curve

MISTAKES_KEPT = 20
_MOST_LABELS_IN_A_MATRIX = 20
_MISTAKES_SHOWN = 5
_CONFUSIONS_SHOWN = 10
_TARGETS_DRAWN = 6
_SCORES_HEADING = ["", "precision", "recall", "F1", "support"]


class Scores(NamedTuple):
    """Precision, recall and F1 of one label, and the number of times that it was the right answer."""

    precision: float
    recall: float
    f1: float
    support: int


def scores_of_counts(correct: int, predicted: int, expected: int) -> Scores:
    ratios = (correct / max(predicted, 1), correct / max(expected, 1), 2 * correct / max(predicted + expected, 1))
    return Scores(float(ratios[0]), float(ratios[1]), float(ratios[2]), int(expected))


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
        confusion: counts `[expected, predicted]` in the order of the model's labels, if each text has one.
        mistakes: the most confident wrong answers, worst first; for sequences, those that need the most edits.
        other_metrics: by name, the scores that have no field here. They are attributes too: for numbers, `rmse`,
            `mae`, `pearson` and `spearman`; for sequences, `error_rate` (edits for each word), `bleu` and `chrf`.
            What is undefined is None, and one that the task lacks is an AttributeError.
        by_target: those scores for each numeric target.
        points: `[examples, targets, 2]`, the expected and the predicted numbers of up to 2,000 examples.
        curves: the `Curve` of precision against recall for each label that occurs, where texts get probabilities.
        coverage: the share of texts that get an answer, if the model may abstain. `precision` is the accuracy on those.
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
        """The mean F1 of the labels that occur, in which a rare one counts as much as a common one."""
        if "macro_f1" in self.other_metrics:
            return self.other_metrics["macro_f1"]
        return float(np.mean([scores.f1 for scores in self.by_label.values() if scores.support] or [0]))

    @property
    def average_precision(self) -> float | None:
        """The mean over the labels that occur. That of one is `curves[label].average_precision`."""
        if "average_precision" in self.other_metrics:
            return self.other_metrics["average_precision"]
        if not self.curves:
            return None
        return float(np.mean([curve.average_precision for curve in self.curves.values()]))

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold. Each of the `other_metrics` has a key of its own."""
        left_out = {"other_metrics", "points", "curves"} | {
            x for x in ("by_target", "coverage") if vars(self)[x] in ({}, None)
        }
        by_label = {label: curve.average_precision for label, curve in self.curves.items()}
        ranking = {"average_precision": self.average_precision, "average_precision_by_label": by_label}
        return {name: value for name, value in vars(self).items() if name not in left_out} | {
            **plain_json({"accuracy": self.accuracy, "loss": self.loss}),
            "macro_f1": self.macro_f1 if self._scores_labels else None,
            "by_label": {label: scores._asdict() for label, scores in self.by_label.items()},
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "mistakes": [mistake._asdict() | {"text": _for_json(mistake.text)} for mistake in self.mistakes],
            **(ranking if self.curves else {}),
            **self.other_metrics,
        }

    def _headline(self) -> str:
        if not self._scores_labels:
            scores = format_scores(
                {"accuracy": self.accuracy, **self.other_metrics}
                if self.other_metrics
                else {"loss": self.loss, "accuracy": self.accuracy}
            )
        else:
            if self.confusion is not None:
                overall = f"macro F1 {self.macro_f1:.2%}"
            else:
                overall = f"F1 {self.f1:.2%}"
            scores = f"accuracy {self.accuracy:.2%}, {overall}"
        abstains = self.coverage is not None and self._scores_labels
        if abstains:
            answered = f"; {self.coverage:.2%} answered, {self.precision:.2%} of those rightly"
        else:
            answered = ""
        return f"{scores} on {self.examples:,} examples{answered}"

    def _score_rows(self, style: str) -> list[list[str]]:
        """A table with its heading and a row for each label, with a dash where the denominator is zero."""
        if self.confusion is None:
            answered = [None] * len(self.by_label)
        else:
            answered = self.confusion.sum(0).tolist()
        rows = [[*_SCORES_HEADING, "average precision"]]
        for (label, scores), answers in zip(self.by_label.items(), answered, strict=True):
            defined = (answers != 0, scores.support, scores.support or answers != 0)
            shares = (f"{x:{style}}" if known else "-" for x, known in zip(scores[:3], defined, strict=True))
            if label in self.curves:
                area = f"{self.curves[label].average_precision:{style}}"
            else:
                area = "-"
            rows.append([label, *shares, f"{scores.support:,}", area])
        if self.curves:
            return rows
        return [row[:-1] for row in rows]

    def _target_rows(self) -> list[list[str]]:
        """A table with its heading, if there are several targets."""
        rows = [
            [target, *("-" if x is None else format_score(name, x) for name, x in scores.items())]
            for target, scores in self.by_target.items()
        ]
        if len(rows) > 1:
            return [["", *self.other_metrics], *rows]
        return []

    def _matrix(self) -> list[tuple[str, list[int]]]:
        """The rows of the confusion matrix, if there is one that is small enough to show."""
        if self.confusion is None or len(self.by_label) > _MOST_LABELS_IN_A_MATRIX:
            return []
        return list(zip(self.by_label, self.confusion.tolist(), strict=True))

    def _commonest_confusions(self) -> list[list[str]]:
        """A table with its heading, for a matrix too large to show. Empty if nothing was confused."""
        if self.confusion is None or self._matrix():
            return []
        labels = list(self.by_label)
        cells = np.argwhere(self.confusion).tolist()
        wrong = sorted((-self.confusion[i, j], i, j) for i, j in cells if i != j)[:_CONFUSIONS_SHOWN]
        rows = [[labels[i], labels[j], f"{-count:,}"] for count, i, j in wrong]
        return rows and [["commonest confusions: expected", "predicted", "examples"], *rows]

    def _mistakes_title(self) -> str:
        total = round(self.examples * ((self.coverage or 1) - (self.accuracy or 0)))
        if self.mistakes[0].probability is None:
            title = "Worst mistakes"
        else:
            title = "Most confident mistakes"
        return title + (f" ({_MISTAKES_SHOWN} of {total:,})" if total > _MISTAKES_SHOWN else "")

    def __repr__(self) -> str:
        parts = [self._headline()]
        if self._scores_labels:
            parts.append(text_table(self._score_rows(".2%")))
        matrix = self._matrix()
        if matrix:
            parts.append(
                text_table([["expected \\ predicted", *self.by_label], *([name, *row] for name, row in matrix)])
            )
        parts += map(text_table, filter(None, (self._commonest_confusions(), self._target_rows())))
        if self.mistakes:
            lines = [f"{self._mistakes_title()}:"]
            for mistake in self.mistakes[:_MISTAKES_SHOWN]:
                text, expected, predicted = (f"'{printable(shortened(part))}'" for part in mistake[:3])
                if mistake.probability is None:
                    lines += [f"  {mistake.origin}: {text}", f"    predicted {predicted}", f"    expected  {expected}"]
                else:
                    lines += [
                        f"  {mistake.origin}: {predicted} ({mistake.probability:.0%}) for {expected}",
                        f"    {text}",
                    ]
            parts.append("\n".join(lines))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        heading, *scores = self._score_rows(".1%")
        parts = [html_table(heading, scores)] if self._scores_labels else []
        matrix = self._matrix()
        if matrix:
            rows = (
                [label, *(count_cell(count, sum(row), right=j == i) for j, count in enumerate(row))]
                for i, (label, row) in enumerate(matrix)
            )
            parts.append(html_table(["expected ↓, predicted →", *self.by_label], rows))
        confusions = self._commonest_confusions()
        if confusions:
            parts.append(html_table(confusions[0], confusions[1:], left=(0, 1)))
        targets = self._target_rows()
        if targets:
            parts.append(html_table(targets[0], targets[1:]))
        if self.points is not None:
            parts += (scatter(self.points[:, n], name) for n, name in enumerate(list(self.by_target)[:_TARGETS_DRAWN]))
        if self.mistakes:
            heading = [self._mistakes_title().lower(), "origin", "expected", "predicted"]
            shown = self.mistakes[:_MISTAKES_SHOWN]
            worst = [list(map(shortened, (m.text, m.origin, m.expected, m.predicted))) for m in shown]
            if shown[0].probability is not None:
                heading.append("probability")
                worst = [[*row, f"{m.probability:.0%}"] for row, m in zip(worst, shown, strict=True)]
            parts.append(html_table(heading, worst, left=range(4)))
        return block(self._headline(), *parts)
