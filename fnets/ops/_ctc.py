"""Connectionist temporal classification: labels for frames, with no alignment given.

Every label of the batch has a slot, and every sequence one more before its first. A slot holds the log-probabilities of
the paths that are now on its label, and of those on the blank after it. One loop over time advances all slots, until
the longest sequence ends. It keeps them only at the start of each chunk of frames, and the backward pass runs each
chunk again, so memory does not grow with frames times labels as a full table would.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Ragged,
    as_int32,
    capacity,
    ceil_div,
    expect_ragged,
    iota,
    is_real,
    keep_rows,
    one_per_sequence,
    refuse,
    resize,
    sequence_width,
    spoil_even_if_empty,
    take_rows,
    vary,
    widen,
    with_derivatives,
)
from fnets.ops._integers import is_short_integer
from fnets.ops._losses import check_labels, refuse_nan
from fnets.ops._pool import sequence_pool
from fnets.ops._rearrange import sequence_select
from fnets.ops._tokens import expect_ids, locate, neighbours

_CHUNK = 32
_IMPOSSIBLE = -1e30  # Finite, so that no difference is NaN.
_FORBIDDEN = _IMPOSSIBLE / _CHUNK**4  # What a frame's log-probability of minus infinity counts as.


class _Slots(NamedTuple):
    first_frame: jax.Array
    frames: jax.Array  # Of its sequence. Padding has none.
    classes: jax.Array  # [2, slots]: its label, and the blank.
    has_label: jax.Array
    may_skip: jax.Array  # Its label differs from the one before, so no blank need come between them.


@jax.custom_jvp
def _log_add(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.logaddexp(a, b)


@_log_add.defjvp
def _log_add_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule gives two impossible paths a weight of 1 each, so their tangent doubles until it overflows."""
    a, b = primals
    d_a, d_b = tangents
    share = jax.nn.sigmoid(a - b)
    return _log_add(a, b), share * d_a + (1 - share) * d_b


