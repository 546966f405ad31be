"""A state's arrays as the compiled step takes them. A step overwrites its arrays, so any still in use are copied."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import copy_to_host, hide_static, is_key, show_static
from fnets._engine import Replicas, check_params
from fnets.training._state import State

# By their ids, the arrays that `train` gave to a hook or to its caller. No step may overwrite them.
_promised: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


class Carry(NamedTuple):
    """The arguments of a step that it overwrites. Leaves that are no arrays are hidden."""

    params: Any
    extra: Any
    optimizer: Any  # None before the first step.
    halted: Any = None  # Set by a step that failed, so that the steps queued behind it change nothing.
    schedule: Any = None  # The numbers of a `Scheduled` optimizer.


def _number_as_array(path: tuple[Any, ...], leaf: Any) -> Any:
    """An attribute of a module, such as a dropout rate, stays a Python number."""
    is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    if isinstance(leaf, int | float) and not is_attribute:
        return np.array(leaf, jax.dtypes.canonicalize_dtype(type(leaf)))
    return leaf


def carry_of(state: State) -> Carry:
    """The state's own arrays, after checking them."""
    carry = Carry(state.params, state.extra, state.optimizer_state)
    leaves = jax.tree.leaves(carry)
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
        raise RuntimeError(
            "This state went into a step, which reused its memory. Go on with the state that the step returned. To "
            "keep a state, copy it before the step with jax.tree.map(jnp.copy, state)."
        )
    if all(isinstance(leaf, jax.Array) and leaf.is_fully_replicated for leaf in leaves):
        return carry
    extra = jax.tree_util.tree_map_with_path(_number_as_array, state.extra)
    return Carry(
        params=check_params(hide_static(state.params)),
        extra=check_params(hide_static(extra), "extra"),
        optimizer=state.optimizer_state,
    )


def form_of_arrays(tree: Any) -> Hashable:
    """A tree's structure, shapes and dtypes, which are all that a compiled step depends on."""
    leaves, nesting = jax.tree.flatten(tree)
    return nesting, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def fields_of_carry(carry: Carry) -> dict[str, Any]:
    """The attributes of a `State` with these arrays."""
    return {"params": show_static(carry.params), "extra": show_static(carry.extra), "optimizer_state": carry.optimizer}


def _copy_to(replicas: Replicas, leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.is_fully_addressable and not is_key(leaf):
        copy = jax.device_put(leaf, may_alias=False)  # Unlike `jnp.copy`, this compiles nothing.
    else:
        copy = copy_to_host(leaf)
    return jax.block_until_ready(replicas.replicate(copy))


def for_one_step(carry: Carry, replicas: Replicas) -> Carry:
    """The carry on the devices. An array is copied only if it is NumPy's, occurs twice, or came from `train`."""
    seen: set[int] = set()

    def place(leaf: Any) -> jax.Array:
        may_overwrite = isinstance(leaf, jax.Array) and id(leaf) not in seen and id(leaf) not in _promised
        seen.add(id(leaf))
        if not may_overwrite:
            return _copy_to(replicas, leaf)
        if replicas.holds(leaf):
            return leaf
        return replicas.replicate(leaf)

    return jax.tree.map(place, carry)


def put_back(state: State, carry: Carry) -> None:
    """After a step that failed: the state's values are unchanged, but the step has moved them to other memory."""
    for name, value in fields_of_carry(carry).items():
        if getattr(state, name) is not None:
            object.__setattr__(state, name, value)


class RunArrays:
    """The arrays of one call of `train`. They are copied once, and each step then overwrites them.

    Hooks get views of them. A view that is still in use at the next step keeps its memory, and the step gets a copy.
    """

    def __init__(self, carry: Carry) -> None:
        self._carry = carry
        self._replicas: Replicas | None = None  # None while the arrays are still the caller's.
        self._views: list[tuple[int, weakref.ref[jax.Array]]] = []

    def take(self, replicas: Replicas) -> Carry:
        """The arrays for a step to overwrite. `put` must follow."""
        if self._replicas is None:
            leaves, tree = jax.tree.flatten(self._carry)
            self._carry = Carry(None, None, None)
            for number in range(len(leaves)):  # An array that nobody else holds is freed once it is copied.
                leaves[number] = _copy_to(replicas, leaves[number])
            return jax.tree.unflatten(tree, leaves)
        in_use = {owner for owner, view in self._views if view() is not None}
        self._views = []
        if not in_use:
            return self._carry

        def copy_if_in_use(leaf: jax.Array) -> jax.Array:
            if id(leaf) in in_use:
                return jnp.copy(leaf)
            return leaf

        return jax.tree.map(copy_if_in_use, self._carry)

    def put(self, carry: Carry, replicas: Replicas) -> None:
        self._carry = carry
        self._replicas = replicas

    def peek(self) -> Carry:
        """The first device's arrays, which the next step overwrites."""
        if self._replicas is None:
            return self._carry
        return self._replicas.first(self._carry)

    def lend(self) -> Carry:
        """Arrays on the first device that stay valid."""
        return jax.tree.map(self._view, self._carry)

    def _view(self, leaf: Any) -> jax.Array:
        if self._replicas is None:
            view = jnp.array(leaf)
        elif is_key(leaf):
            view = jnp.copy(leaf.addressable_data(0))
        else:
            first = leaf.addressable_data(0)
            view = jax.make_array_from_single_device_arrays(leaf.shape, first.sharding, [first])
            self._views.append((id(leaf), weakref.ref(view)))
        _promised[id(view)] = view
        return view
