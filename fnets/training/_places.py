"""Which devices a run uses if the user has named none."""

from typing import Any

import jax

from fnets._core import Jaxpr, equations, inner_jaxprs
from fnets.ops import CPU_TOKENS_WORTH_SPLITTING


def _multiplies(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name == "dot_general" for equation in equations(jaxpr))


def _multiplies_in_a_loop(jaxpr: Jaxpr) -> bool:
    for equation in equations(jaxpr):
        is_loop = equation.primitive.name in ("while", "scan")
        if is_loop and any(_multiplies(body) for body in inner_jaxprs(equation)):
            return True
    return False


def fastest_places(places: list[Any], jaxpr: Jaxpr, batch_tokens: float) -> list[Any]:
    """All the devices, unless one is faster.

    On a CPU, XLA spreads a large matrix product over the cores by itself, so more devices only add an all-reduce. A
    loop of small products runs on one core, and gains from a device for each. The choice follows from the program and
    not from a timing, so the same seed gives the same run.
    """
    if places[0].platform != "cpu" or jax.process_count() > 1:
        return places
    if not _multiplies_in_a_loop(jaxpr):
        return places[:1]
    return places[: max(1, int(batch_tokens // CPU_TOKENS_WORTH_SPLITTING))]
