"""Which examples make each batch. The order follows from the seed and the epoch alone, so a run can resume anywhere."""

import numbers
from typing import Any

import numpy as np

from fnets._engine import count_examples, count_tokens, on_host

DEFAULT_BATCH_SIZE = 32


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and not (_is_whole_number(count) and count >= 1):
            raise ValueError(f"{name} must be a whole number of at least 1, but got {count!r}.")


def check_seed(seed: Any) -> None:
    if not (_is_whole_number(seed) and 0 <= seed < 2**31):
        raise ValueError(f"seed must be a whole number from 0 to 2**31 - 1, but got {seed!r}.")


def total_tokens(batch: Any) -> int:
    """The tokens of all examples of a batch on the host."""
    examples = np.arange(count_examples(batch))
    return int(count_tokens(batch, examples).sum())


class Batches:
    """The batches of each epoch, for data that is in memory or mapped from a file.

    `Trainer.train` makes a `Batches` from its options. Make your own to train on only some of the examples, or to
    count the steps for a schedule.

    Args:
        data: a pytree of arrays and Raggeds that share their first axis.
        batch_size: the examples in a batch; 32 by default.
        batch_tokens: fill each batch up to this many tokens instead.
        examples: the indices of the examples to take; by default all.
        shuffle: take the examples in a new order in each epoch.
        seed: the seed of that order.
        even: give every shuffled batch the same mix of long and short examples. All batches then have about the same
            number of tokens, so they need almost no padding.

    Attributes:
        tokens: `[examples]`, the number of tokens in each example of `data`.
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
        self.data = on_host(data)
        everything = np.arange(count_examples(data))
        if batch_size is None and batch_tokens is None:
            batch_size = DEFAULT_BATCH_SIZE
        self.batch_size = batch_size
        self.batch_tokens = batch_tokens
        self.examples = everything if examples is None else everything[examples]
        self.shuffle = shuffle
        self.seed = seed
        self.even = even
        self.tokens = count_tokens(self.data, everything)

    def plan(self, epoch: int) -> list[np.ndarray]:
        """For each batch of an epoch, the indices of its examples. Epochs count from 0."""
        generator = np.random.default_rng([self.seed, 1, epoch])
        order = generator.permutation(self.examples) if self.shuffle else self.examples
        if self.batch_size is None:
            return self._split_by_tokens(order)
        if self.even and self.shuffle:
            order = self._stratified_by_length(order, self.batch_size, generator)
        return np.split(order, range(self.batch_size, len(order), self.batch_size))

    def _split_by_tokens(self, order: np.ndarray) -> list[np.ndarray]:
        ends = np.concatenate([[0], np.cumsum(np.maximum(self.tokens[order], 1))])
        starts = [0]
        while starts[-1] < len(order):
            fitting = int(np.searchsorted(ends, ends[starts[-1]] + self.batch_tokens, side="right")) - 1
            starts.append(max(fitting, starts[-1] + 1))
        return np.split(order, starts[1:-1])

    def _stratified_by_length(self, order: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
        """An order in which each full batch has one example from each of `size` bands of length."""
        full, rest = np.split(order, [len(order) // size * size])
        bands = full[np.argsort(self.tokens[full], kind="stable")].reshape(size, len(full) // size)
        return np.concatenate([generator.permuted(bands, axis=1).T.ravel(), rest])
