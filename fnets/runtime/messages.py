"""The wording that errors and warnings share. A user's value is shown, and never interpreted."""

import contextlib
import contextvars
import difflib
import dis
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_FOREIGN = {
    "torch": ("a PyTorch", ".detach().cpu().numpy()"),
    "tensorflow": ("a TensorFlow", ".numpy()"),
    "paddle": ("a Paddle", ".numpy()"),
    "pandas": ("a pandas", ".to_numpy()"),
    "polars": ("a Polars", ".to_numpy()"),
    "pyarrow": ("an Arrow", ".to_numpy(), or if it holds lists with Ragged.from_sequences"),
    "cupy": ("a CuPy", ".get()"),
    "scipy": ("a SciPy", ".toarray()"),
}
# Control characters, line and paragraph separators, and lone surrogates, which UTF-8 cannot hold.
_BREAKING = "\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"
_REORDERING = "\u202a-\u202e\u2066-\u2069"  # These make a terminal show the rest of the line backwards.
_BREAKS_A_LINE = re.compile(f"[{_BREAKING}]")
_DISTURBS_A_TERMINAL = re.compile(f"[{_BREAKING}{_REORDERING}]")
_RAISE = dis.opmap["RAISE_VARARGS"]
_PACKAGE = Path(__file__).parents[1]
_HIDDEN = "<hidden>"

_shown_names: contextvars.ContextVar[Collection[str] | None] = contextvars.ContextVar("shown_names", default=None)


def _escaped(match: re.Match[str]) -> str:
    return repr(match[0])[1:-1]


def one_line(text: str) -> str:
    """`text` for a line of a file. Only what could break the line is written out, so joiners and wide spaces stay."""
    return _BREAKS_A_LINE.sub(_escaped, text)


def printable(text: str) -> str:
    """`text` for a terminal, where it stays on one line, moves no cursor and reorders nothing."""
    return _DISTURBS_A_TERMINAL.sub(_escaped, text)


@contextlib.contextmanager
def hiding_values(*, but: Collection[str]) -> Iterator[None]:
    """In this block, the messages of this thread quote no value other than these names."""
    token = _shown_names.set(but)
    try:
        yield
    finally:
        _shown_names.reset(token)


def show(value: object, width: int = 40) -> str:
    """Quote a user's value for a message: short, and with its control characters escaped."""
    names = _shown_names.get()
    if names is not None and not (isinstance(value, str) and value in names):
        return _HIDDEN
    if isinstance(value, str):
        text = value
        shown = repr(str(text[:width]))
    else:
        text = repr(value).replace("\n", " ")
        shown = printable(text[:width])
    if len(text) > width:
        return f"{shown}..."
    return shown


def show_all(values: Sequence[object], most: int = 20) -> str:
    shown = ", ".join(show(value) for value in values[:most])
    if len(values) > most:
        return f"{shown} and {len(values) - most:,} more"
    return shown


def show_path(path: str | os.PathLike[str]) -> str:
    return f"'{printable(os.fspath(path))}'"


def count_of(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs the extra of that name."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}, which comes with the extra '{extra}'. "
            f'Install fnets again with that extra. In a clone, run: pip install ".[{extra}]"'
        ) from None


def is_refusal(error: BaseException) -> bool:
    """Whether fnets refused its input. An error that an operation or a library raised within fnets was not foreseen."""
    if not isinstance(error, ValueError | TypeError | ImportError | FloatingPointError):
        return False
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    assert place is not None
    code = place.tb_frame.f_code
    return Path(code.co_filename).is_relative_to(_PACKAGE) and code.co_code[place.tb_lasti] == _RAISE


def first_line(error: BaseException) -> str:
    """The start of an error's message without a final period, or the error's type if it has no message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:300].rstrip(".")


def suggest(name: str, names: Iterable[str]) -> str:
    names = list(names)
    shown = ", ".join(names[:12])
    if len(names) > 12:
        shown += ", ..."
    close = difflib.get_close_matches(name, names, n=1)
    if close:
        return f"Did you mean '{close[0]}'? The names are: {shown}."
    return f"The names are: {shown}."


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
    """Refuse a set of names that are numbered by position. A set would be in another order in each process."""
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


def _foreign(x: Any) -> tuple[str, str] | None:
    """For a value of another library: that library's name, and how to convert the value."""
    for kind in type(x).__mro__:
        package = kind.__module__.split(".")[0]
        if package in _FOREIGN:
            return _FOREIGN[package]
    return None


def describe(x: Any) -> str:
    """`x` as an error message names it: "a list", "a float32 array of shape (3, 4)", "a PyTorch Tensor"."""
    if isinstance(x, np.ndarray | np.generic) or hasattr(x, "aval"):  # The last is an array of JAX.
        text = f"{x.dtype} array of shape {x.shape}"
    elif x is None:
        return "None"
    else:
        foreign = _foreign(x)
        if foreign:
            return f"{foreign[0]} {type(x).__name__}"
        text = type(x).__name__
    if text[0] in "aeio":
        return f"an {text}"
    return f"a {text}"


def refuse_foreign(x: Any, what: str) -> None:
    foreign = _foreign(x)
    if foreign:
        raise TypeError(f"{what} is {describe(x)}, but fnets takes NumPy and JAX arrays. Convert it with {foreign[1]}.")
