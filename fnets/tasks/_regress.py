"""The task of giving each example a number, or several."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import as_names, count_of, describe, is_array, plain_json, show
from fnets.data import Dataset, columns_of, with_numbers
from fnets.inputs import mean_and_scale
from fnets.tasks._base import Task
from fnets.tasks._report import Report

_POINTS_KEPT = 2000
_FAR = 1000  # Standard deviations from 0, beyond which float32 has too few digits left for a target's changes.


def _ranks(x: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else math.nan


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


class Regress(Task):
    """A number for each example, or several. A module returns `[examples, targets]`, in standard deviations.

    The loss is the mean squared error on that scale, and the scores are in the user's units: `[examples]` for one
    target, and `[examples, targets]` for several.

    Args:
        mean, scale: of each target in training. With the defaults, a module returns the one target as it is.
        names: what reports call the targets, one for each. Columns of these names may come in any order.
        offset: the part of each mean that is added on the host, in float64, and not in the artifact's program. By
            default it is the whole mean of a target that lies far from 0, such as a timestamp, and else 0.
    """

    name = "regress"

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] = 1.0,
        names: Sequence[str] = (),
        *,
        offset: float | Sequence[float] | None = None,
    ) -> None:
        means, scales = (np.array(x, np.float64, ndmin=1) for x in (mean, scale))
        self.names = list(map(str, as_names(names) or range(max(len(means), len(scales)))))
        if not {len(means), len(scales)} <= {1, len(self.names)}:
            raise ValueError(
                f"Regress has {count_of(len(self.names), 'target')}, but got {count_of(len(means), 'mean')} and "
                f"{count_of(len(scales), 'scale')}. Give one for all, or one for each name."
            )
        self.mean, self.scale = (np.broadcast_to(x, len(self.names)) for x in (means, scales))
        usual = np.where(np.abs(self.mean) > _FAR * self.scale, self.mean, 0.0)
        self.offset = usual if offset is None else np.broadcast_to(np.array(offset, np.float64), len(self.names))

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        data = with_numbers(data)
        targets = np.array(list(data.labels)).reshape(len(data), -1)
        if not np.ptp(targets, 0).any():
            raise ValueError(f"Every target is {show(data.labels[0])}, so there is nothing to learn. Check the column.")
        names = as_names(columns_of(data).label or ())  # One column may hold a list of targets.
        return cls(*mean_and_scale(targets), names=names if len(names) == targets.shape[1] else ())

    @property
    def options(self) -> dict[str, Any]:
        return {
            "mean": self.mean.tolist(),
            "scale": self.scale.tolist(),
            "names": self.names,
            "offset": self.offset.tolist(),
        }

    @property
    def classes(self) -> int:
        return len(self.mean)

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        data = with_numbers(data)
        if (found := np.size(data.labels[0])) != self.classes:
            raise ValueError(
                f"The model has {count_of(self.classes, 'target')}, but the examples have {found}, from "
                f"{data.origin(0)} on. Read them as the training data was read."
            )
        return data

    def _expected(self, data: Dataset) -> np.ndarray:
        """`[examples, targets]`, in the order of `names` if the columns have those."""
        numbers = np.array(list(data.labels), np.float64).reshape(len(data), self.classes)
        columns = list(as_names(columns_of(data).label or ()))
        is_reordered = columns != self.names and set(columns) == set(self.names) and len(columns) == self.classes
        return numbers[:, list(map(columns.index, self.names))] if is_reordered else numbers

    def targets(self, data: Dataset) -> np.ndarray:
        return ((self._expected(data) - self.mean) / self.scale).astype(np.float32)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Quantiles of the first target, with about twenty examples in each and no more than ten."""
        return (_ranks(targets[:, 0]) * min(len(targets) // 20, 10) // (len(targets) + 1)).astype(int)

    def check_outputs(self, outputs: Any, examples: int) -> None:
        shapes = [(examples, self.classes), (examples,)] if self.classes == 1 else [(examples, self.classes)]
        if not is_array(outputs) or outputs.shape not in shapes:
            raise ValueError(
                f"The model must return a number for each target, [{examples}, {self.classes}] for {examples} "
                f"examples, but returned {describe(outputs)}. Pool over the tokens, end with Dense(self.classes), and "
                "leave the field 'classes' None."
            )

    def _columns(self, outputs: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32).reshape(outputs.shape[0], self.classes)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.square(self._columns(outputs) - targets).mean(1)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"mae": (jnp.abs(self._columns(outputs) - targets) * np.float32(self.scale[None])).mean(1)}

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        values = self._columns(outputs) * np.float32(self.scale[None]) + np.float32((self.mean - self.offset)[None])
        return values[:, 0] if self.classes == 1 else values

    def restored(self, scores: np.ndarray) -> np.ndarray:
        return scores + self.offset if self.offset.any() else scores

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

    def fields(self, record: dict[str, Any]) -> list[str]:
        digits = 15 if self.offset.any() else 7
        return [f"{value:.{digits}g}" for value in np.ravel(record["value"])]

    def headings(self) -> list[str]:
        return ["value"] if self.classes == 1 else self.names
