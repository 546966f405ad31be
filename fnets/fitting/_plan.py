"""A run that is ready for a `Trainer`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnets._core import copy_to_host, name_of_net, named_leaves, show_static, structure, with_adapters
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
    """All that a `Trainer` needs for a run, and the way from its state to a `Model`. `prepare` makes one.

    Attributes:
        recipe: the `fnets.recipes.Recipe`, whose `net` has its fields filled in.
        examples: the `fnets.recipes.EncodedExamples`, with the `task` and the `inputs` that were learned.
        settings: each option with the value that the run uses.
        loss: `loss(params, batch, key)`, which returns the task's loss and its metrics.
        identity: what a checkpoint of this run is known by. It is empty in a run of one process without checkpoints.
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
        # The examples as they are trained on. Once the first parameters are known, features may replace their inputs.
        self._settled: EncodedExamples | None = None
        self._trains_on_features = self.recipe.trains_on_features and self._passes is None
        self._batches_of_ids = self._batches_of(self.examples)
        if self._passes is None:
            self.examples.task.check_batch_size(max(map(len, self._batches_of_ids.plan(0))), self.examples.targets)
        elif self.settings.batch_tokens is None:
            self.examples.task.check_batch_size(self.settings.batch_size, self.examples.targets)

    @property
    def _may_precompute(self) -> bool:
        """A stream has no examples at hand, and batches that follow the tokens must count the input's own."""
        follows_tokens = self.settings.batch_tokens is not None or self.settings.even_batches
        has_method = type(self.recipe).precompute is not Recipe.precompute
        return has_method and self._passes is None and not follows_tokens

    def initial_state(self) -> State:
        """The state before the first step. This is the first thing to compile, since it draws the parameters."""
        with computing_on(self._places):
            params = self._first_params()
            if self.settings.lora is not None:
                params = with_adapters(
                    params, adapters_of(self.recipe).matrices, self.settings.lora, self.settings.seed
                )
            if self.recipe.features is not None:
                weights = Resident({"params": params, "temperature": np.float32(1)})  # As in a model.
                features = Features(functools.partial(self._features_predictor, weights), self.examples)
                if self._trains_on_features and self._settled is None:
                    self._settled = features.as_examples()
                if self._start.has_new_head:
                    params = self._with_solved_head(params, features)
        if self._may_precompute and self._settled is None:
            self._settled = precomputed(self.examples, functools.partial(self.recipe.precompute, params))
        return State(show_static(params), seed=self.settings.seed)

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
        return structure(params).unflatten((named_leaves(params) | head).values())

    @property
    def _trained_on(self) -> EncodedExamples:
        if (self._trains_on_features or self._may_precompute) and self._settled is None:
            self.initial_state()
        return self._settled or self.examples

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
            return settings.build_optimizer(settings.steps_per_epoch and settings.steps_per_epoch * settings.epochs)
        # Only a limit on the tokens makes the number of batches depend on what they hold, which may need computing.
        batches = self._batches_of_ids if settings.batch_tokens is None else self.batches
        return settings.build_optimizer(sum(len(batches.plan(epoch)) for epoch in range(settings.epochs)))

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
        """For a hook: the model of the epoch that has just ended."""
        with computing_on(self._places):
            return self._models.of_epoch(state, len(state.history), copy_to_host(state.params))

    def __repr__(self) -> str:
        examples = count_of(len(self.examples.rows), "example")
        return f"Plan({name_of_net(self.recipe.net)}, task={self.examples.task.name!r}, {examples} to train on)"
