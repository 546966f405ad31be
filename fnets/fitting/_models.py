"""Making a `Model` of the trainer's state: to validate, for a hook, and at the end of a run."""

import copy
import dataclasses
from typing import Any, cast

import jax
import numpy as np

from fnets._core import is_key, with_adapters_merged
from fnets._examples import Dataset
from fnets.inference import Model
from fnets.runtime import NotFinite, warn_the_caller
from fnets.tasks import Classify, Report, ThresholdSpec, UnreachableGoal, grouped, has_goal, towers_of
from fnets.training import State, Validation


@dataclasses.dataclass(frozen=True)
class ThresholdOptions:
    """The options `threshold` and `per_label` of `fit`."""

    threshold: ThresholdSpec | None
    per_label: bool

    def check(self, task: Any) -> None:
        if self.threshold is None:
            if self.per_label:
                raise ValueError("per_label is for a fitted threshold. Give threshold too, such as 'f1'.")
        elif "with_threshold" in task.methods:
            task.check_threshold(self.threshold, self.per_label)
        else:
            raise ValueError(f"A threshold cannot apply to the task {task.name!r}. Leave it out.")


def _viewed_on_host(leaf: Any) -> Any:
    """On a CPU, this makes no copy."""
    if isinstance(leaf, jax.Array) and not is_key(leaf):
        return np.asarray(leaf)
    return leaf


class RunModels:
    """The models of one run. All are copies of `blank`, and so share its compilations.

    Args:
        blank: the model without its parameters and its history.
        validator: a blank model that scores the validation examples. Several processes all run it together.
        validation: the examples, and what the validator takes for them.
        chooses_epoch: whether validation chooses the best epoch.
        calibrates: whether validation fits the temperature.
        has_adapters: whether the state's parameters have LoRA adapters, which are merged into each model's weights.
    """

    def __init__(
        self,
        blank: Model,
        validator: Model,
        validation: tuple[Dataset, tuple[Any, ...]] | None,
        *,
        chooses_epoch: bool,
        calibrates: bool,
        has_adapters: bool,
    ) -> None:
        self._blank = blank
        self._validator = validator
        self._validation = validation
        self._task = blank.task_spec
        self._chooses_epoch = chooses_epoch
        self._calibrates = calibrates
        self._has_adapters = has_adapters
        self._temperatures: dict[int, float] = {}  # By epoch.
        self._advice: dict[int, str | None] = {}  # By epoch.

    def _merged(self, params: Any) -> Any:
        """The result is not cached: that would hold a second copy of the weights throughout the next epoch."""
        if self._has_adapters:
            return with_adapters_merged(params)
        return params

    def _report(self, merged_params: Any, epoch: int) -> Report:
        assert self._validation is not None
        data, encoded = self._validation
        towers = towers_of(self._task, data)
        model = self._validator.replace(params=merged_params)
        asked = self._task.to_score(data)
        try:
            if asked is None:
                scores = grouped(model.checked_run(encoded), towers)
            else:
                scores = model.run(*asked)
        except NotFinite as error:
            example = error.example // towers
            raise NotFinite(example, f"the validation example at {data.origin(example)}") from None
        if self._calibrates:
            self._temperatures[epoch] = self._task.calibrate(scores, data)
        report = self._task.report(scores, data)
        self._advice[epoch] = self._task.advice(scores, data, report)
        return report

    def validate(self, state: State) -> Validation:
        report = self._report(self._merged(state.params), len(state.history) + 1)
        scores = {"loss": report.loss}
        if report.accuracy is not None:
            scores["accuracy"] = report.accuracy
        if report.confusion is None and report.f1 is not None:
            scores["f1"] = report.f1
        merit = self._task.merit(report) if self._chooses_epoch else None
        return Validation(scores | report.other_metrics, merit)

    def of_epoch(self, state: State, epoch: int, params: Any) -> Model:
        """The model of an epoch. `params` are the state's parameters, on the host."""
        params = self._merged(params)
        if self._calibrates and epoch not in self._temperatures:  # It was validated before the run was resumed.
            self._report(params, epoch)
        return self._blank.replace(
            params=params,
            history=copy.deepcopy(state.history),
            settings=dict(self._blank.settings),
            best_epoch=state.best_epoch,
            temperature=self._temperatures.get(epoch, self._blank.temperature),
            resumed_from=state.resumed_from,
        )

    def final(self, state: State, options: ThresholdOptions) -> Model:
        """The best epoch's model, with any thresholds that were asked for. Without them, it warns of any advice."""
        epoch = state.best_epoch or len(state.history)
        model = self.of_epoch(state, epoch, jax.tree.map(_viewed_on_host, state.params))
        if options.threshold is not None:
            return self._with_threshold(model, options.threshold, options.per_label)
        advice = self._advice.get(epoch)
        if advice:
            warn_the_caller(advice)
        return model

    def _with_threshold(self, model: Model, threshold: ThresholdSpec, per_label: bool) -> Model:
        data = None
        scores = None
        if self._validation is not None and has_goal(threshold):
            data, encoded = self._validation
            scores = self._validator.replace(params=model.params, temperature=model.temperature).run(encoded)
        task = cast(Classify, self._task)
        try:
            decided = task.with_threshold(threshold, per_label, scores, data)
        except UnreachableGoal as error:
            error.model = model
            error.add_note("The trained model, without that threshold, is this error's attribute `model`.")
            raise
        if task.min_confidence is not None:
            decided = decided.with_min_confidence(task.min_confidence)
        return model.replace(task_spec=decided)
