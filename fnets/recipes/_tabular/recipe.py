"""The recipe of `Tabular`."""

import math
from typing import Any

import optax

from fnets._examples import Dataset
from fnets.models import Tabular
from fnets.optimizers import by_rows
from fnets.recipes._base import Penalty, Recipe
from fnets.recipes._examples import EncodedExamples
from fnets.recipes._sizing import batch_size_for, clamp, epochs_for
from fnets.recipes._tabular.penalty import tabular_penalty
from fnets.recipes._tabular.screening import relevance_of, target_columns
from fnets.runtime import ALL_NUMBERS
from fnets.tasks import Task

_ENOUGH_TO_HOLD_OUT = 1000  # With fewer examples, the epoch that validation chooses is worse than the last.


class TabularRecipe(Recipe, net=Tabular):
    """The recipe of `Tabular`: about 2,000 steps of Adam, with a penalty on useless columns, ramps and words."""

    joins_columns = True

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        if data.label_form == "per word":
            raise ValueError("Tabular gives one answer to an example, but these have a tag for each word. Use Tagger.")
        batch_size = batch_size_for(len(data), steps_per_epoch=400, least=16, most=256)
        valid_fraction = 0.0
        if len(data) > _ENOUGH_TO_HOLD_OUT:
            valid_fraction = clamp(1000 / len(data), 0.02, 0.1)
        return {
            "epochs": epochs_for(len(data), batch_size, steps=2000, least=6, most=50),
            "batch_size": batch_size,
            "learning_rate": clamp(0.045 / math.sqrt(len(data.kinds)), 5e-3, 1.5e-2),  # Each column adds to a step.
            "warmup": 0.05,
            "optimizer": by_rows(optax.adam, b2=0.99),
            "schedule": "linear",
            "valid_fraction": valid_fraction,
            "vocab_size": 20_000,
        }

    def default_fields(self, examples: EncodedExamples) -> dict[str, Any]:
        return {"dropout": 0.0, "penalty": 1.0}

    def initialize(self, shapes: Any, examples: EncodedExamples) -> Any:
        targets = target_columns(examples.targets)
        if "numbers" not in shapes or targets is None:
            return shapes
        ranks = examples.ids[ALL_NUMBERS][examples.rows, :, 1]
        relevance = relevance_of(ranks, targets[examples.rows])
        numbers = shapes["numbers"] | {"relevance": relevance}
        return shapes | {"numbers": numbers}

    def penalty(self, examples: EncodedExamples) -> Penalty | None:
        if not self.net.penalty:
            return None
        return tabular_penalty(examples, self.net.penalty)
