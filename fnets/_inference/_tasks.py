"""What differs between the kinds of labels: the targets, the loss, the decoding and the report."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._inference._report import Report, classification_report
from fnets._inputs import describe, is_array
from fnets._messages import show, show_all
from fnets.data import Dataset


class Task:
    """`outputs` are what a module returns, and `scores` what `finish` makes of those."""

    name: str

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        self._numbers = {label: number for number, label in enumerate(labels)}

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments besides the labels, as JSON can hold them."""
        return {}

    @classmethod
    def count_labels(cls, data: Dataset) -> collections.Counter[str]:
        return collections.Counter(data.labels)

    @classmethod
    def learn(cls, data: Dataset) -> "Task":
        labels = sorted(cls.count_labels(data), key=_natural)
        if len(labels) < 2:
            raise ValueError(
                "The training data has only "
                f"{f'one label, {show(labels[0])}' if labels else 'examples with no label'}. "
                "A model needs examples of at least two; check that the label column is the right one."
            )
        return cls(labels)

    def number(self, label: str, data: Dataset, example: int) -> int:
        if label not in self._numbers:
            raise ValueError(
                f"The label {show(label)} at {data.origin(example)} is not among those of the training data: "
                f"{show_all(self.labels, 10)}. Correct it, remove the example, or train on examples of it."
            )
        return self._numbers[label]

    def inputs(self, texts: Iterable[Any]) -> Iterable[Any]:
        """The texts in the form that the tokenizer is to get. Words are joined, as `read` joins them."""
        return list(map(_joined, texts)) if type(texts) is list else map(_joined, texts)

    def targets(self, data: Dataset) -> Any:
        """The labels as numbers, with one entry for each example."""
        raise NotImplementedError

    def expected(self, data: Dataset) -> Any:
        """The targets that `report` needs, for examples that are scored and not trained on."""
        return self.targets(data)

    def strata(self, targets: Any) -> np.ndarray:
        """A group for each example. A validation split takes the same share of each."""
        raise NotImplementedError

    def check(self, outputs: Any, examples: int) -> None:
        """Refuse a module's outputs if they do not suit the task."""
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Any, weights: np.ndarray | None) -> Any:
        """One entry for each example, or a Ragged with one for each token. `weights` has one for each label."""
        raise NotImplementedError

    def hits(self, outputs: Any, targets: Any) -> Any:
        """Whether each answer is right, for the accuracy during training."""
        raise NotImplementedError

    def finish(self, outputs: Any, temperature: jax.Array) -> Any:
        """The last step of the exported function."""
        raise NotImplementedError

    def no_scores(self) -> Any:
        """The scores of no texts."""
        raise NotImplementedError

    def decode(self, scores: Any) -> list[Any]:
        raise NotImplementedError

    def report(self, scores: Any, targets: Any, data: Dataset) -> Report:
        raise NotImplementedError

    def calibrate(self, scores: Any, targets: Any) -> float:
        """The temperature for these held-out scores. It changes no answer, only its probability."""
        return 1.0


