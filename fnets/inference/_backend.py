"""The backend that runs a model with JAX."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._core import hide_static
from fnets._engine import Predictor, Resident
from fnets._export import Artifact


class JaxBackend:
    """A predictor with the weights that it takes. Their arrays become read-only, so no copy can go stale.

    Attributes:
        predictor: a function that gives it. The first call may start JAX.
        weights: the parameters and the temperature, as the model's function takes them and an artifact stores them.
        artifact: of these very weights, once there is one.
    """

    def __init__(self, predictor: Callable[[], Predictor], params: Any, temperature: float = 1.0) -> None:
        self.predictor = predictor
        self.weights = Resident({"params": hide_static(params), "temperature": np.float32(temperature)})
        self.artifact: Artifact | None = None
        self._leaves = jax.tree.leaves(params)
        self._temperature = temperature
        for leaf in self._leaves:
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False

    def with_weights(self, params: Any, temperature: float) -> "JaxBackend":
        """The backend itself, if it has these very arrays."""
        leaves = jax.tree.leaves(params)
        are_same = len(leaves) == len(self._leaves) and all(map(operator.is_, leaves, self._leaves))
        if are_same and temperature == self._temperature:
            return self
        return JaxBackend(self.predictor, params, temperature)

    def __call__(self, encoded: tuple[Any, ...]) -> Any:
        return self.predictor()(self.weights, encoded)
