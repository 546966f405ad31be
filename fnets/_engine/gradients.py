"""The loss and gradients of one shard, as sums that add up exactly across shards.

The user's function is traced once. Zeros are added to the rows that each lookup into a table gives, and the trace is
differentiated with respect to those zeros, so that a table's gradient never has the table's size. The gradients of
inputs and of named values come the same way.
"""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import (
    Checks,
    Jaxpr,
    Ragged,
    evaluate_checked,
    has_softmax_as_logits,
    is_float,
    listening,
    mark,
    named_leaves,
    note_of,
    read_rows,
    structure,
    sum_dtype,
    unstable,
    widen,
)
from fnets._engine.gathering import over_all_devices, sees_whole_batch
from fnets._engine.objective import Objective, check_per_example
from fnets._engine.sums import RowGradient, Sums, divide, one_number_each, sum_real
from fnets.runtime import is_ragged, suggest

_ADDED_ZEROS = "zeros"


def _plus_zeros(x: jax.Array) -> jax.Array:
    return x + mark(jnp.zeros_like(x), _ADDED_ZEROS)


class _Lookup(NamedTuple):
    table: str
    distinct: bool


class _Recorder:
    """Adds the zeros while the loss is traced, and notes in order what each belongs to."""

    def __init__(self, objective: Objective, batch: Any, params: Any, traced: list[jax.Array]) -> None:
        self._wrt = objective.wrt
        self._batch = batch
        self._params = named_leaves(params)
        trainable = set(objective.trainable(params))
        self._tables = {id(x): name for name, x in zip(self._params, traced, strict=True) if name in trainable}
        self.owners: list[_Lookup | str] = []
        self.arrays: list[Any] = []  # The ids of a lookup, the offsets of a Ragged, or None.
        self.named: list[str] = []

    def on_lookup(self, table: jax.Array, ids: jax.Array, distinct: bool) -> jax.Array | None:
        if id(table) not in self._tables:
            return None
        name = self._tables[id(table)]
        self.owners.append(_Lookup(name, distinct))
        self.arrays.append(ids)
        # Without the barrier XLA may read the table late, and then copies all of it rather than update it in place.
        rows = jax.lax.optimization_barrier(read_rows(self._params[name], ids))
        return _plus_zeros(widen(rows)).astype(table.dtype)

    def on_member(self, x: Any, name: str) -> Any:
        if name not in self._wrt:
            return x
        if not is_float(x):
            raise TypeError(f"wrt names '{name}', which holds {x.dtype}. Only floats have a gradient.")
        check_per_example(x, self._batch, f"The value named in wrt, '{name}',")
        self.owners.append(name)
        if is_ragged(x):
            self.arrays.append(x.offsets)
            return Ragged(_plus_zeros(x.values), x.offsets)
        self.arrays.append(None)
        return _plus_zeros(x)

    def on_name(self, x: Any, name: str) -> Any:
        if name in self.named and name in self._wrt:
            raise ValueError(f"Two values are named '{name}'. Give each call of ops.named a name of its own.")
        self.named.append(name)
        return self.on_member(x, name)


class TracedLoss(NamedTuple):
    """A function from the parameters and the added zeros to the loss, the aux and the recorded arrays."""

    jaxpr: Jaxpr
    result_tree: Any
    owners: list[_Lookup | str]
    tables: set[str]  # The parameters that only lookups use.
    tied: set[str]  # The parameters that lookups use, and something else too.
    used: set[str]  # The parameters that the function reads other than through lookups.


def trace_loss(
    objective: Objective, params: Any, batch: Any, key: jax.Array | None, examples: Any = None
) -> TracedLoss:
    leaves = named_leaves(params)
    members = named_leaves(batch, "batch")
    owners: list[_Lookup | str] = []

    def run(values: list[jax.Array]) -> Any:
        recorder = _Recorder(objective, batch, params, values)
        # A member that cannot have a gradient may share its name with a value of ops.named that can.
        given = [recorder.on_member(x, name) if is_float(x) else x for name, x in members.items()]
        with listening(recorder.on_lookup, recorder.on_name):
            loss, aux = objective.call(
                structure(params).unflatten(values), structure(batch).unflatten(given), key, examples
            )
        for name in objective.wrt:
            if name in recorder.owners:
                continue
            if name not in members:
                raise ValueError(
                    f"wrt names '{name}', which is neither in the batch nor marked by ops.named outside any jit or "
                    f"scan. {suggest(name, [*members, *recorder.named])}"
                )
            recorder.on_member(members[name], name)
        owners.extend(recorder.owners)
        return loss, aux, recorder.arrays

    traced, like = jax.make_jaxpr(run, return_shape=True)(jax.eval_shape(lambda: objective.cast(leaves)))
    jaxpr = traced.jaxpr
    if has_softmax_as_logits(jaxpr):
        raise ValueError(
            "The loss gives the result of a softmax to ops.cross_entropy, which takes logits and applies a softmax of "
            "its own. Leave the softmax out of the loss, and apply it only where you predict."
        )
    used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars} | set(map(id, jaxpr.outvars))
    looked_up = {owner.table for owner in owners if isinstance(owner, _Lookup)}
    read = {name for name, variable in zip(leaves, jaxpr.invars, strict=True) if id(variable) in used}
    tied = read & looked_up
    zeros = [equation.outvars[0] for equation in jaxpr.eqns if note_of(equation) == _ADDED_ZEROS]
    others = [equation for equation in jaxpr.eqns if note_of(equation) != _ADDED_ZEROS]
    opened = unstable.ClosedJaxpr(jaxpr.replace(invars=[*jaxpr.invars, *zeros], eqns=others), traced.consts)
    return TracedLoss(opened, jax.tree.structure(like), owners, looked_up - tied, tied, read)


