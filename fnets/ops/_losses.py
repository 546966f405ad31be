"""The cross-entropy, and the checks of labels and scores that the CRF and CTC share with it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Batch,
    Ragged,
    RaggedOrArray,
    align,
    as_int32,
    as_logits,
    capacity,
    common_dtype,
    expect_array,
    expect_batch,
    expect_integers,
    is_float,
    is_real,
    keep_rows,
    refuse,
    row_shape,
    sequence_at,
    spoil_sequences,
    widen,
    width_of,
)
from fnets.ops._integers import widen_integers
from fnets.ops._tokens import any_in_sequence


def check_labels(labels: Any, classes: int, who: str) -> None:
    """Refuse labels, in a Ragged or an array, that are not among the classes."""
    expect_integers(labels, who, "the labels")
    ragged = isinstance(labels, Ragged)
    values = labels.values if ragged else labels
    flat = widen_integers(values.reshape(-1))
    bad = (flat < 0) | (flat >= classes)
    if ragged:
        bad = bad & is_real(labels)

    def offender(at: Any) -> dict[str, Any]:
        label = flat[at] if isinstance(at, int) else jnp.asarray(flat)[at]
        if ragged:
            return {"label": label, "sequence": sequence_at(labels.offsets, at)}
        return {"label": label, "sequence": at // math.prod(labels.shape[1:])}

    refuse(
        bad,
        f"{who}: label {{label}} of example {{sequence}} is outside the {classes} classes, 0 to {classes - 1}. "
        "Correct the label, or give the model more classes.",
        offender,
    )


def refuse_nan(scores: Ragged, what: str) -> jax.Array | None:
    """Refuse NaN in scores `[classes]` from which integers are chosen. The result is `refuse`'s, for each sequence."""
    bad = refuse(
        is_real(scores) & jnp.isnan(scores.values).any(1),
        what + " of sequence {sequence} hold NaN. Check the parameters and the input.",
        lambda at: {"sequence": sequence_at(scores.offsets, at)},
    )
    if bad is None:
        return None
    return any_in_sequence(bad, scores.offsets[-1])


def cross_entropy(logits: RaggedOrArray, labels: Batch, *, label_smoothing: float = 0.0) -> RaggedOrArray:
    """The softmax cross-entropy of each row of `logits[..., classes]`, an array or a Ragged.

    `labels` are integers `[...]`, or distributions `[..., classes]`. A label out of range is an error, and NaN under
    a `jit` of your own. `label_smoothing` is the share of each label that is spread evenly over all classes.
    `Trainer`, `backward` and `parallel_do` refuse a loss whose `logits` come straight from a softmax.
    """
    classes = width_of(logits, "cross_entropy", "'logits'")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: 'label_smoothing' must be from 0 to 1, but got {label_smoothing}.")
    if isinstance(logits, Ragged):
        if isinstance(labels, jax.Array | np.ndarray) and labels.shape[:1] == (logits.offsets[0].shape[0] - 1,):
            raise TypeError(
                "cross_entropy: 'logits' is a Ragged with a row for each token, but 'labels' has an entry for each "
                "sequence. To classify sequences, pool their tokens first, with ops.sequence_pool. To tag tokens, give "
                "the labels as a Ragged."
            )
        labels, bad = align(labels, logits, "cross_entropy", "'labels'")
        given = labels.values
        shape = (capacity(logits), *row_shape(logits))
    else:
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":  # So a label beyond int32 is named too.
            check_labels(labels, classes, "cross_entropy")
        given = expect_batch(labels, "cross_entropy", "'labels'")
        shape = logits.shape
    soft = is_float(labels)
    if soft:
        expect_array(given, "cross_entropy", "'labels'", shape)
    else:
        expect_array(given, "cross_entropy", "'labels'", shape[:-1])
        check_labels(labels, classes, "cross_entropy")

    def loss(scores: jax.Array, target: jax.Array) -> jax.Array:
        scores = widen(scores.astype(common_dtype(scores, target)))
        if not soft:
            return _negative_log_likelihood(scores, as_int32(target), label_smoothing)
        target = (1 - label_smoothing) * target.astype(scores.dtype) + label_smoothing / classes
        return -jnp.where(target <= 0, 0, target * jax.nn.log_softmax(scores)).sum(-1)

    if isinstance(logits, Ragged) and isinstance(labels, Ragged):
        real = is_real(logits)
        scores = spoil_sequences(Ragged(as_logits(jnp.asarray(logits.values)), logits.offsets), bad)
        losses = loss(keep_rows(real, scores.values), keep_rows(real, labels.values))
        return Ragged(keep_rows(real, losses), logits.offsets)
    return loss(as_logits(jnp.asarray(logits)), jnp.asarray(labels))


def _negative_log_likelihood(scores: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    """With many classes, the time goes into passes over the scores. This never writes the log-probabilities out."""
    classes = scores.shape[-1]
    top = jax.lax.stop_gradient(scores.max(-1))
    is_label = jax.nn.one_hot(labels, classes, dtype=bool)
    if smoothing:
        target = jnp.where(is_label, 1 - smoothing + smoothing / classes, smoothing / classes)
        expected = (scores * target.astype(scores.dtype)).sum(-1)
    else:
        expected = jnp.where(is_label, scores, 0).sum(-1)
    losses = jnp.log(jnp.exp(scores - top[..., None]).sum(-1)) + (top - expected)
    return jnp.where((labels >= 0) & (labels < classes), losses, jnp.nan)
