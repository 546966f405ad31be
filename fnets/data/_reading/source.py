"""What every format hands over, what the caller asks of it, and how a cell becomes an input or a label."""

import dataclasses
import datetime
import enum
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fnets._core import count_of, show
from fnets.data._dataset import UNNAMED, Columns, Form, LabelForm
from fnets.data._limits import MAX_LENGTH

T = TypeVar("T")

NO_QUOTING = "none"


class Notices:
    """What a reader has to report: for each kind of oddity, how often it occurred and where it did first."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], list[int]] = {}

    def __len__(self) -> int:
        return len(self._seen)

    def count(self, kind: str, position: int, remedy: str = "") -> None:
        """Note one more row of this kind. `kind` has a field {rows} for their number."""
        self._seen.setdefault((kind, remedy), [0, position])[0] += 1

    def add(self, message: str) -> None:
        self._seen[message, ""] = []

    def messages(self, place: Callable[[int], str]) -> list[str]:
        """In the order in which they first occurred."""
        return [
            f"{kind.format(rows=count_of(seen[0], 'row'))}; the first is {place(seen[1])}.{remedy and ' '}{remedy}"
            if seen
            else kind
            for (kind, remedy), seen in self._seen.items()
        ]


Item = tuple[int, Any]
"""A position in the source, and the dict or the pair that stands there."""

Record = tuple[int, Any, Any]
"""A position in the source, an input and a label, both still as the source has them.

If no labels are wanted, the last is None, or the row's cells: a folder's always, a table's with `whole_rows`.
"""


@dataclasses.dataclass
class Found:
    """What a reader has learned of its source. Some learn it only with the first record."""

    columns: Columns = UNNAMED
    header: list[str] = dataclasses.field(default_factory=list)  # A name for each cell of a whole row.
    format: str | None = None
    class_names: tuple[str, ...] = ()  # Of labels that are numbers, if the source keeps any.
    is_regrouped: bool = False  # An example is many rows, so `header` is of none.
    is_filtered: bool = False  # Prodigy's answers were followed.

    @property
    def is_folder(self) -> bool:
        return self.format == "folder"


class Kind(NamedTuple):
    """How an input's cells are read. Without a form and a parser, they are taken as they come."""

    name: str | None = None
    form: Form | None = None
    parse: Callable[[Any], Any] | None = None
    is_category: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    text: tuple[str | int, ...] = ()
    kinds: tuple[Kind, ...] = ()  # One for each input, if they are kept apart.
    task: str | None = None
    form: LabelForm | None = None  # That of the labels, if the task is built in or derived from such a one.
    expected_form: LabelForm | None = None  # Or else the model's. It says how to take a cell, and refuses nothing.
    pairs: bool = False  # The inputs are to be compared, and a label is optional.
    names: tuple[str, ...] = ()  # What to call the inputs, if not what their columns are called.
    label: str | int | None = None
    more_labels: tuple[str | int, ...] = ()
    sentence: str | int | None = None
    encoding: str | None = None
    format: str | None = None
    separator: str | None = None
    quoting: str | None = None
    header: bool | int | None = None
    label_separator: str | None = None
    label_names: tuple[str, ...] = ()
    merge_labels: bool = True
    labelled: bool = True
    whole_rows: bool = False
    trained: Columns = UNNAMED  # A model's, which are preferred where none are asked for.
    found: Found = dataclasses.field(default_factory=Found)
    notices: Notices = dataclasses.field(default_factory=Notices)

    @property
    def has_named_labels(self) -> bool:
        """Whether the labels are names. Numbers, tokens and the labels of a user's task stay as they are."""
        return self.form in ("one", "several", "per word") or self.task is None

    @property
    def further_columns(self) -> tuple[str | int, ...]:
        """Those that a reader hands over after the inputs."""
        return self.more_labels if self.sentence is None else (self.sentence,)

    @property
    def asked_columns(self) -> list[str | int]:
        return [column for column in (*self.text, self.label, *self.further_columns) if column is not None]


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    records: Iterable[Record]
    place: Callable[[int], str]


def lines_of(name: str) -> Callable[[int], str]:
    return lambda line: f"line {line} of {name}"


def rows_of(name: str | None) -> Callable[[int], str]:
    return lambda row: f"row {row} of {name}" if name else f"row {row}"


class BadCell(Exception):
    """Its message continues "The text in line 3 of 'train.csv' ..."."""


class Parts(tuple[Any, ...]):
    """The cells of a row's several text columns."""


def text_getter(columns: Sequence[int]) -> Callable[[Any], Any]:
    """A function from a row's cells to its text cell."""
    get = operator.itemgetter(*columns)
    return get if len(columns) == 1 else lambda cells: Parts(get(cells))


def _joined(parts: Parts) -> str | None:
    texts = [text for text in map(plain, parts) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise BadCell("has a list in one of its columns, but only strings can be joined. Name one text column")
    return " ".join(filter(None, texts)) if texts else None


def plain(cell: Any) -> Any:
    """The cell as a string, a list of other cells, or None if its value is missing."""
    if isinstance(cell, enum.Enum):
        return cell.value if isinstance(cell.value, str) else cell.name
    if isinstance(cell, str):
        return str(cell)
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, list | tuple):
        return _joined(cell) if isinstance(cell, Parts) else list(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if isinstance(cell, float | np.floating):  # A column of whole numbers with a gap in it becomes one of floats.
        return None if np.isnan(cell) else str(int(cell)) if float(cell).is_integer() else str(cell)
    if isinstance(cell, numbers.Number | np.bool_ | datetime.date):
        return str(cell)
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise BadCell("is bytes that are not UTF-8. Decode it first") from None
    for method in ("tolist", "to_list", "as_py"):
        if hasattr(cell, method):
            return plain(getattr(cell, method)())
    if hasattr(cell, "columns"):
        raise BadCell("is a whole table. For frames, call .to_numpy() on each, with the columns in one order")
    raise BadCell(f"is {show(cell)}, of type {type(cell).__name__}. Give a string, or a list of them")


def ids_of(items: list[Any]) -> np.ndarray | None:
    """The items as int32, or None if they are words."""
    if isinstance(items[0], str):
        for item in items:
            if not isinstance(item, str):
                raise BadCell(f"has {show(item)} among its words. Make every word a string")
        return None
    if len(items) > MAX_LENGTH:
        raise BadCell(f"has more than the limit of {MAX_LENGTH:,} ids. Cut it, or split it into parts")
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int | np.integer) or not 0 <= item < 2**31:
            raise BadCell(
                f"holds {show(item)}. Give words as strings, or ids as whole numbers from 0 to 2**31 - 1; for a "
                "series of numbers, name the kind 'vectors'"
            )
    return np.array(items, "<i4")


def labels_of(cell: Any, separator: str | None) -> str | list[str] | None:
    """One label, several, or None if the cell has none."""
    value = cell if type(cell) is str else plain(cell)
    if isinstance(value, list):
        items = [item if type(item) is str else plain(item) for item in value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            raise BadCell(f"is {show(value)}, with an entry that is empty or is itself a list. Give a list of names")
        return items
    if value is None or not value.strip():
        return None
    return value if separator is None else [part.strip() for part in value.split(separator) if part.strip()]
