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


def _blocks(texts: Iterable[Any]) -> Iterator[list[Any]]:
    block, size = [], 0
    for text in texts:
        if text is not None:
            block.append(text)
            size += len(text)
        if block and (text is None or len(block) == _MOST_TEXTS or size > _MOST_CHARACTERS):
            yield block
            block, size = [], 0
    if block:
        yield block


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
        return ["text", "label", *(f"p({label})" for label in self.model.labels)]

    def row(self, text: Any, record: dict[str, Any]) -> list[Any]:
        return [text, self.fields(record), *(f"{p:.6g}" for p in record["probabilities"].values())]


class _Tags(_Labels):
    def records(self, texts: list[Any], first: int) -> Iterator[dict[str, Any]]:
        sentences = list(map(words_of, texts))
        answers = self.task.decode(scores_of(self.model, sentences, first=first))
        for text, words, tags in zip(texts, sentences, answers, strict=True):
            yield {"words": words, "tags": tags, "spans": [span._asdict() for span in self.task.spans(text, tags)]}

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{word}/{tag}" for word, tag in zip(record["words"], record["tags"], strict=True)]

    def heading(self) -> list[str]:
        return ["text", "tags", "spans"]

    def row(self, text: Any, record: dict[str, Any]) -> list[Any]:
        return [text, " ".join(record["tags"]), json.dumps(record["spans"], ensure_ascii=False)]


class _Embeddings(_Labels):
    def records(self, texts: list[Any], first: int) -> Iterator[dict[str, Any]]:
        return ({"embedding": vector.tolist()} for vector in scores_of(self.model, texts, first=first))

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{x:.8f}" for x in record["embedding"]]

    def heading(self) -> list[str]:
        return ["text", *map(str, range(self.model.embed([]).shape[1]))]

    def row(self, text: Any, record: dict[str, Any]) -> list[Any]:
        return [text, *self.fields(record)]


def write_predictions(model: Model, texts: Iterable[Any], out: TextIO, form: str, *, prompt: bool) -> None:
    """Write one result for each text as "plain", "json" or "csv". With `prompt`, never wait long to fill a block."""
    table, show = csv.writer(out), printable if out.isatty() else str
    style = {"tag": _Tags, "embed": _Embeddings}.get(model.task, _Labels)(model)

    def write_row(cells: list[Any]) -> None:
        table.writerow(show(_cell(cell)) for cell in cells)

    if form == "csv":
        write_row(style.heading())
    first = 0
    for block in _blocks(_with_pauses(texts) if prompt else texts):
        try:
            records = list(style.records(block, first))
        except (ValueError, TypeError) as error:
            if not first:
                raise
            raise ValueError(f"Counting from text {first} (from 0), where the output stops: {error}") from error
        first += len(block)
        for text, record in zip(block, records, strict=True):
            if form == "json":
                out.write(json.dumps(record) + "\n")
            elif form == "csv":
                write_row(style.row(text if isinstance(text, str) else " ".join(map(str, text)), record))
            else:
                out.write("\t".join(map(printable, style.fields(record))) + "\n")
        out.flush()
