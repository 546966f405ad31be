"""A bounded store of compiled functions that threads can share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from fnets._engine._quick import quick_options
from fnets._inference._checks import Check
from fnets.ops._tuning import tuned_for

MOST_SHAPES = 24


def jit_for(place: Any, function: Callable[..., Any], *, quickly: bool = False) -> Any:
    def run(*arguments: Any) -> Any:
        with tuned_for(place.platform):
            return function(*arguments)

    return jax.jit(run, compiler_options=quick_options() if quickly and place.platform == "cpu" else None)


class Compiled:
    """A function for one shape, and what tracing it has found out. Of the first callers, only one compiles."""

    function: Callable[..., Any]
    checks: list[Check]
    outputs: Any  # How the result's arrays nest.

    def __init__(self) -> None:
        self._ready, self._lock = False, threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if not self._ready:
            with self._lock:
                result = self.function(*arguments)
                self._ready = True
                return result
        return self.function(*arguments)


class Shelf:
    """The `MOST_SHAPES` functions that were used last. JAX frees a program when its function goes."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[Any], Compiled]) -> Compiled:
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key) if key in self._entries else build(key)
            if len(self._entries) > MOST_SHAPES:
                del self._entries[next(iter(self._entries))]
            return entry

    def __len__(self) -> int:
        return len(self._entries)
