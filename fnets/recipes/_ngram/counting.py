"""On the host: which n-grams the training texts have, in how many texts, and with which labels."""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fnets._core import Ragged
from fnets.ops import SPELLED, character_keys, ngram_keys, rank_in_runs, spelling_of
from fnets.runtime import select_sequences, token_counts, usable_cores

SUBWORDS = 32  # N-grams of characters for a known word, which is all that one of eight letters has.
_KEPT_FIRST = (2, 1, 0, 3)  # Of a longer word, the rank of the n-grams of 2, 3, 4 and 5 characters.
_MOST_TOKENS = 10_000_000  # A larger corpus is judged by a sample, which bounds the memory.
_BLOCK = 1 << 16  # Tokens.
_MOST_THREADS = 4  # More would wait for Python's lock.

T = TypeVar("T")


class Spelling(NamedTuple):
    """For each id, its `letters_of` and the keys of its n-grams of characters, `[ids, SUBWORDS]`."""

    letters: np.ndarray
    subwords: np.ndarray


class Counts(NamedTuple):
    """The chosen n-grams, by falling number of texts, and the labels that each occurs with."""

    keys: np.ndarray
    words: np.ndarray  # How many each has; 0 for one of characters.
    texts: np.ndarray
    ngram: np.ndarray  # From here on, an entry for each n-gram and each of its labels, in that order.
    label: np.ndarray
    together: np.ndarray
    shares: np.ndarray  # Of the texts, for each label.
    examples: int


