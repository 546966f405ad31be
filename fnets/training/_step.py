"""The compiled training step, and the state that it carries on the devices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets import _watch
from fnets._engine._capacities import Capacities
from fnets._engine._gradients import Objective, add_up, differentiate, is_rows, mean_gradients, sum_real
from fnets._engine._replicas import Replicas
from fnets._engine._sharded import Sharded
from fnets._engine._shards import Shards, split
from fnets._engine._updates import apply_gradients
from fnets._names import named_leaves, structure
from fnets._ragged import Ragged, is_ragged
from fnets._shapes import ceil_div, round_up
from fnets.training._batches import Batch
from fnets.training._settings import Settings


class State(NamedTuple):
    params: Any
    optimizer: Any
    step: Any  # Updates so far. With the seed, it is all the random state there is.
    halted: Any  # Set by a step that failed, so that the steps queued behind it change nothing.


class Outcome(NamedTuple):
    """Sums over one step's batch."""

    loss: float
    entries: float
    hits: float
    answers: float
    taken: bool
    stop: bool  # Some process was asked to stop.


def trainable_part(objective: Objective, params: Any) -> Any:
    """The tree that the optimizer sees, with None for whatever is frozen."""
    leaves = named_leaves(params)
    names = set(objective.trainable(leaves))
    if not names:
        raise ValueError("frozen leaves no parameter to train. Freeze fewer.")
    return structure(params).unflatten([leaf if name in names else None for name, leaf in leaves.items()])


@dataclasses.dataclass
class Stepper:
    """Cuts batches for the devices, starts steps, and reads their outcomes."""

    objective: Objective
    optimizer: Any
    replicas: Replicas
    settings: Settings
    sparse: bool
    dense_weights: int  # How many each token is multiplied by, at most.

    def __post_init__(self) -> None:
        def train_step(state: State, own: Any) -> Any:
            return self._step(state, *own)

        self.engine = Sharded(train_step, self.replicas, turns=self.settings.accumulate, donate=True)
        self.engine.capacities = Capacities(token_cost=6 * self.dense_weights)

    def _sums(self, params: Any, batch: Any, examples: jax.Array, key: jax.Array) -> Any:
        sums, _, hits, reports = differentiate(self.objective, params, batch, examples, key)
        hits = Ragged(hits.values.astype(jnp.float32), hits.offsets) if is_ragged(hits) else hits.astype(jnp.float32)
        return (sums, *sum_real(hits, examples)), reports

    def _accumulated(self, params: Any, batch: Any, examples: jax.Array, key: jax.Array) -> Any:
        """The sums over several shards, one after the other, so that only one's activations are in memory."""
        turns = (batch, examples, jax.random.split(key, self.settings.accumulate))
        one: Callable[..., Any] = jax.jit(lambda turn: self._sums(params, *turn))
        like = jax.eval_shape(one, jax.tree.map(lambda x: x[0], turns))[0]
        zeros = [jnp.zeros_like(leaf) for leaf in jax.tree.leaves(like, is_leaf=is_rows) if not is_rows(leaf)]

        def add(totals: list[jax.Array], turn: Any) -> Any:
            sums, reports = one(turn)
            dense = (leaf for leaf in jax.tree.leaves(sums, is_leaf=is_rows) if not is_rows(leaf))
            rows = jax.tree.map(lambda leaf: leaf if is_rows(leaf) else 0, sums, is_leaf=is_rows)
            return [total + leaf for total, leaf in zip(totals, dense, strict=True)], (rows, reports)

        totals, (rows, reports) = jax.lax.scan(add, zeros, turns)
        return add_up(rows, lambda _: totals, lambda stacked: stacked), reports

    def _step(self, state: State, batch: Any, examples: jax.Array, stop: jax.Array) -> Any:
        key = self.replicas.own_key(jax.random.fold_in(jax.random.key(self.settings.seed), state.step))
        local, reports = (self._sums if self.settings.accumulate == 1 else self._accumulated)(
            state.params, batch, examples, key
        )
        failed = sum((report.failed.sum(dtype=jnp.int32) for report in reports), jnp.int32(0))
        (sums, hits, answers), failed, stop = self.replicas.all_reduce((local, failed, stop))
        grads = {name: d if self.sparse or not is_rows(d) else d.dense() for name, d in mean_gradients(sums).items()}
        sound = jnp.isfinite(sums.loss) & (failed == 0) & ~state.halted
        trainable = trainable_part(self.objective, state.params)
        moved, optimizer, taken = apply_gradients(self.optimizer, trainable, state.optimizer, grads, sound)
        params = structure(state.params).unflatten((named_leaves(state.params) | named_leaves(moved)).values())
        outcome = jnp.stack([x.astype(jnp.float32) for x in (sums.loss, sums.entries, hits, answers, taken, stop)])
        state = State(params, optimizer, state.step + taken.astype(jnp.int32), ~taken)
        return state, outcome, self.replicas.publish(reports)

    def cut(self, batch: Batch) -> Shards:
        (examples, which), turns, devices = batch, self.settings.accumulate, self.replicas.count
        # The last, smaller batch of an epoch keeps the slots of the others, and so their compilation.
        if self.settings.batch_tokens is None:
            slots = ceil_div(self.settings.batch_size, devices)
        else:
            slots = round_up(ceil_div(len(which), devices * turns), 4)
        return split(examples, which, devices * turns, self.engine.mine, slots)

    def start(self, state: State, shards: Shards, stop: bool) -> tuple[State, Callable[[], Outcome]]:
        """Queue one step. The function returned waits for it."""
        state, outcome, reports = self.engine(state, shards, np.full(len(self.replicas.mine), stop, np.int32))

        def wait() -> Outcome:
            result = Outcome(*self.replicas.first(outcome).tolist())
            if not result.taken:
                flat = jax.tree.map(lambda x: x.reshape(-1), self.replicas.each(reports))
                _watch.raise_reports(flat, shards.examples)
            return result

        return state, wait