def _places(slots: _Slots, chunk: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Where a chunk's emissions `[frames, 2, slots]` lie among the log-probabilities, and which of them exist."""
    time = chunk * _CHUNK + iota(_CHUNK)[:, None, None]
    exists = time < slots.frames[None, None]
    return (jnp.where(exists, slots.first_frame[None, None] + time, 0), slots.classes[None]), exists


def _advance(slots: _Slots, exists: jax.Array, paths: jax.Array, emissions: jax.Array) -> jax.Array:
    def step(paths: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        on_label, on_blank = paths
        last_label, last_blank = jnp.roll(paths, 1, 1)
        entering = _log_add(
            jnp.where(slots.may_skip, last_label, _IMPOSSIBLE), jnp.where(slots.has_label, last_blank, _IMPOSSIBLE)
        )
        moved = _log_add(jnp.stack([entering, on_blank]), jnp.stack([on_label, on_label])) + frame[0]
        return jnp.where(frame[1], moved, paths), None

    return lax.scan(step, paths, (jnp.where(exists, jnp.maximum(emissions, _FORBIDDEN), 0), exists))[0]


def _chunks(slots: _Slots) -> jax.Array:
    return ceil_div(slots.frames.max(), _CHUNK)


def _forward(logs: jax.Array, slots: _Slots, save: bool) -> tuple[jax.Array, jax.Array]:
    def run_chunk(chunk: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        paths, saved = carry
        at, exists = _places(slots, chunk)
        return _advance(slots, exists, paths, logs[at]), saved.at[chunk].set(paths)

    nowhere = jnp.full(slots.has_label.shape, _IMPOSSIBLE, logs.dtype)
    paths = jnp.stack([nowhere, jnp.where(slots.has_label, nowhere, 0)])
    saved = jnp.zeros((ceil_div(logs.shape[0], _CHUNK), *paths.shape), logs.dtype)
    return lax.fori_loop(jnp.int32(0), _chunks(slots), run_chunk, vary((paths, saved), logs))


def _backward(operands: Any, _: jax.Array, saved: jax.Array, d_paths: jax.Array) -> tuple[jax.Array, None]:
    logs, slots = operands

    def run_chunk(number: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_paths, d_logs = carry
        chunk = _chunks(slots) - 1 - number
        at, exists = _places(slots, chunk)
        _, pull = jax.vjp(functools.partial(_advance, slots, exists), saved[chunk], logs[at])
        d_paths, d_emissions = pull(d_paths)
        return d_paths, d_logs.at[at].add(d_emissions)

    return lax.fori_loop(jnp.int32(0), _chunks(slots), run_chunk, (d_paths, jnp.zeros_like(logs)))[1], None


@functools.partial(jax.jit, static_argnames="blank")
def _losses(logits: Ragged, labels: Ragged, blank: int) -> jax.Array:
    count = labels.offsets[0].shape[0] - 1
    real = is_real(logits)
    ends = labels.offsets[0] + iota(count + 1)
    owner, position = locate(ends, capacity(labels) + count)
    exists = iota(owner.shape[0]) < ends[-1]
    has_label = exists & (position > 0)
    label = take_rows(as_int32(labels.values), jnp.where(has_label, iota(owner.shape[0]) - owner - 1, 0))
    label = jnp.where(has_label, label, blank)
    is_known = (label >= 0) & (label < logits.row_shape[0]) & ((label != blank) | ~has_label)
    slots = _Slots(
        take_rows(logits.offsets[0], owner),
        jnp.where(exists, take_rows(logits.lengths, owner), 0),
        jnp.stack([jnp.where(is_known, label, blank), jnp.full_like(label, blank)]),
        has_label,
        has_label & (position > 1) & (label != jnp.roll(label, 1)),
    )
    logs = jax.nn.log_softmax(keep_rows(real, widen(logits.values)))
    final_paths = with_derivatives(_forward, _backward, *vary((logs, slots)))
    losses = -_log_add(*final_paths[:, ends[1:] - 1])
    return jnp.where(jax.ops.segment_sum((~is_known).astype(jnp.int32), owner, count) > 0, jnp.nan, losses)


def _check_logits(logits: Ragged, blank: int, who: str) -> int:
    classes = sequence_width(logits, who, "'logits'")
    if not 0 <= blank < classes:
        raise ValueError(f"{who}: 'blank' must be one of the {classes} classes, 0 to {classes - 1}, but is {blank}.")
    return classes


def _repeats_the_last(ids: Ragged) -> jax.Array:
    ((before, follows),) = neighbours(ids, [-1])
    return follows & (ids.values == take_rows(ids.values, before))


def ctc_loss(logits: Ragged, labels: Ragged, *, blank: int = 0, skip_impossible: bool = False) -> jax.Array:
    """The negative log-likelihood of each sequence's labels, over all their alignments to its frames: `[sequences]`.

    A sequence needs a frame for each label, and one more between each two that are equal. Fewer are an error, and give
    infinity, with a gradient of zero, under a `jit` of your own. So do logits of minus infinity that forbid every
    alignment. No frames and no labels give 0.

    Args:
        logits: a score `[classes]` for each frame.
        labels: integers, of any lengths. None of them is the blank.
        blank: the class that stands for no label.
        skip_impossible: give a loss of 0 to a sequence that has no alignment, and no error.
    """
    who = "ctc_loss"
    classes = _check_logits(expect_ragged(logits, who, "'logits'", levels=1), blank, who)
    expect_ids(expect_ragged(labels, who, "'labels'", levels=1), who, "'labels'")
    one_per_sequence(labels.lengths, logits, who, "'labels'")
    check_labels(labels, classes, who)
    if logits.offsets[0].shape[0] == 1:
        return widen(resize(logits.values[:, 0], 0))
    if is_short_integer(labels.dtype):  # The blank may lie beyond their dtype, as 256 does for bytes.
        labels = Ragged(as_int32(labels.values), labels.offsets)
    refuse(
        jnp.asarray(sequence_pool((labels == blank).map(lambda flags: flags.astype(jnp.int32)), "sum")) > 0,
        f"{who}: a label of sequence {{sequence}} is the blank, {blank}. Number the labels without it.",
        lambda at: {"sequence": at},
    )
    repeats = Ragged(_repeats_the_last(labels).astype(jnp.int32), labels.offsets)
    frames = jnp.asarray(logits.lengths)
    needed = labels.lengths + jnp.asarray(sequence_pool(repeats, "sum"))
    losses = _losses(*(Ragged(x.values, x.offsets) for x in (logits, labels)), blank=blank)
    is_forbidden = losses > -_FORBIDDEN / 2
    if not skip_impossible:
        refuse(
            frames < needed,
            who + ": sequence {sequence} has {frames} frames, but its labels need {needed}: one each, and one between "
            "equal neighbours. Remove it, subsample the frames less, or pass skip_impossible=True.",
            lambda at: {"sequence": at, "frames": frames[at], "needed": needed[at]},
        )
        refuse(
            is_forbidden,
            who + ": every alignment of sequence {sequence} meets a logit of minus infinity. Allow its labels and the "
            "blank in more frames, or pass skip_impossible=True.",
            lambda at: {"sequence": at},
        )
    is_impossible = ((frames < needed) | is_forbidden) & ~jnp.isnan(losses)
    impossible_loss = 0 if skip_impossible else jnp.inf
    return jnp.where(is_impossible, impossible_loss, losses)


def ctc_decoding(logits: Ragged, *, blank: int = 0) -> Ragged:
    """The int32 labels of the likeliest path: each frame's best class, with repeats merged and then blanks removed.

    >>> ctc_decoding(Ragged.from_offsets(jnp.eye(3)[jnp.array([1, 1, 0, 1, 2])], [0, 5])).to_list()
    [[1, 1, 2]]
    """
    _check_logits(logits, blank, "ctc_decoding")
    bad = refuse_nan(logits, "ctc_decoding: the logits")
    best = logits.map(lambda rows: rows.argmax(1).astype(jnp.int32))
    labels = sequence_select(best, Ragged((best.values != blank) & ~_repeats_the_last(best), best.offsets))
    return spoil_even_if_empty(labels, bad)
