"""Calling a Linen module and reading its fields, for training and for artifacts alike. It needs no import of Flax."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# The names that modules give to their flag, and its value in training.
_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "is_train": True, "deterministic": False}


def is_module(x: object) -> bool:
    return hasattr(x, "init") and hasattr(x, "apply")


def in_mode(module: Any, *, train: bool) -> tuple[Any, dict[str, bool]]:
    """The module with its flags set that are fields, and its flags that are arguments."""
    flags = {name: train == in_training for name, in_training in _TRAINING_FLAGS.items()}
    takes = inspect.signature(module.__call__).parameters if callable(module) else {}
    fields = {name: flag for name, flag in flags.items() if isinstance(getattr(module, name, None), bool)}
    return module.clone(**fields) if fields else module, {name: flags[name] for name in flags if name in takes}


def evaluate_module(module: Any, params: Any, /, *arguments: Any, **named: Any) -> Any:
    """The outputs of a module in evaluation mode, or of a function of the parameters and the inputs."""
    if not is_module(module):
        return module(params, *arguments, **named)
    module, flags = in_mode(module, train=False)
    return module.apply({"params": params}, *arguments, **named | flags)


def fill_fields(module: Any, **sizes: Any) -> Any:
    """The module with those of these fields filled in that it has, and has left None."""
    missing = {name: size for name, size in sizes.items() if getattr(module, name, 0) is None}
    return module.clone(**missing) if missing else module


def fields_of(module: Any, chosen: Callable[[dataclasses.Field], bool] = lambda _: True) -> dict[str, Any]:
    """The fields of a module and of those that it holds, by dotted name, as JSON. Code is known by its name."""
    found = {}
    for field in dataclasses.fields(module) if dataclasses.is_dataclass(module) else ():
        if field.init and field.name not in ("parent", "name") and chosen(field):
            value = getattr(module, field.name)
            found[field.name] = json.loads(json.dumps(value, default=_as_json))
            if hasattr(value, "apply"):
                found |= {f"{field.name}.{name}": inner for name, inner in fields_of(value, chosen).items()}
    return found


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.item() if isinstance(value, np.generic) else getattr(value, "__name__", type(value).__name__)


def offers(owner: Any, name: str) -> bool:
    return callable(getattr(owner, name, None))


def offer(owner: Any, name: str, **available: Any) -> Any:
    """The result of an optional method, which gets the arguments that it names. None without it."""
    if not offers(owner, name):
        return None
    method = getattr(owner, name)
    declared = inspect.signature(method).parameters
    for key, argument in declared.items():
        is_single = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_single and key not in available and argument.default is argument.empty:
            raise TypeError(
                f"The method '{name}' takes '{key}', but fit passes arguments by name, and has only "
                f"{', '.join(available)}. Rename it."
            )
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in declared.values())
    return method(**{key: value for key, value in available.items() if takes_all or key in declared})
