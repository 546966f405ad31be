"""Parallel texts: a file of sources and a file of targets, in which the lines with the same number belong together."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from fnets._tables.formats import known_formats
from fnets._tables.options import Query
from fnets._tables.table import Row, Table, labelled_texts, lines_of
from fnets.runtime import Lines, PathLike, open_lines, show_path, suffix_of


def are_parallel_files(source: Any) -> bool:
    return isinstance(source, tuple) and len(source) > 1 and all(isinstance(x, str | os.PathLike) for x in source)


def _rows(files: Sequence[Lines]) -> Iterator[Row]:
    """A file may end with more empty lines than another."""
    empty = 0
    for number, lines in enumerate(itertools.zip_longest(*files), 1):
        if not any(line and line.strip() for line in lines):
            empty += 1
            continue
        if None in lines:
            short = files[lines.index(None)].name
            long = next(file.name for file, line in zip(files, lines, strict=True) if line and line.strip())
            raise ValueError(
                f"{short} has no line {number:,}, but {long} does. Give both a line for each pair, with no line break "
                "inside a text."
            )
        yield from ((earlier, ("", "")) for earlier in range(number - empty, number))
        empty = 0
        source, *targets = (line.rstrip("\r\n") for line in lines)
        yield from ((number, (source, target)) for target in targets)


@contextlib.contextmanager
def open_parallel_texts(paths: Sequence[PathLike], query: Query) -> Iterator[Table]:
    """Each further file has another target for each source."""
    for path in paths:
        is_table = any(suffix_of(path) in format.suffixes for format in known_formats().values())
        if is_table and query.options.format != "lines":
            raise ValueError(
                f"Two files are read as parallel texts, but {show_path(path)} looks like a table. Give one file or, "
                "if each line is one text, the format 'lines' (--format lines)."
            )
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open_lines(path, query.options.encoding)) for path in paths]
        name = " and ".join(file.name for file in files)
        yield labelled_texts(name, _rows(files), lines_of(name))
