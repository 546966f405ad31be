"""How well a model did on labelled examples."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fnets.data import Dataset

_MISTAKES_KEPT = 20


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
    """A wrong answer, with the probability that the model gave it and the example's place in its file."""

    text: Any
    expected: Any
    predicted: Any
    probability: float
    origin: str


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `fnets.evaluate` returns. Print it for a table.

    Attributes:
        examples: how many were scored.
        accuracy: the share of texts whose answer is wholly right; for tags, the share of words.
        precision, recall, f1: over all answers together; for tags, over spans.
        by_label: the `Scores` of each label, or of each type of span.
        loss: the mean cross-entropy of the probabilities; None for tags.
        confusion: counts `[expected, predicted]` in the order of the model's labels, if each text has one.
        mistakes: the most confident wrong answers, worst first.
    """

    examples: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    by_label: dict[str, Scores]
    loss: float | None = None
    confusion: np.ndarray | None = None
    mistakes: list[Mistake] = dataclasses.field(default_factory=list)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the labels that occur, in which a rare one counts as much as a common one."""
        return float(np.mean([scores.f1 for scores in self.by_label.values() if scores.support] or [0]))

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold."""
        return vars(self) | {
            "macro_f1": self.macro_f1,
            "by_label": {label: scores._asdict() for label, scores in self.by_label.items()},
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "mistakes": [mistake._asdict() for mistake in self.mistakes],
        }

    def __repr__(self) -> str:
        from fnets._inference._display import report_text

        return report_text(self)

    def _repr_html_(self) -> str:
        from fnets._inference._html import report_html

        return report_html(self)


def classification_report(labels: list[str], probabilities: np.ndarray, targets: np.ndarray, data: Dataset) -> Report:
    """`targets` is a label's number for each text, or for several labels a flag for each text and label."""
    count, confusion = len(labels), None
    if targets.ndim == 1:
        answers = probabilities.argmax(1)
        confusion = np.bincount(targets * count + answers, minlength=count * count).reshape(count, count)
        counts = np.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], 1)
        wrong, confidence = answers != targets, probabilities.max(1)
        likelihoods = probabilities[np.arange(len(targets)), targets, None]
    else:
        answers = probabilities > 0.5
        counts = np.stack([(answers & targets).sum(0), answers.sum(0), targets.sum(0)], 1)
        likelihoods = np.where(targets, probabilities, np.maximum(1 - probabilities, 1e-8))
        wrong, confidence = (answers != targets).any(1), 1 - likelihoods.min(1)

    def names(answer: np.ndarray) -> Any:
        return [labels[number] for number in np.flatnonzero(answer)] if answer.ndim else labels[answer]

    worst = np.flatnonzero(wrong)[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES_KEPT]].tolist()
    return Report(
        len(targets),
        float(1 - wrong.mean()),
        *scores_of_counts(*counts.sum(0))[:3],
        by_label={label: scores_of_counts(*row) for label, row in zip(labels, counts, strict=True)},
        loss=float(-np.log(np.maximum(likelihoods, 1e-37), dtype=np.float64).sum(1).mean()),
        confusion=confusion,
        mistakes=[
            Mistake(data.texts[n], names(targets[n]), names(answers[n]), float(confidence[n]), data.origin(n))
            for n in worst
        ],
    )
