"""What a traced function's jaxpr says about how it can be run, and how its results can be compared."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnets._core import Jaxpr, equations, has_short_floats, is_float, unstable
from fnets._engine.gathering import sees_whole_batch

_RANDOM_PRIMITIVES = ("random_", "rng_", "threefry")
_KEY_PRIMITIVES = ("random_fold_in", "random_split")  # They make keys, from which nothing may be drawn.
_HARMLESS_EFFECTS = {"ReadEffect", "NamedAxisEffect"}  # Of reading a jax.Ref, and of an exchange between devices.


class Traits(NamedTuple):
    rounds_coarsely: bool
    has_side_effects: bool  # Such as a callback, which a second run would repeat.
    reads_refs: bool
    is_random: bool
    sees_whole_batch: bool
    constants: frozenset[float]


def _constants(jaxpr: Jaxpr) -> Iterator[float]:
    """The Python numbers that enter the arithmetic of floats, as a batch's size does if a loss divides by it."""
    for equation in equations(jaxpr):
        literals = [x for x in equation.invars if isinstance(x, unstable.Literal) and not np.ndim(x.val)]
        makes_floats = equation.primitive.name in ("convert_element_type", "jit") and any(
            is_float(result.aval) for result in equation.outvars
        )
        for literal in literals:
            if is_float(literal.aval) or (makes_floats and np.asarray(literal.val).dtype.kind in "iu"):
                yield float(literal.val)


def traits_of(jaxpr: Jaxpr, platform: str = "cpu") -> Traits:
    effects = {type(effect).__name__ for effect in jaxpr.effects}
    primitives = {equation.primitive.name for equation in equations(jaxpr)}
    return Traits(
        rounds_coarsely=platform != "cpu" or has_short_floats(jaxpr),
        has_side_effects=bool(effects - _HARMLESS_EFFECTS),
        reads_refs=any(isinstance(constant.aval, unstable.AbstractRef) for constant in jaxpr.constvars),
        is_random=any(name.startswith(_RANDOM_PRIMITIVES) for name in primitives.difference(_KEY_PRIMITIVES)),
        sees_whole_batch=sees_whole_batch(jaxpr),
        constants=frozenset(filter(np.isfinite, _constants(jaxpr))),
    )
