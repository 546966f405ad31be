"""Compiling a function that will run once, on little data. On a CPU these options take about a quarter of the time."""

import functools
from collections.abc import Callable
from typing import Any

import jax


@functools.cache
def quick_options() -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    older_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(older_emitters)
    except jax.errors.JaxRuntimeError:  # Not every XLA has them.
        return options
    return older_emitters


def jit_quickly(function: Callable[..., Any]) -> Any:
    """`jax.jit`, for an outermost function on JAX's default device."""
    return jax.jit(function, compiler_options=quick_options() if jax.default_backend() == "cpu" else None)
