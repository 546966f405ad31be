"""The recipe of `LanguageModel`."""

import math
from typing import Any

import optax

from fnets._examples import Dataset
from fnets.models import LanguageFiles, LanguageModel
from fnets.optimizers import by_rows
from fnets.recipes._base import Adapters, Recipe
from fnets.recipes._examples import EncodedExamples
from fnets.recipes._sizing import clamp
from fnets.recipes._sources import revision_to_read
from fnets.runtime import find_kind
from fnets.tasks import TASKS, Generate, LanguageTask, Task

_BATCH_SIZE = 8
_STEPS = 600
_MOST_EPOCHS = 5
_TOKENS_AT_ONCE = 2048  # On average. A batch of longer examples runs in parts, which need less memory.
_SAMPLE = 500  # Examples, to judge their length.
_MOST_TO_VALIDATE = 500
_RATE_OF_ADAPTERS = 5e-4
_RATE_WITH_AN_ENCODER = 3e-4  # T5's weights are much larger than those of the other families.
_RATES = ((200e6, 1e-4), (1e9, 5e-5), (math.inf, 2e-5))  # Up to each number of weights.


class LanguageModelRecipe(Recipe, net=LanguageModel):
    """The recipe of `LanguageModel`: the published weights and tokenizer, and about 600 steps of Adam on 8 examples."""

    reads_only_texts = True

    def _files(self) -> LanguageFiles:
        return LanguageFiles(self.net.source, revision_to_read(self.net))

    def task_for(self, asked: Any) -> LanguageTask:
        if isinstance(asked, LanguageTask):
            return asked
        if isinstance(asked, Task) or find_kind(asked or Generate, Task, TASKS, "task") is not Generate:
            raise ValueError(
                "A LanguageModel is tuned for task='generate', with its own tokens. To classify, score or tag, write "
                "each answer as a text, or use an Encoder."
            )
        return LanguageTask(**self._files().task_arguments(self.net))

    def without_head(self) -> Any:
        raise ValueError("A language model keeps its task 'generate'. Leave task out.")

    def adapted_task(self, data: Dataset, task: Task) -> Task:
        assert isinstance(task, LanguageTask)
        return task.with_room_for(data)

    def _learning_rate(self) -> float:
        if self.net.encoder_depth:
            return _RATE_WITH_AN_ENCODER
        weights = self.net.width * (self.net.vocab_size + 12 * self.net.depth * self.net.width)
        return next(rate for most, rate in _RATES if weights <= most)

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        if not isinstance(task, LanguageTask):
            raise ValueError("start_from is no language model. Pass its own module, or leave start_from out.")
        sample = data[:: math.ceil(len(data) / _SAMPLE)]
        mean_tokens = task.targets(sample).offsets[-1][-1] / len(sample)
        at_once = _BATCH_SIZE
        while at_once > 1 and at_once * mean_tokens > _TOKENS_AT_ONCE:
            at_once //= 2
        return {
            "epochs": clamp(round(_STEPS * _BATCH_SIZE / len(data)), 1, _MOST_EPOCHS),
            "batch_size": at_once,
            "accumulate": _BATCH_SIZE // at_once,
            "even_batches": True,
            "optimizer": by_rows(optax.adam),
            "learning_rate": self._learning_rate(),
            "schedule": "linear",
            "warmup": 0.05,
            "clip": 1.0,
            "valid_fraction": min(0.05, _MOST_TO_VALIDATE / len(data)),
            "calibrate": False,
            "vocab_size": None,
        }

    def adapters(self) -> Adapters:
        """An adapter on every projection of the blocks."""
        has_biases = self.net.biases or self.net.norm == "layer"
        frozen = ("*.w", "*.b") if has_biases else ("*.w",)
        return Adapters(("*attention.*.w", "*.fc?.w"), frozen, _RATE_OF_ADAPTERS)

    def initialize(self, shapes: Any, examples: EncodedExamples) -> Any:
        return self._files().weights(self.net)
