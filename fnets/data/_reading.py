"""Reading in three steps: a format gives a table, its columns are chosen, and inputs and task parse the cells."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from fnets._examples import Dataset, columns_of
from fnets._tables import Choice, is_file, numbered, open_table, table_of_items
from fnets.data._ambiguities import refuse_ambiguities
from fnets.data._collecting import collect, is_unlabelled
from fnets.data._packers import Packers
from fnets.data._raw_examples import examples_of
from fnets.data._reading_plan import RawExample, Reading, plan_reading, with_table
from fnets.runtime import UNNAMED, Columns, PathLike, as_names, peek, warn_the_caller

_ROWS_SURVEYED = 200  # For the notation of numbers and dates, in rows that are answered as they are read.


def read(
    source: Any,
    *,
    text: str | int | Sequence[str | int] | None = None,
    inputs: str | Sequence[str] | Mapping[str, Any] | None = None,
    label: str | int | Sequence[str | int] | None = None,
    sentence: str | int | None = None,
    series: str | int | bool | None = None,
    weight: str | int | None = None,
    task: Any = None,
    encoding: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    header: bool | int | None = None,
    sheet: str | int | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    offsets: str | None = None,
    overlaps: str | None = None,
    label_separator: str | None = None,
    label_names: Sequence[str] | None = None,
    merge_labels: bool = True,
) -> Dataset:
    """Read labelled examples from a file, a folder, a table or a list.

    >>> read({"review": ["A fine film.", "Dull."], "stars": [5, 1]})[0]
    ('A fine film.', '5')

    Args:
        source: The path of a file (CSV, TSV, JSON, Parquet, a workbook, fastText, CoNLL or .ts) or of a folder with a
            folder for each class; a tuple of two paths, of parallel texts; a pandas, Polars or Arrow table; a Hugging
            Face dataset; a dict of columns; an iterable of (text, label) pairs or of dicts; a tuple (texts, labels); or
            a Dataset, which is returned.
            The exports of doccano, Label Studio, Prodigy and spaCy are recognised in any of those.
        text: The name of the text column, or its number from 0. Needed only if the column is not obvious. The columns
            of a list are joined by spaces. "translation.en" is the key "en" in a column of dicts.
        inputs: In place of `text`, columns to keep apart: their names, or a dict from each to its kind: "text",
            "characters", "words", "ids", "vectors", "number", "date", "category" or one of your own. The name "all"
            stands for every other column. Without a kind, a column has the type that its source declares, or else is
            what its cells are: numbers, dates, a "category" of short strings that repeat, or a "text".
        label: The name or the number of the label column. A list names a column of yes or no for each label, or the
            targets to regress on. False says that pairs have no scores, or that texts have no targets. A label may be
            soft: a dict from each name to its probability.
        sentence: For a table with a word and its tag on each row, the column that says which sentence it is in.
        series: For a table with a frame on each row, the column that says which series it is in. The `inputs` are
            then the channels. True says that each row is a series, with a frame in each column.
        weight: The column that says how much each example counts in training. An example of weight 0 is left out there.
        task: The name or the class of one of `fnets.tasks`. With "regress", the labels are numbers, and with
            "generate" and "transcribe" texts. For a language model, "generate" also takes conversations or plain
            texts, with no label. With "match", the examples are pairs of texts, with a score or no
            label. With "multilabel" or "tag", a cell of text may hold a list. By default the labels' form tells
            "classify" from those two.
        encoding: The encoding of a file that is not UTF-8 and has no byte-order mark, such as "cp1252".
        format: "csv", "tsv", "json", "jsonl", "parquet", "workbook", "fasttext", "conll", "ts" or "folder", if name and
            content do not tell.
        separator: What stands between a row's cells, or "tab". With a space or several characters, lines are split with
            no quoting. For fastText, the one that ends a label.
        quoting: The mark around a cell that holds the separator, or "none" if marks are ordinary text.
        header: False if there is none, True if it is the first line that is not empty, or its line's number, from 1.
        sheet: The name of a workbook's sheet, or its number from 0.
        decimal: The mark before a number's fraction, "." or ",", for a column whose cells do not tell.
        day_first: Whether 01/02/2024 is the first of February, for a column whose cells do not tell.
        offsets: What the offsets of spans count: "characters", or the "utf-16" units of a browser.
        overlaps: With "longest", keep the longest of spans that overlap.
        label_separator: What stands between several labels in one cell, such as "|".
        label_names: The names of labels or tags that are numbers from 0, or of the places in a row of 0s and 1s.
        merge_labels: Whether labels that differ only in case or spacing are one.

    Whatever cannot be read for certain raises ValueError, naming the line and any option that settles it. Rows
    that are skipped or changed are reported in one warning for each kind.
    """
    options = {
        "text": text,
        "inputs": inputs,
        "label": label,
        "sentence": sentence,
        "series": series,
        "weight": weight,
        "encoding": encoding,
        "format": format,
        "separator": separator,
        "quoting": quoting,
        "header": header,
        "sheet": sheet,
        "decimal": decimal,
        "day_first": day_first,
        "offsets": offsets,
        "overlaps": overlaps,
        "label_separator": label_separator,
        "label_names": label_names,
        "task": task,
    }
    if isinstance(source, Dataset):
        _refuse_other_options(source, options)
    return read_like(UNNAMED, source, merge_labels=merge_labels, **options)


def _refuse_other_options(data: Dataset, options: Mapping[str, Any]) -> None:
    """A Dataset takes only the options that repeat its own text, label and task."""
    columns = columns_of(data)
    own = {"text": columns.text or ("text",), "label": as_names(columns.label or "label")}
    for option, value in options.items():
        if value is None:
            continue
        if option == "task":
            is_own = getattr(value, "name", value) == data.task
        elif isinstance(value, list | tuple):
            is_own = own.get(option) == tuple(value)
        else:
            is_own = own.get(option) == (value,)
        if not is_own:
            raise ValueError(
                f"The option {option} cannot apply to a Dataset, which is read already. Give it where the source is "
                "read."
            )


def read_texts(
    source: PathLike | IO[bytes],
    *,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | bool | None = None,
    sentence: str | int | None = None,
    series: str | int | bool | None = None,
    encoding: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    header: bool | int | None = None,
    sheet: str | int | None = None,
    decimal: str | None = None,
) -> Iterator[Any]:
    """Stream the inputs of a file or a binary stream, exactly one for each row and in order. Labels are not needed.

    >>> import io
    >>> list(read_texts(io.BytesIO(b"A fine film.\\n\\nDull.\\n")))
    ['A fine film.', '', 'Dull.']

    A table gives its text column, CoNLL gives lists of words, and a folder a text for each file. Other files, and
    streams, give a text for each line, as does `format="lines"`. The options are those of `read`. With `series`, it
    gives frames, `text` names their channels, and `label` a column to leave out.
    """
    _, rows = stream_rows(
        UNNAMED,
        source,
        text=text,
        label=label,
        sentence=sentence,
        series=series,
        encoding=encoding,
        format=format,
        separator=separator,
        quoting=quoting,
        header=header,
        sheet=sheet,
        decimal=decimal,
    )
    for item, _ in rows:
        yield item


def read_like(trained: Columns, source: Any, **options: Any) -> Dataset:
    """`read`, preferring the columns that a model was trained on."""
    if isinstance(source, Dataset):
        return source
    reading = plan_reading(trained, **options)
    with open_table(source, reading.query) as table:
        reading = with_table(reading, table)
        dataset = collect(examples_of(reading), reading)
    refuse_ambiguities(dataset, reading)
    _report(reading)
    return dataset


def _report(reading: Reading, first: int = 0) -> None:
    for message in reading.notices.messages(reading.place)[first:]:
        warn_the_caller(message)


@dataclasses.dataclass
class RowLayout:
    """What `stream_rows` has learned of its source, once the first row has been read."""

    header: list[str] = dataclasses.field(default_factory=lambda: ["text"])  # A name for each cell of a whole row.
    is_folder: bool = False


def stream_rows(
    trained: Columns, source: Any, *, whole_rows: bool = False, **options: Any
) -> tuple[RowLayout, Iterator[tuple[Any, Any]]]:
    """`read_texts`, preferring the columns that a model was trained on.

    Each input comes with the cells of its row, or None: a folder's always, and a table's with `whole_rows`.
    """
    if not is_file(source):
        raise TypeError(f"read_texts takes a path or a binary stream, not a value of type {type(source).__name__}.")
    planned = plan_reading(trained, labelled=False, **options)
    layout = RowLayout()

    def rows() -> Iterator[tuple[Any, Any]]:
        with open_table(source, planned.query) as table:
            reading = with_table(planned, table)
            layout.is_folder = table.format == "folder"
            kept: Sequence[int] = ()
            if layout.is_folder:
                kept = [0, 1]
            elif whole_rows and reading.choice.series is not None:
                kept = [reading.choice.series]
            elif whole_rows and table.choice is None and reading.wanted.sentence is None:
                kept = range(len(table.columns))
            layout.header = [str(table.columns[column]) for column in kept] or ["text"]
            packers = Packers(reading)
            examples = examples_of(reading, kept)
            if isinstance(source, str | os.PathLike) or table.format in ("csv", "tsv"):  # These are read ahead anyway.
                surveyed = _ROWS_SURVEYED if any(reading.kinds) else 0
                head, examples = peek(examples, surveyed)
                for example in head:
                    packers.survey(example)
            for example in examples:
                kept_cells = example.label if kept else None
                yield packers.input_of(example), kept_cells
        _report(reading)

    return layout, rows()


def stream_examples(items: Iterable[Any], trained: Columns = UNNAMED, **options: Any) -> Iterator[RawExample]:
    """Each pair or dict of a stream that has a label, so that n of them make n examples of a Dataset.

    A stream may have no end, so each kind of skipped or changed row is reported when it first occurs.
    """
    reading = plan_reading(trained, **options)
    if reading.wanted.all_others:
        raise ValueError("A stream has no header that would say which columns are 'all'. Name each of them in inputs.")
    table = table_of_items(numbered(items), reading.query, reading.table.name, reading.table.place)
    reading = with_table(reading, table)
    reported = 0
    for example in examples_of(reading):
        if is_unlabelled(example, reading):
            reading.notices.count("Skipping the stream's rows with no label", example.position)
        else:
            yield example
        if len(reading.notices) > reported:
            _report(reading, reported)
            reported = len(reading.notices)


def dataset_of(examples: list[RawExample], trained: Columns = UNNAMED, **options: Any) -> Dataset:
    """A Dataset of some examples that `stream_examples` gave."""
    reading = plan_reading(trained, **options)
    if reading.wanted.writes and all(example.label is None for example in examples):
        reading = dataclasses.replace(reading, choice=Choice([0]))
    dataset = collect(examples, reading)
    refuse_ambiguities(dataset, reading)
    _report(reading)
    return dataset
