"""Linear recurrences: state-space layers, gated averages, discounted returns and cumulative sums."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Batch,
    Ragged,
    align,
    capacity,
    expect_array,
    expect_ragged,
    spoil_sequences,
    sum_dtype,
)
from fnets.ops._integers import int32_if_short
from fnets.ops._kernels import current_tuning, solve_recurrence
from fnets.ops._tokens import neighbours


def _token_shape(of_a: tuple[int, ...], of_b: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(of_a, of_b)
    except ValueError:
        raise ValueError(
            f"linear_scan: 'a' has the shape {list(of_a)} for each token and 'b' has {list(of_b)}, which do not "
            "broadcast. Add axes of size 1. For a factor for each sequence, use ops.sequence_expand_as."
        ) from None


def _result_dtype(a: Any, b: Ragged) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return int32_if_short(jnp.result_type(a, b.dtype))


def _with_rank(rows: jax.Array, rank: int) -> jax.Array:
    """`rows`, with axes of size 1 at the front of each row until a row has `rank` axes."""
    return jnp.expand_dims(rows, range(1, 2 + rank - rows.ndim))


def linear_scan(a: Batch | complex, b: Ragged, *, reverse: bool = False) -> Ragged:
    """`h[t] = a[t] * h[t - 1] + b[t]` along each sequence, from a state of zero. The work is linear in the tokens.

    The product is elementwise, and the shapes of two tokens broadcast. Numbers may be complex. Floats of 16 bits are
    accumulated in 32, and flags and short integers give int32. A factor above 0.998 is 1 in bfloat16, so under mixed
    precision, compute `a` in float32 from its logarithm.

    Args:
        a: a Ragged with the lengths of `b`; or a number, or an array in the shape of a token, for all tokens alike.
        reverse: run from each sequence's end: `h[t] = a[t] * h[t + 1] + b[t]`.

    >>> rewards = Ragged.from_sequences([[1.0, 0.0, 4.0], [], [2.0]])
    >>> linear_scan(1, rewards).to_list()
    [[1.0, 1.0, 5.0], [], [2.0]]
    >>> linear_scan(0.5, rewards, reverse=True).to_list()
    [[2.0, 2.0, 4.0], [], [2.0]]
    """
    who = "linear_scan"
    expect_ragged(b, who, "'b'")
    bad = None
    factors: Any
    if isinstance(a, Ragged):
        a, bad = align(a, b, who, "'a'")
        factors = jnp.asarray(a.values)
    elif isinstance(a, numbers.Number):
        factors = jnp.full(1, a)  # Its dtype is weak.
    else:
        factors = expect_array(a, who, "'a'")[None]
        if factors.ndim - 1 > len(b.row_shape):
            raise ValueError(
                f"{who}: all tokens share an array 'a', but its shape {list(factors.shape[1:])} has more axes than a "
                f"token of 'b', {list(b.row_shape)}. For a factor for each sequence, use ops.sequence_expand_as."
            )
    shape = _token_shape(factors.shape[1:], b.row_shape)
    dtype = _result_dtype(factors, b)
    factors = _with_rank(factors.astype(sum_dtype(dtype)), len(shape))
    terms = _with_rank(jnp.asarray(b.values).astype(sum_dtype(dtype)), len(shape))
    ((_, continues),) = neighbours(b, [1 if reverse else -1])
    states = solve_recurrence(
        jnp.broadcast_to(factors, (capacity(b), *factors.shape[1:])),
        jnp.broadcast_to(terms, (capacity(b), *shape)),
        continues,
        jnp.asarray(b.offsets[-1][-1]),
        reverse=reverse,
        tuning=current_tuning(),
    )
    return spoil_sequences(Ragged(states.astype(dtype), b.offsets), bad)
