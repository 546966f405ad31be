"""What a format states about itself, and the formats that there are."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from fnets._tables.options import Query
from fnets._tables.table import Table
from fnets.runtime import Lines, PathLike, registered_in


@dataclasses.dataclass(frozen=True)
class Format:
    """One way in which a table is stored.

    Attributes:
        name: what the option `format` calls it.
        read_lines: for a format of text, a function from its lines to the table.
        read_path: for any other format, a function from the file or the folder to a context that holds the table open.
        suffixes: the suffixes of files in this format.
        options: which of `encoding`, `separator`, `quoting`, `header` and `sheet` apply to it.
        has_named_columns: for a format that `has_lines`, whether `sentence` and `series` can name a column.
        has_lines: whether a file's first lines are in this format, where its suffix does not tell.
        has_path: whether a file or a folder is in this format, whatever its suffix.
        priority: if several formats recognise a source, the highest priority wins.
    """

    name: str
    read_lines: Callable[[Lines, Query], Table] | None = None
    read_path: Callable[[PathLike, Query], contextlib.AbstractContextManager[Table]] | None = None
    suffixes: tuple[str, ...] = ()
    options: tuple[str, ...] = ("encoding",)
    has_named_columns: bool = False
    has_lines: Callable[[list[str]], bool] = lambda head: False
    has_path: Callable[[PathLike], bool] = lambda path: False
    priority: int = 0


@functools.cache
def known_formats() -> dict[str, Format]:
    """The formats by name, in order of falling priority."""
    formats: list[Format] = []
    for formats_of_a_file in registered_in(__package__, "FORMATS"):
        formats += formats_of_a_file
    formats.sort(key=lambda format: -format.priority)
    return {format.name: format for format in formats}
