"""The task of giving each example a number, or several."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import is_array, plain_json
from fnets._examples import Dataset, columns_of, parse_targets, with_labels, with_numbers
from fnets.runtime import NumberOutput, as_names, count_of, describe, learn_scaling, show, usual_range, warn_the_caller
from fnets.tasks._base import Task
from fnets.tasks._report import Report

_MOST_WILD = 5
_EXAMPLES_FOR_A_WILD_ONE = 30
_POINTS_KEPT = 2000


def _ranks(x: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    if np.ptp(a) and np.ptp(b):
        return float(np.corrcoef(a, b)[0, 1])
    return math.nan


def correlations(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    return {"pearson": _correlation(a, b), "spearman": _correlation(_ranks(a), _ranks(b))}


def sample_points(expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """A report's `points`, from two arrays `[examples, targets]`."""
    shown = np.random.default_rng(0).permutation(len(expected))[:_POINTS_KEPT]
    return np.stack([expected[shown], predicted[shown]], 2)


def _scores(predicted: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    return {
        "rmse": math.sqrt(np.square(predicted - expected).mean()),
        "mae": np.abs(predicted - expected).mean(),
        **correlations(predicted, expected),
    }


def _target_matrix(data: Dataset) -> np.ndarray:
    """`[examples, targets]`, in the order of the source's columns."""
    return np.array(list(data.labels)).reshape(len(data), -1)


def _wild_values(targets: np.ndarray) -> np.ndarray:
    """The targets of `[examples]` that lie far from all others, if they are so few that they must be mistakes."""
    low, high = usual_range(targets)
    wild = targets[(targets < low) | (targets > high)]
    if len(wild) > min(_MOST_WILD, len(targets) / _EXAMPLES_FOR_A_WILD_ONE):
        return wild[:0]
    return wild


class Regress(Task, NumberOutput):
    """A number for each example, or several. A module returns `[examples, targets]`, in standard deviations.

    The loss is the mean squared error on that scale, and the scores are in the user's units: `[examples]` for one
    target, and `[examples, targets]` for several.

    Args:
        mean, scale: of each target in training. With the defaults, a module returns the one target as it is.
        names: what reports call the targets, one for each. Columns of these names may come in any order.
        offset: the part of each mean that is added on the host, in float64, and not in the artifact's program. By
            default it is the whole mean of a target that lies far from 0, such as a timestamp, and else 0.
        logistic: the targets lie between 0 and 1, and a module returns their logits. The loss is then the
            cross-entropy, and the scores go through a sigmoid.
        gives_logits: the scores are logits, as a published reranker's are. Under `start_from`, the task becomes
            `logistic` if the targets allow it.
    """

    name = "regress"
    parse_label = staticmethod(parse_targets)
    _wild: Sequence[np.ndarray] = ()  # For each target, the values that training leaves out.

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] = 1.0,
        names: Sequence[str] = (),
        *,
        offset: float | Sequence[float] | None = None,
        logistic: bool = False,
        gives_logits: bool = False,
    ) -> None:
        NumberOutput.__init__(self, mean, scale, names, offset=offset)
        if logistic and (self.mean.any() or (self.scale != 1).any()):
            raise ValueError("A logistic Regress takes its targets as they are. Leave mean and scale out.")
        self.logistic = logistic
        self.gives_logits = gives_logits

    @property
    def options(self) -> dict[str, Any]:
        flags = {"logistic": self.logistic, "gives_logits": self.gives_logits}
        return super().options | {name: True for name, is_set in flags.items() if is_set}

    @classmethod
    def learn(cls, data: Dataset, *, robust: bool = True) -> Self:
        """With the mean and the standard deviation of each target.

        Args:
            robust: if up to five examples have a wild target, such as a code for "not known", train on the mean
                in its place, and warn. A target is wild if it is over ten times the others' range away.
        """
        data = with_numbers(data)
        targets = _target_matrix(data)
        if not np.ptp(targets, 0).any():
            raise ValueError(f"Every target is {show(data.labels[0])}, so there is nothing to learn. Check the column.")
        names = as_names(columns_of(data).label or ())
        if len(names) != targets.shape[1]:  # One column may hold a list of targets.
            names = ()
        wild = [_wild_values(column) if robust else np.zeros(0) for column in targets.T]
        usual = [column[~np.isin(column, own)] for column, own in zip(targets.T, wild, strict=True)]
        mean, scale, _ = zip(*(learn_scaling(column, robust=False) for column in usual), strict=True)
        task = cls(mean, scale, names=names)
        task._wild = wild
        return task

    def _without_wild_targets(self, data: Dataset) -> Dataset:
        targets = _target_matrix(data)
        is_wild = np.stack([np.isin(column, own) for column, own in zip(targets.T, self._wild, strict=True)], 1)
        examples = np.flatnonzero(is_wild.any(1)).tolist()
        if not examples:
            return data
        warn_the_caller(
            f"The target is far from all others in {count_of(len(examples), 'example')}, and is trained on as the "
            f"mean. The first is {show(data.labels[examples[0]])}, at {data.origin(examples[0])}. If it is right, give "
            "fit task=fnets.tasks.Regress.learn(data, robust=False)."
        )
        targets = np.where(is_wild, self.mean[None], targets)
        return with_labels(data, targets.reshape(np.shape(list(data.labels))).tolist())

    @property
    def classes(self) -> int:
        return len(self.mean)

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        data = with_numbers(data)
        found = np.size(data.labels[0])
        if found != self.classes:
            raise ValueError(
                f"The model has {count_of(self.classes, 'target')}, but the examples have {found}, from "
                f"{data.origin(0)} on. Read them as the training data was read."
            )
        outside = self._outside_0_to_1(data) if self.logistic and training else []
        if outside:
            raise ValueError(
                f"The target at {data.origin(outside[0])} is {show(data.labels[outside[0]])}, but this model gives "
                "numbers from 0 to 1. Scale the targets to that range, or train a new model."
            )
        if training and self._wild:
            return self._without_wild_targets(data)
        return data

    def _outside_0_to_1(self, data: Dataset) -> list[int]:
        expected = self._expected(data)
        return np.flatnonzero(((expected < 0) | (expected > 1)).any(1)).tolist()

    def logistic_if_possible(self, data: Dataset) -> Self:
        """The `logistic` task, if all these targets lie between 0 and 1, and otherwise the task itself."""
        if self._outside_0_to_1(self.conform(data)):
            return self
        return type(self)(names=self.names, logistic=True)

    def grown(self, data: Dataset) -> Self:
        if self.gives_logits:
            return self.logistic_if_possible(data)
        return self

    def _expected(self, data: Dataset) -> np.ndarray:
        """`[examples, targets]`, in the order of `names` if the columns have those."""
        numbers = np.array(list(data.labels), np.float64).reshape(len(data), self.classes)
        columns = list(as_names(columns_of(data).label or ()))
        is_reordered = columns != self.names and set(columns) == set(self.names) and len(columns) == self.classes
        if is_reordered:
            return numbers[:, list(map(columns.index, self.names))]
        return numbers

    def targets(self, data: Dataset) -> np.ndarray:
        return ((self._expected(data) - self.mean) / self.scale).astype(np.float32)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Quantiles of the first target, with about twenty examples in each and no more than ten."""
        quantiles = min(len(targets) // 20, 10)
        return (_ranks(targets[:, 0]) * quantiles // (len(targets) + 1)).astype(int)

    def check_outputs(self, outputs: Any, examples: int) -> None:
        if self.classes == 1:
            shapes = [(examples, self.classes), (examples,)]
        else:
            shapes = [(examples, self.classes)]
        if not is_array(outputs) or outputs.shape not in shapes:
            raise ValueError(
                f"The model must return a number for each target, [{examples}, {self.classes}] for {examples} "
                f"examples, but returned {describe(outputs)}. Pool over the tokens, end with Dense(self.classes), and "
                "leave the field 'classes' None."
            )

    def _columns(self, outputs: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32).reshape(outputs.shape[0], self.classes)

    def _standardised(self, outputs: jax.Array) -> jax.Array:
        if self.logistic:
            return jax.nn.sigmoid(self._columns(outputs))
        return self._columns(outputs)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        if self.logistic:
            logits = self._columns(outputs)
            return (jax.nn.softplus(logits) - targets * logits).mean(1)
        return jnp.square(self._columns(outputs) - targets).mean(1)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"mae": (jnp.abs(self._standardised(outputs) - targets) * np.float32(self.scale[None])).mean(1)}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        scale = np.float32(self.scale[None])
        shift = np.float32((self.mean - self.offset)[None])
        values = self._standardised(outputs) * scale + shift
        if self.classes == 1:
            return values[:, 0]
        return values

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        """With several targets, each score is the mean of theirs."""
        expected = self._expected(data)
        predicted = scores.astype(np.float64).reshape(expected.shape)
        each = {name: _scores(predicted[:, n], expected[:, n]) for n, name in enumerate(self.names)}
        means = {score: np.mean([own[score] for own in each.values()]) for score in each[self.names[0]]}
        return Report(
            len(data),
            loss=float(np.square((predicted - expected) / self.scale).mean()),
            other_metrics=plain_json(means),
            by_target=plain_json(each),
            points=sample_points(expected, predicted),
        )
