"""Reading the score function of `pair_reduce`: whether it mixes rows, how wide it is, and which sums are products."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Equation, Jaxpr, equations, is_float
from fnets.ops._kernels import Closure

_Sides = dict[int, frozenset[str]]  # For the identity of each variable, on which of "x" and "y" it depends.


def _combined_axes(equation: Equation) -> Sequence[int]:
    """The axes along which an equation combines the entries of its first operand."""
    name = equation.primitive.name
    if name.startswith(("reduce_", "arg")):
        return equation.params.get("axes", ())
    if name.startswith("cum"):
        return [equation.params["axis"]]
    if name == "dot_general":
        return equation.params["dimension_numbers"][0][0]
    return ()


def mixes_rows(f: Callable[[Any, Any], Any], tokens: tuple[Any, Any], score: Closure) -> bool:
    """Whether `f` sums floats over its rows, or pairs each row with the others. `score` is `f` on one pair of `tokens`.

    It is traced on a number of rows that is the size of nothing else.
    """
    variables = list(score.jaxpr.invars)
    for equation in equations(score.jaxpr):
        variables += equation.outvars
    sizes = {size for variable in variables for size in variable.aval.shape}
    count = next(count for count in itertools.count(3) if count not in sizes)
    rows = jax.tree.map(lambda token: jax.ShapeDtypeStruct((count, *token.shape), token.dtype), tokens)
    traced = jax.make_jaxpr(lambda rows: f(*rows))(rows)
    for equation in equations(traced.jaxpr):
        for axis in _combined_axes(equation):
            if is_float(equation.invars[0].aval) and equation.invars[0].aval.shape[axis] == count:
                return True
    return traced.out_avals[0].shape != (count, *score.jaxpr.outvars[0].aval.shape)


def _sides(score: Closure, x_count: int) -> _Sides:
    """`x_count` of the function's arguments belong to x, and the later ones to y."""
    arguments = score.jaxpr.invars[len(score.constants) :]
    sides = {id(variable): frozenset("x") for variable in arguments[:x_count]}
    sides |= {id(variable): frozenset("y") for variable in arguments[x_count:]}
    for equation in score.jaxpr.eqns:
        union = frozenset(side for variable in equation.invars for side in sides.get(id(variable), ()))
        sides |= {id(variable): union for variable in equation.outvars}
    return sides


def pair_width(score: Closure, x_count: int) -> int:
    """The size of the largest value that the function computes for each pair."""
    sides = _sides(score, x_count)
    width = 1
    for equation in score.jaxpr.eqns:
        for variable in equation.outvars:
            if sides[id(variable)] == {"x", "y"}:
                width = max(width, math.prod(variable.aval.shape))
    return width


def _dot_product(product: Equation, total: Equation, sides: _Sides) -> Equation:
    """One equation for the sum of a product."""
    summed = tuple(total.params["axes"])
    kept = tuple(axis for axis in range(product.outvars[0].aval.ndim) if axis not in summed)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = total.outvars[0].aval.dtype
        axes = ((summed, summed), (kept, kept))
        return jax.lax.dot_general(a, b, axes, precision=jax.lax.Precision.HIGHEST, preferred_element_type=dtype)

    # XLA rearranges the right operand, and a tile of x stays the same for many tiles of y.
    operands = sorted(product.invars, key=lambda variable: "x" in sides[id(variable)])
    (equation,) = jax.make_jaxpr(dot)(*(variable.aval for variable in operands)).eqns
    return equation.replace(invars=operands, outvars=total.outvars)


def _is_product_of_sides(equation: Equation, sides: _Sides) -> bool:
    if equation.primitive.name != "mul":
        return False
    a, b = equation.invars
    has_one_of_each = {sides.get(id(a)), sides.get(id(b))} == {frozenset("x"), frozenset("y")}
    return has_one_of_each and a.aval.shape == b.aval.shape and jnp.issubdtype(a.aval.dtype, jnp.floating)


def _sole_uses(jaxpr: Jaxpr) -> dict[int, Equation]:
    """For the identity of each variable that is read just once and is no result, the equation that reads it."""
    uses = collections.Counter(map(id, jaxpr.outvars))
    readers = {}
    for equation in jaxpr.eqns:
        for variable in equation.invars:
            uses[id(variable)] += 1
            readers[id(variable)] = equation
    return {identity: equation for identity, equation in readers.items() if uses[identity] == 1}


def with_dot_products(score: Closure, x_count: int) -> Closure:
    """The function, with a dot product for each `(a * b).sum(axes)` in which a comes from x and b from y.

    Over a tile of pairs that is a matrix product, where XLA would multiply and add one number at a time.
    """
    jaxpr: Jaxpr = score.jaxpr
    sides = _sides(score, x_count)
    sole_uses = _sole_uses(jaxpr)
    replacements: dict[int, Equation | None] = {}
    for product in jaxpr.eqns:
        if not _is_product_of_sides(product, sides):
            continue
        steps = [product]
        following = sole_uses.get(id(product.outvars[0]))
        is_short = product.outvars[0].aval.dtype.itemsize < 4  # JAX widens floats of 16 bits for a sum.
        if is_short and following and following.params.get("new_dtype") == jnp.float32:
            steps.append(following)
            following = sole_uses.get(id(following.outvars[0]))
        if following and following.primitive.name == "reduce_sum":
            replacements |= {id(step): None for step in steps}
            replacements[id(following)] = _dot_product(product, following, sides)
    kept = (replacements.get(id(equation), equation) for equation in jaxpr.eqns)
    return Closure(score.constants, jaxpr.replace(eqns=[equation for equation in kept if equation is not None]))
