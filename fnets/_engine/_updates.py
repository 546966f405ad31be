"""Optimizer steps that touch only a table's used rows.

No sparse optimizer is needed. The table and the matching parts of the optimizer's state are cut down to the touched
rows, the user's optimizer runs on that small tree, and the rows are scattered back. SGD and Adagrad then equal dense
training. Whatever would move an untouched row, such as momentum or weight decay, becomes lazy: it waits for the row's
next use. An optimizer that looks at the table as a whole would go wrong, and `sparse_obstacle` finds those.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnets._engine._gradients import is_rows
from fnets._engine._quick import jit_quickly
from fnets._names import named_leaves, structure
from fnets._shapes import is_float
from fnets._watch import read_rows


def ask(optimizer: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    """`optimizer.update`, which in optax relies on implicit promotion even where the user has forbidden it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return optimizer.update(grads, state, params)


def _with_shapes(params: Any, shapes: dict[str, Any]) -> Any:
    leaves = named_leaves(params).items()
    return structure(params).unflatten([jax.ShapeDtypeStruct(shapes.get(n, x.shape), x.dtype) for n, x in leaves])


def _state_owners(optimizer: Any, params: Any, tables: Collection[str]) -> list[str | None] | None:
    """For each leaf of the state, the table whose shape it follows. None if a leaf follows a table in another way."""
    leaves = named_leaves(params)
    unused = 1 + max(size for leaf in leaves.values() for size in leaf.shape or (0,))
    marked = {name: (unused + number, leaves[name].shape[1]) for number, name in enumerate(sorted(tables))}
    before, after = (jax.tree.leaves(jax.eval_shape(optimizer.init, _with_shapes(params, s))) for s in ({}, marked))
    owner = {shape: name for name, shape in marked.items()}
    if len(before) != len(after) or any(
        a.shape != b.shape and b.shape not in owner for a, b in zip(before, after, strict=True)
    ):
        return None
    return [owner.get(leaf.shape) for leaf in after]


def _works_by_rows(optimizer: Any, params: Any, tables: Collection[str]) -> bool:
    """Try a few steps on a miniature: do two rows move alike in a table of five, and beside one row of filler?"""
    generator, leaves = np.random.default_rng(0), named_leaves(params)

    def miniature(name: str, leaf: Any) -> np.ndarray:
        shape = (5, 3) if name in tables else tuple(min(size, 2) for size in leaf.shape)
        return generator.normal(size=(4, *shape)).astype(np.float32)

    drawn = {name: miniature(name, leaf) for name, leaf in leaves.items()}
    for name in tables:
        drawn[name][1:, 2:] = 0

    def updates(arrays: dict[str, jax.Array], rows: int) -> list[jax.Array]:
        tree = structure(params).unflatten([arrays[n][:, :rows] if n in tables else arrays[n] for n in leaves])
        start, grads = (jax.tree.map(lambda x, part=part: x[part], tree) for part in (0, slice(1, None)))
        steps = jax.lax.scan(lambda state, g: ask(optimizer, g, state, start)[::-1], optimizer.init(start), grads)[1]
        return [step[:, :2] for name, step in named_leaves(steps).items() if name in tables]

    whole, cut = jit_quickly(lambda arrays: (updates(arrays, 5), updates(arrays, 3)))(drawn)
    return all(np.allclose(a, b, rtol=1e-3, atol=0) for a, b in zip(whole, cut, strict=True))


def sparse_obstacle(optimizer: Any, params: Any, tables: Collection[str]) -> str | None:
    """Why this optimizer cannot update these tables row by row, if it cannot."""
    delays = (optax.MultiStepsState, optax.ApplyEvery)
    state = jax.eval_shape(optimizer.init, params)
    if any(isinstance(part, delays) for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, delays))):
        return "the optimizer keeps gradients for a later step, as MultiSteps does"
    if _state_owners(optimizer, params, tables) is None:
        return "the optimizer's state is not shaped like the table, as Adafactor's is not"
    if not _works_by_rows(optimizer, params, tables):
        return "the optimizer's step for one row depends on the table's other rows, as LAMB's does"
    return None


def apply_gradients(
    optimizer: Any, params: Any, state: Any, grads: dict[str, Any], sound: jax.Array | None = None
) -> tuple[Any, Any, jax.Array]:
    """One step. `grads` holds an array or a RowGradient by name; parameters that it lacks stay as they are.

    Given `sound`, the step is taken only if that is true and the new parameters are finite.

    Returns:
        The parameters, the state, and whether the step was taken.
    """
    leaves, tree = named_leaves(params), structure(params)
    touched = {name: gradient.merged() for name, gradient in grads.items() if is_rows(gradient)}
    parts, state_tree = jax.tree.flatten(state)
    owners = (touched and _state_owners(optimizer, params, touched)) or [None] * len(parts)
    whole, owners = [*leaves.values(), *parts], [*(name if name in touched else None for name in leaves), *owners]

    old = [x if name is None else read_rows(x, touched[name].ids) for x, name in zip(whole, owners, strict=True)]
    old = jax.lax.optimization_barrier(old)  # Reading first lets XLA scatter into the donated tables without a copy.
    small = dict(zip(leaves, old, strict=False))
    dense = grads | {name: gradient.rows for name, gradient in touched.items()}
    given = [dense[name].astype(x.dtype) if name in dense else jnp.zeros_like(x) for name, x in small.items()]
    updates, state = ask(
        optimizer,
        tree.unflatten(given),
        jax.tree.unflatten(state_tree, old[len(leaves) :]),
        tree.unflatten(small.values()),
    )
    steps = named_leaves(updates)
    moved = {name: optax.apply_updates(x, steps[name]) if name in grads else x for name, x in small.items()}
    new = jax.lax.optimization_barrier([*moved.values(), *jax.tree.leaves(state)])

    taken = jnp.array(True)
    if sound is not None:
        taken = sound & jnp.isfinite(sum(_probe(x) for x in new[: len(leaves)] if is_float(x)))
        # One branch, since a select for each array would be a kernel to compile for each.
        kept = [None if name else jnp.asarray(x, part.dtype) for x, name, part in zip(whole, owners, new, strict=True)]
        asked = [None if name else part for name, part in zip(owners, new, strict=True)]
        chosen = jax.lax.cond(taken, lambda: asked, lambda: kept)
        new = [part if one is None else one for part, one in zip(new, chosen, strict=True)]

    def store(full: jax.Array, name: str | None, part: jax.Array) -> jax.Array:
        if name is None:
            return part
        ids = jnp.where(taken, touched[name].ids, -1)
        return jnp.asarray(full).at[ids].set(part, mode="drop", wrap_negative_indices=False)

    stored = list(map(store, whole, owners, new))
    return tree.unflatten(stored[: len(leaves)]), jax.tree.unflatten(state_tree, stored[len(leaves) :]), taken


def _probe(x: jax.Array) -> jax.Array:
    """A number that is finite only if all of `x` is. A plain sum is several times faster than a test of each entry."""
    return jnp.sum(x, dtype=jnp.float32)
