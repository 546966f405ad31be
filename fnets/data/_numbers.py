"""Reading a whole column of numbers, or of dates, in the one notation that its cells have."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fnets.runtime import BadCell, ColumnReader, Notation, NumberReader, parse_number

Where = Callable[[int], str]
"""From a cell's number to the start of a message, such as "The label in line 3 of 'train.csv'"."""


def read_column(texts: Sequence[str], reader: ColumnReader, where: Where) -> list[Any]:
    """Each distinct text is read once."""
    values: dict[str, Any] = dict.fromkeys(texts)
    try:
        for text in values:
            reader.survey(text)
        for text in values:
            values[text] = reader.read(text)
    except BadCell as error:
        raise ValueError(f"{where(texts.index(text))} {error}.") from None
    return [values[text] for text in texts]


def read_numbers(texts: Sequence[str], reader: NumberReader, where: Where) -> np.ndarray:
    """float64 `[texts]`, with NaN for a missing number."""
    numbers = reader.read_plain(texts)
    if numbers is None:
        return np.array(read_column(texts, reader, where), np.float64)
    return numbers


def numbers_of_cells(cells: Iterable[Any], asked: Notation, where: Where) -> np.ndarray:
    """`read_numbers`, for cells of any type."""
    texts = []
    typed = []
    for number, cell in enumerate(cells):
        if isinstance(cell, str):
            typed.append(np.nan)
            texts.append(cell)
            continue
        try:
            typed.append(parse_number(cell))
        except BadCell as error:
            raise ValueError(f"{where(number)} {error}.") from None
        texts.append("")
    written = read_numbers(texts, NumberReader(asked), where)
    return np.where(np.isnan(typed), written, typed)
