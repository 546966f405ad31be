"""The traced half of the engine: the loss and gradients of one shard, as sums that add up exactly across shards.

The user's function is traced twice. The first trace finds the parameters that are used only as embedding tables. The
second adds zeros to the rows that those give, and differentiates with respect to the zeros, so that a table's gradient
never has the table's size.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets import _watch
from fnets._inputs import describe, is_array
from fnets._names import named_leaves, select, structure, suggest
from fnets._ragged import Ragged, is_ragged
from fnets._shapes import iota, is_float, keep_rows, sum_dtype, take_rows, widen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradient:
    """A table's gradient: `rows[i]` belongs to row `ids[i]`. An id of -1 is filler."""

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
        count, entry = self.ids.shape[0], iota(self.ids.shape[0])
        elected = (
            jnp.full(self.size, count, jnp.int32).at[self.ids].min(entry, mode="drop", wrap_negative_indices=False)
        )
        target = jnp.where(self.ids >= 0, take_rows(elected, jnp.maximum(self.ids, 0)), count)
        rows = jax.ops.segment_sum(self.rows, target, count)
        return RowGradient(jnp.where(target == entry, self.ids, -1), rows, self.size, distinct=True)


def is_rows(x: Any) -> bool:
    return isinstance(x, RowGradient)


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

    def trainable(self, params: dict[str, Any]) -> list[str]:
        frozen = select(params, self.frozen, "frozen")
        return [name for name, value in params.items() if is_float(value) and name not in frozen]

    def cast(self, leaves: dict[str, Any]) -> dict[str, Any]:
        if self.compute_dtype is None:
            return leaves
        return {name: x.astype(self.compute_dtype) if is_float(x) else x for name, x in leaves.items()}

    def call(self, params: Any, batch: Any, key: Any) -> tuple[Any, Any]:
        result = self.loss(params, batch) if key is None else self.loss(params, batch, key)
        if self.has_aux != (isinstance(result, tuple | list) and len(result) == 2):
            remedy = "Return (loss, aux), or leave has_aux out" if self.has_aux else "Pass has_aux=True"
            raise TypeError(f"has_aux is {self.has_aux}, but the loss function returned {describe(result)}. {remedy}.")
        return result if self.has_aux else (result, None)


class Survey(NamedTuple):
    """What the first trace found."""

    lookups: list[tuple[str, Any]]  # In order, the table and the number of ids of each lookup into a sparse table.
    tied: set[str]  # Tables that something other than a lookup uses too.
    named: dict[str, Any]
    jaxpr: Any


def survey(objective: Objective, params: Any, batch: Any, key: Any) -> Survey:
    leaves = named_leaves(params)
    trainable, lookups, named = set(objective.trainable(leaves)), [], {}

    def trace(values: list[Any], batch: Any, key: Any) -> Any:
        names = {id(value): name for name, value in zip(leaves, values, strict=True) if name in trainable}

        def on_lookup(table: jax.Array, ids: jax.Array, _: bool) -> jax.Array | None:
            if id(table) not in names:
                return None
            lookups.append((names[id(table)], ids.shape[0]))
            return jnp.zeros((ids.shape[0], table.shape[1]), table.dtype)

        def on_name(x: Any, name: str) -> Any:
            if name in named and name in objective.wrt:
                raise ValueError(f"Two values are named '{name}'. Give each call of ops.named a name of its own.")
            named[name] = jax.typeof(x.values if is_ragged(x) else x)
            return x

        with _watch.watching(on_lookup, on_name):
            return objective.call(structure(params).unflatten(values), batch, key)[0]

    shapes = jax.eval_shape(objective.cast, leaves)
    jaxpr = jax.make_jaxpr(trace)([shapes[name] for name in leaves], batch, key).jaxpr
    used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars} | set(map(id, jaxpr.outvars))
    tied = {name for name, variable in zip(leaves, jaxpr.invars, strict=False) if id(variable) in used}
    tied &= {name for name, _ in lookups}
    return Survey([lookup for lookup in lookups if lookup[0] not in tied], tied, named, jaxpr)


def check_per_example(value: Any, slots: int, what: str) -> None:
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


def sum_real(value: Any, examples: Any) -> tuple[jax.Array, jax.Array]:
    """The sum and the number of the entries of `value` that belong to the first so many examples."""
    rows = examples
    if is_ragged(value):
        for offsets in value.offsets:
            rows = jnp.asarray(offsets)[rows]
        value = value.values
    total = keep_rows(iota(value.shape[0]) < rows, widen(value)).sum()
    return total, jnp.asarray(rows * math.prod(value.shape[1:]), jnp.int32)


