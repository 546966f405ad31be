"""An encoder and a decoder with attention, recurrent or a transformer, with beam search."""

import math
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import Ragged, Size, expect_ragged, is_float, refuse
from fnets.models._common import may_change, pool_words
from fnets.runtime import expect_count, show

_BOUNDARY = 0  # The id that starts and ends a target.
_LANES = 32
SMALL_SEQ2SEQ: dict[str, Any] = {"architecture": "lstm", "width": 128, "dropout": 0.25}
_CACHED_TOKENS = 40_000  # Over all hypotheses that are searched at once.


class _Tied(nn.Module):
    """The targets' embedding, which is also the last layer."""

    classes: int
    width: int

    def setup(self) -> None:
        self.w = self.param("w", nn.initializers.normal(self.width**-0.5), (self.classes, self.width), jnp.float32)
        self.b = self.param("b", nn.initializers.zeros, (self.classes,), jnp.float32)

    def __call__(self, ids: Any) -> Any:
        return ops.embedding(ids, self.w, name="target") * math.sqrt(self.width)

    def logits(self, x: Any) -> Any:
        return ops.fc(x, self.w.T, self.b)


class _Transformer(nn.Module):
    depth: int
    heads: int
    width: int
    dropout: float

    def setup(self) -> None:
        sizes = (self.heads, self.width // self.heads)
        options: dict[str, Any] = {"hidden": 2 * self.width, "activation": jax.nn.relu, "dropout": self.dropout}
        self.encoder = [layers.TransformerBlock(*sizes, **options, attention_dropout=0.0) for _ in range(self.depth)]
        self.decoder = [layers.DecoderBlock(*sizes, **options, attention_dropout=0.0) for _ in range(self.depth)]
        self.positions = layers.Positions()
        self.norm = layers.LayerNorm()

    def encode(self, x: Ragged, train: bool) -> Ragged:
        x = self.positions(x)
        for block in self.encoder:
            x = block(x, train=train)
        return self.norm(x)

    def decode(self, x: Ragged, memory: Ragged, train: bool, weigh: bool) -> tuple[Ragged, Any]:
        x = self.positions(x)
        for block in self.decoder[:-1]:
            x = block(x, memory, train=train)
        last = self.decoder[-1](x, memory, train=train, return_weights=weigh)
        if weigh:
            return last
        return last, None

    def start(self, memory: Ragged, count: Size, max_length: int) -> tuple[Any, Any]:
        caches = [block.empty_cache(count, max_length, memory.dtype) for block in self.decoder]
        return caches, [block.project_memory(memory) for block in self.decoder]

    def step(self, state: Any, x: jax.Array, static: Any) -> tuple[Any, jax.Array]:
        x = self.positions.step(state[0].lengths, x)
        caches = []
        for block, cache, memory in zip(self.decoder, state, static, strict=True):
            cache, x = block.step(cache, x, memory)
            caches.append(cache)
        return caches, x


class _AttentiveLSTM(nn.Module):
    """An LSTM and then attention over the memory, each with a residual. The next layer's LSTM sees the result."""

    heads: int
    width: int
    dropout: float

    def setup(self) -> None:
        self.lstm = layers.LSTM(self.width)
        self.drop = layers.Dropout(self.dropout)
        self.norm1 = layers.LayerNorm()
        self.norm2 = layers.LayerNorm()
        self.query, self.key, self.value = (layers.Dense(self.width) for _ in range(3))

    def __call__(self, x: Ragged, memory: Ragged, train: bool, weigh: bool) -> tuple[Ragged, Any]:
        x = x + self.drop(self.lstm(self.norm1(x)), train=train)
        found: Any = ops.scaled_dot_product_attention(
            self.query(self.norm2(x)), *self.project_memory(memory), heads=self.heads, return_weights=weigh
        )
        attended, weights = found if weigh else (found, None)
        return x + self.drop(attended, train=train), weights

    def project_memory(self, memory: Ragged) -> tuple[Ragged, Ragged]:
        return self.key(memory), self.value(memory)

    def step(self, state: Any, x: jax.Array, memory: Any) -> tuple[Any, jax.Array]:
        state, out = self.lstm.step(state, self.norm1(x))
        x = x + out
        return state, x + memory[0].attend(self.query(self.norm2(x)), memory[1], heads=self.heads)


class _Recurrent(nn.Module):
    depth: int
    heads: int
    width: int
    dropout: float

    def setup(self) -> None:
        self.encoder = [layers.LSTM(self.width // 2, bidirectional=True) for _ in range(self.depth)]
        self.norms = [layers.LayerNorm() for _ in range(self.depth)]
        self.decoder = [_AttentiveLSTM(self.heads, self.width, self.dropout) for _ in range(self.depth)]
        self.positions = layers.Positions()
        self.drop = layers.Dropout(self.dropout)

    def encode(self, x: Ragged, train: bool) -> Ragged:
        for lstm, norm in zip(self.encoder, self.norms, strict=True):
            x = norm(x + self.drop(lstm(x), train=train))
        return self.positions(x)

    def decode(self, x: Ragged, memory: Ragged, train: bool, weigh: bool) -> tuple[Ragged, Any]:
        for layer in self.decoder:
            x, weights = layer(x, memory, train, weigh and layer is self.decoder[-1])
        return x, weights

    def start(self, memory: Ragged, count: Size, max_length: int) -> tuple[Any, Any]:
        zeros = jnp.zeros((count, self.width), memory.dtype)
        return [(zeros, zeros)] * self.depth, [layer.project_memory(memory) for layer in self.decoder]

    def step(self, state: Any, x: jax.Array, static: Any) -> tuple[Any, jax.Array]:
        states = []
        for layer, own, memory in zip(self.decoder, state, static, strict=True):
            own, x = layer.step(own, x, memory)
            states.append(own)
        return states, x


_ARCHITECTURES = {"lstm": _Recurrent, "transformer": _Transformer}


class Seq2Seq(nn.Module):
    """An encoder and a decoder with attention, for the task "generate".

    The source is a Ragged of ids or of frames. Given it alone, the net returns the `ops.Hypotheses` of a beam search,
    with no tokens for an empty source. Given also `previous`, the id 0 and then each target's ids, it returns a Ragged
    of logits `[classes]` for the token after each. With `return_weights`, it returns those and the last layer's
    attention weights: a Ragged of vectors `[heads]`, nested by sequence, token of `previous` and token of the source.

    Attributes:
        vocab_size: for a source of ids, the rows of their embedding; `fit` fills it in.
        classes: the targets' ids; `fit` fills it in.
        architecture: "lstm" or "transformer". By default `fit` chooses it, the width and the dropout: with 200,000
            target tokens or more a transformer of 256 and 0.15, and with fewer an LSTM of 128 and 0.25. Outside
            `fit`, the default is an LSTM of 128 with no dropout.
        depth: the layers of the encoder, and of the decoder.
        max_length: the most tokens in an answer, with its end. `fit` makes it twice the longest target's, and at least
            32. Only a search needs it.
        max_source_length: a longer source is an error. Attention's time grows with the square of the length.
        beam, n_best, length_penalty: see `ops.beam_search`.
    """

    _: KW_ONLY
    vocab_size: int | None = None
    classes: int | None = None
    architecture: str | None = None
    width: int | None = None
    depth: int = 2
    heads: int = 4
    dropout: float | None = None
    max_length: int | None = may_change(None)
    max_source_length: int = may_change(4096)
    beam: int = may_change(5)
    n_best: int = may_change(1)
    length_penalty: float = may_change(1.0)

    def setup(self) -> None:
        if self.architecture is None:
            architecture = SMALL_SEQ2SEQ["architecture"]
        else:
            architecture = self.architecture
        if architecture not in _ARCHITECTURES:
            raise ValueError(f"Seq2Seq: 'architecture' must be 'lstm' or 'transformer', but is {show(architecture)}.")
        if self.width is None:
            width = SMALL_SEQ2SEQ["width"]
        else:
            width = expect_count(self.width, "Seq2Seq", "'width'")
        classes = expect_count(self.classes, "Seq2Seq", "'classes'")
        for name in ("depth", "heads", "max_source_length", "beam", "n_best"):
            expect_count(getattr(self, name), "Seq2Seq", f"'{name}'")
        if self.max_length is not None:
            expect_count(self.max_length, "Seq2Seq", "'max_length'")
        if width % math.lcm(2, self.heads):
            raise ValueError(f"Seq2Seq: 'width' must be even and a multiple of {self.heads} heads, not {width}.")
        if self.n_best > self.beam:
            raise ValueError(f"Seq2Seq: a beam of {self.beam} cannot give the {self.n_best} best. Widen it.")
        self.source = layers.Embedding(self.vocab_size, width, w_init=nn.initializers.normal(width**-0.5))
        self.frames = layers.Dense(width)
        self.target = _Tied(classes, width)
        self.net = _ARCHITECTURES[architecture](self.depth, self.heads, width, self.dropout or 0.0)
        self.drop = layers.Dropout(self.dropout or 0.0)
        self.norm = layers.LayerNorm()

    def _encode(self, source: Ragged, train: bool) -> Ragged:
        x: Any
        if is_float(expect_ragged(source, "Seq2Seq", "the source")):
            x = self.frames(source)
        else:
            x = self.source(source) * math.sqrt(self.target.width)
        if x.levels > 1:
            x = pool_words(x, "average")
        lengths = jnp.asarray(x.lengths)
        limit = self.max_source_length
        refuse(
            lengths > limit,
            f"Seq2Seq: the source of example {{sequence}} has {{tokens}} tokens, more than max_source_length={limit}. "
            "Split it into sentences, or raise that field.",
            lambda at: {"sequence": at, "tokens": lengths[at]},
        )
        x = ops.sequence_slice(x, 0, jnp.minimum(lengths, limit))  # So that the error does not wait for the attention.
        return self.net.encode(self.drop(x, train=train), train)

    def _step(self, state: Any, tokens: jax.Array, static: Any) -> tuple[Any, jax.Array]:
        state, x = self.net.step(state, self.target(tokens), static)
        return state, self.target.logits(self.norm(x))

    def __call__(
        self, source: Ragged, previous: Ragged | None = None, *, train: bool = False, return_weights: bool = False
    ) -> Any:
        memory = self._encode(source, train)
        if previous is not None or self.is_initializing():
            if previous is None:
                previous = Ragged(jnp.zeros(memory.values.shape[0], jnp.int32), memory.offsets)
            x, weights = self.net.decode(self.drop(self.target(previous), train=train), memory, train, return_weights)
            logits = self.target.logits(self.norm(x))
            if return_weights:
                return logits, weights
            return logits
        if return_weights:
            raise ValueError("Seq2Seq: the weights are those for given tokens. Pass them as 'previous'.")
        return self._search(source, memory)

    def search(
        self,
        source: Ragged,
        *,
        beam: int | None = None,
        max_length: int | None = None,
        max_lengths: jax.Array | None = None,
        **sampling: Any,
    ) -> ops.Hypotheses:
        """Search for each source's answers, with these options in place of the net's fields.

        Call it through `apply(..., method="search")`.

        Args:
            max_lengths: a limit for each source, within `max_length`.
            sampling: with a `key`, and any other options of `ops.sampling_search`, it samples.
        """
        return self._search(source, self._encode(source, train=False), beam, max_length, max_lengths, **sampling)

    def _search(
        self,
        source: Ragged,
        memory: Ragged,
        beam: int | None = None,
        max_length: int | None = None,
        max_lengths: jax.Array | None = None,
        **sampling: Any,
    ) -> ops.Hypotheses:
        if sampling:
            beam = 1
        beam = beam or self.beam
        max_length = max_length or self.max_length
        if max_length is None:
            raise ValueError("Seq2Seq: a search needs the most tokens in an answer. Set the field 'max_length'.")
        state, static = self.net.start(memory, source.lengths.shape[0], max_length)
        limits = max_length if max_lengths is None else max_lengths
        options: dict[str, Any] = {
            "start": _BOUNDARY,
            "end": _BOUNDARY,
            "max_length": max_length,
            "static": static,
            "max_lengths": jnp.where(source.lengths > 0, limits, 0),
            "lanes": min(max(_CACHED_TOKENS // (beam * max_length), 1), _LANES),
        }
        if sampling:
            return ops.sampling_search(self._step, state, **sampling, **options)
        n_best = min(self.n_best, beam)
        return ops.beam_search(
            self._step, state, beam=beam, n_best=n_best, length_penalty=self.length_penalty, **options
        )
