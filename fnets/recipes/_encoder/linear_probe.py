"""The best linear head on the features of a frozen encoder."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnets._engine import take
from fnets.recipes._encoder.lbfgs import ValueAndGradient, lbfgs
from fnets.recipes._encoder.published_head import Layer
from fnets.recipes._examples import EncodedExamples, Features
from fnets.tasks import Task

# Variances of the weights' prior, for features whose spread is 1. Scikit-learn calls that C.
_VARIANCES = (0.1, 1.0, 10.0, 100.0, 1000.0)
_VARIANCE_FOR_LABELS = 100.0
_VARIANCE_FOR_NUMBERS = 3.0


def _summed_loss(task: Task, targets: Any, example_weights: np.ndarray | None) -> ValueAndGradient:
    """From the outputs to the task's loss over all examples, and its gradient."""

    @jax.jit
    def each(outputs: jax.Array, targets: Any) -> tuple[jax.Array, jax.Array]:
        losses, pull_back = jax.vjp(lambda outputs: cast(jax.Array, task.loss(outputs, targets)), outputs)
        return losses, pull_back(jnp.ones_like(losses))[0]

    def loss(outputs: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradient = jax.device_get(each(outputs, targets))
        if example_weights is not None:
            losses = losses * example_weights
            gradient = gradient * example_weights[:, None]
        return losses.sum(dtype=np.float64), gradient

    return loss


def _minimize(x: np.ndarray, loss: ValueAndGradient, variance: float, start: np.ndarray) -> np.ndarray:
    """The weights `[width + 1, outputs]`, with the bias last, that have the least loss under this prior."""

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w, b = np.split(flat.reshape(start.shape), [-1])
        value, gradient = loss(x @ w + b)
        slopes = np.concatenate([x.T @ gradient + w / variance, gradient.sum(0, keepdims=True)])
        return value + np.square(w).sum(dtype=np.float64) / (2 * variance), slopes.ravel()

    return lbfgs(objective, start.ravel()).reshape(start.shape)


def solve_layer(
    task: Task,
    outputs: int,
    x: np.ndarray,
    targets: Any,
    held_out: tuple[np.ndarray, Any] | None,
    example_weights: np.ndarray | None = None,
) -> Layer:
    """A dense layer on features `[examples, width]`. Held-out features and targets choose how much it is shrunk."""
    mean = x.mean(0, keepdims=True)
    spread = np.float32(math.sqrt(np.square(x - mean).sum(1).mean()) or 1)
    x = (x - mean) / spread
    loss = _summed_loss(task, targets, example_weights)
    weights = np.zeros((x.shape[1] + 1, outputs), x.dtype)

    def as_layer(weights: np.ndarray) -> Layer:
        w = weights[:-1] / spread
        return {"w": w, "b": weights[-1] - mean[0] @ w}

    if held_out is None:
        variance = _VARIANCE_FOR_LABELS if task.labels else _VARIANCE_FOR_NUMBERS
        return as_layer(_minimize(x, loss, variance, weights))
    held_out_x, held_out_targets = held_out
    held_out_loss = _summed_loss(task, held_out_targets, None)
    least_loss = math.inf
    best = as_layer(weights)
    for variance in _VARIANCES:
        weights = _minimize(x, loss, variance, weights)
        layer = as_layer(weights)
        value, _ = held_out_loss(held_out_x @ layer["w"] + layer["b"][None])
        if not value < least_loss:
            break
        least_loss = value
        best = layer
    return best


def linear_probe(features: Features, examples: EncodedExamples, outputs: int) -> Layer:
    held_out = None
    if examples.validation is not None:
        held_out = (features.of_validation, examples.task.targets(examples.validation[0]))
    training = take(examples.batch | {"inputs": features.of_all}, examples.rows)
    return solve_layer(
        examples.task, outputs, training["inputs"], training["targets"], held_out, training.get("weights")
    )
