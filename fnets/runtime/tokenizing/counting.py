"""Counting the words of a corpus, exactly as `text_rules` splits them but several times as fast as a Python loop.

A block of texts is one string of bytes. The rules always split at ASCII white space and punctuation, so NumPy can find
the runs between those. A run of up to 8 bytes is a uint64, and one sort counts them all. Only the distinct runs that
are not plain ASCII words go through the library, which thereby stays the judge of everything in Unicode.
"""

import collections
import heapq
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from fnets.runtime.tokenizing.library import spell
from fnets.runtime.tokenizing.rules import LINE_BREAK, normalise_words, text_rules

MAX_WORD = 100  # Longer words, in characters, get no id of their own.
_MOST_DISTINCT = 2_000_000
_MOST_PENDING = 16_000_000  # Bytes of runs.
_IDS_AT_ONCE = 1 << 20

_MARKS = bytes(c for c in string.punctuation.encode() if c not in b"<=>")  # Those three can take a combining stroke.
_NOT_MARKS = bytes(c for c in range(256) if c not in _MARKS)
_GAPS_TO_ZERO = bytes(0 if c <= 32 or c == 127 or c in _MARKS else c for c in range(256))
_FIRST_BYTES = np.array([(1 << 8 * n) - 1 for n in range(9)] + [0], "<u8")  # A longer run counts as an empty one.
_TEXT_RULES = text_rules()


def count_words(blocks: Iterable[list[str]], wanted: int) -> dict[str, int]:
    """How often each word occurs. `wanted` is the size of the vocabulary to come, or 0."""
    counts: dict[str, int] = collections.defaultdict(int)
    runs = _Runs()
    for texts in blocks:
        runs.add(re.sub(LINE_BREAK.encode(), b" ", "\n".join(texts).encode()))
        if runs.is_large():
            _count_into(counts, runs)
            _forget_rare(counts, wanted)
            runs = _Runs()
    _count_into(counts, runs)
    return counts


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


def count_texts(ids: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` ids, how many texts have it. Text i has `ids[starts[i] : starts[i + 1]]`."""
    counts = np.zeros(size, np.int64)
    edges = np.flatnonzero(np.diff(starts[:-1] // _IDS_AT_ONCE, prepend=-1))
    for first, last in itertools.pairwise([*edges, len(starts) - 1]):
        lengths = np.diff(starts[first : last + 1])
        pairs = np.repeat(np.arange(len(lengths)) * size, lengths) + ids[starts[first] : starts[last]]
        pairs.sort()
        distinct = pairs[np.diff(pairs, prepend=-1) != 0]
        counts += np.bincount(distinct % size, minlength=size)
    return counts


def most_frequent(counts: dict[str, int], most: int | None, min_count: int) -> list[str]:
    """By falling count, and then in the order of their code points."""
    words = sorted(word for word, count in counts.items() if count >= min_count and 0 < len(word) <= MAX_WORD)
    return sorted(words, key=counts.__getitem__, reverse=True)[:most]


class _Runs:
    """The counts of ASCII punctuation marks, and of the runs of bytes between them and white space."""

    def __init__(self) -> None:
        self._marks = np.zeros(256, np.int64)
        self._short: list[tuple[np.ndarray, np.ndarray]] = []
        self._long: collections.Counter[bytes] = collections.Counter()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._marks += np.bincount(np.frombuffer(data.translate(None, _NOT_MARKS), np.uint8), minlength=256)
        padded = b"\0" + data.translate(_GAPS_TO_ZERO) + bytes(8)
        inside = np.frombuffer(padded, np.uint8) != 0
        edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
        starts = edges[::2]
        stops = edges[1::2]
        lengths = stops - starts
        windows = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
        keys, counts = np.unique(windows[starts] & _FIRST_BYTES.take(lengths, mode="clip"), return_counts=True)
        self._short.append((keys, counts))
        long = np.flatnonzero(lengths > 8)
        self._long.update([padded[a:b] for a, b in zip(starts[long].tolist(), stops[long].tolist(), strict=True)])
        self._size += 16 * len(keys) + int(lengths[long].sum())

    def is_large(self) -> bool:
        return self._size > _MOST_PENDING

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        yield from ((bytes([mark]), int(self._marks[mark])) for mark in _MARKS if self._marks[mark])
        yield from self._long.items()
        if self._short:
            keys, counts = map(np.concatenate, zip(*self._short, strict=True))
            keys, inverse = np.unique(keys, return_inverse=True)
            totals = np.bincount(inverse, counts).astype(np.int64)
            yield from zip(keys.astype("<u8").view("S8").tolist(), totals.tolist(), strict=True)


def _count_into(counts: dict[str, int], runs: _Runs) -> None:
    others = collections.defaultdict(list)
    for run, count in runs:
        if run.isalnum():
            counts[run.decode().lower()] += count
        else:
            others[count].append(run)
    for count, group in others.items():
        for start in range(0, len(group), 1000):
            (spelled,) = spell(_TEXT_RULES, [b"\n".join(group[start : start + 1000]).decode()])
            for piece, times in collections.Counter(spelled.split()).items():
                counts[piece.decode()] += count * times


def _forget_rare(counts: dict[str, int], wanted: int) -> None:
    """Bound the memory: past millions of distinct words, drop the rarer half."""
    limit = max(_MOST_DISTINCT, 4 * wanted)
    if len(counts) > limit:
        for word in heapq.nsmallest(len(counts) - limit // 2, counts, key=counts.__getitem__):
            del counts[word]
