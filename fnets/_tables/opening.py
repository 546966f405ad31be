"""Choosing the format of a source, by the option, the suffix or the first lines, and opening its table."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from fnets._tables.formats import Format, known_formats
from fnets._tables.label_studio import with_majorities
from fnets._tables.names import roles_named
from fnets._tables.nesting import with_nested_columns
from fnets._tables.objects import table_of_object
from fnets._tables.options import Query
from fnets._tables.parallel_texts import are_parallel_files, open_parallel_texts
from fnets._tables.prodigy import with_merged_decisions, without_rejected_rows
from fnets._tables.table import Table
from fnets.runtime import Lines, open_lines, show, show_all, suffix_of

_DELIMITED_OPTIONS = ("separator", "quoting", "header")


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
    with contextlib.ExitStack() as stack:
        if are_parallel_files(source):
            _refuse_unused_options(formats["lines"], query)
            table = stack.enter_context(open_parallel_texts(source, query))
        elif is_file(source):
            table = _table_of_file(source, query, stack)
        else:
            _refuse_file_options(query)
            table = table_of_object(source, query)
        for adapter in (without_rejected_rows, with_merged_decisions, with_majorities):
            table = adapter(table, query)
        yield with_nested_columns(table, query.wanted)


def _table_of_file(source: Any, query: Query, stack: contextlib.ExitStack) -> Table:
    format = _format_of_path(source, query.options.format)
    if format is not None and format.read_path is not None:
        _refuse_unused_options(format, query)
        table = stack.enter_context(format.read_path(source, query))
    else:
        lines = stack.enter_context(open_lines(source, query.options.encoding))
        format = format or _format_of_lines(lines, source, query)
        _refuse_unused_options(format, query)
        assert format.read_lines is not None
        table = format.read_lines(lines, query)
    return dataclasses.replace(table, format=format.name)


def _given_options(query: Query) -> list[str]:
    return [name for name, value in dataclasses.asdict(query.options).items() if value is not None]


def _refuse_file_options(query: Query) -> None:
    given = _given_options(query)
    if given:
        raise ValueError(
            f"The option {given[0]} cannot apply to data in memory, since it describes a file. Leave it out."
        )


def _refuse_unused_options(format: Format, query: Query) -> None:
    for option in _given_options(query):
        if option not in ("format", *format.options):
            remedy = ", or give the format 'csv'" if option in _DELIMITED_OPTIONS else ""
            raise ValueError(f"The option {option} cannot apply to {format.name}. Leave it out{remedy}.")


def _format_of_path(source: Any, asked: str | None) -> Format | None:
    """The format, if it is known before any line is read."""
    formats = known_formats()
    if not isinstance(source, str | os.PathLike):
        if asked is None:
            return None
        if formats[asked].read_lines is None:
            raise ValueError(f"{asked.capitalize()} cannot be read from a stream. Give the name of the file.")
        return formats[asked]
    for format in formats.values():
        if format.has_path(source):
            return format
    if asked is not None:
        return formats[asked]
    for format in formats.values():
        if format.read_path is not None and suffix_of(source) in format.suffixes:
            return format
    return None


def _format_of_lines(lines: Lines, source: Any, query: Query) -> Format:
    formats = known_formats()
    given = set(_given_options(query)).intersection(_DELIMITED_OPTIONS)
    has_groups = query.wanted.sentence is not None or query.wanted.series is not None
    has_options = bool(given) or has_groups
    wants_table = query.wanted.labelled or bool(query.wanted.inputs or query.wanted.trained_series) or has_options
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
        may_apply = given <= set(format.options) and (format.has_named_columns or not has_groups)
        if may_apply and format.has_lines(lines.head()):
            return format
    filled = [line for line in lines.head() if line.strip()]
    first_line = next(iter(filled), "")
    has_header = roles_named(re.split('[,\t;|"]', first_line[:1000]), query.wanted) == 2
    may_be_plain_texts = query.wanted.writes and suffix == ".txt" and not (has_options or query.wanted.named)
    may_have_targets = not query.wanted.without_label and all("\t" in line for line in filled)
    if may_be_plain_texts and not may_have_targets:
        wants_table = False
    if wants_table or has_header:
        return formats["csv"]
    return formats["lines"]
