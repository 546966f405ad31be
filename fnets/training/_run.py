"""The training loop."""

import copy
import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._engine._quick import jit_quickly
from fnets._inference._model import Model
from fnets._inference._predictor import as_weights
from fnets._inference._scoring import Scorer
from fnets.training._batches import Shuffled, prefetched
from fnets.training._checkpoints import Checkpoints, Position, Totals
from fnets.training._examples import Encoded
from fnets.training._progress import Progress, scores_in
from fnets.training._setup import Setup
from fnets.training._signals import Interruption
from fnets.training._step import Outcome, State, trainable_part


class Run:
    """One call of `fit`, from its first step or a checkpoint to the trained model."""

    def __init__(self, setup: Setup, params: Any, checkpoints: Checkpoints | None, progress: Progress) -> None:
        self._setup, self._checkpoints, self._progress = setup, checkpoints, progress
        self._stepper, self._settings, self._replicas = setup.stepper, setup.stepper.settings, setup.stepper.replicas
        optimizer = jit_quickly(self._stepper.optimizer.init)(trainable_part(self._stepper.objective, params))
        state = State(params, optimizer, np.int32(0), np.False_)
        self._at, self._best_params, self._resumed_from = Position(), None, None
        if checkpoints is not None and (saved := checkpoints.restore(state)) is not None:
            state, self._best_params, self._at = saved
            self._resumed_from = int(state.step)
            progress.say(f"Resuming from step {self._resumed_from}.")
        if (
            not self._restore_shapes()
            and isinstance(source := setup.examples.source, Shuffled)
            and (heaviest := source.heaviest())
        ):
            shards = self._stepper.cut(heaviest)
            self._stepper.engine.capacities.reserve(self._replicas.greatest(shards.sizes()), shards)
        # Steps overwrite their state, so it must share no memory with what the caller or the model holds.
        self._state = self._replicas.replicate(jax.tree.map(np.array, state))
        self._predictor = setup.predictor
        if self._replicas.is_distributed:  # Processes validate together, but each uses its model alone.
            local = [self._replicas.places[number] for number in self._replicas.mine]
            self._predictor = dataclasses.replace(setup.predictor, scorer=Scorer(setup.predictor.scorer.forward, local))

    def _restore_shapes(self) -> bool:
        """A checkpoint's shapes are a hint, in whatever form the engine had then. One that it cannot use is dropped."""
        if self._at.shapes is None:
            return False
        capacities = copy.deepcopy(self._stepper.engine.capacities)
        try:
            capacities.restore(self._at.shapes)
        except Exception:
            return False
        self._stepper.engine.capacities = capacities
        return True

    def _save(self, *, halted: bool = False) -> None:
        if self._checkpoints is not None:
            self._at.shapes = self._stepper.engine.capacities.state()
            self._checkpoints.save(self._replicas.first(self._state), self._best_params, self._at, halted=halted)

    def _model(self, params: Any, temperature: float, best_epoch: int | None = None) -> Model:
        return Model(
            jax.tree.map(lambda leaf: leaf, params),  # In dicts of its own, which its user may change.
            self._setup.examples.tokenizer,
            self._setup.module,
            self._predictor,
            history=[dict(record) for record in self._at.history],
            best_epoch=best_epoch,
            settings=self._settings.to_dict(),
            temperature=temperature,
            resumed_from=self._resumed_from,
        )

    def _count(self, outcome: Outcome) -> None:
        if not outcome.taken:
            step = int(self._replicas.first(self._state.step)) + 1
            self._state = self._state._replace(halted=self._replicas.replicate(np.False_))
            self._save(halted=True)
            kept = self._checkpoints and (
                f" The run then resumes from the state after step {step - 1}, which is in '{self._checkpoints.folder}'."
            )
            raise FloatingPointError(
                f"The {'gradient or the update' if np.isfinite(outcome.loss) else 'loss'} became NaN or infinite at "
                f"step {step}, in epoch {self._at.epoch + 1}. Lower the learning rate, or set clip.{kept or ''}"
            )
        self._at.batch += 1
        for name in ("loss", "entries", "hits", "answers"):
            setattr(self._at.totals, name, getattr(self._at.totals, name) + getattr(outcome, name))

    def _train_epoch(self, interruption: Interruption) -> None:
        """Steps are queued one ahead of the outcomes read. Queueing without end can deadlock JAX's collectives."""
        at, source, began = self._at, self._setup.examples.source, time.perf_counter() - self._at.totals.seconds
        title, stop = f"epoch {at.epoch + 1}/{self._settings.epochs}", False
        waiting: list[Callable[[], Outcome]] = []
        shards = map(self._stepper.cut, source.batches(at.epoch, at.batch))

        def settle(leave: int) -> bool:
            asked = False
            while len(waiting) > leave:
                outcome = waiting.pop(0)()
                self._count(outcome)
                asked |= bool(outcome.stop)
                at.totals.seconds = time.perf_counter() - began
                update(at.batch, at.totals.loss / max(at.totals.entries, 1))
            return asked

        with self._progress.epoch(title, source.steps(at.epoch)) as update, prefetched(shards) as batches:
            for batch in batches:
                self._state, wait = self._stepper.start(self._state, batch, interruption.requested)
                waiting.append(wait)
                # Every process learns of a request to stop at the same step, whichever of them settles early to save.
                stopping, stop = stop, False
                stopping |= settle(leave=1)
                if stopping or (self._checkpoints is not None and self._checkpoints.is_due()):
                    stop = settle(leave=0)
                    self._save()
                if stopping:
                    self._progress.say(
                        f"Stopped at step {int(self._replicas.first(self._state.step))}. Run again to resume."
                    )
                    interruption.leave()
            settle(leave=0)

    def _validate(self, params: Any, validation: Encoded, record: dict[str, Any]) -> float:
        """Add the scores to the epoch's record, keep the parameters if they are the best, and give the temperature."""
        at, predictor = self._at, self._setup.predictor
        scores = predictor.scorer(as_weights(params, 1.0), validation.ids, {})
        report = predictor.task.report(scores, validation.targets, validation.data)
        record |= {"valid_loss": report.loss, "valid_accuracy": report.accuracy}
        if report.confusion is None:
            record["valid_f1"] = report.f1
        temperature = predictor.task.calibrate(scores, validation.targets) if self._settings.calibrate else 1.0
        merit = [report.f1 if self._settings.class_weights is None else report.macro_f1, -(report.loss or 0.0)]
        if at.best_merit is None or merit > at.best_merit:
            at.improved_epoch = at.epoch + 1
        if at.best_merit is None or merit >= at.best_merit:
            self._best_params, at.best_epoch, at.best_merit, at.temperature = params, at.epoch + 1, merit, temperature
        return temperature

    def _finish_epoch(self) -> Model:
        at, totals, validation = self._at, self._at.totals, self._setup.examples.validation
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            "loss": totals.loss / max(totals.entries, 1),
            "accuracy": totals.hits / max(totals.answers, 1),
            "seconds": totals.seconds,
        }
        params = jax.tree.map(np.array, self._replicas.first(self._state.params))
        temperature = 1.0 if validation is None else self._validate(params, validation, record)
        at.history.append(record)
        at.epoch, at.batch, at.totals = at.epoch + 1, 0, Totals()
        self._progress.finished(at.history, self._settings.epochs, at.best_epoch)
        return self._model(params, temperature)

    def _is_over(self) -> bool:
        patience = self._settings.patience
        return self._at.epoch >= self._settings.epochs or (
            patience is not None and self._at.epoch - self._at.improved_epoch >= patience
        )

    def train(self, on_epoch: Callable[[Model], Any] | None) -> Model:
        with Interruption(enabled=self._checkpoints is not None) as interruption:
            while not self._is_over():
                self._train_epoch(interruption)
                if self._at.batch == 0:
                    if self._at.epoch == 0:
                        raise ValueError("The stream has no examples to train on. Hold fewer out for validation.")
                    ran_out = f"The stream of examples ran out in epoch {self._at.epoch} of {self._settings.epochs}"
                    warnings.warn(f"{ran_out}, so training ends there.", stacklevel=3)
                    break
                model = self._finish_epoch()
                if on_epoch is not None:  # Before the checkpoint, so that a crash cannot skip it.
                    on_epoch(model)
                self._save()
        if self._best_params is None:
            return self._model(jax.tree.map(np.array, self._replicas.first(self._state.params)), 1.0)
        if self._at.best_epoch < self._at.epoch:
            scores = scores_in(self._at.history[self._at.best_epoch - 1], ("valid_",))
            self._progress.say(f"Keeping epoch {self._at.best_epoch}, the best on the validation examples: {scores}.")
        return self._model(self._best_params, self._at.temperature, self._at.best_epoch)
