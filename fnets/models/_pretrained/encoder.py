"""A BERT or DistilBERT encoder on ragged layers, with a head for texts or for words."""

import dataclasses
import functools
import math
import warnings
from typing import Any, NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnets import layers, ops
from fnets._core import PathLike, Ragged, expect_ragged, is_real, keep_rows, show_all, take_rows
from fnets.data import Dataset, Tokenizer
from fnets.models._common import expect_one_sequence
from fnets.models._pretrained.bert import BertFiles
from fnets.models._pretrained.windows import Windows, by_word, cover, cut, lay_out, share_empty
from fnets.optimizers import scale_by_name


def _gelu(x: jax.Array) -> jax.Array:
    """The exact one. `jax.nn.gelu` computes it from erfc, which costs several times as much."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


_ACTIVATIONS: dict[str, Any] = {"gelu": _gelu, "gelu_tanh": jax.nn.gelu, "relu": jax.nn.relu, "tanh": jnp.tanh}
_POOLS = ("mean", "first")
_MAY_CHANGE = {"may_change": True}
_STORED_IF_SET = {"stored_if_set": True}  # fnets 0.1 lacks the field, and can rebuild an encoder that does not name it.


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
            text is cut. A longer sentence to tag is read in the fewest windows of equal length.
        head_only: have `fit` leave the encoder as it is.
        pooling: the "mean" of a text's states, or the "first", that of [CLS].
        pooler: the activation of a dense layer after the pool, which classifiers from Transformers have.
        normalize: give embeddings a length of 1.
        crf: put a CRF on the words' logits.
        truncation_side: the end of a long text that is cut off, "right" or "left".
        prompt_ids: ids, with spaces between them, that are read between [CLS] and each text. They count towards
            `max_length`. Sentences to tag get none.
        pool_start: how many states the pool skips, to leave out [CLS] and the prompt.
        truncate_dim: keep only so many features of an embedding, after `normalize`.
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
    truncation_side: str = dataclasses.field(default="right", metadata=_STORED_IF_SET)
    prompt_ids: str = dataclasses.field(default="", metadata=_STORED_IF_SET)
    pool_start: int = dataclasses.field(default=0, metadata=_STORED_IF_SET)
    truncate_dim: int | None = dataclasses.field(default=None, metadata=_STORED_IF_SET)

    def __post_init__(self) -> None:
        length = self.max_length
        if length is not None and not (isinstance(length, int | np.integer) and 3 <= length <= self.positions):
            raise ValueError(
                f"max_length must be a whole number from 3 to this encoder's {self.positions} positions, "
                f"but got {length!r}."
            )
        if self.pooling not in _POOLS:
            raise ValueError(f"pooling must be 'mean' or 'first', but got {self.pooling!r}.")
        if self.truncation_side not in ("right", "left"):
            raise ValueError(f"truncation_side must be 'right' or 'left', but got {self.truncation_side!r}.")
        if self.prompt_ids and self.truncation_side == "left":
            raise ValueError(
                "The truncation_side 'left' would cut off the prompt. Remove it from tokenizer_config.json, or remove "
                "the default_prompt_name from config_sentence_transformers.json."
            )
        if self.prompt_ids and len(self._special(levels=1)) >= self._limit:
            raise ValueError(f"The prompt leaves a text none of the {self._limit} tokens. Give a larger max_length.")
        super().__post_init__()

    @classmethod
    def from_pretrained(cls, source: PathLike, **fields: Any) -> Self:
        """The encoder of a hub name or a folder, with a new head for `fit` to train. `fields` are any attributes.

        It takes the architecture, the weights and the tokenizer, but no length limit, prompt or pooling.
        """
        files = BertFiles(source)
        return cls(source=files.source, **files.fields() | fields)

    @nn.nowrap
    def defaults(self, data: Dataset) -> dict[str, Any]:
        """The default options of `fit` for this data."""
        expect_one_sequence(data, "Encoder", ("text", "words", "ids"))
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
        return self._files().tokenizer

    @nn.nowrap
    def initialize(self, shapes: Any) -> Any:
        """The pretrained weights under "encoder". The head is left open, for `fit` to draw."""
        return {**shapes, **self._files().weights({"encoder": shapes["encoder"]})}

    @property
    def _limit(self) -> int:
        return int(self.max_length or self.positions)

    @nn.nowrap
    def _special(self, levels: int) -> tuple[int, ...]:
        """The ids that are added to each window. The last goes after its text, and the others before."""
        prompt = self.prompt_ids.split() if levels == 1 else []
        return self.cls_id, *map(int, prompt), self.sep_id

    @nn.nowrap
    def _windows_of(self, ids: Ragged) -> Windows:
        added = len(self._special(ids.levels))
        if ids.levels > 1:
            return cover(ids, self._limit - added)
        return cut(ids, self._limit - added, added, self.truncation_side)

    @nn.nowrap
    def reading_limits(self) -> dict[str, Any]:
        """The options of its input, which warns of texts that are too long and cuts them before they are batched."""
        return {"max_length": self._limit, "reserved": len(self._special(levels=1)), "cut": self.truncation_side}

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
        self.encoder = _Stack(self.vocab_size, self.width, self.positions, self.depth, block)
        self.head = _Head(self.classes, self.pooler, self.crf, self.dropout)

    def hidden_states(self, ids: Ragged, *, train: bool = False) -> Ragged:
        """The last block's `[width]` for each token, the added ones included; for words, that of each first piece."""
        flat = expect_ragged(ids, "Encoder", "'ids'").levels == 1
        windows = self._windows_of(ids)
        states = self.encoder(ids, self._special(ids.levels), windows, train and not self.head_only)
        return states if flat else by_word(states, ids, windows)

    @nn.nowrap
    def _pool(self, states: Ragged) -> jax.Array:
        if self.pool_start:
            start = jnp.minimum(states.lengths, self.pool_start)
            states = ops.sequence_slice(states, start, states.lengths - start)
        return cast(jax.Array, ops.sequence_pool(states, self.pooling))

    def __call__(self, ids: Ragged, *, train: bool = False) -> Any:
        x: Any
        if expect_ragged(ids, "Encoder", "'ids'").levels > 1:
            x = self.hidden_states(ids, train=train)
        elif train:
            x = self._pool(self.hidden_states(ids, train=train))
        else:
            windows, own = share_empty(self._windows_of(ids))
            x = take_rows(self._pool(self.encoder(ids, self._special(ids.levels), windows, False)), own)
        if self.classes is not None:
            return self.head(x, train)
        if ids.levels > 1:
            return x
        if self.normalize:
            x = x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(1, keepdims=True), 1e-24))
        return x[:, : self.truncate_dim]


