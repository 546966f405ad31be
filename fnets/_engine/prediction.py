"""Running a function on any number of examples of any length, from any number of threads."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from fnets._core import Jaxpr, when_traced
from fnets._engine.mixing import Independence
from fnets._engine.packing import Shards, count_examples, count_tokens, join, take
from fnets._engine.replicas import Replicas, explain_failure
from fnets._engine.requests import FixedBuckets
from fnets._engine.runner import MOST_PREDICTION_SHAPES, Runner, Running, for_each_example, has_many_weights

T = TypeVar("T")


class Resident:
    """Weights on the host, with their copies on the devices that have needed them."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.is_large = has_many_weights(tree)
        self._lock = threading.Lock()
        self._copies: dict[tuple[Any, ...], Any] = {}

    def on(self, replicas: Replicas) -> Any:
        if replicas.places not in self._copies:
            with self._lock:
                if replicas.places not in self._copies:
                    self._copies[replicas.places] = replicas.replicate(self.tree)
        return self._copies[replicas.places]


class Predictor:
    """`function(weights, *inputs)`, which returns arrays or Raggeds with an entry for each example, in fixed shapes.

    Input that has a chunk for each device runs on all devices. Smaller input runs on this process's first device.

    Attributes:
        before: a predictor that runs first, and whose result the function takes in place of the inputs.
    """

    before: "Predictor | None" = None

    def __init__(
        self,
        function: Callable[..., Any],
        places: Sequence[Any],
        buckets: FixedBuckets,
        *,
        quickly: bool = False,
    ) -> None:
        self.function = function
        self.places = places
        self.buckets = buckets
        runner = functools.partial(
            Runner,
            for_each_example(lambda weights, inputs: function(weights, *inputs)),
            quickly=quickly,
            most_shapes=MOST_PREDICTION_SHAPES,
        )
        self._all = runner(Replicas(places))
        self.place = self._all.replicas.local[0]
        self._first = runner(Replicas([self.place])) if len(places) > 1 else self._all

    def buckets_for(self, weights: Resident) -> FixedBuckets:
        return self.buckets._replace(is_large=weights.is_large)

    def _start(self, weights: Resident, shards: Shards) -> Running:
        runner = self._all if len(shards.positions) > 1 else self._first
        return runner.start(weights.on(runner.replicas), shards)

    def __call__(self, weights: Resident, batch: Any) -> Any:
        """The results for a tuple of inputs on the host, which have at least one example."""
        if self.before is not None:
            batch = (self.before(weights, batch),)
        results: list[tuple[Any, Any]] = []
        running: list[Running] = []

        def collect() -> None:
            running[0].raise_failure()
            results.extend(result for result in running.pop(0).by_shard() if len(result[0]))

        try:
            for shards in self.buckets_for(weights).split(batch, self._all.replicas):
                running.append(self._start(weights, shards))
                if len(running) > 1:  # The devices work on one round while the host cuts the next.
                    collect()
            collect()
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            explain_failure(error)
            raise
        return join(results)

    def warm_up(self, weights: Resident, like: Any, examples: int, tokens: int) -> None:
        """Compile every shape for a batch like this one, of up to so many examples of up to so many tokens."""
        if self.before is not None:
            self.before.warm_up(weights, like, examples, tokens)
            like = (self.before(weights, take(like, np.arange(1))),)
        for shards in self.buckets_for(weights).every_request(like, self._all.replicas, examples, tokens):
            self._start(weights, shards).by_shard()

    def check_independence(self, weights: Resident, batch: Any) -> None:
        """Raise ValueError if the results for the longest few examples depend on each other."""
        tokens = count_tokens(batch, np.arange(count_examples(batch)))
        batch = take(batch, np.argsort(-tokens, kind="stable"))
        shards = next(self.buckets.split(batch, self._first.replicas))
        run = functools.partial(self._start, weights)

        def trace(tree: Any, inputs: Any) -> Jaxpr:
            return jax.make_jaxpr(lambda: self.function(tree, *inputs))().jaxpr

        independence = Independence(functools.partial(when_traced, trace, weights.tree), batch)
        independence.check(run, shards, run(shards), any_size=not (self.buckets.slots or self.buckets.tokens))


class Deferred(Generic[T]):
    """A value that is made at its first use, once, whichever threads ask for it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = functools.cache(make)
        self._lock = threading.Lock()

    def __call__(self) -> T:
        with self._lock:
            return self._make()
