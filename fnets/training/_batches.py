"""Which examples make each batch. The order follows from the seed and the epoch alone, so a run can resume anywhere."""

import collections
import contextlib
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fnets._concurrency import prefetched
from fnets._core import describe, digest_of, is_array, is_ragged, real_arrays, refuse_foreign, row_shape, structure
from fnets._engine import concatenate, count_examples, count_tokens, on_host
from fnets.data import Dataset

DEFAULT_BATCH_SIZE = 32
_SHORT_RUN = 2_000_000  # Tokens in all epochs, below which even much padding costs less than another compilation.
_SMALL_BATCH = 2048  # Tokens, to which a short run pads whatever its batches hold.
_PAUSE_SECONDS = 0.1  # How often the loop gets a turn while a stream has no data.
Selection = tuple[Any, np.ndarray | None]  # A batch on the host, and which of its examples to take.


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, but got {count!r}.")


def check_seed(seed: Any) -> None:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**31:
        raise ValueError(f"seed must be a whole number from 0 to 2**31 - 1, but got {seed!r}.")


class Batches:
    """The batches of each epoch, for data that is at hand, in memory or mapped from a file.

    `Trainer.train` makes one from its options. Make your own to train on some of the examples, or to count the steps
    for a schedule.

    Args:
        data: a pytree of arrays and Raggeds that share their first axis.
        batch_size: the examples in a batch; 32 by default.
        batch_tokens: fill each batch up to this many tokens instead.
        examples: the numbers of the examples to take; by default all.
        even: give every shuffled batch its share of long and short examples. All then have about as many tokens, and
            next to none of their common shape is padding.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        examples: np.ndarray | None = None,
        shuffle: bool = True,
        seed: int = 0,
        even: bool = False,
    ) -> None:
        check_counts(batch_size=batch_size, batch_tokens=batch_tokens)
        if batch_size and batch_tokens:
            raise ValueError("A batch is limited by batch_size or by batch_tokens. Give only one of them.")
        self.data, everything = on_host(data), np.arange(count_examples(data))
        self.batch_size, self.batch_tokens = None if batch_tokens else batch_size or DEFAULT_BATCH_SIZE, batch_tokens
        self.examples, self.shuffle, self.seed = everything if examples is None else everything[examples], shuffle, seed
        self.even, self._tokens = even, count_tokens(self.data, everything)

    def plan(self, epoch: int) -> list[np.ndarray]:
        """The numbers of the examples in each batch of this epoch, which counts from 0."""
        generator = np.random.default_rng([self.seed, 1, epoch])
        order = generator.permutation(self.examples) if self.shuffle else self.examples
        if self.batch_size is not None and self.even and self.shuffle:
            order = self._dealt(order, self.batch_size, generator)
        if self.batch_size is not None:
            return np.split(order, range(self.batch_size, len(order), self.batch_size))
        ends, starts = np.concatenate([[0], np.cumsum(np.maximum(self._tokens[order], 1))]), [0]
        while starts[-1] < len(order):
            fitting = int(np.searchsorted(ends, ends[starts[-1]] + self.batch_tokens, side="right")) - 1
            starts.append(max(fitting, starts[-1] + 1))
        return np.split(order, starts[1:-1])

    def _dealt(self, order: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
        """An order in which each full batch has one example from each of `size` bands of length."""
        full, rest = np.split(order, [len(order) // size * size])
        bands = full[np.argsort(self._tokens[full], kind="stable")].reshape(size, len(full) // size)
        return np.concatenate([generator.permuted(bands, axis=1).T.ravel(), rest])


class AtHand:
    """What the loop needs of `Batches`."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self.batch_size = batches, batches.batch_size

    def steps(self, epoch: int) -> int | None:
        return len(self._batches.plan(epoch))

    def usual_tokens(self) -> float | None:
        return (
            self._batches.batch_tokens or (self.batch_size or 0) * self._batches._tokens[self._batches.examples].mean()
        )

    def heaviest(self, epochs: range) -> tuple[Any, list[np.ndarray]] | None:
        """For each Ragged the batch with most of its tokens, if the others are so near that one shape can serve all."""
        batches = [which for epoch in epochs[:5] for which in self._batches.plan(epoch)]
        tokens = np.array([self._batches._tokens[which].sum() for which in batches])
        is_short = self._batches._tokens[self._batches.examples].sum() * len(epochs) < _SHORT_RUN
        most = max(2 * np.median(tokens), _SMALL_BATCH) if is_short else 1.3 * np.median(tokens)
        if self.batch_size is None or tokens.max() > most:
            return None
        members = jax.tree.leaves(self._batches.data, is_leaf=is_ragged)
        members = list(filter(is_ragged, members)) or members[:1]
        return self._batches.data, [max(batches, key=lambda which: count_tokens(x, which).sum()) for x in members]

    def identity(self) -> dict[str, Any]:
        batches = self._batches
        return {
            f"batches.{name}": getattr(batches, name)
            for name in ("batch_size", "batch_tokens", "shuffle", "seed", "even")
        }

    def digest(self) -> str | None:
        return digest_of([real_arrays(self._batches.data), self._batches.examples])

    @contextlib.contextmanager
    def epoch(self, epoch: int, skip: int) -> Iterator[Iterator[Selection | None]]:
        yield ((self._batches.data, which) for which in self._batches.plan(epoch)[skip:])


