"""Compiled functions that take whole batches: where the host's half of the engine meets the devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets import _watch
from fnets._engine._capacities import Capacities
from fnets._engine._gradients import check_per_example, plain
from fnets._engine._replicas import Replicas
from fnets._engine._shards import Shards, check_batch, join, on_host, split
from fnets._names import named_leaves
from fnets._ragged import is_ragged


def check_outputs(outputs: Any, batch: Any, what: str) -> Any:
    slots = len(jax.tree.leaves(batch, is_leaf=is_ragged)[0])
    for name, value in named_leaves(outputs, "").items():
        check_per_example(value, slots, f"{what} '{name}'" if name else what)
    return plain(outputs)


class Sharded:
    """A function of `(shared, (batch, examples))`, compiled for some devices, that takes whole batches."""

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        replicas: Replicas,
        *,
        turns: int = 1,
        donate: bool = False,
    ) -> None:
        """With more than one turn, each device gets that many shards, on an axis of their own."""
        self._turns = turns
        self.mine = [device * turns + turn for device in replicas.mine for turn in range(turns)]
        self.replicas = replicas
        self.capacities = Capacities()
        self._compiled = replicas.compile(function, donate=donate)

    def split(self, batch: Any) -> Shards:
        examples = np.arange(check_batch(batch))
        return split(on_host(batch), examples, self.replicas.count, self.replicas.mine)

    def __call__(self, shared: Any, shards: Shards, *more: np.ndarray) -> Any:
        batch = shards.stack(self.capacities.choose(self.replicas.greatest(shards.sizes()), shards))
        own = batch, shards.counts[self.mine]
        if self._turns > 1:
            own = jax.tree.map(lambda x: x.reshape(-1, self._turns, *x.shape[1:]), own)
        return self._compiled(shared, (*own, *more))


class Forward(Sharded):
    """`function(params, batch)` with its results in input order."""

    def __init__(self, function: Callable[[Any, Any], Any], replicas: Replicas) -> None:
        def forward(params: Any, own: Any) -> Any:
            with _watch.watching() as watch:
                outputs = function(params, own[0])
            return replicas.publish((check_outputs(outputs, own[0], "The result"), watch.reports))

        super().__init__(forward, replicas)

    def collect(self, result: Any, shards: Shards) -> Any:
        """Wait for the result of a call."""
        outputs, reports = self.replicas.each(result)
        _watch.raise_reports(reports, shards.examples)
        return join(outputs, shards)
