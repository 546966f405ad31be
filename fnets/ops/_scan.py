"""A recurrence with a cell of the user's own, on the loop in `_lanes`. Its outputs ride along as part of the state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree import unflatten

from fnets._inputs import describe
from fnets._lookups import dictionary
from fnets._ragged import Ragged, aligned, distinct_rows, expect_ragged, is_ragged, is_real
from fnets._shapes import is_float, keep_rows, take_rows, widen
from fnets.ops import _tuning
from fnets.ops._arguments import as_pooled, one_per_sequence
from fnets.ops._lanes import Rows, recur


def _pull_back(function: Callable[[Any], Rows], point: Any, cotangents: Rows) -> Any:
    """A vector-Jacobian product in which an integer stands for its own gradient."""
    outputs, pull = jax.vjp(function, point)
    (gradients,) = pull(
        tuple(
            d if is_float(out) else jnp.zeros(out.shape, jax.dtypes.float0)
            for d, out in zip(cotangents, outputs, strict=True)
        )
    )
    return jax.tree.map(lambda value, d: d if is_float(value) else value, point, gradients)


@dataclasses.dataclass(frozen=True)
class _Differentiated:
    """A cell whose backward pass computes the step again, under automatic differentiation."""

    step: Callable[[Any, Rows, Rows], Rows]

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        return self.step(params, state, x), ()

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        d_old, d_x = _pull_back(lambda point: self.step(params, *point), (old, x), d_new)
        return d_old, d_x, d_new

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        return _pull_back(lambda point: self.step(point, old, x), params, kept)


def _like(rows: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)


def sequence_scan(
    cell: Callable[[Any, Any], tuple[Any, Any]], initial: Any, x: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `state, y = cell(state, token)` along each sequence.

    The cell sees one token of one sequence, with no batch axis. It may close over parameters, which get gradients. It
    must be pure: in a Linen module, create its parameters before the scan.

    Args:
        initial: a pytree of arrays `[sequences, ...]`.
        x: a Ragged, or a pytree of Raggeds with the same lengths.
        reverse: read each sequence from its end. Every output stays at the place of its input.

    Returns:
        A Ragged for each array in `y`, and the final state of each sequence, which for an empty one is the initial.

    >>> x = Ragged.from_sequences([[1, 2, 3], [], [5]])
    >>> totals, final = sequence_scan(lambda total, n: (total + n, total + n), jnp.zeros(3, jnp.int32), x)
    >>> totals.to_list(), final.tolist()
    ([[1, 3, 6], [], [5]], [6, 0, 5])
    """
    who = "sequence_scan"
    members, x_tree = jax.tree.flatten(x, is_leaf=is_ragged)
    first = expect_ragged(members[0] if members and is_ragged(members[0]) else x, who, "'x'")
    inputs = [distinct_rows(aligned(member, first, who, "each member of 'x'")) for member in members]
    parts, state_tree = jax.tree.flatten(initial, is_leaf=is_ragged)
    parts = [one_per_sequence(part, first, who, "each array in 'initial'") for part in parts]

    if any(jnp.issubdtype(part.dtype, jax.dtypes.prng_key) for part in parts):
        raise TypeError(f"{who}: 'initial' cannot hold random keys. Carry jax.random.key_data(keys) instead.")

    state_like = unflatten(state_tree, map(_like, parts))
    token_like = unflatten(x_tree, (_like(table) for table, _ in inputs))
    traced, result = jax.make_jaxpr(cell, return_shape=True)(state_like, token_like)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{who}: the cell must return a pair (state, y), but returned {describe(result)}.")
    expected, found = (jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", tree) for tree in (state_like, result[0]))
    if expected != found:
        raise TypeError(
            f"{who}: the cell must return a state like one row of 'initial', {expected}, but returned {found}. "
            "Give 'initial' that structure, shape and dtype."
        )
    outputs, y_tree = jax.tree.flatten(result[1])
    consts = [jnp.asarray(const) for const in traced.consts]
    dtypes = [array.dtype for array in (*consts, *(table for table, _ in inputs))]

    def step(params: Any, state: Rows, token: Rows) -> Rows:
        # Parameters and tables come widened, so that their gradients add up in at least float32.
        narrowed = [a.astype(dtype) if is_float(a) else a for a, dtype in zip((*params, *token), dtypes, strict=True)]
        one = jax.vmap(lambda *rows: jax.core.eval_jaxpr(traced.jaxpr, narrowed[: len(params)], *rows))
        return tuple(one(*state[: len(parts)], *narrowed[len(params) :]))

    count = first.offsets[-1].shape[0] - 1
    states, slot, final = recur(
        _Differentiated(step),
        [widen(const) if is_float(const) else const for const in consts],
        (*parts, *(jnp.zeros((count, *y.shape), y.dtype) for y in outputs)),
        tuple((widen(table), index) for table, index in inputs),
        first.offsets[-1],
        reverse=reverse,
        tuning=_tuning.current(),
    )
    ys = (
        Ragged(dictionary(y, slot) if is_float(y) else keep_rows(is_real(first), take_rows(y, slot)), first.offsets)
        for y in states[len(parts) :]
    )
    return unflatten(y_tree, ys), unflatten(state_tree, (as_pooled(part, first) for part in final[: len(parts)]))
