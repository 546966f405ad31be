"""Predictions for a stream of texts, written as they are made, in constant memory."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from fnets._inference._model import Model, predictor_of, scores_of
from fnets._inference._tagging import words_of
from fnets._messages import printable
from fnets.concurrency import Channel, go
from fnets.data._source import Found

_MOST_TEXTS = 4096
_MOST_CHARACTERS = 4_000_000
_PAUSE = 0.05  # Seconds of silence on a pipe, after which its writer may be waiting for the answers so far.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")


def _with_pauses(texts: Iterable[Any]) -> Iterator[Any]:
    """The texts, and None wherever the next one is slow to come."""
    channel = Channel(capacity=256)

    def read() -> None:
        try:
            for text in texts:
                channel.send(text)
        finally:
            channel.close()

    reader, timeout = go(read), None
    while True:
        try:
            text, ok = channel.recv(timeout=timeout)
        except TimeoutError:
            text, ok = None, True
        if not ok:
            return reader.join()
        yield text
        timeout = None if text is None else _PAUSE


def _blocks(rows: Iterable[Any]) -> Iterator[list[Any]]:
    block, size = [], 0
    for row in rows:
        if row is not None:
            block.append(row)
            size += sum(map(len, row[1])) if row[1] else len(row[0])
        if block and (row is None or len(block) == _MOST_TEXTS or size > _MOST_CHARACTERS):
            yield block
            block, size = [], 0
    if block:
        yield block


def _as_text(value: Any) -> str:
    """A cell of the input, which in JSON or Parquet may be of any type."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _cell(value: Any) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = value if isinstance(value, str) else "|".join(map(str, value))
    return "'" + text if _FORMULA.match(text) else text


class _Labels:
    """How a classifier's results are written. A record is what --json prints."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.task: Any = predictor_of(model).task

    def records(self, texts: list[Any], first: int) -> Iterator[dict[str, Any]]:
        probabilities, labels = scores_of(self.model, texts, first=first), self.model.labels
        key = "label" if self.model.task == "classify" else "labels"
        for answer, row in zip(self.task.decode(probabilities), probabilities.tolist(), strict=True):
            yield {key: answer, "probabilities": dict(zip(labels, row, strict=True))}

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [record["label"]] if "label" in record else record["labels"]

    def heading(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.model.labels)]

    def row(self, record: dict[str, Any]) -> list[Any]:
        return [self.fields(record), *(f"{p:.6g}" for p in record["probabilities"].values())]


class _Tags(_Labels):
    def records(self, texts: list[Any], first: int) -> Iterator[dict[str, Any]]:
        sentences = list(map(words_of, texts))
        answers = self.task.decode(scores_of(self.model, sentences, first=first))
        for text, words, tags in zip(texts, sentences, answers, strict=True):
            yield {"words": words, "tags": tags, "spans": [span._asdict() for span in self.task.spans(text, tags)]}

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{word}/{tag}" for word, tag in zip(record["words"], record["tags"], strict=True)]

    def heading(self) -> list[str]:
        return ["tags", "spans"]

    def row(self, record: dict[str, Any]) -> list[Any]:
        return [" ".join(record["tags"]), json.dumps(record["spans"], ensure_ascii=False)]


class _Embeddings(_Labels):
    def records(self, texts: list[Any], first: int) -> Iterator[dict[str, Any]]:
        return ({"embedding": vector.tolist()} for vector in scores_of(self.model, texts, first=first))

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{x:.8f}" for x in record["embedding"]]

    def heading(self) -> list[str]:
        return list(map(str, range(self.model.embed([]).shape[1])))

    def row(self, record: dict[str, Any]) -> list[Any]:
        return self.fields(record)


def write_predictions(
    model: Model, rows: Iterable[tuple[Any, Any]], found: Found, out: TextIO, form: str, *, prompt: bool
) -> None:
    """Write one result for each text as "plain", "json" or "csv". With `prompt`, never wait long to fill a block.

    Each text comes with its whole row, or None. `found` names the row's cells once the first has been read.
    """
    table, show = csv.writer(out), printable if out.isatty() else str
    style = {"tag": _Tags, "embed": _Embeddings}.get(model.task, _Labels)(model)

    def write_row(cells: list[Any]) -> None:
        table.writerow(show(_cell(cell)) for cell in cells)

    def write_heading() -> None:
        ours = style.heading()
        write_row([f"input {name}" if name in ours else name for name in found.header or ["text"]] + ours)

    first = 0
    if form == "csv":
        rows = ((text, list(map(_as_text, cells or [text]))) for text, cells in rows)
    for block in _blocks(_with_pauses(rows) if prompt else rows):
        try:
            records = list(style.records([text for text, _ in block], first))
        except (ValueError, TypeError) as error:
            if not first:
                raise
            raise ValueError(f"Counting from text {first} (from 0), where the output stops: {error}") from error
        if form == "csv" and not first:  # No earlier, so that a bad input leaves no output.
            write_heading()
        first += len(block)
        for (_, cells), record in zip(block, records, strict=True):
            file = {"file": cells[0]} if found.is_folder else {}
            if form == "json":
                out.write(json.dumps(file | record) + "\n")
            elif form == "csv":
                write_row(cells + [""] * (len(found.header) - len(cells)) + style.row(record))
            else:
                out.write("\t".join(map(printable, [*file.values(), *style.fields(record)])) + "\n")
        out.flush()
    if form == "csv" and not first:
        write_heading()
