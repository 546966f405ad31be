"""The names of JAX and the options of XLA that may change between versions.

Each is looked up when it is used, so that its loss breaks only the feature that needs it.
"""

import functools
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax


class MissingInJax(AttributeError):
    """This version of JAX lacks a name that a feature needs."""


class _Unstable:
    """JAX's names that have no promise of stability, as attributes."""

    _HOMES: ClassVar[dict[str, str]] = {
        "jax.core": "Tracer eval_context eval_jaxpr max_dim min_dim",
        "jax.custom_derivatives": "SymbolicZero",
        "jax.experimental": "io_callback multihost_utils",
        "jax.extend.core": "ClosedJaxpr Literal Primitive find_top_trace get_opaque_trace_state jaxprs_in_params "
        "set_current_trace",
        "jax.extend.mlir": "deserialize_portable_artifact refine_polymorphic_shapes serialize_portable_artifact",
        "jax.interpreters": "ad batching mlir partial_eval",
        "jax.ref": "AbstractRef",
        "jaxlib.mlir": "ir passmanager",
        "jaxlib.mlir.dialects": "stablehlo",
    }

    def __getattr__(self, name: str) -> Any:
        for home, names in self._HOMES.items():
            if name in names.split():
                module = __import__(home, fromlist=[name])
                if not hasattr(module, name):
                    raise MissingInJax(f"JAX {jax.__version__} has no {home}.{name}, which this needs. Upgrade fnets.")
                value = getattr(module, name)
                setattr(self, name, value)
                return value
        raise AttributeError(name)


unstable = _Unstable()

Jaxpr = Any
Equation = Any

# XLA sets LLVM up anew for each part of a program that it compiles in parallel, and by default makes 32.
COMPILE_FULLY: dict[str, object] = {"xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32)}
# These take half the time to compile on a CPU. Only long runs of exp, erf and the like get slower.
COMPILE_LIGHTLY = COMPILE_FULLY | {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
}
# For a function that runs once, on little data. These take about a quarter of the time to compile.
COMPILE_QUICKLY = COMPILE_LIGHTLY | {"xla_backend_optimization_level": 0}
# With no core to spare, handing kernels or parts of them to other threads only makes the devices wait for each other.
RUN_ON_ONE_CORE = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# XLA aborts the process when one CPU device waits 60 s for another, which a long text or a busy machine can cause.
_COLLECTIVE_TIMEOUTS = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 1800,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
}
_NEWEST_KNOWN_TO_HAVE_THE_TIMEOUTS = (0, 12, 2)


@functools.cache
def _are_supported(*options: tuple[str, object]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(dict(options))  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError:
        return False
    return True


def supported_options(options: Mapping[str, object]) -> dict[str, Any]:
    """The compiler options among `options` that this XLA has, and that the user's XLA_FLAGS leave open.

    To ask costs a compilation, so the first question is about all options at once.
    """
    chosen = set(re.findall(r"--(\w+)", xla_flags()))
    options = {name: value for name, value in options.items() if name not in chosen}
    if not options or _are_supported(*sorted({**options, **COMPILE_QUICKLY, **RUN_ON_ONE_CORE}.items())):
        return options
    return {name: value for name, value in options.items() if _are_supported((name, value))}


def program_arguments(lowered: Any) -> list[int] | None:
    """Which of a function's arguments its program takes. None if it takes constants too, or if JAX does not tell.

    With `keep_unused` it would take all, but jax 0.12 then never frees the executable.
    """
    lowering = getattr(lowered, "_lowering", None)
    kept = getattr(lowering, "compile_args", {}).get("kept_var_idx")
    if kept is None or getattr(lowering, "const_args", True):
        return None
    return sorted(kept)


def _xla_knows(flags: str) -> bool:
    """XLA aborts on a flag that it does not know, so one newer than those tested is asked in a subprocess."""
    if jax.__version_info__ <= _NEWEST_KNOWN_TO_HAVE_THE_TIMEOUTS:
        return True
    command = [sys.executable, "-c", "import jaxlib.xla_client as xla; xla.CompileOptions()"]
    return subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True).returncode == 0


