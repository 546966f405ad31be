"""Training any loss over any pytree of arrays and Raggeds."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import Weights, copy_to_host, digest_of, is_float, plain_json
from fnets._engine import (
    LearnedBuckets,
    Objective,
    Replicas,
    choose_places,
    computing_on,
    count_examples,
    count_tokens,
    is_distributed,
    local_places,
    on_host,
)
from fnets._views import choose_progress
from fnets.runtime import PathLike, as_names, describe
from fnets.training._batches import DEFAULT_BATCH_SIZE, Batches, check_counts, check_seed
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
            with one for each token. It also gets those of these three that it declares: `key`, a new random key at
            each step, which may also be a third parameter of any name; `step`, the updates so far; and `extra`, the
            state's extra state. In validation the key is fixed, or is left out if it has a default, as in `key=None`.
        optimizer: an optax optimizer, such as `optax.adam(1e-3)`.
        after_step: `after_step(extra, params, means)` returns the next extra state, inside the compiled step. It gets
            the updated parameters, and the loss's `aux` with each entry's mean over all examples or tokens.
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
        objective = Objective(loss, has_aux, (), as_names(frozen), jnp.bfloat16 if mixed_precision else None)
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
        """The state before the first step, with copies of these arrays.

        Args:
            params: any pytree, such as Linen's variables or an NNX or Equinox module. Its arrays of floats are trained;
                of Linen's variables only the collection "params", and of NNX's only each `nnx.Param`.
            extra: any pytree of state that is checkpointed, and never trained or cast.
            seed: it fixes the order of the examples and the random keys.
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
        """One update on a batch: a pytree of arrays and Raggeds that share their first axis.

        Returns the new state, and the `loss` and `aux` before the update. The step reuses the memory of `state`, whose
        arrays are then gone, unless `train` gave it. If the step raises, `state` is as it was.
        """
        with computing_on(self._options.places):
            carry = self._checked_carry(state)
            batch = on_host(batch)
            tokens = count_tokens(batch, np.arange(count_examples(batch))).sum()
            stepper = self._stepper_for(carry, batch, tokens)
            if stepper not in self._buckets:
                self._buckets[stepper] = stepper.new_buckets()
            shards = stepper.split(self._buckets[stepper], batch, None, None)
            step = int(state.step)
            carry = stepper.completed(for_one_step(carry, stepper.replicas))
            carry, wait = stepper.start(carry, shards, Counters(step, int(state.seed)), steps=step)
            carry = stepper.replicas.hand_out(Carry(*carry[:3]))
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
        """Train for so many more epochs. With `valid`, the state returned has the best epoch's `params` and `extra`.

        It goes on in the data where the call that gave `state` stopped, so an epoch that a hook cut short counts as
        the first. `state` stays valid, and so does every state that a hook gets.

        Args:
            data: a pytree like a batch, which is shuffled and cut into batches; a `Batches`; or a stream of batches,
                which is a list, any other iterable, or a function from the number of a pass to an iterable.
            batch_size: examples in a batch, over all devices; 32 by default.
            batch_tokens: fill each batch up to this many tokens instead.
            steps_per_epoch: how many updates of a stream make an epoch; by default one pass over it.
            valid: examples or batches, whose mean loss chooses the best epoch. Or a function of the state, which
                returns a dict of scores with a "loss", or a `Validation`.
            patience: stop after this many epochs without a better validation score.
            hooks: each a `Hook`, or a function of the state to call after each epoch. A hook returns True to stop the
                run, or a state to go on with.
            checkpoints: a folder to save the run in, and to resume it from, to the same bits.
            checkpoint_seconds: the time between checkpoints within an epoch.
            checkpoint_frozen: False leaves the frozen parameters out of checkpoints. A resumed run takes them from
                `state`.
            identity: further settings, as JSON, which a resumed run and all processes must share. The keys "data" and
                "validation" take the place of the trainer's own digests of those.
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
            validator = None if valid is None else Validator(valid, sizes, self._stepper_for)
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
            asked = {name: size for name, size in sizes.items() if size} or {"batch_size": DEFAULT_BATCH_SIZE}
            limits = {name: size * microbatches for name, size in asked.items()}
            data = Batches(data, **limits, shuffle=shuffle, seed=int(state.seed))
        return InMemory(data, state.place)

    def _identity(
        self, state: State, feed: Feed, validator: Validator | None, patience: int | None, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The caller's keys come first and prevail, since they say it in the user's words."""
        options = self._options
        identity = dict(given)
        if "data" not in identity:
            identity["data"] = feed.digest()
        if "validation" not in identity:
            identity["validation"] = validator and validator.digest()
        own = feed.identity() | {
            "trainer.seed": int(state.seed),
            "trainer.frozen": options.objective.frozen,
            "trainer.accumulate": options.accumulate,
            "trainer.sparse": options.sparse,
            "trainer.mixed_precision": options.objective.compute_dtype is not None,
            "trainer.patience": patience,
        }
        return json.loads(json.dumps(identity | own | identity, default=plain_json))

    def _check_peers(self, state: State, identity: dict[str, Any]) -> None:
        carry = carry_of(state)
        check_processes_agree(identity | {"start": digest_of(Weights((carry.params, carry.extra)).arrays)})
        optimizer = OptimizerTrial(self._options, carry.params).covering(0)
        differs = first_deviation(from_first_process(optimizer), optimizer, each=True) is not None
        refuse_if_any_process_differs("the optimizer or its learning rate differs" if differs else None)
