"""The processors for which a bundle's program can be compiled. On any other, its machine code would crash."""

import platform
from collections.abc import Sequence
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__ as _HAS_FEATURE

from fnets.runtime.messages import show, show_all

_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64", "arm64": "arm64"}


class Processor(NamedTuple):
    """`features` are in NumPy's spelling, and `llvm_name` is what the compiler calls it."""

    architecture: str
    features: tuple[str, ...]
    llvm_name: str


PROCESSORS = {
    "x86-64-v2": Processor("x86-64", ("SSE42", "POPCNT"), "x86-64-v2"),
    "x86-64-v3": Processor("x86-64", ("AVX2", "FMA3", "F16C"), "x86-64-v3"),
    "x86-64-v4": Processor("x86-64", ("AVX512_SKX",), "x86-64-v4"),
    "arm64": Processor("arm64", (), "generic"),
}
_DEFAULTS = ("x86-64-v3", "x86-64-v2", "arm64")  # Many machines in use lack the AVX-512 of x86-64-v4.


def processors_here() -> list[str]:
    """The names of the processors whose programs this machine runs, from the oldest."""
    architecture = _ARCHITECTURES.get(platform.machine().lower())
    return [
        name
        for name, processor in PROCESSORS.items()
        if processor.architecture == architecture and all(map(_HAS_FEATURE.get, processor.features))
    ]


def choose_processors(oldest: str | None, *, with_newest: bool) -> list[str]:
    """The processors to compile for, from the oldest. This machine must run their programs, to check them."""
    here = processors_here()
    if not here:
        raise ValueError(f"Bundles are for x86-64 and arm64, but this machine is {show(platform.machine())}.")
    if oldest is None:
        oldest = next(name for name in _DEFAULTS if name in here)
    if oldest not in here:
        raise ValueError(
            f"A bundle is checked where it is written, so cpu must be one that this machine runs: {show_all(here)}. "
            f"For {show(oldest)}, write it on such a machine."
        )
    if with_newest and oldest != here[-1]:
        return [oldest, here[-1]]
    return [oldest]


def best_processor(names: Sequence[str]) -> str:
    """The last of a bundle's processors whose programs this machine runs."""
    here = processors_here()
    runnable = [name for name in names if name in here]
    if runnable:
        return runnable[-1]
    if here and PROCESSORS[here[-1]].architecture == PROCESSORS[names[0]].architecture:
        remedy = f"Write it again with --cpu {here[-1]}"
    else:
        remedy = "Write it again on a machine like this one"
    raise ValueError(f"This bundle was compiled for {names[0]}, which this processor cannot run. {remedy}.")
