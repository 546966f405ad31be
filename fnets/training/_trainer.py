"""Training any loss over any pytree of arrays and Raggeds."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    PathLike,
    Weights,
    as_names,
    copy_to_host,
    describe,
    digest_of,
    hide_static,
    is_float,
    plain_json,
    show,
    show_static,
)
from fnets._engine import (
    LearnedBuckets,
    Objective,
    Replicas,
    check_params,
    choose_places,
    count_examples,
    count_tokens,
    explaining_failures,
    is_distributed,
    local_places,
    on_host,
)
from fnets._views import choose_progress
from fnets.training._batches import (
    DEFAULT_BATCH_SIZE,
    AtHand,
    Batches,
    Repeatable,
    Stream,
    check_counts,
    check_seed,
    is_stream,
)
from fnets.training._checkpoints import Checkpoints, behaviour_of, check_processes_agree
from fnets.training._loop import Hook, Run, Validation
from fnets.training._schedule import Scheduled
from fnets.training._step import (
    Carry,
    Recipe,
    State,
    Stepper,
    StepResult,
    is_optimizer,
    key_parameter,
    loss_first,
    mean_of,
    not_finite,
    trainable_part,
)


class Trainer:
    """A loss, an optimizer and devices. It shuffles, batches, updates, validates and keeps checkpoints.

    >>> import numpy as np, optax
    >>> def loss(params, batch):
    ...     return (batch["x"] * params["w"] - batch["y"]) ** 2
    >>> data = {"x": np.float32([1, 2, 3, 4]), "y": np.float32([3, 6, 9, 12])}
    >>> trainer = Trainer(loss, optax.sgd(0.05))
    >>> state = trainer.train(trainer.init({"w": np.float32(0)}), data, epochs=10, batch_size=2, progress=False)
    >>> round(float(state.params["w"]), 2), state.step
    (3.0, 20)

    Args:
        loss: `loss(params, batch)`, as `fnets.backward` takes it: it returns an entry for each example, or a Ragged
            with one for each token. With a third parameter, it gets a new random key at each step. In validation it
            gets a fixed key, or none if that parameter has a default, as in `key=None`.
        optimizer: an optax optimizer, such as `optax.adam(1e-3)`.
        devices: how many, or a list from `get_places`. By default, whatever is fastest.
        has_aux: the loss returns `(loss, aux)`. If `aux` is a dict, the history has the mean of each of its entries
            that holds one number for each example or token.
        frozen: parameters to leave as they are, by name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`).
        accumulate: batches that make one update. They run in turn, so they need the memory of one.
        sparse: update only the used rows of embeddings, which is faster. The optimizer then sees those rows alone, and
            an unused row gets no momentum, decay or noise. By default this is done only with the optimizers of
            `fnets.optimizers`; any other gives what it gives in Optax.
        mixed_precision: compute in bfloat16, and keep the parameters as they are.
        check_independence: refuse a loss in which an example's entry depends on its batch mates.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: Any,
        *,
        devices: int | list[Any] | None = None,
        platform: str | None = None,
        has_aux: bool = False,
        frozen: str | Iterable[str] = (),
        accumulate: int = 1,
        sparse: bool | None = None,
        mixed_precision: bool = False,
        check_independence: bool = True,
    ) -> None:
        objective = Objective(loss, has_aux, (), as_names(frozen), jnp.bfloat16 if mixed_precision else None)
        if not (is_optimizer(optimizer) or isinstance(optimizer, Scheduled)):
            raise TypeError(f"optimizer must be like optax.adam(1e-3), with its rate, but got {describe(optimizer)}.")
        check_counts(accumulate=accumulate)
        key, places = key_parameter(loss), choose_places(devices, platform)
        self._recipe = Recipe(
            dataclasses.replace(objective, loss=lambda params, *rest: loss(show_static(params), *rest)),
            optimizer,
            takes_key=key is not None,
            needs_key=key is not None and key.default is key.empty,
            accumulate=accumulate,
            sparse=sparse,
            places=list(Replicas(places).places),
            may_use_fewer=devices is None,
            checks_independence=check_independence,
        )
        self._stepper: Stepper | None = None
        self._buckets: LearnedBuckets | None = None

    def init(self, params: Any, *, seed: int = 0) -> State:
        """The state before the first step, from any pytree of parameters: Linen's, an NNX state, an Equinox module.

        Arrays of floats are trained. `seed` fixes the order of the examples and the random keys.
        """
        state = self._state_holding(params, seed)
        state._carry = state._arrays._replace(params=copy_to_host(state._arrays.params))
        return state

    def _state_holding(self, params: Any, seed: int) -> State:
        """`init`, with these very arrays and no copy of them."""
        check_seed(seed)
        params = check_params(hide_static(params))
        if not any(map(is_float, jax.tree.leaves(params))):
            raise ValueError("There are no arrays of floats among the parameters, so there is nothing to train.")
        trainable_part(self._recipe.objective, params)
        return State(Carry(params, None, np.int32(0), np.int32(seed), np.False_), None, 0, [])

    def _stepper_for(self, params: Any, batch: Any, batch_tokens: float) -> Stepper:
        if self._stepper is None:
            self._stepper = Stepper(self._recipe, params, batch, batch_tokens)
        return self._stepper

    @contextlib.contextmanager
    def _running(self, state: object) -> Iterator[None]:
        if not isinstance(state, State):
            raise TypeError(f"The state comes first, but got {describe(state)}. Make one with trainer.init(params).")
        with jax.default_device(local_places(self._recipe.places)[0]), explaining_failures():
            yield

    def step(self, state: State, batch: Any) -> tuple[State, StepResult]:
        """One update on a batch: a pytree of arrays and Raggeds that share their first axis.

        Returns the new state, and the `loss` and `aux` before the update. If the step raises, `state` is as it was.
        """
        with self._running(state):
            batch = on_host(batch)
            tokens = 0 if self._stepper else count_tokens(batch, np.arange(count_examples(batch))).sum()
            stepper = self._stepper_for(state._arrays.params, batch, tokens)
            self._buckets = self._buckets or stepper.new_buckets()
            shards = stepper.split(self._buckets, batch, None, None)
            state._carry = self._recipe.with_optimizer_state(state._arrays)
            carry = state._take(stepper.replicas)
            try:
                carry, wait = stepper.start(carry, shards, steps=state.step)
                if not (outcome := wait()).is_taken:
                    raise FloatingPointError(not_finite(outcome.result, state.step + 1))
            except BaseException:
                state._carry = state._carry or stepper.going_on(carry)
                raise
        new = State(carry, stepper.replicas, state.step + 1, state.history)
        new.result = outcome.result
        return new, outcome.result

    def train(
        self,
        state: State,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        valid: Any = None,
        patience: int | None = None,
        hooks: Iterable[Hook | Callable[[State], object]] = (),
        checkpoints: PathLike | Checkpoints | None = None,
        checkpoint_seconds: float = 60.0,
        identity: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> State:
        """Train for so many more epochs. With `valid`, the state returned has the parameters of the best one.

        Args:
            data: a pytree like a batch, which is shuffled and cut into batches; a `Batches`; or a stream of batches,
                which is a list, any other iterable, or a function from the number of a pass to an iterable.
            batch_size: examples in a batch, over all devices; 32 by default.
            batch_tokens: fill each batch up to this many tokens instead.
            steps_per_epoch: how many updates of a stream make an epoch; by default one pass over it.
            valid: examples or batches, whose mean loss chooses the best epoch. Or a function of the state, which
                returns a dict of scores with a "loss", or a `Validation`.
            patience: stop after this many epochs without a better validation score.
            hooks: each a `Hook`, or a function of the state to call after each epoch. Returning True stops the run.
            checkpoints: a folder to save the run in, and to resume it from, to the same bits.
            checkpoint_seconds: the time between checkpoints within an epoch.
            identity: further settings, as JSON, which a resumed run and all processes must share.
            progress: show a bar, and a line for each epoch, on standard error.
        """
        check_counts(epochs=epochs, steps_per_epoch=steps_per_epoch, patience=patience)
        if patience is not None and valid is None:
            raise ValueError("patience needs validation examples. Give valid.")
        hooks = [hook if isinstance(hook, Hook) else Hook(hook) for hook in hooks]
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            checkpoints = Checkpoints(checkpoints, seconds=checkpoint_seconds)
        with self._running(state), checkpoints or contextlib.nullcontext():
            sizes = {"batch_size": batch_size, "batch_tokens": batch_tokens}
            check_counts(**sizes)
            span = range(len(state.history), len(state.history) + epochs)
            source = self._source(data, sizes, shuffle, int(state._arrays.seed), steps_per_epoch, span.start)
            display = choose_progress(progress and jax.process_index() == 0)
            validate = None if valid is None else self._validator(valid, sizes)
            run = Run(self._recipe, self._stepper_for, source, span, validate, patience, hooks, checkpoints, display)
            has_peers = is_distributed(self._recipe.places)
            known = self._identity(state, source, identity or {}) if checkpoints or has_peers else {}
            if has_peers:
                check_processes_agree(known | {"start": digest_of(Weights(state._on_host().params).arrays)})
            return run.train(state, known)

    def _source(
        self, data: Any, sizes: dict[str, Any], shuffle: bool, seed: int, steps: int | None, first_epoch: int
    ) -> AtHand | Stream:
        turns, is_streamed = self._recipe.accumulate, not isinstance(data, Batches) and is_stream(data)
        if (is_streamed or isinstance(data, Batches)) and any(sizes.values()):
            raise ValueError("This data comes in batches already. Leave batch_size and batch_tokens out.")
        if is_streamed:
            return Stream(data, steps, turns, first_epoch)
        if steps is not None:
            raise ValueError("steps_per_epoch divides a stream of batches into epochs. Leave it out for examples.")
        if not isinstance(data, Batches):
            asked = {name: size * turns for name, size in sizes.items() if size}
            data = Batches(data, **asked or {"batch_size": DEFAULT_BATCH_SIZE * turns}, shuffle=shuffle, seed=seed)
        return AtHand(data)

    def _validator(self, valid: Any, sizes: dict[str, Any]) -> Callable[[State], Validation]:
        if isinstance(valid, Iterator):
            valid = Repeatable(valid)
        elif not callable(valid) and not isinstance(valid, Batches) and not is_stream(valid):
            valid = Batches(valid, **sizes, shuffle=False)

        def validate(state: State) -> Validation:
            if callable(valid):
                scores = valid(state)
            else:
                source = AtHand(valid) if isinstance(valid, Batches) else Stream(valid, None, 1)
                scores = self._mean_scores(state, source)
            if isinstance(scores, Validation):
                return scores
            if not isinstance(scores, Mapping) or "loss" not in scores:
                raise TypeError(
                    f"valid must return a dict with a 'loss', or a fnets.training.Validation, but gave {show(scores)}."
                )
            return Validation(scores, [-scores["loss"]])

        return validate

    def _mean_scores(self, state: State, source: AtHand | Stream) -> dict[str, float]:
        """The means of the loss and of its aux over all the source's examples."""
        totals, buckets = collections.defaultdict[str, Any](float), None
        with source.epoch(0, 0) as selections:
            for number, (batch, examples) in enumerate(filter(None, selections)):
                if buckets is None:  # A run that resumes at the end of an epoch validates before its first step.
                    stepper = self._stepper_for(state._arrays.params, batch, source.usual_tokens() or 0)
                    buckets, carry = stepper.new_buckets(), stepper.replicas.replicate(state._arrays)
                shards = stepper.split(buckets, batch, examples, source.batch_size)
                for name, total in stepper.validate(carry, shards, number if examples is None else None).items():
                    totals[name] += total
        if not totals:
            raise ValueError("valid has no batches. Give a list of them, or a pytree of examples.")
        return {name: float(mean_of(totals[name])) for name in loss_first(totals)}

    def _identity(self, state: State, source: AtHand | Stream, given: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's keys come first and prevail, since they say it in the user's words."""
        recipe, objective = self._recipe, self._recipe.objective
        own = {
            "data": None if "data" in given else source.digest(),
            **source.identity(),
            "trainer.seed": int(state._arrays.seed),
            "trainer.frozen": objective.frozen,
            "trainer.accumulate": recipe.accumulate,
            "trainer.sparse": recipe.sparse,
            "trainer.mixed_precision": objective.compute_dtype is not None,
            "optimizer": behaviour_of(recipe, trainable_part(objective, state._arrays.params)),
        }
        return json.loads(json.dumps({**given, **own, **given}, default=plain_json))
