"""Making a `Model` of the trainer's state: to validate, for a hook, and at the end of `fit`."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from fnets._core import copy_to_host
from fnets._engine import is_distributed, local_places
from fnets.fitting._plan import Plan, Resumed
from fnets.fitting._settings import FEWEST_TO_VALIDATE
from fnets.fitting._sides import grouped, sides_of
from fnets.inference import Model, NotFinite, encoded_scores, untrained_model
from fnets.tasks import Classify, Report, ThresholdSpec, UnreachableGoal, has_goal
from fnets.training import State, Validation


class Models:
    """The models of one run. All share one predictor, and so its compilations."""

    def __init__(self, plan: Plan, places: list[Any], start_from: Model | None, resumed: Resumed) -> None:
        examples, settings = plan.examples, plan.settings
        make = functools.partial(untrained_model, plan.module, examples.inputs, examples.task)
        # Processes validate together, but each uses its model alone.
        self._blank = make(local_places(places))
        self._shared = make(places) if is_distributed(places) or examples.features else self._blank
        self._blank._predictor().before = examples.features
        self._blank.settings, self._blank.columns = settings.to_dict(), plan.columns
        self._blank._trained_on = examples.hashes
        self._task, self._validation = examples.task, examples.validation
        is_enough = examples.validation is not None and len(examples.validation[0]) >= FEWEST_TO_VALIDATE
        self._chooses = (is_enough and settings.keep_best) or settings.patience is not None or resumed.has_best_epoch
        self._calibrates = is_enough and settings.calibrate
        self._temperatures: dict[int, float] = {}
        # A kept threshold suits the probabilities that it was chosen on.
        self._first_temperature = start_from.temperature if start_from is not None and settings.calibrate else 1.0
        self._advice: dict[int, str | None] = {}

    def _report(self, state: State, epoch: int) -> Report:
        assert self._validation is not None
        data, encoded = self._validation
        sides = sides_of(self._task, data)
        try:
            scores = grouped(encoded_scores(dataclasses.replace(self._shared, params=state.params), encoded), sides)
        except NotFinite as error:
            example = error.example // sides
            raise NotFinite(example, f"the validation example at {data.origin(example)}") from None
        if self._calibrates:
            self._temperatures[epoch] = self._task.calibrate(scores, data)
        self._advice[epoch] = self._task.advice(scores, data, report := self._task.report(scores, data))
        return report

    def validate(self, state: State) -> Validation:
        report = self._report(state, len(state.history) + 1)
        scores = {"loss": report.loss} | ({} if report.accuracy is None else {"accuracy": report.accuracy})
        if report.confusion is None and report.f1 is not None:
            scores["f1"] = report.f1
        return Validation(scores | report.other_metrics, self._task.merit(report) if self._chooses else None)

    def of(self, state: State, epoch: int, params: Any) -> Model:
        if self._calibrates and epoch not in self._temperatures:  # It was validated before the run was resumed.
            self._report(state, epoch)
        return dataclasses.replace(
            self._blank,
            params=params,
            history=copy.deepcopy(state.history),
            settings=dict(self._blank.settings),
            best_epoch=state.best_epoch,
            temperature=self._temperatures.get(epoch, self._first_temperature),
            resumed_from=state.resumed_from,
        )

    def final(self, state: State, threshold: ThresholdSpec | None, per_label: bool) -> Model:
        """That of the best epoch, with the thresholds that were asked for, or else with any advice on them."""
        model = self.of(state, epoch := state.best_epoch or len(state.history), jax.tree.map(np.asarray, state.params))
        if threshold is None:
            if advice := self._advice.get(epoch):
                warnings.warn(advice, stacklevel=3)
            return model
        data, encoded = self._validation if self._validation and has_goal(threshold) else (None, None)
        task = cast(Classify, self._task)
        try:
            decided = task._with_threshold(threshold, per_label, encoded and model.run(encoded), data)
        except UnreachableGoal as error:
            error.model = model
            error.add_note("The trained model, without that threshold, is this error's attribute `model`.")
            raise
        if task.min_confidence is not None:
            decided = decided.with_min_confidence(task.min_confidence)
        return dataclasses.replace(model, task_spec=decided)

    def show_to(self, on_epoch: Callable[[Model], Any], state: State) -> None:
        on_epoch(self.of(state, len(state.history), copy_to_host(state.params)))
