"""Turning what users pass into arrays, and refusing a conversion that would change their numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import Array, is_array
from fnets.runtime import describe, refuse_foreign

_MOST_MOVED = 1e-3  # The share of their spread by which a conversion may move floats.
_NOISE = 1024  # A spread of so many roundings, in the array's own dtype, is left over from arithmetic.
_SAMPLED_ROWS = 32


def expect_exact(array: np.ndarray, dtype: Any, what: str) -> None:
    """Raise ValueError if a conversion to `dtype` changes an integer, or moves floats by a thousandth of their spread.

    The spread is the greatest value less the least, for each feature: an entry of the last axis. An array with one
    axis or one row is a single feature. NaN and infinity are left out, and a constant feature always passes.
    """
    array = np.asarray(array)
    dtype = np.dtype(dtype)
    if array.size == 0 or array.dtype == dtype:
        return
    if array.dtype.kind == "c":
        for part in (array.real, array.imag):
            expect_exact(part, jnp.finfo(dtype).dtype, what)
    elif array.dtype.kind in "iu" or (array.dtype.kind == "f" and dtype.kind in "iu"):
        _expect_same_integers(array, dtype, what)
    elif array.dtype.kind == "f" and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < array.dtype.itemsize:
        _expect_close_floats(array, dtype, what)


def _expect_same_integers(array: np.ndarray, dtype: np.dtype, what: str) -> None:
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        changed = [n for n in (int(array.min()), int(array.max())) if not limits.min <= n <= limits.max]
    else:
        with np.errstate(all="ignore"):
            changed = array[array.astype(dtype).astype(array.dtype) != array][:1].tolist()
    if changed:
        raise ValueError(
            f"{what} holds {changed[0]}, which does not fit {dtype}. Renumber the values, or use a dtype that holds "
            "them. JAX has 64-bit dtypes only with jax_enable_x64."
        )


def _features_at_risk(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The columns of `rows` that need a full look. A sample clears the others, since more rows only add spread."""
    limits = jnp.finfo(dtype)
    peak = max(np.fmax.reduce(rows, axis=None), -np.fmin.reduce(rows, axis=None))
    if peak > float(limits.max) or peak * _MOST_MOVED < float(limits.tiny) or float(limits.eps) > _MOST_MOVED / 2:
        return np.arange(rows.shape[1])
    sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]
    high = sample.max(0)
    is_cleared = np.abs(high) * float(limits.eps) <= (high - sample.min(0)) * _MOST_MOVED
    return np.flatnonzero(~is_cleared)


@np.errstate(all="ignore")
def _expect_close_floats(array: np.ndarray, dtype: np.dtype, what: str) -> None:
    has_features = array.ndim > 1 and array.size > array.shape[-1]
    width = array.shape[-1] if has_features else 1
    rows = array.reshape(-1, width)
    features = _features_at_risk(rows, dtype)
    if features.size == 0:
        return
    columns = rows.T[features]
    columns = np.where(np.isfinite(columns), columns, np.nan)
    low = np.fmin.reduce(columns, axis=1)
    high = np.fmax.reduce(columns, axis=1)
    moved = np.fmax.reduce(np.abs(columns.astype(dtype).astype(array.dtype) - columns), axis=1)
    noise = np.maximum(high, -low) * np.finfo(array.dtype).eps * _NOISE
    is_lost = (moved > (high - low) * _MOST_MOVED) & (high - low > noise)
    if not is_lost.any():
        return

    # Ordinary arrays have narrow features too, which are judged by the other features. A cosine or a probability stays
    # close to 1, and among many features of two rows, some are close by chance.
    finite = np.where(np.isfinite(rows), rows, np.nan)
    spreads = np.fmax.reduce(finite, axis=0) - np.fmin.reduce(finite, axis=0)
    whole_spread = np.nanmax(finite) - np.nanmin(finite)
    is_lost &= moved > min(float(jnp.finfo(dtype).eps), whole_spread * _MOST_MOVED)
    has_two_values = ~((columns > low[:, None]) & (columns < high[:, None])).any(1)
    is_lost &= ~has_two_values | (moved > np.nanmedian(spreads) * _MOST_MOVED)
    if is_lost.any():
        first = is_lost.argmax()
        place = f" in column {features[first]}" if rows.shape[1] > 1 else ""
        raise ValueError(
            f"{what} holds numbers from {low[first]} to {high[first]}{place}, which {dtype} would move by up to "
            f"{moved[first]:.3g}. Subtract an offset or scale them first, or turn on jax_enable_x64. If those digits "
            f"do not matter, cast the array to {dtype} yourself."
        )


def expect_fits_jax(x: Any, what: str) -> None:
    """`expect_exact` for a NumPy array that JAX is about to take. Anything else passes."""
    if isinstance(x, np.ndarray | np.generic) and x.dtype.itemsize > 4 and x.dtype.kind in "iufc":
        expect_exact(np.asarray(x), jax.dtypes.canonicalize_dtype(x.dtype), what)


def read_numbers(x: Any, what: str) -> np.ndarray:
    """A NumPy array of numbers, in as many bits as they came in."""
    refuse_foreign(x, what)
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError(f"{what} has rows of different lengths. Use Ragged.from_sequences for those.") from None
    if array.dtype.kind in "OSU":
        found = "objects" if array.dtype.kind == "O" else "text"
        raise TypeError(
            f"{what} must hold numbers, but holds {found}. "
            "Turn texts into ids with fnets.data.Tokenizer, and sequences into a Ragged with Ragged.from_sequences."
        )
    return array


def default_dtype(x: Any, array: Array) -> np.dtype:
    """The dtype for the `array` read from `x`: JAX's for integers and Python's floats. An array keeps its floats."""
    if array.dtype.kind in "iu" or not is_array(x):
        return np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    return array.dtype


def as_numbers(x: Any, what: str, dtype: Any = None) -> Any:
    """An array of numbers. Python floats become float32, and 64-bit integers int32 unless JAX has x64 enabled.

    A conversion that loses digits is refused, unless `dtype` asks for floats, which is to ask for rounding.
    """
    if isinstance(x, jax.Array):
        if dtype is None:
            return x
        return x.astype(dtype)
    array = read_numbers(x, what)
    target = default_dtype(x, array) if dtype is None else np.dtype(dtype)
    if dtype is None or target.kind in "iu":
        expect_exact(array, target, what)
    return array.astype(target, copy=False)


def as_int32(x: Any) -> Any:
    """Integers as int32. Those of 64 bits stop at its limits, so that none wraps round to a valid id or length."""
    if x.dtype.itemsize > 4 and isinstance(x, jax.Array):
        limits = np.iinfo(np.int32)
        x = jnp.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
    return x.astype(jnp.int32)


def as_integers(x: Any, what: str) -> Any:
    """A one-dimensional int32 array, such as offsets or lengths."""
    array = as_numbers(x, what)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size != 0):
        raise TypeError(f"{what} must be a flat list of integers, but got {describe(array)}. Flatten or cast it.")
    if isinstance(array, jax.Array):
        return as_int32(array)
    return as_numbers(array, what, np.int32)
