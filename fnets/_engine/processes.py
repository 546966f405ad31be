"""What the processes of a run tell each other on the host. All of them must make the same calls in the same order."""

import jax
import numpy as np

from fnets._core import ceil_div, unstable

_WORD = np.int32().itemsize


def from_process(source: int, data: bytes) -> bytes:
    """The bytes of the process with this number, in every process."""
    size = from_each_process(len(data))[source]
    if size == 0:
        return b""
    words = np.zeros(ceil_div(size, _WORD), np.int32)
    is_source = jax.process_index() == source
    if is_source:
        words.view(np.uint8)[:size] = np.frombuffer(data, np.uint8)
    return np.asarray(unstable.multihost_utils.broadcast_one_to_all(words, is_source)).tobytes()[:size]


def from_each_process(number: int) -> list[int]:
    """Each process's number, which may be past what an int32 holds."""
    halves = unstable.multihost_utils.process_allgather(np.array([number], np.int64).view(np.int32))
    return np.ascontiguousarray(halves).view(np.int64).ravel().tolist()


def in_any_process(flag: bool) -> bool:
    return any(from_each_process(flag))
