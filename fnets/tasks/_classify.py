"""The tasks of giving a whole text one label, or any number of them."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import is_array, is_float
from fnets._examples import Dataset, columns_of, known_spellings, label_counts, mostly_distinct, with_hard_labels
from fnets.runtime import (
    ClassOutput,
    LabelForm,
    LabelOutput,
    MultilabelOutput,
    as_names,
    describe,
    show,
    show_all,
    warn_the_caller,
)
from fnets.tasks._base import LabelTask
from fnets.tasks._coverage import CoverageCurve, coverage_curve
from fnets.tasks._report import MISTAKES_KEPT, Mistake, Report, scores_of_counts
from fnets.tasks._thresholds import Curve, Goal, ThresholdSpec, curve_of, has_goal, parse_threshold, threshold_for

_TEMPERATURES = (0.02, 50)
_NOT_KNOWN = -1.0  # The target of a label that an example leaves open.
_LEAST_TO_FIT = 10  # Examples of a label, below which a threshold of its own would follow their accidents.
_LEAST_TO_ADVISE = 100  # Validation examples.
_MISSED_IN_A_ROW = 4
_CLEAR_GAIN = 0.05  # Of F1.


def _hinge(logits: jax.Array, applies: jax.Array, margin: float) -> jax.Array:
    """The squared hinge loss, which goes on as a line beyond the wrong margin, so that its slope is bounded."""
    shortfall = jnp.maximum(1 - jnp.where(applies, logits, -logits).astype(jnp.float32) / margin, 0)
    return margin * jnp.where(shortfall < 2, shortfall * shortfall, 4 * shortfall - 4)


def _expected_loss(loss: Callable[[Any], jax.Array], applies: jax.Array) -> jax.Array:
    """A loss for each label, from whether the label applies. For a soft label, `applies` is a probability."""
    if is_float(applies):
        return applies * loss(True) + (1 - applies) * loss(False)
    return loss(applies)


class Classify(LabelTask, ClassOutput):
    """One label for each example. A module returns logits `[examples, labels]`, and the scores are probabilities.

    The targets are int32 `[examples]` or, for soft labels, probabilities `[examples, labels]`. Losses take soft labels
    as they are, and accuracy counts an example's likeliest label.

    Args:
        thresholds: by label, the probability above which it is given. The answer is the likeliest label that passes
            its threshold, or else the likeliest that has none, or else None.
        min_confidence: an answer whose probability is not above this becomes None.
    """

    name = "classify"
    forms: ClassVar[tuple[LabelForm, ...]] = ("one",)
    _margin: float | None = None

    def grown(self, data: Dataset) -> Self:
        """With its thresholds and minimum confidence. If every label has a threshold, a new label gets their median."""
        task = super().grown(data)
        if len(self.thresholds) == len(self.labels):
            task.thresholds = dict.fromkeys(task.labels, statistics.median(self.thresholds.values())) | self.thresholds
        return task

    def _with_rule(self, thresholds: dict[str, float]) -> Self:
        return self._with(thresholds=thresholds, min_confidence=None)

    def with_unknown_labels(self, data: Dataset) -> Self:
        """The task with the data's unknown labels after its own. They have no scores, so they are never given."""
        names = label_counts(data)
        new = sorted(set(names).difference(self.labels, known_spellings(names, self.labels)))
        thresholds = self.thresholds
        if thresholds:
            thresholds = thresholds | dict.fromkeys(new, 1.0)
        task = self._with(thresholds=thresholds)
        LabelOutput.__init__(task, [*self.labels, *new])
        return task

    def _for_every_label(self, scores: np.ndarray) -> np.ndarray:
        return np.pad(scores, ((0, 0), (0, len(self.labels) - scores.shape[1])))

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        task = super().learn(data)
        if data.label_form == "one" and mostly_distinct(len(task.labels), len(data)):
            column = columns_of(data).label
            if column:
                question = f"Is {show(column)} the column of labels?"
            else:
                question = "Are these the right labels?"
            warn_the_caller(
                f"There are {len(task.labels):,} labels for {len(data):,} examples, too few of each to learn from or "
                f"to hold out for validation. {question}"
            )
        return task

    def targets(self, data: Dataset) -> np.ndarray:
        if data.soft_labels is not None:
            return self._probabilities(data)
        return np.array([self.label_numbers[label] for label in data.labels], np.int32)

    def hard_targets(self, data: Dataset) -> np.ndarray:
        """The targets with the likeliest labels in place of any soft ones."""
        return self.targets(with_hard_labels(data))

    def _probabilities(self, data: Dataset) -> np.ndarray:
        """float32 `[examples, labels]`: how far each label applies, or NaN where that is not known."""
        soft_labels = data.soft_labels
        if soft_labels is None:
            return self._applies(data).astype(np.float32)
        probabilities = np.zeros((len(data), len(self.labels)), np.float32)
        for example, shares in enumerate(soft_labels):
            for label, share in shares.items():
                probabilities[example, self.label_numbers[label]] = share
        return probabilities

    def strata(self, targets: np.ndarray) -> np.ndarray:
        if is_float(targets):
            return targets.argmax(1)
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
        if is_float(targets):
            return self._soft_loss(outputs, targets)
        if self._margin is None:
            loss = jnp.asarray(ops.cross_entropy(outputs, targets))
        else:
            loss = self._hinge_loss(outputs, targets[:, None] == np.arange(len(self.labels), dtype=np.int32)[None])
        if self._weights is None:
            return loss
        return loss * jnp.asarray(self._weights, loss.dtype)[targets]

    def _hinge_loss(self, outputs: jax.Array, applies: jax.Array) -> jax.Array:
        """Two labels that exclude each other need only one margin."""
        assert self._margin is not None
        if len(self.labels) == 2:
            outputs = outputs[:, 1:] - outputs[:, :1]
            applies = applies[:, 1:]
        return _expected_loss(functools.partial(_hinge, outputs, margin=self._margin), applies).sum(1)

    def _soft_loss(self, outputs: jax.Array, probabilities: jax.Array) -> jax.Array:
        """The mean of the losses that the labels would have, each by its probability."""
        if self._weights is not None:
            probabilities = probabilities * self._weights[None]
        if self._margin is None:
            return -(probabilities * jax.nn.log_softmax(outputs.astype(jnp.float32))).sum(1)
        weight = probabilities.sum(1, keepdims=True)
        return weight[:, 0] * self._hinge_loss(outputs, probabilities / jnp.where(weight > 0, weight, 1))

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        if is_float(targets):
            targets = targets.argmax(1).astype(jnp.int32)
        return {"accuracy": outputs.argmax(1).astype(jnp.int32) == targets}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs.astype(jnp.float32) / temperature)

    def _applies(self, data: Dataset) -> np.ndarray:
        """bool `[examples, labels]`."""
        return self.hard_targets(data)[:, None] == np.arange(len(self.labels))[None]

    def _governed(self, applies: np.ndarray | None) -> list[str]:
        """The labels that a shared threshold is for.

        With two labels it is for only one: the rarer in `applies`, or the second on a tie and without examples.
        """
        if len(self.labels) != 2:
            return list(self.labels)
        first, second = self.labels
        if applies is not None and applies[:, 0].sum() < applies[:, 1].sum():
            return [first]
        return [second]

    def _shared_curve(self, scores: np.ndarray, applies: np.ndarray) -> Curve:
        """The curve of one threshold, for the labels that it governs."""
        governed = self._governed(applies)
        if len(governed) == 1:
            column = self.label_numbers[governed[0]]
            return curve_of(scores[:, column], applies[:, column])
        return curve_of(scores.max(1), applies[np.arange(len(scores)), scores.argmax(1)], len(scores))

    def check_threshold(self, spec: ThresholdSpec, per_label: bool) -> None:
        """Refuse now what `with_threshold` would, whatever the examples."""
        if (not has_goal(spec) or isinstance(spec, Mapping)) and per_label:
            raise ValueError("per_label fits a threshold for each label, so it needs one goal, such as 'f1'.")
        if isinstance(spec, Mapping):
            for label in spec:
                self._known(label)

    def with_threshold(self, spec: ThresholdSpec, per_label: bool, scores: Any, data: Dataset | None) -> Self:
        """With these thresholds in place of its whole rule. Goals are fitted on the `scores` of the examples `data`."""
        applies = None
        if data is not None and has_goal(spec):
            applies = self._applies(data)

        def resolved(entry: float | str, label: str | None = None) -> float:
            goal = parse_threshold(entry)
            if not isinstance(goal, Goal):
                return goal
            assert applies is not None
            if label is None:
                return threshold_for(goal, self._shared_curve(scores, applies), "the model")
            column = self.label_numbers[label]
            return threshold_for(goal, curve_of(scores[:, column], applies[:, column]), f"the label {show(label)}")

        if isinstance(spec, Mapping):
            return self._with_rule({str(label): resolved(entry, str(label)) for label, entry in spec.items()})
        labels = self._governed(applies)
        own = {}
        if per_label and data:
            counts = label_counts(data)
            own = {label: resolved(spec, label) for label in labels if counts[label] >= _LEAST_TO_FIT}
        if len(own) == len(labels):
            return self._with_rule(own)
        shared = resolved(spec)
        return self._with_rule({label: own.get(label, shared) for label in labels})

    def advice(self, scores: np.ndarray, data: Dataset, report: Report) -> str | None:
        if len(data) < _LEAST_TO_ADVISE:
            return None
        applies = self._applies(data)
        given = {label for answer in self.decode(scores) for label in as_names(answer)}
        governed = self._governed(applies)
        found = []
        never = [x for x, own in report.by_label.items() if own.support >= _MISSED_IN_A_ROW and x not in given]
        if never:
            found.append(f"the model never predicts {show_all(never, 5)}")
        if len(governed) == 1:
            now = report.by_label[governed[0]].f1
        else:
            now = report.f1 or 0.0
        curve = self._shared_curve(scores, applies)
        if len(curve.f1) >= _LEAST_TO_FIT and curve.f1.max() >= now + _CLEAR_GAIN:
            whose = f" of {show(governed[0])}" if len(governed) == 1 else ""
            found.append(f"a fitted threshold would raise the F1{whose} from {now:.0%} to {curve.f1.max():.0%}")
        if not found:
            return None
        remedy = "threshold='f1' (--threshold f1)"
        if len(governed) > 1:
            remedy += ", perhaps with per_label=True (--per-label)"
        if never and self._weights is None:
            remedy += ", or class_weights='balanced'"
        return f"On the validation examples, {' and '.join(found)}. Try {remedy}."

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        scores = self._for_every_label(scores)
        targets = self.hard_targets(data)
        answers = self._answers(scores)
        count = len(self.labels)
        given = answers >= 0
        rows = np.arange(len(targets))
        confusion = np.bincount((targets * count + answers)[given], minlength=count * count).reshape(count, count)
        counts = np.stack([confusion.diagonal(), confusion.sum(0), np.bincount(targets, minlength=count)], 1)
        wrong = given & (answers != targets)
        report = self._report(scores, data, counts, wrong, scores[rows, answers])
        if len(self.thresholds) == count or self.min_confidence is not None:
            coverage = float(given.mean())
        else:
            coverage = None
        accuracy = float((answers == targets).mean())
        # `with_min_confidence` keeps the thresholds and replaces any earlier minimum, so the curve does too.
        curve = self._with(min_confidence=None)._coverage_curve(scores, targets)
        return dataclasses.replace(
            report, accuracy=accuracy, confusion=confusion, coverage=coverage, coverage_curve=curve
        )

    def _coverage_curve(self, scores: np.ndarray, targets: np.ndarray) -> CoverageCurve:
        answers = self._answers(scores)
        confidence = np.where(answers >= 0, scores[np.arange(len(scores)), answers], 0)
        return coverage_curve(confidence, answers == targets)

    def _report(
        self,
        scores: np.ndarray,
        data: Dataset,
        counts: np.ndarray,
        wrong: np.ndarray,
        confidence: np.ndarray,
    ) -> Report:
        """`counts[labels, 3]` has the correct, the predicted and the expected answers."""
        most_confident_first = np.argsort(-confidence[wrong], kind="stable")
        worst = np.flatnonzero(wrong)[most_confident_first[:MISTAKES_KEPT]].tolist()
        mistakes = []
        for example, answer in zip(worst, self.decode(scores[worst]), strict=True):
            expected = self._expected(data.labels[example])
            probability = float(confidence[example])
            mistakes.append(Mistake(data.texts[example], expected, answer, probability, data.origin(example)))
        curves = {}
        for label, own, applies in zip(self.labels, scores.T.copy(), self._applies(data).T.copy(), strict=True):
            if applies.any():
                curves[label] = curve_of(own, applies)
        overall = scores_of_counts(*counts.sum(0))
        return Report(
            examples=len(data),
            accuracy=float(1 - wrong.mean()),
            precision=overall.precision,
            recall=overall.recall,
            f1=overall.f1,
            by_label={label: scores_of_counts(*row) for label, row in zip(self.labels, counts, strict=True)},
            loss=self._cross_entropy(scores, self._probabilities(data)),
            curves=curves,
            mistakes=mistakes,
        )

    def _expected(self, label: Any) -> Any:
        return label

    def _distributions(self, probabilities: np.ndarray) -> np.ndarray:
        """`[examples, choices, outcomes]`. An example makes one choice among all the labels."""
        return probabilities[:, None]

    def _log_likelihoods(self, scores: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(self._distributions(scores), 1e-37), dtype=np.float64)

    def _cross_entropy(self, scores: np.ndarray, targets: np.ndarray) -> float:
        return float(-np.nansum(self._distributions(targets) * self._log_likelihoods(scores), (1, 2)).mean())

    def calibrate(self, scores: np.ndarray, data: Dataset) -> float:
        """The temperature at which these scores are likeliest. It keeps the order of each example's labels.

        So it changes an answer only by moving a probability across a threshold or the minimum confidence.
        The targets are softened by one example's worth, or a small set with no mistake would ask for certainty.
        """
        targets = self._distributions(self._probabilities(data))
        _, choices, outcomes = targets.shape
        smoothing = 1 / ((len(scores) + 1) * choices)
        targets = (1 - smoothing) * targets.astype(np.float64) + smoothing / outcomes
        logits = self._log_likelihoods(scores)
        logits -= logits.max(2, keepdims=True)
        is_known = ~np.isnan(targets).any(2)
        logits = logits[is_known]
        expected_logit = (targets[is_known] * logits).sum(1).mean()

        def loss(log_temperature: float) -> float:
            temperature = np.exp(log_temperature)
            return np.log(np.exp(logits / temperature).sum(1)).mean() - expected_logit / temperature

        low, high = np.log(_TEMPERATURES)
        for _ in range(24):
            left = (2 * low + high) / 3
            right = (low + 2 * high) / 3
            if loss(left) < loss(right):
                high = right
            else:
                low = left
        return float(np.exp((low + high) / 2))


