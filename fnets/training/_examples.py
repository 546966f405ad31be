"""From what `fit` is given to ids and targets: the labels, the vocabulary and the validation split."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fnets._ids import token_counts
from fnets._inference._model import Model, encode, predictor_of
from fnets._inference._predictor import TASKS
from fnets._inference._tasks import Task
from fnets._messages import count_of, show, show_all
from fnets._ragged import Ragged
from fnets.data import Dataset, Tokenizer
from fnets.data._dataset import columns_of, label_counts
from fnets.data._labels import mostly_distinct
from fnets.data._read import read_like
from fnets.data._source import UNNAMED, Columns
from fnets.data._stream import read_records, records_of
from fnets.training._batches import Shuffled, Streamed, hold_out
from fnets.training._contract import choose_tokenizer
from fnets.training._evaluate import spelled_as, targets_of, text_hashes, warn_of_overlap
from fnets.training._settings import Settings

Passes = Iterator[Iterable[Any]]


@dataclasses.dataclass
class Encoded:
    data: Dataset
    ids: Ragged
    targets: Any


@dataclasses.dataclass
class Examples:
    task: Task
    tokenizer: Tokenizer | None
    vocab_size: int  # The rows that an embedding needs.
    given: Encoded  # Of a stream, its first examples.
    rows: np.ndarray  # Those of `given` that are trained on.
    hashes: np.ndarray  # Of their texts.
    validation: Encoded | None
    source: Shuffled | Streamed


def trained_columns(start_from: Model | None, data: Dataset | None = None) -> Columns:
    """Those of the training data or, where it has no names, of the starting point."""
    if data is not None and columns_of(data) != UNNAMED:
        return columns_of(data)
    return UNNAMED if start_from is None else predictor_of(start_from).columns


def describe_reading(data: Dataset) -> str:
    counts, columns = label_counts(data), str(columns_of(data))
    single = [label for label, count in counts.items() if count == 1]
    rare = f" ({show_all(single, 3)} only once)" if single else ""
    labels = count_of(len(counts), "tag" if data.task == "tag" else "label")
    return f"Read {count_of(len(data), 'example')} with {labels}{rare}{columns and '; '}{columns}."


def _warn_of_distinct_labels(task: Task, data: Dataset, unvalidated: bool) -> None:
    if data.task == "classify" and mostly_distinct(len(task.labels), len(data)):
        column = columns_of(data).label
        warnings.warn(
            f"There are {len(task.labels):,} labels for {len(data):,} examples, too few of each to learn from"
            f"{' or to hold any out for validation' * unvalidated}. "
            + (f"Is {show(column)} the column of labels?" if column else "Are these the right labels?"),
            stacklevel=5,
        )


def open_source(source: Any, shuffle_buffer: int | None, trained: Columns) -> tuple[Dataset, Passes | None]:
    """All the examples; or a stream's first ones, and its passes. An iterator has only one."""
    if shuffle_buffer is None:
        return read_like(trained, source), None
    if isinstance(source, str | bytes | tuple | dict) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise TypeError(
            "shuffle_buffer is for an iterable of examples. A file or a table is shuffled whole without it."
        )
    items = iter(source)
    records = records_of(items)
    head = list(itertools.islice(records, shuffle_buffer))
    later = () if items is source else map(records_of, itertools.repeat(source))
    return read_records(head), itertools.chain([itertools.chain(head, records)], later)


def _check_classes(module: Any, task: Task, data: Dataset) -> None:
    classes = getattr(module, "classes", None)
    if isinstance(classes, int) and 0 <= classes < len(task.labels):
        label = task.labels[classes]
        where = (n for n, own in enumerate(data.labels) if label in ([own] if isinstance(own, str) else own))
        raise ValueError(
            f"The label {show(label)} at {data.origin(next(where, 0))} is beyond the model's {classes} classes: the "
            f"data has {len(task.labels)} labels. Correct it, or leave the field 'classes' None."
        )


