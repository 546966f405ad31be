"""Losses, gradients and aux as sums over the real examples, which add up exactly across shards, and their means."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import Ragged, iota, is_float, keep_rows, take_rows, widen
from fnets.runtime import is_ragged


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
        entry = iota(count)
        elected = jnp.full(self.size, count, jnp.int32)
        elected = elected.at[self.ids].min(entry, mode="drop", wrap_negative_indices=False)
        target = jnp.where(self.ids >= 0, take_rows(elected, jnp.maximum(self.ids, 0)), count)
        rows = jax.ops.segment_sum(self.rows, target, count)
        return RowGradient(jnp.where(target == entry, self.ids, -1), rows, self.size, distinct=True)


def is_rows(x: Any) -> bool:
    return isinstance(x, RowGradient)


def dense_gradients(grads: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: d.dense() if is_rows(d) else d for name, d in grads.items()}


def add_up(tree: Any, add: Callable[[Any], Any], stack: Callable[[jax.Array], jax.Array]) -> Any:
    """Combine the sums of several shards: `add` totals a list of arrays, and `stack` gives an array a shard axis."""
    leaves, shape = jax.tree.flatten(tree, is_leaf=is_rows)
    totals = iter(add([leaf for leaf in leaves if not is_rows(leaf)]))

    def joined(part: RowGradient) -> RowGradient:
        ids = stack(part.ids).reshape(-1)
        rows = stack(part.rows).reshape(-1, part.rows.shape[-1])
        return RowGradient(ids, rows, part.size, distinct=False)

    return jax.tree.unflatten(shape, [joined(leaf) if is_rows(leaf) else next(totals) for leaf in leaves])


class Sums(NamedTuple):
    """A loss and its gradients, each summed over so many `entries`, in at least float32."""

    loss: jax.Array
    entries: jax.Array
    grads: dict[str, Any]


def divide(x: jax.Array, count: jax.Array) -> jax.Array:
    return x / jnp.maximum(count, 1).astype(x.dtype)


def mean_gradients(sums: Sums) -> dict[str, Any]:
    return jax.tree.map(lambda x: divide(x, sums.entries) if is_float(x) else x, sums.grads)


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

    def row_sum(value: Any) -> RowSum:
        floats, rows = _real_rows(value, examples)
        return RowSum(floats.sum(0), jnp.asarray(rows, jnp.int32))

    return jax.tree.map(row_sum, aux, is_leaf=is_ragged)


def entry_means(sums: Any) -> Any:
    """The means of what `sum_entries` gave. A loss without aux has an empty dict of them."""
    if sums is None:
        return {}
    return jax.tree.map(lambda row_sum: divide(*row_sum), sums, is_leaf=lambda node: isinstance(node, RowSum))


def one_number_each(loss: Any) -> Any:
    if is_ragged(loss):
        return Ragged(one_number_each(loss.values), loss.offsets)
    return widen(loss).sum(range(1, loss.ndim))