class Classify(Task):
    """One label for each text."""

    name = "classify"

    def targets(self, data: Dataset) -> Any:
        return np.array([self.number(label, data, n) for n, label in enumerate(data.labels)], np.int32)

    def strata(self, targets: Any) -> np.ndarray:
        return targets

    def check(self, outputs: Any, examples: int) -> None:
        if not is_array(outputs) or outputs.shape != (examples, len(self.labels)):
            raise ValueError(
                f"The model must return one logit for each of the {len(self.labels)} labels "
                f"({show_all(self.labels, 10)}), "
                f"[{examples}, {len(self.labels)}] for {examples} texts, but returned {describe(outputs)}. "
                "Pool over the tokens, end with Dense(self.classes), and leave the field 'classes' None."
            )

    def loss(self, outputs: Any, targets: Any, weights: np.ndarray | None) -> Any:
        loss = ops.cross_entropy(outputs, targets)
        return loss if weights is None else loss * jnp.asarray(weights, loss.dtype)[targets]

    def hits(self, outputs: Any, targets: Any) -> Any:
        return outputs.argmax(1).astype(jnp.int32) == targets

    def finish(self, outputs: Any, temperature: jax.Array) -> Any:
        return jax.nn.softmax(outputs.astype(jnp.float32) / temperature)

    def no_scores(self) -> Any:
        return np.zeros((0, len(self.labels)), np.float32)

    def decode(self, scores: Any) -> list[Any]:
        return [self.labels[number] for number in scores.argmax(1).tolist()]

    def report(self, scores: Any, targets: Any, data: Dataset) -> Report:
        return classification_report(self.labels, scores, targets, data)

    def _surprise(self, scores: np.ndarray, targets: np.ndarray, temperature: float, doubt: float) -> float:
        logits = np.log(np.maximum(scores, 1e-37), dtype=np.float64) / temperature
        logits -= logits.max(1, keepdims=True)
        logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        return -((1 - doubt) * logs[np.arange(len(targets)), targets] + doubt * logs.mean(1)).mean()

    def calibrate(self, scores: Any, targets: Any) -> float:
        """The temperature at which these scores are likeliest.

        The targets are softened by one example's worth, or a small set with no mistake would ask for certainty.
        """
        low, high = np.log(0.02), np.log(50)
        for _ in range(24):
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            losses = [self._surprise(scores, targets, np.exp(at), 1 / (len(scores) + 1)) for at in (left, right)]
            low, high = (low, right) if losses[0] < losses[1] else (left, high)
        return float(np.exp((low + high) / 2))


class Multilabel(Classify):
    """Any number of labels for each text, each with a probability of its own."""

    name = "multilabel"

    @classmethod
    def count_labels(cls, data: Dataset) -> collections.Counter[str]:
        return collections.Counter(label for labels in data.labels for label in labels)

    def targets(self, data: Dataset) -> Any:
        targets = np.zeros((len(data), len(self.labels)), bool)
        for example, labels in enumerate(data.labels):
            own = [labels] if isinstance(labels, str) else labels
            targets[example, [self.number(label, data, example) for label in own]] = True
        return targets

    def strata(self, targets: Any) -> np.ndarray:
        rarest_first = np.argsort(targets.sum(0), kind="stable")
        return np.where(targets.any(1), targets[:, rarest_first].argmax(1), -1)

    def loss(self, outputs: Any, targets: Any, weights: np.ndarray | None) -> Any:
        losses = jax.nn.softplus(jnp.where(targets, -outputs, outputs).astype(jnp.float32))
        return (losses if weights is None else jnp.where(targets, losses * weights[None], losses)).sum(1)

    def hits(self, outputs: Any, targets: Any) -> Any:
        return ((outputs > 0) == targets).all(1)

    def finish(self, outputs: Any, temperature: jax.Array) -> Any:
        return jax.nn.sigmoid(outputs.astype(jnp.float32) / temperature)

    def decode(self, scores: Any) -> list[Any]:
        return [[self.labels[number] for number in np.flatnonzero(row)] for row in scores > 0.5]

    def _surprise(self, scores: np.ndarray, targets: np.ndarray, temperature: float, doubt: float) -> float:
        either = np.stack([np.maximum(1 - scores, 1e-8).ravel(), scores.ravel()], 1)
        return super()._surprise(either, targets.ravel().astype(int), temperature, doubt / scores.shape[1])


class Embed(Task):
    """No labels, but a vector for each text. Nothing is trained for it: it comes with a pretrained encoder."""

    name = "embed"

    def __init__(self, labels: Sequence[str], width: int) -> None:
        super().__init__(labels)
        self.width = width

    @property
    def options(self) -> dict[str, Any]:
        return {"width": self.width}

    def finish(self, outputs: Any, temperature: jax.Array) -> Any:
        return outputs.astype(jnp.float32)

    def no_scores(self) -> Any:
        return np.zeros((0, self.width), np.float32)


def _joined(text: Any) -> Any:
    """What is neither a text nor its words is left for the tokenizer to refuse."""
    is_words = isinstance(text, list | tuple) or (isinstance(text, np.ndarray) and text.ndim == 1)
    return " ".join(text) if is_words and all(isinstance(word, str) for word in text) else text


def _natural(label: str) -> tuple[bool, int, str]:
    """Sorts "2" before "10"."""
    number = label.isascii() and label.removeprefix("-").isdigit() and len(label) < 19
    return not number, int(label) if number else 0, label
