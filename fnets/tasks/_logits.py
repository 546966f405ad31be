"""Refusing a module that returns probabilities where its task takes logits."""

from collections.abc import Callable
from typing import Any

import jax

from fnets._core import Jaxpr, inner_jaxprs, is_float
from fnets.tasks._base import Task

_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2")
_KEEP_VALUES = ("select_n", "convert_element_type", "reshape", "squeeze", "copy", "name")


def _squashing(jaxpr: Jaxpr, variable: Any, of_argument: Callable[[int], str | None]) -> str | None:
    """Whether a variable comes straight from a "softmax" or a "sigmoid". `of_argument` says so of an argument."""
    makers = {id(result): equation for equation in jaxpr.eqns for result in equation.outvars}
    last = makers.get(id(variable))
    if last is None:
        return next((of_argument(n) for n, argument in enumerate(jaxpr.invars) if argument is variable), None)

    def of_operand(number: int) -> str | None:
        return _squashing(jaxpr, last.invars[number], of_argument)

    name = last.primitive.name
    if name in _CALLS:
        body = inner_jaxprs(last)[0]
        return _squashing(body, body.outvars[last.outvars.index(variable)], of_operand)
    if name in _KEEP_VALUES:
        return next(filter(None, map(of_operand, range(len(last.invars)))), None)
    numerator = makers.get(id(last.invars[0])) if name == "div" else None
    if numerator is not None and numerator.primitive.name == "exp":
        return "softmax"
    if name == "logistic":
        return "sigmoid"
    return None


def refuse_probabilities(task: Task, outputs: Callable[[], Any]) -> None:
    """Trace a module's `outputs`, and raise ValueError if they are probabilities that the task would squash again."""
    jaxpr = jax.make_jaxpr(outputs)().jaxpr
    floats = [variable for variable in jaxpr.outvars if is_float(variable.aval)]
    if not floats or not task.takes_logits:
        return
    last = _squashing(jaxpr, floats[0], lambda _: None)
    if last:
        raise ValueError(
            f"The model ends in a {last}, so it returns probabilities, but the task {task.name!r} takes logits. Leave "
            f"the {last} out; model.probabilities applies its own."
        )
