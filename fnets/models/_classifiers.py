"""The five small classifiers: Fluid's four nets, and one of self-attention."""

from dataclasses import KW_ONLY

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers
from fnets._core import Ragged, is_float
from fnets.models._common import pool
from fnets.models._tcn import shape_and_level
from fnets.runtime import is_ragged


class PooledClassifier(nn.Module):
    """Maps a Ragged of word ids, or of frames, which a dense layer embeds, to logits `[sequences, classes]`.

    Attributes:
        vocab_size: rows of the embedding; `fit` fills it in.
        classes: `fit` fills it in.
        dense: the width of the dense layer before the last.
        dropout: the share of words dropped in training. Whole words are dropped, which costs no speed.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    embedding: int = 128
    dense: int = 96
    dropout: float = 0.3

    @nn.nowrap
    def _embed(self, words: Ragged, train: bool) -> Ragged:
        if is_ragged(words) and is_float(words):  # A frame that is dropped whole would tear the signal.
            frames, _ = shape_and_level(words, type(self).__name__)
            return layers.Dense(self.embedding, jnp.tanh, name="emb")(frames)
        x = layers.Embedding(self.vocab_size, self.embedding, name="emb")(words)
        return layers.Dropout(self.dropout, whole_tokens=True)(x, train=train)


class FluidNet(PooledClassifier):
    """Fluid's four nets, whose first layer after the embedding is `hidden` wide."""

    _: KW_ONLY
    hidden: int = 128


class BOW(FluidNet):
    """A bag of words: the sum of the embeddings, and three dense layers.

    It maps a Ragged of ids or of frames to logits `[sequences, classes]`.
    """

    _: KW_ONLY
    dropout: float = 0.5

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        x = jnp.tanh(pool(self._embed(words, train), "sum"))
        x = layers.Dense(self.hidden, jnp.tanh, name="fc0")(x)
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(x)
        return layers.Dense(self.classes, name="fc2")(x)


class CNN(FluidNet):
    """A convolution over three words' embeddings, a max pool, and two dense layers.

    It maps a Ragged of ids or of frames to logits `[sequences, classes]`.
    """

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        h = layers.Conv(self.hidden, window=3, activation=jnp.tanh, name="conv")(self._embed(words, train))
        x = layers.Dense(self.dense, name="fc1")(pool(h, "max"))
        return layers.Dense(self.classes, name="fc2")(x)


class LSTM(FluidNet):
    """An LSTM with peepholes over the embeddings, a max pool, and two dense layers.

    It maps a Ragged of ids or of frames to logits `[sequences, classes]`.
    """

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        h = layers.Dense(4 * self.hidden, jnp.tanh, name="fc0")(self._embed(words, train))
        h = layers.LSTM(self.hidden, project=False, peepholes=True, name="lstm")(h)
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(jnp.tanh(pool(h, "max")))
        return layers.Dense(self.classes, name="fc2")(x)


class GRU(FluidNet):
    """A GRU over the embeddings, a max pool, and two dense layers.

    It maps a Ragged of ids or of frames to logits `[sequences, classes]`.
    """

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        h = layers.Dense(3 * self.hidden, name="fc0")(self._embed(words, train))
        h = layers.GRU(self.hidden, project=False, name="gru")(h)
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(jnp.tanh(pool(h, "max")))
        return layers.Dense(self.classes, name="fc2")(x)


class Attention(PooledClassifier):
    """One layer of self-attention over the embeddings, their mean, and two dense layers.

    It maps a Ragged of ids or of frames to logits `[sequences, classes]`.
    """

    _: KW_ONLY
    heads: int = 8
    head_size: int = 64

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        h = layers.SelfAttention(self.heads, self.head_size, name="attention")(self._embed(words, train))
        x = layers.Dense(self.dense, jnp.tanh, name="fc1")(pool(h, "average"))
        return layers.Dense(self.classes, name="fc2")(x)
