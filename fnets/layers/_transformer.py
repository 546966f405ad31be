"""Transformer blocks, for encoders and decoders."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import (
    Batch,
    Ragged,
    RaggedOrArray,
    Size,
    expect_array,
    expect_ragged,
    expect_rate,
    is_traced,
    sequence_width,
    store_of,
    width_of,
)
from fnets.layers._attention import Projection
from fnets.layers._basic import Dropout, Layer
from fnets.layers._block import KEYS, Block, keys_and_values, shared_trace
from fnets.ops import KeyValueCache, ScoreMod, StaticSequence
from fnets.runtime import describe, expect_count


class _BlockAttention(Layer):
    """The parameters of a block's attention, named as in `MultiHeadAttention`."""

    @nn.compact
    def __call__(self, width: int, inner: int, key_width: int) -> dict[str, Any]:
        shapes = {
            "query": (width, inner),
            "key": (key_width, inner),
            "value": (key_width, inner),
            "output": (inner, width),
        }
        return {name: Projection(name=name)(*shape) for name, shape in shapes.items()}


class _Norm(Layer):
    """The parameters of a layer norm."""

    @nn.compact
    def __call__(self, width: int) -> dict[str, jax.Array]:
        return {"w": self._parameter("w", nn.initializers.ones, width), "b": self._zeros("b", width)}


