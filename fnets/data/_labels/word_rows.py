"""A table with a word and its tag on each row, and a column that says which sentence the word is in."""

from collections.abc import Iterator
from typing import Any

from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import MAX_LENGTH, BadCell, plain, show, too_long


def _cells_of(row: RawExample, reading: Reading) -> tuple[str, str, Any]:
    """The word, its tag and its sentence."""
    try:
        word = plain(row.input)
        tag = plain(row.label) if reading.wanted.labelled else "-"
        sentence = plain(row.group)
    except BadCell as error:
        raise ValueError(f"A cell in {reading.place(row.position)} {error}.") from None
    if not (word and isinstance(word, str) and tag and isinstance(tag, str)):
        raise ValueError(
            f"Expected a word and its tag in {reading.place(row.position)}, but found {show(word)} and {show(tag)}. "
            "Fill them in. pandas reads words such as 'NA' as missing, unless it gets keep_default_na=False."
        )
    return word, tag, sentence


def with_sentences(rows: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """A sentence starts where that column changes. An empty cell continues it. Its first row gives its weight."""
    current = None
    characters = 0
    for row in rows:
        word, tag, sentence = _cells_of(row, reading)
        if current is not None and sentence and sentence != current.group:
            yield current
            current = None
        if current is None:
            current = RawExample(row.position, [], [], row.weight, sentence)
            characters = 0
        characters += len(word) + 1
        if characters > MAX_LENGTH:
            raise too_long(f"The sentence that starts in {reading.place(current.position)}")
        current.input.append(word)
        current.label.append(tag)
    if current is not None:
        yield current
