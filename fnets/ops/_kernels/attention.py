"""The attention kernel's entry: it lays the tokens out and chooses the tiles. attention_tiles.py has the two passes.

Where order plays no part, a word that a sequence repeats asks its query once, and is one key whose weight is multiplied
by its count. That leaves a quarter of the pairs in IMDB's reviews.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Size, dictionary, iota, is_static, owners, resize, take_rows, unstable, vary
from fnets.ops._kernels.attention_tiles import Layout, Operands, Options, attend_in_tiles
from fnets.ops._kernels.closures import Closure
from fnets.ops._kernels.finite import Side, spoiled_sequences
from fnets.ops._kernels.tuning import Tuning, by_tokens
from fnets.runtime import offsets_of

_ADDITIVE_TILE = 4  # How many times shorter a tile of additive attention is, since it has one more axis.


class _Merged(NamedTuple):
    offsets: jax.Array
    indices: tuple[jax.Array, ...]  # Each [tokens]: the index of each distinct token, then padding.
    counts: jax.Array  # [tokens]: how many tokens each stands for.
    place: jax.Array  # [tokens]: the distinct token that stands for each token.


def _merge_repeats(offsets: jax.Array, *indices: jax.Array) -> _Merged:
    """Merge the tokens of a sequence that agree in all these indices. The order of the tokens is lost."""
    tokens = indices[0].shape[0]
    position = iota(tokens)
    *columns, token = lax.sort((owners(offsets, tokens), *indices, position), num_keys=1 + len(indices))
    before = jnp.maximum(position - 1, 0)
    differs = functools.reduce(jnp.logical_or, (column != take_rows(column, before) for column in columns))
    real = position < offsets[-1]
    firsts = offsets_of(((differs | (position == 0)) & real).astype(jnp.int32))
    rank = jnp.where(real, firsts[1:] - 1, tokens)
    zeros = jnp.zeros(tokens, jnp.int32)
    return _Merged(
        take_rows(firsts, offsets),
        tuple(zeros.at[rank].set(column, mode="drop") for column in columns[1:]),
        zeros.at[rank].add(1, mode="drop"),
        zeros.at[token].set(jnp.where(real, rank, position)),
    )


class _Arranged(NamedTuple):
    offsets: jax.Array
    owner: jax.Array
    indices: tuple[jax.Array, ...]
    merged: _Merged | None


@functools.partial(
    jax.jit,
    static_argnames=("scale", "repeats", "causal", "earlier_keys", "window", "dropout", "product_dtype", "tuning"),
)
def tiled_attention(
    tables: Sequence[jax.Array],
    queries: Side,
    keys: Side | None,
    w: jax.Array | None,
    bias: jax.Array | None,
    score_mod: Closure | None,
    key: jax.Array | None,
    *,
    scale: float,
    repeats: tuple[bool, bool],
    causal: bool,
    earlier_keys: bool,
    window: int | None,
    dropout: float,
    product_dtype: Any,
    tuning: Tuning,
) -> Any:
    """Values `[tokens, heads, size]`, from tables `[rows, heads, size]` of queries, of keys and of values.

    A score is `scale * q · k`, or `w · tanh(scale * q + k)` given `w[heads, size]`. Without `keys`, the queries' index
    serves all three tables. `repeats` says whether a row may occur twice among the queries, and among the keys.
    `earlier_keys` says whether a sequence may have keys before that of its first query. `bias`, `score_mod` and
    `window` are those of `scaled_dot_product_attention`.
    """
    q, k, v = tables
    # The tiles leave NaN out, so it is put back in the result.
    if keys is None:
        spoiled = spoiled_sequences(queries, [q, k, v])
    else:
        spoiled = spoiled_sequences(queries, [q]) + spoiled_sequences(keys, [k, v])
    may_merge = not (causal or dropout) and window is None and bias is None and score_mod is None

    longest_tile = max(tuning.tiles)

    def arranged(side: Side, merge: bool) -> _Arranged:
        size = side.indices[0].shape[0] + longest_tile
        merged = None
        if merge and may_merge:
            merged = _merge_repeats(side.offsets, *side.indices)
            side = Side(merged.offsets, merged.indices)
        offsets, indices = side
        return _Arranged(offsets, owners(offsets, size), tuple(resize(index, size) for index in indices), merged)

    asking = arranged(queries, repeats[0])
    asked = asking if keys is None else arranged(keys, repeats[1])
    if asked.merged is None:
        counts = None
    else:
        counts = resize(asked.merged.counts, asked.owner.shape[0])
    places = None
    if earlier_keys:
        shifts = resize(asked.offsets[1:] - asking.offsets[1:], asking.offsets.shape[0])
        places = iota(asking.owner.shape[0]) + take_rows(shifts, asking.owner)
    log_count = None
    if counts is not None:
        log_count = jnp.log(jnp.maximum(counts, 1).astype(q.dtype))
    layout = Layout(
        query_offsets=asking.offsets,
        key_offsets=asked.offsets,
        query_owner=asking.owner,
        key_owner=asked.owner,
        query_index=asking.indices[0],
        key_index=asked.indices[0],
        value_index=asked.indices[-1],
        log_count=log_count,
        query_place=places,
        sound=take_rows(spoiled == 0, asking.owner) | (iota(asking.owner.shape[0]) >= asking.offsets[-1]),
        key=key if dropout else None,
    )
    sides = (queries, keys or queries)
    q, k, v, w, bias, layout = vary((q, k, v, w, bias, layout), score_mod)
    operands = Operands(q, k, v, w, bias, score_mod)
    sizes = [side.indices[0].shape[0] for side in sides]
    shrink = 1 if w is None else _ADDITIVE_TILE

    def attend(tiles: Sequence[Size], *, is_whole: bool = False) -> jax.Array:
        options = Options(
            tiles[0], tiles[1], causal, window, dropout, q.shape[1], scale, q.dtype, product_dtype, is_whole
        )
        return attend_in_tiles(options, operands, layout)

    def in_tiles(*tiles: int) -> jax.Array:
        fitted = []
        for tile, size in zip(tiles, sizes, strict=True):
            tile //= shrink
            if is_static(size):
                tile = min(tile, size)
            fitted.append(tile)
        return attend(fitted)

    def in_suitable_tiles() -> jax.Array:
        short, usual, long = tuning.tiles
        seem_short = [
            is_static(size, side.offsets.size) and size < tuning.short_sequences * side.offsets.size
            for size, side in zip(sizes, sides, strict=True)
        ]
        may_be_padded = seem_short[0] or not is_static(sizes[0])
        if short == long or not may_be_padded or dropout or any(repeats):
            tiles = [short if is_short else usual for is_short in seem_short]
            return in_tiles(*tiles)
        # A prediction's shape has room for many short sequences, and says nothing of those that came.
        are_short = queries.offsets[-1] < usual * (jnp.diff(queries.offsets) > 0).sum(dtype=jnp.int32)
        return lax.cond(are_short, lambda: in_tiles(short, short), lambda: in_tiles(long, long))

    whole = functools.partial(attend, sizes, is_whole=True)
    out = by_tokens(unstable.max_dim(*sizes) * shrink, whole, in_suitable_tiles)
    if asking.merged is None:
        return out[: queries.indices[0].shape[0]]
    return dictionary(out, asking.merged.place)
