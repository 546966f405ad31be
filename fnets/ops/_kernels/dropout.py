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


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bernoulli(key: jax.Array, threshold: int, shape: tuple[Any, ...], salts: tuple[jax.Array, ...]) -> jax.Array:
    first, second = jnp.uint32(0x9E3779B9), jnp.uint32(0x7F4A7C15)
    for word in (*jax.random.key_data(key), *(salt.astype(jnp.uint32) for salt in salts)):
        first = _mix(first ^ word)
        second = _mix(second + first) ^ word
    first, second = jax.lax.optimization_barrier((first, second))
    index = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return _mix(_mix(index + first) ^ second) >= np.uint32(threshold)


MASK_DRAWN = _bernoulli.__name__  # type: ignore[attr-defined]
"""The name by which a jaxpr shows that it draws a mask."""


def survivors(key: jax.Array, rate: float, shape: tuple[Any, ...], *salts: jax.Array) -> jax.Array:
    """bool `shape`, each false with probability `rate`. Other integer `salts` give other masks from the same key."""
    return _bernoulli(key, int(rate * 2**32), tuple(shape), salts)
