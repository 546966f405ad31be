"""The compiled training step, and the state that it carries on the devices."""

import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Jaxpr,
    ceil_div,
    copy_to_host,
    equations,
    inner_jaxprs,
    is_array,
    is_key,
    is_ragged,
    jit_quickly,
    named_leaves,
    real_arrays,
    row_shape,
    run_checked,
    show_static,
    structure,
)
from fnets._engine import (
    Independence,
    LearnedBuckets,
    Objective,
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
    join,
    mean_gradients,
    one_number_each,
    stand_in,
    sum_real,
    take,
    trace_loss,
    traits_of,
    updates_rows,
    when_traced,
)
from fnets.ops import CPU_TOKENS_WORTH_SPLITTING
from fnets.training._schedule import ANY_NUMBERS, Scheduled

_KEY_NAMES = ("key", "rng", "rngs", "dropout_key")


class Carry(NamedTuple):
    params: Any  # Without static leaves.
    optimizer: Any  # None until the first step.
    step: Any  # Updates so far. With the seed, it is all the random state there is.
    seed: Any
    halted: Any  # Set by a step that failed, so that the steps queued behind it change nothing.
    schedule: Any = None  # The numbers of a `Scheduled` optimizer.


class StepResult:
    """What one step found, before its update.

    Attributes:
        loss: the mean of the loss's entries.
    """

    def __init__(self, running: Running, totals: dict[str, list[float]]) -> None:
        self._running, self._totals, self.loss = running, totals, mean_of(totals["loss"])

    @functools.cached_property
    def aux(self) -> Any:
        """With `has_aux`, the loss function's second result, on the host and in the order of the batch."""
        return join([(positions, aux) for positions, (_, aux) in self._running.by_shard()])

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss:.6g})"


def mean_of(total: Sequence[float]) -> float:
    return total[0] / max(total[1], 1)


class State:
    """The parameters and all else that a `Trainer` carries from step to step. Between steps they stay on the devices.

    A step reuses the memory of the state that an earlier step returned, so go on with the new one. Parameters that you
    have taken from a state stay valid, and so does a state that `init` or `train` returned, or that `train` is given.

    Attributes:
        step: the updates so far.
        history: a dict for each finished epoch, with `loss`, `seconds`, the means of `aux` and any `valid_` scores.
        best_epoch: the epoch, from 1, that validation chose. None if the parameters are simply the last.
        resumed_from: the step of the checkpoint that the last `train` began at, if any.
        result: the `StepResult` of the last step, if any.
    """

    def __init__(self, carry: Carry, replicas: Replicas | None, step: int, history: list[dict[str, Any]]) -> None:
        """Without `replicas`, the arrays are not on the run's devices yet, and a step copies them."""
        self._carry: Carry | None = carry
        self._replicas, self.step, self.history = replicas, step, history
        self._lent: list[tuple[int, weakref.ref[jax.Array]]] = []
        self._is_kept = False  # A step gets a copy of it.
        self._is_private = False  # Nobody will read it again, so a run takes over its memory.
        self.best_epoch: int | None = None
        self.resumed_from: int | None = None
        self.result: StepResult | None = None

    @property
    def _arrays(self) -> Carry:
        if self._carry is None:
            raise RuntimeError(
                "This state went into a step, which reused its memory. Go on with the state that the step returned. To "
                "keep parameters for later, take state.params before the step."
            )
        return self._carry

    def _lend(self, tree: Any) -> Any:
        """Arrays that share the first device's memory. If one is still held at the next step, that makes a copy."""

        def view(x: jax.Array) -> jax.Array:
            first = x.addressable_data(0)
            if is_key(x):
                return jnp.copy(first)
            lent = jax.make_array_from_single_device_arrays(x.shape, first.sharding, [first])
            self._lent.append((id(x), weakref.ref(lent)))
            return lent

        return jax.tree.map(jnp.asarray if self._replicas is None else view, tree)

    @property
    def params(self) -> Any:
        """The parameters, in the tree that `init` was given and with no device axis."""
        return show_static(self._lend(self._arrays.params))

    @property
    def optimizer_state(self) -> Any:
        """That of the optimizer, or None before the first step."""
        return self._lend(self._arrays.optimizer)

    def _last_params(self) -> Any:
        """In NumPy arrays that may share the state's memory, so no step may follow."""
        params = self._arrays.params if self._replicas is None else self._replicas.first(self._arrays.params)
        return show_static(jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), params))

    def _on_host(self) -> Carry:
        return self._arrays if self._replicas is None else copy_to_host(self._replicas.first(self._arrays))

    def _take(self, replicas: Replicas) -> Carry:
        """Arrays on these devices that a step may overwrite."""
        if self._replicas is None and self._is_private:
            (leaves, tree), self._carry = jax.tree.flatten(self._arrays), None
            for number in range(len(leaves)):  # Each is freed as soon as the devices have it.
                leaves[number] = jax.block_until_ready(replicas.replicate(leaves[number]))
            return jax.tree.unflatten(tree, leaves)
        if self._replicas is None or self._replicas.places != replicas.places:
            first = self._arrays if self._replicas is None else self._replicas.first(self._arrays)
            return jax.tree.map(lambda x: replicas.replicate(copy_to_host(x)), first)
        held, carry = {owner for owner, lent in self._lent if lent() is not None}, self._arrays
        if self._is_kept:
            return jax.tree.map(jnp.copy, carry)
        self._carry, self._lent = None, []
        return jax.tree.map(lambda x: jnp.copy(x) if id(x) in held else x, carry) if held else carry

    def __repr__(self) -> str:
        return f"State(step={self.step}, epochs={len(self.history)})"


