"""Sharing bulk work between two threads. One alone leaves a core idle during each small operation and each search."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from fnets.runtime import usable_cores

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 2


def in_shares(run: Callable[[Sequence[T], threading.Event], R], items: Sequence[T], least: int) -> list[R]:
    """The results of `run(share, is_abandoned)` for shares of at least so many items, which are dealt in turn.

    `run` should return soon once the event is set, which happens after an error in another share, or after Ctrl-C.
    """
    count = max(min(len(items) // least, usable_cores(), _MOST_THREADS), 1)
    is_abandoned = threading.Event()
    if count == 1:
        return [run(items, is_abandoned)]
    with concurrent.futures.ThreadPoolExecutor(count, "fnets-decoding") as pool:
        futures = [pool.submit(run, items[number::count], is_abandoned) for number in range(count)]
        try:
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        finally:
            is_abandoned.set()
    return [future.result() for future in futures]
