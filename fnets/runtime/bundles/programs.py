"""Compiled programs in IREE's runtime, from flat arrays to flat arrays."""

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

WEIGHTS_SCOPE = "weights"
ENTRY = "run"
_MOST_THREADS = 4
_MOST_LANES = 16


class Shape(NamedTuple):
    """One compiled function, which takes up to `slots` examples with up to `capacity` tokens in all.

    Of a nested input it takes as many inner sequences as tokens, but in the second level only so many `words`, if set.
    """

    slots: int
    capacity: int
    words: int | None = None

    @property
    def name(self) -> str:
        return f"{self.slots}x{self.capacity}"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def iree_runtime() -> Any:
    """The module `iree.runtime`, without the hundreds of lines that it prints if its objects are alive at exit."""
    import iree.runtime

    iree.runtime._binding.disable_leak_checker()
    return iree.runtime


def _new_device(*, has_threads: bool) -> Any:
    runtime = iree_runtime()
    if not has_threads:
        return runtime.get_device("local-sync", cache=False)
    # By default IREE binds a thread to each core, and all processes would choose the same cores.
    runtime.flags.parse_flags(f"--task_topology_group_count={min(usable_cores(), _MOST_THREADS)}")
    return runtime.get_device("local-task", cache=False)


class Programs:
    """The bytecode of each shape over one archive of weights. A program is started at its first use.

    A call names a lane. Calls in one lane take turns, and each lane has its own instance of a program.

    Args:
        bytecodes: from the smallest shape.
        weights: IREE's archive of the parameters. It is mapped into memory, so processes share it.
        threaded: the shapes in which IREE shares each operation among threads. That pays only for large products in a
            program without loops, since the host waits for those threads at every trip round a loop.
    """

    def __init__(self, bytecodes: Mapping[Shape, bytes], weights: Path, threaded: Collection[Shape]) -> None:
        runtime = iree_runtime()
        self.shapes = list(bytecodes)
        self.lanes = min(usable_cores(), _MOST_LANES)
        self._bytecodes = bytecodes
        self._threaded = threaded if self.lanes > 1 else ()
        self._locks = [threading.Lock() for _ in range(self.lanes)]
        self._instance = runtime.VmInstance()
        self._weights = runtime.ParameterIndex()
        self._weights.load(str(weights))
        self._functions: dict[tuple[Shape, int], Any] = {}

    def _new_function(self, shape: Shape) -> Any:
        runtime = iree_runtime()
        instance = self._instance
        device = _new_device(has_threads=shape in self._threaded)
        weights = self._weights.create_provider(scope=WEIGHTS_SCOPE)
        program = runtime.VmModule.copy_buffer(instance, self._bytecodes[shape])
        modules = [
            runtime.create_io_parameters_module(instance, weights),
            runtime.create_hal_module(instance, device),
            program,
        ]
        context = runtime.VmContext(instance, modules=modules)
        return runtime.FunctionInvoker(context, device, program.lookup_function(ENTRY))

    def _function(self, shape: Shape, lane: int) -> Any:
        if (shape, lane) not in self._functions:
            self._functions[shape, lane] = self._new_function(shape)
        return self._functions[shape, lane]

    def start(self, shape: Shape, lane: int = 0) -> None:
        """Load the program, which lays out its weights for the processor."""
        with self._locks[lane]:
            self._function(shape, lane)

    def run(self, shape: Shape, arguments: Sequence[np.ndarray], lane: int = 0) -> list[np.ndarray]:
        with self._locks[lane]:
            return [np.array(result.to_host()) for result in self._function(shape, lane)(*arguments)]