def _own_copy(batch: Any) -> Any:
    """The batch on the host, in memory of its own. A stream may overwrite its buffer as soon as it is read again."""
    return jax.tree.map(np.array, on_host(batch))


class Repeatable:
    """An iterator's batches, which are kept as they are first read, so that every epoch can validate on them."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._unread = batches
        self._read: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        yield from self._read
        for batch in self._unread:
            self._read.append(_own_copy(batch))
            yield self._read[-1]


class Stream:
    """Ready-made batches, read ahead by a routine. Resuming reads them again up to the same place.

    Args:
        batches: an iterable, which is read once in each pass, or a function from the number of the pass to one.
        group: how many of them make one update.
    """

    batch_size = None

    def __init__(self, batches: Any, steps_per_epoch: int | None, group: int, first_epoch: int = 0) -> None:
        self._batches, self._steps, self._group = batches, steps_per_epoch, group
        self._epoch, self._updates = first_epoch, self._all_updates(first_epoch)

    def _all_updates(self, first_pass: int) -> Iterator[list[Any]]:
        """An empty list marks the end of a pass."""
        for number in itertools.count(first_pass):
            batches = map(_own_copy, self._batches(number) if callable(self._batches) else self._batches)
            is_empty = True
            while group := list(itertools.islice(batches, self._group)):
                is_empty = False
                yield group
            if is_empty:
                return
            yield []

    def _next_epoch(self) -> Iterator[list[Any]]:
        self._epoch += 1
        if self._steps is None:
            return itertools.takewhile(len, self._updates)
        return itertools.islice(filter(len, self._updates), self._steps)

    def steps(self, epoch: int) -> int | None:
        return self._steps

    def usual_tokens(self) -> float | None:
        return None

    def heaviest(self, epochs: range) -> tuple[Any, list[np.ndarray]] | None:
        return None

    def identity(self) -> dict[str, Any]:
        return {"batches.steps_per_epoch": self._steps}

    def digest(self) -> str | None:
        return None

    def epoch(self, epoch: int, skip: int) -> contextlib.AbstractContextManager[Iterator[Selection | None]]:
        """None comes now and then while the stream has no data."""

        def selections() -> Iterator[Selection]:
            while self._epoch < epoch:
                collections.deque(self._next_epoch(), maxlen=0)
            for group in itertools.islice(self._next_epoch(), skip, None):
                yield group[0] if len(group) == 1 else concatenate(group, list(map(count_examples, group))), None

        return prefetched(selections(), pause=_PAUSE_SECONDS)


def is_stream(data: Any) -> bool:
    """Whether this is batches, and not a pytree of examples. A list is batches."""
    if isinstance(data, list):
        forms = {
            (structure(batch), *((x.dtype, row_shape(x)) for x in jax.tree.leaves(batch, is_leaf=is_ragged)))
            for batch in filter(count_examples, data)
        }
        if len(forms) > 1:
            raise ValueError(
                "A list is taken for a list of batches, but its entries differ in form. Give the members of a data set "
                "in a tuple or a dict."
            )
        return True
    if is_array(data) or is_ragged(data) or not jax.tree_util.all_leaves([data]):
        return False
    if hasattr(data, "shape"):
        refuse_foreign(data, "The data")
    if isinstance(data, str | bytes | Dataset) or not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(
            f"Trainer takes a pytree of arrays and Raggeds, or a stream of such batches, but got {describe(data)}. "
            "Encode texts with a fnets.data.Tokenizer, or call fnets.fit."
        )
    return True
