"""Which n-grams `Ngram` knows, and how much each counts. One sort of the training texts' n-grams gives both."""

import numpy as np

from fnets._ids import token_counts
from fnets._ragged import Ragged, select_sequences
from fnets.ops._ngrams import WAYS, ngram_keys, place

_MOST_TOKENS = 10_000_000  # A larger corpus is judged by a sample, which bounds the memory.
_BLOCK = 1 << 16  # Tokens hashed at a time, so that they stay in the cache.
_SMALL_TABLE = 1 << 18  # Slots.

_PRIOR = 1.5  # Texts' worth of the overall label shares, added to each n-gram's own.
_EVIDENCE = 0.6  # The part of the scale that comes from the labels. The rest is the inverse document frequency.
_DISCOUNT = 0.75  # For each word after an n-gram's first.


def _sample(ids: Ragged, rows: np.ndarray) -> np.ndarray:
    if token_counts(ids, rows).sum() <= _MOST_TOKENS:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    return rows[: np.searchsorted(np.cumsum(token_counts(ids, rows)), _MOST_TOKENS) + 1]


def _occurrences(ids: Ragged, rows: np.ndarray, orders: int) -> np.ndarray:
    """Each text's distinct n-grams, in order of key: uint32 `[pairs, 2]`, with `text * orders + order` and the key."""
    lengths = token_counts(ids, rows)
    ends = np.cumsum(lengths, dtype=np.int64)
    pairs, done = np.empty((orders * int(ends[-1]), 2), "<u4"), 0
    for texts in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(ends // _BLOCK)) + 1):
        words = select_sequences(ids, rows[texts])[0]
        owner = np.repeat((texts * orders).astype(np.int32), lengths[texts])
        for order, keys in enumerate(ngram_keys(words, np.diff(owner, prepend=np.int32(-1)) != 0, orders, np)):
            pairs[done : done + len(keys), 0], pairs[done : done + len(keys), 1] = owner + order, keys
            done += len(keys)
    packed = pairs.view("<u8").ravel()
    packed.sort()
    return packed[_changes(packed)].view("<u4").reshape(-1, 2)


def _changes(x: np.ndarray) -> np.ndarray:
    changes = np.ones(len(x), bool)
    np.not_equal(x[1:], x[:-1], out=changes[1:])
    return changes


def _most_frequent(texts: np.ndarray, most: int) -> np.ndarray:
    """The positions of at most so many n-grams, by falling number of texts.

    Those of one text teach little, and are most of a large corpus, so they are left out unless they all fit.
    """
    candidates = np.arange(len(texts)) if len(texts) <= most or texts.max() == 1 else np.flatnonzero(texts > 1)
    rarity = (0xFFFF - np.minimum(texts[candidates], 0xFFFF)).astype(np.uint16)  # NumPy sorts 16 bits by radix.
    return candidates[np.argsort(rarity, kind="stable")[:most]]


def _label_columns(targets: np.ndarray) -> np.ndarray:
    """`[most labels of a text, texts]`: each text's labels, and then the number of labels for none."""
    if targets.ndim == 1:
        return targets[None]
    text, label = np.nonzero(targets)
    columns = np.full((targets.sum(1).max(), len(targets)), targets.shape[1], np.int32)
    columns[np.arange(len(text)) - np.searchsorted(text, text), text] = label
    return columns


def _evidence(counts: np.ndarray, texts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of each n-gram's labels from all texts'. `counts` is `[labels, n-grams]`."""
    total, weight = np.zeros(len(texts), np.float32), (1 / (texts + _PRIOR)).astype(np.float32)
    for count, share in zip(counts, shares.tolist(), strict=True):
        if share:
            ratio = (count.astype(np.float32) / share + _PRIOR) * weight
            total += share * (ratio * np.log(ratio) - ratio + 1)
    return np.maximum(total, 0)


def learn_table(
    ids: Ragged, targets: np.ndarray, rows: np.ndarray, *, classes: int, orders: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The uint32 keys of at most `most` slots and the uint8 scales of their rows, from the examples `rows` alone."""
    rows = _sample(ids, rows)
    pairs = _occurrences(ids, rows, orders)
    starts = np.flatnonzero(_changes(pairs[:, 1]))
    texts = np.diff(starts, append=len(pairs))
    chosen = _most_frequent(texts, most)
    # With 1.6 slots for each, full buckets turn away the rarest 7%. A small table affords 4, and loses 0.4%.
    buckets = max(int(min(max(1.6 * len(chosen), min(4 * len(chosen), _SMALL_TABLE)), most)) // WAYS, 1)
    keys, scale = np.zeros(buckets * WAYS, np.uint32), np.zeros(1 + buckets * WAYS, np.uint8)
    if not len(chosen):
        return keys, scale
    slots = np.full(len(starts), -1, np.int32)
    slots[chosen] = place(pairs[starts[chosen], 1], buckets)

    known = slots >= 0
    text = pairs[:, 0][np.repeat(known, texts)] // np.uint32(orders)
    slots, heads, texts = slots[known], pairs[starts[known]], texts[known]
    ngram = np.repeat(np.arange(len(texts), dtype=np.int32), texts)
    columns, counts = _label_columns(targets[rows]), np.zeros((classes + 1) * len(texts), np.int64)
    for labels in columns:
        counts += np.bincount((labels.astype(np.intp) * len(texts))[text] + ngram, minlength=len(counts))
    shares = np.bincount(columns.ravel(), minlength=classes)[:classes] / len(rows)

    def relative(squares: np.ndarray) -> np.ndarray:
        return squares / max(np.average(squares, weights=texts), 1e-6)

    evidence = relative(_evidence(counts.reshape(classes + 1, -1)[:classes], texts, shares))
    rarity = relative((np.log((1 + len(rows)) / (1 + texts)) + 1) ** 3)
    discounts = _DISCOUNT ** np.arange(orders)
    size = np.sqrt(_EVIDENCE * evidence + (1 - _EVIDENCE) * rarity) * discounts[heads[:, 0] % orders]
    keys[slots], scale[1 + slots] = heads[:, 1], np.maximum(np.rint(size * (255 / size.max())), 1)
    return keys, scale
