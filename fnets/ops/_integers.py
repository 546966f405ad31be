"""Flags and integers of fewer than 32 bits.

Their sums overflow. A Python integer that JAX compares with them wraps round, so 256 equals a uint8 of 0.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_short_integer(dtype: np.dtype) -> bool:
    """Whether it is bool, or an integer of fewer than 32 bits."""
    return dtype.itemsize < 4 and not jnp.issubdtype(dtype, jnp.inexact)


def int32_if_short(dtype: np.dtype) -> np.dtype:
    """int32 for flags and short integers. Any other dtype stays as it is."""
    if is_short_integer(dtype):
        return np.dtype(np.int32)
    return dtype


def widen_integers(x: Any) -> Any:
    """An array of flags or short integers, as int32. Any other array stays as it is."""
    if is_short_integer(x.dtype):
        return x.astype(jnp.int32)
    return x