class Multilabel(Classify, MultilabelOutput):
    """Any number of labels for each example, each with a probability of its own.

    A label that spaCy's `cats` leave open has the target -1, and counts neither in the loss nor in a report.

    Args:
        thresholds: by label, the probability above which it applies, if that is not one half.
        min_confidence: no label applies unless its probability is above this too.
    """

    name = "multilabel"
    forms = ("several", "one")

    def _applies(self, data: Dataset) -> np.ndarray:
        return self.hard_targets(data)

    def _governed(self, applies: np.ndarray | None) -> list[str]:
        return list(self.labels)

    def _where_known(self, scores: np.ndarray, data: Dataset) -> np.ndarray:
        """With 0 for each label that an example leaves open. It is then neither given nor expected."""
        if data.soft_labels is None:
            return scores
        return np.where(np.isnan(self._probabilities(data)), np.float32(0), scores)

    def with_threshold(self, spec: ThresholdSpec, per_label: bool, scores: Any, data: Dataset | None) -> Self:
        if data is not None and scores is not None:
            scores = self._where_known(scores, data)
        return super().with_threshold(spec, per_label, scores, data)

    def advice(self, scores: np.ndarray, data: Dataset, report: Report) -> str | None:
        return super().advice(self._where_known(scores, data), data, report)

    def _shared_curve(self, scores: np.ndarray, applies: np.ndarray) -> Curve:
        return curve_of(scores.ravel(), applies.ravel())

    def _expected(self, label: Any) -> list[str]:
        return sorted(as_names(label), key=self.label_numbers.__getitem__)

    def targets(self, data: Dataset) -> np.ndarray:
        if data.soft_labels is not None:
            return np.nan_to_num(self._probabilities(data), nan=_NOT_KNOWN)
        targets = np.zeros((len(data), len(self.labels)), bool)
        for example, labels in enumerate(data.labels):
            targets[example, [self.label_numbers[label] for label in as_names(labels)]] = True
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        targets = targets >= 0.5
        rarest_first = np.argsort(targets.sum(0), kind="stable")
        return np.where(targets.any(1), targets[:, rarest_first].argmax(1), -1)

    def _scale_weights(self, asked: np.ndarray | None, counts: np.ndarray, examples: int) -> np.ndarray:
        """Each label's positives are weighed against its own negatives."""
        if asked is None:
            return np.maximum(examples - counts, 1) / counts
        return asked

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        losses = _expected_loss(functools.partial(self._loss_of_each_label, outputs), targets)
        if is_float(targets):
            losses = jnp.where(targets == _NOT_KNOWN, 0, losses)
        return losses.sum(1)

    def _loss_of_each_label(self, outputs: jax.Array, applies: Any) -> jax.Array:
        if self._margin is None:
            losses = jax.nn.softplus(jnp.where(applies, -outputs, outputs).astype(jnp.float32))
        else:
            losses = _hinge(outputs, applies, self._margin)
        if self._weights is not None:  # The heavier side gets 1, or a rare label's positives would swamp the others.
            losses *= jnp.where(applies, self._weights[None], 1) / np.maximum(self._weights[None], 1)
        return losses

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        if is_float(targets):
            return {"accuracy": (((outputs > 0) == (targets >= 0.5)) | (targets == _NOT_KNOWN)).all(1)}
        return {"accuracy": ((outputs > 0) == targets).all(1)}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs.astype(jnp.float32) / temperature)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        scores = self._where_known(self._for_every_label(scores), data)
        targets = self.hard_targets(data)
        answers = scores > self._cuts
        counts = np.stack([(answers & targets).sum(0), answers.sum(0), targets.sum(0)], 1)
        likelihoods = np.where(targets, scores, np.maximum(1 - scores, 1e-8))
        return self._report(scores, data, counts, (answers != targets).any(1), 1 - likelihoods.min(1))

    def _distributions(self, probabilities: np.ndarray) -> np.ndarray:
        """An example makes a choice for each label. In float32, a probability of 1 may lack up to about 1e-8."""
        return np.stack([np.maximum(1 - probabilities, 1e-8), probabilities], 2)
