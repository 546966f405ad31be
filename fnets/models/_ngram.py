"""The default model: a linear classifier of word n-grams."""

import functools
import math
from dataclasses import KW_ONLY, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnets import _watch, layers
from fnets._ragged import Ragged, expect_ragged, is_real, sequence_at
from fnets._shapes import take_rows
from fnets.data import Dataset
from fnets.models._ngram_table import learn_table
from fnets.ops._arguments import expect_count, expect_integers
from fnets.ops._ngrams import ngram_rows, sum_ngrams, weighted_rows

_MOST_ROWS = 2_000_000
_MOST_WEIGHTS = 1 << 24
_HASHED_ROWS = 1 << 14
_BIAS_INPUT = 0.05  # Every text has the bias, so at full size it would learn far faster than any n-gram.


class Ngram(nn.Module):
    """n-grams → known ones, once each → scale → unit length → linear

    Maps a Ragged of word ids to logits `[sequences, classes]`. `fit` chooses the n-grams and their scales from the
    training examples; after a plain `init`, n-grams are hashed straight to rows and all count alike.

    Attributes:
        vocab_size: the number of word ids; `fit` fills it in.
        classes: `fit` fills it in.
        order: the most words in an n-gram.
        max_rows: the most rows of the table. By default two million, or as many as 64 MiB of weights allow.
        dropout: the share of n-grams dropped in training.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    order: int = 3
    max_rows: int | None = field(default=None, metadata={"may_change": True})
    dropout: float = 0.0

    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        batch_size = min(max(1 << (len(data) // 200).bit_length(), 8), 128)
        rivals = len(set(data.labels)) if data.task == "classify" else 2
        return {
            "epochs": min(max(math.ceil(40_000 / len(data)), 2), 5),
            "batch_size": batch_size,
            # Plain SGD for a rare n-gram, which keeps its scale in force, and smaller steps for a frequent one.
            "optimizer": functools.partial(optax.adagrad, initial_accumulator_value=1 / batch_size**2, eps=0.0),
            "learning_rate": max(8.0, 4.5 * math.log(rivals)),  # To beat more rivals, a logit must be larger.
            "schedule": "linear",
            # Two hundred examples settle the epoch and the temperature, and a handful settle nothing.
            "valid_fraction": min(max(200 / len(data), 0.05), 0.1) if len(data) >= 200 else 0.0,
            "vocab_size": 500_000,
        }

    def initialize(self, ids: Ragged, targets: np.ndarray, rows: np.ndarray) -> Any:
        """A table that fits the training examples. Two classes that exclude each other share one column."""
        classes = expect_count(self.classes, "Ngram", "'classes'")
        width = 1 if classes == 2 and targets.ndim == 1 else classes
        most = self.max_rows or min(_MOST_ROWS, _MOST_WEIGHTS // width)
        keys, scale = learn_table(ids, targets, rows, classes=classes, orders=self.order, most=most)
        b = np.zeros(width, np.float32)
        if targets.ndim == 2:
            having = targets[rows].sum(0)
            b[:] = np.log((having + 1) / (len(rows) - having + 1)) / _BIAS_INPUT
        return {"keys": keys, "scale": scale, "w": np.zeros((len(scale), width), np.float32), "b": b}

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        expect_integers(expect_ragged(words, "Ngram", "the input", levels=1), "Ngram", "the input")
        classes = expect_count(self.classes, "Ngram", "'classes' (fit fills it in)")
        order = expect_count(self.order, "Ngram", "'order'")
        most = _HASHED_ROWS if self.max_rows is None else expect_count(self.max_rows, "Ngram", "'max_rows'")
        keys: jax.Array | None = self.get_variable("params", "keys")
        scale: jax.Array | None = self.get_variable("params", "scale")
        if keys is None:
            w = self.param("w", nn.initializers.zeros, (1 + most, classes), jnp.float32)
            b = self.param("b", nn.initializers.zeros, (classes,), jnp.float32)
        else:
            w, b = self.get_variable("params", "w"), self.get_variable("params", "b")

        ids, sequences = jnp.asarray(words.values), words.offsets[0].shape[0] - 1
        rows, owner = ngram_rows(ids, words.offsets[0], keys, order, w.shape[0] - 1)
        values = (rows > 0 if scale is None else take_rows(scale, rows)).astype(jnp.float32)
        squares = jnp.where(jnp.tile(self._bad_ids(words, ids), order), jnp.nan, values * values)
        norm = jnp.sqrt(jnp.maximum(sum_ngrams(squares, owner, sequences), 1))
        total = sum_ngrams(weighted_rows(w, rows, layers.Dropout(self.dropout)(values, train=train)), owner, sequences)
        logits = (total / norm.astype(total.dtype)[:, None] + _BIAS_INPUT * b.astype(total.dtype)[None]).astype(w.dtype)
        return logits if w.shape[1] == classes else jnp.concatenate([-logits, logits], 1) / 2

    @nn.nowrap
    def _bad_ids(self, words: Ragged, ids: jax.Array) -> jax.Array:
        size = expect_count(self.vocab_size, "Ngram", "'vocab_size' (fit fills it in)")
        ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
        bad = is_real(words) & ((ids < 0) | (ids > min(size, 2**31) - 1))
        _watch.refuse(
            bad,
            f"word id {{id}} in sequence {{sequence}} is outside the vocabulary of {size} ids. Ids run from 0 to "
            f"{size - 1}: correct the id, or train with a larger vocab_size.",
            lambda at: {"id": ids[at], "sequence": sequence_at(words.offsets, at)},
        )
        return bad
