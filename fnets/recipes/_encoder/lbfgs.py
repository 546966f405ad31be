"""L-BFGS in NumPy. Importing SciPy's solver, or compiling Optax's, takes longer than solving a linear probe."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MOST_ITERATIONS = 200
_HISTORY = 10
_TOLERANCE = 1e-7  # The share of the loss that a step must promise, which is what float32 can still tell.
_LEAST_GAIN = 1e-4  # The share of that promise which it must keep, or be halved.

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]


class _Correction(NamedTuple):
    """What L-BFGS remembers of one step."""

    step: np.ndarray
    gradient_change: np.ndarray
    curvature: float


def _direction(gradient: np.ndarray, history: collections.deque[_Correction], scale: float) -> np.ndarray:
    """The two-loop recursion of L-BFGS."""
    direction = -gradient
    shares = []
    for past in reversed(history):
        shares.append(past.step @ direction / past.curvature)
        direction = direction - shares[-1] * past.gradient_change
    direction = direction * scale
    for past, share in zip(history, reversed(shares), strict=True):
        direction = direction + (share - past.gradient_change @ direction / past.curvature) * past.step
    return direction


def lbfgs(objective: ValueAndGradient, point: np.ndarray) -> np.ndarray:
    """The point at which a convex function is least, searched from `point`."""
    value, gradient = objective(point)
    history: collections.deque[_Correction] = collections.deque(maxlen=_HISTORY)
    scale = 1 / max(float(np.linalg.norm(gradient)), 1)
    for _ in range(_MOST_ITERATIONS):
        step = _direction(gradient, history, scale)
        while True:
            promised = -float(gradient @ step)
            if not promised > _TOLERANCE * abs(value):
                return point
            new_value, new_gradient = objective(point + step)
            if value - new_value >= _LEAST_GAIN * promised:
                break
            step = step / 2
        change = new_gradient - gradient
        curvature = float(step @ change)
        if curvature > 0:
            history.append(_Correction(step, change, curvature))
            scale = curvature / float(change @ change)
        point = point + step
        value = new_value
        gradient = new_gradient
    return point
