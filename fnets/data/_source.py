"""What every format hands over, and what the caller asks of it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fnets._messages import show
from fnets.data._notices import Notices

Record = tuple[int, Any, Any]
"""A position in the source, an input and a label, both still as the source has them.

If no labels are wanted, the last is None, or the row's cells: a folder's always, a table's with `whole_rows`.
"""


class Columns(NamedTuple):
    """The names of the columns that examples came from, if they had names."""

    text: tuple[str, ...] = ()
    label: str | None = None

    def __str__(self) -> str:
        texts = [f"texts from {' + '.join(map(show, self.text))}"] if self.text else []
        return ", ".join(texts + [f"labels from {show(self.label)}"] * bool(self.label))


UNNAMED = Columns()


@dataclasses.dataclass
class Found:
    """What a reader has learned of its source. Some learn it only with the first record."""

    columns: Columns = UNNAMED
    header: list[str] = dataclasses.field(default_factory=list)  # A name for each cell of a whole row.
    is_folder: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    text: tuple[str | int, ...] = ()
    label: str | int | None = None
    encoding: str | None = None
    format: str | None = None
    labelled: bool = True
    whole_rows: bool = False
    trained: Columns = UNNAMED  # A model's, which are preferred where none are asked for.
    found: Found = dataclasses.field(default_factory=Found)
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
