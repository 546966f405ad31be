"""The loss and gradients of one shard, as sums that add up exactly across shards.

The user's function is traced once. Zeros are added to the rows that each lookup into a table gives, and the trace is
differentiated with respect to those zeros, so that a table's gradient never has the table's size. The gradients of
inputs and of named values come the same way.
"""

import collections
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import (
    Checks,
    Jaxpr,
    Ragged,
    buffer_names,
    draw_counters,
    evaluate_checked,
    iota,
    is_array,
    is_float,
    is_traced,
    keep_rows,
    listening,
    mark,
    named_leaves,
    note_of,
    read_rows,
    select,
    structure,
    sum_dtype,
    take_rows,
    unstable,
    widen,
    with_new_draws,
)
from fnets._engine.gathering import in_shard, over_all_devices, sees_whole_batch
from fnets.runtime import describe, is_ragged, refuse_foreign, suggest

_ADDED_ZEROS = "zeros"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradient:
    """A table's gradient: `rows[i]` belongs to row `ids[i]`. An id of -1 is padding."""

    ids: jax.Array
    rows: jax.Array
    size: int = dataclasses.field(metadata={"static": True})
    distinct: bool = dataclasses.field(metadata={"static": True})

    def dense(self) -> jax.Array:
        table = jnp.zeros((self.size, self.rows.shape[1]), self.rows.dtype)
        return table.at[self.ids].add(self.rows, mode="drop", wrap_negative_indices=False)

    def merged(self) -> "RowGradient":
        """The same gradient with no id twice. One scatter elects an entry for each id; a sort would be slower."""
        if self.distinct:
            return self
        count = self.ids.shape[0]
        entry = iota(self.ids.shape[0])
        elected = (
            jnp.full(self.size, count, jnp.int32).at[self.ids].min(entry, mode="drop", wrap_negative_indices=False)
        )
        target = jnp.where(self.ids >= 0, take_rows(elected, jnp.maximum(self.ids, 0)), count)
        rows = jax.ops.segment_sum(self.rows, target, count)
        return RowGradient(jnp.where(target == entry, self.ids, -1), rows, self.size, distinct=True)


def is_rows(x: Any) -> bool:
    return isinstance(x, RowGradient)


def add_up(tree: Any, add: Callable[[Any], Any], stack: Callable[[jax.Array], jax.Array]) -> Any:
    """Combine the sums of several shards: `add` totals a list of arrays, and `stack` gives an array a shard axis."""
    leaves, shape = jax.tree.flatten(tree, is_leaf=is_rows)
    totals = iter(add([leaf for leaf in leaves if not is_rows(leaf)]))

    def joined(part: RowGradient) -> RowGradient:
        return RowGradient(
            stack(part.ids).reshape(-1), stack(part.rows).reshape(-1, part.rows.shape[-1]), part.size, False
        )

    return jax.tree.unflatten(shape, [joined(leaf) if is_rows(leaf) else next(totals) for leaf in leaves])


class Sums(NamedTuple):
    """A loss and its gradients, each summed over so many `entries`, in at least float32."""

    loss: jax.Array
    entries: jax.Array
    grads: dict[str, Any]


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
        return [x.astype(self.compute_dtype) if self.compute_dtype and is_float(x) else x for x in leaves.values()]

    def _call_loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        if key is not None:
            return self.loss(with_new_draws(params, key), batch, key)
        counters = draw_counters(params)
        result = self.loss(params, batch)
        if any(map(operator.is_not, counters, draw_counters(params))):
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
            raise TypeError(
                f"The loss function returned {len(result)} values. Return the loss and one aux, as in "
                f"`return cost, (accuracy, prediction)`{'' if self.has_aux else ', and pass has_aux=True'}."
            )
        if self.has_aux != (is_several and len(result) == 2):
            if self.has_aux:
                remedy = "Return (loss, aux), or leave has_aux out"
            else:
                remedy = "Pass has_aux=True"
            raise TypeError(f"has_aux is {self.has_aux}, but the loss function returned {describe(result)}. {remedy}.")
        loss, aux = result if self.has_aux else (result, None)
        _check_per_example(loss, batch, "The loss")
        if not is_float(loss):
            raise TypeError(f"The loss must hold floats, but holds {loss.dtype}. Only floats have a gradient.")
        return loss, check_outputs(aux, batch, "aux")


def _slots(batch: Any) -> int:
    return len(jax.tree.leaves(batch, is_leaf=is_ragged)[0])


def _check_per_example(value: Any, batch: Any, what: str) -> None:
    slots = _slots(batch)
    if not (is_ragged(value) or (is_array(value) and value.ndim)):
        scalar = isinstance(value, int | float) or is_array(value)
        raise TypeError(
            f"{what} must have one entry for each example, or be a Ragged with one for each token, but is "
            f"{'a scalar' if scalar else describe(value)}. Leave out the final mean or sum: a scalar cannot be split "
            "exactly among devices, so fnets takes the mean of the loss itself."
        )
    if len(value) != slots:
        raise ValueError(
            f"{what} must have one entry for each example, {slots} here, on its first axis, but has {len(value)}. "
            "Keep values for each token in a Ragged."
        )


