"""A run that is ready for a `Trainer`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnets._core import copy_to_host, name_of_net, show_static, with_adapters, with_leaves
from fnets._engine import Predictor, Resident, computing_on, from_process, is_distributed, local_places
from fnets.fitting._loss import Loss
from fnets.fitting._models import RunModels, ThresholdOptions
from fnets.fitting._run_files import RunFiles
from fnets.fitting._settings import FEWEST_TO_VALIDATE, Settings, adapters_of
from fnets.fitting._sources import Passes, trained_columns
from fnets.fitting._starts import FirstParams, Start
from fnets.fitting._streams import stream_batches
from fnets.inference import Model, features_predictor, untrained_model
from fnets.recipes import EncodedExamples, Features, Recipe, precomputed
from fnets.runtime import count_of, pack_arrays, unpack_arrays
from fnets.training import Batches, State, Validation


@dataclasses.dataclass(eq=False, repr=False)
class Plan:
    """The loss, optimizer and batches that a `Trainer` needs for one run, as `prepare` returns them.

    After training, `model` turns the trainer's state into a `Model`.

    Attributes:
        recipe: the `fnets.recipes.Recipe`, whose `net` has its fields filled in.
        examples: the `fnets.recipes.EncodedExamples`, with the `task` and the `inputs` that were learned.
        settings: each option with the value that the run uses.
        loss: `loss(params, batch, key)`, which returns the task's loss and its metrics.
        identity: the settings and digests by which a checkpoint is recognised as this run's. It is empty in a run of
            one process without checkpoints.
    """

    recipe: Recipe
    examples: EncodedExamples
    settings: Settings
    loss: Loss
    identity: dict[str, Any]
    _first_params: FirstParams
    _start: Start
    _passes: Passes | None
    _hashes: np.ndarray | None
    _thresholds: ThresholdOptions
    _files: RunFiles
    _places: list[Any]

    def __post_init__(self) -> None:
        # The examples with features or precomputed inputs in place of their ids. Both need the first parameters.
        self._transformed: EncodedExamples | None = None
        self._trains_on_features = self.recipe.trains_on_features and self._passes is None
        self._batches_of_ids = self._batches_of(self.examples)
        if self._passes is None:
            largest_batch = max(map(len, self._batches_of_ids.plan(0)))
            self.examples.task.check_batch_size(largest_batch, self.examples.targets)
        elif self.settings.batch_tokens is None:
            self.examples.task.check_batch_size(self.settings.batch_size, self.examples.targets)

    @property
    def _precompute(self) -> Callable[[Any, Any], Any] | None:
        """The recipe's `precompute`, if this run can use it.

        A stream's examples are not in memory, and batches that are made by their tokens must count the input's own.
        """
        counts_tokens = self.settings.batch_tokens is not None or self.settings.even_batches
        if self._passes is not None or counts_tokens:
            return None
        return self.recipe.precompute

    def initial_state(self) -> State:
        """The state before the first step. It draws the parameters, so it is the first call that compiles."""
        settings = self.settings
        with computing_on(self._places):
            params = self._first_params()
            if settings.lora is not None:
                params = with_adapters(params, adapters_of(self.recipe).matrices, settings.lora, settings.seed)
            if self.recipe.features is not None:
                weights = Resident({"params": params, "temperature": np.float32(1)})  # As in a model.
                features = Features(functools.partial(self._features_predictor, weights), self.examples)
                if self._trains_on_features and self._transformed is None:
                    self._transformed = features.as_examples()
                if self._start.has_new_head:
                    params = self._with_solved_head(params, features)
        if self._precompute is not None and self._transformed is None:
            self._transformed = precomputed(self.examples, functools.partial(self._precompute, params))
        return State(show_static(params), seed=settings.seed)

    @functools.cached_property
    def _features_predictor(self) -> Predictor:
        assert self.recipe.features is not None
        return features_predictor(self.recipe.features, self.examples.inputs, local_places(self._places))

    def _with_solved_head(self, params: Any, features: Features) -> Any:
        head = self._files.solved_head()
        if head is None:
            head = self.recipe.solve_head(params, features, self.examples)
            if is_distributed(self._places):  # Machines may round differently, and must start alike.
                head = unpack_arrays(from_process(0, pack_arrays(head)))
            self._files.keep_solved_head(head)
        return with_leaves(params, head)

    @property
    def _trained_on(self) -> EncodedExamples:
        if not self._trains_on_features and self._precompute is None:
            return self.examples
        if self._transformed is None:
            self.initial_state()
        return self._transformed or self.examples

    def _batches_of(self, examples: EncodedExamples) -> Any:
        settings = self.settings
        if self._passes is not None:
            return functools.partial(stream_batches, examples, self._passes, settings)
        limit = settings.batch_limit(settings.accumulate)
        return Batches(examples.batch, **limit, examples=examples.rows, seed=settings.seed, even=settings.even_batches)

    @functools.cached_property
    def batches(self) -> Any:
        """The data for `Trainer.train`. A batch is a dict of "inputs", "targets" and any "weights"."""
        if self._trained_on is self.examples:
            return self._batches_of_ids
        return self._batches_of(self._trained_on)

    @functools.cached_property
    def optimizer(self) -> Any:
        """The optimizer for `Trainer`, with the learning rate's schedule and any clipping."""
        settings = self.settings
        if self._passes is not None:
            if settings.steps_per_epoch is None:
                return settings.build_optimizer(None)
            return settings.build_optimizer(settings.steps_per_epoch * settings.epochs)
        # Only a limit on the tokens makes the number of batches depend on what they hold, which may need computing.
        batches = self._batches_of_ids if settings.batch_tokens is None else self.batches
        steps = sum(len(batches.plan(epoch)) for epoch in range(settings.epochs))
        return settings.build_optimizer(steps)

    @property
    def trainer_options(self) -> dict[str, Any]:
        """The keyword arguments of `Trainer` that follow from the settings."""
        return {
            "has_aux": True,
            "frozen": self.settings.frozen,
            "accumulate": self.settings.accumulate,
            "sparse": self.settings.sparse,
            "mixed_precision": self.settings.mixed_precision,
        }

    @property
    def train_options(self) -> dict[str, Any]:
        """The keyword arguments of `Trainer.train` that follow from the settings."""
        return {
            "epochs": self.settings.epochs,
            "steps_per_epoch": self.settings.steps_per_epoch,
            "patience": self.settings.patience,
            "valid": self.validate,
            "identity": self.identity,
            "checkpoint_frozen": self.settings.lora is None,
        }

    @property
    def validate(self) -> Callable[[State], Validation] | None:
        """The function that scores a state on the validation examples. None if there are none."""
        if self.examples.validation is None:
            return None
        return lambda state: self._models.validate(state)

    @functools.cached_property
    def _models(self) -> RunModels:
        examples = self._trained_on
        settings = self.settings
        continued = self._start.continued
        make_model = functools.partial(untrained_model, self.recipe.net, examples.inputs, examples.task)
        blank = make_model(local_places(self._places))
        blank.settings = settings.to_dict()
        blank.columns = trained_columns(continued, examples.data)
        blank.training_hashes = self._hashes
        if continued is not None and settings.calibrate:  # A kept threshold suits the probabilities that it was set on.
            blank.temperature = continued.temperature
        validator = blank.replace(temperature=1.0)
        if is_distributed(self._places) or self._trains_on_features:
            validator = make_model(self._places)
        if self._trains_on_features:
            blank.backend.predictor().before = self._features_predictor
        is_enough = examples.validation is not None and len(examples.validation[0]) >= FEWEST_TO_VALIDATE
        must_choose = settings.patience is not None or self._files.has_best_epoch
        return RunModels(
            blank,
            validator,
            examples.validation,
            chooses_epoch=must_choose or (is_enough and settings.keep_best),
            calibrates=is_enough and settings.calibrate,
            has_adapters=settings.lora is not None,
        )

    def model(self, state: State) -> Model:
        """The model of the state that `Trainer.train` returned, calibrated and with any threshold."""
        with computing_on(self._places):
            return self._models.final(state, self._thresholds)

    def model_so_far(self, state: State) -> Model:
        """The model of the state that a hook gets at the end of an epoch."""
        with computing_on(self._places):
            return self._models.of_epoch(state, len(state.history), copy_to_host(state.params))

    def __repr__(self) -> str:
        examples = count_of(len(self.examples.rows), "example")
        return f"Plan({name_of_net(self.recipe.net)}, task={self.examples.task.name!r}, {examples} to train on)"
