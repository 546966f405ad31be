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
from fnets.data._reading.collect import collect, inputs_of, is_unlabelled
from fnets.data._reading.columns import roles_named
from fnets.data._reading.delimited import read_delimited
from fnets.data._reading.folders import read_folders
from fnets.data._reading.line_formats import looks_like_conll, read_conll, read_fasttext, read_json, read_plain
from fnets.data._reading.lines import Lines, open_file, open_lines, suffix_of
from fnets.data._reading.pairs import PAIR_TASKS
from fnets.data._reading.source import Found, Record, Request, Source, rows_of
from fnets.data._reading.tables import item_records, read_object, read_parquet

_READERS: dict[str, Callable[[Lines, Request], Source]] = {
    "csv": functools.partial(read_delimited, preferred=","),
    "tsv": functools.partial(read_delimited, preferred="\t"),
    "jsonl": read_json,
    "fasttext": read_fasttext,
    "conll": read_conll,
    "lines": read_plain,
}
_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_SUFFIXES |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl")
_SUFFIXES |= dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll")


def read(
    source: Any,
    *,
    text: str | int | Sequence[str | int] | None = None,
    inputs: str | Sequence[str] | Mapping[str, Any] | None = None,
    label: str | int | Sequence[str | int] | None = None,
    task: Any = None,
    encoding: str | None = None,
    format: str | None = None,
    label_separator: str | None = None,
) -> Dataset:
    """Read labelled examples from a file, a folder, a table or a list.

    >>> read({"review": ["A fine film.", "Dull."], "stars": [5, 1]})[0]
    ('A fine film.', '5')

    Args:
        source: The path of a file (CSV, TSV, JSON Lines, Parquet, fastText or CoNLL, compressed or not) or of a folder
            with a folder for each class; a pandas, Polars or Arrow table; a Hugging Face dataset; a dict of columns;
            an iterable of (text, label) pairs or of dicts; a tuple (texts, labels); or a Dataset, which is returned.
        text: The name of the text column, or its number from 0. Needed only if the column is not obvious. The columns
            of a list are joined by spaces.
        inputs: In place of `text`, columns to keep apart: their names, or a dict from each to its kind: "text",
            "characters", "words", "ids", "vectors", "number", "category" or one of your own. Without a kind, a column
            of numbers is a "number", one of lists "ids" or "vectors", and any other a "text".
        label: The name or the number of the label column. To regress on several targets, a list.
        task: The name or the class of one of `fnets.tasks`. With "regress", the labels are numbers, and with
            "generate" and "transcribe" strings of tokens. With "match", the examples are pairs of texts, with a score
            or no label. By default the labels' form tells "classify" from "multilabel" and "tag".
        encoding: The encoding of a file that is not UTF-8 and has no byte-order mark, such as "cp1252".
        format: "csv", "tsv", "jsonl", "parquet", "fasttext" or "conll", if the name and the content do not tell.
        label_separator: What stands between several labels in one cell, such as "|".

    Whatever cannot be read for certain raises ValueError, naming the line. Rows that are skipped or changed are
    reported in one warning for each kind.
    """
    options = {"encoding": encoding, "format": format, "label_separator": label_separator}
    return read_like(UNNAMED, source, text=text, inputs=inputs, label=label, task=task, **options)


def _name_of(kind: Any) -> str | None:
    if kind is not None and not isinstance(name := getattr(kind, "name", kind), str):
        raise TypeError(f"A task or a kind of input is given by its name or its class, but got {show(kind)}.")
    return None if kind is None else name


def _request(
    trained: Columns, *, text: Any = None, inputs: Any = None, label: Any = None, task: Any = None, **options: Any
) -> Request:
    """What is not asked for is read as it was for training. Several inputs or targets must then have the same names."""
    if inputs is not None and text is not None:
        raise ValueError("text joins columns, and inputs keeps them apart. Give only one of them.")
    columns, kinds, task = _text_columns(text), trained.kinds, _name_of(task) or trained.task
    if inputs is not None:
        asked = inputs if isinstance(inputs, Mapping) else dict.fromkeys(_text_columns(inputs))
        columns, kinds = _text_columns(list(asked)), tuple(map(_name_of, asked.values()))
    if task in PAIR_TASKS and options.get("labelled", True):
        label, *more = _text_columns(label) or [None]
        if more:
            raise ValueError("A pair has one score. Name one label column.")
        return Request(columns, kinds, task, pairs=True, label=label, trained=trained, **options)
    if task in PAIR_TASKS:  # The model was trained on pairs, but takes single texts.
        trained = trained._replace(text=(), label=None)
    names: tuple[str, ...] = ()
    if inputs is None and len(kinds) > 1:
        if text is not None and len(columns) != len(kinds):
            raise ValueError(
                f"The model takes the inputs {show_all(trained.text)} by name. Leave the text column out, or name one "
                "for each input, in that order."
            )
        columns, names = columns or trained.text, trained.text
    if isinstance(trained.label, tuple):
        label = trained.label if label is None and options.get("labelled", True) else label
        trained = trained._replace(label=None)
    label, *more = _text_columns(label) or [None]
    if more and not (task and (columns := columns or trained.text)):
        raise ValueError(
            "Several label columns are targets for task='regress'. Give that, and name the text or inputs."
        )
    return Request(
        (*columns, *more), kinds, task, names=names, label=label, more_labels=len(more), trained=trained, **options
    )


