"""Fluid's convolutional net."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._ragged import Ragged
from fnets.data import Dataset
from fnets.models._classifier import FluidNet


class CNN(FluidNet):
    """embedding → convolution over 3 words, tanh → max pool → dense → dense"""

    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        return self._settings(len(data), epochs=3, learning_rate=2e-3)

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        x = layers.Conv(self.hidden, window=3, activation=jnp.tanh, name="conv")(self._embed(words, train))
        x = layers.Dense(self.dense, name="fc1")(ops.sequence_pool(x, "max"))
        return layers.Dense(self.classes, name="fc2")(x)
