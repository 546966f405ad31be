"""A failed check gives the usual error from inside any of JAX's transformations, and from their artifacts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fnets
from fnets import Ragged, ops

TABLE = np.arange(6, dtype=np.float32).reshape(3, 2)
GOOD, BAD = (Ragged.from_sequences([[0, 1], [], [2, last]]) for last in (2, 7))


def pooled(table, words):
    return ops.sequence_pool(ops.embedding(words, table), "sum").sum(1)


def zeros(words):
    return jnp.zeros(words.lengths.shape)


INSIDE = {
    "remat": jax.checkpoint(pooled),
    "jit": jax.jit(pooled),
    "remat in jit": jax.jit(jax.checkpoint(pooled)),
    "scan": lambda t, w: lax.scan(lambda total, _: (total + pooled(t, w) / 2, None), zeros(w), length=2)[0],
    "fori_loop": lambda t, w: lax.fori_loop(0, 2, lambda _, total: total + pooled(t, w) / 2, zeros(w)),
    "cond": lambda t, w: lax.cond(t[0, 1] > 0, pooled, lambda _, w: zeros(w), t, w),
    "while_loop": lambda t, w: lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, pooled(lax.stop_gradient(t), w)), (0, zeros(w))
    )[1],
    "vmap": lambda t, w: jax.vmap(pooled, (0, None))(jnp.stack([t, t]), w).mean(0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSIDE)
def test_a_bad_id_is_named(name, tmp_path):
    function, trainer = INSIDE[name], fnets.Trainer(INSIDE[name], optax.sgd(0.1), devices=2)
    fnets.export.save_function(
        lambda t, words: function(t, words), TABLE, tmp_path / "f", inputs={"words": GOOD}, platforms=["cpu"]
    )
    stored, gradients = fnets.export.load_function(tmp_path / "f"), fnets.backward(function)
    for mean in (
        lambda words: gradients(TABLE, words).loss,
        lambda words: trainer.step(trainer.init(TABLE), words)[1].loss,
        lambda words: stored(words=words).mean(),
    ):
        assert mean(GOOD) == pytest.approx(8)
        with pytest.raises(ValueError, match="word id 7 in sequence 2 is outside the table"):
            mean(BAD)


def test_a_branch_that_is_not_taken_fails_no_check():
    assert fnets.backward(INSIDE["cond"])(-TABLE, BAD).loss == 0


def test_a_bad_label_is_named_under_remat():
    loss = jax.checkpoint(lambda w, batch: ops.cross_entropy(batch["x"] @ w, batch["y"]))
    with pytest.raises(ValueError, match="label 2 of example 1 is outside the 2 classes"):
        fnets.backward(loss)(TABLE, {"x": np.ones((2, 3), np.float32), "y": np.int32([0, 2])})


@pytest.mark.parametrize("run", [pooled, fnets.backward(pooled)], ids=["eager", "backward"])
def test_the_remedy_suits_the_id(run):
    with pytest.raises(ValueError, match="word id 3 .*padding_idx=3"):
        run(TABLE, Ragged.from_sequences([[3]]))
    with pytest.raises(ValueError, match="word id -1 .*If it is padding, leave it out") as caught:
        run(TABLE, Ragged.from_sequences([[-1]]))
    assert "padding_idx" not in str(caught.value)


def test_a_classifier_that_forgot_to_pool_is_told_to():
    gradients = fnets.backward(lambda table, batch: ops.cross_entropy(ops.embedding(batch[0], table), batch[1]))
    with pytest.raises(TypeError, match="pool their tokens first"):
        gradients(TABLE, (GOOD, np.int32([0, 1, 0])))
