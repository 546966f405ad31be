"""An optimizer whose learning rate and number of steps are data of the compiled step, so runs can share the step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

# From the share of the steps after the warm-up that are done, to the share of the learning rate.
SCHEDULES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(np.pi * done)) / 2,
}
ANY_NUMBERS = np.array([0.01, 0, 100], np.float32)  # For finding out what kind of steps an optimizer takes.


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """`make` takes an optax schedule. `numbers` is float32: the greatest rate, the steps of warm-up, and all steps."""

    make: Callable[[Any], optax.GradientTransformation]
    schedule: str
    numbers: np.ndarray

    def with_numbers(self, numbers: Any) -> optax.GradientTransformation:
        def rate_at(count: Any) -> jax.Array:
            rate, warmup_steps, steps = jnp.asarray(numbers)
            step = jnp.asarray(count, jnp.float32)
            first = 1 / jnp.maximum(warmup_steps, 1)
            done = jnp.clip((step - warmup_steps) / (steps - warmup_steps), 0, 1)
            falling = SCHEDULES[self.schedule](done)
            is_warming_up = step < warmup_steps
            rising = first + (1 - first) * first * step
            return rate * jnp.where(is_warming_up, rising, falling)

        return self.make(rate_at)
