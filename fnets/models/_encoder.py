"""A BERT or DistilBERT encoder on ragged layers, with a head for texts or for words."""

import dataclasses
import functools
import math
import warnings
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnets import layers, ops
from fnets._files import PathLike
from fnets._ids import token_counts
from fnets._ragged import Ragged, expect_ragged, is_real
from fnets._shapes import keep_rows, offsets_of, take_rows
from fnets.data import Dataset, Tokenizer
from fnets.models import _windows
from fnets.models._bert_files import BertFiles
from fnets.models._blockwise import transformer_block
from fnets.ops import _tuning
from fnets.optimizers import scale_by_name


def _gelu(x: jax.Array) -> jax.Array:
    """The exact one. `jax.nn.gelu` computes it from erfc, which costs several times as much."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


_ACTIVATIONS: dict[str, Any] = {"gelu": _gelu, "gelu_tanh": jax.nn.gelu, "relu": jax.nn.relu, "tanh": jnp.tanh}
_POOLS = ("mean", "first")
_MAY_CHANGE = {"may_change": True}


def _optimizer(learning_rate: Any) -> optax.GradientTransformation:
    """The head starts from nothing, so it learns faster than the encoder."""
    return optax.chain(optax.adam(learning_rate), scale_by_name({"head": 10}))


class Encoder(nn.Module, kw_only=True):
    """word pieces + positions → transformer blocks → a pool and a dense layer for texts, or a CRF for words

    Make one with `from_pretrained`, and train it with `fit`. It adds [CLS] and [SEP] itself. Given one level of ids, it
    returns logits `[texts, classes]`, or while `classes` is None the pooled states `[texts, width]`. Given sentences,
    their words and each word's pieces, it returns what a `Tagger` does.

    Attributes:
        source: the hub name or folder from which `fit` takes the tokenizer and the first weights.
        max_length: the most tokens read at once, with the two special ones; by default all the `positions`. A longer
            text is cut to its beginning. A longer sentence to tag is read in the fewest windows of equal length.
        head_only: have `fit` leave the encoder as it is.
        pooling: the "mean" of a text's states, or the "first", that of [CLS].
        pooler: the activation of a dense layer after the pool, which classifiers from Transformers have.
        normalize: give embeddings a length of 1.
        crf: put a CRF on the words' logits.
    """

    vocab_size: int
    width: int
    depth: int
    heads: int
    hidden: int
    cls_id: int
    sep_id: int
    positions: int = 512
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.1
    source: str | None = dataclasses.field(default=None, metadata=_MAY_CHANGE)
    max_length: int | None = dataclasses.field(default=None, metadata=_MAY_CHANGE)
    head_only: bool = dataclasses.field(default=False, metadata=_MAY_CHANGE)
    classes: int | None = None
    pooling: str = "mean"
    pooler: str | None = None
    normalize: bool = False
    crf: bool = True

    def __post_init__(self) -> None:
        length = self.max_length
        if length is not None and not (isinstance(length, int | np.integer) and 3 <= length <= self.positions):
            raise ValueError(
                f"max_length must be a whole number from 3 to this encoder's {self.positions} positions, "
                f"but got {length!r}."
            )
        if self.pooling not in _POOLS:
            raise ValueError(f"pooling must be 'mean' or 'first', but got {self.pooling!r}.")
        super().__post_init__()

    @classmethod
    def from_pretrained(cls, source: PathLike, **fields: Any) -> Self:
        """The encoder of a hub name or a folder, with a new head for `fit` to train. `fields` are any attributes."""
        files = BertFiles(source)
        return cls(source=files.source, **files.fields() | fields)

    @nn.nowrap
    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        words = np.mean([len(text.split() if isinstance(text, str) else text) for text in data.texts[:1000]])
        batch_size = 16 if len(data) < 2000 or words > 60 else 32
        shared = {"batch_size": batch_size, "schedule": "linear"}
        epochs = min(max(math.ceil(600 * batch_size / len(data)), 2), 8)
        if self.head_only:
            return shared | {"epochs": epochs, "learning_rate": 2e-2, "optimizer": optax.adam, "frozen": "encoder"}
        rate = 1e-4 if self.width * self.depth <= 384 * 6 else 5e-5 if self.width * self.depth <= 768 * 6 else 3e-5
        return shared | {"epochs": epochs, "learning_rate": rate, "optimizer": _optimizer, "warmup": 0.1, "clip": 1.0}

    @nn.nowrap
    def _files(self) -> BertFiles:
        if self.source is None:
            raise ValueError("This Encoder has no source of weights. Make it with Encoder.from_pretrained(name).")
        return BertFiles(self.source)

    @nn.nowrap
    def tokenizer(self) -> Tokenizer:
        """The pretrained tokenizer, whatever the data."""
        return self._files().tokenizer()

    @nn.nowrap
    def initialize(self, shapes: Any) -> Any:
        """The pretrained weights under "encoder". The head is left open, for `fit` to draw."""
        return {**shapes, **self._files().weights({"encoder": shapes["encoder"]})}

    @property
    def _room(self) -> int:
        return int(self.max_length or self.positions) - 2

    @nn.nowrap
    def _prepare_on_host(self, ids: Ragged, first: int) -> Ragged:
        """Warn of texts that are too long, and cut them, so that their ends take no room in a batch."""
        lengths, room = token_counts(ids, np.arange(len(ids))), self._room
        if not len(long := np.flatnonzero(lengths > room)):
            return ids
        rule = "Only so many are read, from the start" if ids.levels == 1 else "Each is read in separate windows"
        warnings.warn(
            f"{len(long):,} of {len(ids):,} texts have more than the {room + 2} tokens that the encoder reads at once, "
            f"first text {first + long[0]} (from 0). {rule}.",
            stacklevel=5,
        )
        if ids.levels > 1:
            return ids
        runs = np.stack([np.minimum(lengths, room), np.maximum(lengths - room, 0)], 1)
        kept = np.repeat(np.tile([True, False], len(ids)), runs.ravel())
        return Ragged(np.asarray(ids.values)[: len(kept)][kept], (offsets_of(runs[:, 0]),))

    def setup(self) -> None:
        block = functools.partial(
            layers.TransformerBlock,
            self.heads,
            self.width // self.heads,
            hidden=self.hidden,
            activation=_ACTIVATIONS[self.activation],
            norm_first=False,
            dropout=self.dropout,
            epsilon=self.epsilon,
        )
        self.encoder = _Stack(
            self.vocab_size, self.width, self.positions, (self.cls_id, self.sep_id), self.depth, block
        )
        self.head = _Head(self.classes, self.pooler, self.crf, self.dropout)

    def hidden_states(self, ids: Ragged, *, train: bool = False) -> Ragged:
        """The last block's `[width]` for each token, [CLS] and [SEP] included; for words, that of each first piece."""
        flat = expect_ragged(ids, "Encoder", "'ids'").levels == 1
        windows = (_windows.cut if flat else _windows.cover)(ids, self._room)
        states = self.encoder(ids, windows, train and not self.head_only)
        return states if flat else _windows.by_word(states, ids, windows)

    def __call__(self, ids: Ragged, *, train: bool = False) -> Any:
        x: Any
        if expect_ragged(ids, "Encoder", "'ids'").levels > 1:
            x = self.hidden_states(ids, train=train)
        elif train:
            x = ops.sequence_pool(self.hidden_states(ids, train=train), self.pooling)
        else:
            windows, own = _windows.cut_once(ids, self._room)
            x = take_rows(ops.sequence_pool(self.encoder(ids, windows, False), self.pooling), own)
        if self.classes is not None:
            return self.head(x, train)
        if ids.levels > 1 or not self.normalize:
            return x
        return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(1, keepdims=True), 1e-24))


