"""What a caller should know of some examples, such as that they were cut: a warning, or a mark on their records."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnets.runtime.messages import warn_the_caller

IS_CUT = "input_is_cut"
IS_UNKNOWN = "input_is_unknown"


class Mark(NamedTuple):
    """`name` is the key of a record, and `examples` are positions in the batch."""

    name: str
    examples: Sequence[int] | np.ndarray
    message: str


_collected: contextvars.ContextVar[list[Mark] | None] = contextvars.ContextVar("marks", default=None)


def mark(name: str, examples: Sequence[int] | np.ndarray, message: str) -> None:
    """Warn with the message, unless marks are being collected."""
    collected = _collected.get()
    if collected is None:
        warn_the_caller(message)
    else:
        collected.append(Mark(name, examples, message))


def marked_examples(marks: Sequence[Mark], name: str) -> list[int]:
    """The positions of the examples that have a mark of this name."""
    examples: list[int] = []
    for found in marks:
        if found.name == name:
            examples.extend(map(int, found.examples))
    return examples


@contextlib.contextmanager
def collecting_marks(marks: list[Mark] | None = None) -> Iterator[list[Mark]]:
    """Collect the marks that this thread makes in the block, in `marks` or a new list. They then give no warning."""
    if marks is None:
        marks = []
    token = _collected.set(marks)
    try:
        yield marks
    finally:
        _collected.reset(token)
