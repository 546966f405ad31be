"""Letting a loss see the whole batch, though each device holds only a padded shard of it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Jaxpr,
    Ragged,
    Size,
    equations,
    iota,
    is_array,
    keep_rows,
    mark,
    note_of,
    owners,
    share_a_trace,
    take_rows,
)
from fnets.runtime import describe, is_ragged, offsets_of

_GATHERED = "whole batch"


class WholeBatch(NamedTuple):
    """The rows of a batch from all devices, and which of them are real, as `whole_batch` returns them.

    Attributes:
        values: the arrays and Raggeds, with the rows of all devices, in no stated order and with padding among them.
            A row of a Ragged is a sequence.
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


def _count_rows(x: Any) -> Size | None:
    if isinstance(x, Ragged):
        return x.offsets[0].shape[0] - 1
    if is_array(x) and x.ndim:
        return x.shape[0]
    return None


def _without_gaps(entries: jax.Array, counts: jax.Array) -> jax.Array:
    """The first `counts[d]` of each `entries[d]`, end to end, and then zeros."""
    devices, room = entries.shape[:2]
    starts = offsets_of(counts)
    entry = iota(devices * room)
    device = jnp.minimum(owners(starts, devices * room), devices - 1)
    is_real = entry < starts[-1]
    source = jnp.where(is_real, device * room + entry - take_rows(starts, device), entry)
    return keep_rows(is_real, take_rows(entries.reshape(devices * room, *entries.shape[2:]), source))


def _of_all_devices(x: Any, axis: str) -> Any:
    """The rows of an array, or the sequences of a Ragged, from one device after the other."""
    if not isinstance(x, Ragged):
        return lax.all_gather(x, axis, tiled=True)
    values, (outer, *inner) = lax.all_gather((x.values, x.offsets), axis)
    levels = [offsets_of(jnp.diff(outer).reshape(-1))]
    counts = outer[:, -1]
    for offsets in inner:
        levels.append(offsets_of(_without_gaps(jnp.diff(offsets), counts)))
        counts = offsets[:, -1]
    return Ragged(_without_gaps(values, counts), tuple(levels))


def whole_batch(values: Any) -> WholeBatch:
    """Inside a loss, gather `values` for all examples of the batch, from every device.

    It is for losses that compare examples, as in-batch negatives do. Gradients flow back to each example. If the loss
    leaves out the rows that are not `real` and does not depend on their order, N devices give what one gives. It works
    inside a `vmap` or a `grad` within the loss. It is refused inside a `jit` or a `scan` there, and with `accumulate`.

    >>> import optax
    >>> def loss(params, batch):
    ...     answers, real, own = whole_batch(batch["answer"] @ params["w"])
    ...     scores = jnp.where(real[None], batch["question"] @ answers.T, -jnp.inf)
    ...     return optax.softmax_cross_entropy_with_integer_labels(scores, own)
    >>> loss({"w": jnp.eye(2)}, {"question": jnp.eye(2), "answer": jnp.eye(2)}).shape
    (2,)

    Args:
        values: an array `[examples, ...]`, a Ragged with a sequence for each example, or a pytree of them.
    """
    counts = set(map(_count_rows, jax.tree.leaves(values, is_leaf=is_ragged)))
    if len(counts) != 1 or None in counts:
        raise TypeError(
            "whole_batch takes arrays with a row for each example, and Raggeds with a sequence for each, but got "
            f"{describe(values)}. Take them all from one batch."
        )
    own = mark(iota(counts.pop()), _GATHERED)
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
    values = jax.tree.map(lambda x: _of_all_devices(x, axis), values, is_leaf=is_ragged)
    real = _of_all_devices(own < shard.examples, axis)
    return WholeBatch(values, real, own + lax.axis_index(axis) * own.shape[0])


def sees_whole_batch(jaxpr: Jaxpr) -> bool:
    """Whether a traced loss calls `whole_batch`. Inside a call or a loop, that could not tell what is real."""
    outermost = sum(note_of(equation) == _GATHERED for equation in jaxpr.eqns)
    anywhere = sum(note_of(equation) == _GATHERED for equation in equations(jaxpr))
    if anywhere > outermost:
        raise ValueError("whole_batch cannot reach the other devices from inside a jit or a scan. Call it outside.")
    return outermost > 0


def over_all_devices(count: jax.Array) -> jax.Array:
    axis = _axis.get()
    if axis is None:
        return count
    return jnp.asarray(lax.psum(count, axis))
