"""The linear-chain conditional random field."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Ragged,
    align,
    as_int32,
    common_dtype,
    expect_array,
    expect_ragged,
    is_listened_to,
    jit_stored,
    keep_rows,
    sequence_width,
    spoil,
    spoil_sequences,
    sum_dtype,
    vary,
)
from fnets.ops._kernels import Tuning, current_tuning
from fnets.ops._losses import check_labels, refuse_nan
from fnets.ops._pool import sequence_pool
from fnets.ops._scan import sequence_scan
from fnets.ops._tokens import neighbours


def _checked(emissions: Ragged, w: Any, who: str) -> jax.Array:
    tags = sequence_width(expect_ragged(emissions, who, "'emissions'", levels=1), who, "'emissions'")
    return expect_array(w, who, "'w'", (tags + 2, tags))


def _prepare(emissions: Ragged, w: jax.Array) -> tuple[Ragged, Ragged, jax.Array, jax.Array]:
    """The emissions plus the scores of the first and last tag; which tokens come first; the moves; a zero state."""
    dtype = sum_dtype(common_dtype(emissions, w))
    values, w = vary((emissions.values.astype(dtype), w.astype(dtype)), emissions.offsets)
    (_, follows), (_, precedes) = neighbours(emissions, (-1, 1))
    values = values + keep_rows(~follows, w[:1]) + keep_rows(~precedes, w[1:2])
    start = jnp.zeros((emissions.offsets[0].shape[0] - 1, w.shape[1]), values.dtype)
    return Ragged(values, emissions.offsets), Ragged(~follows, emissions.offsets), w[2:], start


def linear_chain_crf(emissions: Ragged, tags: Ragged, w: Array) -> jax.Array:
    """The negative log-likelihood of each sequence's tags, `[sequences]`; 0 for an empty sequence.

    Args:
        emissions: a score `[K]` for each token.
        tags: an integer for each token.
        w: `[K + 2, K]`. Row 0 scores the first tag, row 1 the last, and `w[2 + i, j]` a move from tag i to tag j.
    """
    who = "linear_chain_crf"
    w = _checked(emissions, w, who)
    tags, bad = align(tags, emissions, who, "'tags'")
    if tags.row_shape:
        raise ValueError(f"{who}: 'tags' must hold one tag for each token, but holds {tags.row_shape}. Drop that axis.")
    check_labels(tags, w.shape[1], who)
    return spoil(_likelihood(emissions, tags.values, w, tuning=current_tuning()), bad)


# A scan with a new cell compiles anew, so both halves are compiled here, once for each platform's tuning.
@functools.partial(jit_stored, static_argnames="tuning")
def _likelihood(emissions: Ragged, labels: jax.Array, w: jax.Array, tuning: Tuning) -> jax.Array:
    scores, is_first, moves, start = _prepare(emissions, w)
    tags = Ragged(as_int32(labels), scores.offsets)
    count = moves.shape[0]

    def advance(totals: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emitted, starts = token
        totals = emitted + jnp.where(starts, 0, jax.nn.logsumexp(totals[:, None] + moves, axis=0))
        scale = jax.nn.logsumexp(totals)  # Taken out at each token, or a long sequence would lose precision.
        return totals - scale, scale

    def loss(scale: jax.Array, emitted: jax.Array, tag: jax.Array, last: jax.Array, first: jax.Array) -> jax.Array:
        # A first token makes no move, and neither does padding. Read out of bounds, they add nothing to any one cell.
        moved = moves.at[jnp.where(first, count, last), tag].get(mode="fill", fill_value=0)
        own = jnp.take_along_axis(emitted, tag[:, None], 1)[:, 0] + moved
        return jnp.where((tag >= 0) & (tag < count), scale - own, jnp.nan)

    scales, _ = sequence_scan(advance, start, (scores, is_first))
    previous = Ragged(jnp.roll(tags.values, 1), tags.offsets)
    return jnp.asarray(sequence_pool(scales.map(loss, scores, tags, previous, is_first), "sum"))


def crf_decoding(emissions: Ragged, w: Array) -> Ragged:
    """The best tag of each token, by Viterbi's algorithm. The arguments are those of `linear_chain_crf`.

    NaN in the emissions is an error.
    """
    w = _checked(emissions, w, "crf_decoding")
    tags = Ragged(_best_path(emissions, w, tuning=current_tuning()), emissions.offsets)
    if is_listened_to():  # A training step reports NaN by its loss, with the likely causes.
        return tags
    return spoil_sequences(tags, refuse_nan(emissions, "crf_decoding: the emissions"))


@functools.partial(jit_stored, static_argnames="tuning")
def _best_path(emissions: Ragged, w: jax.Array, tuning: Tuning) -> jax.Array:
    scores, is_first, moves, start = _prepare(*jax.lax.stop_gradient((Ragged(emissions.values, emissions.offsets), w)))

    def advance(best: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emitted, starts = token
        paths = best[:, None] + moves
        best = emitted + jnp.where(starts, 0, paths.max(0))
        return best - best.max(), paths.argmax(0).astype(jnp.int32)

    came_from, best = sequence_scan(advance, start, (scores, is_first))
    last = best.argmax(1).astype(jnp.int32)
    return sequence_scan(lambda tag, pointers: (pointers[tag], tag), last, came_from, reverse=True)[0].values


def crf_marginals(emissions: Ragged, w: Array) -> Ragged:
    """The probability of each tag for each token, `[K]`, in 32 bits or more. See `linear_chain_crf`."""
    w = _checked(emissions, w, "crf_marginals")
    return Ragged(_marginals(emissions, w, tuning=current_tuning()), emissions.offsets)


@functools.partial(jit_stored, static_argnames="tuning")
def _marginals(emissions: Ragged, w: jax.Array, tuning: Tuning) -> jax.Array:
    scores, is_first, moves, start = _prepare(emissions, w)
    ((_, precedes),) = neighbours(emissions, (1,))
    is_last = Ragged(~precedes, emissions.offsets)

    def arriving(moves: jax.Array, is_end: Ragged, reverse: bool) -> Ragged:
        """For each token and tag, the log of the weight of all paths that come to it from one end."""

        def advance(totals: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            emitted, starts = token
            arrived = jnp.where(starts, 0, jax.nn.logsumexp(totals[:, None] + moves, axis=0))
            return jax.nn.log_softmax(arrived + emitted), arrived

        return sequence_scan(advance, start, (scores, is_end), reverse=reverse)[0]

    both = arriving(moves, is_first, False), arriving(moves.T, is_last, True)
    return jnp.asarray(scores.map(lambda own, before, after: jax.nn.softmax(own + before + after), *both).values)
