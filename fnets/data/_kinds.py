"""The kind of a column of single values, where neither the user nor the source has named it.

It is a number if its cells are numbers, a date if they are dates, a category if they are short strings that repeat, and
otherwise a text.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fnets.data._numbers import Where
from fnets.runtime import (
    BadCell,
    Category,
    Date,
    DateReader,
    Input,
    Number,
    NumberReader,
    says_missing,
    show,
    spelling_key,
    unit_of,
)

LONGEST_VALUE = 200  # Bytes. A longer cell can only be a text.
_MOST_WORDS_OF_A_CATEGORY = 3
_MOST_NEW = 0.1  # The share of a category's cells whose value occurs only once.
_NAME_THE_KIND = "Correct it, or name the column's kind: {!r}, 'category' or 'text'"


def _are_categories(counts: collections.Counter[str]) -> bool:
    if any(len(text.split()) > _MOST_WORDS_OF_A_CATEGORY or 2 * len(text.encode()) > LONGEST_VALUE for text in counts):
        return False
    by_key: collections.Counter[str] = collections.Counter()
    for text, count in counts.items():
        by_key[spelling_key(text)] += count
    return list(by_key.values()).count(1) <= _MOST_NEW * counts.total()


def are_codes(texts: Sequence[str]) -> bool:
    """For a column that its source declares to be strings: whether its digits name something, as postcodes do."""
    counts = collections.Counter(filter(None, texts))
    if not counts or not all(map(str.isdigit, counts)):
        return False
    return _are_categories(counts) or any(len(text) > 1 and text.startswith("0") for text in counts)


def _misfits(counts: collections.Counter[str], typed: int, read: Callable[[str], Any]) -> list[str] | None:
    """The texts that `read` refuses, or None if they are half of the cells or more. `typed` cells fit already."""
    half = (counts.total() + typed) / 2
    misfits = []
    cells = 0
    for text, count in counts.items():
        try:
            read(text)
        except BadCell:
            misfits.append(text)
            cells += count
            if cells >= half:
                return None
    return misfits


def _have_several_units(numbers: Iterable[str]) -> bool:
    units = set(map(unit_of, numbers)) - {""}
    return len(units) > 1


def _plain_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise BadCell from None


def guess_kind(texts: Sequence[str], typed: int, where: Where, *, is_text_likely: bool) -> type[Input] | None:
    """`Number`, `Date` or `Category`, or None for a text.

    Args:
        typed: how many further cells are numbers already.
        is_text_likely: take it for a text unless it is plain numbers, as the source of a translation would be.
    """
    counts = collections.Counter(text for text in texts if not says_missing(text))
    if not counts:
        return Number if typed else None
    read_number = _plain_number if is_text_likely else NumberReader.readings
    misfits = _misfits(counts, typed, read_number)
    if misfits == [] and _have_several_units(counts) and _are_categories(counts):
        return Category
    kind: type[Input] = Number
    if misfits is None and not (typed or is_text_likely):
        kind = Date
        misfits = _misfits(counts, 0, DateReader.readings)
    if misfits:
        raise ValueError(
            f"{where(texts.index(misfits[0]))} is {show(misfits[0])}, but most of that column is {kind.name}s. "
            f"{_NAME_THE_KIND.format(kind.name)}."
        )
    if misfits is not None:
        return kind
    if _are_categories(counts) and not is_text_likely:
        return Category
    return None
