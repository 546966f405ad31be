"""Counting and dictionary-encoding a batch's ids, on the host."""

import numpy as np

from fnets._ragged import Ragged

_MOST_IDS_FOR_A_SCRATCH_TABLE = 1 << 24


def token_counts(x: Ragged, which: np.ndarray) -> np.ndarray:
    starts, ends = which, which + 1
    for offsets in x.offsets:
        starts, ends = offsets[starts], offsets[ends]
    return ends - starts


def encode_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, and the place among them of each. A scratch table does it without a sort."""
    if not len(ids) or ids.min() < 0 or (top := int(ids.max())) > _MOST_IDS_FOR_A_SCRATCH_TABLE:
        distinct, index = np.unique(ids, return_inverse=True)
        return distinct, index.astype(np.int32)
    scratch, wide, token = np.empty(top + 1, np.int32), ids.astype(np.intp), np.arange(len(ids), dtype=np.int32)
    scratch[wide] = token
    distinct = np.sort(ids[scratch.take(wide) == token])  # In order, a table's rows are read and written faster.
    scratch[distinct] = token[: len(distinct)]
    return distinct, scratch.take(wide)


def fill_ids(distinct: np.ndarray, room: int) -> np.ndarray:
    """A dictionary of ids, filled up with copies of its first. That is how an embedding tells its filler."""
    filled = np.full(room, distinct[0] if len(distinct) else 0, distinct.dtype)
    filled[: len(distinct)] = distinct
    return filled
