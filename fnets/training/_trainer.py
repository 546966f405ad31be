"""Training any loss over any pytree of arrays and Raggeds."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Weights, copy_to_host, digest_of, is_float, plain_json
from fnets._engine import (
    LearnedBuckets,
    Objective,
    Replicas,
    choose_places,
    computing_on,
    is_distributed,
    local_places,
    on_host,
)
from fnets._views import choose_progress
from fnets.runtime import PathLike, as_names, describe
from fnets.training._batches import DEFAULT_BATCH_SIZE, Batches, check_counts, check_seed, total_tokens
from fnets.training._behaviour import OptimizerTrial, first_deviation
from fnets.training._carry import Carry, carry_of, fields_of_carry, for_one_step, form_of_arrays, put_back
from fnets.training._checkpoints import Checkpoints
from fnets.training._feeds import Feed, InMemory, Stream, is_stream
from fnets.training._hooks import Hook
from fnets.training._identity import check_processes_agree, from_first_process, refuse_if_any_process_differs
from fnets.training._loop import TrainingRun
from fnets.training._options import AfterStep, DeclaredArguments, StepOptions, is_optimizer
from fnets.training._resuming import CallCheckpoints
from fnets.training._schedule import Scheduled
from fnets.training._state import State, StepResult
from fnets.training._step import Counters, Stepper, not_finite
from fnets.training._validation import Validator


class Trainer:
    """Trains the parameters of any loss with an optax optimizer, on one device or several.

    `init` makes the first `State`. `train` runs whole epochs: it shuffles, batches, updates, validates and writes
    checkpoints. `step` makes a single update, for a loop of your own.

    >>> import numpy as np, optax
    >>> def loss(params, batch):
    ...     return (batch["x"] * params["w"] - batch["y"]) ** 2
    >>> data = {"x": np.float32([1, 2, 3, 4]), "y": np.float32([3, 6, 9, 12])}
    >>> trainer = Trainer(loss, optax.sgd(0.05))
    >>> state = trainer.train(trainer.init({"w": np.float32(0)}), data, epochs=10, batch_size=2, progress=False)
    >>> round(float(state.params["w"]), 2), state.step
    (3.0, 20)

    Args:
        loss: `loss(params, batch)`, as for `fnets.backward`. It returns an array with a loss for each example, or a
            Ragged with a loss for each token. It may also declare any of these parameters:

            - `key`: a new random key at each step. A third positional parameter without a default gets the key too,
              whatever its name. In validation the key is fixed, or is left out if it has a default, as in `key=None`.
            - `step`: the number of updates so far.
            - `extra`: the state's `extra`.
        optimizer: an optax optimizer, such as `optax.adam(1e-3)`.
        after_step: `after_step(extra, params, means)`, which returns the next `extra` and runs inside the compiled
            step. `params` are the updated parameters. `means` is the loss's `aux`, with each entry averaged over the
            batch's examples or tokens.
        devices: the number of devices, or a list from `get_places`. By default, whatever is fastest.
        platform: "cpu", "gpu" or "tpu". By default an accelerator, if there is one.
        has_aux: the loss returns `(loss, aux)`. If `aux` is a dict, each entry that has one number for each example
            or token is a metric, and the history records its mean for each epoch.
        frozen: parameters that are not trained, by name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`).
        accumulate: the number of batches in one update. They run in turn, so they need the memory of one batch.
        sparse: update only the embedding rows that a batch uses, which is faster. The optimizer then sees only those
            rows, so an unused row gets no momentum, decay or noise. By default, updates are sparse only with the
            optimizers of `fnets.optimizers`. Any other optimizer gives the same result as in Optax.
        mixed_precision: compute in bfloat16. The parameters keep their dtype.
        check_independence: refuse a loss in which one example's result depends on the other examples of its batch.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: Any,
        *,
        after_step: AfterStep | None = None,
        devices: int | list[Any] | None = None,
        platform: str | None = None,
        has_aux: bool = False,
        frozen: str | Iterable[str] = (),
        accumulate: int = 1,
        sparse: bool | None = None,
        mixed_precision: bool = False,
        check_independence: bool = True,
    ) -> None:
        compute_dtype = jnp.bfloat16 if mixed_precision else None
        objective = Objective(loss, has_aux, (), as_names(frozen), compute_dtype)
        if not (is_optimizer(optimizer) or isinstance(optimizer, Scheduled)):
            raise TypeError(f"optimizer must be like optax.adam(1e-3), with its rate, but got {describe(optimizer)}.")
        if after_step is not None and not callable(after_step):
            raise TypeError(f"after_step must be a function of (extra, params, means), but got {describe(after_step)}.")
        check_counts(accumulate=accumulate)
        self._options = StepOptions(
            objective=objective,
            declared=DeclaredArguments(loss),
            optimizer=optimizer,
            after_step=after_step,
            accumulate=accumulate,
            sparse=sparse,
            places=list(Replicas(choose_places(devices, platform)).places),
            may_use_fewer_places=devices is None,
            checks_independence=check_independence,
        )
        self._steppers: dict[Hashable, Stepper] = {}  # By the form of the parameters and the extra state.
        self._buckets: dict[Stepper, LearnedBuckets] = {}
        self._checked_forms: set[Hashable] = set()

    def init(self, params: Any, *, extra: Any = None, seed: int = 0) -> State:
        """The state before the first step, which holds copies of `params` and `extra`.

        Args:
            params: any pytree, such as Linen's variables or an NNX or Equinox module. Its arrays of floats are trained.
                In Linen's variables, only the collection "params" is trained, and in an NNX module each `nnx.Param`.
            extra: any pytree of further state, for `after_step` to update. It is checkpointed, but never trained, and
                `mixed_precision` does not cast it.
            seed: the seed of the examples' order and of the random keys.
        """
        check_seed(seed)
        carry = self._checked_carry(State(params, extra))
        with jax.default_device(local_places(self._options.places)[0]):
            copies = jax.tree.map(lambda x: jax.device_put(copy_to_host(x)), carry)
        return State(**fields_of_carry(copies), seed=int(seed))

    def _checked_carry(self, state: State) -> Carry:
        if not isinstance(state, State):
            raise TypeError(f"The state comes first, but got {describe(state)}. Make one with trainer.init(params).")
        carry = carry_of(state)
        form = form_of_arrays(carry)
        if form in self._checked_forms:
            return carry
        if not any(map(is_float, jax.tree.leaves(carry.params))):
            raise ValueError("There are no arrays of floats among the parameters, so there is nothing to train.")
        if self._options.after_step is not None and state.extra is None:
            raise ValueError(
                "after_step updates the extra state, but there is none. Call trainer.init(params, extra=...)."
            )
        self._options.optimized_part(carry.params)
        if carry.optimizer is not None:
            self._options.check_optimizer_state(carry.params, carry.optimizer)
        self._checked_forms.add(form)
        return carry

    def _stepper_for(self, carry: Carry, batch: Any, batch_tokens: float) -> Stepper:
        form = form_of_arrays((carry.params, carry.extra))
        if form not in self._steppers:
            self._steppers[form] = Stepper(self._options, carry, batch, batch_tokens)
        return self._steppers[form]

    def step(self, state: State, batch: Any) -> tuple[State, StepResult]:
        """Make one update on a batch, which is a pytree of arrays and Raggeds that share their first axis.

        Returns the new state, and a `StepResult` with the `loss` and `aux` from before the update.

        The step reuses the memory of `state`, so go on with the new state only. The old `state` stays valid in two
        cases: if it came from `train`, and if the step raises an error.
        """
        with computing_on(self._options.places):
            carry = self._checked_carry(state)
            batch = on_host(batch)
            stepper = self._stepper_for(carry, batch, total_tokens(batch))
            if stepper not in self._buckets:
                self._buckets[stepper] = stepper.new_buckets()
            shards = stepper.split(self._buckets[stepper], batch, None, None)
            step = int(state.step)
            carry = stepper.completed(for_one_step(carry, stepper.replicas))
            carry, wait = stepper.start(carry, shards, Counters(step, int(state.seed)), steps=step)
            carry = stepper.replicas.hand_out(Carry(carry.params, carry.extra, carry.optimizer))
            try:
                outcome = wait()
                if not outcome.is_taken:
                    raise FloatingPointError(not_finite(outcome.result, step + 1))
            except BaseException:  # After Ctrl-C too, the caller is left with weights.
                put_back(state, carry)
                raise
        new = dataclasses.replace(
            state, **fields_of_carry(carry), step=step + 1, result=outcome.result, best_epoch=None
        )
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
        checkpoint_frozen: bool = True,
        identity: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> State:
        """Train for `epochs` more epochs, and return the new state.

        With `valid`, the new state has the `params` and `extra` of the best epoch, and otherwise of the last.

        If `state` came from an earlier call of `train`, this call goes on at the same place in the data. So if a hook
        stopped that call within an epoch, the rest of that epoch counts as the first of `epochs`.

        `state` stays valid, and so does every state that a hook gets.

        Args:
            data: the training data, in one of three forms:

                - Examples: a pytree of arrays and Raggeds that share their first axis. It is cut into batches.
                - A `Batches`.
                - A stream of ready-made batches: a list, any other iterable, or a function that takes the number of a
                  pass and returns an iterable.
            batch_size: the number of examples in a batch, over all devices; 32 by default.
            batch_tokens: in place of `batch_size`, fill each batch up to this many tokens.
            shuffle: take the examples in a new order in each epoch. A `Batches` and a stream keep their own order.
            steps_per_epoch: for a stream, the number of updates in an epoch. By default an epoch is one pass.
            valid: examples or batches to validate on after each epoch. The best epoch has the lowest mean loss on
                them. Or a function of the state that returns a dict of scores with a "loss", or a `Validation`.
            patience: stop after this many epochs without a better validation score.
            hooks: `Hook`s, or functions of the state to call after each epoch. A hook may return True to stop the run,
                or a state to go on with.
            checkpoints: a folder for checkpoints. If it has some, the run resumes from the newest, and gives the same
                bits as a run that was never interrupted.
            checkpoint_seconds: the time between checkpoints within an epoch.
            checkpoint_frozen: False leaves the frozen parameters out of checkpoints. A resumed run takes them from
                `state`.
            identity: a dict of further settings that JSON can hold. A run resumes only if they are unchanged, and all
                processes must agree on them. The keys "data" and "validation" replace the digests that the trainer
                would compute of `data` and `valid`.
            progress: show a bar, and a line for each epoch, on standard error.
        """
        check_counts(epochs=epochs, steps_per_epoch=steps_per_epoch, patience=patience)
        if patience is not None and valid is None:
            raise ValueError("patience needs validation examples. Give valid.")
        hooks = [hook if isinstance(hook, Hook) else Hook(hook) for hook in hooks]
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            checkpoints = Checkpoints(checkpoints, seconds=checkpoint_seconds)
        sizes = {"batch_size": batch_size, "batch_tokens": batch_tokens}
        check_counts(**sizes)
        with computing_on(self._options.places), checkpoints or contextlib.nullcontext():
            self._checked_carry(state)
            feed = self._feed(data, state, sizes, shuffle, steps_per_epoch, keeps_checksum=checkpoints is not None)
            validator = None
            if valid is not None:
                validator = Validator(valid, sizes, self._stepper_for)
            has_peers = is_distributed(self._options.places)
            saved = None
            if checkpoints is not None or has_peers:
                identity = self._identity(state, feed, validator, patience, identity or {})
                if has_peers:
                    self._check_peers(state, identity)
                if checkpoints is not None:
                    saved = CallCheckpoints(checkpoints, self._options, state, identity, keeps_frozen=checkpoint_frozen)
            run = TrainingRun(
                options=self._options,
                stepper_for=self._stepper_for,
                feed=feed,
                epochs=range(len(state.history), len(state.history) + epochs),
                validator=validator,
                patience=patience,
                hooks=hooks,
                checkpoints=saved,
                progress=choose_progress(progress and jax.process_index() == 0),
            )
            run.begin(state)
            del state  # If the caller has not kept it, its memory is free once the run has its copy.
            return run.train()

    def _feed(
        self, data: Any, state: State, sizes: dict[str, Any], shuffle: bool, steps: int | None, *, keeps_checksum: bool
    ) -> Feed:
        microbatches = self._options.accumulate
        is_streamed = not isinstance(data, Batches) and is_stream(data)
        if (is_streamed or isinstance(data, Batches)) and any(sizes.values()):
            raise ValueError("This data comes in batches already. Leave batch_size and batch_tokens out.")
        if is_streamed:
            return Stream(data, state.place, steps_per_epoch=steps, group=microbatches, keeps_checksum=keeps_checksum)
        if steps is not None:
            raise ValueError("steps_per_epoch divides a stream of batches into epochs. Leave it out for examples.")
        if not isinstance(data, Batches):
            asked = {name: size for name, size in sizes.items() if size is not None}
            if not asked:
                asked = {"batch_size": DEFAULT_BATCH_SIZE}
            limits = {name: size * microbatches for name, size in asked.items()}
            data = Batches(data, **limits, shuffle=shuffle, seed=int(state.seed))
        return InMemory(data, state.place)

    def _identity(
        self, state: State, feed: Feed, validator: Validator | None, patience: int | None, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The `given` keys come first and keep their values, so that a refusal names a setting as the user knows it."""
        options = self._options
        identity = dict(given)
        if "data" not in identity:
            identity["data"] = feed.digest()
        if "validation" not in identity:
            identity["validation"] = None if validator is None else validator.digest()
        own = feed.identity() | {
            "trainer.seed": int(state.seed),
            "trainer.frozen": options.objective.frozen,
            "trainer.accumulate": options.accumulate,
            "trainer.sparse": options.sparse,
            "trainer.mixed_precision": options.objective.compute_dtype is not None,
            "trainer.patience": patience,
        }
        for key, value in own.items():
            identity.setdefault(key, value)
        return json.loads(json.dumps(identity, default=plain_json))

    def _check_peers(self, state: State, identity: dict[str, Any]) -> None:
        carry = carry_of(state)
        check_processes_agree(identity | {"start": digest_of(Weights((carry.params, carry.extra)).arrays)})
        optimizer = OptimizerTrial(self._options, carry.params).covering(0)
        difference = None
        if first_deviation(from_first_process(optimizer), optimizer, each=True) is not None:
            difference = "the optimizer or its learning rate differs"
        refuse_if_any_process_differs(difference)
