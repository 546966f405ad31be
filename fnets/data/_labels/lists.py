"""Labels that an option decodes: lists in a cell of text, by the task, and numbers, by their names."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fnets.data._labels.columns import flag_of
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import (
    IGNORED_TAG,
    BadCell,
    LabelForm,
    annotation_in,
    count_of,
    is_printed_list,
    peek_until,
    plain,
    printed_list,
    printed_words,
    show,
    words_of,
)

_ROWS_SEEN = 100


def _rewritten(
    examples: Iterator[RawExample], reading: Reading, rewrite: Callable[[RawExample], None]
) -> Iterator[RawExample]:
    for example in examples:
        try:
            rewrite(example)
        except BadCell as error:
            raise ValueError(f"A cell in {reading.place(example.position)} {error}.") from None
        yield example


def with_printed_words(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """For a tagger to answer. A raw text stays whole, since its spans are found in it."""

    def rewrite(example: RawExample) -> None:
        example.input = printed_words(example.input)

    return _rewritten(examples, reading, rewrite)


def _split_alike(text: Any, tags: int, separator: str | None) -> Any:
    """The words of a text that has its tags' separator between them. Any other input is returned as it is."""
    if separator and isinstance(text, str) and tags > 1 and text.count(separator) == tags - 1:
        return text.split(separator)
    return text


def with_lists(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    form = reading.expected_form

    def rewrite(example: RawExample) -> None:
        label = example.label
        if type(label) is not str or label.startswith("{"):
            choices = annotation_in(label)  # Label Studio's.
            if isinstance(choices, list):
                label = choices
        if form == "per word" and isinstance(label, str) and label.strip():
            if is_printed_list(label) and is_printed_list(example.input) and not reading.kinds:
                # Beside printed tags, even ids and words with no quotation marks are a printed list.
                example.input = printed_list(example.input)
            if is_printed_list(label):
                label = printed_list(label)
            else:
                label = label.split(reading.label_separator)
                example.input = _split_alike(example.input, len(label), reading.label_separator)
        elif (form == "several" or reading.label_names) and is_printed_list(label):
            label = printed_list(label)
        if form == "per word" and not reading.kinds:
            example.input = words_of(example.input)
        elif form == "one" and not isinstance(label, str):
            items = plain(label)
            if isinstance(items, list) and len(items) < 2:
                label = next(iter(items), None)
        example.label = label

    return _rewritten(examples, reading, rewrite)


def _is_row_of_flags(label: Any, names: Sequence[str]) -> bool:
    return isinstance(label, list) and len(label) == len(names) and None not in map(flag_of, label)


def _has_tags(example: RawExample) -> bool:
    """Whether one of the inputs is a sequence with a label for each of its items."""
    if isinstance(example.input, dict):
        inputs = list(example.input.values())
    elif isinstance(example.input, tuple):
        inputs = list(example.input)
    else:
        inputs = [example.input]
    sequences = [x for x in inputs if isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim)]
    return any(len(x) == len(example.label) for x in sequences)


def _are_flags(head: list[RawExample], names: Sequence[str], form: LabelForm | None) -> bool:
    """Whether the labels are rows with a 0 or a 1 for each name, and neither tags nor the numbers of labels."""
    labelled = [example for example in head if example.label is not None]
    are_tags = sum(map(_has_tags, labelled)) > 0.75 * len(labelled)
    if form == "per word" or (form is None and are_tags) or any(example.shares for example in head):
        return False
    rows = [example.label for example in labelled if _is_row_of_flags(example.label, names)]
    # A list of labels would not have a number twice.
    return len(rows) == len(labelled) or any(len(set(map(flag_of, row))) < len(row) for row in rows)


def _name_of(item: Any, names: Sequence[str]) -> str | None:
    value = plain(item)
    if not value:
        return None
    found = None
    if isinstance(value, str):
        found = re.fullmatch(r"\s*(-?\d{1,9})(\.0*)?\s*", value)
    if not found or int(found[1]) >= len(names):
        raise BadCell(f"has the label {show(value)}, but the names are for the numbers 0 to {len(names) - 1}")
    number = int(found[1])
    if number < 0:
        return None
    return names[number]


def with_names(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """A negative number is no label, or a tag to ignore, as it is for Hugging Face."""
    names = reading.label_names or reading.class_names
    known = reading.trained.model_labels
    has_learned_the_numbers = bool(known) and not reading.label_names and all(map(str.isdigit, known))
    if not names or has_learned_the_numbers:
        return examples

    def split(example: RawExample) -> None:
        label = plain(example.label)
        if isinstance(label, str) and reading.label_separator:
            label = [part for part in label.split(reading.label_separator) if part.strip()]
        elif isinstance(label, str) and not label.strip():
            label = None
        example.label = label

    counter = itertools.count(1)
    examples = _rewritten(examples, reading, split)
    head, examples = peek_until(examples, lambda example: bool(example.label) and next(counter) == _ROWS_SEEN)
    are_flags = bool(reading.label_names) and _are_flags(head, names, reading.expected_form)

    def name(example: RawExample) -> None:
        label = example.label
        if not isinstance(label, list):
            example.label = _name_of(label, names)
        elif not (are_flags and label):
            example.label = [_name_of(item, names) or IGNORED_TAG for item in label]
        elif _is_row_of_flags(label, names):
            own = [name for name, flag in zip(names, label, strict=True) if flag_of(flag)]
            if len(own) == 1 and reading.expected_form == "one":
                example.label = own[0]
            else:
                example.label = own
        else:
            raise BadCell(f"is {show(label)}, but other rows have {count_of(len(names), 'flag')} of 0 or 1")

    return _rewritten(examples, reading, name)
