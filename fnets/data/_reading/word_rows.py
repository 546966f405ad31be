"""A table with a word and its tag on each row, and a column that says which sentence the word is in."""

from collections.abc import Iterator
from typing import Any

from fnets._core import show
from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.source import BadCell, Record, Request, Source, plain


def with_sentences(source: Source, request: Request) -> Iterator[Record]:
    """A sentence starts where that column changes. An empty cell in it continues the sentence."""
    request.found.is_regrouped = True
    start, size, current, words, tags = 0, 0, None, list[Any](), list[Any]()
    for position, cells, label in source.records:
        try:
            word, sentence, tag = map(plain, (*cells, label if request.labelled else "-"))
        except BadCell as error:
            raise ValueError(f"A cell in {source.place(position)} {error}.") from None
        if not (word and isinstance(word, str) and tag and isinstance(tag, str)):
            raise ValueError(
                f"Expected a word and its tag in {source.place(position)}, but found {show(word)} and {show(tag)}. "
                "Fill them in. pandas reads words such as 'NA' as missing, unless it gets keep_default_na=False."
            )
        if words and sentence and sentence != current:
            yield start, words, tags if request.labelled else None
            words, tags, size = [], [], 0
        start, current, size = start if words else position, sentence or current, size + len(word) + 1
        if size > MAX_LENGTH:
            raise too_long(f"The sentence that starts in {source.place(start)}")
        words.append(word)
        tags.append(tag)
    if words:
        yield start, words, tags if request.labelled else None
