"""The recipe of `Seq2Seq`."""

from typing import Any

import optax

from fnets._examples import Dataset, mostly_distinct
from fnets.models import SMALL_SEQ2SEQ, Seq2Seq
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe, expect_one_sequence
from fnets.recipes._examples import EncodedExamples
from fnets.recipes._sizing import batch_size_for, clamp, epochs_for
from fnets.runtime import MOST_SUBWORDS, Tokenizer, learn_subwords, round_up
from fnets.tasks import Task

_TOKENS_FOR_A_TRANSFORMER = 200_000  # Among the targets. With fewer, the recurrent net learns more in the same time.
_TOKENS_IN_A_RUN = 2_800_000
_LEAST_STEPS = 1500


def _sizes(tokens: int) -> dict[str, Any]:
    if tokens >= _TOKENS_FOR_A_TRANSFORMER:
        return {"architecture": "transformer", "width": 256, "dropout": 0.15}
    return SMALL_SEQ2SEQ


class Seq2SeqRecipe(Recipe, net=Seq2Seq):
    """The recipe of `Seq2Seq`: AdamW, for as many epochs as make about 2.8 million target tokens.

    The net is a transformer if the targets have 200,000 tokens or more, and otherwise recurrent.
    """

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        expect_one_sequence(data, "Seq2Seq")
        if data.label_form != "tokens":
            raise ValueError("Seq2Seq writes a sequence of tokens for each example. Give it the task 'generate'.")
        tokens = int(task.targets(data).offsets[0][-1])  # type: ignore[union-attr]
        batch_size = batch_size_for(len(data), steps_per_epoch=200, least=16, most=64)
        most_epochs = epochs_for(len(data), batch_size, steps=_LEAST_STEPS, least=40, most=150)
        width = self.net.width or _sizes(tokens)["width"]
        return {
            "epochs": clamp(round(_TOKENS_IN_A_RUN / tokens), 3, most_epochs),
            "batch_size": batch_size,
            "even_batches": True,
            "learning_rate": 0.5 / width,
            "optimizer": by_rows(optax.adamw, b2=0.98, weight_decay=0.05),
            "schedule": "linear",
            "warmup": 0.1,
            "clip": 1.0,
            "valid_fraction": min(0.03, 500 / len(data)),
        }

    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int) -> Tokenizer:
        """Pieces of words, in which case counts. Sources that are single words are read as their characters."""
        sources = [text if isinstance(text, str) else " ".join(text) for text in data.texts]
        words = [source for source in sources if len(source.split()) == 1]
        are_words = len(words) > 0.9 * len(data) and mostly_distinct(len(set(words)), len(words))
        most = min(vocab_size or MOST_SUBWORDS, MOST_SUBWORDS)
        return Tokenizer(learn_subwords(sources, most, min_count, merges=not are_words, tidy=True))

    def default_fields(self, examples: EncodedExamples) -> dict[str, Any]:
        lengths = examples.targets.lengths
        return _sizes(lengths.sum()) | {"max_length": round_up(2 * lengths.max(), 32)}
