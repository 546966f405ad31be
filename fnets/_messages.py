"""Users' values in messages and on a terminal, where they are shown and never interpreted. It needs no JAX."""

import os
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with its control characters written out, so that it stays on one line and moves no cursor."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(value: object, width: int = 40) -> str:
    """Quote a user's value for a message: short, and with its control characters escaped."""
    if isinstance(value, str):
        return repr(str(value[:width])) + "..." * (len(value) > width)
    text = repr(value).replace("\n", " ")
    return printable(text[:width]) + "..." * (len(text) > width)


def show_all(values: Sequence[object], most: int = 20) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(show(value) for value in values[:most]) + rest


def show_path(path: str | os.PathLike[str]) -> str:
    return f"'{printable(os.fspath(path))}'"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
