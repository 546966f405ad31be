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


def in_a_while_loop(table, words):
    """Such a loop has no gradient, and a loss that no parameter reaches is refused."""
    fixed = lax.stop_gradient(table)
    _, found = lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, pooled(fixed, words)), (0, zeros(words)))
    return found + 0 * table.sum()


INSIDE = {
    "remat": jax.checkpoint(pooled),
    "jit": jax.jit(pooled),
    "remat in jit": jax.jit(jax.checkpoint(pooled)),
    "scan": lambda t, w: lax.scan(lambda total, _: (total + pooled(t, w) / 2, None), zeros(w), length=2)[0],
    "fori_loop": lambda t, w: lax.fori_loop(0, 2, lambda _, total: total + pooled(t, w) / 2, zeros(w)),
    "cond": lambda t, w: lax.cond(t[0, 1] > 0, pooled, lambda _, w: zeros(w), t, w),
    "while_loop": in_a_while_loop,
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


def row_sum(table, word):
    return ops.embedding(word, table).sum()


def row_sums(table, ids):
    return ops.embedding(ids, table).sum(-1)


@jax.custom_vjp
def with_a_gradient_of_its_own(table, ids):
    return row_sums(table, ids)


with_a_gradient_of_its_own.defvjp(
    lambda table, ids: (row_sums(table, ids), (table, ids)),
    lambda saved, d: (jnp.zeros_like(saved[0]).at[saved[1]].add(d[:, None]), None),
)


def by_gradient(function):
    """The same numbers, as the gradient of a function that is linear in its weights."""
    return lambda t, ids: jax.grad(lambda w: (w * function(t * w[0] / w[0], ids)).sum())(jnp.ones(len(ids)))


def each(function):
    return jax.vmap(function, (None, 0))


def in_a_scan(table, ids):
    return lax.scan(lambda total, _: (total + row_sums(table, ids) / 2, None), jnp.zeros(len(ids)), length=2)[0]


def in_the_test_of_a_loop(table, ids):
    rounds = lax.while_loop(lambda n: (n < 1) & (row_sums(lax.stop_gradient(table), ids).sum() > 0), lambda n: n + 1, 0)
    return (4 * ids + rounds).astype(jnp.float32) + 0 * table.sum()


def up_to_the_word(table, word):
    """Under vmap, the body also runs for entries that have ended, whose counter may be past the table."""
    fixed = lax.stop_gradient(table)
    steps = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + row_sum(fixed, s[0])), (word, 0.0))
    return row_sum(table, word) + 0 * steps[1]


def unless_ignored(table, word):
    """Under vmap, the branch also runs for entries that do not take it."""
    return lax.cond(word == 1, lambda: jnp.float32(5), lambda: row_sum(table, jnp.where(word == 1, -1, word)))


TRANSFORMED = {
    "vmap": each(row_sum),
    "vmap in vmap": lambda t, ids: each(each(row_sum))(t, jnp.stack([ids] * 3, 1)).mean(1),
    "vmap over the last axis": lambda t, ids: jax.vmap(row_sums, (None, 1))(t, jnp.stack([ids] * 3, 1)).mean(0),
    "vmap of jit": each(jax.jit(row_sum)),
    "vmap of remat": each(jax.checkpoint(row_sum)),
    "vmap of scan": each(lambda t, word: in_a_scan(t, word[None])[0]),
    "vmap of while": each(up_to_the_word),
    "vmap of cond": each(unless_ignored),
    "vmap of cond in jit": jax.jit(each(jax.jit(unless_ignored))),
    "vmap in vmap of cond": lambda t, ids: each(each(unless_ignored))(t, jnp.stack([ids] * 3, 1)).mean(1),
    "map": lambda t, ids: lax.map(lambda word: row_sum(t, word), ids),
    "the test of a while": in_the_test_of_a_loop,
    "grad": by_gradient(row_sums),
    "grad of jit": by_gradient(jax.jit(row_sums)),
    "grad of remat": by_gradient(jax.checkpoint(row_sums)),
    "grad of scan": by_gradient(in_a_scan),
    "grad of vmap of cond": by_gradient(each(unless_ignored)),
    "vjp of cond": lambda t, ids: jax.vjp(lambda t: lax.cond(t[0, 1] > 0, row_sums, in_a_scan, t, ids), t)[0],
    "custom_vjp": with_a_gradient_of_its_own,
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_a_transformation_only_a_bad_id_is_refused(name):
    gradients = fnets.backward(TRANSFORMED[name])
    assert gradients(TABLE, np.int32([0, 0, 0, 0])).loss == pytest.approx(1)
    assert gradients(TABLE, np.int32([2, 1, 0, 2])).loss == pytest.approx(6)
    sequence = r"\(unknown" if "map" in name else "2"
    with pytest.raises(ValueError, match=f"word id 7 in sequence {sequence}"):
        gradients(TABLE, np.int32([2, 1, 7, 0]))


def test_labels_are_checked_under_vmap():
    gradients = fnets.backward(each(lambda logits, label: ops.cross_entropy(logits[0], label)))
    assert gradients(TABLE * 0, np.int32([1, 1, 0])).loss == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match="label 5 of example"):
        gradients(TABLE, np.int32([1, 5, 0]))


def test_a_check_after_a_cond_under_vmap_counts_for_every_entry():
    def loss(table, word):
        return row_sum(table, lax.cond(word > 0, lambda: word, lambda: word - 1))

    with pytest.raises(ValueError, match="word id -1"):
        fnets.backward(each(loss))(TABLE, np.int32([1, 0]))


def test_a_check_inside_an_unknown_call_is_an_error():
    def loss(table, ids):
        return lax.custom_linear_solve(lambda x: x, jnp.ones(len(ids)), lambda _, b: b / row_sums(table, ids))

    with pytest.raises(TypeError, match="inside JAX's 'custom_linear_solve'.*word id"):
        fnets.backward(loss)(TABLE, np.int32([1, 0]))


def test_the_padding_that_a_cell_runs_on_fails_no_check():
    def loss(table, words):
        return ops.sequence_scan(lambda total, word: (total + row_sum(table, word - 1), ()), zeros(words), words)[1]

    assert fnets.backward(loss)(TABLE, Ragged.from_sequences([[1, 2], [], [3]])).loss == pytest.approx(5)
