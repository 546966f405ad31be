"""The recipes of the five small classifiers."""

from typing import Any, ClassVar

import optax

from fnets import optimizers
from fnets._examples import Dataset, forms_of
from fnets.models import BOW, GRU, LSTM, Attention, PooledClassifier
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe, expect_one_sequence
from fnets.recipes._sizing import clamp, epochs_for
from fnets.runtime import Tokenizer
from fnets.tasks import Task


class ClassifierRecipe(Recipe, net=PooledClassifier):
    """The recipe of `CNN`. The recipes of `BOW`, `LSTM`, `GRU` and `Attention` differ from it in a few numbers."""

    epochs: ClassVar[int] = 3
    learning_rate: ClassVar[float] = 2e-3

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        """A small data set gets more epochs, since it needs about as many steps as a large data set."""
        expect_one_sequence(data, type(self.net).__name__)
        batch_size = 64
        steps = 1500 if forms_of(data) == ["vectors"] else 600
        return {
            "epochs": epochs_for(len(data), batch_size, steps=steps, least=self.epochs, most=30),
            "batch_size": batch_size,
            "learning_rate": self.learning_rate,
            "optimizer": by_rows(optax.adam, b2=0.99),
            "schedule": "linear",
            "vocab_size": 20_000,
        }

    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int) -> Tokenizer:
        """Words without common punctuation: these nets pay for each token, and commas tell them next to nothing."""
        return Tokenizer.learn(data.texts, vocab_size=vocab_size, min_texts=min_count, punctuation=False)


class _BOWRecipe(ClassifierRecipe, net=BOW):
    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        """On much data, a higher learning rate overfits within an epoch."""
        rate = self.learning_rate * clamp(25_000 / len(data), 1, 9) ** 0.5
        return super().defaults(data, task) | {"learning_rate": rate, "optimizer": optimizers.adagrad}


class _LSTMRecipe(ClassifierRecipe, net=LSTM):
    learning_rate = 3e-3


class _GRURecipe(ClassifierRecipe, net=GRU):
    learning_rate = 3e-3


class _AttentionRecipe(ClassifierRecipe, net=Attention):
    epochs = 2
