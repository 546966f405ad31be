"""The wording that errors and warnings share. A user's value is shown, and never interpreted."""

import difflib
import importlib
import inspect
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import TypeVar

from fnets._views import printable

T = TypeVar("T")


def show(value: object, width: int = 40) -> str:
    """Quote a user's value for a message: short, and with its control characters escaped."""
    if isinstance(value, str):
        return repr(str(value[:width])) + ("..." if len(value) > width else "")
    text = repr(value).replace("\n", " ")
    return printable(text[:width]) + ("..." if len(text) > width else "")


def show_all(values: Sequence[object], most: int = 20) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(show(value) for value in values[:most]) + rest


def show_path(path: str | os.PathLike[str]) -> str:
    return f"'{printable(os.fspath(path))}'"


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs the extra of that name."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}, which comes with the extra '{extra}'. "
            f'In the fnets checkout, run: pip install ".[{extra}]"'
        ) from None


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")


def suggest(name: str, names: Iterable[str]) -> str:
    names = list(names)
    close = difflib.get_close_matches(name, names, n=1)
    shown = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return (f"Did you mean '{close[0]}'? " if close else "") + f"The names are: {shown}."


def find_kind(asked: object, base: type[T], known: Mapping[str, type[T]], what: str) -> type[T]:
    """The class that an option names or is."""
    if isinstance(asked, type) and issubclass(asked, base):
        return asked
    if not isinstance(asked, str) or asked not in known:
        raise ValueError(
            f"There is no {what} {show(asked)}. {suggest(str(asked), known)} For one of your own, define or import its "
            "class first."
        )
    return known[asked]


def expect_ordered(names: object, argument: str) -> None:
    """For names whose places are their numbers. A set would be in another order in each process."""
    if isinstance(names, set | frozenset):
        raise TypeError(
            f"{argument} is a set, which has no order, and a name's place is its number in the weights. Give a list "
            "in the order that training used."
        )


def warn_the_caller(message: str) -> None:
    """Warn at the line that called fnets. Python shows a warning once for each line."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fnets."):
        level += 1
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)
