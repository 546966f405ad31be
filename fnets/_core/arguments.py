"""Checks on the arguments of operators and layers. `who` names the operator or layer in the message."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fnets._core.arrays import Array, is_array, is_float, keep_rows, resize
from fnets._core.conversions import expect_fits_jax
from fnets._core.ragged import Ragged, aligned, expect_ragged, is_real
from fnets.runtime import describe, refuse_foreign

Batch = Ragged | Array
# For a result that has the form of the input.
RaggedOrArray = TypeVar("RaggedOrArray", Ragged, jax.Array, Array, Batch)
Pooled = jax.Array | Ragged  # A row for each sequence: an array, or for nested input a Ragged with one level fewer.

_EMBEDDED_COLUMN = "If the ids that were embedded are a column [tokens, 1], drop their last axis"


def _fits(found: tuple[Any, ...], shape: tuple[Any, ...]) -> bool:
    if len(shape) != len(found):
        return False
    return all(isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, found, strict=True))


def expect_array(x: Any, who: str, argument: str, shape: tuple[Any, ...] | None = None) -> jax.Array:
    """A dense array. In `shape`, a string stands for any size."""
    if not is_array(x):
        refuse_foreign(x, f"{who}: {argument}")
        if isinstance(x, Ragged):
            remedy = "Pool it with ops.sequence_pool"
        else:
            remedy = "Convert it with jnp.asarray"
        raise TypeError(f"{who}: {argument} must be a dense array, but got {describe(x)}. {remedy}.")
    if shape is not None and not _fits(x.shape, shape):
        remedy = "Check the widths of the inputs"
        if x.shape[-1:] == (1,) and _fits(x.shape[:-1], shape):
            remedy = "Drop its last axis of size 1, as in x[..., 0]"
        elif shape[-1:] == (1,) and _fits(x.shape, shape[:-1]):
            remedy += f". {_EMBEDDED_COLUMN}"
        raise ValueError(
            f"{who}: {argument} must have shape [{', '.join(map(str, shape))}] to suit the other arguments, but has "
            f"{list(x.shape)}. {remedy}."
        )
    expect_fits_jax(x, f"{who}: {argument}")
    # The engine knows a table by its identity.
    if isinstance(x, jax.Array):
        return x
    return jnp.asarray(x)


def expect_batch(x: Any, who: str, argument: str) -> Any:
    """A Ragged or a dense array."""
    if isinstance(x, Ragged):
        return expect_ragged(x, who, argument)
    if not is_array(x):
        refuse_foreign(x, f"{who}: {argument}")
        raise TypeError(
            f"{who}: {argument} must be a Ragged or an array, but got {describe(x)}. "
            "Make one with Ragged.from_sequences or jnp.asarray."
        )
    expect_fits_jax(x, f"{who}: {argument}")
    return x


def row_shape(x: Any) -> tuple[int, ...]:
    if isinstance(x, Ragged):
        return x.row_shape
    return x.shape[1:]


def width_of(x: Any, who: str, argument: str) -> int:
    """The last size of a Ragged or an array, which must hold vectors of floats."""
    expect_batch(x, who, argument)
    shape = x.row_shape if isinstance(x, Ragged) else x.shape
    if not is_float(x):
        raise TypeError(
            f"{who}: {argument} must hold vectors of floats, but holds {x.dtype}. "
            "Pass ids through an Embedding first, or cast numbers to float32."
        )
    if not shape:
        raise ValueError(f"{who}: {argument} must hold vectors, but holds single numbers. Add a last axis of size 1.")
    return shape[-1]


def sequence_width(x: Any, who: str, argument: str) -> int:
    """The width of a Ragged that must hold one vector for each token."""
    width = width_of(expect_ragged(x, who, argument), who, argument)
    if len(x.row_shape) != 1:
        remedy = "Reshape it"
        if x.row_shape[0] == 1:
            remedy += f". {_EMBEDDED_COLUMN}"
        raise ValueError(f"{who}: {argument} must hold a vector for each token, but holds {x.row_shape}. {remedy}.")
    return width


def expect_integers(x: Any, who: str, argument: str) -> None:
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{who}: {argument} must be integers, but got {x.dtype}. Cast them to int32.")


def expect_rate(rate: float, who: str) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"{who}: the dropout rate must be at least 0 and below 1, but got {rate}.")


def one_per_sequence(rows: Any, x: Ragged, who: str, argument: str) -> jax.Array:
    """Rows for the innermost sequences of `x`, given as a pool of `x` would give them."""
    count = x.offsets[-1].shape[0] - 1
    if x.levels > 1:
        rows = aligned(rows, Ragged(jnp.zeros(count), x.offsets[:-1]), who, argument)
        return keep_rows(is_real(rows), resize(rows.values, count))
    rows = expect_array(rows, who, argument)
    if rows.shape[:1] != (count,):
        raise ValueError(
            f"{who}: {argument} must have one row for each of the {count} sequences, but has shape {rows.shape}. "
            "Take both from one batch."
        )
    return rows


def as_pooled(rows: jax.Array, x: Ragged) -> Any:
    """The reverse of `one_per_sequence`: an array, or a Ragged with the outer levels of `x`."""
    if x.levels == 1:
        return rows
    return Ragged(keep_rows(is_real(Ragged(rows, x.offsets[:-1])), rows), x.offsets[:-1])
