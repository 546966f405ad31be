"""Which examples make each batch. The order follows from the seed and the epoch alone, so a run can resume anywhere."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fnets._ids import token_counts
from fnets.concurrency import Channel, ChannelClosed, go
from fnets.training._settings import Settings

T = TypeVar("T")
Batch = tuple[dict[str, Any], np.ndarray]  # Examples, and which of them to take.


def hold_out(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples to train on and to validate on. Each stratum gives its share, and keeps at least one."""
    order = np.random.default_rng([seed, 0]).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    chosen = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    chosen[np.unique(strata[order], return_index=True)[1]] = False
    return np.sort(order[~chosen]), np.sort(order[chosen])


def _cut(order: np.ndarray, tokens: np.ndarray, settings: Settings) -> list[np.ndarray]:
    if settings.batch_tokens is None:
        size = settings.batch_size * settings.accumulate
        return [order[start : start + size] for start in range(0, len(order), size)]
    ends, starts = np.concatenate([[0], np.cumsum(np.maximum(tokens[order], 1))]), [0]
    while starts[-1] < len(order):
        limit = ends[starts[-1]] + settings.batch_tokens * settings.accumulate
        starts.append(max(int(np.searchsorted(ends, limit, side="right")) - 1, starts[-1] + 1))
    return np.split(order, starts[1:-1])


@dataclasses.dataclass
class Shuffled:
    """Batches of a data set whose ids are at hand, in memory or mapped from a file."""

    examples: dict[str, Any]
    rows: np.ndarray
    settings: Settings

    def _plan(self, epoch: int) -> list[np.ndarray]:
        ids = self.examples["ids"]
        order = np.random.default_rng([self.settings.seed, 1, epoch]).permutation(self.rows)
        return _cut(order, token_counts(ids, np.arange(len(ids))), self.settings)

    def steps(self, epoch: int) -> int | None:
        return len(self._plan(epoch))

    def heaviest(self) -> Batch | None:
        """The batch with the most tokens, if the others are so near that one shape can serve them all."""
        batches = [which for epoch in range(min(self.settings.epochs, 5)) for which in self._plan(epoch)]
        tokens = np.array([token_counts(self.examples["ids"], which).sum() for which in batches])
        even = self.settings.batch_tokens is None and tokens.max() <= 1.3 * np.median(tokens)
        return (self.examples, batches[tokens.argmax()]) if even else None

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        return ((self.examples, which) for which in self._plan(epoch)[skip:])


def _through_buffer(items: Iterable[T], size: int, generator: np.random.Generator) -> Iterator[T]:
    buffer: list[T] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
        else:
            at = int(generator.integers(size))
            yield buffer[at]
            buffer[at] = item
    yield from (buffer[at] for at in generator.permutation(len(buffer)))


class Streamed:
    """Batches of any iterable, through a shuffle buffer. Resuming reads it again up to the same place."""

    _BLOCK = 4096  # Examples tokenized at a time.

    def __init__(
        self,
        passes: Iterator[Iterable[Any]],
        held_out: np.ndarray,
        encode: Callable[[list[Any]], Any],
        settings: Settings,
    ) -> None:
        self._passes, self._held_out, self._encode, self._settings = passes, set(held_out.tolist()), encode, settings
        self._stream, self._epoch = self._all_batches(), 0

    def _all_batches(self) -> Iterator[Batch | None]:
        """None marks the end of a pass."""
        for number, items in enumerate(self._passes):
            kept = (item for at, item in enumerate(items) if at not in self._held_out)
            generator = np.random.default_rng([self._settings.seed, 1, number])
            shuffled = _through_buffer(kept, self._settings.shuffle_buffer or 1, generator)
            rest: list[Any] = []
            while fresh := list(itertools.islice(shuffled, self._BLOCK)):
                block = [*rest, *fresh]
                examples, order = self._encode(block), np.arange(len(block))
                *whole, last = _cut(order, token_counts(examples["ids"], order), self._settings)
                yield from ((examples, which) for which in whole)
                rest = block[last[0] :]
            if not rest:
                return
            yield examples, last
            yield None

    def steps(self, epoch: int) -> int | None:
        return self._settings.steps_per_epoch

    def _next_epoch(self) -> Iterator[Batch]:
        self._epoch += 1
        if self._settings.steps_per_epoch is None:
            return iter(lambda: next(self._stream, None), None)
        return itertools.islice(filter(None, self._stream), self._settings.steps_per_epoch)

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        while self._epoch < epoch:
            for _ in self._next_epoch():
                pass
        yield from itertools.islice(self._next_epoch(), skip, None)


@contextlib.contextmanager
def prefetched(items: Iterable[T], ahead: int = 2) -> Iterator[Iterator[T]]:
    """`items`, made by a routine while the caller computes. It ends with the block, and its error is raised."""
    channel = Channel(capacity=ahead)

    def produce() -> None:
        try:
            for item in items:
                if not channel.try_send(item):
                    return
        finally:
            close()

    def close() -> None:
        with contextlib.suppress(ChannelClosed):
            channel.close()

    def consume() -> Iterator[T]:
        yield from channel
        task.join()

    task = go(produce)
    try:
        yield consume()
    finally:
        close()
        with contextlib.suppress(Exception):  # The caller has it already, or is leaving for a reason of its own.
            task.join()
