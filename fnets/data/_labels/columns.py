"""A column for each label, with a yes or a no."""

from collections.abc import Iterator
from typing import Any

from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import BadCell, plain, show

_FLAGS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "0.0", "false", "no", "n", ""], False)


def flag_of(cell: Any) -> bool | None:
    """True for a yes, False for a no or an empty cell, and None for any other cell."""
    try:
        value = plain(cell) or ""
    except BadCell:
        return None
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return None


def with_label_columns(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    names = reading.names_of(reading.choice.labels) or list(map(str, reading.wanted.labels))
    for example in examples:
        flags = list(map(flag_of, example.label))
        if None in flags:
            column = flags.index(None)
            raise ValueError(
                f"The column {show(names[column])} has {show(example.label[column])} in "
                f"{reading.place(example.position)}. With a column for each label, write 1 or 0. If the columns are "
                "numbers to predict, give task='regress' (--task regress)."
            )
        if reading.label_names:
            example.label = [1 if flag else 0 for flag in flags]
        else:
            example.label = [name for name, flag in zip(names, flags, strict=True) if flag]
        yield example
