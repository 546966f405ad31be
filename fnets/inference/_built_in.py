"""A built-in module as JSON, from which `load` builds it again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import plain_json, without_folders

BUILD_ERRORS = (ValueError, TypeError, LookupError, AttributeError)


def _built_in(name: str) -> type | None:
    from fnets import models

    if name not in models.__all__:
        return None
    found = getattr(models, name)
    if isinstance(found, type) and dataclasses.is_dataclass(found):
        return found
    return None


def _scalar(value: Any) -> Any:
    if isinstance(value, Mapping):  # The sizes of several inputs.
        return plain_json(value)
    if isinstance(value, str | os.PathLike):
        return without_folders(value)
    if isinstance(value, np.generic):
        return value.item()
    return value


def describe_module(module: Any) -> dict[str, Any] | None:
    """JSON for a built-in module. None for a user's own, a subclass included, or if a field is no scalar."""
    name = type(module).__name__
    kind = _built_in(name)
    if kind is not type(module):
        return None
    fields = {
        field.name: _scalar(getattr(module, field.name))
        for field in dataclasses.fields(kind)
        if field.name not in ("parent", "name")
    }
    is_plain = all(isinstance(value, str | int | float | dict | tuple | None) for value in fields.values())
    if not is_plain:
        return None
    return {"class": name, "fields": fields}


def build_module(description: dict[str, Any] | None) -> Any:
    """The module again. Raises one of `BUILD_ERRORS` if this fnets has no such class or field."""
    if not description:
        raise ValueError("its module is not one of fnets.models")
    kind = _built_in(description["class"])
    if kind is None:
        raise ValueError(f"this fnets has no model called {description['class']!r}")
    return kind(**description["fields"])


def rebuilt_module(description: dict[str, Any] | None) -> Any:
    try:
        return build_module(description)
    except BUILD_ERRORS:  # The program can run without it.
        return None
