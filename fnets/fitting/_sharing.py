"""Tokenizing in several processes: each encodes its share of the examples, and sends the others the ids."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._core import Ragged
from fnets._engine import from_each_process, from_process, in_any_process
from fnets.runtime import Spool, is_ragged, pad_offsets

_BYTES_AT_ONCE = 1 << 24


def encode_in_shares(encode: Callable[[range], tuple[Any, ...]], count: int) -> tuple[Any, ...]:
    """What `encode(range(count))` gives: arrays and Raggeds on the host, with an entry for each of these examples."""
    number = jax.process_index()
    processes = jax.process_count()
    if count < processes:
        return encode(range(count))
    try:
        own = encode(range(count * number // processes, count * (number + 1) // processes))
    except (ValueError, TypeError):
        own = None
    if in_any_process(own is None):  # All processes then meet the fault, and name the same example.
        return encode(range(count))
    assert own is not None
    return tuple(map(_joined, own))


def _joined(own: Any) -> Any:
    if is_ragged(own):
        return _joined_sequences(own)
    return _joined_rows(own)


def _joined_rows(own: np.ndarray) -> np.ndarray:
    """The rows of all processes, end to end. A large result lies in a mapped file, as a tokenizer's ids do."""
    data = np.ascontiguousarray(own).reshape(-1).view(np.uint8)
    with Spool() as spool:
        for source, size in enumerate(from_each_process(len(data))):
            for start in range(0, size, _BYTES_AT_ONCE):
                spool.write(from_process(source, data[start : start + _BYTES_AT_ONCE].tobytes()))
        return np.frombuffer(spool.contents(), own.dtype).reshape(-1, *own.shape[1:])


def _joined_sequences(own: Ragged) -> Ragged:
    count = len(own)
    levels = []
    for offsets in own.offsets:
        own_lengths = np.diff(offsets[: count + 1]).astype(np.int32)
        ends = np.cumsum(_joined_rows(own_lengths), dtype=np.int64)
        dtype = np.int32 if ends.max(initial=0) < 2**31 else np.int64
        levels.append(np.concatenate([[0], ends], dtype=dtype))
        count = int(offsets[count])
    values = np.asarray(own.values)
    if levels[-1][-1]:  # Otherwise the padding stays, since a Ragged has at least one row.
        values = _joined_rows(values[:count])
    return Ragged(values, (levels[0], *map(pad_offsets, levels[1:])))
