"""A net that gives each word a tag."""

from dataclasses import KW_ONLY

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import Ragged, expect_rate, is_float, keep_rows
from fnets.models._common import pool_words


class Tagger(nn.Module):
    """A tagger: a bidirectional LSTM over each word's embedding and a convolution of its characters, under a CRF.

    It takes a Ragged of sentences, their words, and each word's id followed by those of its characters. One level of
    ids is taken for words alone, and frames go through a dense layer.
    It returns a Ragged of scores `[classes]` for each word, and the CRF's transitions.

    Attributes:
        vocab_size: rows of the one table of words and characters; `fit` fills it in.
        classes: the number of tags; `fit` fills it in.
        filters: of the convolution, which gives three times as many features: its first, greatest and last values.
        hidden: the size of each direction's state.
        depth: the number of LSTMs in a stack.
        dropout: on the input of each LSTM and of the dense layer.
        word_dropout: how often training hides a rare word's embedding, which teaches the net to tag unknown words by
            their spelling and context. Frequent words, which have low ids, are hidden less often.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    embedding: int = 100
    filters: int = 80
    hidden: int = 160
    depth: int = 1
    dropout: float = 0.4
    word_dropout: float = 0.5

    @nn.compact
    def __call__(self, ids: Ragged, *, train: bool = False) -> tuple[Ragged, jax.Array]:
        if is_float(ids):
            x = layers.Dense(self.embedding, jnp.tanh, name="emb")(ids)
        else:
            x = self._embed(ids, train)
        drop = layers.Dropout(self.dropout)
        for number in range(self.depth):
            x = layers.LSTM(self.hidden, bidirectional=True, name=f"lstm{number}")(drop(x, train=train))
        return layers.CRF(name="crf")(layers.Dense(self.classes, name="fc")(drop(x, train=train)))

    @nn.nowrap
    def _embed(self, ids: Ragged, train: bool) -> Ragged:
        # The table starts near zero, so an unknown word, whose row is never trained, looks like a hidden one.
        x = layers.Embedding(self.vocab_size, self.embedding, w_init=nn.initializers.normal(0.02), name="emb")(ids)
        if ids.levels == 1:
            return self._hide_rare(x, ids, train)
        words = self._hide_rare(pool_words(x, "first"), pool_words(ids, "first"), train)
        return words.map(lambda *parts: jnp.concatenate(parts, 1), *self._spelling(x))

    @nn.nowrap
    def _spelling(self, x: Ragged) -> list[Ragged]:
        lengths = jnp.diff(x.offsets[1])
        skipped = jnp.minimum(lengths, 1)
        characters = ops.sequence_slice(x, Ragged(skipped, x.offsets[:1]), Ragged(lengths - skipped, x.offsets[:1]))
        grams = layers.Conv(self.filters, 5, jnp.tanh, name="conv")(layers.LayerNorm(name="norm")(characters))
        return [pool_words(grams, kind) for kind in ("first", "max", "last")]

    @nn.nowrap
    def _hide_rare(self, words: Ragged, ids: Ragged, train: bool) -> Ragged:
        expect_rate(self.word_dropout, "Tagger's word_dropout")
        if not train or not self.word_dropout:
            return words
        key = self.make_rng("dropout")
        half = (self.vocab_size or 1) / 2  # About half a vocabulary occurs only once.

        def hide(rows: jax.Array, id: jax.Array) -> jax.Array:
            rarity = jnp.sqrt(jnp.minimum(id.astype(jnp.float32) / half, 1))
            return keep_rows(~jax.random.bernoulli(key, self.word_dropout * rarity), rows)

        return words.map(hide, ids)
