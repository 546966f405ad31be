"""The command `predict`. It writes the predictions as they are made, in constant memory."""

import csv
import io
import json
import os
import queue
import re
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from fnets._commands.arguments import reading_options
from fnets.data import RowLayout, stream_rows
from fnets.runtime import HostModel, NotFinite, one_line, printable, reading_of, show_path

_MOST_TEXTS = 4096
_MOST_ROWS_AHEAD = 256
_MOST_CHARACTERS = 4_000_000
_PAUSE = 0.05  # Seconds of silence on a pipe, after which its writer may be waiting for the answers so far.
# Where a spreadsheet would see a formula start: at the cell's start, or after what another locale splits at.
# A cell that is a plain number is none.
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_FORMULA = re.compile(rf"""(?:^(?!{_NUMBER}\Z)|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])|^(?=[\t\r])""")


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, str | list):
        return len(value)
    return np.size(value)


def _with_pauses(rows: Iterable[Any]) -> Iterator[Any]:
    """The rows, which a thread reads ahead, and a None after each silence."""
    arrived: queue.Queue[Any] = queue.Queue(_MOST_ROWS_AHEAD)

    def read() -> None:
        _stdin = sys.stdin  # Keeps it open at exit: closing it while this thread reads its buffer aborts Python.
        try:
            for row in rows:
                arrived.put(row)
            arrived.put(StopIteration())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            row = arrived.get(timeout=_PAUSE)
        except queue.Empty:
            row = None
        if isinstance(row, StopIteration):
            return
        if isinstance(row, Exception):
            raise row
        yield row


def _row_size(value: Any, cells: Any) -> int:
    if cells:
        return sum(map(len, cells))
    return _size(value)


def _blocks(rows: Iterable[Any]) -> Iterator[list[Any]]:
    block = []
    size = 0
    for row in rows:
        if row is not None:
            block.append(row)
            size += _row_size(*row)
        if block and (row is None or len(block) == _MOST_TEXTS or size > _MOST_CHARACTERS):
            yield block
            block = []
            size = 0
    if block:
        yield block


def _as_text(value: Any) -> str:
    """A cell of the input, which in JSON or Parquet may be of any type."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _without_formulas(cell: str) -> str:
    """A spreadsheet runs what starts like a formula, unless an apostrophe comes first."""
    return _FORMULA.sub("'", cell)


def _records(model: HostModel, texts: list[Any], first: int) -> list[dict[str, Any]]:
    """A block's records. An error either counts its example from `first`, or says that it counts from the block."""
    try:
        return model.records(texts, first=first, warn=True)
    except NotFinite:
        raise
    except (ValueError, TypeError) as error:
        if first and _encoding_error(model, texts) in (None, str(error)):
            error.args = (f"Counting from text {first} (from 0), where the output stops: {error}",)
        raise


def _encoding_error(model: HostModel, texts: list[Any]) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            model.encode(texts)
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _json_line(record: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, which a task of the user's may give. They become null."""
    try:
        return json.dumps(record, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def write_predictions(
    model: HostModel, rows: Iterable[tuple[Any, Any]], layout: RowLayout, out: TextIO, form: str, *, prompt: bool
) -> None:
    """Write one result for each text as "plain", "json" or "csv". With `prompt`, never wait long to fill a block.

    Each text comes with its whole row, or None. `layout` names the row's cells once the first has been read.
    """
    task = model.output
    table = csv.writer(out)
    is_terminal = out.isatty()
    escape_field = printable if is_terminal else one_line
    first = 0

    def write_row(cells: list[str]) -> None:
        cells = list(map(_without_formulas, cells))
        if is_terminal:
            cells = list(map(printable, cells))
        table.writerow(cells)

    def write_heading() -> None:
        ours = task.headings()
        write_row([f"input {name}" if name in ours else name for name in layout.header] + ours)

    if form == "csv":
        rows = ((text, list(map(_as_text, cells or [text]))) for text, cells in rows)
        if isinstance(out, io.TextIOWrapper):  # The rows have their own line ends, which Windows would double.
            out.reconfigure(newline="")
    if prompt:
        rows = _with_pauses(rows)
    for block in _blocks(rows):
        texts = [text for text, _ in block]
        records = _records(model, texts, first)
        if form == "csv" and not first:  # No earlier, so that a bad input leaves no output.
            write_heading()
        first += len(block)
        for (_, cells), record in zip(block, records, strict=True):
            file = {"file": cells[0]} if layout.is_folder else {}
            if form == "json":
                out.write(_json_line(file | record) + "\n")
            elif form == "csv":
                padding = [""] * (len(layout.header) - len(cells))
                write_row(cells + padding + task.cells(record))
            else:
                fields = [*file.values(), *task.fields(record)]
                out.write("\t".join(map(escape_field, fields)) + "\n")
        out.flush()
    if form == "csv" and not first:
        write_heading()


def predict(model: HostModel, options: Namespace) -> None:
    piped = options.file in (None, "-")
    if not piped and not os.path.exists(options.file) and " " in options.file:
        raise FileNotFoundError(
            f"There is no file {show_path(options.file)}. To label a text, pipe it in, with echo TEXT | ..."
        )
    source = sys.stdin.buffer if piped else options.file
    trained = reading_of(model)
    layout, rows = stream_rows(trained, source, whole_rows=options.csv, **reading_options(options, trained))
    if options.json:
        form = "json"
    elif options.csv:
        form = "csv"
    else:
        form = "plain"
    write_predictions(model, rows, layout, sys.stdout, form, prompt=piped)
