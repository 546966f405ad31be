"""The tasks of giving a whole text one label, or any number of them."""

import copy
import dataclasses
import numbers
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import as_names, describe, expect_count, is_array, show, show_all
from fnets.data import Dataset, LabelForm, columns_of, known_spellings, label_counts, mostly_distinct
from fnets.tasks._base import LabelTask
from fnets.tasks._report import MISTAKES_KEPT, Mistake, Report, scores_of_counts
from fnets.tasks._thresholds import Curve, Goal, ThresholdSpec, curve_of, has_goal, parse_threshold, threshold_for

_TEMPERATURES = (0.02, 50)
_LEAST_TO_FIT = 10  # Examples of a label, below which a threshold of its own would follow their accidents.
_LEAST_TO_ADVISE = 100  # Validation examples.
_MISSED_IN_A_ROW = 4
_CLEAR_GAIN = 0.05  # Of F1.


def _hinge(logits: jax.Array, applies: jax.Array, margin: float) -> jax.Array:
    """The squared hinge loss, which goes on as a line beyond the wrong margin, so that its slope is bounded."""
    shortfall = jnp.maximum(1 - jnp.where(applies, logits, -logits).astype(jnp.float32) / margin, 0)
    return margin * jnp.where(shortfall < 2, shortfall * shortfall, 4 * shortfall - 4)


def _as_confidence(least: Any) -> float:
    if not isinstance(least, numbers.Real) or not 0 <= float(least) <= 1:
        raise ValueError(f"The least confidence must be a probability from 0 to 1, but got {show(least)}.")
    return float(least)


