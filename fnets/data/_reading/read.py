"""Choosing the reader for a source, and reading a stream of examples in blocks."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from fnets._core import PathLike, show, show_all
from fnets.data._dataset import UNNAMED, Columns, Dataset
from fnets.data._reading.annotations import as_examples
from fnets.data._reading.collect import collect, inputs_of, is_unlabelled
from fnets.data._reading.columns import roles_named
from fnets.data._reading.conll import looks_like_conll, read_conll
from fnets.data._reading.delimited import read_delimited
from fnets.data._reading.doubts import doubts_about
from fnets.data._reading.folders import read_folders
from fnets.data._reading.json_files import read_json
from fnets.data._reading.line_formats import read_fasttext, read_plain
from fnets.data._reading.lines import Lines, open_file, open_lines, suffix_of
from fnets.data._reading.options import make_request
from fnets.data._reading.parquet import read_parquet
from fnets.data._reading.source import Found, Record, Request, Source, rows_of
from fnets.data._reading.tables import item_records, numbered, read_object

_FORMATS: dict[str, Callable[[Lines, Request], Source]] = {
    "csv": functools.partial(read_delimited, preferred=","),
    "tsv": functools.partial(read_delimited, preferred="\t"),
    "json": read_json,
    "jsonl": read_json,
    "fasttext": read_fasttext,
    "conll": read_conll,
    "conllu": read_conll,
    "lines": read_plain,
}
_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".json": "json"}
_SUFFIXES |= dict.fromkeys([".jsonl", ".ndjson"], "jsonl")
_SUFFIXES |= dict.fromkeys([".conll", ".conllu", ".conllup", ".iob", ".iob2", ".bio"], "conll")
_FORMATS_WITH = {"separator": ("csv", "tsv", "fasttext"), "quoting": ("csv", "tsv"), "header": ("csv", "tsv")}
_FORMATS_WITH |= {"sentence": ("csv", "tsv", "json", "jsonl", "parquet", "table")}


def read(
    source: Any,
    *,
    text: str | int | Sequence[str | int] | None = None,
    inputs: str | Sequence[str] | Mapping[str, Any] | None = None,
    label: str | int | Sequence[str | int] | None = None,
    sentence: str | int | None = None,
    task: Any = None,
    encoding: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    header: bool | int | None = None,
    label_separator: str | None = None,
    label_names: Sequence[str] | None = None,
    merge_labels: bool = True,
) -> Dataset:
    """Read labelled examples from a file, a folder, a table or a list.

    >>> read({"review": ["A fine film.", "Dull."], "stars": [5, 1]})[0]
    ('A fine film.', '5')

    Args:
        source: The path of a file (CSV, TSV, JSON, Parquet, fastText or CoNLL, compressed or not) or of a folder
            with a folder for each class; a pandas, Polars or Arrow table; a Hugging Face dataset; a dict of columns;
            an iterable of (text, label) pairs or of dicts; a tuple (texts, labels); or a Dataset, which is returned.
            The exports of doccano, Label Studio, Prodigy and spaCy are recognised in any of those.
        text: The name of the text column, or its number from 0. Needed only if the column is not obvious. The columns
            of a list are joined by spaces.
        inputs: In place of `text`, columns to keep apart: their names, or a dict from each to its kind: "text",
            "characters", "words", "ids", "vectors", "number", "category" or one of your own. Without a kind, a column
            of numbers is a "number", one of lists "ids" or "vectors", and any other a "text".
        label: The name or the number of the label column. A list names a column of yes or no for each label, or the
            targets to regress on.
        sentence: For a table with a word and its tag on each row, the column that says which sentence it is in.
        task: The name or the class of one of `fnets.tasks`. With "regress", the labels are numbers, and with
            "generate" and "transcribe" strings of tokens. With "match", the examples are pairs of texts, with a score
            or no label. With "multilabel" or "tag", a cell of text may hold a list. By default the labels' form tells
            "classify" from those two.
        encoding: The encoding of a file that is not UTF-8 and has no byte-order mark, such as "cp1252".
        format: "csv", "tsv", "json", "jsonl", "parquet", "fasttext" or "conll", if name and content do not tell.
        separator: The character between a row's cells, or "tab". For fastText, the one that ends a label.
        quoting: The mark around a cell that holds the separator, or "none" if marks are ordinary text.
        header: False if there is none, True if it is the first line that is not empty, or its line's number, from 1.
        label_separator: What stands between several labels in one cell, such as "|".
        label_names: The names of labels or tags that are numbers from 0, or of the places in a row of 0s and 1s.
        merge_labels: Whether labels that differ only in case or spacing are one.

    Whatever cannot be read for certain raises ValueError, naming the line. Rows that are skipped or changed, and
    results that look wrong, are reported in one warning for each kind.
    """
    columns = {"text": text, "inputs": inputs, "label": label, "sentence": sentence}
    file = {"encoding": encoding, "format": format, "separator": separator, "quoting": quoting, "header": header}
    labels = {"label_separator": label_separator, "label_names": label_names, "merge_labels": merge_labels}
    if isinstance(source, Dataset):  # The other options have always been accepted here.
        asked: dict[str, object] = {
            "inputs": inputs,
            "sentence": sentence,
            "separator": separator,
            "quoting": quoting,
            "header": header,
        }
        asked |= {"label_names": label_names, "task": None if getattr(task, "name", task) == source.task else task}
        if unusable := [name for name, value in asked.items() if value is not None]:
            raise ValueError(
                f"The option {unusable[0]} cannot apply to a Dataset, which is read already. Give it where the source "
                "is read."
            )
    return read_like(UNNAMED, source, task=task, **columns, **file, **labels)


def read_like(trained: Columns, source: Any, **options: Any) -> Dataset:
    """`read`, preferring the columns that a model was trained on."""
    if isinstance(source, Dataset):
        return source
    request = make_request(trained, **options)
    with _open(source, request) as opened:
        dataset = collect(as_examples(opened, request), request)
    for message in [*request.notices.messages(opened.place), *doubts_about(dataset, request, opened.name)]:
        warnings.warn(message, stacklevel=3)
    return dataset


def read_texts(
    source: PathLike | IO[bytes],
    *,
    text: str | int | Sequence[str | int] | None = None,
    sentence: str | int | None = None,
    encoding: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    header: bool | int | None = None,
) -> Iterator[str | list[str]]:
    """Stream the inputs of a file or a binary stream, exactly one for each row and in order. Labels are not needed.

    >>> import io
    >>> list(read_texts(io.BytesIO(b"A fine film.\\n\\nDull.\\n")))
    ['A fine film.', '', 'Dull.']

    A table gives its text column, CoNLL gives lists of words, and a folder a text for each file. Other files, and
    streams, give a text for each line, as does `format="lines"`. The options are those of `read`.
    """
    file = {"encoding": encoding, "format": format, "separator": separator, "quoting": quoting, "header": header}
    for item, _ in stream_rows(UNNAMED, source, text=text, sentence=sentence, **file)[1]:
        yield item


def stream_rows(trained: Columns, source: Any, **options: Any) -> tuple[Found, Iterator[tuple[Any, Any]]]:
    """`read_texts`, preferring the columns that a model was trained on. Each text comes with any whole row."""
    if not _is_file(source):
        raise TypeError(f"read_texts takes a path or a binary stream, not a value of type {type(source).__name__}.")
    request = make_request(trained, labelled=False, **options)

    def rows() -> Iterator[tuple[Any, Any]]:
        with _open(source, request) as opened:
            yield from inputs_of(as_examples(opened, request), request)
        for message in request.notices.messages(opened.place):
            warnings.warn(message, stacklevel=3)

    return request.found, rows()


def _is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or callable(getattr(type(source), "read", None))


def _read_as(format: str, request: Request) -> str:
    """Note the format, and refuse options that it would ignore."""
    for option, formats in _FORMATS_WITH.items():
        if getattr(request, option) is not None and format not in formats:
            raise ValueError(f"The option {option} cannot apply to {format}. Leave it out, or give the format 'csv'.")
    request.found.format = format
    return format


@contextlib.contextmanager
def _open(source: Any, request: Request) -> Iterator[Source]:
    if request.format not in (None, "parquet", *_FORMATS):
        raise ValueError(f"{show(request.format)} is not a format. Choose from {show_all([*_FORMATS, 'parquet'])}.")
    is_path = isinstance(source, str | os.PathLike)
    if not _is_file(source):
        _read_as("table", request)
        yield read_object(source, request)
    elif is_path and os.path.isdir(source):
        _read_as("folder", request)
        yield read_folders(source, request)
    elif is_path and _is_parquet(source, request):
        _read_as("parquet", request)
        yield read_parquet(source, request)
    elif request.format == "parquet":
        raise ValueError("Parquet cannot be read from a stream. Give the name of the file.")
    else:
        with open_lines(source, request.encoding) as lines:
            format = request.format or _format_of(lines, suffix_of(source) if is_path else None, request)
            yield _FORMATS[_read_as(format, request)](lines, request)


def _is_parquet(path: PathLike, request: Request) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):  # Looking into a pipe would use up its first bytes.
        return False
    with open_file(path) as file:
        return request.format == "parquet" or file.read(5) == b"PAR1\x15" or str(path).lower().endswith(".parquet")


def _format_of(lines: Lines, suffix: str | None, request: Request) -> str:
    has_options = any(getattr(request, option) is not None for option in _FORMATS_WITH)
    wants_table = request.labelled or bool(request.text) or has_options
    if suffix is None and not wants_table:  # Looking ahead would keep someone at a terminal waiting.
        return "lines"
    named = _SUFFIXES.get(suffix or "")
    if named in ("json", "jsonl", "conll"):
        return named
    filled = [line for line in lines.head() if line.strip()]
    if filled and 2 * sum(bool(re.search(r"(?<!\S)__label__", line)) for line in filled) > len(filled) and not named:
        return "fasttext"
    if named != "csv" and not has_options and looks_like_conll(lines.head()):
        return "conll"
    if not named and filled and all(re.match(r'\s*\{\s*".*\}\s*$', line) for line in filled[:3]):
        return "jsonl"
    has_header = bool(filled) and roles_named(re.split('[,\t;|"]', filled[0][:1000]), request) == 2
    return named or ("csv" if wants_table or has_header else "lines")


_NAME, _PLACE = "the stream", rows_of(None)


def records_of(items: Iterable[Any], trained: Columns = UNNAMED, **options: Any) -> Iterator[Record]:
    """A record for each pair or dict that has a label, so that n records make n examples.

    A stream may have no end, so each kind of oddity is reported when it first occurs.
    """
    request, reported = make_request(trained, **options), 0
    source = Source(_NAME, item_records(numbered(items), request, _NAME, _PLACE), _PLACE)
    for record in as_examples(source, request).records:
        if not is_unlabelled(record[2], request):
            yield record
        else:
            request.notices.count("Skipping the stream's rows with no label", record[0])
        if len(request.notices) > reported:
            for message in request.notices.messages(_PLACE)[reported:]:
                warnings.warn(message, stacklevel=2)
            reported = len(request.notices)


def read_records(records: list[Record], trained: Columns = UNNAMED, **options: Any) -> Dataset:
    request = make_request(trained, **options)
    data = collect(Source(_NAME, records, _PLACE), request)
    for message in [*request.notices.messages(_PLACE), *doubts_about(data, request, _NAME)]:
        warnings.warn(message, stacklevel=2)
    return data
