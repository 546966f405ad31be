"""An encoder's transformer block in evaluation mode, tuned for a CPU.

Batches come in a few shapes, so up to three quarters of their rows are filler, and an encoder's time goes into products
over rows. Here all that treats rows alone runs a few hundred at a time, in a loop that ends with the last real token.
The feed-forward net's wide values then also stay in the cache. Such a loop has no derivative, so that is taken from the
same function on all rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import Ragged, is_static

Rows = tuple[jax.Array, ...]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_real_rows(function: Callable[..., Rows], tokens: jax.Array, params: Any, inputs: Rows) -> Rows:
    """`function(params, *inputs)` in the first `tokens` rows. What the others hold is finite, and means nothing."""
    capacity = inputs[0].shape[0]
    size = 256 if is_static(capacity) and capacity >= 4096 else jax.core.min_dim(capacity, 256)

    def step(number: jax.Array, outputs: Rows) -> Rows:
        start = jnp.minimum(number * size, capacity - size)
        parts = function(params, *(jax.lax.dynamic_slice_in_dim(x, start, size) for x in inputs))
        return tuple(jax.lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(outputs, parts, strict=True))

    zeros = tuple(jnp.zeros(like.shape, like.dtype) for like in jax.eval_shape(function, params, *inputs))
    return jax.lax.fori_loop(jnp.int32(0), (tokens + size - 1) // size, step, zeros)


@_on_real_rows.defjvp
def _derivative(function: Callable[..., Rows], primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda params, inputs: function(params, *inputs), primals[1:], tangents[1:])


def _project(params: Any, x: jax.Array) -> Rows:
    return tuple(ops.fc(x, **params[name]) for name in ("query", "key", "value"))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def transformer_block(params: Any, x: Ragged, heads: int, activation: Callable[..., Any], epsilon: float) -> Ragged:
    """What a `layers.TransformerBlock` with these parameters gives, if it normalises after each half."""

    def finish(params: Any, x: jax.Array, attended: jax.Array) -> Rows:
        x = ops.layer_norm(x + ops.fc(attended, **params["attention"]["output"]), **params["norm1"], epsilon=epsilon)
        fed = ops.fc(activation(ops.fc(x, **params["fc1"])), **params["fc2"])
        return (ops.layer_norm(x + fed, **params["norm2"], epsilon=epsilon),)

    tokens, rows = x.offsets[0][-1], x.values
    projected = (Ragged(part, x.offsets) for part in _on_real_rows(_project, tokens, params["attention"], (rows,)))
    attended = ops.scaled_dot_product_attention(*projected, heads=heads)
    return Ragged(_on_real_rows(finish, tokens, params, (rows, attended.values))[0], x.offsets)
