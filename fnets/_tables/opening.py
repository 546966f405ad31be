"""Choosing the format of a source, by the option, the suffix or the first lines, and opening its table."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from fnets._tables.formats import Format, known_formats
from fnets._tables.names import roles_named
from fnets._tables.objects import table_of_object
from fnets._tables.options import Query
from fnets._tables.prodigy import without_rejected_rows
from fnets._tables.table import Table
from fnets.runtime import Lines, open_lines, show, show_all, suffix_of

_DELIMITED_OPTIONS = ("separator", "quoting", "header", "sentence")


def is_file(source: Any) -> bool:
    """Whether it is a path or a stream."""
    return isinstance(source, str | os.PathLike) or callable(getattr(type(source), "read", None))


@contextlib.contextmanager
def open_table(source: Any, query: Query) -> Iterator[Table]:
    """The table of a file, a folder, a stream or a Python object. Its rows can be read within the block."""
    asked = query.options.format
    formats = known_formats()
    if asked is not None and asked not in formats:
        raise ValueError(f"{show(asked)} is not a format. Choose from {show_all(sorted(formats))}.")
    if not is_file(source):
        _refuse_unused_options(Format("table", options=("sentence",)), query)
        yield without_rejected_rows(table_of_object(source, query), query)
        return
    with contextlib.ExitStack() as stack:
        format = _format_of_path(source, asked)
        if format is not None and format.read_path is not None:
            _refuse_unused_options(format, query)
            table = stack.enter_context(format.read_path(source, query))
        else:
            lines = stack.enter_context(open_lines(source, query.options.encoding))
            format = format or _format_of_lines(lines, source, query)
            _refuse_unused_options(format, query)
            assert format.read_lines is not None
            table = format.read_lines(lines, query)
        yield without_rejected_rows(dataclasses.replace(table, format=format.name), query)


def _given_options(query: Query) -> list[str]:
    given = dataclasses.asdict(query.options) | {"sentence": query.wanted.sentence}
    return [name for name in _DELIMITED_OPTIONS if given[name] is not None]


def _refuse_unused_options(format: Format, query: Query) -> None:
    for option in _given_options(query):
        if option not in format.options:
            raise ValueError(
                f"The option {option} cannot apply to {format.name}. Leave it out, or give the format 'csv'."
            )


def _format_of_path(source: Any, asked: str | None) -> Format | None:
    """The format, if it is known before any line is read."""
    formats = known_formats()
    if not isinstance(source, str | os.PathLike):
        if asked is not None and formats[asked].read_lines is None:
            raise ValueError(f"{asked.capitalize()} cannot be read from a stream. Give the name of the file.")
        return formats.get(asked or "")
    for format in formats.values():
        if format.has_path(source):
            return format
    by_suffix = [format for format in formats.values() if format.read_path and suffix_of(source) in format.suffixes]
    if asked:
        return formats[asked]
    return next(iter(by_suffix), None)


def _format_of_lines(lines: Lines, source: Any, query: Query) -> Format:
    formats = known_formats()
    has_options = bool(_given_options(query))
    wants_table = query.wanted.labelled or bool(query.wanted.inputs) or has_options
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not wants_table:  # Looking ahead would keep someone at a terminal waiting.
        return formats["lines"]
    suffix = suffix_of(source) if is_path else ""
    for format in formats.values():
        if suffix in format.suffixes:
            is_conll_with_tabs = format.name == "tsv" and not has_options and formats["conll"].has_lines(lines.head())
            if is_conll_with_tabs:
                return formats["conll"]
            return format
    for format in formats.values():
        if set(_given_options(query)) <= set(format.options) and format.has_lines(lines.head()):
            return format
    first_line = next((line for line in lines.head() if line.strip()), "")
    has_header = roles_named(re.split('[,\t;|"]', first_line[:1000]), query.wanted) == 2
    return formats["csv" if wants_table or has_header else "lines"]