class _Stack(nn.Module):
    vocab_size: int
    width: int
    positions: int
    depth: int
    block: functools.partial[layers.TransformerBlock]

    @nn.compact
    def __call__(self, ids: Ragged, special: tuple[int, ...], windows: Windows, train: bool) -> Ragged:
        embed = layers.Embedding(self.vocab_size, self.width, name="words")
        x = lay_out(embed(ids), embed(np.array(special, np.int32)), windows)
        x = layers.Positions(max_length=self.positions, name="positions")(x)
        x = layers.LayerNorm(epsilon=self.block.keywords["epsilon"], name="norm")(x)
        x = layers.Dropout(self.block.keywords["dropout"])(x, train=train)
        for number in range(self.depth):
            x = self.block(name=f"layer{number}")(x, train=train)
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


class Published(NamedTuple):
    """A model as its authors run it. `task` is the name of one of `fnets.tasks`."""

    module: Encoder
    params: Any
    tokenizer: Tokenizer
    task: str
    labels: list[str]
    width: int  # Of an embedding.


def read_published(source: PathLike, max_length: int | None) -> Published:
    files = BertFiles(source, whole=True)
    task, labels, head = files.head()
    fields = files.fields() | files.reading() | head
    if max_length is not None:
        fields["max_length"] = max_length
    module = Encoder(**fields, source=files.source)
    one_token = Ragged(np.zeros(1, np.int32), (np.arange(2, dtype=np.int32),))
    params = files.weights(jax.eval_shape(lambda: module.init(jax.random.key(0), one_token))["params"])
    if files.unreachable:
        warnings.warn(
            f"The hub cannot be asked whether {files.name} has {show_all(list(files.unreachable), 4)}, so any settings "
            "there are left out; without modules.json, embeddings are a plain mean. Load it once with a network.",
            stacklevel=3,
        )
    return Published(
        module, params, files.tokenizer, task, labels, min(module.width, module.truncate_dim or module.width)
    )
