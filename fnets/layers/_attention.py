"""Attention layers. All take a Ragged of vectors or a dense `[batch, time, width]`.

Batches come in a few shapes, so many of their rows are filler, and a transformer's time goes into products over rows.
On a CPU, all in a block that treats rows alone therefore runs a chunk at a time, in a loop that ends with the last real
token. The feed-forward net's wide values then also stay in the cache. Such a loop has no derivative, so that is taken
from the same function on all rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY
from typing import Any, Literal, overload

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import (
    Batch,
    Form,
    Pooled,
    Ragged,
    as_pooled,
    ceil_div,
    expect_array,
    expect_count,
    expect_rate,
    iota,
    is_dictionary,
    is_traced,
    jit_stored,
    keep_rows,
    sequence_width,
    store_of,
    vary,
    width_of,
)
from fnets.layers._basic import Dropout, Layer, add_promoted
from fnets.ops import activate, attend

_CHUNK_ROWS = 256


class _Projection(Layer):
    """The parameters of one projection, under a name of their own."""

    @nn.compact
    def __call__(self, rows: int, columns: int, bias: bool = True) -> dict[str, jax.Array]:
        return {"w": self._matrix("w", rows, columns)} | ({"b": self._zeros("b", columns)} if bias else {})


class _Attention(Layer):
    heads: int
    head_size: int
    _: KW_ONLY
    value_size: int | None = None
    features: int | None = None
    additive: bool = False
    dropout: float = 0.0

    @nn.nowrap
    def _attend(self, queries: Any, keys: Any, values: Any, causal: bool, train: bool, return_weights: bool) -> Any:
        who, heads = self._who, expect_count(self.heads, self._who, "'heads'")
        key_width = heads * expect_count(self.head_size, who, "'head_size'")
        value_width = (
            key_width if self.value_size is None else heads * expect_count(self.value_size, who, "'value_size'")
        )
        params = {
            "query": _Projection(name="query")(width_of(queries, who, "the queries"), key_width),
            "key": _Projection(name="key")(width_of(keys, who, "the keys"), key_width),
            "value": _Projection(name="value")(width_of(values, who, "the values"), value_width),
        }
        if self.additive:
            params["score"] = _Projection(name="score")(heads, self.head_size, bias=False)
        if self.features is not None:
            params["output"] = _Projection(name="output")(value_width, expect_count(self.features, who, "'features'"))
        rate = self.dropout if train else 0.0
        key = self._dropout_key() if rate else None
        return attend(who, queries, keys, values, params, heads, causal, rate, key, return_weights)


class MultiHeadAttention(_Attention):
    """Queries attend to the keys of their own sequence. Inputs may have any widths.

    The values default to the keys. See `ops.scaled_dot_product_attention` for the forms of input and of the weights.

    Attributes:
        head_size: the size of a query and of a key in each head.
        value_size: the size of a value in each head; `head_size` by default.
        features: project the joined heads to this width. By default the result is `heads * value_size` wide.
        additive: score by `w · tanh(q + k)` rather than by the scaled dot product.
        causal: a query sees only the keys up to its own position.
        dropout: the share of weights to drop when `train` is true.
    """

    _: KW_ONLY
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        queries: Form,
        keys: Batch,
        values: Batch | None = None,
        *,
        train: bool = False,
        return_weights: bool = False,
    ) -> Form | tuple[Form, Ragged]:
        return self._attend(queries, keys, keys if values is None else values, self.causal, train, return_weights)


class SelfAttention(_Attention):
    """Each token attends to its own sequence. The attributes are those of `MultiHeadAttention`."""

    _: KW_ONLY
    causal: bool = False

    @overload
    def __call__(self, x: Form, *, train: bool = False, return_weights: Literal[False] = False) -> Form: ...
    @overload
    def __call__(self, x: Form, *, train: bool = False, return_weights: Literal[True]) -> tuple[Form, Ragged]: ...
    @nn.compact
    def __call__(self, x: Form, *, train: bool = False, return_weights: bool = False) -> Form | tuple[Form, Ragged]:
        return self._attend(x, x, x, self.causal, train, return_weights)


class AttentionPool(_Attention):
    """One row for each sequence, from one learned query `w`. It has `MultiHeadAttention`'s attributes but `causal`."""

    @nn.compact
    def __call__(
        self, x: Batch, *, train: bool = False, return_weights: bool = False
    ) -> Pooled | tuple[Pooled, Ragged]:
        query = self._matrix("w", 1, width_of(x, self._who, "the input"))
        count = x.offsets[-1].shape[0] - 1 if isinstance(x, Ragged) else x.shape[0]
        queries: Any = jnp.broadcast_to(query, (count, query.shape[1]))
        queries = as_pooled(queries, x) if isinstance(x, Ragged) else queries
        return self._attend(queries, x, x, False, train, return_weights)


class _BlockAttention(Layer):
    """The parameters of a block's attention, named as in `SelfAttention`."""

    @nn.compact
    def __call__(self, width: int, inner: int) -> dict[str, Any]:
        inputs = {name: _Projection(name=name)(width, inner) for name in ("query", "key", "value")}
        return inputs | {"output": _Projection(name="output")(inner, width)}


