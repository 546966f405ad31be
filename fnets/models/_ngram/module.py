"""The Linen module, and how it is trained where the user says nothing."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any, Self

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
    offers,
    refuse,
    sequence_at,
    sum_dtype,
    take_rows,
)
from fnets.data import Dataset, Tokenizer, is_mostly_unspaced, label_counts, letters_of
from fnets.models._common import expect_one_sequence, may_change
from fnets.models._ngram.counting import Counts, Spelling, count_ngrams, spell_vocabulary
from fnets.models._ngram.table import OWN_CLASSES, Table, empty_table, grow_table, with_padding, without_padding
from fnets.ops import add_weighted_rows, current_tuning, first_rows_product, ngram_rows, sum_ngrams
from fnets.optimizers import by_rows

_MOST_ROWS = 2_000_000
_MOST_WEIGHTS = 1 << 24
_HASHED_ROWS = 1 << 14
# Characters cost several times what words do, and help where texts are few or short. In characters:
_SMALL_CORPUS, _LARGE_CORPUS, _SHORT_TEXT = 2_000_000, 20_000_000, 500
_CHARACTER_SHARE = 0.45  # Of the squared length of a text's vector.
_MORE_IF_UNSPACED = 2
_TEXTS_SAMPLED = 1000
_FEW_FOR_A_LABEL = 25  # Examples, below which each is worth more in training than in validation.
_BIAS_INPUT = 0.05  # Every text has the bias, so at full size it would learn far faster than any n-gram.
_MARGIN = 4.0  # The logit at which the hinge loss is content. It gives fair probabilities even with no calibration.
_HINGE_RATE = 0.3
_RARE = 0.1  # Of the examples, for all labels but the commonest together.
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
        hinge: train each label against the rest by a squared hinge loss, and not by cross-entropy. `fit` turns it on.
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
    def adapted(self, data: Dataset, task: Any) -> Self:
        """With the hinge loss if the task has one, and longer n-grams if the texts' script has no spaces."""
        texts = data.texts[:: math.ceil(len(data) / _TEXTS_SAMPLED)]
        unspaced = is_mostly_unspaced(text for text in texts if isinstance(text, str))
        hinge = self.hinge is not False and offers(task, "with_hinge_loss")
        return self.clone(hinge=hinge, unspaced=unspaced if self.unspaced is None else self.unspaced)

    @nn.nowrap
    def task_for_training(self, task: Any) -> Any:
        """The task whose loss `fit` minimises: with `hinge`, this one under the squared hinge loss."""
        return task.with_hinge_loss(_MARGIN) if self.hinge else task

    @nn.nowrap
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
        rivals = len(label_counts(data)) if data.label_form == "one" else 2
        # With cross-entropy, a logit must be larger to beat more rivals. A squared error has no bound on its slope.
        rate = _HINGE_RATE * _MARGIN if self.hinge else max(8.0, 4.5 * math.log(rivals))
        if self.hinge and data.label_form == "one":
            rate *= _step_for_rare_labels(label_counts(data).values())
        held_out = max(min(max(len(data) // 20, 20), 200), len(data) // 50)
        can_spare = len(data) >= max(200, _FEW_FOR_A_LABEL * rivals)
        return {
            "epochs": min(max(math.ceil(40_000 / len(data)), 2), 5),
            "batch_size": batch_size,
            # Plain SGD for a rare n-gram, which keeps its scale in force, and smaller steps for a frequent one.
            "optimizer": by_rows(optax.adagrad, initial_accumulator_value=1 / batch_size**2, eps=0.0),
            "learning_rate": 0.5 if data.label_form == "numbers" else rate,
            "schedule": "linear",
            # So few examples settle the temperature. Their luck would only lead away from the last epoch.
            "keep_best": not self.hinge,
            "valid_fraction": held_out / len(data) if can_spare else 0.0,
            "vocab_size": 500_000,
        }

    @nn.nowrap
    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int = 1) -> Tokenizer:
        """A tokenizer learned from the texts. If characters are used, it spells out the words that it does not know."""
        size = sum(len(text) if isinstance(text, str) else sum(map(len, text)) for text in data.texts)
        helps = size <= max(_SMALL_CORPUS, min(_LARGE_CORPUS, _SHORT_TEXT * len(data))) and not self.unspaced
        spelling = helps if self.characters is None else self.characters
        return Tokenizer.learn(data.texts, vocab_size=vocab_size, min_texts=min_count, spelling=spelling)

    @nn.nowrap
    def initialize(
        self, ids: Ragged, targets: np.ndarray, rows: np.ndarray, tokenizer: Tokenizer | None = None, min_count: int = 1
    ) -> Any:
        """A table that fits the training examples. Two classes that exclude each other share one column."""
        spelling = None if self.characters is False else _spelling(tokenizer)
        if self.characters and spelling is None:
            raise ValueError(
                "Ngram(characters=True) needs texts, and a tokenizer from Tokenizer.learn(texts, spelling=True). Leave "
                "out characters, or your own tokenizer."
            )
        counts = self._count(ids, targets, rows, spelling, min_count)
        if min_count > 1 and not _tells_apart(counts) and _tells_apart(self._count(ids, targets, rows, spelling, 1)):
            raise ValueError(
                f"No n-gram that tells the training examples apart occurs in {min_count} of them, so there is nothing "
                "to learn from. Give more examples, or pass min_count=1 (--min-count 1), with which the model stores "
                "what a single example says."
            )
        width = self._width(targets)
        table = grow_table(empty_table(counts, width, is_dense=is_float(targets)), counts, spelling, width, None)
        return self._in_usual_sizes(table) | {"b": self._first_bias(targets, counts)}

    @nn.nowrap
    def grow(
        self,
        params: Table,
        ids: Ragged,
        targets: np.ndarray,
        rows: np.ndarray,
        tokenizer: Any = None,
        min_count: int = 1,
    ) -> Any:
        """A trained table with the n-grams and the classes that these examples add, at weights of zero."""
        width = self._width(targets)
        if len(params["b"]) == 1 < width and targets.ndim == 1:
            params = params | {name: np.concatenate([-params[name], params[name]], -1) for name in "wb"}
        width = max(width, len(params["b"]))
        if "keys" not in params:
            added = (0, width - len(params["b"]))
            return {"w": np.pad(params["w"], ((0, 0), added)), "b": np.pad(params["b"], added)}
        spelling = _spelling(tokenizer) if "subwords" in params else None
        counts = self._count(ids, targets, rows, spelling, min_count)
        params = without_padding(params)
        room = self.max_rows and max(self.max_rows + 1 - len(params["w"]), 0)
        bias = np.concatenate([params["b"], self._first_bias(targets, counts)[len(params["b"]) :]])
        return self._in_usual_sizes(grow_table(params, counts, spelling, width, room)) | {"b": bias}

    @nn.nowrap
    def _in_usual_sizes(self, table: Table) -> Table:
        """Tables from other parts of the same data then have the same shapes, and share their compilations."""
        last_id = np.int32(min(expect_count(self.vocab_size, "Ngram", "'vocab_size'"), 2**31) - 1)
        return (table if self.max_rows else with_padding(table)) | {"last_id": last_id}

    @nn.nowrap
    def _most_rows(self, default: int) -> int:
        return expect_count(self.max_rows or default, "Ngram", "'max_rows'")

    @nn.nowrap
    def _orders(self) -> int:
        return expect_count(self.order, "Ngram", "'order'") + _MORE_IF_UNSPACED * bool(self.unspaced)

    @nn.nowrap
    def _width(self, targets: np.ndarray) -> int:
        classes = expect_count(self.classes, "Ngram", "'classes'")
        return 1 if classes == 2 and targets.ndim == 1 else classes

    @nn.nowrap
    def _count(
        self, ids: Ragged, targets: np.ndarray, rows: np.ndarray, spelling: Spelling | None, min_count: int
    ) -> Counts:
        width, classes = self._width(targets), expect_count(self.classes, "Ngram", "'classes'")
        if is_float(targets):  # An n-gram's evidence is then for a high or a low value of each target.
            targets, classes = np.concatenate([targets > 0, targets <= 0], 1), 2 * classes
        else:
            width = min(width, OWN_CLASSES)
        most = self._most_rows(min(_MOST_ROWS, _MOST_WEIGHTS // width))
        return count_ngrams(ids, targets, rows, spelling, classes, self._orders(), most, min_count)

    @nn.nowrap
    def _first_bias(self, targets: np.ndarray, counts: Counts) -> np.ndarray:
        """That which has the least loss while the weights are zero."""
        width = self._width(targets)
        if is_float(targets) or not (self.hinge or targets.ndim == 2):
            return np.zeros(width, np.float32)
        shares = (counts.shares[-width:] * counts.examples + 1) / (counts.examples + 2)
        logits = _MARGIN * (2 * shares - 1) if self.hinge else np.log(shares / (1 - shares))
        return (logits / _BIAS_INPUT).astype(np.float32)

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool = False) -> jax.Array:
        expect_integers(expect_ragged(words, "Ngram", "the input", levels=1), "Ngram", "the input")
        classes = expect_count(self.classes, "Ngram", "'classes' (fit fills it in)")
        order = self._orders()
        if not self.has_variable("params", "keys"):
            self.param("w", nn.initializers.zeros, (1 + self._most_rows(_HASHED_ROWS), classes), jnp.float32)
            self.param("b", nn.initializers.zeros, (classes,), jnp.float32)
        params = self.variables["params"]
        w, b, table = params["w"], params["b"], {name: params[name] for name in _LOOKUP if name in params}

        ids, sequences = jnp.asarray(words.values), words.offsets[0].shape[0] - 1
        rows, owner = ngram_rows(ids, words.offsets[0], table, order, w.shape[0] - 1, current_tuning())
        values = (take_rows(params["scale"], rows) if table else rows > 0).astype(jnp.float32)
        values = _at_unit_length(
            values.reshape(int(rows.shape[0] // ids.shape[0]), ids.shape[0]), order, owner, sequences
        ).ravel()
        values = layers.Dropout(self.dropout)(values, train=train)
        total = jnp.zeros((sequences, b.shape[0]), sum_dtype(w.dtype))
        if "common" in params:
            total = first_rows_product(params["common"], values, rows, owner, sequences)
        total = add_weighted_rows(total, w, values, params.get("columns"), rows, owner)
        is_bad = jax.ops.segment_max(self._bad_ids(words, ids, params.get("last_id")), owner, sequences)
        logits = jnp.where(is_bad[:, None], jnp.nan, total + _BIAS_INPUT * b.astype(total.dtype)[None]).astype(w.dtype)
        return logits if b.shape[0] == classes else jnp.concatenate([-logits, logits], 1) / 2

    @nn.nowrap
    def _bad_ids(self, words: Ragged, ids: jax.Array, last_id: jax.Array | None) -> jax.Array:
        size = expect_count(self.vocab_size, "Ngram", "'vocab_size' (fit fills it in)")
        ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
        bad = is_real(words) & (
            (ids < 0) | (ids > (min(size, 2**31) - 1 if last_id is None else last_id.astype(ids.dtype)))
        )
        refuse(
            bad,
            f"word id {{id}} in sequence {{sequence}} is outside the vocabulary of {size} ids. Ids run from 0 to "
            f"{size - 1}: correct the id, or train with a larger vocab_size.",
            lambda at: {"id": ids[at], "sequence": sequence_at(words.offsets, at)},
        )
        return bad


def _step_for_rare_labels(counts: Collection[int]) -> float:
    """A share of the usual learning rate, at which the few texts of rare labels would be learned by heart."""
    others = max(sum(counts) - max(counts), 1) / sum(counts)
    return min(math.sqrt(others / _RARE), 1.0)


def _tells_apart(counts: Counts) -> bool:
    return bool((counts.texts < counts.examples).any())


def _spelling(tokenizer: Tokenizer | None) -> Spelling | None:
    if tokenizer is None or (letters := letters_of(tokenizer)) is None:
        return None
    return spell_vocabulary(tokenizer.vocabulary, letters, tokenizer.unknown_id)


def _at_unit_length(values: jax.Array, order: int, owner: jax.Array, sequences: Any) -> jax.Array:
    """`[entries, capacity]`, scaled so that a sequence's words and any characters share a length of 1."""

    def scaled(block: jax.Array, share: float) -> jax.Array:
        squares = sum_ngrams((block * block).ravel(), owner, sequences)
        return block * jax.lax.rsqrt(jnp.maximum(squares, 1) / share).at[owner].get(mode="clip")[None]

    if values.shape[0] == order:
        return scaled(values, 1.0)
    return jnp.concatenate([scaled(values[:order], 1 - _CHARACTER_SHARE), scaled(values[order:], _CHARACTER_SHARE)])
