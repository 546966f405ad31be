"""An optimizer that the user brings gives what it gives in Optax. Only those of fnets update tables by rows unasked."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from tests.training.tiny import Net, assert_same_weights, examples, fit

pytestmark = pytest.mark.usefixtures("standard_promotion")
TABLE = {"table": np.ones((6, 2), np.float32)}
BATCHES = [Ragged.from_sequences(ids) for ids in ([[0, 1], [1]], [[2], [2, 3]], [[2, 2], [3]], [[3], [2]])]
OPTIMIZERS = {
    "momentum": optax.sgd(0.1, 0.9),
    "adamw": optax.adamw(0.1, weight_decay=0.5),
    "average": optax.chain(optax.sgd(0.1), optax.ema(0.9)),
    "noise": optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(0.1)),
    "clipping by blocks": optax.chain(optax.clip_by_block_rms(0.5), optax.sgd(0.1)),
}


def loss(params, ids):
    return ops.sequence_pool(ops.embedding(ids, params["table"]), "sum").sum(1) ** 2


def in_optax(optimizer):
    @jax.jit
    def step(params, state, ids):
        updates, state = optimizer.update(jax.grad(lambda params: loss(params, ids).mean())(params), state, params)
        return optax.apply_updates(params, updates), state

    params, state = TABLE, optimizer.init(TABLE)
    for ids in BATCHES:
        params, state = step(params, state, ids)
    return params["table"]


def by_trainer(optimizer, **options):
    trainer = fnets.Trainer(loss, optimizer, devices=2, **options)
    return trainer.train(trainer.init(TABLE), BATCHES, progress=False).params["table"]


def by_gradients(optimizer, **options):
    gradients, params, state = fnets.backward(loss), TABLE, optimizer.init(TABLE)
    for ids in BATCHES:
        params, state = gradients(params, ids).apply(optimizer, params, state, **options)
    return params["table"]


@pytest.mark.thinned
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gives_what_optax_gives(name):
    expected = in_optax(OPTIMIZERS[name])
    for way in (by_trainer, by_gradients):
        np.testing.assert_allclose(way(OPTIMIZERS[name]), expected, atol=1e-5)


@pytest.mark.parametrize("way", [by_trainer, by_gradients])
def test_rows_are_updated_on_request_and_with_the_optimizers_of_fnets(way):
    """Row 0 is used in the first step alone, and row 5 never."""
    assert np.asarray(way(OPTIMIZERS["adamw"], sparse=True))[5].tolist() == [1, 1]
    own = fnets.optimizers.adam(0.1)
    np.testing.assert_allclose(way(own)[0], [0.9, 0.9], atol=1e-6)
    np.testing.assert_allclose(way(own, sparse=False), in_optax(own), atol=1e-5)


class WithDefaults(fnets.recipes.Recipe):
    def defaults(self, data, task):
        return {"optimizer": optax.adam}


@pytest.mark.parametrize(("module", "options"), [(Net(), {"optimizer": optax.adam}), (WithDefaults(Net()), {})])
def test_fit_updates_by_rows_only_with_the_optimizer_that_it_chose(module, options):
    settings = {"data": examples() * 2, "learning_rate": 0.05, "clip": 10.0, "epochs": 1}
    dense = fit(sparse=False, **settings)
    assert_same_weights(fit(module, **settings, **options), dense, 1e-6)
    assert not np.allclose(fit(**settings).params["embed"]["w"], dense.params["embed"]["w"], atol=1e-3)


class Large(nn.Module):
    @nn.compact
    def __call__(self, words):
        return ops.sequence_pool(layers.Embedding(500_000, 2, name="embed")(words), "sum")


def test_a_large_table_that_is_updated_whole_gets_one_note():
    with pytest.warns(UserWarning, match="all 1,000,000 weights of 'embed.w'.*sparse=True is faster") as notes:
        fit(Large(), optimizer=optax.sgd(0.1))
    assert len(notes) == 1
    fit(Large(), optimizer=optax.sgd(0.1), sparse=False)
