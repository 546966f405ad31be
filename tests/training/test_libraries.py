"""`fit` trains nets of NNX and Equinox, and Linen's with any random stream."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import fnets
from fnets import ops
from fnets.fitting import prepare
from tests.training.tiny import Net, examples, fit

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Both libraries may lag behind the newest JAX.
TEXTS = ["superb warm", "dull and flat", ""]


class NnxNet(nnx.Module):
    def __init__(self, vocab_size, classes, rngs):
        self.embed = nnx.Embed(vocab_size, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, words):
        return self.head(self.dropout(ops.sequence_pool(words.map(self.embed), "sum")))


def equinox_net():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)

    class EquinoxNet(eqx.Module):
        table: jax.Array
        dropout: eqx.nn.Dropout
        head: eqx.nn.Linear

        def __init__(self, vocab_size, classes, key):
            self.table = 0.1 * jax.random.normal(key, (vocab_size, 4))
            self.dropout = eqx.nn.Dropout(0.1)
            self.head = eqx.nn.Linear(4, classes, key=key)

        def __call__(self, words, key=None):
            return jax.vmap(self.head)(
                self.dropout(ops.sequence_pool(ops.embedding(words, self.table), "sum"), key=key)
            )

    return EquinoxNet


@pytest.fixture(params=["NNX", "Equinox"])
def net(request):
    return NnxNet if request.param == "NNX" else equinox_net()


def test_it_learns_and_predicts_without_dropout(net):
    model = fit(net, epochs=4, valid_fraction=0.25)
    assert model.predict(TEXTS[:2]) == ["pos", "neg"] and isinstance(model.params, net)
    alone = np.concatenate([model.probabilities([text]) for text in TEXTS])
    np.testing.assert_allclose(model.probabilities(TEXTS * 2)[3:], alone, atol=1e-6)


@pytest.mark.slow
def test_it_is_saved_resumed_and_trained_further(net, tmp_path):
    model = fit(net, devices=2, checkpoints=tmp_path / "run")
    again = fit(net, devices=2, checkpoints=tmp_path / "run")
    fnets.save(model, tmp_path / "model.fnets", platforms=["cpu"])
    loaded = fnets.load(tmp_path / "model.fnets")
    rebuilt = fnets.load(tmp_path / "model.fnets", module=net)
    wrapped = fnets.Model.from_module(model.params, model.params, inputs=model.inputs, task=model.task_spec)
    assert again.resumed_from == 12
    for other in (again, loaded, rebuilt, wrapped):
        np.testing.assert_allclose(other.probabilities(TEXTS), model.probabilities(TEXTS), atol=1e-6)
    further = fit(net, examples() + [("brand new", "new")] * 8, start_from=loaded, epochs=4)
    assert further.predict(["brand new", "superb warm"]) == ["new", "pos"]


def test_a_built_net_starts_from_its_own_weights_and_needs_room_for_the_words():
    net = NnxNet(40, 2, nnx.Rngs(3))
    first = prepare(net, examples()).initial_state().params
    np.testing.assert_array_equal(first.embed.embedding[...], net.embed.embedding[...])
    with pytest.raises(ValueError, match="has 13 ids, but no table of NnxNet has more than 6 rows"):
        prepare(NnxNet(6, 2, nnx.Rngs(3)), examples())


def test_a_linen_net_may_draw_from_any_stream():
    class Noisy(Net):
        @nn.compact
        def __call__(self, words, train=False):
            logits = Net(self.vocab_size, self.classes)(words)
            return logits + jax.random.normal(self.make_rng("noise"), logits.shape) if train else logits

    plan = prepare(Noisy(), examples())
    params, loss = plan.initial_state().params, jax.jit(plan.loss)
    first, second = (loss(params, plan.examples.batch, jax.random.key(seed))[0] for seed in (0, 1))
    assert not np.allclose(first, second)