def check_outputs(outputs: Any, batch: Any, what: str) -> Any:
    """The outputs, after checking that each has an entry for each example."""
    for name, value in named_leaves(outputs, "").items():
        _check_per_example(value, batch, f"{what} '{name}'" if name else what)
    return outputs


def _real_rows(value: Any, examples: Any) -> tuple[jax.Array, Any]:
    """The rows of `value` as floats, with zeros after those of the first so many examples; and their number."""
    rows = examples
    if is_ragged(value):
        for offsets in value.offsets:
            rows = jnp.asarray(offsets)[rows]
        value = value.values
    floats = widen(value) if is_float(value) else value.astype(jnp.float32)
    return keep_rows(iota(value.shape[0]) < rows, floats), rows


def sum_real(value: Any, examples: Any) -> tuple[jax.Array, jax.Array]:
    """The sum and the number of the entries of `value` that belong to the first so many examples."""
    floats, rows = _real_rows(value, examples)
    return floats.sum(), jnp.asarray(rows * math.prod(floats.shape[1:]), jnp.int32)


class RowSum(NamedTuple):
    total: jax.Array
    rows: jax.Array


def sum_entries(aux: Any, examples: Any) -> Any:
    """For each array and Ragged of a tree, the sum of the rows that belong to the first so many examples."""

    def one(value: Any) -> RowSum:
        floats, rows = _real_rows(value, examples)
        return RowSum(floats.sum(0), jnp.asarray(rows, jnp.int32))

    return jax.tree.map(one, aux, is_leaf=is_ragged)


def entry_means(sums: Any) -> Any:
    """The means of what `sum_entries` gave. A loss without aux has an empty dict of them."""
    if sums is None:
        return {}
    return jax.tree.map(lambda one: divide(*one), sums, is_leaf=lambda node: isinstance(node, RowSum))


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
        self.owners.append(_Lookup(self._tables[id(table)], distinct))
        self.arrays.append(ids)
        # Without the barrier XLA may read the table late, and then copies all of it rather than update it in place.
        rows = jax.lax.optimization_barrier(read_rows(self._params[self._tables[id(table)]], ids))
        return _plus_zeros(widen(rows)).astype(table.dtype)

    def on_member(self, x: Any, name: str) -> Any:
        if name not in self._wrt:
            return x
        if not is_float(x):
            raise TypeError(f"wrt names '{name}', which holds {x.dtype}. Only floats have a gradient.")
        _check_per_example(x, self._batch, f"The value named in wrt, '{name}',")
        self.owners.append(name)
        self.arrays.append(x.offsets if is_ragged(x) else None)
        if is_ragged(x):
            return Ragged(_plus_zeros(x.values), x.offsets)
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
    tied: set[str]  # Those that lookups use, and something else too.
    used: set[str]  # All that the function reads other than through those lookups.


def trace_loss(
    objective: Objective, params: Any, batch: Any, key: jax.Array | None, examples: Any = None
) -> TracedLoss:
    leaves = named_leaves(params)
    members = named_leaves(batch, "batch")
    owners = list[_Lookup | str]()

    def run(values: list[jax.Array]) -> Any:
        recorder = _Recorder(objective, batch, params, values)
        # A member that cannot have a gradient may share its name with a value of ops.named that can.
        given = [recorder.on_member(x, name) if is_float(x) else x for name, x in members.items()]
        with listening(recorder.on_lookup, recorder.on_name):
            loss, aux = objective.call(
                structure(params).unflatten(values), structure(batch).unflatten(given), key, examples
            )
        for name in (name for name in objective.wrt if name not in recorder.owners):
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
    for name, (ids, rows, distinct) in ((name, zip(*parts, strict=True)) for name, parts in lookups.items()):
        touched = RowGradient(jnp.concatenate(ids), jnp.concatenate(rows), leaves[name].shape[0], distinct == (True,))
        grads[name] = grads[name] + touched.dense() if name in traced.tied else touched
    losses = one_number_each(loss)
    return Differentiated(Sums(total, count, grads), losses, aux, inputs, dtypes, checks, traced.jaxpr.jaxpr)


def one_number_each(loss: Any) -> Any:
    if is_ragged(loss):
        return Ragged(one_number_each(loss.values), loss.offsets)
    return widen(loss).sum(range(1, loss.ndim))


def divide(x: jax.Array, count: jax.Array) -> jax.Array:
    return x / jnp.maximum(count, 1).astype(x.dtype)


def mean_gradients(sums: Sums) -> dict[str, Any]:
    return jax.tree.map(lambda x: divide(x, sums.entries) if is_float(x) else x, sums.grads)


def dense_gradients(grads: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: d.dense() if is_rows(d) else d for name, d in grads.items()}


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
