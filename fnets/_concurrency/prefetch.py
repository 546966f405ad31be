"""Making the next items of a stream while the caller works on this one."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fnets._concurrency.channels import Channel
from fnets._concurrency.routines import go, stop
from fnets._concurrency.waiting import Cancelled

T = TypeVar("T")


@contextlib.contextmanager
def prefetched(items: Iterable[T], *, ahead: int = 2, pause: float | None = None) -> Iterator[Iterator[T | None]]:
    """Give an iterator over `items`, which a routine makes up to `ahead` in advance.

    With `pause`, the iterator yields None each time that many seconds pass with no item. It raises the producer's
    exception after the items that came before it. Leaving the block stops the producer, and waits up to a second for
    it: one that is stuck in a stream with no data is left behind, and ends silently when the stream answers.
    """
    if ahead < 1:
        raise ValueError(f"ahead is {ahead}. Give the number of items to make in advance, which is 1 or more.")
    channel = Channel(ahead - 1, name="prefetched items")  # The producer holds one more while it waits to send.
    failures: list[BaseException] = []

    def produce() -> None:
        _stdin = sys.stdin  # Keeps it open at exit: closing it while this thread reads its buffer aborts Python.
        try:
            for item in items:
                channel.send(item)
        except BaseException as error:  # Kept from the routine, which would print it if the consumer has left.
            failures.append(error)
        channel.close()

    def consume() -> Iterator[T | None]:
        while True:
            try:
                item, ok = channel.recv(timeout=pause)
            except TimeoutError:
                if pause is None:  # From a signal handler.
                    raise
                item = None
                ok = True
            if not ok:
                break
            yield item
        if failures and not isinstance(failures[0], Cancelled):
            raise failures.pop()

    producer = go(produce)
    try:
        yield consume()
    finally:
        stop(producer, channel)
