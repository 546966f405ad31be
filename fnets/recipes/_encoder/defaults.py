"""How an `Encoder` is trained where the user says nothing."""

import math
from typing import Any

import numpy as np
import optax

from fnets._examples import Dataset, forms_of, label_counts
from fnets.models import Encoder
from fnets.optimizers import by_rows, scale_by_name
from fnets.recipes._base import expect_one_sequence
from fnets.recipes._sizing import epochs_for
from fnets.tasks import Task

_SMALL_CLASS = 200  # Examples, below which a head from random numbers is still poor when the training ends.
_FEW_SHOT = 25  # Examples of a label, below which each is worth more in training than in validation.
_STEPS = 600
_RATES = ((384 * 6, 1e-4), (768 * 6, 5e-5), (math.inf, 3e-5))  # Up to each width times depth.


def has_pairs(data: Dataset) -> bool:
    """Whether the examples are pairs of texts. Raises an error for examples that an encoder cannot take."""
    if forms_of(data) == ["text", "text"] and set(data.kinds.values()) <= {None, "text"}:
        return True
    if len(data.kinds) > 1:
        found = ", ".join(f"{name!r} ({kind or 'text'})" for name, kind in data.kinds.items())
        raise ValueError(
            f"An Encoder reads one text or a pair of texts, but the examples have the inputs {found}. Name one or two "
            "columns of texts, or use the model Tabular."
        )
    expect_one_sequence(data, "Encoder", ("text", "words", "ids"))
    return False


def _examples_for_a_label(data: Dataset) -> float:
    if data.label_form not in ("one", "several"):
        return math.inf
    counts = label_counts(data)
    if not counts:
        return math.inf
    return counts.total() / len(counts)


def has_small_classes(data: Dataset, task: Task) -> bool:
    """False for pairs, whose features say little until the encoder has learned to compare."""
    return bool(task.labels) and not has_pairs(data) and _examples_for_a_label(data) < _SMALL_CLASS


def _adam_for_a_new_head(learning_rate: Any) -> optax.GradientTransformation:
    """The head is new, so it learns faster than the encoder."""
    return optax.chain(optax.adam(learning_rate), scale_by_name({"head": 10}))


def _count_words(text: Any) -> int:
    """A text may be a list of words or ids already."""
    if isinstance(text, str):
        return len(text.split())
    return len(text)


def _mean_words(data: Dataset) -> float:
    total = 0.0
    for texts in data[:1000].inputs.values():
        total += float(np.mean([_count_words(text) for text in texts]))
    return total


def default_options(encoder: Encoder, data: Dataset, task: Task) -> dict[str, Any]:
    """The defaults of the options of `fit`."""
    examples = len(data)
    if task.compares:  # `data` then has each text alone.
        examples //= 2
    batch_size = 32
    if (examples < 2000 and not encoder.linear_probe) or _mean_words(data) > 60:
        batch_size = 16
    most_epochs = 5 if encoder.linear_probe else 8
    epochs = epochs_for(examples, batch_size, steps=_STEPS, least=2, most=most_epochs)
    options = {"batch_size": batch_size, "schedule": "linear", "epochs": epochs}
    if encoder.linear_probe and _examples_for_a_label(data) < _FEW_SHOT:
        options["valid_fraction"] = 0.0
    if encoder.head_only:
        return options | _for_the_head_alone(encoder)
    size = encoder.width * encoder.depth
    rate = next(rate for most, rate in _RATES if size <= most)
    if task.compares or encoder.published_head:
        optimizer = by_rows(optax.adam)
    else:
        optimizer = by_rows(_adam_for_a_new_head)
    return options | {"learning_rate": rate, "optimizer": optimizer, "warmup": 0.1, "clip": 1.0}


def _for_the_head_alone(encoder: Encoder) -> dict[str, Any]:
    options = {"optimizer": by_rows(optax.adam), "frozen": "encoder", "learning_rate": 2e-2}
    if encoder.linear_probe or encoder.published_head:
        options["learning_rate"] = 1e-3
    if encoder.linear_probe:
        options["epochs"] = 1
    return options