class Classify(LabelTask):
    """One label for each example. A module returns logits `[examples, labels]`, and the scores are probabilities.

    Args:
        thresholds: by label, the probability above which it is given. The answer is the likeliest label that passes
            its threshold, or else the likeliest that has none, or else None.
        min_confidence: an answer whose probability is not above this becomes None.
    """

    name = "classify"
    methods = ("predict", "probabilities", "explain", "top_k", "with_threshold", "with_min_confidence")
    forms: ClassVar[tuple[LabelForm, ...]] = ("one",)
    _answer_key = "label"
    _default_threshold = np.nan
    _margin: float | None = None
    _top: int | None = None

    def __init__(
        self, labels: Sequence[str], thresholds: Mapping[str, float] | None = None, min_confidence: float | None = None
    ) -> None:
        super().__init__(labels)
        self.min_confidence = None if min_confidence is None else _as_confidence(min_confidence)
        self.thresholds = {self._known(label): float(value) for label, value in (thresholds or {}).items()}

    @property
    def options(self) -> dict[str, Any]:
        least = {} if self.min_confidence is None else {"min_confidence": self.min_confidence}
        return ({"thresholds": self.thresholds} if self.thresholds else {}) | least

    def _known(self, label: Any) -> str:
        if str(label) not in self._numbers:
            raise ValueError(f"A threshold is for {show(label)}, but the labels are {show_all(self.labels, 10)}.")
        return str(label)

    def _with(self, **attributes: Any) -> Self:
        task = copy.copy(self)
        vars(task).update(attributes)
        return task

    def grown(self, data: Dataset) -> Self:
        """With its thresholds and least confidence. If every label has a threshold, a new label gets their median."""
        task = super().grown(data)
        if len(self.thresholds) == len(self.labels):
            task.thresholds = dict.fromkeys(task.labels, statistics.median(self.thresholds.values())) | self.thresholds
        return task

    def _with_rule(self, thresholds: dict[str, float]) -> Self:
        return self._with(thresholds=thresholds, min_confidence=None)

    def with_unknown_labels(self, data: Dataset) -> Self:
        """With those labels after its own. They have no scores, so they are never given."""
        names = label_counts(data)
        new = sorted(set(names).difference(self.labels, known_spellings(names, self.labels)))
        task = self._with(thresholds=self.thresholds and self.thresholds | dict.fromkeys(new, 1.0))
        LabelTask.__init__(task, [*self.labels, *new])
        return task

    def _for_every_label(self, scores: np.ndarray) -> np.ndarray:
        return np.pad(scores, ((0, 0), (0, len(self.labels) - scores.shape[1])))

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        task = super().learn(data)
        if data.label_form == "one" and mostly_distinct(len(task.labels), len(data)):
            column = columns_of(data).label
            warnings.warn(
                f"There are {len(task.labels):,} labels for {len(data):,} examples, too few of each to learn from or "
                "to hold out for validation. "
                + (f"Is {show(column)} the column of labels?" if column else "Are these the right labels?"),
                stacklevel=4,
            )
        return task

    def targets(self, data: Dataset) -> np.ndarray:
        return np.array([self._numbers[label] for label in data.labels], np.int32)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def check_outputs(self, outputs: Any, examples: int) -> None:
        if not is_array(outputs) or outputs.shape != (examples, len(self.labels)):
            raise ValueError(
                f"The model must return one logit for each of the {len(self.labels)} labels "
                f"({show_all(self.labels, 10)}), "
                f"[{examples}, {len(self.labels)}] for {examples} texts, but returned {describe(outputs)}. "
                "Pool over the tokens, end with Dense(self.classes), and leave the field 'classes' None."
            )

    def with_hinge_loss(self, margin: float) -> Self:
        """The task with a linear SVM's loss, for each label against the rest. It is 0 for a logit of ±`margin`."""
        return self._with(_margin=margin)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        if self._margin is None:
            loss = jnp.asarray(ops.cross_entropy(outputs, targets))
        elif len(self.labels) == 2:
            loss = _hinge(outputs[:, 1] - outputs[:, 0], targets == 1, self._margin)
        else:
            is_right = targets[:, None] == np.arange(len(self.labels), dtype=np.int32)[None]
            loss = _hinge(outputs, is_right, self._margin).sum(1)
        return loss if self._weights is None else loss * jnp.asarray(self._weights, loss.dtype)[targets]

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"accuracy": outputs.argmax(1).astype(jnp.int32) == targets}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs.astype(jnp.float32) / temperature)

    @property
    def _cuts(self) -> np.ndarray:
        """`[1, labels]`."""
        return np.array([[self.thresholds.get(label, self._default_threshold) for label in self.labels]])

    def _answers(self, scores: np.ndarray) -> np.ndarray:
        """The number of each example's label, or -1."""
        answers = scores.argmax(1)
        if self.thresholds:
            merits = np.where(scores > self._cuts, scores + np.float64(2), np.where(np.isnan(self._cuts), scores, -1))
            answers = np.where(merits.max(1) < 0, -1, merits.argmax(1))
        if self.min_confidence is None:
            return answers
        return np.where(scores[np.arange(len(scores)), answers] > np.float64(self.min_confidence), answers, -1)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [self.labels[number] if number >= 0 else None for number in self._answers(scores).tolist()]

    def top_k(self, scores: np.ndarray, k: int) -> list[list[tuple[str, float]]]:
        """Each example's `k` likeliest labels with their probabilities, whatever the thresholds."""
        best = np.argsort(-scores, 1, kind="stable")[:, : expect_count(k, "top_k", "k")]
        rows = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        return [[(self.labels[number], p) for number, p in zip(*row, strict=True)] for row in rows]

    def _with_top(self, k: int) -> Self:
        """For `fnets predict`: the task whose records list so many labels."""
        return self._with(_top=expect_count(k, "--top", "the number of labels"))

    def _applies(self, data: Dataset) -> np.ndarray:
        """bool `[examples, labels]`."""
        return self.targets(data)[:, None] == np.arange(len(self.labels))[None]

    def _governed(self, applies: np.ndarray | None) -> list[str]:
        """The labels that one threshold is for. Of two that exclude each other it is the second, or the rarer."""
        if len(self.labels) != 2:
            return list(self.labels)
        return [self.labels[1 if applies is None else 1 - int(applies.sum(0)[::-1].argmin())]]

    def _shared_curve(self, scores: np.ndarray, applies: np.ndarray) -> Curve:
        """That of one threshold for the labels that it governs."""
        if len(governed := self._governed(applies)) == 1:
            return curve_of(scores[:, self._numbers[governed[0]]], applies[:, self._numbers[governed[0]]])
        return curve_of(scores.max(1), applies[np.arange(len(scores)), scores.argmax(1)], len(scores))

    def _check_threshold(self, spec: ThresholdSpec, per_label: bool) -> None:
        """Refuse now what `with_threshold` would, whatever the examples."""
        if (not has_goal(spec) or isinstance(spec, Mapping)) and per_label:
            raise ValueError("per_label fits a threshold for each label, so it needs one goal, such as 'f1'.")
        for label in spec if isinstance(spec, Mapping) else ():
            self._known(label)

    def _with_threshold(self, spec: ThresholdSpec, per_label: bool, scores: Any, data: Dataset | None) -> Self:
        """With these thresholds in place of its whole rule. Goals are fitted on the `scores` of the examples `data`."""
        applies = self._applies(data) if data is not None and has_goal(spec) else None

        def resolved(entry: float | str, label: str | None = None) -> float:
            if not isinstance(goal := parse_threshold(entry), Goal):
                return goal
            assert applies is not None
            if label is None:
                return threshold_for(goal, self._shared_curve(scores, applies), "the model")
            column = self._numbers[label]
            return threshold_for(goal, curve_of(scores[:, column], applies[:, column]), f"the label {show(label)}")

        if isinstance(spec, Mapping):
            return self._with_rule({str(label): resolved(entry, str(label)) for label, entry in spec.items()})
        labels, counts = self._governed(applies), label_counts(data) if per_label and data else {}
        own = {label: resolved(spec, label) for label in labels if counts.get(label, 0) >= _LEAST_TO_FIT}
        shared = resolved(spec) if len(own) < len(labels) else 0.0
        return self._with_rule({label: own.get(label, shared) for label in labels})

    def with_min_confidence(self, least: float) -> Self:
        """The task that withholds any label whose probability is not above this, and gives no other for it."""
        return self._with(min_confidence=_as_confidence(least))

    def advice(self, scores: np.ndarray, data: Dataset, report: Report) -> str | None:
        if len(data) < _LEAST_TO_ADVISE:
            return None
        applies, given = self._applies(data), {label for answer in self.decode(scores) for label in as_names(answer)}
        governed, found = self._governed(applies), []
        never = [x for x, own in report.by_label.items() if own.support >= _MISSED_IN_A_ROW and x not in given]
        if never:
            found.append(f"the model never predicts {show_all(never, 5)}")
        now = report.by_label[governed[0]].f1 if len(governed) == 1 else report.f1 or 0.0
        curve = self._shared_curve(scores, applies)
        if len(curve.f1) >= _LEAST_TO_FIT and curve.f1.max() >= now + _CLEAR_GAIN:
            whose = f" of {show(governed[0])}" if len(governed) == 1 else ""
            found.append(f"a fitted threshold would raise the F1{whose} from {now:.0%} to {curve.f1.max():.0%}")
        if not found:
            return None
        remedy = "threshold='f1' (--threshold f1)"
        if len(governed) > 1:
            remedy += ", perhaps with per_label=True (--per-label)"
        weights = ", or class_weights='balanced'" if never and self._weights is None else ""
        return f"On the validation examples, {' and '.join(found)}. Try {remedy}{weights}."

    def _complement(self, scores: np.ndarray, column: int) -> np.ndarray:
        """The probability that each example does not have this label, for `Model.explain`."""
        return np.delete(scores, column, 1).sum(1)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        scores = self._for_every_label(scores)
        targets, answers, count = self.targets(data), self._answers(scores), len(self.labels)
        given, rows = answers >= 0, np.arange(len(targets))
        confusion = np.bincount((targets * count + answers)[given], minlength=count * count).reshape(count, count)
        counts = np.stack([confusion.diagonal(), confusion.sum(0), np.bincount(targets, minlength=count)], 1)
        wrong = given & (answers != targets)
        report = self._report(scores, data, counts, scores[rows, targets, None], wrong, scores[rows, answers])
        coverage = float(given.mean()) if len(self.thresholds) == count or self.min_confidence is not None else None
        accuracy = float((answers == targets).mean())
        return dataclasses.replace(report, accuracy=accuracy, confusion=confusion, coverage=coverage)

    def _report(
        self,
        scores: np.ndarray,
        data: Dataset,
        counts: np.ndarray,
        likelihoods: np.ndarray,
        wrong: np.ndarray,
        confidence: np.ndarray,
    ) -> Report:
        """`counts[labels, 3]` has the correct, the predicted and the expected answers."""
        worst = np.flatnonzero(wrong)[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES_KEPT]].tolist()
        return Report(
            len(data),
            float(1 - wrong.mean()),
            *scores_of_counts(*counts.sum(0))[:3],
            by_label={label: scores_of_counts(*row) for label, row in zip(self.labels, counts, strict=True)},
            loss=float(-np.log(np.maximum(likelihoods, 1e-37), dtype=np.float64).sum(1).mean()),
            curves={
                label: curve_of(own, applies)
                for label, own, applies in zip(self.labels, scores.T.copy(), self._applies(data).T.copy(), strict=True)
                if applies.any()
            },
            mistakes=[
                Mistake(data.texts[n], self._expected(data.labels[n]), answer, float(confidence[n]), data.origin(n))
                for n, answer in zip(worst, self.decode(scores[worst]), strict=True)
            ],
        )

    def _expected(self, label: Any) -> Any:
        return label

    def _surprise(self, scores: np.ndarray, targets: np.ndarray, temperature: float, doubt: float) -> float:
        logits = np.log(np.maximum(scores, 1e-37), dtype=np.float64) / temperature
        logits -= logits.max(1, keepdims=True)
        logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        return -((1 - doubt) * logs[np.arange(len(targets)), targets] + doubt * logs.mean(1)).mean()

    def calibrate(self, scores: np.ndarray, data: Dataset) -> float:
        """The temperature at which these scores are likeliest. It keeps the order of each example's labels.

        So it changes an answer only by moving a probability across a threshold or the least confidence.
        The targets are softened by one example's worth, or a small set with no mistake would ask for certainty.
        """
        targets, (low, high) = self.targets(data), np.log(_TEMPERATURES)
        for _ in range(24):
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            losses = [self._surprise(scores, targets, np.exp(at), 1 / (len(scores) + 1)) for at in (left, right)]
            low, high = (low, right) if losses[0] < losses[1] else (left, high)
        return float(np.exp((low + high) / 2))

    def records(self, values: Sequence[Any], scores: np.ndarray) -> list[dict[str, Any]]:
        records = [
            {self._answer_key: answer, "probabilities": dict(zip(self.labels, row, strict=True))}
            for answer, row in zip(self.decode(scores), scores.tolist(), strict=True)
        ]
        for record, best in zip(records, self.top_k(scores, self._top) if self._top else (), strict=False):
            record["top"] = [label for label, _ in best]
        return records

    def fields(self, record: dict[str, Any]) -> list[str]:
        return list(as_names(record.get("top", record[self._answer_key] or ())))

    def headings(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels), *(["top"] if self._top else [])]

    def cells(self, record: dict[str, Any]) -> list[str]:
        answer, top = as_names(record[self._answer_key] or ()), ["|".join(record["top"])] if self._top else []
        return ["|".join(answer), *(f"{p:.6g}" for p in record["probabilities"].values()), *top]