class _Stack(nn.Module):
    vocab_size: int
    width: int
    positions: int
    special: tuple[int, int]
    depth: int
    block: functools.partial[layers.TransformerBlock]

    @nn.compact
    def __call__(self, ids: Ragged, windows: _windows.Windows, train: bool) -> Ragged:
        embed = layers.Embedding(self.vocab_size, self.width, name="words")
        x = _windows.lay_out(embed(ids), embed(np.array(self.special, np.int32)), windows)
        x = layers.Positions(max_length=self.positions, name="positions")(x)
        x = layers.LayerNorm(epsilon=self.block.keywords["epsilon"], name="norm")(x)
        x = layers.Dropout(self.block.keywords["dropout"])(x, train=train)
        tuned = not train and not self.is_initializing() and on_cpu()
        for number in range(self.depth):
            block = self.block(name=f"layer{number}")
            if tuned:
                params: Any = self.get_variable("params", f"layer{number}")
                x = transformer_block(params, x, block.heads, block.activation, block.epsilon)
            else:
                x = block(x, train=train)
        return Ragged(keep_rows(is_real(x), x.values), x.offsets)


class _Head(nn.Module):
    classes: int | None
    pooler: str | None
    crf: bool
    dropout: float

    @nn.compact
    def __call__(self, x: Any, train: bool) -> Any:
        if self.pooler is not None:
            x = layers.Dense(x.shape[-1], _ACTIVATIONS[self.pooler], name="pooler")(x)
        logits = layers.Dense(self.classes, name="fc")(layers.Dropout(self.dropout)(x, train=train))
        return layers.CRF(name="crf")(logits) if self.crf and isinstance(x, Ragged) else logits
