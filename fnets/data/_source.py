"""What every format hands over, and what the caller asks of it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from fnets.data._notices import Notices

Record = tuple[int, Any, Any]
"""A position in the source, an input and a label, both still as the source has them."""


@dataclasses.dataclass(frozen=True)
class Request:
    text: str | int | None = None
    label: str | int | None = None
    encoding: str | None = None
    format: str | None = None
    labelled: bool = True
    notices: Notices = dataclasses.field(default_factory=Notices)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    records: Iterable[Record]
    place: Callable[[int], str]


def lines_of(name: str) -> Callable[[int], str]:
    return lambda line: f"line {line} of {name}"


def rows_of(name: str | None) -> Callable[[int], str]:
    return lambda row: f"row {row} of {name}" if name else f"row {row}"
