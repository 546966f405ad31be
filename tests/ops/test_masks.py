"""Dropout inside a loop draws a new mask at each step. Draws that are fixed on purpose stay fixed."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from fnets import Ragged, layers, ops

WIDTH = 64
X = Ragged.from_sequences([np.ones((n, WIDTH), np.float32) for n in (3, 0, 2)])
KEY = jax.random.key(0)


def scanned(function, x=X):
    """`function` of each of the five tokens."""
    return ops.sequence_scan(lambda state, token: (state, function(token)), jnp.zeros(len(x)), x)[0].values[:5]


def distinct(rows):
    return len(np.unique(np.asarray(rows), axis=0))


class InACell(nn.Module):
    drop: object

    @nn.compact
    def __call__(self):
        return scanned(self.drop(self))


def linen(drop):
    return lambda key: InACell(drop).apply({}, rngs={"dropout": key})


def twice(token, key):
    return jax.lax.scan(lambda x, key: (ops.dropout(x, 0.2, key), None), token, jax.random.split(key))[0]


NEW = {
    "ops.dropout": lambda key: scanned(lambda token: ops.dropout(token, 0.5, key)),
    "a key's data": lambda key: scanned(lambda token: ops.dropout(token, 0.5, jax.random.key_data(key))),
    "a seed in the cell": lambda _: scanned(lambda token: ops.dropout(token, 0.5, jax.random.key(1))),
    "bernoulli": lambda key: scanned(lambda token: jnp.where(jax.random.bernoulli(key, 0.5, token.shape), token, 0)),
    "inside jit": lambda key: scanned(lambda token: jax.jit(ops.dropout, static_argnums=1)(token, 0.5, key)),
    "inside scan": lambda key: scanned(lambda token: twice(token, key)),
    "layers.Dropout": linen(lambda _: lambda token: layers.Dropout(0.5)(token, train=True)),
    "nn.Dropout": linen(lambda _: nn.Dropout(0.5, deterministic=False)),
    "make_rng": linen(lambda module: lambda token: token + jax.random.normal(module.make_rng("dropout"), (WIDTH,))),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", NEW)
def test_each_token_gets_its_own_mask(name):
    assert distinct(jax.jit(NEW[name])(KEY)) == 5


@pytest.mark.parametrize("drop", [lambda x: ops.dropout(x, 0.5, KEY), lambda x: twice(x, KEY)], ids=["once", "twice"])
def test_the_backward_pass_has_the_masks_of_the_forward_pass(drop):
    def total(w, values):
        rows = scanned(lambda token: drop(token * w), Ragged(values, X.offsets))
        return rows.sum(), rows

    (d_w, d_values), rows = jax.jit(jax.grad(total, (0, 1), has_aux=True))(jnp.ones(WIDTH), X.values)
    np.testing.assert_allclose(d_w, rows.sum(0), 1e-6)
    np.testing.assert_allclose(d_values[:5], rows, 1e-6)


def test_a_projection_from_a_fixed_key_stays_fixed_beside_dropout_from_that_key():
    found = jax.jit(lambda: scanned(lambda x: jnp.stack([jax.random.normal(KEY, x.shape), ops.dropout(x, 0.5, KEY)])))()
    np.testing.assert_allclose(found[:, 0], np.stack([jax.random.normal(KEY, (WIDTH,))] * 5), 1e-6)
    assert distinct(found[:, 1]) == 5


def test_a_key_in_the_state_gives_one_mask_for_its_sequence():
    keys = jax.random.key_data(jax.random.split(KEY, 3))
    found = jax.jit(lambda: ops.sequence_scan(lambda key, x: (key, ops.dropout(x, 0.5, key)), keys, X)[0].values)()
    expected = [ops.dropout(X.values[0], 0.5, keys[number]) for number in (0, 0, 0, 2, 2)]
    np.testing.assert_array_equal(found[:5], expected)


def test_each_step_of_a_search_gets_its_own_mask():
    def step(state, _):
        return state, ops.dropout(state, 0.9, KEY)

    logits = jnp.arange(1.0, WIDTH + 1)[None]
    (tokens,) = jax.jit(lambda: ops.greedy_search(step, logits, start=0, end=None, max_length=9).tokens)().to_list()
    assert len(set(tokens)) > 3


def on_two_devices(function):
    split = PartitionSpec("devices")
    sharded = jax.shard_map(function, mesh=Mesh(jax.devices()[:2], "devices"), in_specs=split, out_specs=split)
    return jax.jit(sharded)(jax.tree.map(lambda x: np.concatenate([x, x]), X))


def test_under_shard_map_each_device_needs_its_own_key():
    def with_own_key(x):
        key = jax.random.fold_in(KEY, jax.lax.axis_index("devices"))
        return scanned(lambda token: ops.dropout(token, 0.5, key), x)

    assert distinct(on_two_devices(with_own_key)) == 10
    with pytest.raises(ValueError, match="the same on all devices.*axis_index"):
        on_two_devices(lambda x: scanned(lambda token: ops.dropout(token, 0.5, KEY), x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: scanned(jax.jit(lambda x: ops.dropout(x, 0.5, jax.random.key(0)))), "Pass the key to that function"),
        (lambda: NEW["bernoulli"](jax.random.key(0, impl="rbg")), "impl='threefry2x32'"),
        (
            lambda: ops.dynamic_lstm(X, jnp.ones((16, WIDTH)), cell_activation=lambda x: ops.dropout(x, 0.5, KEY)),
            "an activation draws a dropout mask",
        ),
    ],
)
def test_a_mask_that_cannot_be_renewed_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(function)
