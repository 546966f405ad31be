"""On the host: each text's n-grams in a table, found once, so that a training step is only a sum of weighted rows.

`Ngram` finds the same n-grams in its program, which is what predicts.
"""

import numpy as np

from fnets._core import Ragged
from fnets.models import CHARACTER_SHARE, FOUND_NGRAM
from fnets.ops import SPELLED, character_keys, find, ngram_keys, spelling_of
from fnets.recipes._ngram.counting import changes_in, map_blocks
from fnets.recipes._ngram.table import NgramTable
from fnets.runtime import Spool, offsets_of, select_sequences, token_counts

_TEXT_SHIFT = 32  # An entry holds its text, its row and whether it is of characters, in the order in which they sort.


def _entries(rows: np.ndarray, texts: np.ndarray, *, of_characters: bool) -> np.ndarray:
    """An int64 for each of `rows[tokens, ...]` but 0, where each token is in the text of that number."""
    rows = rows.reshape(len(texts), int(np.prod(rows.shape[1:])))
    entries = (texts << _TEXT_SHIFT | of_characters)[:, None] | rows.astype(np.int64) << 1
    return entries[rows > 0]


def _distinct_entries(table: NgramTable, words: np.ndarray, texts: np.ndarray, orders: int) -> np.ndarray:
    """The texts' distinct entries, sorted. A row that comes from words and from characters counts among the words."""
    is_first = changes_in(texts)
    parts = []
    if "subwords" in table:
        letters = table["letters"][words]
        letters = np.where(is_first, abs(letters), letters)
        is_spelled = ~np.logical_and(*spelling_of(letters, np))
        spelled = find(np.stack(character_keys(letters[is_spelled], np), 1), table["keys"], table["rows"], np)
        parts.append(_entries(spelled, texts[is_spelled], of_characters=True))
        parts.append(_entries(table["subwords"][words[~is_spelled]], texts[~is_spelled], of_characters=True))
        words = np.where(is_spelled, SPELLED, words)
    for keys in ngram_keys(words, is_first, orders, np):
        parts.append(_entries(find(keys, table["keys"], table.get("rows"), np), texts, of_characters=False))
    entries = np.sort(np.concatenate(parts))
    return entries[changes_in(entries >> 1)]


def _with_values(table: NgramTable, entries: np.ndarray) -> np.ndarray:
    """uint32 `[entries, 2]`: each row, and the bits of its scale where its text has a length of 1."""
    rows = entries.astype(np.uint32) >> 1
    scales = table["scale"][rows].astype(np.float32)
    part = 2 * (entries >> _TEXT_SHIFT) + (entries & 1)  # Words and characters each have their share of the length.
    squares = np.bincount(part, scales * scales)
    shares = (1 - CHARACTER_SHARE, CHARACTER_SHARE) if "subwords" in table else (1.0, 0.0)
    factors = np.sqrt(np.resize(shares, len(squares)) / np.maximum(squares, 1)).astype(np.float32)
    return np.stack([rows, (scales * factors[part]).view(np.uint32)], 1)


def find_ngrams(table: NgramTable, ids: Ragged, orders: int) -> Ragged:
    """For each text, its distinct n-grams as `Ngram` takes them. A large result lies in a mapped temporary file."""
    lengths = token_counts(ids, np.arange(len(ids)))

    def in_block(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        texts = np.repeat(np.arange(len(block)), lengths[block])
        entries = _distinct_entries(table, select_sequences(ids, block)[0], texts, orders)
        return np.bincount(entries >> _TEXT_SHIFT, minlength=len(block)), _with_values(table, entries)

    counts = []
    with Spool() as spool:
        for count, ngrams in map_blocks(in_block, lengths):
            counts.append(count)
            spool.write(ngrams.tobytes())
        spool.write_zeros(FOUND_NGRAM.itemsize)  # A Ragged has at least one row.
        values = np.frombuffer(spool.contents(), FOUND_NGRAM)
    return Ragged(values, (offsets_of(np.concatenate(counts)),))
