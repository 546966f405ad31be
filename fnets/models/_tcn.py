"""A temporal convolutional net, for sequences of floats."""

import functools
from dataclasses import KW_ONLY

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import Ragged, expect_ragged, is_float, is_real, keep_rows, sequence_width, widen
from fnets.models._common import pool, pool_words
from fnets.runtime import expect_count

USUAL_FILTERS = 32
_QUIET = 1e-4  # A spread, in standard deviations of the training data, below which a sequence counts as flat.


def _over_frames(rows: jax.Array, like: Ragged) -> jax.Array:
    return jnp.asarray(ops.sequence_expand_as(rows, like).values)


def _standardised(x: Ragged) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The frames less their sequence's mean and over its spread; and each sequence's mean and spread."""
    mean = pool(x, "average")
    centred = x - ops.sequence_expand_as(mean, x)
    spread = jnp.sqrt(pool(centred * centred, "average") + _QUIET**2)
    return jnp.asarray(centred.map(jnp.divide, ops.sequence_expand_as(spread, x)).values), mean, spread


def shape_and_level(frames: Ragged, who: str) -> tuple[Ragged, jax.Array]:
    """A Ragged of features for each frame, and `[sequences, features]` for each sequence's level.

    A frame has its values, and also its values and their changes standardised within the sequence. A quiet signal then
    shows its shape as clearly as a loud signal, and a smooth signal shows its small ripples. The level has what the
    standardising hides: the mean, the spread and the roughness, and also the length.
    """
    sequence_width(expect_ragged(frames, who, "the frames", levels=1), who, "the input")
    dtype = frames.dtype  # In float16, the square of a small spread would be 0.
    frames = Ragged(widen(keep_rows(is_real(frames), frames.values)), frames.offsets)
    is_later = ops.sequence_positions(frames).values > 0
    changes = keep_rows(is_later, frames.values - jnp.roll(frames.values, 1, 0))
    shape, mean, spread = _standardised(frames)
    ripples, _, roughness = _standardised(Ragged(changes, frames.offsets))
    length = jnp.log1p(frames.lengths.astype(mean.dtype))[:, None] - 4
    level = jnp.concatenate([jnp.arcsinh(mean), jnp.log(spread) / 2, jnp.log(roughness / spread), length], 1)
    features = jnp.concatenate([jnp.arcsinh(frames.values), shape, ripples], 1)
    return Ragged(features.astype(dtype), frames.offsets), level.astype(dtype)


class Convolutions(nn.Module):
    """Residual blocks of a layer norm, a convolution and a ReLU. Each block's dilation is twice the last one's."""

    filters: int
    depth: int
    window: int
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Ragged, train: bool = False) -> Ragged:
        drop = functools.partial(layers.Dropout(self.dropout), train=train)
        x = layers.Dense(self.filters, name="input")(drop(x))
        for level in range(self.depth):
            convolve = layers.Conv(self.filters, self.window, jax.nn.relu, dilation=2**level, name=f"conv{level}")
            x = x + drop(convolve(layers.LayerNorm(name=f"norm{level}")(x)))
        return layers.LayerNorm(name="norm")(x)


class TCN(nn.Module):
    """A net for series: residual blocks of dilated convolutions, a mean and a max pool, and two dense layers.

    It maps a Ragged of frames `[width]`, or of ids, to logits `[sequences, classes]`.

    Attributes:
        vocab_size: for ids, the rows of their embedding; `fit` fills it in.
        classes: `fit` fills it in.
        per_token: leave the pools out, and return a Ragged of logits for each frame; `fit` fills it in.
        filters: by default 32, and 64 where the targets are tokens to transcribe.
        depth: the number of convolutions. A frame sees `(window - 1) * (2**depth - 1)` others.
        dropout: on the pooled features; with `per_token`, on the input and on each convolution's output.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    per_token: bool | None = None
    filters: int | None = None
    depth: int = 6
    window: int = 3
    dropout: float = 0.1

    @nn.compact
    def __call__(self, x: Ragged, *, train: bool = False) -> jax.Array | Ragged:
        if self.filters is None:
            filters = USUAL_FILTERS
        else:
            filters = expect_count(self.filters, "TCN", "'filters'")
        if is_float(expect_ragged(x, "TCN", "the input")):
            x, level = shape_and_level(x, "TCN")
            x = Ragged(jnp.concatenate([x.values, _over_frames(level, x)], 1), x.offsets)
        else:
            x = layers.Embedding(self.vocab_size, filters, name="emb")(x)
            level = None
            if x.levels > 1:
                x = pool_words(x, "average")
        block_dropout = self.dropout if self.per_token else 0.0
        x = Convolutions(filters, self.depth, self.window, block_dropout, name="convolutions")(x, train)
        if self.per_token:
            return layers.Dense(self.classes, name="fc2")(x)
        pooled = layers.Dropout(self.dropout)(jnp.concatenate([pool(x, "average"), pool(x, "max")], 1), train=train)
        features = [pooled] if level is None else [pooled, level]
        hidden = layers.Dense(4 * filters, jax.nn.gelu, name="fc1")(features)
        return layers.Dense(self.classes, name="fc2")(hidden)
