"""Cells that list several texts: the partners of a query, and the references of a source."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fnets._tables import key_of
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import SeveralCells, is_blank, is_missing, peek, printed_words

_ROWS_SEEN = 100
_MOST_NEGATIVES = 7  # Of one example. Each goes through the net, and a further example takes the rest.


def _listed(cell: Any) -> list[str] | None:
    """The strings of a list, printed or not. None for any other cell."""
    cell = printed_words(cell)
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if type(cell) in (list, tuple) and all(isinstance(text, str) for text in cell):
        return list(cell)
    return None


def _texts_in(cell: Any) -> list[Any]:
    listed = _listed(cell)
    if listed is not None:
        return listed
    if is_missing(cell):
        return []
    return [cell]


def _lists_partners(example: RawExample) -> bool:
    """Beside a first text that is one string, a list is not the words of another."""
    if not isinstance(example.input, SeveralCells) or _listed(example.input[0]) is not None:
        return False
    return any(_listed(cell) for cell in example.input[1:])


def _negatives(example: RawExample) -> list[Any]:
    return [text for cell in example.input[2:] for text in _texts_in(cell)]


def with_single_partners(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """A pair for each positive, with the negatives as further inputs.

    All examples need as many negatives, so a short list is repeated. Without any, the positive stands in, which `match`
    never counts as wrong.
    """
    head, examples = peek(examples, _ROWS_SEEN)
    if not any(map(_lists_partners, head)):
        yield from examples
        return
    longest = max(len(_negatives(example)) for example in head)
    width = min(longest, _MOST_NEGATIVES)
    has_column_of_negatives = len(head[0].input) > 2
    if has_column_of_negatives:
        width = max(width, 1)
    for example in examples:
        if not is_blank(example.label):
            raise ValueError(
                f"The score in {reading.place(example.position)} is for a list of texts. Give each its own row."
            )
        query = example.input[0]
        positives = _texts_in(example.input[1])
        negatives = _negatives(example)
        if not positives:
            reading.notices.count("Skipped {rows} with no positive text", example.position)
            continue
        count = max(len(positives), math.ceil(len(negatives) / max(width, 1)))
        supply = itertools.cycle(negatives)
        for positive in itertools.islice(itertools.cycle(positives), count):
            further = itertools.islice(supply, width) if negatives else [positive] * width
            yield dataclasses.replace(example, input=SeveralCells([query, positive, *further]))


def with_single_references(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """An example for each reference, where the labels list several. A list in which no string has a space is tokens."""
    head, examples = peek(examples, _ROWS_SEEN)
    listed: list[str] = []
    for example in head:
        if not isinstance(example.label, str):
            listed += _listed(example.label) or []
    is_named_so = any(key_of(name) in ("references", "refs") for name in reading.names_of(reading.choice.labels))
    if not is_named_so and not any(len(text.split()) > 1 for text in listed):
        yield from examples
        return
    for example in examples:
        references: list[Any] = _texts_in(example.label) or [None]
        yield from (dataclasses.replace(example, label=reference) for reference in references)
