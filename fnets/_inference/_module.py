"""Running a Linen module and filling in its fields, for training and for artifacts alike."""

import inspect
from collections.abc import Mapping
from typing import Any

SIZES = ("vocab_size", "classes")  # The fields that `fit` fills in.


def train_flag(module: Any, train: bool) -> dict[str, bool]:
    return {"train": train} if callable(module) and "train" in inspect.signature(module.__call__).parameters else {}


def evaluate_module(module: Any, params: Any, /, *arguments: Any, **named: Any) -> Any:
    """The module's outputs in evaluation mode."""
    return module.apply({"params": params}, *arguments, **named | train_flag(module, False))


def fill_fields(module: Any, sizes: Mapping[str, int | None]) -> Any:
    """The module with those of these fields filled in that it has, and has left None."""
    missing = {name: size for name, size in sizes.items() if getattr(module, name, 0) is None}
    return module.clone(**missing) if missing else module
