"""The recipe of `Tagger`."""

from typing import Any

import optax

from fnets._examples import Dataset
from fnets.models import Tagger
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe, expect_one_sequence
from fnets.recipes._sizing import clamp, epochs_for
from fnets.runtime import Tokenizer
from fnets.tasks import Task


class TaggerRecipe(Recipe, net=Tagger):
    """The recipe of `Tagger`: about 3,900 steps of Adam, on words and their characters."""

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        if data.label_form != "per word":
            raise ValueError(
                "The tagger needs a tag for each word, but these examples have labels for whole texts. Choose a "
                'classifier, or give CoNLL columns or JSON such as {"words": ["Hi", "Ann"], "tags": ["O", "B-PER"]}.'
            )
        expect_one_sequence(data, "Tagger")
        batch_size = clamp(len(data) // 128, 8, 32)
        valid_fraction = 0.05 if len(data) > 4000 else 0.1
        return {
            "epochs": epochs_for(len(data), batch_size, steps=3900, least=4, most=30),
            "batch_size": batch_size,
            "learning_rate": 6e-3,
            "optimizer": by_rows(optax.adam, b2=0.99),
            "schedule": "linear",
            "warmup": 0.02,
            "clip": 5.0,
            "valid_fraction": valid_fraction,
            "vocab_size": 100_000,
        }

    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int) -> Tokenizer:
        """Words and their characters."""
        return Tokenizer.learn(data.texts, vocab_size=vocab_size, min_texts=min_count, characters=True)
