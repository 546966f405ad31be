"""The training loop: epochs, validation, early stopping, hooks, checkpoints and signals."""

import contextlib
import copy
import dataclasses
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fnets._core import copy_to_host, describe, hide_static, is_array
from fnets._engine import count_examples, count_tokens, in_any_process, is_distributed
from fnets._views import Progress, format_scores
from fnets.training._batches import AtHand, Stream, check_counts
from fnets.training._checkpoints import Checkpoints, Position
from fnets.training._step import Outcome, Recipe, State, Stepper, loss_first, mean_of, not_finite


@dataclasses.dataclass(frozen=True)
class Hook:
    """A function of the `State`, which `Trainer.train` calls every so many `steps` or `epochs`; by default each epoch.

    If it returns True, the run stops there.
    """

    function: Callable[[State], object]
    _: KW_ONLY
    steps: int | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, epochs=self.epochs)
        if not callable(self.function):
            raise TypeError(f"A hook must be a function of the state, but got {describe(self.function)}.")
        if self.steps and self.epochs:
            raise ValueError("A hook runs every so many steps, or every so many epochs. Give only one of them.")


class Validation(NamedTuple):
    """What a function that validates may return, where the least "loss" is not what makes an epoch the best.

    Attributes:
        scores: they go into the history, with "valid_" before their names.
        merit: the epoch with the greatest list is the best. With None, this one is not chosen.
    """

    scores: Mapping[str, float | None]
    merit: Sequence[float] | None


class _Interrupted(BaseException):
    """A signal has ended a block of `_Interruption.at_once`."""