def read_like(trained: Columns, source: Any, *, label_separator: str | None = None, **options: Any) -> Dataset:
    """`read`, preferring the columns that a model was trained on."""
    if isinstance(source, Dataset):
        return source
    if label_separator is not None and not (isinstance(label_separator, str) and label_separator):
        raise ValueError(f"The label separator must be a string such as '|', not {show(label_separator)}.")
    request = _request(trained, **options)
    with _open(source, request) as opened:
        dataset = collect(opened, request, label_separator)
    for message in request.notices.messages(opened.place):
        warnings.warn(message, stacklevel=3)
    return dataset


def read_texts(
    source: PathLike | IO[bytes],
    *,
    text: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    format: str | None = None,
) -> Iterator[str | list[str]]:
    """Stream the inputs of a file or a binary stream, exactly one for each row and in order. Labels are not needed.

    >>> import io
    >>> list(read_texts(io.BytesIO(b"A fine film.\\n\\nDull.\\n")))
    ['A fine film.', '', 'Dull.']

    A table gives its text column, CoNLL gives lists of words, and a folder a text for each file. Other files, and
    streams, give a text for each line, as does `format="lines"`. The options are those of `read`.
    """
    for item, _ in read_rows(UNNAMED, source, text=text, encoding=encoding, format=format)[1]:
        yield item


def read_rows(trained: Columns, source: Any, **options: Any) -> tuple[Found, Iterator[tuple[Any, Any]]]:
    """`read_texts`, preferring the columns that a model was trained on. Each text comes with any whole row."""
    if not _is_file(source):
        raise TypeError(f"read_texts takes a path or a binary stream, not a value of type {type(source).__name__}.")
    request = _request(trained, labelled=False, **options)

    def rows() -> Iterator[tuple[Any, Any]]:
        with _open(source, request) as opened:
            yield from inputs_of(opened, request)
        for message in request.notices.messages(opened.place):
            warnings.warn(message, stacklevel=3)

    return request.found, rows()


def _text_columns(text: Any) -> tuple[Any, ...]:
    columns = () if text is None else tuple(text) if isinstance(text, list | tuple) else (text,)
    if text is not None and not 0 < len(columns) == len(set(map(repr, columns))):
        raise ValueError(f"Name at least one column, and none twice, but not {show(text, 80)}.")
    return columns


def _is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or callable(getattr(type(source), "read", None))


@contextlib.contextmanager
def _open(source: Any, request: Request) -> Iterator[Source]:
    if request.format not in (None, "parquet", *_READERS):
        raise ValueError(f"{show(request.format)} is not a format. Choose from {show_all([*_READERS, 'parquet'])}.")
    is_path = isinstance(source, str | os.PathLike)
    if not _is_file(source):
        yield read_object(source, request)
    elif is_path and os.path.isdir(source):
        yield read_folders(source, request)
    elif is_path and _is_parquet(source, request):
        yield read_parquet(source, request)
    elif request.format == "parquet":
        raise ValueError("Parquet cannot be read from a stream. Give the name of the file.")
    else:
        with open_lines(source, request.encoding) as lines:
            format = request.format or _format_of(lines, suffix_of(source) if is_path else None, request)
            yield _READERS[format](lines, request)


def _is_parquet(path: PathLike, request: Request) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):  # Looking into a pipe would use up its first bytes.
        return False
    with open_file(path) as file:
        return request.format == "parquet" or file.read(5) == b"PAR1\x15" or str(path).lower().endswith(".parquet")


def _format_of(lines: Lines, suffix: str | None, request: Request) -> str:
    wants_table = request.labelled or bool(request.text)
    if suffix is None and not wants_table:  # Looking ahead would keep someone at a terminal waiting.
        return "lines"
    named = _SUFFIXES.get(suffix or "")
    if named in ("jsonl", "conll"):
        return named
    filled = [line for line in lines.head() if line.strip()]
    if filled and 2 * sum(bool(re.search(r"(?<!\S)__label__", line)) for line in filled) > len(filled) and not named:
        return "fasttext"
    if named != "csv" and looks_like_conll(lines.head()):
        return "conll"
    if not named and filled and all(re.match(r'\s*\{\s*".*\}\s*$', line) for line in filled[:3]):
        return "jsonl"
    has_header = bool(filled) and roles_named(re.split('[,\t;|"]', filled[0][:1000]), request) == 2
    return named or ("csv" if wants_table or has_header else "lines")


_NAME, _PLACE = "the stream", rows_of(None)


def records_of(items: Iterable[Any], trained: Columns = UNNAMED, **options: Any) -> Iterator[Record]:
    """A record for each pair or dict that has a label, so that n records make n examples."""
    warned, request = False, _request(trained, **options)
    for record in item_records(enumerate(items), request, _NAME, _PLACE):
        if request.pairs or not is_unlabelled(record[2], request.task):
            yield record
        elif not warned:
            warned = True
            warnings.warn(f"Skipping the stream's rows with no label; the first is {_PLACE(record[0])}.", stacklevel=2)


def read_records(records: list[Record], trained: Columns = UNNAMED, **options: Any) -> Dataset:
    request = _request(trained, **options)
    data = collect(Source(_NAME, records, _PLACE), request, None)
    for message in request.notices.messages(_PLACE):
        warnings.warn(message, stacklevel=2)
    return data