def spell_vocabulary(words: Sequence[str], letters: np.ndarray, unknown: int | None) -> Spelling:
    """Neither the unknown token nor one that continues a word has any n-grams of its own."""
    words = list(words)
    for id in range(len(words)):
        if id == unknown or letters[id] < 0:
            words[id] = ""
    word = np.repeat(np.arange(len(words)), list(map(len, words)))
    codes = np.frombuffer("".join(words).encode("utf-32-le"), "<i4")
    keys = np.stack(character_keys(np.where(changes_in(word), codes, -codes), np))
    kind, at = np.nonzero(keys)
    order = np.argsort(word[at] * len(_KEPT_FIRST) + np.take(_KEPT_FIRST, kind // 2), kind="stable")
    word = word[at[order]]
    keys = keys[kind[order], at[order]]
    subwords = np.zeros((len(words), SUBWORDS), np.uint32)
    column = rank_in_runs(word)
    fits = column < SUBWORDS
    subwords[word[fits], column[fits]] = keys[fits]
    return Spelling(letters, subwords)


def changes_in(x: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before it. The first does."""
    changes = np.ones(len(x), bool)
    np.not_equal(x[1:], x[:-1], out=changes[1:])
    return changes


def _distinct(packed: np.ndarray) -> np.ndarray:
    packed.sort()
    return packed[changes_in(packed)]


def _pack(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    pairs = np.empty((len(low), 2), "<u4")
    pairs[:, 0] = low
    pairs[:, 1] = high
    return pairs.view("<u8").ravel()


def _sample(ids: Ragged, rows: np.ndarray) -> np.ndarray:
    if token_counts(ids, rows).sum() <= _MOST_TOKENS:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    return rows[: np.searchsorted(np.cumsum(token_counts(ids, rows)), _MOST_TOKENS) + 1]


def map_blocks(function: Callable[[np.ndarray], T], lengths: np.ndarray) -> Iterator[T]:
    """Call `function` with the indices of each block of texts, on a few cores. A block fits the processor's cache."""
    block_of_text = np.cumsum(lengths) // _BLOCK
    starts = np.flatnonzero(np.diff(block_of_text)) + 1
    blocks = np.split(np.arange(len(lengths)), starts)
    with concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        yield from pool.map(function, blocks)


def _occurrences(ids: Ragged, rows: np.ndarray, orders: int, spelling: Spelling | None) -> np.ndarray:
    """Each text's distinct n-grams, in order of key: uint32 `[pairs, 2]`, of `text * (orders + 1) + words` and key."""
    lengths = token_counts(ids, rows)

    def in_block(texts: np.ndarray) -> list[np.ndarray]:
        parts = []
        words = select_sequences(ids, rows[texts])[0]
        owner = np.repeat((texts * (orders + 1)).astype(np.int32), lengths[texts])
        if spelling is not None:
            letters = spelling.letters[words]
            keys = spelling.subwords[words]
            is_spelled = ~np.logical_and(*spelling_of(letters, np))
            spelled = np.stack(character_keys(letters[is_spelled], np), 1)
            keys[is_spelled] = np.pad(spelled, ((0, 0), (0, SUBWORDS - spelled.shape[1])))
            parts.append(_distinct(_pack(np.repeat(owner, np.count_nonzero(keys, 1)), keys[keys != 0])))
            words = np.where(is_spelled, SPELLED, words)
        for order, keys in enumerate(ngram_keys(words, changes_in(owner), orders, np), 1):
            parts.append(_pack(owner + order, keys))
        return parts

    packed = np.concatenate(list(itertools.chain.from_iterable(map_blocks(in_block, lengths))))
    return _distinct(packed).view("<u4").reshape(-1, 2)


def _most_frequent(texts: np.ndarray, words: np.ndarray, most: int, min_count: int) -> np.ndarray:
    """The positions of at most so many n-grams that `min_count` texts have, by falling number of texts.

    Phrases of one text teach little, and are most of a large corpus, so they are left out unless they all fit.
    """
    candidates = np.flatnonzero(texts >= min_count)
    if len(candidates) > most:
        candidates = candidates[(texts[candidates] > 1) | (words[candidates] <= 1)]
    rarity = (0xFFFF - np.minimum(texts[candidates], 0xFFFF)).astype(np.uint16)  # NumPy sorts 16 bits by radix.
    return candidates[np.argsort(rarity, kind="stable")[:most]]


def _label_columns(targets: np.ndarray) -> np.ndarray:
    """`[most labels of a text, texts]`: each text's labels, and then -1."""
    if targets.ndim == 1:
        return targets[None]
    text, label = np.nonzero(targets)
    columns = np.full((max(targets.sum(1).max(), 1), len(targets)), -1, np.int32)
    columns[rank_in_runs(text), text] = label
    return columns


def _with_labels(cells: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each occurrence's cell in a flat table `[n-grams, classes]`, from its row's first cell. A label of -1 is none."""
    return (cells + labels)[labels >= 0]


def count_ngrams(
    ids: Ragged,
    targets: np.ndarray,
    rows: np.ndarray,
    spelling: Spelling | None,
    classes: int,
    orders: int,
    most: int,
    min_count: int,
) -> Counts:
    """Count the n-grams of the examples `rows`. `targets` has a label for each example, or a flag for each label."""
    rows = _sample(ids, rows)
    pairs = _occurrences(ids, rows, orders, spelling)
    starts = np.flatnonzero(changes_in(pairs[:, 1]))
    texts = np.diff(starts, append=len(pairs))
    words = (pairs[starts, 0] % np.uint32(orders + 1)).astype(np.int8)
    chosen = _most_frequent(texts, words, most, min_count)
    dtype = np.int32 if len(chosen) * classes < 2**31 else np.int64
    number: np.ndarray = np.full(len(starts), -1, dtype)
    number[chosen] = np.arange(len(chosen))
    text = pairs[:, 0][np.repeat(number >= 0, texts)] // np.uint32(orders + 1)
    cells = np.repeat(number[number >= 0] * classes, texts[number >= 0])
    columns = _label_columns(targets[rows])
    cells = np.concatenate([_with_labels(cells, column[text]) for column in columns])
    cells.sort()
    firsts = np.flatnonzero(changes_in(cells))
    ngram, label = np.divmod(cells[firsts], classes)
    shares = np.bincount(columns[columns >= 0], minlength=classes) / len(rows)
    together = np.diff(firsts, append=len(cells))
    return Counts(pairs[starts[chosen], 1], words[chosen], texts[chosen], ngram, label, together, shares, len(rows))
