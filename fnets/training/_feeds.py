"""What the loop takes its batches from: examples in memory, or a stream of ready-made batches."""

import itertools
import zlib
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._concurrency import prefetched
from fnets._core import digest_of, is_array, real_arrays, row_shape, structure
from fnets._engine import concatenate, count_examples, count_tokens, on_host, take
from fnets.runtime import describe, in_groups, is_ragged, peek, refuse_foreign
from fnets.training._batches import Batches
from fnets.training._state import Place

_SHORT_RUN = 2_000_000  # Tokens in all epochs, below which even much padding costs less than another compilation.
_SMALL_BATCH = 2048  # Tokens, to which a short run pads whatever its batches hold.
_PAUSE_SECONDS = 0.1  # How often the loop gets a turn while a stream has no data.


class Selection(NamedTuple):
    """The examples of one update."""

    batch: Any  # On the host.
    examples: np.ndarray | None  # Which of the batch's examples to take, if not all.
    place: Place  # After the update.
    checksum: int | None = None  # Of all that a stream has given in this call, if it keeps one.


def checksum_of(batch: Any, earlier: int = 0) -> int:
    """A CRC-32 of a batch's arrays without their padding. It continues the checksum `earlier`."""
    for array in real_arrays(batch).values():
        earlier = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, earlier)
    return earlier


class Feed:
    """The updates of one call of `train`. Epochs count from 0, over the state's whole history.

    Attributes:
        batch_size: the examples in a full batch, if that is known.
    """

    batch_size: int | None = None

    def updates_done(self, epoch: int) -> int:
        """How many of the first epoch's updates an earlier call has made."""
        raise NotImplementedError

    def updates(self, epoch: int, done: int) -> Iterator[Selection]:
        """The rest of an epoch. The epochs must be asked for in order."""
        raise NotImplementedError

    def read(
        self, epoch: int, done: int, most_ahead: Callable[[], int | None]
    ) -> Generator[Selection | None, None, None]:
        """`updates`, with a None now and then while there is no data.

        `most_ahead` gives the number of updates after which a hook may stop the run.
        """
        yield from self.updates(epoch, done)

    def after_epoch(self, place: Place) -> Place:
        return Place(place.passes + 1)

    def steps(self, epoch: int) -> int | None:
        raise NotImplementedError

    def usual_tokens(self) -> float | None:
        return None

    def heaviest(self, epochs: range) -> tuple[Any, list[np.ndarray]] | None:
        """The data and, for each Ragged in it, the examples of the batch that has the most of its tokens.

        None if the batches differ too much in size to share one padded shape.
        """
        return None

    def identity(self) -> dict[str, Any]:
        raise NotImplementedError

    def digest(self) -> str | None:
        """A digest of all the data, if it can be read ahead of the run."""
        return None


def _with_most_tokens(ragged: Any, batches: list[np.ndarray]) -> np.ndarray:
    return max(batches, key=lambda examples: count_tokens(ragged, examples).sum())


class InMemory(Feed):
    """The batches of a `Batches`."""

    def __init__(self, batches: Batches, place: Place) -> None:
        self._batches = batches
        self._place = place
        self._passes = place.passes
        self.batch_size = batches.batch_size

    def _checksum(self, plan: list[np.ndarray]) -> int:
        """The first batch's indices and a few of its examples are enough to recognise the data and its order."""
        return checksum_of([plan[0], take(self._batches.data, plan[0][:4])])

    def updates_done(self, epoch: int) -> int:
        if self._place.epoch_updates and self._place.checksum == self._checksum(self._batches.plan(epoch)):
            return self._place.epoch_updates
        return 0

    def updates(self, epoch: int, done: int) -> Iterator[Selection]:
        plan = self._batches.plan(epoch)
        checksum = self._checksum(plan)
        for number in range(done, len(plan)):
            yield Selection(self._batches.data, plan[number], Place(self._passes, number + 1, checksum))

    def after_epoch(self, place: Place) -> Place:
        self._passes += 1
        return Place(self._passes)

    def steps(self, epoch: int) -> int:
        return len(self._batches.plan(epoch))

    def usual_tokens(self) -> float:
        batches = self._batches
        if batches.batch_tokens is not None:
            return batches.batch_tokens
        assert self.batch_size is not None
        return self.batch_size * batches.tokens[batches.examples].mean()

    def heaviest(self, epochs: range) -> tuple[Any, list[np.ndarray]] | None:
        batches = self._batches
        planned = []
        for epoch in epochs[:5]:
            planned += batches.plan(epoch)
        tokens = np.array([batches.tokens[examples].sum() for examples in planned])
        median = float(np.median(tokens))
        most = 1.3 * median
        if batches.tokens[batches.examples].sum() * len(epochs) < _SHORT_RUN:
            most = max(2 * median, _SMALL_BATCH)
        if self.batch_size is None or tokens.max() > most:
            return None
        members = jax.tree.leaves(batches.data, is_leaf=is_ragged)
        raggeds = [member for member in members if is_ragged(member)]
        if not raggeds:
            return batches.data, [planned[0]]
        return batches.data, [_with_most_tokens(ragged, planned) for ragged in raggeds]

    def identity(self) -> dict[str, Any]:
        names = ("batch_size", "batch_tokens", "shuffle", "seed", "even")
        return {f"batches.{name}": getattr(self._batches, name) for name in names}

    def digest(self) -> str:
        return digest_of([real_arrays(self._batches.data), self._batches.examples])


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


