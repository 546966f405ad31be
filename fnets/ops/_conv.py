"""Convolution over time.

Each tap's weights multiply the distinct rows, and the result stays a sum of lookups, one for each tap. A tap that falls
outside its sequence looks up an extra row of zeros.
"""

import functools

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Factors,
    Lookups,
    Ragged,
    common_dtype,
    distinct_rows,
    expect_array,
    jit_stored,
    resize,
    sequence_width,
    spread,
    take_rows,
)
from fnets.ops._dense import affine
from fnets.ops._kernels import current_tuning
from fnets.ops._rearrange import neighbours
from fnets.runtime import expect_count

_ZERO_ROWS_FOR_AN_ACCELERATOR = 256  # So that the gradients of the taps outside do not all go to one.


@functools.partial(jit_stored, static_argnames=("shifts", "zero_rows"))
def _convolve(x: Ragged, taps: jax.Array, b: jax.Array | None, shifts: range, zero_rows: int) -> Lookups:
    rows, index = distinct_rows(x)
    outside = rows.shape[0] + spread(index.shape[0], zero_rows)
    rows = resize(rows.astype(common_dtype(rows, taps, b)), rows.shape[0] + zero_rows)
    tables = tuple(affine(rows, tap, b if number == 0 else None) for number, tap in enumerate(taps))
    shifted = neighbours(x, shifts)
    indices = tuple(jnp.where(inside, take_rows(index, at), outside) for at, inside in shifted)
    return Lookups(tables, indices, factors=Factors(rows, taps, b))


def sequence_conv(
    x: Ragged, w: Array, b: Array | None = None, *, padding_start: int | None = None, dilation: int = 1
) -> Ragged:
    """Token t becomes `concat(x[t + s], ..., x[t + s + window - 1]) @ w + b`, with zeros beyond its sequence's ends.

    Args:
        x: vectors `[width]`.
        w: `[window * width, filters]`.
        b: `[filters]`.
        padding_start: s, by default `-(window // 2)`. `1 - window` looks only backwards.
        dilation: d, the distance between taps, which then read `x[t + s * d]`, `x[t + (s + 1) * d]` and so on.
    """
    width = sequence_width(x, "sequence_conv", "'x'")
    w = expect_array(w, "sequence_conv", "'w'", ("window * width", "filters"))
    if w.shape[0] % width or not w.shape[0]:
        raise ValueError(
            f"sequence_conv: 'w' must have window * {width} rows, as 'x' is {width} wide, but has {w.shape[0]}. "
            "Stack one block of rows for each position in the window."
        )
    if b is None:
        b = None
    else:
        b = expect_array(b, "sequence_conv", "'b'", (w.shape[1],))
    window = w.shape[0] // width
    start = -(window // 2) if padding_start is None else padding_start
    step = expect_count(dilation, "sequence_conv", "'dilation'")
    shifts = range(start * step, (start + window) * step, step)
    if current_tuning().collisions_are_cheap:
        zero_rows = 1
    else:
        zero_rows = _ZERO_ROWS_FOR_AN_ACCELERATOR
    return Ragged(_convolve(x, w.reshape(window, width, -1), b, shifts=shifts, zero_rows=zero_rows), x.offsets)
