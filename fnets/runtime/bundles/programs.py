"""Compiled programs in IREE's runtime, from flat arrays to flat arrays."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

WEIGHTS_SCOPE = "weights"
ENTRY = "run"


class Shape(NamedTuple):
    """One compiled function, which takes up to `slots` examples with up to `capacity` tokens in all."""

    slots: int
    capacity: int

    @property
    def name(self) -> str:
        return f"{self.slots}x{self.capacity}"


class Programs:
    """The bytecode of each shape, started at its first use, over one archive of weights. Threads take turns."""

    def __init__(self, bytecodes: Mapping[Shape, bytes], weights: Path) -> None:
        import os

        import iree.runtime

        instance = iree.runtime.VmInstance()
        device = iree.runtime.get_device(os.environ.get("DRV", "local-sync"), cache=False)
        index = iree.runtime.ParameterIndex()
        index.load(str(weights))
        self._bytecodes = bytecodes
        self._lock = threading.Lock()
        # IREE prints hundreds of lines if any of its objects is still alive when Python ends.
        self._objects: dict[Shape | str, Any] = {"instance": instance, "device": device, "weights": index}
        weakref.finalize(self, self._objects.clear)

    def _started(self, shape: Shape) -> Any:
        import iree.runtime

        instance = self._objects["instance"]
        device = self._objects["device"]
        weights = self._objects["weights"].create_provider(scope=WEIGHTS_SCOPE)
        program = iree.runtime.VmModule.copy_buffer(instance, self._bytecodes[shape])
        modules = [
            iree.runtime.create_io_parameters_module(instance, weights),
            iree.runtime.create_hal_module(instance, device),
            program,
        ]
        context = iree.runtime.VmContext(instance, modules=modules)
        return iree.runtime.FunctionInvoker(context, device, program.lookup_function(ENTRY))

    def start(self, shape: Shape) -> None:
        """Load the program, which lays out its weights for the processor."""
        if shape not in self._objects:
            with self._lock:
                if shape not in self._objects:
                    self._objects[shape] = self._started(shape)

    def run(self, shape: Shape, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.start(shape)
        with self._lock:
            return [np.array(result.to_host()) for result in self._objects[shape](*arguments)]
