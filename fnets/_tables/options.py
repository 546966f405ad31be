"""What the caller says of a source: how its file is written, and which columns are wanted."""

import dataclasses
from typing import Any, Literal, NamedTuple

from fnets._tables.table import Notices
from fnets.runtime import show

ColumnName = str | int
"""A column's name, or its number from 0."""

ALL_COLUMNS = "all"
NO_QUOTING = "none"
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The options of `fnets.read` that describe a file. None leaves the choice to the format."""

    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    quoting: str | None = None
    header: bool | int | None = None
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.separator, str):
            object.__setattr__(self, "separator", _SEPARATOR_NAMES.get(self.separator, self.separator))
        separator = self.separator
        quoting = self.quoting
        is_separator = isinstance(separator, str) and all(map(_is_mark, separator))
        if separator is not None and not (is_separator and separator not in ("", quoting or '"')):
            raise ValueError(f"The separator must be a string such as ';', '::' or 'tab', but got {show(separator)}.")
        if len(separator or "") > 1 and quoting not in (None, NO_QUOTING):
            raise ValueError("A separator of several characters splits each line, with no quoting. Leave quoting out.")
        is_quotation_mark = _is_mark(quoting) and not str(quoting).isspace() and str(quoting) not in ",;|"
        if quoting not in (None, NO_QUOTING) and not is_quotation_mark:
            raise ValueError(f"quoting must be a quotation mark, or {NO_QUOTING!r}, but got {show(quoting)}.")
        header = self.header
        if not (header is None or isinstance(header, bool) or (isinstance(header, int) and header >= 1)):
            raise ValueError(f"header must be True, False or the number of its line, from 1, but got {show(header)}.")

    @property
    def header_line(self) -> int | None:
        """The number of the header's line, from 1, if the option `header` is a number."""
        if type(self.header) is int:
            return self.header
        return None


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The columns that the caller wants. A format finds its header by them.

    Attributes:
        inputs, labels, sentence, weight: the columns that the user has named for these roles.
        series: the column that says which series a row is in, or True if each row is one.
        all_others: whether every column that has no other role is an input too.
        by_options: which of the options "text" and "label" the user gave.
        trained_inputs, trained_labels, trained_series: the columns that a model was trained on. They fill the roles
            for which the user has named no column.
        labelled: whether the rows are examples, and not inputs alone.
        pairs: whether there are two or more columns of inputs, and a label is optional.
        without_label: whether the user has said that the rows have no label.
        words: whether an input is a list of words, if the table has both such lists and whole texts.
        writes: whether the labels are texts to write. A conversation or a plain text then needs none.
    """

    inputs: tuple[ColumnName, ...] = ()
    labels: tuple[ColumnName, ...] = ()
    sentence: ColumnName | None = None
    weight: ColumnName | None = None
    series: ColumnName | Literal[True] | None = None
    all_others: bool = False
    by_options: tuple[str, ...] = ()
    trained_series: str | bool | None = None
    trained_inputs: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()
    labelled: bool = True
    pairs: bool = False
    without_label: bool = False
    words: bool = False
    writes: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether each row of a table is a series."""
        return self.series is True or (self.series is None and self.trained_series is True)

    @property
    def named(self) -> list[ColumnName]:
        roles = (self.sentence, self.series, self.weight)
        further = [column for column in roles if column is not None and column is not True]
        return [*self.inputs, *self.labels, *further]


class Query(NamedTuple):
    """All that a format is told, and where it reports the rows that it skips or changes."""

    options: FileOptions
    wanted: Wanted
    notices: Notices
