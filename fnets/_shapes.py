"""Sizes that may be symbolic, and the rounding that keeps compiled shapes few."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray
Size = Any  # An int, or a symbolic dimension during export.


def round_up(size: int, least: int = 8) -> int:
    """The next of four sizes for each doubling: 8, 10, 12, 14, 16, 20, 24 and so on."""
    size = max(int(size), least)
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def ceil_div(size: Size, step: int) -> Size:
    return (size + step - 1) // step


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int | np.integer) for size in sizes)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def sum_dtype(dtype: Any) -> np.dtype:
    """The dtype in which values of `dtype` are added up: 5,000 ones make 256 in bfloat16."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def widen(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(sum_dtype(x.dtype))


def per_row(flags: Any, like: Any) -> Any:
    """Give `flags` trailing axes, so that it broadcasts over the rows of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def per_column(vector: Any, like: Any) -> Any:
    """Give `vector` leading axes, so that it broadcasts over the last axes of `like`."""
    return vector.reshape((1,) * (like.ndim - vector.ndim) + vector.shape)


def keep_rows(flags: Any, rows: Any, other: Any = 0) -> jax.Array:
    """Replace the rows whose flag is false. A product with the flags would let NaN through."""
    return jnp.where(per_row(flags, rows), rows, jnp.asarray(other, jnp.result_type(rows)))


def resize(x: Any, rows: Size) -> Any:
    """Cut `x`, or extend it with zeros, to so many rows."""
    if x.shape[0] == rows:
        return x
    if isinstance(x, np.ndarray) and is_static(rows):
        out = np.zeros((rows, *x.shape[1:]), x.dtype)
        out[: len(x)] = x[:rows]
        return out
    x = jnp.asarray(x)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, rows - x.shape[0], 0)] + [(0, 0, 0)] * (x.ndim - 1))


def take_rows(rows: Any, index: Any) -> jax.Array:
    """`rows[index]` for an index within bounds. The gradients of repeated rows add up in at least float32."""
    rows = jnp.asarray(rows)
    return widen(rows).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(rows.dtype)


@functools.partial(jax.jit, static_argnums=1)
def owners(offsets: Any, capacity: Size) -> jax.Array:
    """For each of `capacity` rows, the sequence that holds it; filler gets the number of sequences."""
    # A binary search. jnp.searchsorted cannot be exported with symbolic sizes, and a cumsum compiles to nine kernels.
    offsets, row = jnp.asarray(offsets), iota(capacity)
    last = jnp.asarray(offsets.shape[0] - 1).astype(jnp.int32)

    def narrow(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, found = state
        further = jnp.minimum(found + step, last)
        return step >> 1, jnp.where(take_rows(offsets, further) <= row, further, found)

    first_step = jnp.int32(1) << (31 - jax.lax.clz(last | 1))
    return jax.lax.while_loop(lambda state: state[0] > 0, narrow, (first_step, jnp.zeros(capacity, jnp.int32)))[1]


def offsets_of(lengths: Any) -> Any:
    """[3, 0, 2] gives [0, 3, 3, 5], on the host if the lengths are there."""
    xp: Any = np if isinstance(lengths, np.ndarray) else jnp
    return xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths, dtype=np.int32)])


def iota(size: Size) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def once(x: jax.Array) -> jax.Array:
    """`x`, computed once for all its consumers.

    XLA on a CPU drops barriers before it fuses, and copies cheap expressions into each consumer, storing their gathered
    operands instead. It never copies a division.
    """
    return x / jax.lax.optimization_barrier(jnp.ones_like(x)) if is_float(x) else x
