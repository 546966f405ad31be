"""A pretrained encoder on ragged layers, with a head for texts, for pairs of texts or for words."""

import functools
from collections import OrderedDict
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fnets import layers, ops
from fnets._core import Ragged, expect_ragged, is_array, is_float, take_rows, unit_length
from fnets.models._common import may_change, pool
from fnets.models._pretrained.files import ModelFiles
from fnets.models._pretrained.parts import ACTIVATIONS, Head, Stack
from fnets.models._pretrained.windows import Windows, by_word, cover, cut, cut_pair, share_empty
from fnets.runtime import PathLike, describe, expect_count, show_all

_POOLS = ("mean", "first")


def _numbers(given: Any, field: str) -> tuple[int, ...]:
    """A field's tuple, which JSON gives back as a list."""
    if not isinstance(given, tuple | list) or not all(isinstance(n, int | np.integer) and n >= 0 for n in given):
        raise ValueError(f"{field} must be a tuple of whole numbers from 0 up, but got {given!r}.")
    return tuple(map(int, given))


def _check_activation(name: str, field: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"{field} must be one of {show_all(list(ACTIVATIONS), 9)}, but got {name!r}.")


class Encoder(nn.Module, kw_only=True):
    """A pretrained transformer with a head: a pool and a dense layer for texts, or a CRF for words.

    Make one with `from_pretrained`, and train it with `fit`. It adds [CLS] and [SEP] itself. Given one level of ids, or
    a tuple or an `OrderedDict` of two for pairs, it returns logits `[texts, classes]`, or without `classes` the pooled
    states `[texts, width]`. Given sentences, their words and each word's pieces, it returns what a `Tagger` does. Given
    its own `features`, it runs only the head.

    Attributes:
        source: the hub name or folder from which `fit` takes the tokenizer and the first weights.
        revision: the commit, tag or branch of that name on the hub.
        commit: the commit that the revision stood for in `from_pretrained`. Every file is read from it.
        model_type: the family, as its config.json names it.
        max_length: the most tokens read at once, with the special ones; by default all the `positions`. A longer
            text or pair is cut. A longer sentence to tag is read in the fewest windows of equal length; before
            that, a `Model` divides a long text at its sentences.
        head_only: have `fit` leave the encoder as it is, and run it once on each text.
        published_head: have `fit` start from the head that the model was published with. By default it does so if that
            head fits the examples' labels. False asks for a new head.
        transformers_head: have `fit` train the head that Transformers has for this family, so that `to_transformers`
            can write the model for its classes that classify and tag. For texts, that is a dense layer on [CLS]
            before the last layer; ModernBERT may take the mean. Words get no CRF, and any tag may follow any other.
        linear_probe: the head reads pooled states of length 1, and `fit` starts it from the best linear model on them.
            By default that is done with `head_only`, and for labels that have under 200 examples each.
        pooling: the "mean" of a text's states, or the "first", that of [CLS]. By default the mean, but the task "match"
            takes the pooling in the files of Sentence Transformers.
        pooler: the activation of a dense layer after the pool, which classifiers from Transformers have.
        pooler_norm: put a layer norm after that dense layer.
        sigmoid: put a sigmoid on the head's scores.
        normalize: give embeddings a length of 1.
        crf: put a CRF on the words' logits.
        truncation_side: the end of a long text that is cut off, "right" or "left".
        prompt_ids: ids that are read between [CLS] and each text. They count towards `max_length`. Sentences to tag
            get none.
        pool_start: how many states the pool skips, to leave out [CLS] and the prompt.
        prompt_end_id: an id outside the vocabulary, which may stand after a prompt at the start of a text's ids. It
            is not read, and the pool of that text skips [CLS] and the prompt.
        truncate_dim: keep only so many features of an embedding, after `normalize`.
        separators: how many stand between the texts of a pair; None for single texts. `fit` fills it in.
        token_types: mark a pair's second text by a vector of its own. `fit` fills it in.
        norm_first: normalise before each half of a block, and once more at the end.
        gated: as in `layers.TransformerBlock`.
        distance_bias: add a learned bias to the attention scores, by the distance of the two tokens.
        padding_id: a token that gets no position, and that the positions of later tokens do not count, as in RoBERTa.
        rotary_base: use rotary positions with this base, in place of a table.
        window_layers: the numbers, from 0, of the blocks that attend within a `window`, and whose rotary positions
            have the `window_rotary_base`.
        fused_attention: with `mixed_precision` on an NVIDIA GPU, attend in cuDNN's fused kernel. That has no dropout on
            the attention weights, so there is then none on any device.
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
    source: str | None = may_change(None)
    max_length: int | None = may_change(None)
    head_only: bool = may_change(False)
    classes: int | None = None
    pooling: str | None = None
    pooler: str | None = None
    normalize: bool = False
    crf: bool = True
    truncation_side: str = "right"
    prompt_ids: tuple[int, ...] = ()
    pool_start: int = 0
    truncate_dim: int | None = None
    revision: str | None = may_change(None)
    linear_probe: bool | None = None
    pooler_norm: bool = False
    sigmoid: bool = False
    separators: int | None = None
    token_types: bool | None = None
    norm_first: bool = False
    gated: bool = False
    distance_bias: bool = False
    rotary_base: float | None = None
    window: int | None = None
    window_layers: tuple[int, ...] = ()
    window_rotary_base: float | None = None
    fused_attention: bool = may_change(False)
    commit: str | None = may_change(None)
    prompt_end_id: int | None = None
    published_head: bool | None = may_change(None)
    model_type: str | None = may_change(None)
    transformers_head: bool = may_change(False)
    padding_id: int | None = may_change(None)

    def __post_init__(self) -> None:
        if self.transformers_head:
            object.__setattr__(self, "crf", False)
        length = self.max_length
        if length is not None and not (isinstance(length, int | np.integer) and 3 <= length <= self.positions):
            raise ValueError(
                f"max_length must be a whole number from 3 to this encoder's {self.positions} positions, "
                f"but got {length!r}."
            )
        if self.pooling not in (None, *_POOLS):
            raise ValueError(f"pooling must be 'mean' or 'first', but got {self.pooling!r}.")
        _check_activation(self.activation, "activation")
        if self.pooler:
            _check_activation(self.pooler, "pooler")
        if self.truncate_dim is not None:
            expect_count(self.truncate_dim, "Encoder", "'truncate_dim'")
        for field in ("prompt_ids", "window_layers"):
            object.__setattr__(self, field, _numbers(getattr(self, field), field))
        if self.truncation_side not in ("right", "left"):
            raise ValueError(f"truncation_side must be 'right' or 'left', but got {self.truncation_side!r}.")
        if self.prompt_ids and self.truncation_side == "left":
            raise ValueError("The truncation_side 'left' would cut off the prompt_ids. Leave one of the two out.")
        if (self.prompt_ids or self.separators) and self.added_tokens(levels=1) >= self.token_limit:
            if self.prompt_ids:
                cause = "The prompt leaves a text"
            else:
                cause = "The special tokens leave a pair"
            raise ValueError(f"{cause} none of the {self.token_limit} tokens. Give a larger max_length.")
        super().__post_init__()

    @classmethod
    def from_pretrained(cls, source: PathLike, *, revision: str | None = None, **fields: Any) -> Self:
        """The encoder of a hub name or a folder, for `fit` to train. `fields` are any attributes.

        It takes the architecture, the weights and the tokenizer. If the model has a head that fits the examples, `fit`
        keeps it. A new head learns on texts without a prompt, of up to `max_length` tokens, and predicts on the same.
        """
        files = ModelFiles(source, revision)
        return cls(source=files.source, revision=revision, commit=files.commit, **files.fields() | fields)

    @property
    def token_limit(self) -> int:
        """The most tokens that it reads at once, with the special ones."""
        return int(self.max_length or self.positions)

    @nn.nowrap
    def _special(self, levels: int) -> list[list[int]]:
        """The ids that a window has before its first text, and after each."""
        prompt = self.prompt_ids if levels == 1 else ()
        between = [[self.sep_id] * self.separators] if self.separators else []
        return [[self.cls_id, *prompt], *between, [self.sep_id]]

    @nn.nowrap
    def added_tokens(self, levels: int = 1) -> int:
        """How many special tokens it adds to a text or a pair or, with 2 `levels`, to a window of words."""
        return sum(map(len, self._special(levels)))

    @nn.nowrap
    def _texts_of(self, ids: Any) -> list[Ragged]:
        # A plain dict is refused, since JAX sorts its keys, which could swap the texts.
        if isinstance(ids, OrderedDict):
            texts = list(ids.values())
        elif isinstance(ids, tuple):
            texts = list(ids)
        else:
            texts = [ids]
        if self.separators:
            count = 2
            takes = "pairs, as a tuple of two Raggeds"
        else:
            count = 1
            takes = "single texts, as one Ragged"
        if len(texts) != count:
            raise TypeError(f"This Encoder reads {takes}, but got {describe(ids)}. Pass that.")
        return [expect_ragged(text, "Encoder", "'ids'") for text in texts]

    @nn.nowrap
    def _windows_of(self, texts: list[Ragged]) -> list[Windows]:
        added = self.added_tokens(texts[0].levels)
        if self.separators:
            return list(cut_pair(texts[0], texts[1], self.token_limit - added, added, self.truncation_side))
        if texts[0].levels > 1:
            return [cover(texts[0], self.token_limit - added)]
        return [cut(texts[0], self.token_limit - added, added, self.truncation_side)]

    @nn.nowrap
    def _block(self, number: int) -> functools.partial[layers.TransformerBlock]:
        has_window = number in self.window_layers
        return functools.partial(
            layers.TransformerBlock,
            self.heads,
            self.width // self.heads,
            hidden=self.hidden,
            activation=ACTIVATIONS[self.activation],
            norm_first=self.norm_first,
            attention_norm=number > 0 or not self.norm_first,  # The embeddings have just been through a norm.
            dropout=self.dropout,
            epsilon=self.epsilon,
            gated=self.gated,
            attention_dropout=0.0 if self.fused_attention else None,
            fused_length=self.token_limit if self.fused_attention else None,
            window=self.window if has_window else None,
            rotary_base=self.window_rotary_base if has_window else self.rotary_base,
        )

    def setup(self) -> None:
        self.encoder = Stack(
            self.vocab_size,
            self.width,
            positions=self.positions if self.rotary_base is None else None,
            blocks=tuple(map(self._block, range(self.depth))),
            distance_heads=self.heads if self.distance_bias else None,
            token_types=bool(self.token_types),
            last_norm=self.norm_first,
            epsilon=self.epsilon,
            dropout=self.dropout,
            padding_id=self.padding_id,
        )
        norm_epsilon = self.epsilon if self.pooler_norm else None
        head_dropout = 0.0 if self.linear_probe else self.dropout
        self.head = Head(self.classes, self.pooler, norm_epsilon, self.crf, head_dropout)

    def hidden_states(self, ids: Any, *, train: bool = False) -> Ragged:
        """A Ragged with the last block's state `[width]` for each token, the special tokens included.

        Given sentences of words, it has the state of each word's first piece.
        """
        texts = self._without_prompt_ends(self._texts_of(ids))
        windows = self._windows_of(texts)
        states = self.encoder(texts, self._special(texts[0].levels), windows, train and not self.head_only)
        if texts[0].levels == 1:
            return states
        return by_word(states, texts[0], windows[0])

    @nn.nowrap
    def _without_prompt_ends(self, texts: list[Ragged]) -> list[Ragged]:
        if self.prompt_end_id is None:
            return texts
        return [ops.sequence_erase(text, [self.prompt_end_id]) for text in texts]

    @nn.nowrap
    def _pool_starts(self, ids: Ragged) -> jax.Array | int | None:
        """How many states the pool skips: for each text, or for all. None if it skips none."""
        if self.prompt_end_id is None:
            return self.pool_start or None
        positions = ops.sequence_positions(ids)
        skipped = positions.map(lambda position, id: jnp.where(id == self.prompt_end_id, position + 1, 0), ids)
        return jnp.maximum(pool(skipped, "max"), self.pool_start)

    @nn.nowrap
    def _pooled(
        self, texts: list[Ragged], windows: list[Windows], starts: jax.Array | int | None, train: bool
    ) -> jax.Array:
        """`[windows, width]`, from the states after the first so many `starts`."""
        stack = functools.partial(self.encoder, texts, self._special(levels=1), windows, train and not self.head_only)
        if self.pooling == "first" and starts is None:
            return stack(only_first=True)
        states = stack()
        if starts is not None:
            starts = jnp.minimum(states.lengths, starts)
            states = ops.sequence_slice(states, starts, states.lengths - starts)
        return pool(states, self.pooling or "mean")

    def features(self, ids: Any, *, train: bool = False) -> Any:
        """What the head reads: `[texts, width]`, or for sentences a Ragged with a `[width]` for each word."""
        texts = self._texts_of(ids)
        if texts[0].levels > 1:
            return self.hidden_states(ids, train=train)
        starts = self._pool_starts(texts[0])
        texts = self._without_prompt_ends(texts)
        windows = self._windows_of(texts)
        if train:
            pooled = self._pooled(texts, windows, starts, train)
        else:
            windows, own = share_empty(windows)
            pooled = take_rows(self._pooled(texts, windows, starts, train), own)
        if self.linear_probe:
            return unit_length(pooled)
        return pooled

    def __call__(self, ids: Any, *, train: bool = False) -> Any:
        is_features = (is_array(ids) or isinstance(ids, Ragged)) and is_float(ids)
        x = ids if is_features else self.features(ids, train=train)
        if self.classes:
            if self.sigmoid:
                return jax.nn.sigmoid(self.head(x, train))
            return self.head(x, train)
        if isinstance(x, Ragged):
            return x
        if self.normalize:
            x = unit_length(x)
        return x[:, : self.truncate_dim]
