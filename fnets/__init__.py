"""Models over variable-length sequences in JAX, with no padding and no masks."""

import importlib
from typing import TYPE_CHECKING, Any

from fnets._version import __version__

if TYPE_CHECKING:
    from fnets import (
        concurrency,
        data,
        export,
        fitting,
        inference,
        inputs,
        layers,
        metrics,
        models,
        ops,
        optimizers,
        parallel,
        plots,
        recipes,
        runtime,
        tasks,
        training,
    )
    from fnets._core import Ragged
    from fnets.data import read
    from fnets.export import load, save
    from fnets.fitting import evaluate, fit
    from fnets.inference import Model, pretrained
    from fnets.parallel import backward, parallel_do
    from fnets.training import Trainer

__all__ = [
    "Model",
    "Ragged",
    "Trainer",
    "__version__",
    "backward",
    "concurrency",
    "data",
    "evaluate",
    "export",
    "fit",
    "fitting",
    "inference",
    "inputs",
    "layers",
    "load",
    "metrics",
    "models",
    "ops",
    "optimizers",
    "parallel",
    "parallel_do",
    "plots",
    "pretrained",
    "read",
    "recipes",
    "runtime",
    "save",
    "tasks",
    "training",
]

# Names are imported at first use, so that `fnets --help` need not wait for JAX.
_HOMES = {
    "Model": "inference",
    "Ragged": "_core",
    "Trainer": "training",
    "backward": "parallel",
    "evaluate": "fitting",
    "fit": "fitting",
    "load": "export",
    "parallel_do": "parallel",
    "pretrained": "inference",
    "read": "data",
    "save": "export",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"fnets.{_HOMES[name]}"), name)
        if name in (*__all__, "sklearn"):  # That one needs an extra, so `import *` leaves it out.
            return importlib.import_module(f"fnets.{name}")
        raise AttributeError(f"module 'fnets' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
