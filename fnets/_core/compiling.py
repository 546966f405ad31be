"""Compiling a function only if the process has not compiled the same program before.

`jax.jit` knows a function by its identity, and each run of `fit` makes new functions. Here the key is the program that
a function lowers to, so a second run traces again and then takes over the first one's executable.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from fnets._core.compat import COMPILE_QUICKLY, program_arguments, supported_options

_MOST_KEPT = 24

_kept: dict[Hashable, Any] = {}  # The one that was used last comes last.
_lock = threading.Lock()


def _is_packed(x: Any) -> bool:
    """Whether it is an array with several entries in a byte, as of int4."""
    return isinstance(getattr(x, "dtype", None), np.dtype) and jax.dtypes.itemsize_bits(x.dtype) < 8


class SharedJit:
    """`jax.jit` for an outermost function, which runs on these `places` and is called with one shape at a time.

    It keeps JAX's settings of its first call, so whoever keeps one must keep it by `tracing_settings`.
    """

    def __init__(
        self, function: Callable[..., Any], places: Hashable, options: Mapping[str, object], **jit_options: Any
    ) -> None:
        self._trace = jax.jit(function, **jit_options).trace
        self._places = places
        self._options = supported_options(options)
        self._plain = jax.jit(function, compiler_options=self._options, **jit_options)
        self._executable: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._executable is not None:
            try:
                return self._executable(*arguments)
            except TypeError:  # The arguments have other shapes or types than last time.
                pass
        if any(map(_is_packed, jax.tree.leaves(arguments))):  # JAX's executables refuse the layout of these on a CPU.
            self._executable = self._plain
            return self._plain(*arguments)
        return self.compile(*arguments)(*arguments)

    def compile(self, *arguments: Any) -> Any:
        """The executable for arguments like these."""
        traced = self._trace(*arguments)
        lowered = traced.lower()
        text = lowered.as_text()
        taken = program_arguments(lowered)
        # The text does not say which function a callback calls, nor which jax.Ref the program reads.
        if "callback" in text or traced.jaxpr.effects or taken is None:
            self._executable = lowered.compile(self._options)
            return self._executable
        types = jax.tree.leaves((lowered.in_avals, lowered.out_info))
        program = hashlib.sha256(f"{text}{taken}{types}{self._options}".encode()).digest()
        key = (program, lowered.in_tree, lowered.out_tree, self._places)
        with _lock:
            executable = _kept.pop(key, None)
        if executable is None:
            executable = lowered.compile(self._options)
        self._executable = executable
        with _lock:
            _kept[key] = executable
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
        return executable


def jit_quickly(function: Callable[..., Any], options: Mapping[str, object] = COMPILE_QUICKLY) -> SharedJit:
    """For a function that runs once, on JAX's default device. The options apply on a CPU."""
    place = jax.config.jax_default_device or jax.local_devices()[0]  # type: ignore[attr-defined]
    platform = getattr(place, "platform", place)  # The setting may be a device, or the name of a platform.
    if platform != "cpu":
        options = {}
    return SharedJit(function, place, options)


def forget_compilations() -> None:
    """Drop the shared executables, which `jax.clear_caches` does not reach."""
    with _lock:
        _kept.clear()
