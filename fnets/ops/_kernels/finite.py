"""Keeping NaN and infinity within their sequence, in a product of tiles that several sequences share.

A weight of zero stops neither. So the tiles leave them out, and NaN is put back into the results of their sequences.
The same goes for tangents.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import owners, take_rows


class Side(NamedTuple):
    """The queries, or the keys and their values: each token's row in their tables."""

    offsets: jax.Array
    indices: tuple[jax.Array, ...]


@jax.custom_jvp
def finite_part(x: jax.Array) -> jax.Array:
    """`x`, with zeros for NaN and infinity, in its tangent too. That has no transpose, so it is for kernels alone."""
    return jnp.where(jnp.isfinite(x), x, 0)


@finite_part.defjvp
def _finite_part_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    (tangent,) = tangents
    return finite_part(x), finite_part(jnp.where(jnp.isfinite(x), tangent, 0))


def _sum_by_token(side: Side, tables: Sequence[jax.Array]) -> jax.Array:
    """A sum finds NaN several times faster than a test of each entry, and tables that are indexed alike share one."""
    if len(side.indices) == 1 and len({table.shape for table in tables}) == 1:
        tables = [functools.reduce(operator.add, tables)]
    sums = [table.reshape(table.shape[0], -1).sum(1) for table in tables]
    return functools.reduce(operator.add, map(take_rows, sums, itertools.cycle(side.indices)))


def _sum_by_sequence(side: Side, by_token: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(by_token, owners(side.offsets, by_token.shape[0]), side.offsets.shape[0])


def spoiled_sequences(side: Side, tables: Sequence[jax.Array]) -> jax.Array:
    """For each sequence, and then for the padding: how many of its tokens have NaN or infinity in one of the tables."""
    return _sum_by_sequence(side, (~jnp.isfinite(_sum_by_token(side, tables))).astype(jnp.int32))


@jax.custom_jvp
def spoiled_tangents(side: Side, tables: Sequence[jax.Array]) -> jax.Array:
    """A zero for each sequence and for the padding, whose tangent is NaN if that of one of its tokens is not finite."""
    return jnp.zeros_like(tables[0], shape=side.offsets.shape)


@spoiled_tangents.defjvp
def _spoiled_tangents_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    side, _ = primals
    _, tables = tangents
    return spoiled_tangents(*primals), _sum_by_sequence(side, 0 * _sum_by_token(side, tables))