def key_parameter(loss: Callable[..., Any]) -> inspect.Parameter | None:
    """The third parameter of the loss, if it is for a random key."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    third = [parameter for parameter in inspect.signature(loss).parameters.values() if parameter.kind in kinds][2:]
    return third[0] if third and (third[0].default is third[0].empty or third[0].name in _KEY_NAMES) else None


def trainable_part(objective: Objective, params: Any) -> Any:
    """The tree that the optimizer sees, with None for whatever is frozen."""
    leaves = named_leaves(params)
    names = set(objective.trainable(leaves))
    if not names:
        raise ValueError("frozen leaves no parameter to train. Freeze fewer.")
    return structure(params).unflatten([leaf if name in names else None for name, leaf in leaves.items()])


def _totals(losses: Any, aux: Any, examples: jax.Array) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The sum and the count of the loss, and of each entry of a dict `aux` with a number an example or token."""
    named = {name: x for name, x in aux.items() if isinstance(name, str)} if isinstance(aux, Mapping) else {}
    numbers = {name: x for name, x in named.items() if (is_ragged(x) or is_array(x)) and not row_shape(x)}
    return {name: sum_real(x, examples) for name, x in numbers.items() if name not in ("epoch", "seconds")} | losses


def _multiplies_in_a_loop(jaxpr: Jaxpr) -> bool:
    loops = (equation for equation in equations(jaxpr) if equation.primitive.name in ("while", "scan"))
    inside = (equation for loop in loops for body in inner_jaxprs(loop) for equation in equations(body))
    return any(equation.primitive.name == "dot_general" for equation in inside)


