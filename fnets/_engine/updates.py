"""Optimizer steps that touch only a table's used rows.

No sparse optimizer is needed. The table and the matching parts of the optimizer's state are cut down to the touched
rows, the user's optimizer runs on that small tree, and the rows are scattered back. SGD and Adagrad then equal dense
training. Whatever would move an untouched row, such as momentum or weight decay, becomes lazy: it waits for the row's
next use. An optimizer that looks at the table as a whole sees only those rows. No trial can prove an optimizer free of
all that, so rows are updated only where the user asks for it, and with the optimizers of fnets.
"""

import functools
import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import is_float, named_leaves, read_rows, structure
from fnets._engine.sums import is_rows
from fnets.ops import current_tuning

_LARGE_TABLE = 1_000_000  # Weights.


def ask_optimizer(optimizer: Any, grads: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
    """`optimizer.update`, with the loss for those that follow it, as `reduce_on_plateau` does."""
    import optax  # Prediction does without it.

    update = optax.with_extra_args_support(optimizer).update
    try:
        # Optax relies on implicit promotion even where the user has forbidden it.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return update(grads, state, params, value=loss)
    except (TypeError, ValueError) as error:
        if "value_fn" in str(error) or "grad_fn" in str(error):
            raise TypeError(
                "This optimizer evaluates the loss itself, but a step of fnets computes one gradient. Give "
                "optax.lbfgs linesearch=None and optax.contrib.sam opaque_mode=False, or write a loop of your own."
            ) from error
        if "unexpected keyword argument 'value'" in str(error):  # SAM claims to take further arguments, and does not.
            return ask_optimizer(optax.GradientTransformation(*optimizer), grads, state, params, loss)
        raise


def _with_shapes(params: Any, shapes: dict[str, Any]) -> Any:
    leaves = named_leaves(params).items()
    return structure(params).unflatten([jax.ShapeDtypeStruct(shapes.get(n, x.shape), x.dtype) for n, x in leaves])


def _state_owners(optimizer: Any, params: Any, tables: Collection[str]) -> list[str | None] | None:
    """For each leaf of the state, the table whose shape it follows. None if a leaf follows a table in another way."""
    leaves = named_leaves(params)
    unused = 1 + max(size for leaf in leaves.values() for size in leaf.shape or (0,))
    marked = {name: (unused + number, leaves[name].shape[1]) for number, name in enumerate(sorted(tables))}
    before = jax.tree.leaves(jax.eval_shape(optimizer.init, _with_shapes(params, {})))
    after = jax.tree.leaves(jax.eval_shape(optimizer.init, _with_shapes(params, marked)))
    if len(before) != len(after):
        return None
    owner = {shape: name for name, shape in marked.items()}
    if any(old.shape != new.shape and new.shape not in owner for old, new in zip(before, after, strict=True)):
        return None
    return [owner.get(leaf.shape) for leaf in after]


def _obstacle(optimizer: Any, params: Any, tables: Collection[str]) -> str | None:
    """Why this optimizer's state cannot be cut into the rows of these tables, if it cannot."""
    import optax

    delays = (optax.MultiStepsState, optax.ApplyEvery)
    state = jax.eval_shape(optimizer.init, params)
    if any(isinstance(part, delays) for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, delays))):
        return "the optimizer keeps gradients for a later step, as MultiSteps does"
    if _state_owners(optimizer, params, tables) is None:
        return "the optimizer's state is not shaped like the table, as Adafactor's is not"
    return None


def updates_rows(optimizer: Any, params: Any, tables: Collection[str], sparse: bool | None) -> bool:
    """Whether to update these tables by rows. `sparse` is the user's option."""
    from fnets.optimizers import ByRows

    if sparse is False or not tables:
        return False
    if isinstance(optimizer, ByRows):
        return True
    if sparse:
        obstacle = _obstacle(optimizer, params, tables)
        if obstacle:
            raise ValueError(f"'{min(tables)}' cannot be updated row by row: {obstacle}. Leave sparse out.")
        return True
    sizes = {name: leaf.size for name, leaf in named_leaves(params).items() if name in tables}
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] >= _LARGE_TABLE:
        warnings.warn(
            f"Your optimizer updates all {sizes[largest]:,} weights of '{largest}' at each step, as it does in Optax. "
            "sparse=True is faster: it updates only the rows that a batch uses, so that other rows get no momentum, "
            "decay or noise. sparse=False keeps it as it is, without this note.",
            stacklevel=2,
        )
    return False


def apply_gradients(
    optimizer: Any, params: Any, state: Any, grads: dict[str, Any], loss: jax.Array, sound: jax.Array | None = None
) -> tuple[Any, Any, jax.Array]:
    """One step. `grads` holds an array or a RowGradient by name; parameters that it lacks stay as they are.

    Given `sound`, the step is taken only if that is true and the new parameters are finite.

    Returns:
        The parameters, the state, and whether the step was taken.
    """
    leaves = named_leaves(params)
    tree = structure(params)
    touched = {name: gradient.merged() for name, gradient in grads.items() if is_rows(gradient)}
    parts, state_tree = jax.tree.flatten(state)
    state_owners = None
    if touched:
        state_owners = _state_owners(optimizer, params, touched)
    if state_owners is None:
        state_owners = [None] * len(parts)
    param_owners = [name if name in touched else None for name in leaves]
    whole = [*leaves.values(), *parts]
    owners = [*param_owners, *state_owners]  # For each array of `whole`, the table to whose rows it is cut, or None.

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
