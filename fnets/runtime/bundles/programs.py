"""Compiled programs in IREE's runtime, from flat arrays to flat arrays."""

import contextlib
import queue
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime.resources import usable_cores

WEIGHTS_SCOPE = "weights"
ENTRY = "run"
_MOST_THREADS = 4
_MOST_AT_ONCE = 16


class Shape(NamedTuple):
    """The sizes of a compiled function: up to `slots` examples with up to `capacity` tokens in all.

    Of a nested input the function takes as many inner sequences as tokens. `words`, if set, limits the second level.
    """

    slots: int
    capacity: int
    words: int | None = None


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

    Each call needs an instance of its program to itself, so there are up to `at_once` instances for a shape.

    Args:
        bytecodes: from the smallest shape.
        weights: IREE's archive of the parameters. It is mapped into memory, so processes share it.
        threaded: the shapes in which IREE shares each operation among threads. That pays only for large products in a
            program without loops, since the host waits for those threads at every trip round a loop.
    """

    def __init__(self, bytecodes: Mapping[Shape, bytes], weights: Path, threaded: Collection[Shape]) -> None:
        runtime = iree_runtime()
        self.shapes = list(bytecodes)
        self.at_once = min(usable_cores(), _MOST_AT_ONCE)
        self._bytecodes = bytecodes
        self._threaded = threaded if self.at_once > 1 else ()
        self._instance = runtime.VmInstance()
        self._weights = runtime.ParameterIndex()
        self._weights.load(str(weights))
        self._starting = threading.Lock()
        self._idle: dict[Shape, queue.LifoQueue[Any]] = {shape: queue.LifoQueue() for shape in bytecodes}
        for shape, idle in self._idle.items():
            instances = 1 if shape in self._threaded else self.at_once
            for _ in range(instances):
                idle.put(None)  # It stands for an instance that has not been started.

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

    @contextlib.contextmanager
    def _borrowed(self, shape: Shape) -> Iterator[Any]:
        function = self._idle[shape].get()
        try:
            if function is None:
                with self._starting:
                    function = self._new_function(shape)
            yield function
        finally:
            self._idle[shape].put(function)

    def start(self) -> None:
        """Start an instance for each shape, which lays out its weights for the processor."""
        for shape in self.shapes:
            with self._borrowed(shape):
                pass

    def run(self, shape: Shape, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._borrowed(shape) as function:
            return [np.array(result.to_host()) for result in function(*arguments)]
