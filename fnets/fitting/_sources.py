"""Opening the data that `fit` is given, with the columns that its options and any trained model call for."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fnets._examples import Dataset, columns_of, label_counts
from fnets._tables import ALL_COLUMNS
from fnets.data import dataset_of, read_like, stream_examples
from fnets.inference import Model
from fnets.runtime import INPUTS, UNNAMED, Columns, Input, find_kind, reading_of

Passes = Iterator[Iterable[Any]]
"""For each pass over a stream, its examples."""


def trained_columns(start_from: Model | None, data: Dataset | None = None) -> Columns:
    """The columns of the training data or, where it has no names, of the starting point."""
    if data is not None and columns_of(data)._replace(notations=()) != UNNAMED:
        return columns_of(data)
    if start_from is None:
        return UNNAMED
    return reading_of(start_from)


def later_columns(start_from: Model | None, data: Dataset) -> Columns:
    """How to read the validation and test examples that go with this training data."""
    known = start_from.labels if start_from else []
    labels = dict.fromkeys([*known, *label_counts(data)])
    return trained_columns(start_from, data)._replace(model_task=data.task, model_labels=tuple(labels))


def is_one_kind(inputs: Any) -> bool:
    """Whether the option `inputs` is a kind of input, such as "ids", and not a choice of columns."""
    return not (inputs is None or inputs == ALL_COLUMNS or isinstance(inputs, Mapping | list | tuple))


def options_of_read(trained: Columns, task: Any, inputs: Any) -> dict[str, Any]:
    """The options of `read` that follow from the options of `fit`."""
    if not is_one_kind(inputs):
        return {"trained": trained, "task": task, "inputs": inputs}
    if isinstance(inputs, Input):
        kind = type(inputs)
    else:
        kind = find_kind(inputs, Input, INPUTS, "input")
    return {"trained": trained._replace(kinds=(kind.name,)), "task": task}


def open_source(source: Any, shuffle_buffer: int | None, reading: dict[str, Any]) -> tuple[Dataset, Passes | None]:
    """All the examples; or a stream's first examples, and its passes. An iterator has only one pass."""
    if shuffle_buffer is None:
        return read_like(source=source, **reading), None
    is_table = isinstance(source, str | bytes | tuple | dict) or hasattr(source, "columns")
    if is_table or not isinstance(source, Iterable):
        raise TypeError(
            "shuffle_buffer is for an iterable of examples. A file or a table is shuffled whole without it."
        )
    if isinstance(source, Dataset) and (source.weights is not None or source.soft_labels is not None):
        raise ValueError(
            "As a stream, these examples would lose their weights or soft labels. Leave shuffle_buffer out."
        )
    items = iter(source)
    examples = stream_examples(items, **reading)
    head = list(itertools.islice(examples, shuffle_buffer))
    passes: Passes = iter([itertools.chain(head, examples)])
    if items is not source:  # It is no iterator, so it starts again.
        passes = itertools.chain(passes, (stream_examples(source, **reading) for _ in itertools.count()))
    return dataset_of(head, **reading), passes
