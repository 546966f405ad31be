"""Scoring a state after each epoch: by the mean loss over some examples, or by a function of the user's."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fnets.runtime import show
from fnets.training._batches import Batches
from fnets.training._carry import Carry, carry_of
from fnets.training._feeds import Feed, InMemory, Repeatable, Stream, is_stream
from fnets.training._state import Place, State
from fnets.training._step import Counters, Stepper, loss_first, mean_of

StepperFor = Callable[[Carry, Any, float], Stepper]
"""From a carry, a batch and the usual tokens in a batch, to the trainer's steps."""


class Validation(NamedTuple):
    """What a validation function returns to choose the best epoch by something other than the lowest loss.

    Attributes:
        scores: numbers by name. They go into the history, with "valid_" before their names.
        merit: numbers that rank the epochs, such as `[accuracy, -loss]`. The lists are compared in order, and the
            greatest wins. With None, this epoch cannot be chosen.
    """

    scores: Mapping[str, float | None]
    merit: Sequence[float] | None


class Validator:
    """The option `valid` of `Trainer.train`.

    Attributes:
        checksum: the checksum of a stream's batches, once they have been read.
    """

    def __init__(self, valid: Any, sizes: dict[str, Any], stepper_for: StepperFor) -> None:
        if isinstance(valid, Iterator):
            valid = Repeatable(valid)
        elif not callable(valid) and not isinstance(valid, Batches) and not is_stream(valid):
            valid = Batches(valid, **sizes, shuffle=False)
        self._valid = valid
        self._stepper_for = stepper_for
        self.checksum: int | None = None

    def _feed(self) -> Feed:
        if isinstance(self._valid, Batches):
            return InMemory(self._valid, Place())
        return Stream(self._valid, Place(), keeps_checksum=self.checksum is None)

    def digest(self) -> str | None:
        if callable(self._valid):
            return "a function"
        return self._feed().digest() or "a stream"

    def read_checksum(self) -> int | None:
        """Read a stream's batches without scoring them."""
        for selection in self._feed().updates(0, 0):
            self.checksum = selection.checksum
        return self.checksum

    def __call__(self, state: State) -> Validation:
        if callable(self._valid):
            scores = self._valid(state)
        else:
            scores = self._mean_scores(state)
        if isinstance(scores, Validation):
            return scores
        if not isinstance(scores, Mapping) or "loss" not in scores:
            raise TypeError(
                f"valid must return a dict with a 'loss', or a fnets.training.Validation, but gave {show(scores)}."
            )
        return Validation(scores, [-scores["loss"]])

    def _mean_scores(self, state: State) -> dict[str, float]:
        """The means of the loss and of its aux over all the examples."""
        feed = self._feed()
        carry = carry_of(state)._replace(optimizer=None)
        counters = Counters(state.step, state.seed)
        totals = collections.defaultdict[str, Any](float)
        buckets = None
        with contextlib.closing(feed.read(0, 0, lambda: None)) as selections:
            for number, selection in enumerate(filter(None, selections)):
                if buckets is None:
                    stepper = self._stepper_for(carry, selection.batch, feed.usual_tokens() or 0)
                    buckets = stepper.new_buckets()
                    carry = stepper.replicas.replicate(carry)
                shards = stepper.split(buckets, selection.batch, selection.examples, feed.batch_size)
                batch_number = number if selection.examples is None else None
                for name, total in stepper.validate(carry, shards, counters, batch_number).items():
                    totals[name] += total
        if not totals:
            raise ValueError("valid has no batches. Give a list of them, or a pytree of examples.")
        if self.checksum is None:
            self.checksum = selection.checksum
        return {name: float(mean_of(totals[name])) for name in loss_first(totals)}