class Multilabel(Classify):
    """Any number of labels for each example, each with a probability of its own.

    Args:
        thresholds: by label, the probability above which it applies, if that is not one half.
        min_confidence: no label applies unless its probability is above this too.
    """

    name = "multilabel"
    forms = ("several", "one")
    _answer_key = "labels"
    _default_threshold = 0.5

    @property
    def _cuts(self) -> np.ndarray:
        return np.maximum(super()._cuts, self.min_confidence or 0.0)

    def _applies(self, data: Dataset) -> np.ndarray:
        return self.targets(data)

    def _governed(self, applies: np.ndarray | None) -> list[str]:
        return list(self.labels)

    def _shared_curve(self, scores: np.ndarray, applies: np.ndarray) -> Curve:
        return curve_of(scores.ravel(), applies.ravel())

    def _expected(self, label: Any) -> list[str]:
        return sorted(as_names(label), key=self._numbers.__getitem__)

    def targets(self, data: Dataset) -> np.ndarray:
        targets = np.zeros((len(data), len(self.labels)), bool)
        for example, labels in enumerate(data.labels):
            targets[example, [self._numbers[label] for label in as_names(labels)]] = True
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        rarest_first = np.argsort(targets.sum(0), kind="stable")
        return np.where(targets.any(1), targets[:, rarest_first].argmax(1), -1)

    def _scale_weights(self, asked: np.ndarray | None, counts: np.ndarray, examples: int) -> np.ndarray:
        """Each label's positives are weighed against its own negatives."""
        return np.maximum(examples - counts, 1) / counts if asked is None else asked

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        if self._margin is None:
            losses = jax.nn.softplus(jnp.where(targets, -outputs, outputs).astype(jnp.float32))
        else:
            losses = _hinge(outputs, targets, self._margin)
        if self._weights is not None:  # The heavier side gets 1, or a rare label's positives would swamp the others.
            losses *= jnp.where(targets, self._weights[None], 1) / np.maximum(self._weights[None], 1)
        return losses.sum(1)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"accuracy": ((outputs > 0) == targets).all(1)}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs.astype(jnp.float32) / temperature)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [[self.labels[number] for number in np.flatnonzero(row).tolist()] for row in scores > self._cuts]

    def _complement(self, scores: np.ndarray, column: int) -> np.ndarray:
        return np.maximum(1 - scores[:, column], 1e-8)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        scores = self._for_every_label(scores)
        targets, answers = self.targets(data), scores > self._cuts
        counts = np.stack([(answers & targets).sum(0), answers.sum(0), targets.sum(0)], 1)
        likelihoods = np.where(targets, scores, np.maximum(1 - scores, 1e-8))
        return self._report(scores, data, counts, likelihoods, (answers != targets).any(1), 1 - likelihoods.min(1))

    def _surprise(self, scores: np.ndarray, targets: np.ndarray, temperature: float, doubt: float) -> float:
        either = np.stack([np.maximum(1 - scores, 1e-8).ravel(), scores.ravel()], 1)
        return super()._surprise(either, targets.ravel().astype(int), temperature, doubt / scores.shape[1])
