"""What the commands print: predictions, which are written as they are made and in constant memory, and facts."""

import contextlib
import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from fnets._concurrency import prefetched
from fnets._examples import Columns
from fnets._views import format_score, text_table
from fnets.data import RowLayout
from fnets.inference import Model
from fnets.runtime import NotFinite, one_line, printable

_MOST_TEXTS = 4096
_MOST_CHARACTERS = 4_000_000
_MOST_LABELS_SHOWN = 50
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


def _blocks(rows: Iterable[Any]) -> Iterator[list[Any]]:
    block = []
    size = 0
    for row in rows:
        if row is not None:
            block.append(row)
            size += sum(map(len, row[1])) if row[1] else _size(row[0])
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
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _without_formulas(cell: str) -> str:
    """A spreadsheet runs what starts like a formula, unless an apostrophe comes first."""
    return _FORMULA.sub("'", cell)


def _records(model: Model, texts: list[Any], first: int) -> list[dict[str, Any]]:
    """Those of a block. Some errors count from `first`, and the others, which count from the block, then say so."""
    try:
        return model.records(texts, first=first, warn=True)
    except NotFinite:
        raise
    except (ValueError, TypeError) as error:
        if first and _encoding_error(model, texts) in (None, str(error)):
            error.args = (f"Counting from text {first} (from 0), where the output stops: {error}",)
        raise


def _encoding_error(model: Model, texts: list[Any]) -> str | None:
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
    model: Model, rows: Iterable[tuple[Any, Any]], layout: RowLayout, out: TextIO, form: str, *, prompt: bool
) -> None:
    """Write one result for each text as "plain", "json" or "csv". With `prompt`, never wait long to fill a block.

    Each text comes with its whole row, or None. `layout` names the row's cells once the first has been read.
    """
    task = model.task_spec
    table = csv.writer(out)
    first = 0

    def write_row(cells: list[str]) -> None:
        table.writerow(map(printable if out.isatty() else str, map(_without_formulas, cells)))

    def write_heading() -> None:
        ours = task.headings()
        write_row([f"input {name}" if name in ours else name for name in layout.header] + ours)

    if form == "csv":
        rows = ((text, list(map(_as_text, cells or [text]))) for text, cells in rows)
        if isinstance(out, io.TextIOWrapper):  # The rows have their own line ends, which Windows would double.
            out.reconfigure(newline="")
    with prefetched(rows, ahead=256, pause=_PAUSE) if prompt else contextlib.nullcontext(rows) as arriving:
        for block in _blocks(arriving):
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
                    write_row(cells + [""] * (len(layout.header) - len(cells)) + task.cells(record))
                else:
                    fields = [*file.values(), *task.fields(record)]
                    out.write("\t".join(map(printable if out.isatty() else one_line, fields)) + "\n")
            out.flush()
    if form == "csv" and not first:
        write_heading()


def _score(name: str, value: Any) -> str:
    if isinstance(value, float):
        return format_score(name, value)
    if value is None:
        return ""
    return str(value)


def describe_artifact(facts: dict[str, Any]) -> str:
    """The result of `inspect`, for a terminal."""

    def pairs(key: str, form: str) -> str:
        shown = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in facts.get(key, {}).items()}
        return ", ".join(form.format(*pair) for pair in shown.items() if pair[1] is not None)

    labels = facts.get("labels", [])
    size = facts.get("vocab_size")
    if len(labels) > _MOST_LABELS_SHOWN:
        more = f" and {len(labels) - _MOST_LABELS_SHOWN:,} more"
    else:
        more = ""
    rows = {
        "holds": f"a model ({facts['module'] or 'not built in'})" if facts["kind"] == "model" else "a function",
        "pretrained": facts.get("source"),
        "commit": facts.get("commit"),
        "task": facts.get("task"),
        "labels": ", ".join(labels[:_MOST_LABELS_SHOWN]) + more,
        "thresholds": pairs("thresholds", "{} {}"),
        "min confidence": "min_confidence" in facts and f"{facts['min_confidence']:.4g}",
        "trained on": "columns" in facts
        and str(
            Columns(
                facts["columns"]["text"],
                facts["columns"]["label"],
                tuple(facts.get("kinds", {}).values()) if len(facts["kinds"]) > 1 else (),
                series=facts["columns"].get("series"),
            )
        ),
        "inputs": pairs("inputs", "{}: {}"),
        "outputs": pairs("outputs", "{}: {}"),
        "kinds": pairs("kinds", "{}: {}"),
        "vocabulary": pairs("vocab_size", "{} {:,}") if isinstance(size, dict) else size and f"{size:,}",
        "weights": f"{facts['weights']:,}" + (", with the temperature" if facts["kind"] == "model" else ""),
        "bytes": pairs("parts", "{} {:,}"),
        "platforms": ", ".join(facts["platforms"]),
        "versions": pairs("versions", "{} {}"),
        "best epoch": _score("epoch", facts.get("best_epoch")),
        "settings": pairs("settings", "{}={}"),
    }
    text = "\n".join(f"{name:<12}{printable(value)}" for name, value in rows.items() if value)
    history = facts.get("history")
    if history:
        columns = list(dict.fromkeys(name for epoch in history for name in epoch if name != "epoch"))
        scores = (
            [number, *(_score(name, epoch.get(name)) for name in columns)] for number, epoch in enumerate(history, 1)
        )
        text += "\n\n" + text_table([["epoch", *columns], *scores])
    return text
