"""Fluid's bag of words."""

from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops, optimizers
from fnets._ragged import Ragged
from fnets.data import Dataset
from fnets.models._classifier import FluidNet


class BOW(FluidNet):
    """embedding → sum pool → tanh → dense, tanh → dense, tanh → dense"""

    _: KW_ONLY
    dropout: float = 0.5

    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        rate = 2e-3 * min(max(25_000 / len(data), 1), 9) ** 0.5  # On much data, a higher one overfits within an epoch.
        return self._settings(len(data), epochs=3, learning_rate=rate) | {"optimizer": optimizers.adagrad}

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        x = jnp.tanh(ops.sequence_pool(self._embed(words, train), "sum"))
        x = layers.Dense(self.hidden, jnp.tanh, name="fc0")(x)
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(x)
        return layers.Dense(self.classes, name="fc2")(x)
