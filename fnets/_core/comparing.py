"""Comparing results on the host, without their padding."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import is_float
from fnets._core.weights import Nesting
from fnets.runtime import is_ragged

# How far results may differ, as shares of the greatest: in float32, and with shorter floats or a GPU's TF32 products.
TOLERANCE = 1e-4
COARSE_TOLERANCE = 3e-2


def real_arrays(result: Any) -> dict[str, np.ndarray]:
    """A result's arrays by name, without padding."""
    arrays = {}
    for name, x in Nesting(result, "result").flatten(result).items():
        if is_ragged(x):
            count = len(x)
            for level, offsets in enumerate(map(np.asarray, x.offsets)):
                arrays[f"{name}.offsets{level}"] = offsets[: count + 1]
                count = int(offsets[count])
            arrays[f"{name}.values"] = np.asarray(x.values)[:count]
        else:
            arrays[name] = np.asarray(x)
    return arrays


def has_nan(result: Any) -> bool:
    """Whether a result on the host holds NaN outside its padding."""
    return any(is_float(x) and np.isnan(x.astype(np.float64)).any() for x in real_arrays(result).values())


def first_difference(expected: dict[str, np.ndarray], found: dict[str, np.ndarray], tolerance: float) -> str | None:
    """How two results differ, if they do. Floats may differ by `tolerance`, as a share of the greatest."""
    for name, wanted in expected.items():
        got = found.get(name)
        if got is None:
            return f"'{name}' has the shape None, not {list(wanted.shape)}"
        if got.shape != wanted.shape:
            return f"'{name}' has the shape {list(got.shape)}, not {list(wanted.shape)}"
        if jnp.issubdtype(wanted.dtype, jnp.inexact):
            wanted = wanted.astype(np.complex128)
            got = got.astype(np.complex128)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(got, wanted, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
        else:
            wrong = got != wanted
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"'{name}' has {found[name][at]} at {list(at)}, not {expected[name][at]}"
    return None
