"""Convolution over time.

Each tap's weights multiply the distinct rows, and the result stays a sum of lookups, one for each tap. A tap that falls
outside its sequence looks up an extra row of zeros.

Where no row repeats, as in a series, whatever needs every token gets it from one product of all windows instead.
"""

import functools
import operator
from typing import Any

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
    is_dictionary,
    jit_stored,
    keep_rows,
    once,
    per_column,
    resize,
    sequence_width,
    spread,
    take_rows,
)
from fnets.ops._dense import affine
from fnets.ops._kernels import current_tuning
from fnets.ops._tokens import neighbours
from fnets.runtime import expect_count

_ZERO_ROWS_FOR_AN_ACCELERATOR = 256  # So that the gradients of the taps outside do not all go to one row.


def _shifted(rows: jax.Array, shift: int, inside: jax.Array) -> jax.Array:
    """Row t is `rows[t + shift]` where that is `inside` the sequence, and zeros elsewhere."""
    padded = jnp.pad(rows, ((max(-shift, 0), max(shift, 0)), (0, 0)))
    start = max(shift, 0)
    return keep_rows(inside, jax.lax.slice_in_dim(padded, start, start + rows.shape[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _windows_product(shifts: range, rows: jax.Array, taps: jax.Array, inside: list[jax.Array]) -> jax.Array:
    """Each token's window, side by side, times all the taps."""
    rows = once(rows)
    windows = [_shifted(rows, shift, flags) for shift, flags in zip(shifts, inside, strict=True)]
    return affine(jnp.concatenate(windows, 1), taps.reshape(-1, taps.shape[2]))


@_windows_product.defjvp
def _windows_product_derivative(shifts: range, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """This multiplies first and shifts afterwards, so that the backward pass is again one product of windows."""
    rows, taps, inside = primals
    d_rows, d_taps, _ = tangents

    def side_by_side(taps: jax.Array) -> jax.Array:
        return taps.swapaxes(0, 1).reshape(taps.shape[1], -1)

    products = affine(d_rows, side_by_side(taps)) + affine(rows, side_by_side(d_taps))
    terms = map(_shifted, jnp.split(products, len(shifts), axis=1), shifts, inside)
    return _windows_product(shifts, *primals), once(functools.reduce(operator.add, terms))


@functools.partial(jit_stored, static_argnames=("shifts", "zero_rows"))
def _convolve(x: Ragged, taps: jax.Array, b: jax.Array | None, shifts: range, zero_rows: int) -> Lookups:
    rows, index = distinct_rows(x)
    outside = rows.shape[0] + spread(index.shape[0], zero_rows)
    rows = rows.astype(common_dtype(rows, taps, b))
    shifted = neighbours(x, shifts)
    sums = None
    if not is_dictionary(x) and len(shifts) > 1:
        sums = _windows_product(shifts, rows, taps.astype(rows.dtype), [inside for _, inside in shifted])
        if b is not None:
            sums += per_column(b.astype(sums.dtype), sums)
    rows = resize(rows, rows.shape[0] + zero_rows)
    tables = tuple(affine(rows, tap, b if number == 0 else None) for number, tap in enumerate(taps))
    indices = tuple(jnp.where(inside, take_rows(index, at), outside) for at, inside in shifted)
    return Lookups(tables, indices, factors=Factors(rows, taps, b), sums=sums)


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
    if b is not None:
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