class Stream(Feed):
    """Ready-made batches, read ahead by a routine. To go on from a place, it reads and skips the earlier batches.

    Args:
        batches: an iterable, which is read once in each pass, or a function from the pass's number to an iterable.
        group: how many batches make one update.
        keeps_checksum: whether each selection has the checksum of all batches up to it.
    """

    def __init__(
        self, batches: Any, place: Place, *, steps_per_epoch: int | None = None, group: int = 1, keeps_checksum: bool
    ) -> None:
        self._batches = batches
        self._place = place
        self._steps = steps_per_epoch
        self._group = group
        self._checksum = 0 if keeps_checksum else None
        self._is_iterator = isinstance(batches, Iterator)  # It keeps its own place.
        self._updates = self._all_updates()

    def _one_pass(self, number: int) -> Iterator[Any]:
        """The batch of each update."""
        source = self._batches
        if callable(source):
            source = source(number)
        for group in in_groups(map(_own_copy, source), self._group):
            if len(group) == 1:
                yield group[0]
            else:
                yield concatenate(group, list(map(count_examples, group)))

    def _all_updates(self) -> Iterator[Selection | None]:
        """None marks the end of a pass."""
        place = self._place
        for number in itertools.count(place.passes):
            first, batches = peek(self._one_pass(number), 1)
            if not first:
                return
            checksum = checksum_of(first[0])
            goes_on = number == place.passes and checksum == place.checksum and not self._is_iterator
            done = place.updates if goes_on else 0
            made = done
            for batch in itertools.islice(batches, done, None):
                made += 1
                if self._checksum is not None:
                    self._checksum = checksum_of(batch, self._checksum)
                yield Selection(batch, None, Place(number, made, checksum), self._checksum)
            if made > done or place.epoch_updates:
                yield None

    def _rest_of_pass(self) -> Iterator[Selection]:
        for selection in self._updates:
            if selection is None:
                return
            yield selection

    def updates_done(self, epoch: int) -> int:
        return self._place.epoch_updates

    def updates(self, epoch: int, done: int) -> Iterator[Selection]:
        if self._steps is None:
            return self._rest_of_pass()
        return itertools.islice(filter(None, self._updates), max(self._steps - done, 0))

    def read(
        self, epoch: int, done: int, most_ahead: Callable[[], int | None]
    ) -> Generator[Selection | None, None, None]:
        """An iterator is not read past a step at which a hook may stop the run, or those batches would be lost."""
        updates = self.updates(epoch, done)
        while True:
            most = most_ahead() if self._is_iterator else None
            count = 0
            with prefetched(itertools.islice(updates, most), pause=_PAUSE_SECONDS) as selections:
                for selection in selections:
                    if selection is not None:
                        count += 1
                    yield selection
            if count != most:
                return

    def after_epoch(self, place: Place) -> Place:
        if self._steps is None:
            return Place(place.passes + 1)
        return Place(place.passes, place.updates, place.checksum)

    def steps(self, epoch: int) -> int | None:
        return self._steps

    def identity(self) -> dict[str, Any]:
        return {"batches.steps_per_epoch": self._steps}

    def digest(self) -> str | None:
        if isinstance(self._batches, list):
            return digest_of(np.array([checksum_of(on_host(batch)) for batch in self._batches], np.int64))
        return None


def _form_of(batch: Any) -> Hashable:
    members = jax.tree.leaves(batch, is_leaf=is_ragged)
    row_types = tuple((member.dtype, row_shape(member)) for member in members)
    return structure(batch), row_types


def is_stream(data: Any) -> bool:
    """Whether `data` is a stream of batches, and not a pytree of examples. A list counts as a stream."""
    if isinstance(data, list):
        if len({_form_of(batch) for batch in data if count_examples(batch)}) > 1:
            raise ValueError(
                "A list is taken for a list of batches, but its entries differ in form. Give the members of a data set "
                "in a tuple or a dict."
            )
        return True
    if is_array(data) or is_ragged(data) or not jax.tree_util.all_leaves([data]):
        return False
    if hasattr(data, "shape"):
        refuse_foreign(data, "The data")
    if isinstance(data, str | bytes) or not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(
            f"Trainer takes a pytree of arrays and Raggeds, or a stream of such batches, but got {describe(data)}. "
            "Encode raw values first, or call fnets.fit."
        )
    return True
