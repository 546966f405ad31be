"""Counting the words of a corpus, exactly as `text_rules` splits them but several times as fast as a Python loop.

A block of texts is one string of bytes. The rules always split at ASCII white space and punctuation, so NumPy can find
the runs between those. A run of up to 8 bytes is a uint64, and one sort counts them all. Only the distinct runs that
are not plain ASCII words go through the library, which thereby stays the judge of everything in Unicode.
"""

import collections
import heapq
import re
import string
import unicodedata
from collections.abc import Iterable

import numpy as np

from fnets.data._engine import spell
from fnets.data._rules import LINE_BREAK, normalise_words, text_rules

MAX_WORD = 100  # Longer words, in characters, get no id of their own.
_MOST_DISTINCT = 2_000_000

_MARKS = bytes(c for c in string.punctuation.encode() if c not in b"<=>")  # Those three can take a combining stroke.
_NOT_MARKS = bytes(c for c in range(256) if c not in _MARKS)
_GAPS_TO_ZERO = bytes(0 if c <= 32 or c == 127 or c in _MARKS else c for c in range(256))
_FIRST_BYTES = np.array([(1 << 8 * n) - 1 for n in range(9)], "<u8")


def count_words(blocks: Iterable[list[str]], wanted: int) -> dict[str, int]:
    counts: dict[bytes, int] = collections.defaultdict(int)
    for texts in blocks:
        data = re.sub(LINE_BREAK.encode(), b" ", "\n".join(texts).encode())
        marks = np.bincount(np.frombuffer(data.translate(None, _NOT_MARKS), np.uint8))
        for byte in np.flatnonzero(marks).tolist():
            counts[bytes([byte])] += int(marks[byte])
        others = collections.defaultdict(list)
        for run, count in _count_runs(data):
            if run.isalnum():
                counts[run.lower()] += count
            else:
                others[count].append(run)
        spelled = spell(text_rules(), [b"\n".join(runs).decode() for runs in others.values()])
        for count, pieces in zip(others, spelled, strict=True):
            for piece, times in collections.Counter(pieces.split()).items():
                counts[piece] += count * times
        _forget_rare(counts, wanted)
    return {word.decode(): count for word, count in counts.items()}


def count_whole_words(blocks: Iterable[list[str]], wanted: int) -> tuple[dict[str, int], dict[str, int]]:
    """The counts of words that are split already, and of their characters."""
    words: dict[str, int] = collections.defaultdict(int)
    characters: collections.Counter[str] = collections.Counter()
    for block in blocks:
        distinct = collections.Counter(block)
        for word, count in zip(normalise_words(list(distinct)), distinct.values(), strict=True):
            words[word] += count
        characters.update("".join(unicodedata.normalize("NFC", word) for word in block))
        _forget_rare(words, wanted)
    return words, characters


def most_frequent(counts: dict[str, int], most: int | None, min_count: int) -> list[str]:
    """By falling count, and then in the order of their code points."""
    words = sorted(word for word, count in counts.items() if count >= min_count and 0 < len(word) <= MAX_WORD)
    return sorted(words, key=counts.__getitem__, reverse=True)[:most]


def _count_runs(data: bytes) -> Iterable[tuple[bytes, int]]:
    padded = b"\0" + data.translate(_GAPS_TO_ZERO) + bytes(8)
    inside = np.frombuffer(padded, np.uint8) != 0
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    starts, stops = edges[::2], edges[1::2]
    lengths = stops - starts
    short = lengths <= 8
    windows = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
    keys, counts = np.unique(windows[starts[short]] & _FIRST_BYTES[lengths[short]], return_counts=True)
    yield from zip(keys.astype("<u8").view("S8").tolist(), counts.tolist(), strict=True)
    spans = map(slice, starts[~short].tolist(), stops[~short].tolist())
    yield from collections.Counter(map(padded.__getitem__, spans)).items()


def _forget_rare(counts: dict, wanted: int) -> None:
    """Bound the memory: past millions of distinct words, drop the rarer half."""
    limit = max(_MOST_DISTINCT, 4 * wanted)
    if len(counts) > limit:
        for word in heapq.nsmallest(len(counts) - limit // 2, counts, key=counts.__getitem__):
            del counts[word]
