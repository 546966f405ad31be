"""Choosing the devices of a run."""

from typing import Any

import jax

from fnets._engine._places import get_places
from fnets.ops._tuning import CPU_TOKENS_WORTH_SPLITTING


def _multiplies_in_a_loop(jaxpr: Any, looping: bool = False) -> bool:
    for equation in jaxpr.eqns:
        if looping and equation.primitive.name == "dot_general":
            return True
        inner = (getattr(value, "jaxpr", value) for value in equation.params.values())
        inside = looping or equation.primitive.name in ("while", "scan")
        if any(_multiplies_in_a_loop(part, inside) for part in inner if hasattr(part, "eqns")):
            return True
    return False


def asked_places(devices: Any, platform: str | None) -> list[Any]:
    """The devices asked for, or all that there are. This starts JAX, so it comes before anything that computes."""
    return list(devices) if isinstance(devices, list | tuple) else get_places(devices, platform=platform)


def fastest_places(places: list[Any], jaxpr: Any, batch_tokens: float) -> list[Any]:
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
