"""Checking texts, and taking them a block at a time, so that a corpus need not fit in memory."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fnets.runtime.limits import check_text
from fnets.runtime.messages import show
from fnets.runtime.words import word_offsets

_BLOCK = 2_000_000  # Characters.
_OVERHEAD = 50  # What a text or a word costs besides its characters.

Block = tuple[list[str], list[int] | None]
"""Texts and None; or the words of some sentences, end to end, and how many each sentence has."""


def check_texts(texts: Any) -> None:
    """Refuse a table, a single string, and anything that cannot be iterated over."""
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")
    if is_table or isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        if isinstance(texts, str):
            found = "one string"
        else:
            found = f"a value of type {type(texts).__name__}"
        remedy = "Pass its column of texts" if is_table else "For one text, pass [text]"
        raise TypeError(f"Expected a list of texts, but got {found}. {remedy}.")


def blocks_of(texts: Iterable[Any]) -> Iterator[Block]:
    """The texts in blocks of about `_BLOCK` characters. The first text decides whether all are lists of words."""
    check_texts(texts)
    strings: list[str] = []
    counts: list[int] = []
    size = 0
    split = False
    for index, text in enumerate(texts):
        if index == 0:
            split = not isinstance(text, str)
        if isinstance(text, str) and not split:
            strings.append(text)
            whole = text
        else:
            words = _words_of(text, index, split)
            strings += words
            counts.append(len(words))
            whole = " ".join(words)
            size += _OVERHEAD * len(words)
        check_text(whole, index)
        size += len(whole) + _OVERHEAD
        if size > _BLOCK:
            yield strings, counts if split else None
            strings = []
            counts = []
            size = 0
    if size:
        yield strings, counts if split else None


def _words_of(text: Any, index: int, split: bool) -> list[str]:
    words = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(words, str | list | tuple):
        raise TypeError(f"Text {index} is {show(text)}, not a string. Give '' for a text that is missing.")
    if not split:
        raise TypeError(f"Text {index} is a list of words, but text 0 is a string. Give them all in one form.")
    if isinstance(words, str):
        raise TypeError(f"Text {index} is a string, but text 0 is a list of words. Give them all in one form.")
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"Text {index} has {show(word)} among its words. A tokenizer takes only strings.")
    return list(words)


def as_words(strings: list[str], counts: list[int] | None) -> tuple[list[str], list[int]]:
    """A block's words, and how many each sentence has, whether the block came as words or as raw texts."""
    if counts is not None:
        return strings, counts
    sentences = [[text[start:stop] for start, stop in word_offsets(text)] for text in strings]
    return [word for words in sentences for word in words], list(map(len, sentences))