def _fastest_places(places: list[Any], jaxpr: Jaxpr, batch_tokens: float) -> list[Any]:
    """All the devices, unless one is faster.

    On a CPU, XLA spreads a large matrix product over the cores by itself, so more devices only add an all-reduce. A
    loop of small products runs on one core, and gains from a device for each. The choice follows from the program and
    not from a timing, so the same seed gives the same run.
    """
    if places[0].platform != "cpu" or jax.process_count() > 1:
        return places
    if not _multiplies_in_a_loop(jaxpr):
        return places[:1]
    return places[: max(1, int(batch_tokens // CPU_TOKENS_WORTH_SPLITTING))]


def _updates_rows(traced: TracedLoss, optimizer: Any, params: Any, asked: bool | None) -> bool:
    if asked and traced.tied:
        raise ValueError(
            f"'{min(traced.tied)}' cannot be updated row by row: the model also uses the table outside its Embedding, "
            "as tied weights do. Leave sparse out."
        )
    return updates_rows(optimizer, params, traced.tables, asked)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a `Trainer` was given."""

    objective: Objective
    optimizer: Any
    takes_key: bool
    needs_key: bool
    accumulate: int
    sparse: bool | None
    places: list[Any]
    may_use_fewer: bool
    checks_independence: bool

    def optimizer_with(self, schedule: Any) -> Any:
        return self.optimizer.with_numbers(schedule) if isinstance(self.optimizer, Scheduled) else self.optimizer

    @property
    def schedule(self) -> np.ndarray | None:
        return self.optimizer.numbers if isinstance(self.optimizer, Scheduled) else None

    def with_optimizer_state(self, carry: Carry) -> Carry:
        if carry.optimizer is not None:
            return carry
        start = jit_quickly(lambda schedule, params: self.optimizer_with(schedule).init(params))
        state = start(self.schedule, trainable_part(self.objective, carry.params))
        return carry._replace(optimizer=state, schedule=self.schedule)


class Outcome(NamedTuple):
    result: StepResult
    is_taken: bool
    stop: bool  # Some process was asked to stop.


def _has_nan(losses: Any) -> bool:
    return any(np.isnan(array).any() for array in real_arrays(losses).values())


def _raise(error: Exception) -> NoReturn:
    raise error


class Stepper:
    """The compiled step for one loss, on the devices and with the updates that suit it."""

    def __init__(self, recipe: Recipe, params: Any, batch: Any, batch_tokens: float) -> None:
        """A few examples of the batch are traced, and nothing is computed."""
        self._recipe = recipe
        shapes = jax.eval_shape(lambda params: params, params)

        def trace(params: Any, batch: Any) -> TracedLoss:
            return trace_loss(recipe.objective, params, batch, jax.random.key(0) if recipe.takes_key else None)

        traced = when_traced(trace, shapes, stand_in(batch))
        traits = traits_of(traced.jaxpr.jaxpr)
        trainable = trainable_part(recipe.objective, params)
        if recipe.accumulate > 1 and traits.sees_whole_batch:
            raise ValueError(
                "This loss compares the examples of a whole batch, but accumulate would run its parts in turn. Leave "
                "accumulate out, and give a larger batch_size."
            )
        self._sparse = _updates_rows(traced, recipe.optimizer_with(ANY_NUMBERS), trainable, recipe.sparse)
        places = recipe.places
        if recipe.may_use_fewer:
            places = places[:1] if traits.reads_refs else _fastest_places(places, traced.jaxpr, batch_tokens)
        # Each token is multiplied by at most the dense weights: once forwards and twice backwards, two operations each.
        self._token_cost = 6 * sum(x.size for name, x in named_leaves(trainable).items() if name not in traced.tables)
        self.replicas, self._calls = Replicas(places), 0
        self._independence = None
        if recipe.checks_independence and not traits.has_side_effects:
            self._independence = Independence(
                lambda batch: when_traced(trace, shapes, batch).jaxpr.jaxpr, batch, traits
            )
        self._runner = Runner(self.train_step, self.replicas, finish=self._update, donate=True)
        self._validator = Runner(self._validate, self.replicas)

    def new_buckets(self) -> LearnedBuckets:
        recipe = self._recipe
        return LearnedBuckets(
            self.replicas, recipe.accumulate, self._token_cost, adds_examples=recipe.checks_independence
        )

    def split(self, buckets: LearnedBuckets, batch: Any, examples: np.ndarray | None, batch_size: int | None) -> Shards:
        """With a `batch_size`, the last and smaller batch of an epoch keeps the compilation of the others."""
        return buckets.split(batch, examples, self.slots(batch_size))

    def slots(self, batch_size: int | None) -> int | None:
        return batch_size and ceil_div(batch_size, self.replicas.count * self._recipe.accumulate)

    def _key(self, carry: Carry, shard: Shard) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(carry.seed), carry.step)
        return key if self.replicas.count * self._recipe.accumulate == 1 else jax.random.fold_in(key, shard.number)

    def train_step(self, carry: Carry, shard: Shard) -> ShardResult:
        key = self._key(carry, shard) if self._recipe.takes_key else None
        found = differentiate(self._recipe.objective, carry.params, shard.batch, shard.examples, key)
        totals = _totals({"loss": found.sums[:2]}, found.aux, shard.examples)
        return ShardResult((found.sums, totals, shard.flags), (found.losses, found.aux), found.checks, found.jaxpr)

    def _update(self, carry: Carry, reduced: Any, failed: jax.Array) -> Any:
        (sums, totals, (stop, is_trial)), recipe = reduced, self._recipe
        grads = mean_gradients(sums) if self._sparse else dense_gradients(mean_gradients(sums))
        sound = jnp.isfinite(sums.loss) & (failed == 0) & ~carry.halted & (is_trial == 0)
        trainable, loss = trainable_part(recipe.objective, carry.params), divide(sums.loss, sums.entries)
        rule = recipe.optimizer_with(carry.schedule)
        moved, optimizer, taken = apply_gradients(rule, trainable, carry.optimizer, grads, loss, sound)
        params = structure(carry.params).unflatten((named_leaves(carry.params) | named_leaves(moved)).values())
        halted = jnp.where(is_trial == 0, ~taken, carry.halted)
        pairs = [(taken, stop), *totals.values()]
        numbers = jnp.stack([number.astype(jnp.float32) for pair in pairs for number in pair]).reshape(-1, 2)
        # One array for the host to read, with the names of its rows as the key.
        step = carry.step + taken.astype(jnp.int32)
        return carry._replace(params=params, optimizer=optimizer, step=step, halted=halted), {tuple(totals): numbers}

    def start(
        self, carry: Carry, shards: Shards, *, steps: float, stop: bool = False
    ) -> tuple[Carry, Callable[[], Outcome]]:
        """Queue one step of a run of about so many. The function returned waits for it, and raises any failed check."""
        if self._independence is not None and self._independence.is_due(self._calls, shards):
            carry, refusal = self._check_independence(self._independence, carry, shards, steps)
            if refusal is not None:
                return carry, functools.partial(_raise, refusal)
        running = self._runner.start(carry, shards, (stop, False), calls=steps)
        (carry, named), running.common = running.common, None
        self._calls += 1

        def wait() -> Outcome:
            ((names, numbers),) = named.items()
            (is_taken, stop), *totals = np.asarray(self.replicas.first(numbers)).tolist()
            if not is_taken:
                running.raise_failure()
            return Outcome(StepResult(running, dict(zip(names, totals, strict=True))), bool(is_taken), bool(stop))

        return carry, wait

    def _check_independence(
        self, independence: Independence, carry: Carry, shards: Shards, steps: float
    ) -> tuple[Carry, ValueError | None]:
        """The state, which trials leave as it is but move to other memory, and any error that they found."""

        def run(shards: Shards) -> Running:
            nonlocal carry
            running = self._runner.start(carry, shards, (False, True), calls=steps)
            carry = running.common[0]
            return running

        try:
            real = run(shards)
            real.raise_failure()
            independence.check(run, shards, real)
        except ValueError as refusal:
            return carry, refusal
        return carry, None

    def going_on(self, carry: Carry) -> Carry:
        """After a step that failed: the state from before it."""
        return carry._replace(halted=self.replicas.replicate(np.False_))

    def _validate(self, carry: Carry, shard: Shard) -> ShardResult:
        objective, leaves = self._recipe.objective, named_leaves(carry.params)
        params = structure(carry.params).unflatten(objective.cast(leaves))
        key = jax.random.key(carry.seed) if self._recipe.needs_key else None
        (loss, aux), checks, jaxpr = run_checked(lambda: objective.call(params, shard.batch, key, shard.examples))
        totals = _totals({"loss": sum_real(loss, shard.examples)}, aux, shard.examples)
        return ShardResult(totals, one_number_each(loss), checks, jaxpr)

    def validate(self, carry: Carry, shards: Shards, batch: int | None) -> dict[str, np.ndarray]:
        """The sum and the count of the loss and of its aux. `batch` is the number of a stream's batch."""
        running = self._validator.start(carry, shards)
        running.raise_failure()
        totals = {name: np.array(pair, np.float64) for name, pair in self.replicas.first(running.common).items()}
        if np.isnan(totals["loss"][0]):
            losses = join(running.by_shard())
            example = next((n for n in range(len(losses)) if _has_nan(take(losses, np.array([n])))), 0)
            where = f"{example} of batch {batch}" if batch is not None else np.asarray(shards.names)[example]
            raise FloatingPointError(
                f"The validation loss is NaN for example {where} (from 0). Correct that example, or remove it."
            )
        return totals


def loss_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name != "loss")


def not_finite(result: StepResult, step: int, where: str = "") -> str:
    what = "gradient or the update" if math.isfinite(result.loss) else "loss"
    return f"The {what} became NaN or infinite at step {step}{where}. Lower the learning rate, or clip the gradients."


def is_optimizer(x: object) -> bool:
    return hasattr(x, "init") and hasattr(x, "update")