def _check_ids(data: Dataset, ids: Ragged, rows: int | None, *, may_pad: bool = False) -> int:
    """The rows that the user's own ids need. With `may_pad`, the embedding has the last word on one past the table."""
    values = np.asarray(ids.values)
    if len(bad := np.flatnonzero((values < 0) | (values >= (math.inf if rows is None else rows + may_pad)))):
        example = int(np.searchsorted(np.cumsum(token_counts(ids, np.arange(len(ids)))), bad[0], side="right"))
        remedy = "Ids start at 0" if values[bad[0]] < 0 else f"Train with a vocab_size of {values.max() + 1} or more"
        raise ValueError(
            f"word id {values[bad[0]]} in sequence {example}, at {data.origin(example)}, is outside the table"
            f"{'' if rows is None else f' of {rows} rows'}. {remedy}."
        )
    return int(values.max(initial=0)) + 1


def _rows_for_ids(module: Any, asked: int | None, start_from: Model | None, parts: Iterable[Encoded]) -> int:
    """The size that the module, the starting point or the option fixes, or else the least that holds every id."""
    fixed = getattr(module, "vocab_size", None) or (start_from and predictor_of(start_from).sizes["vocab_size"])
    needed = max(_check_ids(part.data, part.ids, fixed or asked, may_pad=bool(fixed)) for part in parts)
    return fixed or asked or needed


def _task_for(data: Dataset, start_from: Model | None) -> Task:
    return TASKS[data.task].learn(data) if start_from is None else predictor_of(start_from).task


def check_test(test: Dataset, data: Dataset, valid: Dataset | None, start_from: Model | None, rows: int | None) -> None:
    """Raise now what scoring `test` would raise after training on `data`, with `rows` as the option `vocab_size`."""
    with warnings.catch_warnings(action="ignore"):  # Training and scoring give theirs.
        task = _task_for(data, start_from)
        targets_of(task, spelled_as(task, test))
    if test.has_ids != data.has_ids:
        raise ValueError("The training and the test examples must both hold texts, or both ids. Give them in one form.")
    if test.has_ids:
        parts = (Encoded(part, encode(part.texts, None, task, None), None) for part in (data, valid) if part)
        _check_ids(test, encode(test.texts, None, task, None), _rows_for_ids(None, rows, start_from, parts))


def prepare_examples(
    module: Any,
    data: Dataset,
    passes: Passes | None,
    settings: Settings,
    *,
    valid: Any,
    tokenizer: Any,
    start_from: Model | None,
) -> Examples:
    task = _task_for(data, start_from)
    data = spelled_as(task, data)
    targets = targets_of(task, data, training=True)
    _check_classes(module, task, data)
    held_out = None if valid is None else spelled_as(task, read_like(trained_columns(start_from, data), valid))
    held_out_targets = None if held_out is None else targets_of(task, held_out)
    rows, valid_rows = hold_out(task.strata(targets), settings.valid_fraction if valid is None else 0, settings.seed)
    if start_from is None and passes is None:
        _warn_of_distinct_labels(task, data, valid is None and settings.valid_fraction > 0 and not len(valid_rows))

    most = min(filter(None, (settings.vocab_size, getattr(module, "vocab_size", None))), default=None)
    tokenizer = choose_tokenizer(module, data[rows], tokenizer, most) if start_from is None else start_from.tokenizer
    given = Encoded(data, encode(data.texts, tokenizer, task, module), targets)
    hashes, validation = text_hashes(data[rows]), None
    if held_out is not None:
        warn_of_overlap(hashes, held_out, "validation")
        validation = Encoded(held_out, encode(held_out.texts, tokenizer, task, module), held_out_targets)
    elif len(valid_rows):
        validation = Encoded(data[valid_rows], given.ids[valid_rows], targets[valid_rows])
    parts = filter(None, (given, validation))
    size = tokenizer.vocab_size if tokenizer else _rows_for_ids(module, settings.vocab_size, start_from, parts)

    def encode_block(records: list[Any]) -> dict[str, Any]:
        block = spelled_as(task, read_records(records))
        ids = encode(block.texts, tokenizer, task, module)
        if tokenizer is None and hasattr(module, "vocab_size"):
            _check_ids(block, ids, size, may_pad=module.vocab_size is not None)
        return {"ids": ids, "targets": targets_of(task, block, training=True)}

    source = (
        Shuffled({"ids": given.ids, "targets": targets}, rows, settings)
        if passes is None
        else Streamed(passes, valid_rows, encode_block, settings)
    )
    return Examples(task, tokenizer, size, given, rows, hashes, validation, source)