@contextlib.contextmanager
def _errors_of(who: str) -> Iterator[None]:
    """Put a layer's name on its operators' errors. A `Block` cannot hold it, or no two would share a trace."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"{who}: {str(error).removeprefix('scaled_dot_product_attention: ')}",)
        raise


def _is_static_function(activation: Any, width: int) -> bool:
    """Whether an activation can be a static argument. One that has or closes over parameters cannot."""
    if isinstance(activation, nn.Module) or not isinstance(activation, Hashable) or not callable(activation):
        return False
    return not is_traced(jax.make_jaxpr(lambda: activation(jnp.zeros((1, width), jnp.float32)))().consts)


class _Transformer(Layer):
    heads: int
    head_size: int
    _: KW_ONLY
    hidden: int | None = None
    activation: Callable[[jax.Array], jax.Array] = jax.nn.gelu
    causal: bool = False
    norm_first: bool = True
    dropout: float = 0.0
    epsilon: float = 1e-5
    attention_dropout: float | None = None
    gated: bool = False
    attention_norm: bool = True

    @nn.nowrap
    def _width(self, x: Any, argument: str) -> int:
        width = width_of(x, self._who, argument)
        if isinstance(x, Ragged):
            return sequence_width(x, self._who, argument)
        expect_array(x, self._who, argument, ("batch", "time", "width"))
        return width

    @nn.nowrap
    def _block(self, train: bool) -> Block:
        dropout = self.dropout
        attention_dropout = dropout if self.attention_dropout is None else self.attention_dropout
        expect_rate(dropout, self._who)
        expect_rate(attention_dropout, self._who)
        if not train:
            dropout = 0.0
            attention_dropout = 0.0
        return Block(
            self.heads,
            self.activation,
            self.causal,
            self.norm_first,
            dropout,
            attention_dropout,
            self.epsilon,
            self.gated,
        )

    @nn.nowrap
    def _run(
        self, block: Block, x: Any, *, bias: Any = None, memory: Any = None, weigh: bool = False
    ) -> tuple[Any, Any]:
        who = self._who
        width = self._width(x, "the input")
        inner = expect_count(self.heads, who, "'heads'") * expect_count(self.head_size, who, "'head_size'")
        hidden = expect_count(self.hidden or 4 * width, who, "'hidden'")
        fc1_width = 2 * hidden if self.gated else hidden
        attention = _BlockAttention(name="attention")
        params = {
            "attention": attention(width, inner, width),
            "norm1": _Norm(name="norm1")(width) if self.attention_norm else None,
            "fc1": Projection(name="fc1")(width, fc1_width),
            "fc2": Projection(name="fc2")(hidden, width),
            "norm2": _Norm(name="norm2")(width),
        }
        keys: list[Any] = [None] * KEYS
        if block.dropout or block.attention_dropout:
            key_count = 3 if memory is None else KEYS
            more = [Dropout(block.dropout) for _ in range(key_count - 1)]
            keys = [part.dropout_key() for part in (attention, *more)]
        if memory is not None:
            cross = _BlockAttention(name="cross_attention")(width, inner, self._width(memory, "the memory"))
            params |= {"cross_attention": cross, "cross_norm": _Norm(name="cross_norm")(width)}
        if block.fused_length is not None:  # In an eager call, the shared trace could not raise.
            ops.check_fused_length(x, block.fused_length, who)
        with _errors_of(who):
            # Outside a jit, the weights need less room. A score_mod may close over parameters.
            needs_own_trace = weigh or block.score_mod or self.is_initializing()
            if not needs_own_trace and _is_static_function(self.activation, hidden):
                out = shared_trace(params, keys, x, bias, memory, block=block, tuning=ops.current_tuning())
                weights = None
            elif memory is None:
                out = block(params, keys, x, bias, is_chunked=False)
                weights = None
            else:
                out, weights = block.with_memory(params, keys, x, memory, weigh)
        if isinstance(out, Ragged):
            out = Ragged(store_of(out), x.offsets)
        return out, weights


class TransformerBlock(_Transformer):
    """Self-attention, then a feed-forward net, each with a residual and a layer norm. The width stays as it is.

    Attributes:
        hidden: the width inside the feed-forward net; four times the input's by default.
        norm_first: normalise before each half. BERT normalises after the residual.
        dropout: on each half's output, when `train` is true.
        attention_dropout: on the attention weights; by default the same.
        gated: make the feed-forward net's first layer twice as wide, and multiply the activation of its first half by
            its second half, as in GeGLU and SwiGLU.
        attention_norm: False leaves out the attention's layer norm, for an input that has just been through one.
        window, rotary_base, fused_length: as in `ops.scaled_dot_product_attention`, like a call's `position_bias`
            and `score_mod`.
    """

    _: KW_ONLY
    window: int | None = None
    rotary_base: float | None = None
    fused_length: int | None = None

    @nn.compact
    def __call__(
        self,
        x: RaggedOrArray,
        *,
        train: bool = False,
        position_bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
    ) -> RaggedOrArray:
        block = dataclasses.replace(self._block(train), score_mod=score_mod)
        return self._run(block, x, bias=position_bias)[0]

    @nn.compact
    def first(
        self,
        x: Ragged,
        *,
        train: bool = False,
        position_bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
    ) -> jax.Array:
        """The result for each sequence's first token, `[sequences, width]`, or zeros for an empty sequence.

        It spares all other tokens the feed-forward net. Use it for the last block under a head that reads only [CLS].
        """
        expect_ragged(x, self._who, "the input", levels=1)
        block = dataclasses.replace(self._block(train), score_mod=score_mod, only_first=True)
        return self._run(block, x, bias=position_bias)[0]

    @nn.nowrap
    def _block(self, train: bool) -> Block:
        return dataclasses.replace(
            super()._block(train), window=self.window, rotary_base=self.rotary_base, fused_length=self.fused_length
        )


class DecoderBlock(_Transformer):
    """Causal self-attention, attention over a `memory` if one is given, and a feed-forward net. See `TransformerBlock`.

    A call takes whole sequences, for training, and creates the parameters. With `return_weights`, it returns its result
    and the attention weights over the memory: a Ragged of vectors `[heads]`, nested by sequence, token and token of the
    memory. `step` takes one token of each sequence, on the same parameters.
    """

    _: KW_ONLY
    causal: bool = True

    @nn.compact
    def __call__(
        self, x: RaggedOrArray, memory: Batch | None = None, *, train: bool = False, return_weights: bool = False
    ) -> Any:
        if return_weights and memory is None:
            raise ValueError(f"{self._who}: the weights are those of the attention over a memory. Give one.")
        out, weights = self._run(self._block(train), x, memory=memory, weigh=return_weights)
        if return_weights:
            return (out, weights)
        return out

    @nn.nowrap
    def _params(self, *, with_memory: bool) -> Any:
        params = self.variables.get("params", {})
        if not params or with_memory != ("cross_attention" in params):
            kind = "with a memory" if with_memory else "without a memory"
            raise ValueError(
                f"{self._who}: its parameters come from a call on whole sequences, and it has had none {kind}. "
                "Let init make that call, and then decode alike."
            )
        return {"norm1": None, **params}

    def empty_cache(self, rows: Size, max_length: int, dtype: Any = jnp.float32) -> KeyValueCache:
        """The state before the first `step`, with room for `max_length` tokens in each row.

        A search needs a row for each sequence, and room for its own `max_length` plus the longest prompt.
        """
        return KeyValueCache.empty(rows, max_length, self.heads * self.head_size, dtype)

    def project_memory(self, memory: Ragged) -> tuple[Ragged, Ragged]:
        """The memory's keys and values, which all steps share. Give them to a search as `static`."""
        self._width(memory, "the memory")
        return keys_and_values(self._params(with_memory=True), memory)

    def step(
        self, cache: KeyValueCache, x: jax.Array, memory: Sequence[StaticSequence] | None = None
    ) -> tuple[KeyValueCache, jax.Array]:
        """The cache with one more token, `x[rows, width]`, and that token's result `[rows, width]`.

        Args:
            memory: a `StaticSequence` of each part of what `project_memory` gave, as a search passes them.
        """
        if not self.causal:
            raise ValueError(f"{self._who}: a block that sees later tokens cannot run in steps. Leave causal=True.")
        is_pair = isinstance(memory, tuple | list) and [type(part) for part in memory] == [StaticSequence] * 2
        if not isinstance(cache, KeyValueCache) or not (memory is None or is_pair):
            raise TypeError(
                f"{self._who}: step takes what empty_cache gave, the tokens' vectors, and a StaticSequence of each "
                f"part of project_memory, but got {describe(cache)} first and {describe(memory)} last."
            )
        x = expect_array(x, self._who, "the input", (cache.lengths.shape[0], "width"))
        block = self._block(train=False)
        params = self._params(with_memory=memory is not None)
        with _errors_of(self._who):
            return block.step(params, cache, x, memory)
