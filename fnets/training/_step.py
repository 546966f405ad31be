"""The compiled steps of training and validation, on the devices and with the updates that suit the loss."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Jaxpr,
    ceil_div,
    copy_to_host,
    has_nan,
    is_array,
    named_leaves,
    row_shape,
    run_checked,
    structure,
    when_traced,
    with_leaves,
)
from fnets._engine import (
    Independence,
    LearnedBuckets,
    Replicas,
    Runner,
    Running,
    Shard,
    ShardResult,
    Shards,
    TracedLoss,
    apply_gradients,
    dense_gradients,
    differentiate,
    divide,
    entry_means,
    join,
    mean_gradients,
    one_number_each,
    stand_in,
    sum_entries,
    sum_real,
    take,
    trace_loss,
    traits_of,
    updates_rows,
    weights_outside_tables,
)
from fnets.runtime import is_ragged
from fnets.training._carry import Carry
from fnets.training._options import StepOptions
from fnets.training._places import fastest_places
from fnets.training._schedule import ANY_NUMBERS
from fnets.training._state import StepResult

Totals = dict[str, Sequence[float]]
"""By name, the sum and the count of the loss and of each metric."""


class StepOutcome(NamedTuple):
    result: StepResult
    totals: Totals
    is_taken: bool
    stop: bool  # Some process was asked to stop.


class Counters(NamedTuple):
    """The whole numbers that go to the devices with each batch."""

    step: Any
    seed: Any
    stop: Any = False  # This process was asked to stop.
    is_trial: Any = False  # The step is to change nothing.


def mean_of(total: Sequence[float] | np.ndarray) -> float:
    return total[0] / max(total[1], 1)


def loss_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name != "loss")


def not_finite(result: StepResult, step: int, where: str = "") -> str:
    what = "gradient or the update" if math.isfinite(result.loss) else "loss"
    return f"The {what} became NaN or infinite at step {step}{where}. Lower the learning rate, or clip the gradients."


def _metric_totals(aux: Any, examples: jax.Array) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The sum and the count of each entry of a dict `aux` that has one number for each example or token."""
    if not isinstance(aux, Mapping):
        return {}
    totals = {}
    for name, value in aux.items():
        is_metric = isinstance(name, str) and name not in ("epoch", "seconds")
        if is_metric and (is_ragged(value) or is_array(value)) and not row_shape(value):
            totals[name] = sum_real(value, examples)
    return totals


def _updates_rows(traced: TracedLoss, optimizer: Any, params: Any, asked: bool | None) -> bool:
    if asked and traced.tied:
        raise ValueError(
            f"'{min(traced.tied)}' cannot be updated row by row: the model also uses the table outside its Embedding, "
            "as tied weights do. Leave sparse out."
        )
    return updates_rows(optimizer, params, traced.tables, asked)


def _token_cost(params: Any, optimized: Any, traced: TracedLoss) -> int:
    """A bound on the operations for one token: six for each dense weight that is trained, and four if it is frozen."""
    trained = named_leaves(optimized)
    frozen = [x for name, x in named_leaves(params).items() if name in traced.used and name not in trained]
    trained_weights = sum(x.size for name, x in trained.items() if name not in traced.tables)
    return 6 * trained_weights + 4 * weights_outside_tables(frozen)


def _first_with_nan(losses: Any) -> int:
    """The first example whose loss is NaN, or 0 if only their sum is."""
    for example in range(len(losses)):
        if has_nan(take(losses, np.array([example]))):
            return example
    return 0


def _raise(error: Exception) -> NoReturn:
    raise error


