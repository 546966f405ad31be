"""Labels that an option decodes: lists in a cell of text, by the task, and numbers, by their names."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fnets._core import count_of, peek, peek_until, show
from fnets.data._dataset import IGNORED_TAG
from fnets.data._reading.label_columns import flag_of
from fnets.data._reading.source import BadCell, Record, Request, Source, plain
from fnets.data._reading.structure import annotation_in, is_printed_list, printed_list, printed_words, words_of

_ROWS_SEEN = 100


def _converted(source: Source, convert: Callable[[Any, Any], tuple[Any, Any]]) -> Iterator[Record]:
    for position, cell, label in source.records:
        try:
            cell, label = convert(cell, label)
        except BadCell as error:
            raise ValueError(f"A cell in {source.place(position)} {error}.") from None
        yield position, cell, label


def with_printed_words(source: Source, request: Request) -> Iterator[Record]:
    """For a tagger to answer. A raw text stays whole, since its spans are found in it."""
    return _converted(source, lambda cell, row: (printed_words(cell), row))


def with_lists(source: Source, request: Request) -> Iterator[Record]:
    form, separator = request.expected_form, request.label_separator

    def convert(cell: Any, label: Any) -> tuple[Any, Any]:
        if type(label) is not str or label.startswith("{"):
            label = choices if isinstance(choices := annotation_in(label), list) else label  # Label Studio's.
        if form == "per word" and isinstance(label, str) and label.strip():
            if is_printed_list(label) and is_printed_list(cell) and not request.kinds:
                cell = printed_list(cell)  # Beside printed tags, even ids and words with no quotation marks are.
            label = printed_list(label) if is_printed_list(label) else label.split(separator)
        elif is_printed_list(label) and (form == "several" or request.label_names):
            label = printed_list(label)
        if form == "per word" and not request.kinds:
            cell = words_of(cell)
        elif (
            form == "one" and not isinstance(label, str) and isinstance(items := plain(label), list) and len(items) < 2
        ):
            label = items[0] if items else None
        return cell, label

    return _converted(source, convert)


def _is_row_of_flags(label: Any, names: Sequence[str]) -> bool:
    return isinstance(label, list) and len(label) == len(names) and None not in map(flag_of, label)


def _has_tags(cell: Any, label: Any) -> bool:
    """Whether one of the inputs is a sequence with a label for each of its items."""
    inputs = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, tuple) else [cell]
    return any((isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim)) and len(x) == len(label) for x in inputs)


def _are_flags(records: list[Record], names: Sequence[str], request: Request) -> bool:
    """Whether the labels are rows with a 0 or a 1 for each name, and neither tags nor the numbers of labels."""
    labelled = [(cell, label) for _, cell, label in records if label is not None]
    are_tags = sum(itertools.starmap(_has_tags, labelled)) > 0.75 * len(labelled)
    if request.expected_form == "per word" or (request.expected_form is None and are_tags):
        return False
    rows = [label for _, label in labelled if _is_row_of_flags(label, names)]
    # A list of labels would not have a number twice.
    return len(rows) == len(labelled) or any(len(set(map(flag_of, row))) < len(row) for row in rows)


def with_names(source: Source, request: Request) -> Iterator[Record]:
    """A negative number is no label, or a tag to ignore, as it is for Hugging Face."""
    _, records = peek(source.records, 1)
    names, known = request.label_names or request.found.class_names, request.trained.model_labels
    if not names or (known and not request.label_names and all(map(str.isdigit, known))):  # It learned the numbers.
        return records

    def split(cell: Any, label: Any) -> tuple[Any, Any]:
        if isinstance(value := plain(label), str) and request.label_separator:
            return cell, [part for part in value.split(request.label_separator) if part.strip()]
        return cell, None if isinstance(value, str) and not value.strip() else value

    records, count = _converted(Source(source.name, records, source.place), split), itertools.count(1)
    head, records = peek_until(records, lambda record: bool(record[2]) and next(count) == _ROWS_SEEN)
    are_flags = bool(request.label_names) and _are_flags(head, names, request)

    def name_of(item: Any) -> str | None:
        if not (value := plain(item)):
            return None
        found = re.fullmatch(r"\s*(-?\d{1,9})(\.0*)?\s*", value) if isinstance(value, str) else None
        if not found or (number := int(found[1])) >= len(names):
            raise BadCell(f"has the label {show(value)}, but the names are for the numbers 0 to {len(names) - 1}")
        return names[number] if number >= 0 else None

    def convert(cell: Any, value: Any) -> tuple[Any, Any]:
        if not isinstance(value, list):
            return cell, name_of(value)
        if not (are_flags and value):
            return cell, [name_of(item) or IGNORED_TAG for item in value]
        if not _is_row_of_flags(value, names):
            raise BadCell(f"is {show(value)}, but other rows have {count_of(len(names), 'flag')} of 0 or 1")
        own = [name for name, flag in zip(names, value, strict=True) if flag_of(flag)]
        return cell, own[0] if len(own) == 1 and request.expected_form == "one" else own

    return _converted(Source(source.name, records, source.place), convert)
