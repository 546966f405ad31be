"""What the recordings of Fluid leave open about `fnets.optimizers`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnets import optimizers
from tests.support import assert_close, random_like

PARAMS = random_like({"emb": {"w": (5, 2)}, "fc1": {"w": (2, 3), "b": (3,)}, "fc10": {"b": (1,)}})


def steps(optimizer, grads):
    def run(grads):
        start = optimizer.init(jax.tree.map(lambda g: g[0], grads))
        return jax.lax.scan(lambda state, g: optimizer.update(g, state)[::-1], start, grads)[1]

    return jax.jit(run)(grads)


def test_multipliers_go_by_layer_name_and_pattern():
    ones = jax.tree.map(lambda p: np.ones(1, np.float32), PARAMS)
    found = steps(optimizers.scale_by_name({"fc1": 2, "*.b": 5, "emb.w": 0}), ones)
    assert jax.tree.map(lambda x: x.item(), found) == {"emb": {"w": 0}, "fc1": {"w": 2, "b": 10}, "fc10": {"b": 5}}


def test_a_multiplier_for_no_parameter_is_refused():
    with pytest.raises(ValueError, match="names 'emb.b'.*Did you mean 'emb.w'"):
        optimizers.scale_by_name({"emb.b": 2}).init(PARAMS)


def test_epsilon_is_where_fluid_has_it():
    g = random_like((3, 4))
    squares = np.cumsum(g * g, 0) + 0.05
    adagrad = optimizers.adagrad(0.1, epsilon=0.3, initial_accumulator_value=0.05)
    assert_close(steps(adagrad, g), -0.1 * g / (np.sqrt(squares) + 0.3))
    first = -0.1 * 0.001**0.5 * g[0] / (0.001**0.5 * np.abs(g[0]) + 0.3)
    assert_close(steps(optimizers.adam(0.1, epsilon=0.3), g)[0], first, 1e-6)


@pytest.mark.usefixtures("standard_promotion")
def test_without_epsilon_adam_is_optax_s_under_a_schedule_too():
    g, rate = random_like((6, 4)), optax.linear_schedule(0.1, 0.01, 5)
    assert_close(steps(optimizers.adam(rate, epsilon=0), g), steps(optax.adam(rate, eps=0), g))


@pytest.mark.parametrize("make", [optimizers.adagrad, optimizers.adam])
def test_tiny_and_zero_gradients_in_float16_give_sound_steps(make):
    found = steps(make(0.5), jnp.array([[1e-4, 0]], jnp.float16))
    assert found.dtype == jnp.float16
    assert_close(found, np.array([[-0.5, 0]]), 0.01)
