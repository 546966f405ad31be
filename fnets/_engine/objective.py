"""The user's loss function, with the checks on its parameters and on the forms of its results."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    buffer_names,
    draw_counters,
    has_drawn,
    is_array,
    is_float,
    is_traced,
    named_leaves,
    select,
    structure,
    with_new_draws,
)
from fnets._engine.gathering import in_shard
from fnets.runtime import describe, is_ragged, refuse_foreign


@dataclasses.dataclass(frozen=True)
class Objective:
    """A user's `loss(params, batch[, key])`, and what to differentiate it with respect to."""

    loss: Callable[..., Any]
    has_aux: bool = False
    wrt: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    compute_dtype: Any = None

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"'loss' must be a function of (params, batch), but got {describe(self.loss)}.")

    def unfrozen(self, params: Any) -> list[str]:
        """The names of the floats that `frozen` leaves."""
        leaves = named_leaves(params)
        frozen = select(leaves, self.frozen, "frozen")
        return [name for name, value in leaves.items() if is_float(value) and name not in frozen]

    def trainable(self, params: Any) -> list[str]:
        """The names of the leaves that get a gradient."""
        buffers = buffer_names(params)
        return [name for name in self.unfrozen(params) if name not in buffers]

    def cast(self, leaves: dict[str, Any]) -> list[Any]:
        """The leaves, with their floats in `compute_dtype` if that is set."""
        if not self.compute_dtype:
            return list(leaves.values())
        return [x.astype(self.compute_dtype) if is_float(x) else x for x in leaves.values()]

    def _call_loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        if key is not None:
            return self.loss(with_new_draws(params, key), batch, key)
        counters = draw_counters(params)
        result = self.loss(params, batch)
        if has_drawn(params, counters):
            raise ValueError(
                "The NNX module draws random numbers, which would be the same in every call. Give the loss a third "
                "parameter and pass a new key to each call, or turn dropout off with module.eval()."
            )
        return result

    def call(self, params: Any, batch: Any, key: jax.Array | None, examples: Any) -> tuple[Any, Any]:
        """The loss of each example and the aux, after checking their forms. The first so many `examples` are real."""
        with in_shard(examples, _slots(batch)):
            result = self._call_loss(params, batch, key)
        is_several = isinstance(result, tuple | list)
        if is_several and len(result) > 2:
            remedy = "Return the loss and one aux, as in `return cost, (accuracy, prediction)`"
            if not self.has_aux:
                remedy += ", and pass has_aux=True"
            raise TypeError(f"The loss function returned {len(result)} values. {remedy}.")
        if self.has_aux != (is_several and len(result) == 2):
            if self.has_aux:
                remedy = "Return (loss, aux), or leave has_aux out"
            else:
                remedy = "Pass has_aux=True"
            raise TypeError(f"has_aux is {self.has_aux}, but the loss function returned {describe(result)}. {remedy}.")
        if self.has_aux:
            loss, aux = result
        else:
            loss = result
            aux = None
        check_per_example(loss, batch, "The loss")
        if not is_float(loss):
            raise TypeError(f"The loss must hold floats, but holds {loss.dtype}. Only floats have a gradient.")
        return loss, check_outputs(aux, batch, "aux")


def _slots(batch: Any) -> int:
    return len(jax.tree.leaves(batch, is_leaf=is_ragged)[0])


def check_per_example(value: Any, batch: Any, what: str) -> None:
    slots = _slots(batch)
    if not (is_ragged(value) or (is_array(value) and value.ndim)):
        is_scalar = isinstance(value, int | float) or is_array(value)
        found = "a scalar" if is_scalar else describe(value)
        raise TypeError(
            f"{what} must have one entry for each example, or be a Ragged with one for each token, but is {found}. "
            "Leave out the final mean or sum: a scalar cannot be split exactly among devices, so fnets takes the mean "
            "of the loss itself."
        )
    if len(value) != slots:
        raise ValueError(
            f"{what} must have one entry for each example, {slots} here, on its first axis, but has {len(value)}. "
            "Keep values for each token in a Ragged."
        )


def check_outputs(outputs: Any, batch: Any, what: str) -> Any:
    """The outputs, after checking that each has an entry for each example."""
    for name, value in named_leaves(outputs, "").items():
        subject = f"{what} '{name}'" if name else what
        check_per_example(value, batch, subject)
    return outputs


def refuse_narrowing(x: Any, what: str) -> None:
    if is_float(x) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        raise TypeError(
            f"{what} is {x.dtype}, which JAX would narrow to float32 in silence. Cast it to float32, or first call "
            "jax.config.update('jax_enable_x64', True)."
        )


def check_params(params: Any, root: str = "params") -> Any:
    """The parameters, with any Python number as an array. `root` is "extra" for a trainer's extra state."""
    leaves = named_leaves(params, root)
    for name, leaf in leaves.items():
        if root == "params":
            what = f"The parameter '{name}'"
        else:
            what = f"The extra state's '{name}'"
        refuse_foreign(leaf, what)
        if isinstance(leaf, int | float):
            leaves[name] = jnp.asarray(leaf)
        elif not is_array(leaf):
            raise TypeError(f"{what} is {describe(leaf)}, not an array. Pass (params, batch), in that order.")
        elif isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.is_fully_replicated:
            raise ValueError(
                f"{what} is sharded over {len(leaf.sharding.device_set)} devices, but fnets keeps a whole copy on "
                "each. If it fits one device, gather it with jax.device_get."
            )
        refuse_narrowing(leaves[name], what)
    return structure(params).unflatten(leaves.values())
