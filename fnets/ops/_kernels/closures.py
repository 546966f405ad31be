"""A function of the user's own as an operand of a kernel, so that what it closes over gets gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Jaxpr, creates_linen_parameter, equations, is_float, unstable, vary, varying_axes, widen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A traced function with one result. As a pytree it holds the arrays that the function closes over.

    Floats are held in at least 32 bits, so that their gradients add up in as many.
    """

    constants: tuple[Any, ...]
    jaxpr: Jaxpr = dataclasses.field(metadata={"static": True})  # It takes the constants, and then the arguments.

    def __call__(self, *arguments: Any) -> jax.Array:
        pairs = zip((*self.constants, *jax.tree.leaves(vary(arguments))), self.jaxpr.invars, strict=True)
        narrowed = [x.astype(variable.aval.dtype) if is_float(x) else x for x, variable in pairs]
        (result,) = unstable.eval_jaxpr(self.jaxpr, (), *narrowed)
        return jnp.asarray(result)


def pull_back(function: Callable[[Any], Any], point: Any, cotangents: Any) -> Any:
    """A vector-Jacobian product in which an integer stands for its own gradient."""
    outputs, pull = jax.vjp(function, point)

    def cotangent_of(output: jax.Array, given: jax.Array) -> Any:
        if is_float(output):
            return given
        return jnp.zeros(output.shape, jax.dtypes.float0)

    (gradients,) = pull(jax.tree.map(cotangent_of, outputs, cotangents))
    return jax.tree.map(lambda value, d: d if is_float(value) else value, point, gradients)


def add_gradients(totals: Any, parts: Any) -> Any:
    """The sum of two pytrees of gradients. An integer stays as it is."""
    return jax.tree.map(lambda total, part: total + part if is_float(total) else total, totals, parts)


def _refuse_unsuitable(traced: Jaxpr, what: str) -> None:
    if any(map(creates_linen_parameter, traced.eqns)):
        raise ValueError(
            f"{what} uses a Flax layer for the first time, and parameters cannot be created there. Build the layer "
            "outside, and call it once before."
        )
    if any(equation.primitive.name.startswith("random_") for equation in equations(traced)):
        raise ValueError(
            f"{what} draws random numbers, which would be the same for every pair of tokens. Apply dropout or noise "
            "to the tokens, outside the function."
        )


def _with_constant_work_done(traced: Jaxpr) -> Closure:
    """Run the equations that need no argument now. Their results become the constants."""
    jaxpr = traced.jaxpr
    is_inner = set(map(id, jaxpr.invars))
    inner = []
    outer = []
    for equation in jaxpr.eqns:
        if equation.effects or any(id(x) in is_inner for x in equation.invars):
            inner.append(equation)
            is_inner.update(map(id, equation.outvars))
        else:
            outer.append(equation)
    read = [*(x for equation in inner for x in equation.invars), *jaxpr.outvars]
    needed = {id(x): x for x in read if id(x) not in is_inner and not isinstance(x, unstable.Literal)}
    variables = list(needed.values())
    constants = unstable.eval_jaxpr(jaxpr.replace(invars=[], eqns=outer, outvars=variables), traced.consts)
    of_arguments = jaxpr.replace(constvars=[], invars=[*variables, *jaxpr.invars], eqns=inner)
    return Closure(tuple(map(widen, constants)), of_arguments)


def trace_closure(function: Callable[..., jax.Array], arguments: tuple[Any, ...], others: Any, what: str) -> Closure:
    """`function`, for arguments like these. `what` names it in errors.

    Inside `shard_map`, the arguments vary wherever any of them, `others` or what the function closes over do. JAX then
    casts each shared parameter, and the gradient of that cast is a sum over devices, which must not lie in a loop whose
    trip count differs between them. With `jit` off, the casts are among the equations that need no argument.
    """
    arguments = vary(arguments, others)
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda arguments: vary(function(*arguments), arguments))(arguments)
    _refuse_unsuitable(traced, what)
    axes = varying_axes(arguments)
    if varying_axes(traced.consts) - axes:
        return trace_closure(function, arguments, traced.consts, what)
    closure = _with_constant_work_done(traced)
    if any(is_float(constant) and axes - varying_axes(constant) for constant in closure.constants):
        raise ValueError(
            f"{what} passes an array that all devices of this shard_map share to a loop or to a function with its own "
            "derivative. Cast that array first, with jax.lax.pcast(array, axis_name, to='varying')."
        )
    return closure
