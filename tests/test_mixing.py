"""A module or a loss that mixes examples is found by how it behaves, and refused. A sound one passes."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from fnets.parallel import whole_batch
from tests.training.tiny import fit

pytestmark = pytest.mark.usefixtures("standard_promotion")
ON_MATES = "changes with the other examples in its batch.*fnets.layers.Conv.*check_independence=False"
ON_SIZE = "changes with the size of its batch.*check_independence=False"


class Net(nn.Module):
    middle: object
    vocab_size: int | None = None

    @nn.compact
    def __call__(self, words, train=False):
        x = layers.Dropout(0.2)(layers.Embedding(self.vocab_size, 4)(words), train=train)
        x = self.middle(x)
        return layers.Dense(2)(ops.sequence_pool(x, "mean") if isinstance(x, Ragged) else x)


def centred(x):
    pooled = ops.sequence_pool(x, "mean")
    return pooled - pooled.mean(0, keepdims=True)


MIXERS = {
    "convolution": lambda x: x.map(nn.Conv(4, (5,))),
    "attention": lambda x: x.map(nn.MultiHeadDotProductAttention(2)),
    "running sum": lambda x: x.map(lambda rows: jnp.cumsum(rows, 0)),
    "batch statistics": centred,
    "capacity": lambda x: x.map(lambda rows: rows * (1000 / rows.shape[0])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_fit_and_save_refuse_a_module_that_mixes(name, tmp_path):
    message = ON_SIZE if name == "capacity" else ON_MATES
    with pytest.raises(ValueError, match=message):
        fit(Net(MIXERS[name]))
    model = fit(Net(MIXERS[name]), check_independence=False, epochs=1)
    with pytest.raises(ValueError, match=message):
        fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_option_lets_a_module_that_mixes_be_saved_and_a_pickle_needs_none(tmp_path):
    model = fit(Net(MIXERS["running sum"]), check_independence=False, epochs=1)
    fnets.save(model, tmp_path / "m", platforms=["cpu"], check_independence=False)
    for copy in (fnets.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.probabilities(["fine"]), model.probabilities(["fine"]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": 2, "accumulate": 2}, {"mixed_precision": True}])
def test_a_sound_module_with_dropout_passes(options, tmp_path):
    model = fit(Net(lambda x: layers.Conv(4, 5)(x.map(nn.LayerNorm()))), epochs=6, **options)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert model.history[-1]["loss"] < model.history[0]["loss"]


def attending(params, x, key):
    return ops.scaled_dot_product_attention(x * params["w"][0, 0], x, x, dropout=0.5, dropout_key=key).map(
        lambda x: x[:, 0]
    )


def selecting(params, x, key):
    kept = ops.sequence_select(x, x.map(lambda rows: rows[:, 0] > 0))
    return ops.dropout(kept * params["w"][0, 0], 0.5, key).map(lambda x: x[:, 0])


@pytest.mark.parametrize("loss", [attending, selecting])
def test_dropout_passes_where_batch_mates_decide_the_tiles_or_the_rows(loss):
    rng = np.random.default_rng(0)
    lengths = [9, 40, 9, 5, 30, 9, 7, 3, 50, 5, 9, 12]
    batch = Ragged.from_sequences([rng.normal(size=(length, 4)).astype(np.float32) for length in lengths])
    assert np.isfinite(loss_by("Trainer", loss, batch=batch))


def broadcast(params, batch):
    return (batch["x"] @ params["w"][:, :1] - batch["y"]) ** 2


def in_batch_negatives(params, batch):
    scores = batch["x"] @ params["w"] @ batch["x"].T
    return -jnp.diagonal(jax.nn.log_softmax(scores))


def standardized(params, batch):
    return (batch["x"] @ params["w"][:, 0] - batch["y"] / batch["y"].std()) ** 2


def sound(params, batch):
    return (batch["x"] @ params["w"][:, 0] - batch["y"]) ** 2


def by_position(params, batch):
    return sound(params, batch) * 0.9 ** jnp.arange(len(batch["x"]))


def by_size(params, batch):
    return sound(params, batch) / len(batch["x"])


def by_root_of_size(params, batch):
    return sound(params, batch) / jnp.sqrt(batch["x"].shape[0])


def contrastive(x, w, leaves_out_padding=True):
    others, real, own = whole_batch(x @ w)
    scores = jnp.where(real[None] | (not leaves_out_padding), x @ others.T, -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(scores, own)


def summed_before_whole_batch(params, batch):
    return contrastive(jnp.cumsum(batch["x"], 0), params["w"])


def centred_before_whole_batch(params, batch):
    return contrastive(batch["x"] - batch["x"].mean(0, keepdims=True), params["w"])


def with_padding_in_whole_batch(params, batch):
    return contrastive(batch["x"], params["w"], leaves_out_padding=False)


RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(3, 3)).astype(np.float32)}
BATCH = {"x": RNG.normal(size=(6, 3)).astype(np.float32), "y": RNG.normal(size=6).astype(np.float32)}
WAYS = ["backward", "parallel_do", "Trainer"]


def loss_by(way, loss, params=PARAMS, batch=BATCH, **options):
    with jax.numpy_rank_promotion("allow"):
        if way == "backward":
            return float(fnets.backward(loss, **options)(params, batch).loss)
        if way == "parallel_do":
            return float(fnets.parallel_do(loss, jax.devices()[:2], **options)(params, batch).loss)
        trainer = fnets.Trainer(loss, optax.sgd(0.1), devices=2, **options)
        return trainer.step(trainer.init(params), batch)[1].loss


@pytest.mark.parametrize("loss", [broadcast, in_batch_negatives, standardized, by_position])
@pytest.mark.parametrize("way", WAYS)
def test_a_loss_that_mixes_is_refused_at_the_first_call(loss, way):
    with pytest.raises(ValueError, match=ON_MATES):
        loss_by(way, loss)


@pytest.mark.parametrize("loss", [summed_before_whole_batch, centred_before_whole_batch, with_padding_in_whole_batch])
@pytest.mark.parametrize("way", ["backward", "Trainer"])
def test_whole_batch_excuses_no_other_mixing(loss, way):
    with pytest.raises(ValueError, match=ON_MATES):
        loss_by(way, loss)


@pytest.mark.thinned
@pytest.mark.parametrize(("way", "examples"), [*((way, 5) for way in WAYS), ("backward", 11), ("parallel_do", 2)])
@pytest.mark.parametrize("loss", [by_size, by_root_of_size])
def test_a_loss_that_uses_the_size_of_its_batch_is_refused(loss, way, examples):
    with pytest.raises(ValueError, match=ON_SIZE):
        loss_by(way, loss, batch={name: x[np.arange(examples) % 6] for name, x in BATCH.items()})


def test_one_example_on_each_device_is_tried_too():
    def running_sum(params, batch):
        return jnp.cumsum(sound(params, batch))

    with pytest.raises(ValueError, match=ON_MATES):
        loss_by("parallel_do", running_sum, batch={name: x[:2] for name, x in BATCH.items()})


def test_a_running_sum_over_sequences_of_different_lengths_is_refused():
    def loss(params, words):
        return (words * params["w"][0, 0]).map(jnp.cumsum)

    with pytest.raises(ValueError, match=ON_MATES):
        loss_by("backward", loss, batch=Ragged.from_sequences([[1.0], [2.0, 3.0]]))


def test_a_refusal_repeats_and_leaves_the_state_as_it_was():
    trainer, gradients = fnets.Trainer(standardized, optax.sgd(0.1)), fnets.backward(standardized)
    state = trainer.init(PARAMS)
    for _ in range(2):
        with pytest.raises(ValueError, match=ON_MATES):
            trainer.step(state, BATCH)
        with pytest.raises(ValueError, match=ON_MATES):
            gradients(PARAMS, BATCH)
    np.testing.assert_array_equal(state.params["w"], PARAMS["w"])


def test_mixing_that_weights_of_zero_hide_is_found_later():
    def loss(params, batch):
        return (jnp.cumsum(batch["x"], 0) @ params["w"][:, 0] - batch["y"]) ** 2

    trainer, seen = fnets.Trainer(loss, optax.sgd(0.01)), []
    with pytest.raises(ValueError, match=ON_MATES):
        trainer.train(trainer.init({"w": np.zeros((3, 3), np.float32)}), BATCH, epochs=40, hooks=[seen.append])
    assert len(seen) == 32


def test_parallel_apply_refuses_too():
    with pytest.raises(ValueError, match=ON_MATES):
        fnets.parallel.parallel_apply(standardized, jax.devices()[:2])(PARAMS, BATCH)


@pytest.mark.parametrize("way", WAYS)
def test_the_option_lifts_the_refusal(way):
    expected = float(sound(PARAMS, BATCH).mean()) / (6 if way == "backward" else 3)
    assert loss_by(way, by_size, check_independence=False) == pytest.approx(expected, 1e-5)


def test_on_one_device_a_loss_that_may_mix_gets_its_batch_with_no_copies_added():
    gradients = fnets.backward(in_batch_negatives, check_independence=False)
    for batch in (BATCH, {"x": BATCH["x"][:5]}):
        assert gradients(PARAMS, batch).loss == pytest.approx(float(in_batch_negatives(PARAMS, batch).mean()), 1e-5)


@pytest.mark.parametrize("is_random", [False, True])
def test_a_graph_net_passes(is_random):
    """Each edge names a node of its own graph, so only whole examples are valid input."""

    def loss(params, batch, key=None):
        nodes, edges = batch["nodes"], batch["edges"]
        hidden = nodes.map(lambda rows: rows @ params["w"])
        if is_random:
            hidden = ops.dropout(hidden, 0.3, key)
        starts = ops.sequence_expand(nodes.offsets[0][:-1], edges)
        messages = edges.map(lambda node, start: hidden.values[start + node], starts)
        return jnp.tanh(ops.sequence_pool(messages, "sum")).sum(1)

    rng, sizes = np.random.default_rng(0), [3, 9, 1, 6, 3, 2, 7, 3]
    nodes = Ragged.from_sequences([rng.normal(size=(size, 3)).astype(np.float32) for size in sizes])
    edges = Ragged.from_sequences([rng.integers(0, size, 2 * size) for size in sizes])
    batch, key = {"nodes": nodes, "edges": edges}, jax.random.key(0)
    assert np.isfinite(fnets.backward(loss)(PARAMS, batch, key).loss)


def under_vmap(ws, x):
    return jax.vmap(lambda w: contrastive(x, w * jnp.eye(5)))(ws).mean(0)


def under_vjp(ws, x):
    return jax.vjp(lambda w: contrastive(x, w * jnp.eye(5)), ws[0])[0]


def under_grad(ws, x):
    def total(scale):
        losses = contrastive(x, ws[0] * jnp.eye(5))
        return (scale * losses).sum()

    return jax.grad(total)(jnp.ones(len(x)))


@pytest.mark.thinned
@pytest.mark.parametrize("loss", [under_vmap, under_vjp, under_grad])
def test_whole_batch_works_inside_transformations(loss):
    ws, x = np.float32([0.5, 2]), np.eye(5, dtype=np.float32)
    expected, gradient = jax.value_and_grad(lambda ws: loss(ws, x).mean())(ws)
    result = fnets.parallel_do(loss, jax.devices()[:2])(ws, x)
    np.testing.assert_allclose([result.loss, *result.grads], [expected, *gradient], atol=1e-6)
    trainer = fnets.Trainer(loss, optax.sgd(0.1), devices=1)
    assert trainer.train(trainer.init(ws), x, progress=False).history[0]["loss"] == pytest.approx(float(expected))


def test_whole_batch_is_refused_under_a_vmap_over_the_examples():
    def loss(w, x):
        return jax.vmap(lambda row: whole_batch(row * w).values.sum())(x)

    with pytest.raises(ValueError, match="a row for each of the batch's 6 examples.*outside any vmap"):
        fnets.backward(loss)(np.float32(1), BATCH["x"])