class Stepper:
    """The compiled steps for one loss and for parameters of one form."""

    def __init__(self, options: StepOptions, carry: Carry, batch: Any, batch_tokens: float) -> None:
        """A few examples of the batch are traced, and nothing is computed."""
        self._options = options
        shapes = jax.eval_shape(lambda arrays: arrays, (carry.params, carry.extra))

        def trace(arrays: tuple[Any, Any], batch: Any) -> TracedLoss:
            params, extra = arrays
            return trace_loss(options.objective_at(jnp.zeros((), jnp.int32), extra), params, batch, jax.random.key(0))

        def jaxpr_for(batch: Any) -> Jaxpr:
            return when_traced(trace, shapes, batch).jaxpr.jaxpr

        traced = when_traced(trace, shapes, stand_in(batch))
        traits = traits_of(traced.jaxpr.jaxpr)
        optimized = options.optimized_part(carry.params)
        if options.accumulate > 1 and traits.sees_whole_batch:
            raise ValueError(
                "This loss compares the examples of a whole batch, but accumulate would run its parts in turn. Leave "
                "accumulate out, and give a larger batch_size."
            )
        self._sparse = _updates_rows(traced, options.optimizer_with(ANY_NUMBERS), optimized, options.sparse)
        places = options.places
        if options.may_use_fewer_places and traits.reads_refs:
            places = places[:1]
        elif options.may_use_fewer_places:
            places = fastest_places(places, traced.jaxpr, batch_tokens)
        self._token_cost = _token_cost(carry.params, optimized, traced)
        self.replicas = Replicas(places)
        self.traits = traits
        self._calls = 0
        self._independence = None
        if options.checks_independence and not traits.has_side_effects:
            self._independence = Independence(jaxpr_for, batch, traits)
        self._runner = Runner(self.train_step, self.replicas, finish=self._update, donate=True)
        self._validator = Runner(self._validate, self.replicas)

    def new_buckets(self) -> LearnedBuckets:
        options = self._options
        return LearnedBuckets(
            self.replicas, options.accumulate, self._token_cost, adds_examples=options.checks_independence
        )

    def split(self, buckets: LearnedBuckets, batch: Any, examples: np.ndarray | None, batch_size: int | None) -> Shards:
        """With a `batch_size`, the last and smaller batch of an epoch keeps the compilation of the others."""
        return buckets.split(batch, examples, self.slots(batch_size))

    def slots(self, batch_size: int | None) -> int | None:
        """How many examples of a full batch go to each shard."""
        if batch_size is None:
            return None
        return ceil_div(batch_size, self.replicas.count * self._options.accumulate)

    def completed(self, carry: Carry) -> Carry:
        """A carry on the devices, with all that a step needs beside the state's own arrays."""
        if carry.halted is not None:
            return carry
        optimizer = carry.optimizer
        if optimizer is None:
            optimizer = self.replicas.replicate(self._options.new_optimizer_state(self.replicas.first(carry.params)))
        halted, schedule = self.replicas.replicate(copy_to_host((np.False_, self._options.schedule)))
        return carry._replace(optimizer=optimizer, halted=halted, schedule=schedule)

    def _key(self, counters: Counters, shard: Shard) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(counters.seed), counters.step)
        if self.replicas.count * self._options.accumulate == 1:
            return key
        return jax.random.fold_in(key, shard.number)

    def train_step(self, carry: Carry, shard: Shard) -> ShardResult:
        counters = Counters(*shard.flags)
        objective = self._options.objective_at(counters.step, carry.extra)
        found = differentiate(objective, carry.params, shard.batch, shard.examples, self._key(counters, shard))
        totals = _metric_totals(found.aux, shard.examples) | {"loss": found.sums[:2]}
        if self._options.after_step is None:
            aux_sums = None
        else:
            aux_sums = sum_entries(found.aux, shard.examples)
        sums = (found.sums, totals, aux_sums, counters.stop, counters.is_trial)
        return ShardResult(sums, (found.losses, found.aux), found.checks, found.jaxpr)

    def _update(self, carry: Carry, reduced: Any, failed: jax.Array) -> Any:
        sums, totals, aux_sums, stop, is_trial = reduced
        options = self._options
        grads = mean_gradients(sums)
        if not self._sparse:
            grads = dense_gradients(grads)
        is_sound = jnp.isfinite(sums.loss) & (failed == 0) & ~carry.halted & (is_trial == 0)
        moved, optimizer, is_taken = apply_gradients(
            options.optimizer_with(carry.schedule),
            options.optimized_part(carry.params),
            carry.optimizer,
            grads,
            divide(sums.loss, sums.entries),
            is_sound,
        )
        params = with_leaves(carry.params, named_leaves(moved))
        extra = carry.extra
        if options.after_step is not None:
            updated = options.next_extra(extra, params, entry_means(aux_sums))
            extra = jax.tree.map(functools.partial(jnp.where, is_taken), updated, extra)
        halted = jnp.where(is_trial == 0, ~is_taken, carry.halted)
        # One array for the host to read, with the names of its rows as the key.
        scalars = [is_taken, stop]
        for total, count in totals.values():
            scalars += [total, count]
        numbers = jnp.stack([scalar.astype(jnp.float32) for scalar in scalars]).reshape(-1, 2)
        return Carry(params, extra, optimizer, halted, carry.schedule), {tuple(totals): numbers}

    def start(
        self, carry: Carry, shards: Shards, counters: Counters, *, steps: float
    ) -> tuple[Carry, Callable[[], StepOutcome]]:
        """Queue one step. Returns the next carry, and a function that waits for the step and raises any failed check.

        `steps` is about how many steps the whole run has, which decides how much compiling is worth its time.
        """
        if self._independence is not None and self._independence.is_due(self._calls, shards):
            carry, refusal = self._check_independence(self._independence, carry, shards, counters, steps)
            if refusal is not None:
                return carry, functools.partial(_raise, refusal)
        running = self._runner.start(carry, shards, counters, calls=steps)
        carry, named_numbers = running.common
        running.common = None
        self._calls += 1

        def read_aux() -> Any:
            return join([(positions, aux) for positions, (_, aux) in running.by_shard()])

        def wait() -> StepOutcome:
            ((names, numbers),) = named_numbers.items()
            (is_taken, stop), *pairs = np.asarray(self.replicas.first(numbers)).tolist()
            if not is_taken:
                running.raise_failure()
            totals = dict(zip(names, pairs, strict=True))
            return StepOutcome(StepResult(mean_of(totals["loss"]), read_aux), totals, bool(is_taken), bool(stop))

        return carry, wait

    def _check_independence(
        self, independence: Independence, carry: Carry, shards: Shards, counters: Counters, steps: float
    ) -> tuple[Carry, ValueError | None]:
        """The carry and any error that the trials found. Trials keep the carry's values, but move its memory."""

        def run(shards: Shards) -> Running:
            nonlocal carry
            running = self._runner.start(carry, shards, counters._replace(stop=False, is_trial=True), calls=steps)
            carry = running.common[0]
            return running

        try:
            real = run(shards)
            real.raise_failure()
            independence.check(run, shards, real)
        except ValueError as refusal:
            return carry, refusal
        return carry, None

    def _validate(self, carry: Carry, shard: Shard) -> ShardResult:
        counters = Counters(*shard.flags)
        objective = self._options.objective_at(counters.step, carry.extra, training=False)
        params = structure(carry.params).unflatten(objective.cast(named_leaves(carry.params)))
        key = jax.random.key(counters.seed)
        (loss, aux), checks, jaxpr = run_checked(lambda: objective.call(params, shard.batch, key, shard.examples))
        totals = _metric_totals(aux, shard.examples) | {"loss": sum_real(loss, shard.examples)}
        return ShardResult(totals, one_number_each(loss), checks, jaxpr)

    def validate(self, carry: Carry, shards: Shards, counters: Counters, batch: int | None) -> dict[str, np.ndarray]:
        """The sum and the count of the loss and of its aux. `batch` is the number of a stream's batch."""
        running = self._validator.start(carry, shards, counters)
        running.raise_failure()
        totals = {name: np.array(pair, np.float64) for name, pair in self.replicas.first(running.common).items()}
        if not np.isnan(totals["loss"][0]):
            return totals
        losses = join(running.by_shard())
        example = _first_with_nan(losses)
        if batch is None:
            where = np.asarray(shards.names)[example]
        else:
            where = f"{example} of batch {batch}"
        raise FloatingPointError(
            f"The validation loss is NaN for example {where} (from 0). Correct that example, or remove it."
        )
