"""A net of one self-attention layer."""

from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._ragged import Ragged
from fnets.data import Dataset
from fnets.models._classifier import Classifier


class Attention(Classifier):
    """embedding → self-attention → average pool → dense, tanh → dense"""

    _: KW_ONLY
    heads: int = 8
    head_size: int = 64

    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        return self._settings(len(data), epochs=2, learning_rate=2e-3)

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        x = layers.SelfAttention(self.heads, self.head_size, name="attention")(self._embed(words, train))
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(ops.sequence_pool(x, "average"))
        return layers.Dense(self.classes, name="fc2")(x)
