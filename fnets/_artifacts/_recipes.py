"""A built-in module as its class's name and its fields, from which any later fnets can make it again."""

import dataclasses
import os
from typing import Any

import numpy as np

from fnets._artifacts._trees import without_folders


def _built_in(name: str) -> type | None:
    from fnets import models

    found = getattr(models, name) if name in models.__all__ else None
    return found if isinstance(found, type) and dataclasses.is_dataclass(found) else None


def _scalar(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return without_folders(value)
    return value.item() if isinstance(value, np.generic) else value


def recipe_of(module: Any) -> dict[str, Any] | None:
    """JSON for a built-in module. None for a user's own, a subclass included, or if a field is no scalar."""
    name = type(module).__name__
    if (kind := _built_in(name)) is not type(module):
        return None
    names = (field.name for field in dataclasses.fields(kind) if field.name not in ("parent", "name"))
    fields = {field: _scalar(getattr(module, field)) for field in names}
    is_plain = all(isinstance(value, str | int | float | None) for value in fields.values())
    return {"class": name, "fields": fields} if is_plain else None


def follow(recipe: dict[str, Any]) -> Any:
    """The module again. Raises ValueError or TypeError if this fnets has no such class or field."""
    if (kind := _built_in(recipe["class"])) is None:
        raise ValueError(f"this fnets has no model called {recipe['class']!r}")
    return kind(**recipe["fields"])