class _Norm(Layer):
    """The parameters of a layer norm."""

    @nn.compact
    def __call__(self, width: int) -> dict[str, jax.Array]:
        return {"w": self._parameter("w", nn.initializers.ones, width), "b": self._zeros("b", width)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_chunks(function: Callable[..., Any], tokens: jax.Array, params: Any, inputs: list[jax.Array]) -> Any:
    """The arrays `function(params, *inputs)` in the first `tokens` rows, and zeros in the others."""
    capacity = inputs[0].shape[0]
    size = jax.core.min_dim(capacity, _CHUNK_ROWS)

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
    """What a `TransformerBlock` computes. `keys` are for dropout on the weights and after each half."""

    heads: int
    activation: Callable[[jax.Array], jax.Array]
    causal: bool
    norm_first: bool
    dropout: float
    epsilon: float

    def __call__(self, params: Any, keys: list[Any], x: Any, in_chunks: bool) -> Any:
        def run(function: Callable[..., Any], loop: bool, *inputs: Any) -> list[Any]:
            if not loop:
                return function(params, *inputs)
            outputs = _in_chunks(function, x.offsets[-1][-1], params, [one.values for one in inputs])
            return [Ragged(rows, x.offsets) for rows in outputs]

        projected = run(self._project, in_chunks and not is_dictionary(x), x)
        attended = ops.scaled_dot_product_attention(
            *projected, heads=self.heads, causal=self.causal, dropout=self.dropout, dropout_key=keys[0]
        )
        return run(functools.partial(self._finish, keys=keys), in_chunks, x, attended)[0]

    def _before(self, norm: Any, x: Any) -> Any:
        return ops.layer_norm(x, **norm, epsilon=self.epsilon) if self.norm_first else x

    def _after(self, norm: Any, x: Any, half: Any, key: Any) -> Any:
        x = add_promoted(x, ops.dropout(half, self.dropout, key))
        return x if self.norm_first else ops.layer_norm(x, **norm, epsilon=self.epsilon)

    def _project(self, params: Any, x: Any) -> list[Any]:
        x = self._before(params["norm1"], x)
        return [ops.fc(x, **params["attention"][name]) for name in ("query", "key", "value")]

    def _finish(self, params: Any, x: Any, attended: Any, keys: list[Any]) -> list[Any]:
        x = self._after(params["norm1"], x, ops.fc(attended, **params["attention"]["output"]), keys[1])
        wide = activate(ops.fc(self._before(params["norm2"], x), **params["fc1"]), self.activation, "TransformerBlock")
        return [self._after(params["norm2"], x, ops.fc(wide, **params["fc2"]), keys[2])]


@functools.partial(jit_stored, static_argnames=("block", "on_cpu"))
def _shared_trace(params: Any, keys: list[Any], x: Any, block: _Block, on_cpu: bool) -> Any:
    """Under `jit`, so that the equal blocks of a stack are traced once."""
    return block(params, keys, x, in_chunks=on_cpu and isinstance(x, Ragged) and not block.dropout)


def _is_static_function(activation: Any, width: int) -> bool:
    """Whether an activation can be a static argument. One that has or closes over parameters cannot."""
    if isinstance(activation, nn.Module) or not isinstance(activation, Hashable) or not callable(activation):
        return False
    return not is_traced(jax.make_jaxpr(lambda: activation(jnp.zeros((1, width), jnp.float32)))().consts)


class TransformerBlock(Layer):
    """Self-attention, then a feed-forward net, each with a residual and a layer norm. The width stays as it is.

    Attributes:
        hidden: the width inside the feed-forward net; four times the input's by default.
        norm_first: normalise before each half. BERT normalises after the residual.
        dropout: on the attention weights and on each half's output, when `train` is true.
    """

    heads: int
    head_size: int
    _: KW_ONLY
    hidden: int | None = None
    activation: Callable[[jax.Array], jax.Array] = jax.nn.gelu
    causal: bool = False
    norm_first: bool = True
    dropout: float = 0.0
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Form, *, train: bool = False) -> Form:
        who, width = self._who, width_of(x, self._who, "the input")
        if isinstance(x, Ragged):
            sequence_width(x, who, "the input")
        else:
            expect_array(x, who, "the input", ("batch", "time", "width"))
        expect_rate(self.dropout, who)
        inner = expect_count(self.heads, who, "'heads'") * expect_count(self.head_size, who, "'head_size'")
        hidden = expect_count(self.hidden or 4 * width, who, "'hidden'")
        attention = _BlockAttention(name="attention")
        params = {
            "attention": attention(width, inner),
            "norm1": _Norm(name="norm1")(width),
            "fc1": _Projection(name="fc1")(width, hidden),
            "fc2": _Projection(name="fc2")(hidden, width),
            "norm2": _Norm(name="norm2")(width),
        }
        rate = self.dropout if train else 0.0
        keys = [part._dropout_key() for part in (attention, Dropout(rate), Dropout(rate))] if rate else [None] * 3
        block = _Block(self.heads, self.activation, self.causal, self.norm_first, rate, self.epsilon)
        if self.is_initializing() or not _is_static_function(self.activation, hidden):
            return block(params, keys, x, in_chunks=False)
        out = _shared_trace(params, keys, x, block=block, on_cpu=ops.on_cpu())
        return Ragged(store_of(out), x.offsets) if isinstance(x, Ragged) else out
