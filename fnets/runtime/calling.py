"""Checking arguments, and calling a function with only the arguments that it declares."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def call_by_name(owner: Any, name: str, **available: Any) -> Any:
    """Call a method with those of the available arguments that it declares."""
    method = getattr(owner, name)
    parameters = inspect.signature(method).parameters
    for key, argument in parameters.items():
        is_single = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_single and key not in available and argument.default is argument.empty:
            raise TypeError(
                f"The method '{name}' takes '{key}', but fit passes arguments by name, and has only "
                f"{', '.join(available)}. Rename it."
            )
    if any(argument.kind is argument.VAR_KEYWORD for argument in parameters.values()):
        return method(**available)
    return method(**declared(method, available))


def declared(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for which the function has a parameter of that name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def from_known_keys(make: Callable[..., T], stored: Mapping[str, Any], *arguments: Any) -> T:
    """`make(*arguments, **stored)`, without the keys that a later fnets may have added."""
    known = list(inspect.signature(make).parameters)[len(arguments) :]
    return make(*arguments, **{key: value for key, value in stored.items() if key in known})


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """An option that takes one name or several."""
    if isinstance(names, str):
        return (names,)
    return tuple(names)


def expect_count(n: Any, who: str, argument: str) -> int:
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"{who}: {argument} must be a whole number of at least 1, but got {n!r}.")
    return int(n)


def registered_in(package: str, name: str) -> list[Any]:
    """The variable `name` of each module of a package that has it, where each file adds entries to a registry."""
    paths = importlib.import_module(package).__path__
    modules = [importlib.import_module(f"{package}.{found.name}") for found in pkgutil.iter_modules(paths)]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
