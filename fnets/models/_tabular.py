"""A net that joins any mix of inputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import is_float
from fnets.models._common import pool
from fnets.models._tcn import Convolutions, shape_and_level
from fnets.runtime import is_ragged

_NEAR_ZERO = nn.initializers.normal(0.01)  # A rare value then stays near the unknown one, which gives zeros.


class Tabular(nn.Module):
    """A net for several inputs, which adds a linear term, their products in pairs, and two dense layers.

    It takes one input or a dict of several, and returns logits `[examples, classes]`. A category is looked up, a text
    is a bag of its tokens, and frames go through convolutions. The products of the vectors, as in a factorisation
    machine, let it learn which user likes which film.

    Attributes:
        vocab_size: the rows of each input's table, by name if there are several; `fit` fills it in.
        classes: `fit` fills it in.
        embedding: the width of each input's vector.
        dropout: the share of the features of each vector that training drops. A text's tokens, which are
            easily learned by heart, face that chance twice.
    """

    _: KW_ONLY
    vocab_size: Any = None
    classes: int | None = None
    embedding: int = 32
    hidden: int = 128
    dropout: float = 0.3

    @nn.compact
    def __call__(self, inputs: Any, *, train: bool = False) -> jax.Array:
        named = inputs if isinstance(inputs, Mapping) else {"": inputs}
        vectors = []
        numbers = []
        for number, (name, x) in enumerate(sorted(named.items())):
            if isinstance(self.vocab_size, Mapping):
                size = self.vocab_size.get(name)
            else:
                size = self.vocab_size
            vector, own_numbers = _Field(size, self.embedding, self.dropout, name=f"input{number}")(x, train)
            vectors.append(vector)
            numbers += own_numbers
        stacked = jnp.stack(vectors)
        products = (jnp.square(stacked.sum(0)) - jnp.square(stacked).sum(0)) / 2
        features = jnp.concatenate([*vectors, products, *numbers], 1)
        hidden = layers.Dense(self.hidden, jax.nn.gelu, name="fc0")(features)
        hidden = layers.Dense(self.hidden // 2, jax.nn.gelu, name="fc1")(hidden)
        return layers.Dense(self.classes, name="fc2")([hidden, features])


class _Field(nn.Module):
    """One input as a vector `[examples, width]`, and any numbers that describe it."""

    size: int | None
    width: int
    dropout: float

    @nn.compact
    def __call__(self, x: Any, train: bool) -> tuple[jax.Array, list[jax.Array]]:
        drop = functools.partial(layers.Dropout(self.dropout), train=train)
        if not is_ragged(x) and is_float(x):
            x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
            tame = jnp.arcsinh(x)
            return layers.Dense(self.width, use_bias=False, name="fc")(tame) / 4, [x, tame]
        if not is_ragged(x):
            return drop(layers.Embedding(self.size, self.width, padding_idx=0, w_init=_NEAR_ZERO, name="emb")(x)), []
        if is_float(x):
            x, level = shape_and_level(x, "Tabular")
            x = Convolutions(self.width, depth=5, window=3, name="convolutions")(x)
            return drop(pool(x, "average")), [pool(x, "max"), level]
        x = layers.Embedding(self.size, self.width, w_init=_NEAR_ZERO, name="emb")(x)
        x = x if x.levels == 1 else ops.sequence_flatten(x)
        bag = pool(layers.Dropout(1 - (1 - self.dropout) ** 2, whole_tokens=True)(x, train=train), "sqrt")
        return drop(bag), [jnp.log1p(x.lengths.astype(bag.dtype))[:, None] - 2]
