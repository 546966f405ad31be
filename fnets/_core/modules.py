"""Calling a net and reading its fields. A net has Linen's `init`, `apply` and `clone`. This imports no Flax."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

# The names that modules give to their flag, and its value in training.
_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "is_train": True, "deterministic": False}


def is_module(x: object) -> bool:
    return hasattr(x, "init") and hasattr(x, "apply")


def call_signature(module: Any) -> inspect.Signature:
    """The signature of the call that takes the module's inputs and flags."""
    return inspect.signature(module.__call__ if callable(module) else module.apply)


def in_mode(module: Any, *, train: bool) -> tuple[Any, dict[str, bool]]:
    """Put a module into training or evaluation mode.

    Returns:
        The module, in which any flag that is a field has been set; and the flags that its call takes as arguments.
    """
    flags = mode_flags(train)
    takes = call_signature(module).parameters
    fields = {name: flag for name, flag in flags.items() if isinstance(getattr(module, name, None), bool)}
    arguments = {name: flag for name, flag in flags.items() if name in takes}
    if fields:
        module = module.clone(**fields)
    return module, arguments


def mode_flags(train: bool) -> dict[str, bool]:
    """Each name that modules give to their flag, with its value in training or in evaluation."""
    return {name: train == in_training for name, in_training in _TRAINING_FLAGS.items()}


def train_module(module: Any, params: Any, key: jax.Array, /, *arguments: Any) -> Any:
    """The outputs of a module in training mode. Linen draws from "params" for any stream that it was not given."""
    module, flags = in_mode(module, train=True)
    streams = {"dropout": key, "params": jax.random.fold_in(key, 1)}
    return module.apply({"params": params}, *arguments, rngs=streams, **flags)


def evaluate_module(module: Any, params: Any, /, *arguments: Any, **named: Any) -> Any:
    """The outputs of a module in evaluation mode, or of a function of the parameters and the inputs."""
    if not is_module(module):
        return module(params, *arguments, **named)
    module, flags = in_mode(module, train=False)
    return module.apply({"params": params}, *arguments, **named | flags)


def fill_fields(module: Any, **sizes: Any) -> Any:
    """The module with these `sizes` in the fields that it has left None. A size that it has no field for is skipped."""
    missing = {name: size for name, size in sizes.items() if getattr(module, name, 0) is None}
    if missing:
        return module.clone(**missing)
    return module


def fields_of(module: Any, chosen: Callable[[dataclasses.Field], bool] = lambda _: True) -> dict[str, Any]:
    """The fields of a module and of its submodules, by dotted name, as JSON. Code is known by its name."""
    if not dataclasses.is_dataclass(module):
        return {}
    found = {}
    for field in dataclasses.fields(module):
        if field.init and field.name not in ("parent", "name") and chosen(field):
            value = getattr(module, field.name)
            found[field.name] = json.loads(json.dumps(value, default=_as_json))
            if hasattr(value, "apply"):
                found |= {f"{field.name}.{name}": inner for name, inner in fields_of(value, chosen).items()}
    return found


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    return getattr(value, "__name__", type(value).__name__)
