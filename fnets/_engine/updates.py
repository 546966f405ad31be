"""Optimizer steps that touch only a table's used rows.

No sparse optimizer is needed. The table and the matching parts of the optimizer's state are cut down to the touched
rows, the user's optimizer runs on that small tree, and the rows are scattered back. SGD and Adagrad then equal dense
training. Whatever would move an untouched row, such as momentum or weight decay, becomes lazy: it waits for the row's
next use. An optimizer that looks at the table as a whole would go wrong, and `sparse_obstacle` finds those.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import equations, iota, is_float, jit_quickly, keep_rows, named_leaves, read_rows, structure
from fnets._engine.gradients import is_rows
from fnets.ops import current_tuning

_TRIAL_TABLE = (7, 5)  # Cut down, it is wider than long, which an optimizer may notice.
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "sqrt", "rsqrt", "square", "pow"}
_ELEMENTWISE |= {"integer_pow", "lt", "le", "gt", "ge", "eq", "ne", "select_n", "convert_element_type", "jit"}


def ask_optimizer(optimizer: Any, grads: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
    """`optimizer.update`, with the loss for those that follow it, as `reduce_on_plateau` does."""
    import optax  # Prediction does without it.

    # Optax relies on implicit promotion even where the user has forbidden it.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return optax.with_extra_args_support(optimizer).update(grads, state, params, value=loss)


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


def _is_elementwise(optimizer: Any, state: Any, params: Any) -> bool:
    """Whether its program treats each entry alone. That settles it for the usual optimizers, with no compilation."""
    traced = jax.make_jaxpr(lambda state, params: ask_optimizer(optimizer, params, state, params, 1.0))(state, params)
    return all(
        one.primitive.name in _ELEMENTWISE or (one.primitive.name == "broadcast_in_dim" and not one.invars[0].aval.ndim)
        for one in equations(traced.jaxpr)
        if any(getattr(variable.aval, "ndim", 0) > 1 for variable in (*one.invars, *one.outvars))
    )


def _works_by_rows(optimizer: Any, params: Any, tables: Collection[str]) -> bool:
    """Try it on small tables. After steps that touched every row, do two rows move alike in the whole and cut out?"""
    generator, tree, rows = np.random.default_rng(0), structure(params), _TRIAL_TABLE[0]
    shapes = {n: _TRIAL_TABLE if n in tables else np.minimum(x.shape, 2) for n, x in named_leaves(params).items()}
    drawn = [generator.normal(size=(4, *map(int, shape))).astype(np.float32) for shape in shapes.values()]

    def cut(whole: Any) -> Any:
        return jax.tree.map(lambda x: x[:3] if x.shape == _TRIAL_TABLE else x, whole)  # The third is padding.

    def updates(drawn: Any) -> tuple[Any, Any]:
        start, earlier, last = (jax.tree.map(lambda x, part=part: x[part], drawn) for part in (0, slice(1, 3), 3))
        last = jax.tree.map(lambda x: keep_rows(iota(rows) < 2, x) if x.shape == _TRIAL_TABLE else x, last)
        state, _ = jax.lax.scan(
            lambda state, grads: ask_optimizer(optimizer, grads, state, start, 1.0)[::-1],
            optimizer.init(start),
            earlier,
        )
        whole, _ = ask_optimizer(optimizer, last, state, start, 1.0)
        part, _ = ask_optimizer(optimizer, cut(last), cut(state), cut(start), 1.0)
        return jax.tree.map(lambda x: x[:2] if x.ndim else x, (whole, part))

    whole, part = map(jax.tree.leaves, jit_quickly(updates)(tree.unflatten(drawn)))
    return all(np.allclose(a, b, rtol=1e-3, atol=0) for a, b in zip(whole, part, strict=True))


def sparse_obstacle(optimizer: Any, params: Any, tables: Collection[str]) -> str | None:
    """Why this optimizer cannot update these tables row by row, if it cannot."""
    import optax

    delays = (optax.MultiStepsState, optax.ApplyEvery)
    state = jax.eval_shape(optimizer.init, params)
    if any(isinstance(part, delays) for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, delays))):
        return "the optimizer keeps gradients for a later step, as MultiSteps does"
    if _state_owners(optimizer, params, tables) is None:
        return "the optimizer's state is not shaped like the table, as Adafactor's is not"
    if not (_is_elementwise(optimizer, state, params) or _works_by_rows(optimizer, params, tables)):
        return "the optimizer's step for one row depends on the table's other rows, as LAMB's and Muon's do"
    return None


def apply_gradients(
    optimizer: Any, params: Any, state: Any, grads: dict[str, Any], loss: jax.Array, sound: jax.Array | None = None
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
    updates, state = ask_optimizer(
        optimizer,
        tree.unflatten(given),
        jax.tree.unflatten(state_tree, old[len(leaves) :]),
        tree.unflatten(small.values()),
        loss,
    )
    steps = named_leaves(updates)
    moved = {name: _moved(x, steps[name]) if name in grads else x for name, x in small.items()}
    new = jax.lax.optimization_barrier([*moved.values(), *jax.tree.leaves(state)])

    taken = jnp.array(True)
    if sound is not None:
        taken = sound & jnp.isfinite(sum(_finite_if_all_are(x) for x in new[: len(leaves)] if is_float(x)))
        kept = [None if name else jnp.asarray(x, part.dtype) for x, name, part in zip(whole, owners, new, strict=True)]
        asked = [None if name else part for name, part in zip(owners, new, strict=True)]
        if current_tuning().branches_are_cheap:  # A select for each array would be a kernel to compile for each.
            chosen = jax.lax.cond(taken, lambda: asked, lambda: kept)
        else:
            chosen = jax.tree.map(functools.partial(jnp.where, taken), asked, kept)
        new = [part if one is None else one for part, one in zip(new, chosen, strict=True)]

    def store(full: jax.Array, name: str | None, part: jax.Array) -> jax.Array:
        if name is None:
            return part
        ids = jnp.where(taken, touched[name].ids, -1)
        return jnp.asarray(full).at[ids].set(part, mode="drop", wrap_negative_indices=False)

    stored = list(map(store, whole, owners, new))
    return tree.unflatten(stored[: len(leaves)]), jax.tree.unflatten(state_tree, stored[len(leaves) :]), taken


def _moved(x: jax.Array, step: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(x + step).astype(x.dtype)


def _finite_if_all_are(x: jax.Array) -> jax.Array:
    """A number that is finite only if all of `x` is. A plain sum is several times faster than a test of each entry."""
    return jnp.sum(x, dtype=jnp.float32)
