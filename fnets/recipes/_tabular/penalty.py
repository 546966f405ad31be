"""What keeps `Tabular` from learning noise. Unlike dropout, it shows the net the same inputs in training as later."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import named_leaves
from fnets.models import RAMP_GAIN
from fnets.recipes._base import Penalty
from fnets.recipes._examples import EncodedExamples
from fnets.runtime import is_ragged

# The factors of the sums of squares, before they are divided by the number of examples.
_WEIGHTS = 2.5
_CATEGORIES = 6.0
_WORDS = 100.0
_EXAMPLES_FOR_WORDS = 7000  # With fewer examples, `_WORDS` would outweigh even the words that decide, so it is lowered.
_LARGEST_TABLE = 2_000_000  # Numbers. A larger one is left alone, so that a step updates only the rows that it uses.


class _Lasso(NamedTuple):
    """The factors of each column's and each ramp's norm, before division by the root of the number of examples."""

    columns: float
    ramps: float


_FOR_NUMBERS = _Lasso(columns=0.5, ramps=0.14)
# Labels that a few ramps can separate are still better told by many columns together.
_FOR_LABELS = _Lasso(columns=0.15, ramps=0.5)


def _sum_of_norms(squares: jax.Array) -> jax.Array:
    return jnp.sqrt(squares + 1e-6).sum()  # The root alone has no gradient at 0.


def _of_curves(curves: Mapping[str, jax.Array], lasso: _Lasso) -> jax.Array:
    """A group lasso, which takes a whole column or a whole ramp to zero."""
    ramps = jnp.square(curves["ramps"].astype(jnp.float32)).sum(2)
    columns = jnp.square(curves["line"].astype(jnp.float32)).sum((1, 2)) + RAMP_GAIN**2 * ramps.sum(1)
    return lasso.columns * _sum_of_norms(columns) + lasso.ramps * _sum_of_norms(ramps)


def tabular_penalty(examples: EncodedExamples, strength: float) -> Penalty:
    """A penalty in proportion to the root of the loss, as in the square-root lasso.

    So it holds the net back where the targets are noisy, and lets it go on where they are not.
    """
    count = len(examples.rows)
    of_words = _WORDS * math.sqrt(min(count / _EXAMPLES_FOR_WORDS, 1))
    lasso = _FOR_LABELS if examples.task.takes_logits else _FOR_NUMBERS
    arrays = examples.ids if isinstance(examples.ids, Mapping) else {"": examples.ids}
    tables = {}
    for number, name in enumerate(sorted(arrays)):
        tables[f"input{number}.emb.w"] = of_words if is_ragged(arrays[name]) else _CATEGORIES

    def penalty(params: Any, losses: jax.Array) -> jax.Array:
        total = jnp.zeros((), jnp.float32)
        for name, weights in named_leaves(params).items():
            if name.endswith(".w") and weights.ndim > 1 and weights.size <= _LARGEST_TABLE:
                total += tables.get(name, _WEIGHTS) * jnp.square(weights.astype(jnp.float32)).sum() / count
        if "numbers" in params:
            total += _of_curves(params["numbers"], lasso) / math.sqrt(count)
        return strength * total * jnp.sqrt(jnp.abs(jax.lax.stop_gradient(losses))).astype(jnp.float32)

    return penalty
