"""The recipe of `TCN`."""

from typing import Any

import optax

from fnets._examples import Dataset
from fnets.models import TCN, USUAL_FILTERS
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe, expect_one_sequence
from fnets.recipes._examples import EncodedExamples
from fnets.recipes._sizing import epochs_for
from fnets.tasks import Task

_ENOUGH_TO_HOLD_OUT = 4000  # Of fewer examples, each is worth more in training.


class TCNRecipe(Recipe, net=TCN):
    """The recipe of `TCN`: about 3,400 steps of AdamW, with twice the filters if the targets are tokens."""

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        expect_one_sequence(data, "TCN")
        batch_size = 16 if len(data) < 5000 else 32
        valid_fraction = 0.05 if len(data) >= _ENOUGH_TO_HOLD_OUT else 0.0
        return {
            "epochs": epochs_for(len(data), batch_size, steps=3400, least=5, most=150),
            "batch_size": batch_size,
            "even_batches": True,
            "learning_rate": 1e-2,
            "optimizer": by_rows(optax.adamw, weight_decay=0.05),
            "schedule": "cosine",
            "warmup": 0.05,
            "clip": 1.0,
            "valid_fraction": valid_fraction,
        }

    def default_fields(self, examples: EncodedExamples) -> dict[str, Any]:
        if examples.data.label_form == "tokens":
            return {"filters": 2 * USUAL_FILTERS}
        return {"filters": USUAL_FILTERS}
