"""What optax lacks to take Fluid's steps. For everything else, SGD and momentum included, use optax.

fnets updates only the used rows of an embedding with `adagrad` and `adam`, unless you give `sparse=False`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnets._core import matches, named_leaves, select, structure, sum_dtype
from fnets.runtime import describe

__all__ = ["adagrad", "adam", "scale_by_name"]


class ByRows(optax.GradientTransformationExtraArgs):
    """An optimizer that fnets chose or offers, and that updates tables by rows unless the user says otherwise."""


def by_rows(make: Callable[..., optax.GradientTransformation], **options: Any) -> Callable[[Any], ByRows]:
    """For the recipes of fnets: a function from a learning rate to `make(rate, **options)`, as a `ByRows`."""
    return lambda rate: ByRows(*optax.with_extra_args_support(make(rate, **options)))


def scale_by_name(multipliers: Mapping[str, float]) -> optax.GradientTransformation:
    """Multiply the learning rate of some parameters. Chain it after the optimizer: Adam would cancel it before.

    Args:
        multipliers: a factor for each name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`). A parameter that
            matches several gets their product.

    >>> optimizer = optax.chain(optax.sgd(0.5), scale_by_name({"emb": 30}))
    >>> grads = {"emb": {"w": jnp.ones(1)}, "fc": {"w": jnp.ones(1)}}
    >>> steps, _ = optimizer.update(grads, optimizer.init(grads))
    >>> steps["emb"]["w"].tolist(), steps["fc"]["w"].tolist()
    ([-15.0], [-0.5])
    """
    if not isinstance(multipliers, Mapping):
        raise TypeError(f"scale_by_name takes a dict of factors, but got {describe(multipliers)}. Try {{'emb': 30}}.")
    factors = {pattern: float(factor) for pattern, factor in multipliers.items()}

    def init(params: Any) -> optax.EmptyState:
        select(named_leaves(params), factors, "scale_by_name")
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        scaled = [
            step * math.prod(factor for pattern, factor in factors.items() if matches(name, pattern))
            for name, step in named_leaves(updates).items()
        ]
        return structure(updates).unflatten(scaled), state

    return optax.GradientTransformation(init, update)


def _filled(params: Any, value: float) -> Any:
    """State in at least float32, where the square of a small gradient is not zero."""
    return jax.tree.map(lambda p: jnp.full(jnp.shape(p), value, sum_dtype(jnp.result_type(p))), params)


def _normalised(grads: Any, directions: Any, squares: Any, epsilon: float) -> Any:
    return jax.tree.map(lambda g, d, s: (d / (jnp.sqrt(s) + epsilon)).astype(g.dtype), grads, directions, squares)


def _like(grads: Any, state: Any) -> Any:
    return jax.tree.map(lambda g, s: jnp.asarray(g, s.dtype), grads, state)


def _one_minus_power(base: float, count: jax.Array, dtype: Any) -> jax.Array | float:
    """`1 - base ** count` by expm1, since the subtraction would lose four of float32's seven digits."""
    if base == 0:
        return 1.0
    return -jnp.expm1(count.astype(dtype) * math.log(base))


def adagrad(
    learning_rate: optax.ScalarOrSchedule, *, epsilon: float = 1e-6, initial_accumulator_value: float = 0.0
) -> optax.GradientTransformation:
    """Fluid's Adagrad: `a += g²; p -= learning_rate * g / (sqrt(a) + epsilon)`.

    `optax.adagrad` has epsilon under the root, and starts `a` at 0.1.
    """

    def init(params: Any) -> optax.ScaleByRssState:
        return optax.ScaleByRssState(_filled(params, initial_accumulator_value))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        grads = _like(updates, state.sum_of_squares)
        squares = jax.tree.map(lambda a, g: a + g * g, state.sum_of_squares, grads)
        return _normalised(updates, grads, squares, epsilon), optax.ScaleByRssState(squares)

    return ByRows(*optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)))


def adam(
    learning_rate: optax.ScalarOrSchedule, *, b1: float = 0.9, b2: float = 0.999, epsilon: float = 1e-8
) -> optax.GradientTransformation:
    """Fluid's Adam: at step n, `p -= learning_rate * sqrt(1 - b2ⁿ) / (1 - b1ⁿ) * m / (sqrt(v) + epsilon)`.

    `optax.adam` corrects the bias of `v` before it adds epsilon.
    """
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"adam: b1 and b2 must be at least 0 and below 1, but got {b1} and {b2}.")

    def init(params: Any) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), _filled(params, 0), _filled(params, 0))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        grads = _like(updates, state.mu)
        count = optax.safe_increment(state.count)
        mu = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mu, grads)
        nu = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state.nu, grads)

        def corrected(m: jax.Array) -> jax.Array:
            first = _one_minus_power(b1, count, m.dtype)
            second = _one_minus_power(b2, count, m.dtype)
            return m * (second**0.5 / first)

        return _normalised(updates, jax.tree.map(corrected, mu), nu, epsilon), optax.ScaleByAdamState(count, mu, nu)

    return ByRows(*optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)))