def _asked_inputs(objective: Objective, members: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    """The shape and dtype of each batch member and named value whose gradient is asked for."""
    known = {name: jax.typeof(x.values if is_ragged(x) else x) for name, x in members.items()} | named
    for name in objective.wrt:
        if name not in known:
            raise ValueError(
                f"wrt names '{name}', which is neither in the batch nor marked by ops.named outside any jit or scan. "
                + suggest(name, known)
            )
        if not is_float(known[name]):
            raise TypeError(f"wrt names '{name}', which holds {known[name].dtype}. Only floats have a gradient.")
    return {name: known[name] for name in objective.wrt}


def differentiate(
    objective: Objective, params: Any, batch: Any, examples: Any, key: Any
) -> tuple[Sums, dict[str, Any], Any, list[_watch.Verdict]]:
    """The sums over the first `examples` of the batch; the summed loss's gradients for `wrt`; aux; and the checks."""
    found = survey(objective, params, batch, key)
    leaves, members = named_leaves(params), named_leaves(batch, "batch")
    slots, tables = len(next(iter(members.values()))), {name for name, _ in found.lookups}
    touched_once: list[bool] = []

    def mean_loss(dense: dict[str, Any], row_zeros: list[jax.Array], input_zeros: dict[str, jax.Array]) -> Any:
        values = objective.cast(leaves | dense)
        names, layouts = {id(values[name]): name for name in tables}, {}
        touched: list[jax.Array] = []

        def on_lookup(table: jax.Array, ids: jax.Array, distinct: bool) -> jax.Array | None:
            if id(table) not in names:
                return None
            # Without the barrier XLA may read the table late, and then copies all of it rather than update it in place.
            rows = jax.lax.optimization_barrier(_watch.read_rows(leaves[names[id(table)]], ids))
            rows = widen(rows) + row_zeros[len(touched)]
            touched.append(ids)
            touched_once.append(distinct)
            return rows.astype(table.dtype)

        def on_name(x: Any, name: str) -> Any:
            if name not in input_zeros:
                return x
            if not is_ragged(x):
                return x + input_zeros[name]
            layouts[name] = x.offsets
            return Ragged(x.values + input_zeros[name], x.offsets)

        given = [x if name in found.named else on_name(x, name) for name, x in members.items()]
        with _watch.watching(on_lookup, on_name) as watch:
            loss, aux = objective.call(
                structure(params).unflatten(values.values()), structure(batch).unflatten(given), key
            )
        check_per_example(loss, slots, "The loss")
        if not is_float(loss):
            raise TypeError(f"The loss must hold floats, but holds {loss.dtype}. Only floats have a gradient.")
        total, count = sum_real(loss, examples)
        # The mean rather than the sum, whose gradients could overflow float16.
        return total / jnp.maximum(count, 1).astype(total.dtype), (total, count, aux, touched, layouts, watch.reports)

    variables = (
        {name: leaves[name] for name in objective.trainable(leaves) if name not in tables},
        [jnp.zeros((n, leaves[name].shape[1]), sum_dtype(leaves[name].dtype)) for name, n in found.lookups],
        {name: jnp.zeros(x.shape, x.dtype) for name, x in _asked_inputs(objective, members, found.named).items()},
    )
    gradients, (total, count, aux, touched, layouts, reports) = jax.grad(mean_loss, (0, 1, 2), has_aux=True)(*variables)

    def summed(mean: jax.Array) -> jax.Array:
        return jnp.where(count > 0, widen(mean) * count.astype(sum_dtype(mean.dtype)), 0)

    grads, d_rows, d_inputs = jax.tree.map(summed, gradients)
    for name in tables:
        mine = [number for number, (table, _) in enumerate(found.lookups) if table == name]
        ids, rows = (jnp.concatenate([parts[number] for number in mine]) for parts in (touched, d_rows))
        grads[name] = RowGradient(ids, rows, leaves[name].shape[0], len(mine) == 1 and touched_once[mine[0]])
    d_inputs = {
        name: (Ragged(d, layouts[name]) if name in layouts else d, jnp.zeros(0, variables[2][name].dtype))
        for name, d in d_inputs.items()
    }
    return Sums(total, count, grads), d_inputs, aux, reports


def divide(x: jax.Array, count: jax.Array) -> jax.Array:
    return x / jnp.maximum(count, 1).astype(x.dtype)


def mean_gradients(sums: Sums) -> dict[str, Any]:
    return jax.tree.map(lambda x: divide(x, sums.entries) if is_float(x) else x, sums.grads)


def add_up(tree: Any, add: Callable[[Any], Any], stack: Callable[[jax.Array], jax.Array]) -> Any:
    """Combine the sums of several shards: `add` totals a list of arrays, and `stack` gives an array a shard axis."""
    leaves, shape = jax.tree.flatten(tree, is_leaf=is_rows)
    totals = iter(add([leaf for leaf in leaves if not is_rows(leaf)]))

    def joined(part: RowGradient) -> RowGradient:
        return RowGradient(
            stack(part.ids).reshape(-1), stack(part.rows).reshape(-1, part.rows.shape[-1]), part.size, False
        )

    return jax.tree.unflatten(shape, [joined(leaf) if is_rows(leaf) else next(totals) for leaf in leaves])


def plain(tree: Any) -> Any:
    """Each Ragged with its values written out."""
    return jax.tree.map(lambda x: Ragged(x.values, x.offsets) if is_ragged(x) else x, tree, is_leaf=is_ragged)
