"""A net that joins any mix of inputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fnets import layers, ops
from fnets._core import is_float
from fnets.models._common import may_change, pool
from fnets.models._tcn import Convolutions, shape_and_level
from fnets.runtime import ALL_NUMBERS, is_ragged

RAMP_GAIN = 3.0  # The ramps learn so many times as fast as the other weights.
_SOFT_LIMIT = 6.0  # Standard deviations.
_NEAR_ZERO = nn.initializers.normal(0.01)  # A rare value then stays near the unknown one, which gives zeros.


class Tabular(nn.Module):
    """A net for several inputs: a linear term plus two dense layers, over the inputs and their pairwise products.

    It takes one input or a dict of several, and returns logits `[examples, classes]`. A number goes through learned
    curves, a category is looked up, a text is a bag of its tokens, and frames go through convolutions. The products of
    the vectors, as in a factorisation machine, let it learn which user likes which film.

    Attributes:
        vocab_size: the rows of each input's table, by name if there are several; `fit` fills it in.
        classes: `fit` fills it in.
        embedding: the width of the vector of each input that is no number.
        dropout: the share of the features of each vector that training drops. A text's tokens face that chance twice.
            By default it is 0, since it pulls a regression's answers towards the mean.
        penalty: how strongly `fit` pulls the weights towards zero, as a multiple of the usual strength. By default 1.
    """

    _: KW_ONLY
    vocab_size: Any = None
    classes: int | None = None
    embedding: int = 32
    hidden: int = 128
    dropout: float | None = None
    penalty: float | None = may_change(None)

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
            if name == ALL_NUMBERS:
                numbers.append(_Curves(name="numbers")(x))
                continue
            vector, own_numbers = _Field(size, self.embedding, self.dropout or 0.0, name=f"input{number}")(x, train)
            vectors.append(vector.reshape(vector.shape[0], math.prod(vector.shape[1:-1]), self.embedding))
            numbers += own_numbers
        features = jnp.concatenate([*_with_products(vectors), *numbers], 1)
        hidden = layers.Dense(self.hidden, jax.nn.gelu, name="fc0")(features)
        hidden = layers.Dense(self.hidden // 2, jax.nn.gelu, name="fc1")(hidden)
        return layers.Dense(self.classes, name="fc2")([hidden, features])


def _with_products(vectors: list[jax.Array]) -> list[jax.Array]:
    """From several `[examples, columns, width]`: all of them side by side, and the sum of their products in pairs."""
    if not vectors:
        return []
    stacked = jnp.concatenate(vectors, 1)
    products = (jnp.square(stacked.sum(1)) - jnp.square(stacked).sum(1)) / 2
    return [stacked.reshape(stacked.shape[0], math.prod(stacked.shape[1:])), products]


class _Curves(nn.Module):
    """A few learned functions of each number, from `[examples, columns, 3]` to `[examples, features]`.

    Each is a line in the number, its rank and its flag, plus a ramp over each equal part of its ranks. One ramp alone
    makes a step, as a tree's split does. The wider the table, the fewer curves and ramps a column gets.
    Each column is scaled by its `relevance`, which the recipe sets and training leaves alone.
    """

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        columns = x.shape[1]
        ramps = min(max(3200 // columns, 4), 32)
        curves = min(max(256 // columns, 1), 4)
        line = self.param("line", nn.initializers.normal(0.6), (columns, 3, curves), jnp.float32)
        heights = self.param("ramps", nn.initializers.zeros, (columns, ramps, curves), jnp.float32)
        relevance = self.param("relevance", nn.initializers.ones, (columns,), jnp.float32)
        value, rank, is_missing = jnp.split(x, 3, 2)
        tamed = value * jax.lax.rsqrt(1 + jnp.square(value / _SOFT_LIMIT))
        straight = jnp.concatenate([tamed, math.sqrt(3) * rank, is_missing], 2)  # The rank then has a variance of 1.
        starts = np.arange(ramps, dtype=x.dtype)[None, None]
        risen = jnp.clip((rank + 1) * (ramps / 2) - starts, 0, 1) - (ramps - 0.5 - starts) / ramps
        features = jnp.einsum("nci,cif->ncf", straight, line) + RAMP_GAIN * jnp.einsum("nci,cif->ncf", risen, heights)
        features *= jax.lax.stop_gradient(relevance)[None, :, None]
        return features.reshape(x.shape[0], columns * curves)


class _Field(nn.Module):
    """One input as a vector `[examples, width]`, or a vector for each joined column; and any numbers beside."""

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
        if x.levels > 1:
            x = ops.sequence_flatten(x)
        bag = pool(layers.Dropout(1 - (1 - self.dropout) ** 2, whole_tokens=True)(x, train=train), "sqrt")
        return drop(bag), [jnp.log1p(x.lengths.astype(bag.dtype))[:, None] - 2]
