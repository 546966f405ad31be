"""The training loop."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._inference._model import Model
from fnets._inference._scoring import Scorer
from fnets.training._batches import Shuffled, prefetched
from fnets.training._checkpoints import Checkpoints, Position
from fnets.training._progress import Progress
from fnets.training._setup import Setup
from fnets.training._signals import Interruption
from fnets.training._step import Outcome, State, trainable_part


class Run:
    """One call of `fit`, from its first step or a checkpoint to the trained model."""

    def __init__(self, setup: Setup, checkpoints: Checkpoints | None, progress: Progress) -> None:
        self._setup, self._checkpoints, self._progress = setup, checkpoints, progress
        self._stepper, self._settings, self._replicas = setup.stepper, setup.stepper.settings, setup.stepper.replicas
        params = setup.model.params
        optimizer = jax.jit(self._stepper.optimizer.init)(trainable_part(self._stepper.objective, params))
        state = State(params, optimizer, np.int32(0), np.False_)
        self._at, self._best_params, self._resumed_from = Position(), None, None
        if checkpoints is not None and (saved := checkpoints.restore(state)) is not None:
            state, self._best_params, self._at = saved
            self._resumed_from = int(state.step)
            self._stepper.engine.capacities.restore(self._at.shapes)
            progress.say(f"Resuming from step {self._resumed_from}.")
        elif isinstance(setup.source, Shuffled) and (heaviest := setup.source.heaviest()):
            shards = self._stepper.cut(heaviest)
            self._stepper.engine.capacities.reserve(self._replicas.greatest(shards.sizes()), shards)
        # Steps overwrite their state, so it must share no memory with what the caller or the model holds.
        self._state = self._replicas.replicate(jax.tree.map(np.array, state))
        setup.model.params = None
        local = [self._replicas.places[number] for number in self._replicas.mine]
        self._validator = setup.model._scorer
        self._scorer = Scorer(self._validator.forward, local) if self._replicas.is_distributed else self._validator

    def _save(self) -> None:
        if self._checkpoints is not None:
            self._at.shapes = self._stepper.engine.capacities.state()
            self._checkpoints.save(self._replicas.first(self._state), self._best_params, self._at)

    def _model(self, params: Any, temperature: float) -> Model:
        history = [dict(record) for record in self._at.history]
        changes = {"history": history, "temperature": temperature, "resumed_from": self._resumed_from}
        return dataclasses.replace(self._setup.model, params=params, _scorer=self._scorer, **changes)  # type: ignore[arg-type]

    def _count(self, outcome: Outcome) -> None:
        if not outcome.taken:
            step = int(self._replicas.first(self._state.step)) + 1
            self._state = self._state._replace(halted=self._replicas.replicate(np.False_))
            self._save()
            kept = f" The state after step {step - 1} is in '{self._checkpoints.folder}'." if self._checkpoints else ""
            raise FloatingPointError(
                f"The {'gradient or the update' if np.isfinite(outcome.loss) else 'loss'} became NaN or infinite at "
                f"step {step}, in epoch {self._at.epoch + 1}. Lower the learning rate, or set clip.{kept}"
            )
        self._at.batch += 1
        self._at.sums = [total + part for total, part in zip(self._at.sums, outcome[:4], strict=True)]

    def _train_epoch(self, interruption: Interruption) -> None:
        """Steps are queued one ahead of the outcomes read. Queueing without end can deadlock JAX's collectives."""
        at, source, began = self._at, self._setup.source, time.perf_counter() - self._at.seconds
        title, stop = f"epoch {at.epoch + 1}/{self._settings.epochs}", False
        waiting: list[Callable[[], Outcome]] = []
        shards = map(self._stepper.cut, source.batches(at.epoch, at.batch))

        def settle(leave: int) -> bool:
            asked = False
            while len(waiting) > leave:
                outcome = waiting.pop(0)()
                self._count(outcome)
                asked |= bool(outcome.stop)
                at.seconds = time.perf_counter() - began
                update(at.batch, at.sums[0] / max(at.sums[1], 1))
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

    def _finish_epoch(self) -> Model:
        at, validation, task = self._at, self._setup.validation, self._setup.model._task
        loss, entries, hits, answers = at.sums
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            "loss": loss / max(entries, 1),
            "accuracy": hits / max(answers, 1),
            "seconds": at.seconds,
        }
        params, temperature = jax.tree.map(np.array, self._replicas.first(self._state.params)), 1.0
        if validation is not None:
            scores = self._validator({"params": params, "temperature": np.float32(1)}, validation.ids, {})
            report = task.report(scores, validation.targets, validation.data)
            record |= {"valid_loss": report.loss, "valid_accuracy": report.accuracy}
            if report.confusion is None:
                record["valid_f1"] = report.f1
            temperature = task.calibrate(scores, validation.targets) if self._settings.calibrate else 1.0
            merit = [report.f1 if self._settings.class_weights is None else report.macro_f1, -(report.loss or 0.0)]
            if at.best_merit is None or merit >= at.best_merit:
                self._best_params, at.best_epoch, at.best_merit, at.temperature = (
                    params,
                    at.epoch + 1,
                    merit,
                    temperature,
                )
        at.history.append(record)
        at.epoch, at.batch, at.sums, at.seconds = at.epoch + 1, 0, [0.0] * 4, 0.0
        self._progress.finished(at.history, self._settings.epochs)
        return self._model(params, temperature)

    def _is_over(self) -> bool:
        patience = self._settings.patience
        return self._at.epoch >= self._settings.epochs or (
            patience is not None and self._at.epoch - self._at.best_epoch >= patience
        )

    def train(self, on_epoch: Callable[[Model], Any] | None) -> Model:
        with Interruption(enabled=self._checkpoints is not None) as interruption:
            while not self._is_over():
                self._train_epoch(interruption)
                if self._at.batch == 0:
                    raise ValueError(
                        f"The stream of examples ran out before epoch {self._at.epoch + 1}. Ask for fewer steps."
                    )
                model = self._finish_epoch()
                if on_epoch is not None:  # Before the checkpoint, so that a crash cannot skip it.
                    on_epoch(model)
                self._save()
        if self._best_params is None:
            return self._model(jax.tree.map(np.array, self._replicas.first(self._state.params)), 1.0)
        if self._at.best_epoch < self._at.epoch:
            self._progress.say(f"Keeping epoch {self._at.best_epoch}, the best on the validation examples.")
        model = self._model(self._best_params, self._at.temperature)
        model.settings = model.settings | {"kept_epoch": self._at.best_epoch}
        return model
