"""Transformer blocks, for encoders and decoders.

Batches come in a few shapes, so many of their rows are padding, and a transformer's time goes into products over rows.
On a CPU, all in a block that treats rows alone therefore runs a chunk at a time, in a loop that ends with the last real
token. The feed-forward net's wide values then also stay in the cache. Such a loop has no derivative, so that is taken
from the same function on all rows.
"""

import contextlib
import dataclasses
import functools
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
    ceil_div,
    expect_array,
    expect_rate,
    iota,
    is_dictionary,
    is_traced,
    jit_stored,
    keep_rows,
    once,
    sequence_width,
    store_of,
    unstable,
    vary,
    width_of,
)
from fnets.layers._attention import Projection
from fnets.layers._basic import Dropout, Layer, add_promoted
from fnets.ops import KeyValueCache, StaticSequence, activate
from fnets.runtime import describe, expect_count

_CHUNK_ROWS = 512  # XLA rearranges the weights for each product, so fewer would be slower.
_LEAST_CHUNKS = 3  # A request may fill only a quarter of its shape.
_KEYS = 5  # For the places where a block with a memory drops out.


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_chunks(function: Callable[..., Any], tokens: jax.Array, params: Any, inputs: list[jax.Array]) -> Any:
    """The arrays `function(params, *inputs)` in the first `tokens` rows, and zeros in the others."""
    capacity = inputs[0].shape[0]
    size = unstable.min_dim(ceil_div(capacity, _LEAST_CHUNKS), _CHUNK_ROWS)

    def step(number: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
        start = jnp.minimum(number * size, capacity - size)
        parts = function(params, *(jax.lax.dynamic_slice_in_dim(x, start, size) for x in inputs))
        parts = [keep_rows(start + iota(size) < tokens, part) for part in parts]
        return [jax.lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(outputs, parts, strict=True)]

    zeros = [jnp.zeros(like.shape, like.dtype) for like in jax.eval_shape(function, params, *inputs)]
    return jax.lax.fori_loop(jnp.int32(0), ceil_div(tokens, size), step, vary(zeros, tokens, params, inputs))


@_in_chunks.defjvp
def _in_chunks_derivative(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    def on_all_rows(params: Any, inputs: list[jax.Array]) -> list[jax.Array]:
        offsets = (jnp.pad(primals[0][None], (1, 0)),)
        return [out.values for out in function(params, *(Ragged(rows, offsets) for rows in inputs))]

    return jax.jvp(on_all_rows, primals[1:], tangents[1:])


@dataclasses.dataclass(frozen=True)
class _Block:
    """What a block computes.

    `keys` are for dropout: on the weights and after each half, and then on the weights of the attention over the memory
    and after that.
    """

    heads: int
    activation: Callable[[jax.Array], jax.Array]
    causal: bool
    norm_first: bool
    dropout: float
    attention_dropout: float
    epsilon: float
    gated: bool
    window: int | None = None
    rotary_base: float | None = None
    fused_length: int | None = None

    def __call__(self, params: Any, keys: list[Any], x: Any, bias: Any, in_chunks: bool) -> Any:
        def run_in_chunks(function: Callable[..., Any], *inputs: Ragged) -> list[Ragged]:
            outputs = _in_chunks(function, x.offsets[-1][-1], params, [one.values for one in inputs])
            return [Ragged(rows, x.offsets) for rows in outputs]

        if in_chunks and not is_dictionary(x):
            projected = run_in_chunks(self._project, x)
        else:
            projected = self._project(params, x)
        order = {"causal": self.causal, "window": self.window, "position_bias": bias, "rotary_base": self.rotary_base}
        attended = self._attend(projected, keys[0], **order, fused_length=self.fused_length)
        if in_chunks:
            return run_in_chunks(lambda *arguments: [self._finish(*arguments, keys=keys)], x, attended)[0]
        return self._finish(params, x, attended, keys=keys)

    def _before(self, norm: Any, x: Any) -> Any:
        if self.norm_first and norm:
            return ops.layer_norm(x, **norm, epsilon=self.epsilon)
        return x

    def _after(self, norm: Any, x: Any, half: Any, key: Any) -> Any:
        x = once(add_promoted(x, ops.dropout(half, self.dropout, key)))
        if self.norm_first or not norm:
            return x
        return ops.layer_norm(x, **norm, epsilon=self.epsilon)

    def _project(self, params: Any, x: Any) -> list[Any]:
        x = self._before(params["norm1"], x)
        return [ops.fc(x, **params["attention"][name]) for name in ("query", "key", "value")]

    def _finish(self, params: Any, x: Any, attended: Any, *, keys: list[Any], to_memory: Any = None) -> Any:
        """`to_memory(queries)` is a decoder's attention over its memory, from an array to an array."""
        if isinstance(x, Ragged):  # Padding is then replaced once, and not around every operator.
            return x.map(functools.partial(self._finish, params, keys=keys, to_memory=to_memory), attended)
        x = self._after(params["norm1"], x, ops.fc(attended, **params["attention"]["output"]), keys[1])
        if to_memory is not None:
            norm = params["cross_norm"]
            cross = params["cross_attention"]
            attended = to_memory(ops.fc(self._before(norm, x), **cross["query"]))
            x = self._after(norm, x, ops.fc(attended, **cross["output"]), keys[4])
        wide = ops.fc(self._before(params["norm2"], x), **params["fc1"])
        if self.gated:
            gate, wide = jnp.split(wide, 2, axis=-1)
            wide = activate(gate, self.activation, "the feed-forward net") * wide
        else:
            wide = activate(wide, self.activation, "the feed-forward net")
        return self._after(params["norm2"], x, ops.fc(wide, **params["fc2"]), keys[2])

    def _attend(self, projected: Sequence[Any], key: Any, **options: Any) -> Any:
        return ops.scaled_dot_product_attention(
            *projected, heads=self.heads, dropout=self.attention_dropout, dropout_key=key, **options
        )

    def with_memory(self, params: Any, keys: list[Any], x: Any, memory: Any, weigh: bool) -> tuple[Any, Any]:
        """The block's result and, with `weigh`, the weights of its attention over the memory."""
        weights = []

        def to_memory(rows: jax.Array) -> jax.Array:
            queries = Ragged(rows, x.offsets) if isinstance(x, Ragged) else rows
            found = self._attend([queries, *_keys_and_values(params, memory)], keys[3], return_weights=weigh)
            found, own = found if weigh else (found, None)
            weights.append(own)
            if isinstance(x, Ragged):
                return found.values
            return found

        attended = self._attend(self._project(params, x), keys[0], causal=self.causal)
        return self._finish(params, x, attended, keys=keys, to_memory=to_memory), weights[0]

    def step(self, params: Any, cache: KeyValueCache, x: Any, memory: Any) -> tuple[KeyValueCache, jax.Array]:
        queries, *added = self._project(params, x)
        cache = cache.append(*added)
        to_memory = memory and functools.partial(memory[0].attend, values=memory[1], heads=self.heads)
        return cache, self._finish(
            params, x, cache.attend(queries, heads=self.heads), keys=[None] * _KEYS, to_memory=to_memory
        )


def _keys_and_values(params: Any, memory: Any) -> tuple[Any, Any]:
    return ops.fc(memory, **params["cross_attention"]["key"]), ops.fc(memory, **params["cross_attention"]["value"])


@functools.partial(jit_stored, static_argnames=("block", "on_cpu"))
def _shared_trace(params: Any, keys: list[Any], x: Any, bias: Any, memory: Any, block: _Block, on_cpu: bool) -> Any:
    """Under `jit`, so that the equal blocks of a stack are traced once. The kernels are tuned for the platform."""
    if memory is not None:
        return block.with_memory(params, keys, x, memory, weigh=False)[0]
    return block(params, keys, x, bias, in_chunks=on_cpu and isinstance(x, Ragged) and not block.dropout)


@contextlib.contextmanager
def _errors_of(who: str) -> Iterator[None]:
    """Put a layer's name on its operators' errors. A `_Block` cannot hold it, or no two would share a trace."""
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
    def _block(self, train: bool) -> _Block:
        rates = (self.dropout, self.dropout if self.attention_dropout is None else self.attention_dropout)
        for rate in rates:
            expect_rate(rate, self._who)
        dropout, attention_dropout = rates if train else (0.0, 0.0)
        return _Block(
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
        self, block: _Block, x: Any, *, bias: Any = None, memory: Any = None, weigh: bool = False
    ) -> tuple[Any, Any]:
        who = self._who
        width = self._width(x, "the input")
        inner = expect_count(self.heads, who, "'heads'") * expect_count(self.head_size, who, "'head_size'")
        hidden = expect_count(self.hidden or 4 * width, who, "'hidden'")
        attention = _BlockAttention(name="attention")
        params = {
            "attention": attention(width, inner, width),
            "norm1": _Norm(name="norm1")(width) if self.attention_norm else None,
            "fc1": Projection(name="fc1")(width, 2 * hidden if self.gated else hidden),
            "fc2": Projection(name="fc2")(hidden, width),
            "norm2": _Norm(name="norm2")(width),
        }
        keys: list[Any] = [None] * _KEYS
        if block.dropout or block.attention_dropout:
            more = [Dropout(block.dropout) for _ in range(2 if memory is None else _KEYS - 1)]
            keys = [part.dropout_key() for part in (attention, *more)]
        if memory is not None:
            cross = _BlockAttention(name="cross_attention")(width, inner, self._width(memory, "the memory"))
            params |= {"cross_attention": cross, "cross_norm": _Norm(name="cross_norm")(width)}
        if block.fused_length is not None:  # In an eager call, the shared trace could not raise.
            ops.check_fused_length(x, block.fused_length, who)
        with _errors_of(who):
            # Outside a jit, the weights need less room.
            if not (weigh or self.is_initializing()) and _is_static_function(self.activation, hidden):
                out = _shared_trace(params, keys, x, bias, memory, block=block, on_cpu=ops.on_cpu())
                weights = None
            elif memory is None:
                out = block(params, keys, x, bias, in_chunks=False)
                weights = None
            else:
                out, weights = block.with_memory(params, keys, x, memory, weigh)
        return Ragged(store_of(out), x.offsets) if isinstance(x, Ragged) else out, weights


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
        window, rotary_base, fused_length: as in `ops.scaled_dot_product_attention`, like a call's `position_bias`.
    """

    _: KW_ONLY
    window: int | None = None
    rotary_base: float | None = None
    fused_length: int | None = None

    @nn.compact
    def __call__(
        self, x: RaggedOrArray, *, train: bool = False, position_bias: jax.Array | None = None
    ) -> RaggedOrArray:
        block = dataclasses.replace(
            self._block(train), window=self.window, rotary_base=self.rotary_base, fused_length=self.fused_length
        )
        return self._run(block, x, bias=position_bias)[0]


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
            raise ValueError(
                f"{self._who}: its parameters come from a call on whole sequences, and it has had none "
                f"{'with' if with_memory else 'without'} a memory. Let init make that call, and then decode alike."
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
        return _keys_and_values(self._params(with_memory=True), memory)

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
