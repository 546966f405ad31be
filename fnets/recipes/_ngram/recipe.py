"""How an `Ngram` gets its table, and how it is trained where the user says nothing."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import optax

from fnets._core import Ragged, fill_fields, is_float
from fnets._examples import Dataset, label_counts
from fnets.models import BIAS_INPUT, Ngram
from fnets.optimizers import by_rows
from fnets.recipes._base import Recipe, expect_one_sequence
from fnets.recipes._examples import EncodedExamples
from fnets.recipes._ngram.counting import Counts, Spelling, count_ngrams, spell_vocabulary
from fnets.recipes._ngram.finding import find_ngrams
from fnets.recipes._ngram.table import OWN_CLASSES, NgramTable, empty_table, grow_table, with_padding, without_padding
from fnets.recipes._sizing import batch_size_for, clamp
from fnets.runtime import Tokenizer, expect_count, is_mostly_unspaced, letters_of
from fnets.tasks import Classify, Task

_MOST_ROWS = 2_000_000
_MOST_WEIGHTS = 1 << 24
_MOST_TOKENS_TO_PRECOMPUTE = 20_000_000  # Their n-grams take about 20 bytes each on disk, and 150 with characters.
# Characters cost several times what words do, and help where texts are few or short. In characters:
_SMALL_CORPUS = 2_000_000
_LARGE_CORPUS = 20_000_000
_SHORT_TEXT = 500
_TEXTS_SAMPLED = 1000
_FEW_FOR_A_LABEL = 25  # Examples, below which each is worth more in training than in validation.
_MARGIN = 4.0  # The logit at which the hinge loss is content. It gives fair probabilities even with no calibration.
_HINGE_RATE = 0.3
_RARE = 0.1  # Of the examples, for all labels but the commonest together.


class NgramRecipe(Recipe, net=Ngram):
    """The recipe of `Ngram`: a table of the training texts' n-grams, trained by Adagrad on a linear SVM's loss."""

    shapes_follow_data = True

    def adapted(self, data: Dataset, task: Task) -> Any:
        """The net with the hinge loss if the task has one, and longer n-grams if the texts' script has no spaces."""
        texts = data.texts[:: math.ceil(len(data) / _TEXTS_SAMPLED)]
        unspaced = is_mostly_unspaced(text for text in texts if isinstance(text, str))
        wants_hinge = self.net.hinge
        if wants_hinge is None:
            wants_hinge = data.soft_labels is None  # The hinge loss does not learn the probabilities of soft labels.
        hinge = wants_hinge and hasattr(task, "with_hinge_loss")
        return fill_fields(self.net.clone(hinge=hinge), unspaced=unspaced)

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        if data.label_form == "none":
            raise ValueError("Ngram learns from labels, and makes no vectors. Use the model BOW, or an Encoder.")
        if data.label_form == "per word":
            raise ValueError(
                "Ngram gives a label to a whole text, but these examples have a tag for each word. Use the model "
                "Tagger, or a pretrained Encoder."
            )
        expect_one_sequence(data, "Ngram", ("text", "words", "ids"))
        batch_size = batch_size_for(len(data), steps_per_epoch=200, least=8, most=128)
        rivals = len(label_counts(data)) if data.label_form == "one" else 2
        held_out = 0
        if len(data) >= max(200, _FEW_FOR_A_LABEL * rivals):
            held_out = max(clamp(len(data) // 20, 20, 200), len(data) // 50)
        return {
            "epochs": clamp(math.ceil(40_000 / len(data)), 2, 5),
            "batch_size": batch_size,
            # Plain SGD for a rare n-gram, which keeps its scale in force, and smaller steps for a frequent one.
            "optimizer": by_rows(optax.adagrad, initial_accumulator_value=1 / batch_size**2, eps=0.0),
            "learning_rate": self._learning_rate(data, rivals),
            "schedule": "linear",
            # So few examples settle the temperature. Their luck would only lead away from the last epoch.
            "keep_best": not self.net.hinge,
            "valid_fraction": held_out / len(data),
            "vocab_size": 500_000,
        }

    def _learning_rate(self, data: Dataset, rivals: int) -> float:
        if data.label_form == "numbers":  # A squared error has no bound on its slope.
            return 0.5
        if not self.net.hinge:  # With cross-entropy, a logit must be larger to beat more rivals.
            return max(8.0, 4.5 * math.log(rivals))
        rate = _HINGE_RATE * _MARGIN
        if data.label_form == "one":
            rate *= _step_for_rare_labels(label_counts(data).values())
        return rate

    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int) -> Tokenizer:
        """A tokenizer learned from the texts. If characters are used, it spells out the words that it does not know."""
        spelling = self.net.characters
        if spelling is None:
            size = sum(map(_count_characters, data.texts))
            most = clamp(_SHORT_TEXT * len(data), _SMALL_CORPUS, _LARGE_CORPUS)
            spelling = size <= most and not self.net.unspaced
        return Tokenizer.learn(data.texts, vocab_size=vocab_size, min_texts=min_count, spelling=spelling)

    def initialize(self, shapes: Any, examples: EncodedExamples) -> Any:
        """A table that fits the training examples. Two classes that exclude each other share one column."""
        targets = _counted_targets(examples)
        min_count = examples.min_count
        spelling = None
        if self.net.characters is not False:
            spelling = _spelling(examples.tokenizer)
        if self.net.characters and spelling is None:
            raise ValueError(
                "Ngram(characters=True) needs texts, and a tokenizer from Tokenizer.learn(texts, spelling=True). Leave "
                "out characters, or your own tokenizer."
            )
        counts = self._count(examples, targets, spelling, min_count)
        if min_count > 1 and not _tells_apart(counts) and _tells_apart(self._count(examples, targets, spelling, 1)):
            raise ValueError(
                f"No n-gram that tells the training examples apart occurs in {min_count} of them, so there is nothing "
                "to learn from. Give more examples, or pass min_count=1 (--min-count 1), with which the model stores "
                "what a single example says."
            )
        width = self._width(targets)
        table = grow_table(empty_table(counts, width, is_dense=is_float(targets)), counts, spelling, width, None)
        return self._in_usual_sizes(table) | {"b": self._first_bias(targets, counts)}

    def grow(self, params: NgramTable, examples: EncodedExamples) -> Any:
        """A trained table with the n-grams and the classes that these examples add, at weights of zero."""
        targets = _counted_targets(examples)
        min_count = examples.min_count
        width = self._width(targets)
        if len(params["b"]) == 1 and width > 1 and targets.ndim == 1:  # Two classes shared a column, and get one each.
            params = params | {name: np.concatenate([-params[name], params[name]], -1) for name in ("w", "b")}
        width = max(width, len(params["b"]))
        if "keys" not in params:
            added = (0, width - len(params["b"]))
            return {"w": np.pad(params["w"], ((0, 0), added)), "b": np.pad(params["b"], added)}
        spelling = _spelling(examples.tokenizer) if "subwords" in params else None
        counts = self._count(examples, targets, spelling, min_count)
        params = without_padding(params)
        room = None
        if self.net.max_rows is not None:
            room = max(self.net.max_rows + 1 - len(params["w"]), 0)
        new_biases = self._first_bias(targets, counts)[len(params["b"]) :]
        bias = np.concatenate([params["b"], new_biases])
        table = grow_table(params, counts, spelling, width, room)
        return self._in_usual_sizes(table) | {"b": bias}

    def precompute(self, params: NgramTable, ids: Ragged) -> Ragged | None:
        """Each text's n-grams, which the steps of every epoch would otherwise find again."""
        if type(self.net) is not Ngram or "keys" not in params or ids.levels > 1:
            return None
        words = ids.values[: ids.offsets[0][-1]]
        if len(words) > _MOST_TOKENS_TO_PRECOMPUTE:
            return None
        size = expect_count(self.net.vocab_size, "Ngram", "'vocab_size'")
        if words.min(initial=0) < 0 or words.max(initial=0) >= size:  # The step's own check names the id.
            return None
        return find_ngrams(params, ids, self.net.orders())

    def task_for_training(self, task: Any) -> Task:
        """The task whose loss `fit` minimises: with `hinge`, this one under the squared hinge loss."""
        if self.net.hinge:
            return task.with_hinge_loss(_MARGIN)
        return task

    def _in_usual_sizes(self, table: NgramTable) -> NgramTable:
        """The table with padding, so that tables from other folds of the data share its shapes and compilations."""
        vocab_size = expect_count(self.net.vocab_size, "Ngram", "'vocab_size'")
        if not self.net.max_rows:
            table = with_padding(table)
        return table | {"last_id": np.int32(min(vocab_size, 2**31) - 1)}

    def _width(self, targets: np.ndarray) -> int:
        classes = expect_count(self.net.classes, "Ngram", "'classes'")
        if classes == 2 and targets.ndim == 1:
            return 1
        return classes

    def _count(
        self, examples: EncodedExamples, targets: np.ndarray, spelling: Spelling | None, min_count: int
    ) -> Counts:
        width = self._width(targets)
        classes = expect_count(self.net.classes, "Ngram", "'classes'")
        if is_float(targets):  # An n-gram's evidence is then for a high or a low value of each target.
            targets = np.concatenate([targets > 0, targets <= 0], 1)
            classes = 2 * classes
        else:
            width = min(width, OWN_CLASSES)
        max_rows = self.net.max_rows or min(_MOST_ROWS, _MOST_WEIGHTS // width)
        most = expect_count(max_rows, "Ngram", "'max_rows'")
        return count_ngrams(examples.ids, targets, examples.rows, spelling, classes, self.net.orders(), most, min_count)

    def _first_bias(self, targets: np.ndarray, counts: Counts) -> np.ndarray:
        """The bias that has the least loss while the weights are zero."""
        width = self._width(targets)
        if is_float(targets) or not (self.net.hinge or targets.ndim == 2):
            return np.zeros(width, np.float32)
        shares = (counts.shares[-width:] * counts.examples + 1) / (counts.examples + 2)
        if self.net.hinge:
            logits = _MARGIN * (2 * shares - 1)
        else:
            logits = np.log(shares / (1 - shares))
        return (logits / BIAS_INPUT).astype(np.float32)


def _count_characters(text: Any) -> int:
    """A text may be a list of words already."""
    if isinstance(text, str):
        return len(text)
    return sum(map(len, text))


def _counted_targets(examples: EncodedExamples) -> np.ndarray:
    """An n-gram's evidence is counted for whole labels, also where the labels are soft."""
    if isinstance(examples.task, Classify):
        return examples.task.hard_targets(examples.data)
    return examples.targets


def _step_for_rare_labels(counts: Collection[int]) -> float:
    """A factor for the learning rate. At the full rate, the few texts of rare labels would be learned by heart."""
    others = max(sum(counts) - max(counts), 1) / sum(counts)
    return min(math.sqrt(others / _RARE), 1.0)


def _tells_apart(counts: Counts) -> bool:
    return bool((counts.texts < counts.examples).any())


def _spelling(tokenizer: Tokenizer | None) -> Spelling | None:
    if tokenizer is None:
        return None
    letters = letters_of(tokenizer)
    if letters is None:
        return None
    return spell_vocabulary(tokenizer.vocabulary, letters, tokenizer.unknown_id)
