"""Recognising a loss, an optimizer and weights by a few numbers that they give, which are compared to a tolerance.

A digest would not do: on another number of devices, or with another version of JAX, the same run rounds differently.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    COARSE_TOLERANCE,
    TOLERANCE,
    Weights,
    ceil_div,
    is_key,
    jit_quickly,
    named_leaves,
    plain_json,
    structure,
    with_leaves,
)
from fnets._engine import (
    Traits,
    ask_optimizer,
    count_examples,
    entry_means,
    local_places,
    power_of_two,
    sum_entries,
    sum_real,
    take,
)
from fnets.training._carry import Carry
from fnets.training._feeds import Selection
from fnets.training._options import StepOptions

Measurement = dict[str, Any]
"""As JSON: lists of `numbers` by name, the `tolerance` of a comparison, and an optimizer's `steps`."""

_BLOCK = 1 << 16  # Weights that are projected at once.
_PROJECTIONS = 3
_TRIAL_GRADIENTS = (1, -3, 0.1, 2, 1, 1)
_GRADIENT_SCALES = (1, 0, 1e-6, 1e3)  # The last three show weight decay, epsilon and clipping.
_OPTIMIZER_TOLERANCE = 1e-3
_LEAST_OPTIMIZER_STEPS = 1024
_SUMS_OF_STEPS = 128
_TRIAL_EXAMPLES = 16
_TRIAL_STEPS = (0, 1, 4, 16, 64, 256, 1024, 4096, 16384, 65536)
_NUDGE = 0.05  # Weights of zero would hide most of a loss.


def _numbers(values: Any) -> np.ndarray:
    """JSON has null for what is not finite."""
    return np.array(plain_json(values), np.float64)


def first_deviation(then: Measurement, now: Measurement, *, each: bool = False) -> str | None:
    """The name of the first list of numbers that differs by more than the tolerance, or None.

    The tolerance is relative to the list's greatest number or, with `each`, to each number itself.
    """
    tolerance = max(then["tolerance"], now["tolerance"])
    for name, numbers in then["numbers"].items():
        old = _numbers(numbers)
        new = _numbers(now["numbers"].get(name, []))
        scale = np.abs(old)
        if not each:
            scale = scale[np.isfinite(scale)].max(initial=0)
        if old.shape != new.shape or (np.isnan(old) != np.isnan(new)).any():
            return name
        if (np.abs(new - old) > tolerance * scale).any():
            return name
    return None


@functools.cache
def _directions() -> np.ndarray:
    return np.random.RandomState(0).uniform(-1, 1, (_PROJECTIONS, _BLOCK))  # NumPy never changes this generator.


@np.errstate(all="ignore")
def _projected(array: np.ndarray) -> list[float]:
    """The array's Euclidean norm, and its products with a few fixed directions."""
    flat = array.reshape(-1)
    squares = 0.0
    products = np.zeros(_PROJECTIONS)
    for number, start in enumerate(range(0, len(flat), _BLOCK)):
        block = np.nan_to_num(flat[start : start + _BLOCK].real.astype(np.float64), posinf=1, neginf=-1)
        squares += float(block @ block)
        products += _directions()[:, : len(block)] @ block * np.cos(number)
    return [np.sqrt(squares), *products]


def measure_weights(carry: Carry) -> Measurement:
    trees = {"params": carry.params, "extra": carry.extra, "optimizer": jax.tree.leaves(carry.optimizer)}
    numbers = {name: _projected(array) for name, array in Weights(trees).arrays.items()}
    return plain_json({"tolerance": TOLERANCE, "numbers": numbers})


def _small_like(param: Any) -> np.ndarray:
    """A parameter with the same number of axes, and at most two entries along each."""
    shape = [min(size, 2) for size in param.shape]
    return np.full(shape, 0.5, np.float32)


