"""On the host: the arrays of an `Ngram`. A new table is an empty one that has grown.

An n-gram's 32-bit key picks a bucket of four slots, which keeps its most frequent n-grams with their keys. So n-grams
share no weights, and an unknown one counts for nothing.

    keys, rows          each slot's key, and its row. Row 0 stands for no n-gram
    scale, w            each row's scale, as a byte, and its weights. Two classes share one column
    letters, subwords   with characters: each id's letter, if it is one, and the rows of its n-grams
    columns, common     with many classes: the class of each weight in `w`, and the full weights of the first rows
"""

from typing import Any

import numpy as np

from fnets._core import round_coarsely
from fnets.ops import WAYS, find, place, rank_in_runs
from fnets.recipes._ngram.counting import Counts, Spelling
from fnets.recipes._ngram.scales import scales_of

NgramTable = dict[str, Any]

OWN_CLASSES = 16  # Weights in a row, where there are too many classes for each to have one.
_MOST_DENSE_WEIGHTS = 1 << 23
_MOST_COMMON_ROWS = 4096
_MOST_COMMON_WEIGHTS = 1 << 21
_SMALL_TABLE = 1 << 20  # Slots.
_MOST_WEIGHTS_TO_ROUND = 1 << 20
_BY_ROW = ("w", "scale", "columns")
_BY_ID = ("letters", "subwords")


def empty_table(counts: Counts, width: int, *, is_dense: bool) -> NgramTable:
    """With a weight for each class in every row if that takes little memory, and else only in the commonest."""
    table = {"keys": np.zeros(WAYS, np.uint32), "rows": np.zeros(WAYS, np.int32), "scale": np.zeros(1, np.uint8)}
    if is_dense or width <= OWN_CLASSES or len(counts.keys) * width <= _MOST_DENSE_WEIGHTS:
        return table | {"w": np.zeros((1, width), np.float32)}
    return table | {
        "w": np.zeros((1, OWN_CLASSES), np.float32),
        "columns": np.full((1, OWN_CLASSES), -1, np.int16),
        "common": np.zeros((min(_MOST_COMMON_ROWS, _MOST_COMMON_WEIGHTS // width + 1), width), np.float32),
    }


def with_padding(table: NgramTable) -> NgramTable:
    """A small table, with rows of zeros after the last n-gram and the last id."""
    if table["w"].size > _MOST_WEIGHTS_TO_ROUND:
        return table
    padded = dict(table)
    for name, array in table.items():
        if name in _BY_ROW or name in _BY_ID:
            widths = [(0, 0)] * array.ndim
            widths[0] = (0, round_coarsely(len(array)) - len(array))
            padded[name] = np.pad(array, widths)
    return padded


def without_padding(table: NgramTable) -> NgramTable:
    if "rows" not in table:  # Each slot is a row.
        return table
    rows = 1 + len(np.trim_zeros(table["scale"][1:], "b"))
    return table | {name: table[name][:rows] for name in _BY_ROW if name in table}


def _slots(keys: np.ndarray) -> NgramTable:
    """For the keys of the rows from 1 up. With 1.6 slots for each, full buckets turn away the last 7% of them."""
    roomy = min(round_coarsely(8 * len(keys)), _SMALL_TABLE)
    buckets = int(max(1.6 * len(keys), roomy)) // WAYS + 1
    rows = np.flatnonzero(keys)
    slots = place(keys[rows], buckets)
    table: NgramTable = {"keys": np.zeros(buckets * WAYS, np.uint32), "rows": np.zeros(buckets * WAYS, np.int32)}
    has_slot = slots >= 0
    table["keys"][slots[has_slot]] = keys[rows[has_slot]]
    table["rows"][slots[has_slot]] = rows[has_slot] + 1
    return table


def _keys_by_row(table: NgramTable) -> np.ndarray:
    """The keys of the rows from 1 up, with 0 for a row that has no slot."""
    keys = np.zeros(len(table["scale"]), np.uint32)
    keys[table.get("rows", np.arange(1, len(keys)))] = table["keys"]
    return keys[1:]


def _new_scales(table: NgramTable, counts: Counts, rows: np.ndarray) -> np.ndarray:
    """The scales of the counted n-grams, adjusted so that those which the table has already keep their mean."""
    sizes = scales_of(counts)
    for block in (counts.words > 0, counts.words == 0):
        shared = block & (rows > 0)
        if shared.any():
            sizes[block] *= table["scale"][rows[shared]].mean() / sizes[shared].mean()
    return np.rint(sizes).clip(1, 255).astype(np.uint8)


def _with_own_classes(table: NgramTable, counts: Counts, rows: np.ndarray) -> np.ndarray:
    """`columns`, in which each row's free places go to the labels that it occurs with most."""
    columns = table["columns"]
    row = rows[counts.ngram]
    wanted = np.flatnonzero(row >= len(table["common"]))
    wanted = wanted[(columns[row[wanted]] != counts.label[wanted, None]).all(1)]
    wanted = wanted[np.lexsort((-counts.together[wanted], row[wanted]))]
    row = row[wanted]
    label = counts.label[wanted]
    at = (columns >= 0).sum(1)[row] + rank_in_runs(row)
    columns = columns.astype(np.promote_types(columns.dtype, np.min_scalar_type(-len(counts.shares))))
    fits = at < columns.shape[1]
    columns[row[fits], at[fits]] = label[fits]
    return columns


def _padded(x: np.ndarray, rows: int, width: int, value: int = 0) -> np.ndarray:
    return np.pad(x, ((0, rows - len(x)), (0, width - x.shape[1])), constant_values=value)


def grow_table(
    table: NgramTable, counts: Counts, spelling: Spelling | None, width: int, room: int | None
) -> NgramTable:
    """The table with up to `room` more n-grams, and `width` classes. Old n-grams keep their row, scale and weights."""
    rows = find(counts.keys, table["keys"], table.get("rows"), np)
    new = np.flatnonzero(rows == 0)[:room]
    table = dict(table)
    if len(new):
        scale = np.concatenate([table["scale"], _new_scales(table, counts, rows)[new]])
        rows[new] = np.arange(len(table["scale"]), len(scale))
        table |= _slots(np.concatenate([_keys_by_row(table), counts.keys[new]])) | {"scale": scale}
    size = len(table["scale"])
    if "columns" in table:
        table["common"] = _padded(table["common"], len(table["common"]), width)
        width = table["w"].shape[1]  # A row has only its own classes, however many there are in all.
        table["columns"] = _padded(table["columns"], size, width, -1)
        table["columns"] = _with_own_classes(table, counts, rows)
    table["w"] = _padded(table["w"], size, width)
    if spelling is not None:
        table["letters"] = spelling.letters
        table["subwords"] = find(spelling.subwords, table["keys"], table["rows"], np)
    return table
