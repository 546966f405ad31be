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

from fnets import layers
from fnets._core import (
    Ragged,
    expect_count,
    expect_integers,
    expect_ragged,
    is_float,
    is_real,
    refuse,
    select_sequences,
    sequence_at,
    take_rows,
    token_counts,
)
from fnets.data import Dataset
from fnets.models._common import expect_one_sequence
from fnets.ops import WAYS, ngram_keys, ngram_rows, place, sum_ngrams, sum_weighted_rows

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
        if data.label_form == "none":
            raise ValueError("Ngram learns from labels, and makes no vectors. Use the model BOW, or an Encoder.")
        if data.label_form == "per word":
            raise ValueError(
                "Ngram gives a label to a whole text, but these examples have a tag for each word. Use the model "
                "Tagger, or a pretrained Encoder."
            )
        expect_one_sequence(data, "Ngram", ("text", "words", "ids"))
        batch_size = min(max(1 << (len(data) // 200).bit_length(), 8), 128)
        rivals = len(set(data.labels)) if data.label_form == "one" else 2
        return {
            "epochs": min(max(math.ceil(40_000 / len(data)), 2), 5),
            "batch_size": batch_size,
            # Plain SGD for a rare n-gram, which keeps its scale in force, and smaller steps for a frequent one.
            "optimizer": functools.partial(optax.adagrad, initial_accumulator_value=1 / batch_size**2, eps=0.0),
            # To beat more rivals, a logit must be larger. A squared error has no bound on its slope.
            "learning_rate": 0.5 if data.label_form == "numbers" else max(8.0, 4.5 * math.log(rivals)),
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
        if is_float(targets):  # An n-gram's evidence is then for a high or a low value of each target.
            targets = np.concatenate([targets > 0, targets <= 0], 1)
            keys, scale = learn_table(ids, targets, rows, classes=2 * classes, orders=self.order, most=most)
            return {
                "keys": keys,
                "scale": scale,
                "w": np.zeros((len(scale), width), np.float32),
                "b": np.zeros(width, np.float32),
            }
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
        total = sum_weighted_rows(w, layers.Dropout(self.dropout)(values, train=train), rows, owner, sequences)
        logits = (total / norm.astype(total.dtype)[:, None] + _BIAS_INPUT * b.astype(total.dtype)[None]).astype(w.dtype)
        return logits if w.shape[1] == classes else jnp.concatenate([-logits, logits], 1) / 2

    @nn.nowrap
    def _bad_ids(self, words: Ragged, ids: jax.Array) -> jax.Array:
        size = expect_count(self.vocab_size, "Ngram", "'vocab_size' (fit fills it in)")
        ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
        bad = is_real(words) & ((ids < 0) | (ids > min(size, 2**31) - 1))
        refuse(
            bad,
            f"word id {{id}} in sequence {{sequence}} is outside the vocabulary of {size} ids. Ids run from 0 to "
            f"{size - 1}: correct the id, or train with a larger vocab_size.",
            lambda at: {"id": ids[at], "sequence": sequence_at(words.offsets, at)},
        )
        return bad


_MOST_TOKENS = 10_000_000  # A larger corpus is judged by a sample, which bounds the memory.
_BLOCK = 1 << 16  # Tokens hashed at a time, so that they stay in the cache.
_SMALL_TABLE = 1 << 18  # Slots.

_PRIOR = 1.5  # Texts' worth of the overall label shares, added to each n-gram's own.
_EVIDENCE = 0.6  # The part of the scale that comes from the labels. The rest is the inverse document frequency.
_DISCOUNT = 0.75  # For each word after an n-gram's first.


def _sample(ids: Ragged, rows: np.ndarray) -> np.ndarray:
    if token_counts(ids, rows).sum() <= _MOST_TOKENS:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    return rows[: np.searchsorted(np.cumsum(token_counts(ids, rows)), _MOST_TOKENS) + 1]


def _occurrences(ids: Ragged, rows: np.ndarray, orders: int) -> np.ndarray:
    """Each text's distinct n-grams, in order of key: uint32 `[pairs, 2]`, with `text * orders + order` and the key."""
    lengths = token_counts(ids, rows)
    ends = np.cumsum(lengths, dtype=np.int64)
    pairs, done = np.empty((orders * int(ends[-1]), 2), "<u4"), 0
    for texts in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(ends // _BLOCK)) + 1):
        words = select_sequences(ids, rows[texts])[0]
        owner = np.repeat((texts * orders).astype(np.int32), lengths[texts])
        for order, keys in enumerate(ngram_keys(words, np.diff(owner, prepend=np.int32(-1)) != 0, orders, np)):
            pairs[done : done + len(keys), 0], pairs[done : done + len(keys), 1] = owner + order, keys
            done += len(keys)
    packed = pairs.view("<u8").ravel()
    packed.sort()
    return packed[_changes(packed)].view("<u4").reshape(-1, 2)


def _changes(x: np.ndarray) -> np.ndarray:
    changes = np.ones(len(x), bool)
    np.not_equal(x[1:], x[:-1], out=changes[1:])
    return changes


def _most_frequent(texts: np.ndarray, most: int) -> np.ndarray:
    """The positions of at most so many n-grams, by falling number of texts.

    Those of one text teach little, and are most of a large corpus, so they are left out unless they all fit.
    """
    candidates = np.arange(len(texts)) if len(texts) <= most or texts.max() == 1 else np.flatnonzero(texts > 1)
    rarity = (0xFFFF - np.minimum(texts[candidates], 0xFFFF)).astype(np.uint16)  # NumPy sorts 16 bits by radix.
    return candidates[np.argsort(rarity, kind="stable")[:most]]


def _label_columns(targets: np.ndarray) -> np.ndarray:
    """`[most labels of a text, texts]`: each text's labels, and then the number of labels for none."""
    if targets.ndim == 1:
        return targets[None]
    text, label = np.nonzero(targets)
    columns = np.full((targets.sum(1).max(), len(targets)), targets.shape[1], np.int32)
    columns[np.arange(len(text)) - np.searchsorted(text, text), text] = label
    return columns


def _evidence(counts: np.ndarray, texts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of each n-gram's labels from all texts'. `counts` is `[labels, n-grams]`."""
    total, weight = np.zeros(len(texts), np.float32), (1 / (texts + _PRIOR)).astype(np.float32)
    for count, share in zip(counts, shares.tolist(), strict=True):
        if share:
            ratio = (count.astype(np.float32) / share + _PRIOR) * weight
            total += share * (ratio * np.log(ratio) - ratio + 1)
    return np.maximum(total, 0)


def learn_table(
    ids: Ragged, targets: np.ndarray, rows: np.ndarray, *, classes: int, orders: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The uint32 keys of at most `most` slots and the uint8 scales of their rows, from the examples `rows` alone."""
    rows = _sample(ids, rows)
    pairs = _occurrences(ids, rows, orders)
    starts = np.flatnonzero(_changes(pairs[:, 1]))
    texts = np.diff(starts, append=len(pairs))
    chosen = _most_frequent(texts, most)
    # With 1.6 slots for each, full buckets turn away the rarest 7%. A small table affords 4, and loses 0.4%.
    buckets = max(int(min(max(1.6 * len(chosen), min(4 * len(chosen), _SMALL_TABLE)), most)) // WAYS, 1)
    keys, scale = np.zeros(buckets * WAYS, np.uint32), np.zeros(1 + buckets * WAYS, np.uint8)
    if not len(chosen):
        return keys, scale
    slots = np.full(len(starts), -1, np.int32)
    slots[chosen] = place(pairs[starts[chosen], 1], buckets)

    known = slots >= 0
    text = pairs[:, 0][np.repeat(known, texts)] // np.uint32(orders)
    slots, heads, texts = slots[known], pairs[starts[known]], texts[known]
    ngram = np.repeat(np.arange(len(texts), dtype=np.int32), texts)
    columns, counts = _label_columns(targets[rows]), np.zeros((classes + 1) * len(texts), np.int64)
    for labels in columns:
        counts += np.bincount((labels.astype(np.intp) * len(texts))[text] + ngram, minlength=len(counts))
    shares = np.bincount(columns.ravel(), minlength=classes)[:classes] / len(rows)

    def relative(squares: np.ndarray) -> np.ndarray:
        return squares / max(np.average(squares, weights=texts), 1e-6)

    evidence = relative(_evidence(counts.reshape(classes + 1, -1)[:classes], texts, shares))
    rarity = relative((np.log((1 + len(rows)) / (1 + texts)) + 1) ** 3)
    discounts = _DISCOUNT ** np.arange(orders)
    size = np.sqrt(_EVIDENCE * evidence + (1 - _EVIDENCE) * rarity) * discounts[heads[:, 0] % orders]
    keys[slots], scale[1 + slots] = heads[:, 1], np.maximum(np.rint(size * (255 / size.max())), 1)
    return keys, scale
