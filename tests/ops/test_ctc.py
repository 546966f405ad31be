"""The CTC loss and label smoothing against Optax, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnets import Ragged, ops
from tests.support import Padded, assert_close, offsets_of, random_like, stored, with_gradients

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.twin
@pytest.mark.parametrize("blank", [0, 3])
def test_the_loss_is_optaxs(blank):
    """Some sequences are empty, one has no frame to spare, and some run for several chunks."""
    rng, frames = np.random.default_rng(0), offsets_of([70, 0, 5, 3, 33, 1, 32])
    counts = offsets_of([20, 0, 0, 2, 9, 1, 1])
    labels = (rng.integers(1, 4, counts[-1] + 3, dtype=np.int32) + blank) % 4
    labels[21] = labels[20]
    logits = random_like((int(frames[-1]) + 5, 4), scale=3)

    def ours(logits):
        x = stored("plain", logits, np.arange(len(logits)), frames)
        return ops.ctc_loss(x, Ragged(labels, (counts,)), blank=blank)

    def twin(logits):
        x, y = Padded(frames, 70), Padded(counts, 20)
        with jax.numpy_rank_promotion("allow"):
            return optax.ctc_loss(x(logits), 1.0 - x.mask, y(labels), 1.0 - y.mask, blank_id=blank)

    assert_close(with_gradients(ours)(logits), with_gradients(twin)(logits), 1e-4)


@pytest.mark.slow
def test_too_few_frames_are_an_error_or_a_stated_loss_and_never_nan():
    x, labels = Ragged.from_offsets(random_like((8, 3)), [0, 2, 2, 8]), Ragged.from_sequences([[1, 1], [2], [1, 2]])
    with pytest.raises(ValueError, match="sequence 0 has 2 frames, but its labels need 3"):
        ops.ctc_loss(x, labels)
    for skip, stated in ((True, 0), (False, np.inf)):

        def losses(values, labels, skip=skip):
            found = ops.ctc_loss(Ragged(values, x.offsets), labels, skip_impossible=skip)
            return found.sum(), found

        gradient, found = jax.jit(jax.grad(losses, has_aux=True))(x.values, labels)
        assert found[:2].tolist() == [stated] * 2 and 0 < found[2] < np.inf
        assert not gradient[:2].any() and gradient[2:].all() and np.isfinite(gradient).all()


def test_a_forbidden_class_gives_no_nan():
    logits = np.array([[0, 0, -np.inf], [-np.inf, 0, -np.inf]], np.float32)

    def loss(logits):
        return ops.ctc_loss(Ragged.from_offsets(logits, [0, 2]), Ragged.from_sequences([[1]]))[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(logits)
    assert value == pytest.approx(0, abs=1e-6) and np.isfinite(gradient).all()


@pytest.mark.parametrize(("label", "message"), [(0, "of sequence 1 is the blank"), (3, "label 3 of example 1")])
def test_a_label_is_a_class_other_than_the_blank(label, message):
    x, labels = Ragged.from_offsets(random_like((8, 3)), [0, 4, 8]), Ragged.from_sequences([[1], [label]])
    with pytest.raises(ValueError, match=message):
        ops.ctc_loss(x, labels)
    assert np.isnan(jax.jit(ops.ctc_loss)(x, labels)).tolist() == [False, True]


def test_decoding_merges_repeats_within_a_sequence_only():
    logits = Ragged.from_offsets(np.eye(3, dtype=np.float32)[[1, 1, 1, 2, 0, 0, 2, 2]], [0, 2, 2, 5, 6, 8])
    assert jax.jit(ops.ctc_decoding)(logits).to_list() == [[1], [], [1, 2], [], [2]]


def test_label_smoothing_is_optaxs():
    logits, labels = random_like((5, 4), scale=3), np.array([0, 3, 1, 1, 2], np.int32)

    def ours(logits):
        return [ops.cross_entropy(logits, y, label_smoothing=0.2) for y in (labels, jax.nn.one_hot(labels, 4))]

    def twin(logits):
        return [optax.softmax_cross_entropy(logits, optax.smooth_labels(jnp.eye(4)[labels], 0.2))] * 2

    assert_close(with_gradients(ours)(logits), with_gradients(twin)(logits))


def test_labels_that_the_logits_forbid_are_impossible():
    logits = Ragged.from_offsets(np.array([[0, -np.inf, 0]] * 2, np.float32), [0, 1, 2])
    labels = Ragged.from_sequences([[2], [1]])
    with pytest.raises(ValueError, match="every alignment of sequence 1 meets a logit of minus infinity"):
        ops.ctc_loss(logits, labels)
    assert ops.ctc_loss(logits, labels, skip_impossible=True).tolist() == pytest.approx([np.log(2), 0])


def test_bytes_are_labels_beside_a_blank_of_256():
    logits = Ragged.from_offsets(np.zeros((1, 257), np.float32), [0, 1])
    labels = Ragged(np.zeros(1, np.uint8), logits.offsets)
    assert ops.ctc_loss(logits, labels, blank=256).tolist() == pytest.approx([np.log(257)])


def test_decoding_refuses_nan():
    with pytest.raises(ValueError, match="logits of sequence 1 hold NaN"):
        ops.ctc_decoding(Ragged.from_offsets(np.array([[0, 1], [0, 1], [np.nan, 0]], np.float32), [0, 2, 3]))
