"""Small functions on arrays whose sizes may be symbolic."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.compat import unstable, vary

Array = jax.Array | np.ndarray
Size = Any  # An int, or a symbolic dimension during export.

_FEW_SEQUENCES = 32  # Comparing each row with so many offsets is one kernel, and as fast as a search.


def round_coarsely(size: int) -> int:
    """The next of two sizes for each doubling: 64, 96, 128, 192 and so on. Parts of one data set mostly share one."""
    top = 1 << (max(size, 64) - 1).bit_length()
    if 4 * max(size, 64) > 3 * top:
        return top
    return 3 * top // 4


def ceil_div(size: Size, step: int) -> Size:
    return (size + step - 1) // step


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int | np.integer) for size in sizes)


def is_traced(*trees: Any) -> bool:
    """Whether any array is a tracer. A Ragged answers for itself, since flattening it would write its tokens out."""
    leaves = jax.tree.leaves(trees, is_leaf=lambda x: hasattr(x, "_is_traced"))
    return any(isinstance(leaf, unstable.Tracer) or getattr(leaf, "_is_traced", False) for leaf in leaves)


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def sum_dtype(dtype: Any) -> np.dtype:
    """The dtype in which values of `dtype` are added up: 5,000 ones make 256 in bfloat16."""
    dtype = jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return jnp.dtype(jnp.float32)
    return dtype


def common_dtype(*operands: Any) -> np.dtype:
    """The dtype to which JAX promotes these arrays and Raggeds, also where promotion is strict. None is skipped."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(x.dtype for x in operands if x is not None))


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
    index = jnp.asarray(index)
    if 0 in rows.shape:  # A gather refuses an empty operand.
        return jnp.zeros((*index.shape, *rows.shape[1:]), rows.dtype)
    # Indexing gives the same gather, and takes several times as long to trace.
    axes = jax.lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + rows.ndim - 1)), (0,), (0,))
    index = jax.lax.expand_dims(index, [index.ndim])
    taken = jax.lax.gather(widen(rows), index, axes, (1, *rows.shape[1:]), mode="promise_in_bounds")
    return taken.astype(rows.dtype)


@functools.partial(jax.jit, static_argnums=1)
def owners(offsets: Any, capacity: Size) -> jax.Array:
    """For each of `capacity` rows, the sequence that holds it; padding gets the number of sequences."""
    offsets = jnp.asarray(offsets)
    row = iota(capacity)
    last = offsets.shape[0] - 1
    if is_static(last) and last <= _FEW_SEQUENCES:
        return (offsets[1:, None] <= row[None]).sum(0, dtype=jnp.int32)
    # A binary search. jnp.searchsorted cannot be exported with symbolic sizes, and a cumsum compiles to nine kernels.
    top = jnp.asarray(last).astype(jnp.int32)
    steps: Any
    if is_static(last):
        steps = np.int32(int(last).bit_length())
    else:
        steps = 32 - jax.lax.clz(top)

    def narrow(number: jax.Array, found: jax.Array) -> jax.Array:
        further = jnp.minimum(found + (jnp.int32(1) << (steps - 1 - number)), top)
        return jnp.where(take_rows(offsets, further) <= row, further, found)

    return jax.lax.fori_loop(np.int32(0), steps, narrow, vary(jnp.zeros(capacity, jnp.int32), offsets))


def iota(size: Size) -> jax.Array:
    return jax.lax.iota(jnp.int32, size)


def spread(count: Size, rows: Size) -> jax.Array:
    """Rows for so many entries of padding to read. On an accelerator, gradients for one row wait for each other."""
    return jax.lax.rem(iota(count), jnp.asarray(rows).astype(jnp.int32))


def once(x: jax.Array) -> jax.Array:
    """`x`, computed once for all its consumers.

    XLA on a CPU drops barriers before it fuses, and copies cheap expressions into each consumer, storing their gathered
    operands instead. It never copies a division.
    """
    if is_float(x):
        return x / jax.lax.optimization_barrier(jnp.ones_like(x))
    return x


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | jax.Array)


def unit_length(x: jax.Array) -> jax.Array:
    """The vectors on the last axis, scaled to a length of 1. Zeros stay zeros, and have a finite gradient."""
    wide = widen(x)
    squared_length = jnp.square(wide).sum(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.maximum(squared_length, 1e-24))
    return (wide * scale).astype(x.dtype)