def xla_flags() -> str:
    """The user's XLA_FLAGS, which may also be the name of a file that holds them."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if os.path.isfile(flags):
        return Path(flags).read_text()
    return flags


def extend_collective_timeouts() -> None:
    """Add the longer timeouts to XLA_FLAGS, unless the user has set them. XLA reads its flags when it starts."""
    flags = xla_flags()
    added = " ".join(f"--{name}={seconds}" for name, seconds in _COLLECTIVE_TIMEOUTS.items() if name not in flags)
    if added and _xla_knows(added):
        os.environ["XLA_FLAGS"] = f"{flags} {added}".strip()


def backend_has_started() -> bool:
    """Whether JAX has computed in this process, or has listed its devices. False if this JAX does not tell."""
    try:
        return bool(importlib.import_module("jax._src.xla_bridge").backends_are_initialized())
    except (ImportError, AttributeError):
        return False


def share_a_trace(a: Any, b: Any) -> bool:
    return getattr(a, "_trace", None) is getattr(b, "_trace", None)


def trace_state() -> object:
    """A value that is equal only within the same trace."""
    return unstable.get_opaque_trace_state()


@functools.cache
def _trace_context() -> Callable[[], Hashable]:
    return importlib.import_module("jax._src.config").trace_context


def tracing_settings() -> Hashable:
    """The settings that change what a function traces to, such as x64, the precision of products and promotion.

    They are those by which `jax.jit` keys its cache, and the default kind of random key, which it leaves out.
    """
    return _trace_context()(), jax.config.jax_default_prng_impl  # type: ignore[attr-defined]


@functools.cache
def check_primitive() -> Any:
    """An identity that marks a check's row of integers.

    `vmap` puts its axis first, so the row stays the last axis. Its result is never used, but JAX keeps it when it
    prunes a function for `grad`. XLA drops it.
    """
    primitive = unstable.Primitive("fnets_check")

    def batch(_: object, operands: Any, axes: Any, *, check: Hashable) -> tuple[Any, int | None]:
        if axes[0] is None:
            return primitive.bind(operands[0], check=check), None
        return primitive.bind(jax.numpy.moveaxis(operands[0], axes[0], 0), check=check), 0

    primitive.def_impl(lambda row, *, check: row)
    primitive.def_abstract_eval(lambda row, *, check: row)
    batchers = getattr(unstable.batching, "fancy_primitive_batchers", {})  # Without that name, only vmap fails.
    batchers[primitive] = batch
    unstable.partial_eval.dce_rules[primitive] = lambda *arguments: ([True], arguments[-1])  # The last is the equation.
    unstable.mlir.register_lowering(primitive, lambda _, row, *, check: [row])
    return primitive


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    """The bodies of a `jit`, a loop or another equation that calls a function."""
    return list(unstable.jaxprs_in_params(equation.params))


def scan_sizes(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many of the following ones are its carry."""
    if "ft_in" in equation.params:
        constants, carry, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carry)
    return equation.params["num_consts"], equation.params["num_carry"]


def varying_axes(*trees: Any) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which any of these arrays differs between devices. Elsewhere, none."""
    tracers = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, unstable.Tracer))
    return frozenset(axis for tracer in tracers for axis in jax.typeof(tracer).mat.varying)


def vary(tree: Any, *others: Any) -> Any:
    """The arrays of `tree`, each typed as varying wherever any of them or of `others` does.

    Inside `shard_map` a loop's carry must keep its type, and a gradient must have that of its variable. The cast's own
    gradient is a sum over devices, so it belongs outside any loop whose trip count differs between them.
    """
    axes = varying_axes(tree, others)

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        if missing:
            return jax.lax.pcast(x, missing, to="varying")
        return x

    return jax.tree.map(cast, tree)


def _was_traced_in(equation: Equation, function: str) -> bool:
    traceback = equation.source_info.traceback
    return traceback is not None and any(code.co_qualname == function for code in traceback.raw_frames()[0])


def creates_linen_parameter(equation: Equation) -> bool:
    """Whether the equation was traced while Flax gave a parameter its first value."""
    return _was_traced_in(equation, "Scope.param")


def makes_linen_key(equation: Equation) -> bool:
    """Whether the equation derives the key that Flax's `make_rng` returns from the key of its stream."""
    return equation.primitive.name == "random_fold_in" and _was_traced_in(equation, "Scope.make_rng")
