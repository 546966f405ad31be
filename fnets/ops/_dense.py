"""Operators that treat each token, or each row of a dense array, on its own: products, layer norm and dropout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Ragged,
    RaggedOrArray,
    common_dtype,
    dictionary,
    distinct_rows,
    expect_array,
    expect_batch,
    expect_rate,
    is_array,
    is_dictionary,
    is_float,
    keep_rows,
    map_rows,
    name_value,
    per_column,
    resize,
    sum_dtype,
    widen,
    width_of,
    zero_unused_rows,
)
from fnets.ops._kernels import survivors
from fnets.runtime import describe


def activate(x: Any, activation: Callable[[jax.Array], jax.Array] | None, who: str) -> Any:
    if activation is None:
        return x
    if not callable(activation):
        raise TypeError(f"{who}: 'activation' must be a function, but got {activation!r}. Pass jnp.tanh, for example.")
    if isinstance(x, Ragged):
        return x.map(activation)
    return activation(x)


@jax.custom_jvp
def _bfloat16_product(rows: jax.Array, w: jax.Array) -> jax.Array:
    """In float32, but with a derivative in bfloat16, so that the backward pass also multiplies in 16 bits."""
    return jnp.matmul(rows, w, preferred_element_type=jnp.float32)


_bfloat16_product.defjvps(
    lambda d_rows, _out, _rows, w: widen(d_rows @ w), lambda d_w, _out, rows, _w: widen(rows @ d_w)
)


def affine(rows: jax.Array, w: jax.Array, b: jax.Array | None = None) -> jax.Array:
    """`rows @ w + b` in the operands' common dtype, summed in at least float32."""
    dtype = common_dtype(rows, w, b)
    if dtype == jnp.bfloat16:
        out = _bfloat16_product(rows.astype(dtype), w.astype(dtype))
    else:
        out = jnp.matmul(rows.astype(dtype), w.astype(dtype), preferred_element_type=sum_dtype(dtype))
    if b is not None:
        out = out + per_column(b.astype(out.dtype), out)
    return out.astype(dtype)


def fc(x: RaggedOrArray | Sequence[RaggedOrArray], w: Array | Sequence[Array], b: Array | None = None) -> RaggedOrArray:
    """`x @ w + b` over the last axis of a Ragged or an array.

    Args:
        x: vectors `[..., in]`, or a list of such inputs, whose products are added.
        w: `[in, out]`, or a list with one for each input.
        b: `[out]`.
    """
    inputs: Any = x
    weights: Any = w
    if not isinstance(w, list | tuple):
        inputs = [x]
        weights = [w]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(weights) or not weights:
        raise ValueError(f"fc: a list of {len(weights)} weights needs a list of as many inputs. Give one for each.")
    if len({isinstance(one, Ragged) for one in inputs}) > 1:
        raise TypeError("fc: the inputs mix Raggeds and arrays. Repeat the arrays with ops.sequence_expand_as.")
    matrices = []
    features: int | str = "out"
    for one, matrix in zip(inputs, weights, strict=True):
        matrices.append(expect_array(matrix, "fc", "'w'", (width_of(one, "fc", "'x'"), features)))
        features = matrices[0].shape[1]
    bias = None if b is None else expect_array(b, "fc", "'b'", (features,))
    dtype = common_dtype(*inputs, *matrices, bias)
    total = map_rows(inputs[0], functools.partial(affine, w=matrices[0].astype(dtype), b=bias))
    for one, matrix in zip(inputs[1:], matrices[1:], strict=True):
        total = total + map_rows(one, functools.partial(affine, w=matrix.astype(dtype)))
    return total


def layer_norm(x: RaggedOrArray, w: Array, b: Array | None = None, *, epsilon: float = 1e-5) -> RaggedOrArray:
    """`(x - mean) / sqrt(variance + epsilon) * w + b`, over as many last axes as the scale `w` has."""
    width_of(x, "layer_norm", "'x'")
    if not epsilon > 0:
        raise ValueError(f"layer_norm: 'epsilon' must be above 0, or a constant row gives NaN, but got {epsilon}.")
    shape = x.row_shape if isinstance(x, Ragged) else x.shape
    rank = max(expect_array(w, "layer_norm", "'w'").ndim, 1)
    scale = expect_array(w, "layer_norm", "'w'", shape[-rank:])
    if b is None:
        shift = jnp.zeros_like(scale)
    else:
        shift = expect_array(b, "layer_norm", "'b'", scale.shape)
    axes = tuple(range(-rank, 0))
    dtype = common_dtype(x, scale, shift)

    def normalise(rows: jax.Array) -> jax.Array:
        rows = rows.astype(sum_dtype(dtype))
        centred = rows - rows.mean(axes, keepdims=True)
        out = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)
        out = out * per_column(scale.astype(out.dtype), out) + per_column(shift.astype(out.dtype), out)
        return out.astype(dtype)

    return map_rows(x, normalise)


def dropout(x: RaggedOrArray, rate: float, key: jax.Array, *, whole_tokens: bool = False) -> RaggedOrArray:
    """Zero each entry of a Ragged or an array with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    With `whole_tokens`, each row is kept or zeroed whole. That leaves an embedded batch on its distinct words, so it
    costs next to nothing, whereas a mask for each entry makes every later layer work on every token.
    """
    expect_rate(rate, "dropout")
    if not is_float(expect_batch(x, "dropout", "'x'")):
        raise TypeError(f"dropout: 'x' must hold floats, but holds {x.dtype}. Apply it after the Embedding.")
    if rate == 0:
        return x
    if not is_array(key):
        raise TypeError(f"dropout: 'key' must be a random key, but got {describe(key)}. Pass jax.random.key(seed).")
    if whole_tokens and isinstance(x, Ragged) and is_dictionary(x):
        rows, index = distinct_rows(x)
        index = jnp.where(survivors(key, rate, index.shape), index, rows.shape[0])
        rows = resize(rows / (1 - rate), rows.shape[0] + 1)  # A dropped token looks up the added row of zeros.
        return zero_unused_rows(Ragged(dictionary(rows, index), x.offsets))

    def drop(rows: jax.Array) -> jax.Array:
        shape = rows.shape[: max(rows.ndim - 1, 1)] if whole_tokens else rows.shape
        return keep_rows(survivors(key, rate, shape), rows / (1 - rate))

    if isinstance(x, Ragged):
        return x.map(drop)
    return drop(jnp.asarray(x))


def named(x: RaggedOrArray, name: str) -> RaggedOrArray:
    """`x`, a Ragged or an array, under a name by which `backward(loss, wrt=[name])` gives its gradient."""
    return name_value(expect_batch(x, "named", "'x'"), name)
