"""A built-in module as its class's name and its fields, from which any later fnets can make it again."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._artifacts._archive import dtype_named
from fnets._artifacts._trees import without_folders


def _built_in(name: str) -> type | None:
    from fnets import models

    found = getattr(models, name) if name in models.__all__ else None
    return found if isinstance(found, type) and dataclasses.is_dataclass(found) else None


def _write(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return without_folders(value)
    if value is None or isinstance(value, int | float | np.number | np.bool_):
        return value.item() if isinstance(value, np.generic) else value
    if type(value) in (list, tuple):
        return {type(value).__name__: [_write(item) for item in value]}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _write(item) for key, item in value.items()}}
    if dataclasses.is_dataclass(value) and type(value) is _built_in(type(value).__name__):
        fields = (field.name for field in dataclasses.fields(value) if field.init and field.name != "parent")
        return {"module": type(value).__name__, "fields": {name: _write(getattr(value, name)) for name in fields}}
    if isinstance(value, type | np.dtype):
        return {"dtype": dtype_named(np.dtype(value).name).name}
    raise ValueError(f"{type(value).__name__} is not data")


def recipe_of(module: Any) -> Any:
    """JSON for a built-in module. None for a user's own, a subclass included, or for one that holds code."""
    try:
        return _write(module)
    except ValueError:
        return None


def follow(recipe: Any) -> Any:
    """The module again. Raises ValueError or TypeError if this fnets has no such class or field."""
    if not isinstance(recipe, dict):
        return recipe
    if "module" in recipe:
        if (kind := _built_in(recipe["module"])) is None:
            raise ValueError(f"this fnets has no model called {recipe['module']!r}")
        return kind(**{name: follow(field) for name, field in recipe["fields"].items()})
    ((form, content),) = recipe.items()
    if form == "dict":
        return {key: follow(item) for key, item in content.items()}
    return dtype_named(content) if form == "dtype" else {"list": list, "tuple": tuple}[form](map(follow, content))


def evaluate_module(module: Any, params: Any, /, *arguments: Any, **named: Any) -> Any:
    """A Linen module's outputs in evaluation mode."""
    mode = {"train": False} if "train" in inspect.signature(module.__call__).parameters else {}
    return module.apply({"params": params}, *arguments, **named | mode)
