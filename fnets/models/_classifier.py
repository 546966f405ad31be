"""What the five small classifiers share."""

import functools
import math
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import optax

from fnets import layers
from fnets._ragged import Ragged
from fnets.data import Dataset, Tokenizer


class Classifier(nn.Module):
    """Maps a Ragged of word ids to logits `[sequences, classes]`.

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

    def tokenizer(self, data: Dataset, vocab_size: int | None) -> Tokenizer:
        """Words without common punctuation: these nets pay for each token, and commas tell them next to nothing."""
        return Tokenizer.learn(data.texts, vocab_size=vocab_size, punctuation=False)

    @nn.nowrap
    def _embed(self, words: Ragged, train: bool) -> Ragged:
        x = layers.Embedding(self.vocab_size, self.embedding, name="emb")(words)
        return layers.Dropout(self.dropout, whole_tokens=True)(x, train=train)

    @nn.nowrap
    def _settings(self, examples: int, *, epochs: int, learning_rate: float, batch_size: int = 64) -> dict[str, Any]:
        """Defaults for `fit`. A small data set gets more epochs, since it needs about as many steps as a large one."""
        return {
            "epochs": max(epochs, min(math.ceil(600 * batch_size / examples), 30)),
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "optimizer": functools.partial(optax.adam, b2=0.99),
            "schedule": "linear",
            "vocab_size": 20_000,
        }


class FluidNet(Classifier):
    """Fluid's four nets, whose first layer after the embedding is `hidden` wide."""

    _: KW_ONLY
    hidden: int = 128
