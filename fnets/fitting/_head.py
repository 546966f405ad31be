"""For a pretrained module: running it once on each text, and solving for its last layer.

A module takes part by having a method `features`, whose result its call takes in place of the input. With a true
`head_only`, the features then replace the examples. With a true `linear_probe`, the layer `head.fc` starts as the best
linear model on them: with few examples, gradient steps from random numbers spoil the encoder before they get that far.
"""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import offers, pack_arrays, unpack_arrays
from fnets._engine import Resident, from_process, is_distributed, local_places, take
from fnets.fitting._examples import Examples
from fnets.inference import features_predictor
from fnets.tasks import Task

# Variances of the weights' prior, for features whose spread is 1. Scikit-learn calls that C.
_VARIANCES = (0.1, 1.0, 10.0, 100.0, 1000.0)
_VARIANCE_FOR_LABELS = 100.0
_VARIANCE_FOR_NUMBERS = 3.0
_MOST_ITERATIONS = 200
_HISTORY = 10
_TOLERANCE = 1e-7  # The share of the loss that a step must promise, which is what float32 can still tell.
_LEAST_GAIN = 1e-4  # The share of that promise which it must keep, or be halved.

Layer = dict[str, np.ndarray]


def _summed_loss(task: Task, targets: Any) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """From the outputs to the task's loss over all examples, and its gradient."""

    @jax.jit
    def each(outputs: jax.Array, targets: Any) -> tuple[jax.Array, jax.Array]:
        losses, pull_back = jax.vjp(lambda outputs: cast(jax.Array, task.loss(outputs, targets)), outputs)
        return losses, pull_back(jnp.ones_like(losses))[0]

    def loss(outputs: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradient = jax.device_get(each(outputs, targets))
        return losses.sum(dtype=np.float64), gradient

    return loss


def _lbfgs(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], at: np.ndarray) -> np.ndarray:
    """The minimum of a convex function. Importing SciPy's solver, or compiling Optax's, takes longer than solving."""
    value, gradient = objective(at)
    history: collections.deque[tuple[np.ndarray, np.ndarray, float]] = collections.deque(maxlen=_HISTORY)
    scale = 1 / max(float(np.linalg.norm(gradient)), 1)
    for _ in range(_MOST_ITERATIONS):
        step, shares = -gradient, []
        for moved, change, curvature in reversed(history):
            shares.append(moved @ step / curvature)
            step = step - shares[-1] * change
        step = step * scale
        for (moved, change, curvature), share in zip(history, reversed(shares), strict=True):
            step = step + (share - change @ step / curvature) * moved
        while (promised := -float(gradient @ step)) > _TOLERANCE * abs(value):
            new_value, new_gradient = objective(at + step)
            if value - new_value >= _LEAST_GAIN * promised:
                break
            step = step / 2
        else:
            break
        if (curvature := float(step @ (change := new_gradient - gradient))) > 0:
            history.append((step, change, curvature))
            scale = curvature / float(change @ change)
        at, value, gradient = at + step, new_value, new_gradient
    return at


def _minimize(x: np.ndarray, loss: Callable[..., Any], variance: float, start: np.ndarray) -> np.ndarray:
    """The weights `[width + 1, outputs]`, with the bias last, that have the least loss under this prior."""

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w, b = np.split(flat.reshape(start.shape), [-1])
        value, gradient = loss(x @ w + b)
        slopes = np.concatenate([x.T @ gradient + w / variance, gradient.sum(0, keepdims=True)])
        return value + np.square(w).sum(dtype=np.float64) / (2 * variance), slopes.ravel()

    return _lbfgs(objective, start.ravel()).reshape(start.shape)


def solve_layer(
    task: Task, outputs: int, x: np.ndarray, targets: Any, held_out: tuple[np.ndarray, Any] | None
) -> Layer:
    """A dense layer on features `[examples, width]`. Held-out features and targets choose how much it is shrunk."""
    mean = x.mean(0, keepdims=True)
    spread = np.float32(math.sqrt(np.square(x - mean).sum(1).mean()) or 1)
    x, loss, weights = (x - mean) / spread, _summed_loss(task, targets), np.zeros((x.shape[1] + 1, outputs), x.dtype)

    def as_layer(weights: np.ndarray) -> Layer:
        w = weights[:-1] / spread
        return {"w": w, "b": weights[-1] - mean[0] @ w}

    if held_out is None:
        return as_layer(_minimize(x, loss, _VARIANCE_FOR_LABELS if task.labels else _VARIANCE_FOR_NUMBERS, weights))
    held_out_loss, least, best = _summed_loss(task, held_out[1]), math.inf, as_layer(weights)
    for variance in _VARIANCES:
        layer = as_layer(weights := _minimize(x, loss, variance, weights))
        if not (found := held_out_loss(held_out[0] @ layer["w"] + layer["b"][None])[0]) < least:
            break
        least, best = found, layer
    return best


def start_head(
    module: Any, params: Any, examples: Examples, places: list[Any], *, solves: bool, replaces: bool
) -> tuple[Any, Examples]:
    """The parameters and the examples to train with. `solves` and `replaces` say whether this run allows each."""
    solves = solves and offers(module, "features") and bool(getattr(module, "linear_probe", False))
    replaces = replaces and offers(module, "features") and bool(getattr(module, "head_only", False))
    if not (solves or replaces):
        return params, examples
    predictor = features_predictor(module, list(examples.inputs), local_places(places))
    weights = Resident({"params": params, "temperature": np.float32(1)})  # As a model's, which reuses the compilation.
    inputs, task = examples.batch["inputs"], examples.task
    features = predictor(weights, tuple(inputs.values()) if len(examples.inputs) > 1 else (inputs,))
    validation = examples.validation and (examples.validation[0], (predictor(weights, examples.validation[1]),))
    if solves:
        held_out = validation and (validation[1][0], task.targets(validation[0]))
        x, targets = take((features, examples.batch["targets"]), examples.rows)
        layer = solve_layer(task, params["head"]["fc"]["b"].size, x, targets, held_out)
        if is_distributed(places):  # Machines may round differently, and must start alike.
            layer = unpack_arrays(from_process(0, pack_arrays(layer)))
        params = {**params, "head": {**params["head"], "fc": layer}}
    if replaces:
        batch = examples.batch | {"inputs": features}
        examples = dataclasses.replace(examples, batch=batch, validation=validation, features=predictor)
    return params, examples
