"""The distinct tokens of each sequence. Nearly half the words of a review occur in it more than once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._shapes import iota, offsets_of, owners, take_rows


class Merged(NamedTuple):
    offsets: jax.Array
    indices: tuple[jax.Array, ...]  # Each [tokens]: the index of each distinct token, then filler.
    counts: jax.Array  # [tokens]: how many tokens each stands for.
    place: jax.Array  # [tokens]: the distinct token that stands for each token.


def merge_repeats(offsets: jax.Array, *indices: jax.Array) -> Merged:
    """Make one of the tokens of a sequence that agree in all these indices. Their order is lost."""
    tokens = indices[0].shape[0]
    position = iota(tokens)
    *columns, token = lax.sort((owners(offsets, tokens), *indices, position), num_keys=1 + len(indices))
    before = jnp.maximum(position - 1, 0)
    differs = functools.reduce(jnp.logical_or, (column != take_rows(column, before) for column in columns))
    real = position < offsets[-1]
    firsts = offsets_of(((differs | (position == 0)) & real).astype(jnp.int32))
    rank, zeros = jnp.where(real, firsts[1:] - 1, tokens), jnp.zeros(tokens, jnp.int32)
    return Merged(
        take_rows(firsts, offsets),
        tuple(zeros.at[rank].set(column, mode="drop") for column in columns[1:]),
        zeros.at[rank].add(1, mode="drop"),
        zeros.at[token].set(jnp.where(real, rank, 0)),
    )