class Differentiated(NamedTuple):
    sums: Sums
    losses: Any  # One number for each example or token.
    aux: Any
    inputs: dict[str, Any]  # The summed loss's gradients for `wrt`.
    input_dtypes: dict[str, Any]
    checks: Checks
    jaxpr: Jaxpr


def _noting_tangent(x: jax.Array, tangents: list[Any]) -> jax.Array:
    """`x`. Under `grad`, its tangent is added to the list, unless JAX knows it to be zero whatever the values are."""
    identity = jax.custom_jvp(lambda x: x)

    def rule(primals: tuple[jax.Array], given: tuple[Any]) -> tuple[jax.Array, Any]:
        if not isinstance(given[0], unstable.SymbolicZero):
            tangents.append(given[0])
        return primals[0], given[0]

    identity.defjvp(rule, symbolic_zeros=True)
    return identity(x)


def differentiate(
    objective: Objective, params: Any, batch: Any, examples: Any, key: jax.Array | None
) -> Differentiated:
    """The loss over the first `examples` of the batch, and its gradients."""
    traced = trace_loss(objective, params, batch, key, examples)
    leaves = named_leaves(params)
    is_shared = sees_whole_batch(traced.jaxpr.jaxpr)
    tangents: list[Any] = []

    def mean_loss(dense: dict[str, jax.Array], zeros: list[jax.Array]) -> Any:
        results, checks = evaluate_checked(traced.jaxpr, *objective.cast(leaves | dense), *zeros)
        loss, aux, arrays = traced.result_tree.unflatten(results)
        total, count = sum_real(loss, examples)
        # The mean rather than the sum, whose gradients could overflow float16. Devices that pass each other
        # cotangents must divide alike.
        divisor = over_all_devices(count) if is_shared else count
        return _noting_tangent(divide(total, divisor), tangents), (total, count, divisor, loss, aux, arrays, checks)

    dense = {name: leaves[name] for name in objective.trainable(params) if name not in traced.tables}
    zeros = [jnp.zeros(like.shape, like.dtype) for like in traced.jaxpr.in_avals[len(leaves) :]]
    gradients, found = jax.grad(mean_loss, (0, 1), has_aux=True)(dense, zeros)
    if (dense or zeros) and not tangents:
        raise ValueError(
            "No parameter that is trained reaches the loss, so every gradient would be zero. Searches, argmax, whole "
            "numbers and stop_gradient pass no gradient on. Compute the loss from logits, and check what is frozen."
        )
    total, count, divisor, loss, aux, arrays, checks = found
    grads, d_zeros = jax.tree.map(
        lambda mean: jnp.where(divisor > 0, widen(mean) * divisor.astype(sum_dtype(mean.dtype)), 0), gradients
    )
    lookups = collections.defaultdict(list)
    inputs = {}
    dtypes = {}
    for owner, array, d, like in zip(traced.owners, arrays, d_zeros, zeros, strict=True):
        if isinstance(owner, str):
            inputs[owner] = d if array is None else Ragged(d, array)
            dtypes[owner] = like.dtype
        else:
            lookups[owner.table].append((array, d, owner.distinct))
    for name, parts in lookups.items():
        ids, rows, distinct = zip(*parts, strict=True)
        is_distinct = len(parts) == 1 and distinct[0]  # Two lookups may share an id.
        touched = RowGradient(jnp.concatenate(ids), jnp.concatenate(rows), leaves[name].shape[0], is_distinct)
        if name in traced.tied:
            grads[name] = grads[name] + touched.dense()
        else:
            grads[name] = touched
    losses = one_number_each(loss)
    return Differentiated(Sums(total, count, grads), losses, aux, inputs, dtypes, checks, traced.jaxpr.jaxpr)
