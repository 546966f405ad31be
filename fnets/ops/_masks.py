"""A new dropout mask at each step of a loop whose body is traced once.

A key that the body closes over is the same at every step. The traced body therefore gets one more argument, the number
of the step, which is folded into each such key just before dropout or Flax's `make_rng` uses it. Two kinds of draw stay
as they are: one whose key comes from the body's arguments, since the user then decides when it changes, and any other
draw from a fixed key, such as a random projection.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Equation, Jaxpr, equations, inner_jaxprs, is_key, makes_linen_key, unstable, vary
from fnets.ops._kernels import MASK_DRAWN

Variable = Any


def _draws(equation: Equation) -> bool:
    """Whether its first operand is a key that must change. JAX's `bernoulli` has the same name as fnets' mask."""
    return equation.params.get("name") == MASK_DRAWN or makes_linen_key(equation)


def draws_masks(traced: Jaxpr) -> bool:
    return any(map(_draws, equations(traced)))


def _can_be_key(variable: Variable) -> bool:
    like = variable.aval
    is_key_data = like.dtype == jnp.uint32 and like.shape[-1:] == (2,)
    return is_key_data or jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


def _operands_behind(equation: Equation, body: Jaxpr, variables: Sequence[Variable]) -> list[Variable]:
    """The operands of a call or a loop that these variables of its body depend on. The last ones are the body's."""
    needed = _ancestors(body, variables)
    pairs = zip(reversed(equation.invars), reversed(body.invars), strict=False)
    return [operand for operand, argument in pairs if id(argument) in needed]


def _ancestors(jaxpr: Jaxpr, variables: Sequence[Variable]) -> set[int]:
    """The identities of these variables, and of all that they are computed from."""
    needed = set(map(id, variables))
    for equation in reversed(jaxpr.eqns):
        results = [number for number, result in enumerate(equation.outvars) if id(result) in needed]
        if results and equation.primitive.name == "jit":
            (body,) = inner_jaxprs(equation)
            needed.update(map(id, _operands_behind(equation, body, [body.outvars[number] for number in results])))
        elif results:
            needed.update(map(id, equation.invars))
    return needed


def _sources_of_keys(equation: Equation) -> Iterator[list[Variable]]:
    """For each draw that an equation makes or holds, the equation's operands from which its key comes."""
    if _draws(equation):
        yield equation.invars[:1]
        return
    for body in inner_jaxprs(equation):
        for inner in body.eqns:
            for sources in _sources_of_keys(inner):
                yield _operands_behind(equation, body, sources)


def _fixed_keys(jaxpr: Jaxpr, equation: Equation, who: str) -> list[Variable]:
    """The operands of an equation that are keys for a mask, and the same at every step."""
    arguments = set(map(id, jaxpr.invars))
    found = {}
    for sources in _sources_of_keys(equation):
        if _ancestors(jaxpr, sources) & arguments:
            continue
        keys = list(filter(_can_be_key, sources))
        if not keys:
            raise ValueError(
                f"{who}: a function inside the loop draws a dropout mask from a key of its own, so every step would "
                "get the same mask. Pass the key to that function as an argument."
            )
        found.update({id(key): key for key in keys})
    return list(found.values())


@jax.jit
def _folded(keys: jax.Array, step: jax.Array) -> jax.Array:
    if not is_key(keys):
        return jax.random.key_data(_folded(jax.random.wrap_key_data(keys), step))
    return jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), step).reshape(keys.shape)


def _folding(key: Variable, step: Variable, who: str) -> Equation:
    """An equation that folds the step's number into this key."""
    (equation,) = jax.make_jaxpr(lambda key, step: _folded(key, step))(key.aval, step.aval).eqns
    if equation.outvars[0].aval != key.aval:
        raise ValueError(
            f"{who}: under this shard_map, a dropout key is the same on all devices, and their masks would be too. "
            "Give each device its own, with jax.random.fold_in(key, jax.lax.axis_index(name))."
        )
    return equation.replace(invars=[key, step])


def with_new_masks(traced: Jaxpr, others: Any, who: str) -> Jaxpr | None:
    """The body, with an int32 as its last argument that changes every mask from a fixed key. None if it has none.

    Inside `shard_map`, that number varies wherever `others` do.
    """
    jaxpr = traced.jaxpr
    fixed = [_fixed_keys(jaxpr, equation, who) for equation in jaxpr.eqns]
    if not any(fixed):
        return None
    (step,) = jax.make_jaxpr(lambda step: step)(vary(jnp.int32(0), others)).jaxpr.invars
    changed = []
    for equation, keys in zip(jaxpr.eqns, fixed, strict=True):
        foldings = {id(key): _folding(key, step, who) for key in keys}
        operands = [foldings[id(x)].outvars[0] if id(x) in foldings else x for x in equation.invars]
        changed += [*foldings.values(), equation.replace(invars=operands)]
    return unstable.ClosedJaxpr(jaxpr.replace(invars=[*jaxpr.invars, step], eqns=changed), traced.consts)


def refuse_batched_generators(traced: Jaxpr, who: str) -> None:
    """Under vmap, JAX's "rbg" generators draw for all rows from the first row's key."""
    for equation in equations(traced):
        if equation.primitive.name == "random_bits" and "rbg" in str(equation.invars[0].aval.dtype):
            raise ValueError(
                f"{who}: with an 'rbg' key, JAX's draws in a cell would differ between the forward and the backward "
                "pass. Use fnets' dropout, or a key from jax.random.key(seed, impl='threefry2x32')."
            )
