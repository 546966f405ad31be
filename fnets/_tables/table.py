"""What every format gives: named columns, and where each row came from."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fnets.runtime import count_of

Row = tuple[int, Sequence[Any]]
"""A position in the source, and some cells of the row that stands there."""

Item = tuple[int, Any]
"""A position in the source, and the dict or the tuple that stands there."""

Declared = Literal["category", "string", "frames", "target"]
"""A "target" is a number to predict."""


class AbsentCell(NamedTuple):
    """What stands for a key that a row of dicts lacks. As a label it is missing, and as an input it is an error."""

    key: Any
    keys: list[Any]  # The keys that the row has.


@dataclasses.dataclass(slots=True)
class _Tally:
    first_position: int
    rows: int = 0


class Notices:
    """The rows that a reader has skipped or changed: for each kind, how many there are and where the first is."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally | None] = {}  # By kind and remedy. A whole message has no tally.

    def __len__(self) -> int:
        return len(self._tallies)

    def count(self, kind: str, position: int, remedy: str = "") -> None:
        """Note one more row of this kind. `kind` has a field {rows} for their number."""
        tally = self._tallies.get((kind, remedy))
        if tally is None:
            tally = _Tally(position)
            self._tallies[kind, remedy] = tally
        tally.rows += 1

    def add(self, message: str) -> None:
        """Note a whole message, which counts no rows."""
        self._tallies[message, ""] = None

    def messages(self, place: Callable[[int], str]) -> list[str]:
        """A message for each kind, in the order in which the kinds first occurred."""
        messages = []
        for (kind, remedy), tally in self._tallies.items():
            if tally is None:
                messages.append(kind)
                continue
            finding = kind.format(rows=count_of(tally.rows, "row"))
            messages.append(f"{finding}; the first is {place(tally.first_position)}. {remedy}".strip())
        return messages


class Choice(NamedTuple):
    """The numbers of a table's columns, by their roles.

    Attributes:
        sentence, series: the column that says which sentence a word is in, or which series a frame is in.
        steps: the columns that give the order of a series' frames.
        is_wide: whether each row is a series, with a frame in each of the `inputs`.
    """

    inputs: Sequence[int]
    labels: Sequence[int] = ()
    sentence: int | None = None
    weight: int | None = None
    series: int | None = None
    steps: Sequence[int] = ()
    is_wide: bool = False

    @property
    def columns(self) -> list[int]:
        further = [column for column in (self.sentence, self.series, self.weight) if column is not None]
        return [*self.inputs, *self.labels, *self.steps, *further]


@dataclasses.dataclass(frozen=True)
class Table:
    """Named columns, whose rows are read once, as they are needed.

    Attributes:
        name: what messages call it.
        columns: their names. A column that has no name has its number.
        rows: a function from the numbers of some columns to each row's position and those cells.
        place: a function from a position to words, such as "line 3 of 'train.csv'".
        choice: the roles of the columns, where the format fixes them. Their names are then not the user's.
        label_column: the name of the column in which an annotation tool keeps its labels.
        class_names: a function from a column's number to the names of the classes that it numbers, if any.
        declared: a function from a column's number to what the source says of its cells, if anything.
        has_used_options: whether a format that fixes the `choice` has followed the options `text` and `label`.
        format: the name of the format that it was read from.
    """

    name: str
    columns: Sequence[Any]
    rows: Callable[[Sequence[int]], Iterator[Row]]
    place: Callable[[int], str]
    choice: Choice | None = None
    label_column: str | None = None
    class_names: Callable[[int], tuple[str, ...]] = lambda column: ()
    declared: Callable[[int], Declared | None] = lambda column: None
    has_used_options: bool = False
    format: str = "table"


def picker(rows: Iterable[Row]) -> Callable[[Sequence[int]], Iterator[Row]]:
    """`Table.rows`, for rows that have a cell in every column."""

    def pick(columns: Sequence[int]) -> Iterator[Row]:
        for position, cells in rows:
            yield position, [cells[column] for column in columns]

    return pick


def labelled_texts(name: str, rows: Iterable[Row], place: Callable[[int], str]) -> Table:
    """The table of a format in which each row is a text and its label."""
    return Table(name, ["text", "label"], picker(rows), place, choice=Choice([0], [1]))


def unlabelled_texts(name: str, rows: Iterable[Row], place: Callable[[int], str]) -> Table:
    """The table of a format in which each row is one text."""
    return Table(name, ["text"], picker(rows), place, choice=Choice([0]))


def lines_of(name: str) -> Callable[[int], str]:
    return lambda line: f"line {line} of {name}"


def rows_of(name: str | None) -> Callable[[int], str]:
    if name:
        return lambda row: f"row {row} of {name}"
    return lambda row: f"row {row}"
