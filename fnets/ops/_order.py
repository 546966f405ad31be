"""How the positions of a query and a key count in attention."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Ragged,
    as_pooled,
    expect_array,
    is_array,
    once,
    resize,
)
from fnets.ops._kernels import (
    Closure,
    trace_closure,
)
from fnets.ops._rearrange import sequence_expand_as, sequence_positions
from fnets.runtime import describe

_WIDEST_WINDOW = 2**30  # A row number plus this fits in int32.

ScoreMod = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Order(NamedTuple):
    """How the positions of a query and a key count. These are options of `scaled_dot_product_attention`."""

    causal: bool = False
    window: int | None = None
    position_bias: Any = None
    rotary_base: float | None = None
    score_mod: ScoreMod | None = None

    @property
    def name(self) -> str | None:
        """What messages call attention with these options, or None if no option measures distances."""
        if self.causal:
            return "causal attention"
        for option in ("window", "position_bias", "rotary_base"):
            if getattr(self, option) is not None:
                return f"attention with a {option}"
        return None


def checked_order(order: Order, heads: int, size: int, dtype: Any, who: str) -> Order:
    _, window, bias, base, _ = order
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 0):
        raise ValueError(f"{who}: 'window' must be a whole number from 0 up, or None, but got {window!r}.")
    if bias is not None:
        bias = jnp.asarray(expect_array(bias, who, "'position_bias'", (heads, "distances"))).astype(dtype)
        if bias.shape[1] % 2 == 0:
            raise ValueError(
                f"{who}: 'position_bias' has {bias.shape[1]} columns, but needs an odd number: one for each distance "
                "from -R to R."
            )
    if base is not None and not (isinstance(base, numbers.Real) and 0 < float(base) < math.inf):
        raise ValueError(f"{who}: 'rotary_base' must be a number above 0, such as 10000, but got {base!r}.")
    if base is not None and size % 2:
        raise ValueError(f"{who}: rotary positions turn pairs of features, but a head has {size}. Make that even.")
    if window is not None:
        window = min(int(window), _WIDEST_WINDOW)
    return order._replace(window=window, position_bias=bias)


def trace_score_mod(score_mod: ScoreMod | None, heads: int, dtype: Any, others: Any, who: str) -> Closure | None:
    """`score_mod`, traced for scores of this dtype. `others` are the arrays that it is used with."""
    if score_mod is None:
        return None
    what = f"{who}: 'score_mod'"
    try:
        inspect.signature(score_mod).bind("score", "query", "key")
    except TypeError:
        raise TypeError(
            f"{what} must be a function of three arguments: the scores of all heads, the query's position and the "
            "key's. Try lambda score, query, key: score - abs(query - key)."
        ) from None

    def modified(scores: jax.Array, query_position: jax.Array, key_position: jax.Array) -> jax.Array:
        result = score_mod(scores, query_position, key_position)
        if not is_array(result) or result.shape not in ((), (heads,)) or result.dtype == bool:
            raise ValueError(
                f"{what} gets the scores of one query and one key, [{heads}] with one for each head, and must return "
                f"new scores of that shape, but returned {describe(result)}. To hide a key, return "
                "jnp.where(is_seen, score, -jnp.inf)."
            )
        return jnp.broadcast_to(result.astype(dtype), (heads,))

    position = jnp.zeros((), jnp.int32)
    return trace_closure(modified, (jnp.zeros(heads, dtype), position, position), others, what)


def rotary_rates(base: float, size: int) -> np.ndarray:
    """`[size // 2]`: the angle by which each pair of a head's features turns from one position to the next."""
    return 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))


def rotate(rows: jax.Array, positions: jax.Array, rates: np.ndarray) -> jax.Array:
    """`rows[n, heads, size]`, in which each feature and the one half a head later are turned by their angle."""
    angles = positions.astype(rows.dtype)[:, None, None] * rates.astype(rows.dtype)[None, None]
    cos = once(jnp.cos(angles))
    sin = once(jnp.sin(angles))
    first, second = jnp.split(rows, 2, axis=2)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], 2)


def rotated(x: Ragged, positions: Ragged, base: float) -> Ragged:
    return x.map(functools.partial(rotate, rates=rotary_rates(base, x.row_shape[1])), positions)


def query_positions(q: Ragged, k: Ragged) -> Ragged:
    """A sequence's queries have the positions of its last keys."""
    positions = sequence_positions(q)
    if q.offsets[-1] is k.offsets[-1]:
        return positions
    query_lengths = jnp.diff(q.offsets[-1])
    earlier = resize(jnp.diff(k.offsets[-1]), query_lengths.shape[0]) - query_lengths
    return positions + sequence_expand_as(as_pooled(earlier, q), q)
