"""Attention through cuDNN's fused kernel, which takes padded sequences with their lengths, and skips the padding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import ceil_div, iota, owners, take_rows, unstable

_IMPLEMENTATION: Any = "cudnn"
_LENGTH_STEP = 8
_HEAD_SIZE_STEP = 8
_LARGEST_HEAD = 128  # Only GPUs from Hopper on take 256.


def suits_cudnn(head_size: int, dtype: Any) -> bool:
    return dtype.itemsize == 2 and head_size % _HEAD_SIZE_STEP == 0 and head_size <= _LARGEST_HEAD


def fused_attention(rows: Sequence[jax.Array], offsets: jax.Array, *, longest: int, causal: bool) -> jax.Array:
    """Self-attention's `[tokens, heads, size]`, from queries, keys and values of that shape."""
    tokens = rows[0].shape[0]
    lengths = jnp.diff(offsets)
    time = ceil_div(unstable.min_dim(longest, tokens), _LENGTH_STEP) * _LENGTH_STEP
    at = jnp.where(iota(time)[None] < lengths[:, None], offsets[:-1, None] + iota(time)[None], tokens)
    lengths = jnp.clip(lengths, 1, time)  # An empty sequence attends to one token of zeros.
    q, k, v = (x.at[at].get(mode="fill", fill_value=0) for x in rows)
    padded = jax.nn.dot_product_attention(
        q,
        k,
        v,
        is_causal=causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=_IMPLEMENTATION,
    )
    owner = owners(offsets, tokens)
    return padded.at[owner, iota(tokens) - take_rows(offsets, owner)].get(mode="fill", fill_value=0)
