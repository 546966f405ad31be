"""A linear model over n-grams. Its recipe builds its table."""

from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fnets import layers
from fnets._core import (
    Ragged,
    expect_integers,
    expect_ragged,
    is_real,
    keep_rows,
    owners,
    refuse,
    sequence_at,
    sum_dtype,
    take_rows,
)
from fnets.models._common import may_change
from fnets.ops import add_weighted_rows, current_tuning, first_rows_product, ngram_rows, sum_ngrams
from fnets.runtime import expect_count

_HASHED_ROWS = 1 << 14
CHARACTER_SHARE = 0.45  # Of the squared length of a text's vector.
_MORE_IF_UNSPACED = 2
BIAS_INPUT = 0.05  # Every text has the bias, so at full size it would learn far faster than any n-gram.
FOUND_NGRAM = np.dtype((np.uint32, 2))  # A token that is an n-gram has its row, and the bits of its float32 value.
_LOOKUP = ("keys", "rows", "letters", "subwords")


class Ngram(nn.Module):
    """A linear model over the n-grams of a text's words and characters, and the default for texts.

    It maps a Ragged of word ids to logits `[sequences, classes]`. A text is the set of its known n-grams, each with a
    scale, at a length of 1. A mark stands before the first word, and an unknown word still has its characters' n-grams.
    `fit` chooses the n-grams and their scales from the training examples. After a plain `init`, n-grams of words are
    hashed straight to rows and all count alike.

    The default learning rate suits Adagrad, so give one with any other optimizer. The hinge loss that training reports
    is not on the scale of the validation loss. The last epoch is kept, unless you give `valid`, `valid_fraction` or
    `patience`, because the few examples that are held out would choose one by luck.

    Attributes:
        vocab_size: the number of word ids; `fit` fills it in.
        classes: `fit` fills it in.
        order: the most words in an n-gram.
        max_rows: the most n-grams to know. By default two million, or as many as 64 MiB of weights allow.
        dropout: the share of n-grams dropped in training.
        characters: also use n-grams of 2 to 5 characters within words. By default, where texts are few or short.
        unspaced: the tokens are mostly single characters, as in Chinese, so an n-gram may have two more. `fit` sets it.
        hinge: train each label against the rest by a squared hinge loss, and not by cross-entropy. `fit` turns it on,
            unless the labels are soft.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    order: int = 3
    max_rows: int | None = may_change(None)
    dropout: float = 0.0
    characters: bool | None = None
    unspaced: bool | None = None
    hinge: bool | None = None

    @nn.nowrap
    def orders(self) -> int:
        """The most tokens in an n-gram."""
        order = expect_count(self.order, "Ngram", "'order'")
        if self.unspaced:
            return order + _MORE_IF_UNSPACED
        return order

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        expect_integers(expect_ragged(words, "Ngram", "the input", levels=1), "Ngram", "the input")
        classes = expect_count(self.classes, "Ngram", "'classes' (fit fills it in)")
        if not self.has_variable("params", "keys"):
            hashed_rows = expect_count(self.max_rows or _HASHED_ROWS, "Ngram", "'max_rows'")
            self.param("w", nn.initializers.zeros, (1 + hashed_rows, classes), jnp.float32)
            self.param("b", nn.initializers.zeros, (classes,), jnp.float32)
        params = self.variables["params"]
        w = params["w"]
        b = params["b"]
        sequences = words.offsets[0].shape[0] - 1
        are_found = np.dtype((words.dtype, words.row_shape)) == FOUND_NGRAM
        if are_found:
            rows, values, owner = _found_ngrams(words)
        else:
            rows, values, owner = self._ngrams(words, params)
        values = layers.Dropout(self.dropout)(values, train=train)
        total = jnp.zeros((sequences, b.shape[0]), sum_dtype(w.dtype))
        if "common" in params:
            total = first_rows_product(params["common"], values, rows, owner, sequences)
        total = add_weighted_rows(total, w, values, params.get("columns"), rows, owner)
        logits = (total + BIAS_INPUT * b.astype(total.dtype)[None]).astype(w.dtype)
        if not are_found:
            is_bad = jax.ops.segment_max(self._bad_ids(words, params.get("last_id")), owner, sequences)
            logits = jnp.where(is_bad[:, None], jnp.nan, logits)
        if b.shape[0] == classes:
            return logits
        return jnp.concatenate([-logits, logits], 1) / 2

    @nn.nowrap
    def _ngrams(self, words: Ragged, params: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The rows and the values of the n-grams, both `[entries * capacity]`, and each token's sequence."""
        order = self.orders()
        table = {name: params[name] for name in _LOOKUP if name in params}
        ids = jnp.asarray(words.values)
        rows, owner = ngram_rows(ids, words.offsets[0], table, order, params["w"].shape[0] - 1, current_tuning())
        if table:
            scales = take_rows(params["scale"], rows).astype(jnp.float32)
        else:
            scales = (rows > 0).astype(jnp.float32)
        scales = scales.reshape(int(rows.shape[0] // ids.shape[0]), ids.shape[0])
        return rows, _at_unit_length(scales, order, owner, words.offsets[0].shape[0] - 1).ravel(), owner

    @nn.nowrap
    def _bad_ids(self, words: Ragged, last_id: jax.Array | None) -> jax.Array:
        size = expect_count(self.vocab_size, "Ngram", "'vocab_size' (fit fills it in)")
        ids = jnp.asarray(words.values)
        if ids.dtype.itemsize < 4:
            ids = ids.astype(jnp.int32)
        is_token = is_real(words)
        is_negative = ids < 0
        if last_id is None:
            is_too_large = ids > min(size, 2**31) - 1
        else:
            is_too_large = ids > last_id.astype(ids.dtype)
        bad = is_token & (is_negative | is_too_large)
        refuse(
            bad,
            f"word id {{id}} in sequence {{sequence}} is outside the vocabulary of {size} ids. Ids run from 0 to "
            f"{size - 1}: correct the id, or train with a larger vocab_size.",
            lambda at: {"id": ids[at], "sequence": sequence_at(words.offsets, at)},
        )
        return bad


def _found_ngrams(ngrams: Ragged) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`Ngram._ngrams`, where the recipe has found them on the host."""
    entries = keep_rows(is_real(ngrams), ngrams.values)
    values = jax.lax.bitcast_convert_type(entries[:, 1], jnp.float32)
    return entries[:, 0].astype(jnp.int32), values, owners(ngrams.offsets[0], entries.shape[0])


def _at_unit_length(values: jax.Array, order: int, owner: jax.Array, sequences: Any) -> jax.Array:
    """`[entries, capacity]`, scaled so that a sequence's words and any characters share a length of 1."""

    def scaled(block: jax.Array, share: float) -> jax.Array:
        squares = sum_ngrams((block * block).ravel(), owner, sequences)
        return block * jax.lax.rsqrt(jnp.maximum(squares, 1) / share).at[owner].get(mode="clip")[None]

    if values.shape[0] == order:
        return scaled(values, 1.0)
    return jnp.concatenate([scaled(values[:order], 1 - CHARACTER_SHARE), scaled(values[order:], CHARACTER_SHARE)])
