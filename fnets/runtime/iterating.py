"""Looking ahead in a stream, and taking it in groups."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def peek(items: Iterable[T], count: int) -> tuple[list[T], Iterator[T]]:
    """The first `count` items, and an iterator over all items, from the first."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)


def peek_until(items: Iterable[T], is_last: Callable[[T], bool]) -> tuple[list[T], Iterator[T]]:
    """The items up to the first that `is_last`, and an iterator over all items, from the first."""
    head = []
    rest = iter(items)
    for item in rest:
        head.append(item)
        if is_last(item):
            break
    return head, itertools.chain(head, rest)


def in_groups(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """The items in lists of `size`. The last list may be shorter."""
    while True:
        group = list(itertools.islice(items, size))
        if not group:
            return
        yield group
