"""The training loop: epochs, validation, early stopping, hooks and checkpoints."""

import contextlib
import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from fnets._core import copy_to_host
from fnets._engine import LearnedBuckets, in_any_process, is_distributed
from fnets._views import Progress, format_scores
from fnets.runtime import warn_the_caller
from fnets.training._batches import total_tokens
from fnets.training._carry import Carry, RunArrays, carry_of, fields_of_carry, form_of_arrays
from fnets.training._feeds import Feed, Selection
from fnets.training._hooks import Hook, call_hook, is_due_after_epoch
from fnets.training._options import StepOptions
from fnets.training._resuming import CallCheckpoints, Position, Snapshot
from fnets.training._signals import Interrupted, Interruption
from fnets.training._state import Place, State
from fnets.training._step import Counters, StepOutcome, Stepper, loss_first, mean_of, not_finite
from fnets.training._validation import StepperFor, Validation, Validator


class _QueuedStep(NamedTuple):
    wait: Callable[[], StepOutcome]
    number: int  # From 1.
    place: Place
    checksum: int | None


@dataclasses.dataclass
class TrainingRun:
    """One call of `Trainer.train`, from a state or a checkpoint to the last or the best epoch."""

    options: StepOptions
    stepper_for: StepperFor
    feed: Feed
    epochs: range  # Counted from 0, over the state's whole history.
    validator: Validator | None
    patience: int | None
    hooks: Sequence[Hook]
    checkpoints: CallCheckpoints | None
    progress: Progress

    def begin(self, state: State) -> None:
        """Take up the state, or this call's checkpoint."""
        carry = carry_of(state)
        self._step = int(state.step)
        self._seed = int(state.seed)
        self._chain = state.chain
        self._place = state.place
        self._result = state.result
        self._best: Carry | None = None
        self._resumed_from: int | None = None
        self._stepper: Stepper | None = None
        self._buckets: LearnedBuckets | None = None
        self._position = Position(
            epoch=self.epochs.start,
            batch=self.feed.updates_done(self.epochs.start),
            history=copy.deepcopy(state.history),
            improved_epoch=self.epochs.start,
        )
        if self._position.batch:
            self._position.totals = {name: [total, count] for name, total, count in state.place.epoch_totals}
        steps_per_epoch = self.feed.steps(self.epochs.start) or math.inf
        self._planned_steps = steps_per_epoch * self.epochs.stop
        self._arrays = RunArrays(carry)
        if self.checkpoints is not None:
            snapshot = self.checkpoints.restore(carry, self.epochs)
            self._chain = self.checkpoints.chain
            if snapshot is not None:
                self._resume(self.checkpoints, snapshot)

    def _replay(self, position: Position) -> tuple[Selection | None, int | None]:
        """Read the data again up to a checkpoint's position. Returns the first update, and the stream's checksum."""
        first = None
        checksum = None
        done = self._position.batch
        for epoch in range(self.epochs.start, position.epoch + 1):
            count = None
            if epoch == position.epoch:
                count = max(position.batch - done, 0)
            for selection in itertools.islice(self.feed.updates(epoch, done), count):
                if first is None:
                    first = selection
                checksum = selection.checksum
                self._place = selection.place
            if epoch < position.epoch:
                self._place = self.feed.after_epoch(self._place)
            done = 0
        return first, checksum

    def _resume(self, checkpoints: CallCheckpoints, snapshot: Snapshot) -> None:
        position = snapshot.position
        first, checksum = self._replay(position)
        checkpoints.check_checksum("training", position.stream_checksum, lambda: checksum)
        if self.validator is not None:
            checkpoints.check_checksum("validation", position.validation_checksum, self.validator.read_checksum)
        if first is not None:
            checkpoints.check_loss(self._arrays.peek(), first, self._stepper_at(first).traits)
        position.is_stopped = position.is_stopped and bool(self.hooks)
        self._position = position
        self._step = snapshot.step
        self._resumed_from = snapshot.step
        self._arrays = RunArrays(snapshot.carry)
        self._best = snapshot.best
        self._result = None
        self.progress.say(f"Resuming from step {snapshot.step}.")

    def train(self) -> State:
        position = self._position
        with Interruption(enabled=self.checkpoints is not None) as self._interruption:
            while not position.is_stopped and position.epoch < self.epochs.stop and not self._has_lost_patience():
                self._train_epoch()
                if position.batch == 0:
                    self._note_that_the_stream_ran_out()
                    break
                if not position.is_stopped:
                    self._finish_epoch()
                self._save()
        return self._final_state()

    def _has_lost_patience(self) -> bool:
        position = self._position
        return self.patience is not None and position.epoch - position.improved_epoch >= self.patience

    def _note_that_the_stream_ran_out(self) -> None:
        if self._position.epoch == self.epochs.start:
            raise ValueError("The stream has no examples to train on. Give some, or hold fewer out for validation.")
        warn_the_caller(
            f"The stream of examples ran out in epoch {self._position.epoch} of {self.epochs.stop}, so training ends "
            "there."
        )

    def _state(self) -> State:
        """The state as it is now, for a hook or for the caller."""
        position = self._position
        totals = tuple((name, total, count) for name, (total, count) in position.totals.items())
        return State(
            **fields_of_carry(self._arrays.lend()),
            step=self._step,
            seed=self._seed,
            history=[dict(record) for record in position.history],
            resumed_from=self._resumed_from,
            result=self._result,
            place=dataclasses.replace(self._place, epoch_updates=position.batch, epoch_totals=totals),
            chain=self._chain,
        )

    def _save(self, *, halted: bool = False) -> None:
        if self.checkpoints is None:
            return
        if self._buckets is not None:
            self._position.shapes = self._buckets.state()
        self.checkpoints.save(Snapshot(self._step, self._arrays.peek(), self._best, self._position), halted=halted)

    def _leave(self) -> NoReturn:
        self.progress.say(f"Stopped at step {self._step}. Run again to resume.")
        self._interruption.leave()

    def _call_hooks(self, due: Sequence[Hook]) -> None:
        wants_to_stop = False
        for hook in due:
            answer = call_hook(hook, self._state())
            if isinstance(answer, State):
                self._go_on_with(answer)
            else:
                wants_to_stop |= answer
        if due and is_distributed(self.options.places):
            wants_to_stop = in_any_process(wants_to_stop)
        self._position.is_stopped |= wants_to_stop

    def _go_on_with(self, state: State) -> None:
        carry = carry_of(state)
        now = self._arrays.peek()
        if form_of_arrays((carry.params, carry.extra)) != form_of_arrays((now.params, now.extra)):
            raise TypeError(
                "A hook returned a state whose params or extra have other names, shapes or dtypes. To change those, "
                "stop the run, and call train again."
            )
        if carry.optimizer is None:
            carry = carry._replace(optimizer=self.options.new_optimizer_state(carry.params))
        elif form_of_arrays(carry.optimizer) != form_of_arrays(now.optimizer):
            self.options.check_optimizer_state(carry.params, carry.optimizer)
        self._arrays = RunArrays(carry)

    def _steps_to_a_hook(self) -> int | None:
        return min((hook.steps - self._step % hook.steps for hook in self.hooks if hook.steps), default=None)

    def _stepper_at(self, first: Selection) -> Stepper:
        """The call's first batch shows which devices suit the run."""
        if self._stepper is None:
            tokens = self.feed.usual_tokens() or total_tokens(first.batch)
            self._stepper = self.stepper_for(self._arrays.peek(), first.batch, tokens)
        return self._stepper

    def _before_first_step(self, selection: Selection) -> LearnedBuckets:
        stepper = self._stepper_at(selection)
        if self.checkpoints is not None:
            self.checkpoints.check_may_step()
            if self._resumed_from is None:
                self.checkpoints.note_loss(self._arrays.peek(), selection, stepper.traits)
        buckets = stepper.new_buckets()
        if not buckets.restore(self._position.shapes):
            heaviest = self.feed.heaviest(self.epochs)
            if heaviest:
                buckets.reserve(*heaviest, stepper.slots(self.feed.batch_size))
        return buckets

    def _queue_step(self, selection: Selection) -> _QueuedStep:
        if self._buckets is None:
            self._buckets = self._before_first_step(selection)
        stepper = self._stepper_at(selection)
        shards = stepper.split(self._buckets, selection.batch, selection.examples, self.feed.batch_size)
        counters = Counters(self._step, self._seed, stop=self._interruption.requested)
        carry = stepper.completed(self._arrays.take(stepper.replicas))
        carry, wait = stepper.start(carry, shards, counters, steps=self._planned_steps)
        self._arrays.put(carry, stepper.replicas)
        self._step += 1
        return _QueuedStep(wait, self._step, selection.place, selection.checksum)

    def _count(self, step: _QueuedStep) -> StepOutcome:
        """Wait for a step, and move the position past it."""
        outcome = step.wait()
        position = self._position
        if not outcome.is_taken:
            self._step = step.number - 1
            self._save(halted=True)
            message = not_finite(outcome.result, step.number, f", in epoch {position.epoch + 1}")
            if self.checkpoints is not None:
                message += (
                    f" The run then resumes from the state after step {self._step}, in '{self.checkpoints.path}'."
                )
            raise FloatingPointError(message)
        position.batch += 1
        position.stream_checksum = step.checksum
        self._place = step.place
        self._result = outcome.result
        for name, (total, count) in outcome.totals.items():
            earlier_total, earlier_count = position.totals.get(name, (0.0, 0.0))
            position.totals[name] = [earlier_total + total, earlier_count + count]
        return outcome

    def _train_epoch(self) -> None:
        """One step is queued while the last one's outcome is read. A longer queue can deadlock JAX's collectives."""
        position = self._position
        began = time.perf_counter() - position.seconds
        queue: list[_QueuedStep] = []
        was_asked_to_stop = False

        def settle(leave: int) -> bool:
            """Wait until only `leave` steps are queued. Returns whether any process was asked to stop."""
            stop = False
            while len(queue) > leave:
                stop |= self._count(queue.pop(0)).stop
                position.seconds = time.perf_counter() - began
                draw(position.batch, mean_of(position.totals["loss"]))
            return stop

        title = f"epoch {position.epoch + 1}/{self.epochs.stop}"
        with (
            self.progress.epoch(title, self.feed.steps(position.epoch)) as draw,
            contextlib.closing(self.feed.read(position.epoch, position.batch, self._steps_to_a_hook)) as selections,
        ):
            for selection in selections:
                if selection is None:  # The stream has no data, so no step will come to carry a request to stop.
                    is_leaving = self._interruption.requested
                    due = []
                    was_asked_to_stop |= settle(leave=0)
                else:
                    queue.append(self._queue_step(selection))
                    # All processes learn of a request at the same step, whichever of them settles early to save.
                    is_leaving = settle(leave=1) or was_asked_to_stop
                    was_asked_to_stop = False
                    due = [hook for hook in self.hooks if hook.steps and self._step % hook.steps == 0]
                is_saving = is_leaving or (self.checkpoints is not None and self.checkpoints.is_due())
                if is_saving or due:
                    was_asked_to_stop |= settle(leave=0)
                    self._call_hooks(due)
                if is_saving:
                    self._save()
                if is_leaving:
                    self._leave()
                if position.is_stopped:
                    break
            settle(leave=0)

    def _validate(self) -> Validation:
        """If a signal or an error ends it, the epoch's steps are saved, and a resumed run begins by validating."""
        if self.validator is None:
            return Validation({}, None)
        interruptible: contextlib.AbstractContextManager[None]
        if is_distributed(self.options.places):  # Processes validate together, so none of them can leave alone.
            interruptible = contextlib.nullcontext()
        else:
            interruptible = self._interruption.at_once()
        try:
            with interruptible:
                scores, merit = self.validator(self._state())
            if merit is not None and any(map(math.isnan, merit)):
                raise FloatingPointError(
                    f"Validation gave NaN after epoch {self._position.epoch + 1}, so it cannot choose an epoch: "
                    f"{format_scores(dict(scores))}. Check the validation examples, and what scores them."
                )
        except Interrupted:
            self._save()
            self._leave()
        except Exception:
            self._save()
            raise
        self._position.validation_checksum = self.validator.checksum
        return Validation(scores, merit)

    def _note_merit(self, merit: list[float]) -> None:
        position = self._position
        if position.best_merit is None or merit > position.best_merit:
            position.improved_epoch = position.epoch + 1
        if position.best_merit is None or merit >= position.best_merit:
            self._best = None  # So that two copies are never in memory at once.
            carry = self._arrays.peek()
            self._best = copy_to_host(Carry(carry.params, carry.extra, None))
            position.best_epoch = position.epoch + 1
            position.best_merit = merit

    def _finish_epoch(self) -> None:
        position = self._position
        record: dict[str, Any] = {"epoch": position.epoch + 1}
        for name in loss_first(position.totals):
            record[name] = mean_of(position.totals[name])
        record["seconds"] = position.seconds
        scores, merit = self._validate()
        for name, value in scores.items():
            record[f"valid_{name}"] = None if value is None else float(value)
        if merit is not None and list(merit[:1]) != [-math.inf]:  # An epoch with an infinite loss is never the best.
            self._note_merit(list(map(float, merit)))
        position.history.append(record)
        position.epoch += 1
        position.batch = 0
        position.totals = {}
        position.seconds = 0.0
        self._place = self.feed.after_epoch(self._place)
        self.progress.finished(position.history, self.epochs.stop, position.best_epoch)
        # The hooks run before the checkpoint is written, so that a crash cannot skip them.
        self._call_hooks([hook for hook in self.hooks if is_due_after_epoch(hook, position.epoch)])

    def _final_state(self) -> State:
        position = self._position
        state = dataclasses.replace(self._state(), best_epoch=position.best_epoch or None)
        if self._best is None or (position.best_epoch == position.epoch and not position.batch):
            return state
        record = position.history[position.best_epoch - 1]
        scores = format_scores({name: value for name, value in record.items() if name.startswith("valid_")})
        self.progress.say(f"Keeping epoch {position.best_epoch}, the best on the validation examples: {scores}.")
        best = fields_of_carry(RunArrays(self._best).lend())
        return dataclasses.replace(state, params=best["params"], extra=best["extra"])