class OptimizerTrial:
    """Runs the optimizer on small parameters, and adds up the sizes of its updates over stretches of steps."""

    def __init__(self, options: StepOptions, params: Any) -> None:
        self._options = options
        self._params = jax.tree.map(_small_like, options.optimized_part(params))
        self._run = jit_quickly(self._sums)

    def _sums(self, params: Any, schedule: Any, scale: jax.Array, steps: jax.Array) -> jax.Array:
        optimizer = self._options.optimizer_with(schedule)
        stretch = jnp.maximum(steps // _SUMS_OF_STEPS, 1)

        def step(number: jax.Array, carried: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            state, sums = carried
            factor = jnp.array(_TRIAL_GRADIENTS, jnp.float32)[number % len(_TRIAL_GRADIENTS)]
            grads = jax.tree.map(lambda x: x * factor * scale, params)
            updates, state = ask_optimizer(optimizer, grads, state, params, factor)
            size = sum(abs(update).sum().astype(jnp.float32) for update in jax.tree.leaves(updates))
            return state, sums.at[number // stretch].add(size)

        start = (optimizer.init(params), jnp.zeros(_SUMS_OF_STEPS, jnp.float32))
        return jax.lax.fori_loop(np.int32(0), steps, step, start)[1]

    def measure(self, steps: int) -> Measurement:
        numbers = {}
        for scale in _GRADIENT_SCALES:
            sums = self._run(self._params, self._options.schedule, np.float32(scale), np.int32(steps))
            numbers[f"{scale:g}"] = np.asarray(sums)[:steps]
        return plain_json({"tolerance": _OPTIMIZER_TOLERANCE, "steps": steps, "numbers": numbers})

    def covering(self, step: int, earlier: Measurement | None = None) -> Measurement:
        """A measurement that reaches this step, so that it shows any change in a schedule up to there."""
        steps = power_of_two(step, _LEAST_OPTIMIZER_STEPS)
        if earlier is not None and earlier["steps"] >= steps:
            return earlier
        return self.measure(steps)


def _wave(like: jax.Array) -> jax.Array:
    """Fixed numbers from -1 to 1, in the shape of an array."""
    places = jnp.arange(like.size, dtype=jnp.uint32).reshape(like.shape) + np.uint32(1)
    return (places * np.uint32(2654435761) >> np.uint32(8)).astype(jnp.float32) / 2**23 - 1


def _summary(tree: Any) -> jax.Array:
    """For each array of numbers, its Euclidean norm and its product with a fixed direction."""
    arrays = [x.astype(jnp.float32) for x in jax.tree.leaves(tree) if not is_key(x)]
    return jnp.array([(jnp.sqrt(jnp.square(x).sum()), (x * _wave(x)).sum()) for x in arrays], jnp.float32).ravel()


def measure_loss(options: StepOptions, carry: Carry, selection: Selection, traits: Traits) -> Measurement:
    """The loss, its gradient and the next extra state, for a few examples and a fixed key, on one device.

    They are measured at the starting weights and near them, and at early and late steps if the loss takes the step.
    """
    examples = selection.examples
    if examples is None:
        examples = np.arange(count_examples(selection.batch))
    microbatch_size = ceil_div(len(examples), options.accumulate)
    batch = take(selection.batch, examples[: min(_TRIAL_EXAMPLES, microbatch_size)])
    count = count_examples(batch)

    def results(params: Any, extra: Any, batch: Any, step: jax.Array, nudge: jax.Array) -> dict[str, jax.Array]:
        objective = options.objective_at(step, extra)
        leaves = named_leaves(params)
        trained = {name: leaves[name] for name in objective.trainable(params)}
        trained = {name: x + (nudge * _wave(x)).astype(x.dtype) for name, x in trained.items()}

        def total(trained: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
            own = structure(params).unflatten(objective.cast(leaves | trained))
            loss, aux = objective.call(own, batch, jax.random.key(0), None)
            return sum_real(loss, count)[0], aux

        (value, aux), grads = jax.value_and_grad(total, has_aux=True)(trained)
        found = {"loss": value[None], "gradient": _summary(grads)}
        if options.after_step is not None:
            moved = with_leaves(params, trained)
            updated = options.next_extra(extra, moved, entry_means(sum_entries(aux, count)))
            found["after_step"] = _summary(jax.tree.map(_change, updated, extra))
        return found

    steps = _TRIAL_STEPS if "step" in options.declared.names else (0,)
    arrays = jax.device_put((carry.params, carry.extra), local_places(options.places)[0])
    run = jit_quickly(results)
    numbers = {}
    trials = [(0, 0.0)] + [(step, _NUDGE) for step in steps]
    for step, nudge in trials:
        found = jax.device_get(run(*arrays, batch, np.int32(step), np.float32(nudge)))
        names = ["loss", "gradient"]
        if nudge and "after_step" in found:  # Without a nudge, an average that starts at the weights would not move.
            names.append("after_step")
        for name in names:
            numbers[f"{name} {step} {nudge:g}"] = found[name]
    is_coarse = traits.rounds_coarsely or options.places[0].platform != "cpu"
    tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
    return plain_json({"tolerance": tolerance, "numbers": numbers})


def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    if is_key(new):
        return new
    return new.astype(jnp.float32) - old.astype(jnp.float32)
