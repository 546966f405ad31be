"""A module or a loss that mixes examples is found by how it behaves. Any warning fails a test, so silence is tested."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from tests.training.tiny import fit

pytestmark = pytest.mark.usefixtures("shared_compilations", "standard_promotion")
MIXES = "changes with the other examples in its batch.*fnets.layers.Conv"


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
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_fit_and_save_warn_once_of_a_module_that_mixes(name, tmp_path):
    with pytest.warns(UserWarning, match=MIXES) as caught:
        model = fit(Net(MIXERS[name]))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match=MIXES):
        fnets.save(model, tmp_path / "m", platforms=["cpu"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": 2, "accumulate": 2}, {"mixed_precision": True}])
def test_a_sound_module_with_dropout_gets_no_warning(options, tmp_path):
    model = fit(Net(lambda x: layers.Conv(4, 5)(x.map(nn.LayerNorm()))), **options)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert model.history[-1]["loss"] < model.history[0]["loss"]


def broadcast(params, batch):
    return (batch["x"] @ params["w"][:, :1] - batch["y"]) ** 2


def in_batch_negatives(params, batch):
    scores = batch["x"] @ params["w"] @ batch["x"].T
    return -jnp.diagonal(jax.nn.log_softmax(scores))


def standardized(params, batch):
    return (batch["x"] @ params["w"][:, 0] - batch["y"] / batch["y"].std()) ** 2


@pytest.mark.parametrize("loss", [broadcast, in_batch_negatives, standardized])
@pytest.mark.parametrize("way", ["backward", "parallel_do", "Trainer"])
def test_a_loss_that_mixes_is_reported_at_the_first_call(loss, way):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(3, 3)).astype(np.float32)}
    batch = {"x": rng.normal(size=(6, 3)).astype(np.float32), "y": rng.normal(size=6).astype(np.float32)}
    trainer = fnets.Trainer(loss, optax.sgd(0.1), devices=2)
    call = {
        "backward": fnets.backward(loss),
        "parallel_do": fnets.parallel_do(loss, jax.devices()[:2]),
        "Trainer": lambda params, batch: trainer.step(trainer.init(params), batch),
    }[way]
    with jax.numpy_rank_promotion("allow"):
        with pytest.warns(UserWarning, match=MIXES):
            call(params, batch)
        call(params, batch)


def test_on_one_device_a_loss_that_mixes_gets_its_batch_with_no_copies_added():
    gradients, params = fnets.backward(in_batch_negatives), {"w": np.eye(3, dtype=np.float32)}
    batch = {"x": np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)}
    with pytest.warns(UserWarning, match=MIXES):
        gradients(params, batch)
    fewer = {"x": batch["x"][:5]}
    assert gradients(params, fewer).loss == pytest.approx(float(in_batch_negatives(params, fewer).mean()), 1e-5)