class _Interruption:
    """Within the block, the first signal sets `requested`, and a second acts as it would have without."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._raises = False

    @property
    def requested(self) -> bool:
        return self._received is not None

    def _note(self, number: int, _: Any) -> None:
        self._received = number
        self._restore()
        if self._raises:
            raise _Interrupted

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that changes nothing and may take any time: a signal, even an earlier one, raises `_Interrupted`."""
        try:
            self._raises = True
            if self.requested:
                raise _Interrupted
            yield
        finally:
            self._raises = False

    def _restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def leave(self) -> NoReturn:
        """Raise what the signal stands for. A process that learned of it from another leaves as for SIGTERM."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def __enter__(self) -> "_Interruption":
        if self._enabled:
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._restore()
        if kind is None and self.requested:
            self.leave()


@dataclasses.dataclass
class Run:
    """One call of `Trainer.train`, from a state or a checkpoint to the last or the best epoch."""

    recipe: Recipe
    stepper_for: Callable[[Any, Any, float], Stepper]
    source: AtHand | Stream
    epochs: range  # Counted from 0, over the state's whole history.
    validate: Callable[[State], Validation] | None
    patience: int | None
    hooks: Sequence[Hook]
    checkpoints: Checkpoints | None
    progress: Progress

    def train(self, state: State, identity: dict[str, Any]) -> State:
        self._begin(state, identity)
        with _Interruption(enabled=self.checkpoints is not None) as interruption:
            self._interruption = interruption
            while not self._is_stopped and self._at.epoch < self.epochs.stop and not self._has_lost_patience():
                self._train_epoch()
                if self._at.batch == 0:
                    self._note_that_the_stream_ran_out()
                    break
                if not self._is_stopped:
                    self._finish_epoch()
                self._save()
        return self._end()

    def _begin(self, state: State, identity: dict[str, Any]) -> None:
        carry = self.recipe.with_optimizer_state(state._on_host())
        self._at = Position(self.epochs.start, history=copy.deepcopy(state.history), improved_epoch=self.epochs.start)
        self._best, self._resumed_from, self._is_stopped = None, None, False
        saved = self.checkpoints and self.checkpoints._restore(identity, carry)
        if saved and saved[0].step >= state.step:
            carry, self._best, self._at = saved
            self._resumed_from = int(carry.step)
            self.progress.say(f"Resuming from step {self._resumed_from}.")
        self._state = State(carry, None, int(carry.step), self._at.history)
        if state._is_private:
            state._carry, self._state._is_private = None, True
        self._stepper: Stepper | None = None
        self._steps = (self.source.steps(self.epochs.start) or math.inf) * self.epochs.stop

    def _prepare(self, batch: Any) -> Stepper:
        """The first batch shows which devices and shapes suit the run."""
        tokens = self.source.usual_tokens() or count_tokens(batch, np.arange(count_examples(batch))).sum()
        stepper = self._stepper = self.stepper_for(self._state._arrays.params, batch, tokens)
        self._buckets = stepper.new_buckets()
        if not self._buckets.restore(self._at.shapes) and (heaviest := self.source.heaviest(self.epochs)):
            self._buckets.reserve(*heaviest, stepper.slots(self.source.batch_size))
        return stepper

    def _has_lost_patience(self) -> bool:
        return self.patience is not None and self._at.epoch - self._at.improved_epoch >= self.patience

    def _note_that_the_stream_ran_out(self) -> None:
        if self._at.epoch == self.epochs.start:
            raise ValueError("The stream has no examples to train on. Give some, or hold fewer out for validation.")
        ran_out = f"The stream of examples ran out in epoch {self._at.epoch} of {self.epochs.stop}"
        warnings.warn(f"{ran_out}, so training ends there.", stacklevel=4)

    def _save(self, *, halted: bool = False) -> None:
        if self.checkpoints is not None:
            carry, replicas = self._state._arrays, self._state._replicas
            self._at.shapes = self._at.shapes if self._stepper is None else self._buckets.state()
            self.checkpoints._save(replicas.first(carry) if replicas else carry, self._best, self._at, halted=halted)

    def _call_hooks(self, due: Sequence[Hook]) -> None:
        answers = [hook.function(self._state) for hook in due]
        wants_to_stop = any(
            np.asarray(x).dtype == bool and bool(x) for x in answers if isinstance(x, bool) or is_array(x)
        )
        if due and self._state._replicas and self._state._replicas.is_distributed:
            wants_to_stop = in_any_process(wants_to_stop)
        self._is_stopped |= wants_to_stop

    def _count(self, outcome: Outcome, step: int) -> None:
        if not outcome.is_taken:
            self._save(halted=True)
            message = not_finite(outcome.result, step, f", in epoch {self._at.epoch + 1}")
            if self.checkpoints is not None:
                message += (
                    f" The run then resumes from the state after step {step - 1}, in '{self.checkpoints.folder}'."
                )
            raise FloatingPointError(message)
        self._at.batch, self._state.result = self._at.batch + 1, outcome.result
        for name, (total, count) in outcome.result._totals.items():
            before = self._at.totals.get(name, (0.0, 0.0))
            self._at.totals[name] = [before[0] + total, before[1] + count]

    def _train_epoch(self) -> None:
        """Steps are queued one ahead of the outcomes read. Queueing without end can deadlock JAX's collectives."""
        at, began = self._at, time.perf_counter() - self._at.seconds
        waiting: list[tuple[Callable[[], Outcome], int]] = []
        was_asked_to_stop = False

        def settle(leave: int) -> bool:
            """Wait for all but so many steps. Returns whether any process was asked to stop."""
            stop = False
            while len(waiting) > leave:
                wait, step = waiting.pop(0)
                self._count(outcome := wait(), step)
                stop, at.seconds = stop or outcome.stop, time.perf_counter() - began
                draw(at.batch, mean_of(at.totals["loss"]))
            return stop

        with (
            self.progress.epoch(f"epoch {at.epoch + 1}/{self.epochs.stop}", self.source.steps(at.epoch)) as draw,
            self.source.epoch(at.epoch, at.batch) as selections,
        ):
            for selection in selections:
                if selection is None:  # The stream has no data, so no step will come to carry a request to stop.
                    stopping, due = self._interruption.requested, []
                    was_asked_to_stop |= settle(leave=0)
                else:
                    waiting.append(self._start_step(*selection))
                    # All processes learn of a request at the same step, whichever of them settles early to save.
                    stopping, was_asked_to_stop = settle(leave=1) or was_asked_to_stop, False
                    due = [hook for hook in self.hooks if hook.steps and self._state.step % hook.steps == 0]
                is_saving = stopping or (self.checkpoints is not None and self.checkpoints._is_due())
                if is_saving or due:
                    was_asked_to_stop |= settle(leave=0)
                    self._call_hooks(due)
                if is_saving:
                    self._save()
                if stopping:
                    self._leave()
                if self._is_stopped:
                    break
            settle(leave=0)

    def _start_step(self, batch: Any, examples: np.ndarray | None) -> tuple[Callable[[], Outcome], int]:
        stepper = self._stepper or self._prepare(batch)
        shards = stepper.split(self._buckets, batch, examples, self.source.batch_size)
        carry = self._state._take(stepper.replicas)
        carry, wait = stepper.start(carry, shards, steps=self._steps, stop=self._interruption.requested)
        self._state = State(carry, stepper.replicas, self._state.step + 1, self._at.history)
        self._state.resumed_from = self._resumed_from
        return wait, self._state.step

    def _leave(self) -> NoReturn:
        self.progress.say(f"Stopped at step {self._state.step}. Run again to resume.")
        self._interruption.leave()

    def _validation(self) -> Validation:
        """If a signal or an error ends it, the epoch's steps are saved, and a resumed run begins by validating."""
        if self.validate is None:
            return Validation({}, None)
        # Processes validate together, so none of them can leave alone.
        is_alone = not is_distributed(self.recipe.places)
        try:
            with self._interruption.at_once() if is_alone else contextlib.nullcontext():
                scores, merit = self.validate(self._state)
            if merit is not None and any(map(math.isnan, merit)):
                raise FloatingPointError(
                    f"Validation gave NaN after epoch {self._at.epoch + 1}, so it cannot choose an epoch: "
                    f"{format_scores(dict(scores))}. Check the validation examples, and what scores them."
                )
        except _Interrupted:
            self._save()
            self._leave()
        except Exception:
            self._save()
            raise
        return Validation(scores, merit)

    def _finish_epoch(self) -> None:
        at = self._at
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            **{name: mean_of(at.totals[name]) for name in loss_first(at.totals)},
        }
        record["seconds"] = at.seconds
        scores, merit = self._validation()
        record |= {f"valid_{name}": None if value is None else float(value) for name, value in scores.items()}
        if merit is not None and list(merit[:1]) != [-math.inf]:  # An infinite loss is nobody's best.
            merit = list(map(float, merit))
            if at.best_merit is None or merit > at.best_merit:
                at.improved_epoch = at.epoch + 1
            if at.best_merit is None or merit >= at.best_merit:
                self._best = None  # So that two copies are never in memory at once.
                self._best = hide_static(copy_to_host(self._state.params))
                at.best_epoch, at.best_merit = at.epoch + 1, merit
        at.history.append(record)
        at.epoch, at.batch, at.totals, at.seconds = at.epoch + 1, 0, {}, 0.0
        self.progress.finished(at.history, self.epochs.stop, at.best_epoch)
        # Before the checkpoint, so that a crash cannot skip them.
        self._call_hooks([hook for hook in self.hooks if not hook.steps and at.epoch % (hook.epochs or 1) == 0])

    def _end(self) -> State:
        state, at = self._state, self._at
        if self._best is not None and (at.best_epoch < at.epoch or at.batch):
            valid = {name: x for name, x in at.history[at.best_epoch - 1].items() if name.startswith("valid_")}
            self.progress.say(
                f"Keeping epoch {at.best_epoch}, the best on the validation examples: {format_scores(valid)}."
            )
            state._is_kept = True  # A hook may hold it, and the new state shares the optimizer's arrays.
            last = state._replicas.first(state._arrays) if state._replicas else state._arrays
            state = State(last._replace(params=self._best), None, state.step, at.history)
        state.best_epoch, state.resumed_from, state.result = (
            at.best_epoch or None,
            self._resumed_from,
            self._state.result,
        )
        state._is_kept = True
        return state
