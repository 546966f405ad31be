"""Finding probabilities in a trace, where logits are expected. A second softmax would flatten them in silence."""

from collections.abc import Callable
from typing import Any

import jax

from fnets._core.compat import Equation, Jaxpr, inner_jaxprs
from fnets._core.tracing import mark, note_of

_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2")
_KEEP_VALUES = ("select_n", "convert_element_type", "reshape", "squeeze", "copy", "name")
_LOGITS = "logits"

_OfArgument = Callable[[int], str | None]
"""What `squashing` says of a jaxpr's argument with this number."""


def _not_known(_number: int) -> None:
    return None


def _of_operands(jaxpr: Jaxpr, equation: Equation, of_argument: _OfArgument) -> _OfArgument:
    return lambda number: squashing(jaxpr, equation.invars[number], of_argument)


def squashing(jaxpr: Jaxpr, variable: Any, of_argument: _OfArgument = _not_known) -> str | None:
    """Whether a variable comes straight from a "softmax" or a "sigmoid"."""
    makers = {id(result): equation for equation in jaxpr.eqns for result in equation.outvars}
    last = makers.get(id(variable))
    if last is None:
        return next((of_argument(n) for n, argument in enumerate(jaxpr.invars) if argument is variable), None)
    of_operand = _of_operands(jaxpr, last, of_argument)
    name = last.primitive.name
    if name in _CALLS:
        body = inner_jaxprs(last)[0]
        return squashing(body, body.outvars[last.outvars.index(variable)], of_operand)
    if name in _KEEP_VALUES:
        return next(filter(None, map(of_operand, range(len(last.invars)))), None)
    if name == "div":
        numerator = makers.get(id(last.invars[0]))
        divisor = last.invars[1]
        is_temperature = not divisor.aval.shape and id(divisor) not in makers  # A sum would be computed here.
        if numerator is not None and numerator.primitive.name == "exp" and not is_temperature:
            return "softmax"
    if name == "logistic":
        return "sigmoid"
    return None


def as_logits(x: jax.Array) -> jax.Array:
    """`x`, marked in a trace as the input of a softmax."""
    return mark(x, _LOGITS)


def has_softmax_as_logits(jaxpr: Jaxpr, of_argument: _OfArgument = _not_known) -> bool:
    """Whether a value that `as_logits` marked comes straight from a softmax."""
    for equation in jaxpr.eqns:
        if note_of(equation) == _LOGITS and squashing(jaxpr, equation.invars[0], of_argument) == "softmax":
            return True
        of_operand: _OfArgument = _not_known
        if equation.primitive.name in _CALLS:
            of_operand = _of_operands(jaxpr, equation, of_argument)
        if any(has_softmax_as_logits(inner, of_operand) for inner in inner_jaxprs(equation)):
            return True
    return False
