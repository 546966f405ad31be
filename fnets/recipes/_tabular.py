"""The recipe of `Tabular`."""

import math
from typing import Any

import optax

from fnets._examples import Dataset
from fnets.models import Tabular
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe
from fnets.tasks import Task


class TabularRecipe(Recipe, net=Tabular):
    """About 2,000 steps of Adam."""

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        if data.label_form == "per word":
            raise ValueError("Tabular gives one answer to an example, but these have a tag for each word. Use Tagger.")
        batch_size = min(max(1 << (len(data) // 400).bit_length(), 16), 256)
        return {
            "epochs": min(max(math.ceil(2000 * batch_size / len(data)), 6), 50),
            "batch_size": batch_size,
            "learning_rate": 3e-3,
            "optimizer": by_rows(optax.adam, b2=0.99),
            "schedule": "linear",
            "valid_fraction": min(max(1000 / len(data), 0.02), 0.1),
            "vocab_size": 20_000,
        }
