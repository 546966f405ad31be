"""Masks for dropout.

On a CPU, JAX draws random bits in a loop over whole arrays, at ten times the cost of the rest of a dropout. A hash of
each entry's index and the key is elementwise, so XLA fuses it into whatever uses the mask.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _mix(x: Any) -> jax.Array:
    """MurmurHash3's finaliser: each bit of `x` flips about half the bits of the result."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _seeds(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    first = jnp.uint32(0x9E3779B9)
    second = jnp.uint32(0x7F4A7C15)
    for word in jax.random.key_data(key):
        first = _mix(first ^ word)
        second = _mix(second + first) ^ word
    return first, second


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bernoulli(key: jax.Array, threshold: int, shape: tuple[Any, ...], corner: tuple[jax.Array, ...]) -> jax.Array:
    first, second = jax.lax.optimization_barrier(_seeds(key))
    if not corner:
        index = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
        return _mix(_mix(index + first) ^ second) >= np.uint32(threshold)
    heads, queries, keys = (jax.lax.iota(jnp.uint32, size) for size in shape)
    of_queries = _mix(_mix(heads + first)[:, None] + (queries + corner[0].astype(jnp.uint32))[None])
    of_keys = _mix(keys + corner[1].astype(jnp.uint32) + second)
    of_queries, of_keys = jax.lax.optimization_barrier((of_queries, of_keys))
    return _mix(of_queries[:, :, None] + of_keys[None, None]) >= np.uint32(threshold)


MASK_DRAWN = _bernoulli.__name__  # type: ignore[attr-defined]
"""The name by which a jaxpr shows that it draws a mask."""


def survivors(key: jax.Array, rate: float, shape: tuple[Any, ...]) -> jax.Array:
    """bool `shape`, each false with probability `rate`."""
    return _bernoulli(key, int(rate * 2**32), tuple(shape), ())


def surviving_pairs(key: jax.Array, rate: float, shape: tuple[Any, ...], query: jax.Array, at: jax.Array) -> jax.Array:
    """bool `[heads, queries, keys]`, for the tile that starts at the query `query` and the key `at`.

    A pair's draw follows from the rows of its two tokens, whichever tile holds it. The tiles depend on the lengths of a
    sequence's batch mates, and the check of independence would take another mask for a dependence on them.
    """
    return _bernoulli(key, int(rate * 2**32), tuple(shape), (query, at))
