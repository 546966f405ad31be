"""Dividing a text that is too long for a tagger into windows: at its sentences, and with overlaps inside a long one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnets.runtime.ragged import Ragged, offsets_of, token_counts
from fnets.runtime.tokenizing import Tokenizer

_ENDS = frozenset(".!?…。！？؟।")
_CLOSERS = frozenset([*")]”’»」』", "''"])
# A period after one of these ends no sentence, although it may stand apart as a word.
_ABBREVIATIONS = frozenset(
    "mr mrs ms dr prof st mt ft jr sr gen gov sen rep rev col lt sgt capt inc corp co ltd bros vs "  # noqa: SIM905
    "jan feb aug sept oct nov dec".split()
)


class Window(NamedTuple):
    """The words `start` to `end - 1` of a text."""

    text: int
    start: int
    end: int


def _is_end(words: Sequence[str], at: int) -> bool:
    if not words[at] or not _ENDS.issuperset(words[at]):
        return False
    if words[at] != "." or at == 0:
        return True
    before = words[at - 1].lower()
    is_initial = len(before) == 1 and before.isalpha()
    return not (is_initial or before in _ABBREVIATIONS)


def sentence_ends(words: Sequence[str]) -> list[int]:
    """The position after each sentence's last word. Quotation marks and brackets go with the sentence they close."""
    has_capitals = any(word[:1].isupper() for word in words)
    ends = []
    has_ended = False
    is_quoted = False
    for at, word in enumerate(words):
        closes = word in _CLOSERS or (word == '"' and is_quoted)
        if has_ended and not closes and not _is_end(words, at):
            has_ended = False
            goes_on = word in (",", ";", ":") or (has_capitals and word[:1].islower())
            if not goes_on:
                ends.append(at)
        has_ended = has_ended or _is_end(words, at)
        if word == '"':
            is_quoted = not is_quoted
    return [*ends, len(words)]


def _overlapping(offsets: np.ndarray, start: int, end: int, room: int) -> Iterator[tuple[int, int]]:
    """Windows of whole words that cover one long sentence. Each begins in the middle of the one before."""
    while True:
        fitting = int(offsets.searchsorted(offsets[start] + room, "right")) - 1
        stop = min(max(fitting, start + 1), end)
        yield start, stop
        if stop == end:
            return
        next_word_fits = int(offsets.searchsorted(offsets[stop + 1] - room))
        start = min(max((start + stop + 1) // 2, next_word_fits), stop)


def _divided(words: Sequence[str], offsets: np.ndarray, room: int, sentences: int) -> Iterator[tuple[int, int]]:
    """The windows of one text. `offsets` has the first token of each word, and then the end."""
    bounds = [0, *sentence_ends(words)]
    first = 0
    while first < len(bounds) - 1:
        last = first + 1
        most = min(first + sentences, len(bounds) - 1)
        while last < most and offsets[bounds[last + 1]] - offsets[bounds[first]] <= room:
            last += 1
        yield from _overlapping(offsets, bounds[first], bounds[last], room)
        first = last


def plan_windows(ids: Ragged, tokenizer: Tokenizer, room: int, sentences: int) -> list[Window] | None:
    """Windows of up to `room` tokens and so many `sentences`, in order. None if every text fits as it is."""
    if ids.offsets[1][-1] <= room:
        return None
    is_long = token_counts(ids, np.arange(len(ids))) > room
    if not is_long.any():
        return None
    spelled: dict[bytes, str] = {}

    def spell(pieces: np.ndarray) -> str:
        key = pieces.tobytes()
        if key not in spelled:
            spelled[key] = tokenizer.decode(pieces).strip().lstrip("▁Ġ")
        return spelled[key]

    values = np.asarray(ids.values)
    windows = []
    for text, (first, after) in enumerate(itertools.pairwise(ids.offsets[0].tolist())):
        if not is_long[text]:
            windows.append(Window(text, 0, after - first))
            continue
        offsets = np.asarray(ids.offsets[1][first : after + 1])
        words = [spell(values[start:end]) for start, end in itertools.pairwise(offsets)]
        windows += [Window(text, start, end) for start, end in _divided(words, offsets, room, sentences)]
    return windows


def window_ids(ids: Ragged, windows: Sequence[Window]) -> Ragged:
    """A sequence of words for each window."""
    firsts = ids.offsets[0]
    which = np.concatenate([firsts[one.text] + np.arange(one.start, one.end) for one in windows])
    words = Ragged(ids.values, ids.offsets[1:])[which]
    (pieces,) = words.offsets
    sizes = np.array([one.end - one.start for one in windows], np.int32)
    return Ragged.from_offsets(words.values[: pieces[-1]], offsets_of(sizes), pieces)
