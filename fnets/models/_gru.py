"""Fluid's GRU net."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._ragged import Ragged
from fnets.data import Dataset
from fnets.models._classifier import FluidNet


class GRU(FluidNet):
    """embedding → dense → GRU → max pool → tanh → dense, tanh → dense"""

    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        return self._settings(len(data), epochs=3, learning_rate=3e-3)

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        x = layers.Dense(3 * self.hidden, name="fc0")(self._embed(words, train))
        x = layers.GRU(self.hidden, project=False, name="gru")(x)
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(jnp.tanh(ops.sequence_pool(x, "max")))
        return layers.Dense(self.classes, name="fc2")(x)
