"""Keeping NaN and infinity from becoming answers.

Scores that are floats are checked on the host. Where the program chooses the answer, or where NaN or infinity in the
scores may be what a user's task means to give, the program checks the module's outputs.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import Ragged, Size, is_float, is_real, refuse, sequence_at
from fnets.runtime import NOT_FINITE, is_ragged
from fnets.tasks._base import Task

_MESSAGE = NOT_FINITE.format(example="example {sequence} (from 0)")


def refuse_logits_not_finite(logits: Ragged, moves: jax.Array | None = None) -> None:
    """Under a trace: refuse a token that has no best class. Minus infinity may rule out some of its classes."""
    rows = jnp.asarray(logits.values)
    is_bad = ~(rows < jnp.inf).all(1) | (rows == -jnp.inf).all(1)
    if moves is not None:
        is_bad |= ~jnp.all(moves < jnp.inf)
    refuse(is_bad & is_real(logits), _MESSAGE, lambda at: {"sequence": sequence_at(logits.offsets, at)})


def _has_nan(tree: Any, examples: Size) -> jax.Array:
    """bool `[examples]`. Only the arrays and Raggeds that have an entry for each example are looked at."""

    def rows_with_nan(rows: jax.Array) -> jax.Array:
        return jnp.isnan(rows).any(tuple(range(1, rows.ndim))).astype(jnp.float32)

    found = jnp.zeros(examples, jnp.float32)
    for leaf in jax.tree.leaves(tree, is_leaf=is_ragged):
        if not hasattr(leaf, "dtype") or not is_float(leaf):
            continue
        flags: Any = leaf.map(rows_with_nan) if is_ragged(leaf) else rows_with_nan(leaf)
        while is_ragged(flags):
            flags = ops.sequence_pool(flags, "sum")
        if flags.shape == found.shape:
            found += flags
    return found > 0


def refuse_nan_outputs(task: Task, outputs: Any, scores: Any, examples: Size) -> None:
    """Under a trace: for a task of the user's, refuse NaN from the module, unless `finish` has replaced it.

    Scores that are no floats, such as an argmax, would hide NaN. What `finish` makes of numbers is its own affair.
    """
    if task.has_built_in_scores or task.allows_nan:
        return
    is_bad = _has_nan(outputs, examples)
    if all(map(is_float, jax.tree.leaves(scores, is_leaf=is_ragged))):
        is_bad &= _has_nan(scores, examples)
    message = f"{_MESSAGE} If the task means its module to give NaN, set allows_nan = True on its class."
    refuse(is_bad, message, lambda at: {"sequence": at})
