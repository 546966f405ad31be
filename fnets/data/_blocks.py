"""Checking a tokenizer's inputs, and cutting them into blocks of bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fnets._messages import show
from fnets.data._notices import MAX_LENGTH, not_unicode, too_long

_BLOCK = 2_000_000  # Characters.
_OVERHEAD = 50  # What a text or a word costs besides its characters.

Block = tuple[list[str], list[int] | None]
"""Texts and None; or the words of some sentences, end to end, and how many each sentence has."""


def check_texts(texts: Any) -> None:
    """Refuse what can be iterated over but is no list of texts, and what cannot."""
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")
    if is_table or isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        found = "one string" if isinstance(texts, str) else f"a value of type {type(texts).__name__}"
        remedy = "Pass its column of texts" if is_table else "For one text, pass [text]"
        raise TypeError(f"Expected a list of texts, but got {found}. {remedy}.")


def blocks_of(texts: Iterable[Any]) -> Iterator[Block]:
    check_texts(texts)
    strings: list[str] = []
    counts: list[int] = []
    size, split = 0, False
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
            strings, counts, size = [], [], 0
    if size:
        yield strings, counts if split else None


def check_text(text: str, index: int | None = None) -> None:
    if len(text) > MAX_LENGTH:
        raise too_long(_name(index))
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise not_unicode(_name(index)) from None


def _name(index: int | None) -> str:
    return "The text" if index is None else f"Text {index}"


def _words_of(text: Any, index: int, split: bool) -> list[str]:
    words = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(words, str | list | tuple):
        raise TypeError(f"Text {index} is {show(text)}, not a string. Give '' for a text that is missing.")
    if isinstance(words, str) or not split:
        forms = ("a string", "a list of words")
        raise TypeError(f"Text {index} is {forms[not split]}, but text 0 is {forms[split]}. Give them all in one form.")
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"Text {index} has {show(word)} among its words. A tokenizer takes only strings.")
    return list(words)
