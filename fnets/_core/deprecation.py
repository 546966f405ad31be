"""The one way to deprecate a public name. It keeps working in every later release, and says what replaces it."""

from collections.abc import Callable
from typing import TypeVar

import typing_extensions

T = TypeVar("T")


def deprecated(*, since: str, use: str) -> Callable[[T], T]:
    """Mark a function, method or class. Using it gives a `DeprecationWarning`, and the API reference says so.

    >>> @deprecated(since="0.2", use="fnets.read")
    ... def load_table(path): ...
    >>> load_table.__deprecated__
    'Deprecated since fnets 0.2, but it will keep working. Use fnets.read.'
    """
    return typing_extensions.deprecated(f"Deprecated since fnets {since}, but it will keep working. Use {use}.")
