"""The tasks of giving a whole text one label, or any number of them."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import as_names, describe, is_array, show, show_all
from fnets.data import Dataset, LabelForm, columns_of, mostly_distinct
from fnets.tasks._base import LabelTask
from fnets.tasks._report import Mistake, Report, scores_of_counts

_MISTAKES_KEPT = 20
_MOST_SCORES = 11  # Up to so many numbers with fractions, such as half stars, may well be meant as classes.
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_TEMPERATURES = (0.02, 50)


class Classify(LabelTask):
    """One label for each example. A module returns logits `[examples, labels]`, and the scores are probabilities."""

    name = "classify"
    methods = ("predict", "probabilities", "explain")
    forms: ClassVar[tuple[LabelForm, ...]] = ("one",)
    _answer_key = "label"

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        task = super().learn(data)
        if (
            len(task.labels) > _MOST_SCORES
            and all(map(_NUMBER.fullmatch, task.labels))
            and any("." in x for x in task.labels)
        ):
            warnings.warn(
                f"The labels are {len(task.labels):,} different numbers, each taken for a class of its own. To predict "
                "a number, give task='regress' (--task regress).",
                stacklevel=4,
            )
        elif data.label_form == "one" and mostly_distinct(len(task.labels), len(data)):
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

    def check(self, outputs: Any, examples: int) -> None:
        if not is_array(outputs) or outputs.shape != (examples, len(self.labels)):
            raise ValueError(
                f"The model must return one logit for each of the {len(self.labels)} labels "
                f"({show_all(self.labels, 10)}), "
                f"[{examples}, {len(self.labels)}] for {examples} texts, but returned {describe(outputs)}. "
                "Pool over the tokens, end with Dense(self.classes), and leave the field 'classes' None."
            )

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        loss = jnp.asarray(ops.cross_entropy(outputs, targets))
        return loss if self._weights is None else loss * jnp.asarray(self._weights, loss.dtype)[targets]

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"accuracy": outputs.argmax(1).astype(jnp.int32) == targets}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs.astype(jnp.float32) / temperature)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [self.labels[number] for number in scores.argmax(1).tolist()]

    def rest(self, scores: np.ndarray, column: int) -> np.ndarray:
        """The probability that each example does not have this label, for `Model.explain`."""
        return np.delete(scores, column, 1).sum(1)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        targets, answers, count = self.targets(data), scores.argmax(1), len(self.labels)
        confusion = np.bincount(targets * count + answers, minlength=count * count).reshape(count, count)
        counts = np.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], 1)
        likelihoods = scores[np.arange(len(targets)), targets, None]
        report = self._report(scores, data, counts, likelihoods, answers != targets, scores.max(1))
        return dataclasses.replace(report, confusion=confusion)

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
        worst = np.flatnonzero(wrong)[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES_KEPT]].tolist()
        return Report(
            len(data),
            float(1 - wrong.mean()),
            *scores_of_counts(*counts.sum(0))[:3],
            by_label={label: scores_of_counts(*row) for label, row in zip(self.labels, counts, strict=True)},
            loss=float(-np.log(np.maximum(likelihoods, 1e-37), dtype=np.float64).sum(1).mean()),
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
        """The temperature at which these scores are likeliest. It changes no answer, only its probability.

        The targets are softened by one example's worth, or a small set with no mistake would ask for certainty.
        """
        targets, (low, high) = self.targets(data), np.log(_TEMPERATURES)
        for _ in range(24):
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            losses = [self._surprise(scores, targets, np.exp(at), 1 / (len(scores) + 1)) for at in (left, right)]
            low, high = (low, right) if losses[0] < losses[1] else (left, high)
        return float(np.exp((low + high) / 2))

    def records(self, values: Sequence[Any], scores: np.ndarray) -> list[dict[str, Any]]:
        return [
            {self._answer_key: answer, "probabilities": dict(zip(self.labels, row, strict=True))}
            for answer, row in zip(self.decode(scores), scores.tolist(), strict=True)
        ]

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [record["label"]]

    def headings(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels)]

    def cells(self, record: dict[str, Any]) -> list[str]:
        return ["|".join(self.fields(record)), *(f"{p:.6g}" for p in record["probabilities"].values())]


class Multilabel(Classify):
    """Any number of labels for each example, each with a probability of its own. Those above one half apply."""

    name = "multilabel"
    forms = ("several", "one")
    _answer_key = "labels"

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
        losses = jax.nn.softplus(jnp.where(targets, -outputs, outputs).astype(jnp.float32))
        if self._weights is not None:  # The heavier side gets 1, or a rare label's positives would swamp the others.
            losses *= jnp.where(targets, self._weights[None], 1) / np.maximum(self._weights[None], 1)
        return losses.sum(1)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"accuracy": ((outputs > 0) == targets).all(1)}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs.astype(jnp.float32) / temperature)

    def decode(self, scores: np.ndarray) -> list[Any]:
        return [[self.labels[number] for number in np.flatnonzero(row).tolist()] for row in scores > 0.5]

    def rest(self, scores: np.ndarray, column: int) -> np.ndarray:
        return np.maximum(1 - scores[:, column], 1e-8)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        targets, answers = self.targets(data), scores > 0.5
        counts = np.stack([(answers & targets).sum(0), answers.sum(0), targets.sum(0)], 1)
        likelihoods = np.where(targets, scores, np.maximum(1 - scores, 1e-8))
        return self._report(scores, data, counts, likelihoods, (answers != targets).any(1), 1 - likelihoods.min(1))

    def _surprise(self, scores: np.ndarray, targets: np.ndarray, temperature: float, doubt: float) -> float:
        either = np.stack([np.maximum(1 - scores, 1e-8).ravel(), scores.ravel()], 1)
        return super()._surprise(either, targets.ravel().astype(int), temperature, doubt / scores.shape[1])

    def fields(self, record: dict[str, Any]) -> list[str]:
        return record["labels"]
