"""Letting a loss see the whole batch, though each device holds only a padded shard of it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Jaxpr, equations, iota, is_array, mark, note_of, share_a_trace
from fnets.runtime import describe, is_ragged

_GATHERED = "whole batch"


class WholeBatch(NamedTuple):
    """What `whole_batch` returns.

    Attributes:
        values: the arrays, with the rows of all devices, in no stated order and with padding among them.
        real: bool `[rows]`, false for padding, which a loss must leave out.
        own: int32 `[examples]`, the row of each example that the loss was given.
    """

    values: Any
    real: jax.Array
    own: jax.Array


class _Shard(NamedTuple):
    examples: Any  # How many of the slots hold real examples, or None for all.
    slots: int
    anchor: jax.Array  # A value of the trace that the loss runs in.


_axis: contextvars.ContextVar[str | None] = contextvars.ContextVar("fnets_axis", default=None)
_shard: contextvars.ContextVar[_Shard | None] = contextvars.ContextVar("fnets_shard", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def across(axis: str | None) -> contextlib.AbstractContextManager[None]:
    """Within the block, a batch is spread over the devices of this axis."""
    return _setting(_axis, axis)


def in_shard(examples: Any, slots: int) -> contextlib.AbstractContextManager[None]:
    """Within the block, which is traced, only the first so many of a batch's `slots` hold real examples."""
    return _setting(_shard, _Shard(examples, slots, iota(1)))


def whole_batch(values: Any) -> WholeBatch:
    """Inside a loss: these arrays for all examples of the batch, on whichever device. Gradients flow back to each.

    It is for losses that compare examples, as in-batch negatives do. If the loss leaves out the rows that are not
    `real` and does not depend on their order, N devices give what one gives. It works inside a `vmap` or a `grad`
    within the loss. It is refused inside a `jit` or a `scan` there, and with `accumulate`.

    >>> import optax
    >>> def loss(params, batch):
    ...     answers, real, own = whole_batch(batch["answer"] @ params["w"])
    ...     scores = jnp.where(real[None], batch["question"] @ answers.T, -jnp.inf)
    ...     return optax.softmax_cross_entropy_with_integer_labels(scores, own)
    >>> loss({"w": jnp.eye(2)}, {"question": jnp.eye(2), "answer": jnp.eye(2)}).shape
    (2,)

    Args:
        values: an array `[examples, ...]`, or a pytree of them.
    """
    leaves = jax.tree.leaves(values, is_leaf=is_ragged)
    if not all(is_array(x) and x.ndim for x in leaves) or len({x.shape[0] for x in leaves}) != 1:
        raise TypeError(
            f"whole_batch takes arrays with a row for each example, but got {describe(values)}. Pool a Ragged first."
        )
    own = mark(iota(leaves[0].shape[0]), _GATHERED)
    shard = _shard.get()
    # A vmap or a grad leaves a constant such as `own` to the trace around it. A jit or a scan does not, and may keep
    # what it has traced, so nothing of this shard may enter it.
    if shard is None or not share_a_trace(own, shard.anchor):
        return WholeBatch(values, own >= 0, own)
    if own.shape[0] != shard.slots:
        raise ValueError(
            f"whole_batch takes arrays with a row for each of the batch's {shard.slots} examples, but got "
            f"{describe(values)}. Call it outside any vmap over the examples."
        )
    if shard.examples is None:
        return WholeBatch(values, own >= 0, own)
    axis = _axis.get()
    if axis is None:
        return WholeBatch(values, own < shard.examples, own)
    values, real = lax.all_gather((values, own < shard.examples), axis, tiled=True)
    return WholeBatch(values, real, own + lax.axis_index(axis) * own.shape[0])


def sees_whole_batch(jaxpr: Jaxpr) -> bool:
    """Whether a traced loss calls `whole_batch`. Inside a call or a loop, that could not tell what is real."""
    outermost, anywhere = (sum(note_of(one) == _GATHERED for one in found) for found in (jaxpr.eqns, equations(jaxpr)))
    if anywhere > outermost:
        raise ValueError("whole_batch cannot reach the other devices from inside a jit or a scan. Call it outside.")
    return outermost > 0


def over_all_devices(count: jax.Array) -> jax.Array:
    axis = _axis.get()
    if axis is None:
        return count
    return jnp.asarray(lax.psum(count, axis))
