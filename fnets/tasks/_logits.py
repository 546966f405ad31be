"""Refusing a module that returns probabilities where its task takes logits."""

from collections.abc import Callable
from typing import Any

import jax

from fnets._core import is_float, squashing
from fnets.tasks._base import Task


def refuse_probabilities(task: Task, outputs: Callable[[], Any]) -> None:
    """Trace a module's `outputs`, and raise ValueError if they are probabilities that the task would squash again."""
    jaxpr = jax.make_jaxpr(outputs)().jaxpr
    floats = [variable for variable in jaxpr.outvars if is_float(variable.aval)]
    if not floats or not task.takes_logits:
        return
    last = squashing(jaxpr, floats[0])
    if last:
        raise ValueError(
            f"The model ends in a {last}, so it returns probabilities, but the task {task.name!r} takes logits. Leave "
            f"the {last} out; model.probabilities applies its own."
        )
