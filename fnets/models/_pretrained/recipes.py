"""How an `Encoder` is trained where the user says nothing."""

import math
from typing import Any

import numpy as np
import optax

from fnets.data import Dataset, forms_of, label_counts, one_input
from fnets.models._common import expect_one_sequence
from fnets.optimizers import by_rows, scale_by_name

_SMALL_CLASS = 200  # Examples, below which a head from random numbers is still poor when the training ends.
_FEW_SHOT = 25  # Examples of a label, below which each is worth more in training than in validation.
_STEPS = 600
_RATES = ((384 * 6, 1e-4), (768 * 6, 5e-5), (math.inf, 3e-5))  # Up to each width times depth.


def has_pairs(data: Dataset) -> bool:
    """Whether the examples are pairs of texts. Any that an encoder cannot take are refused."""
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
    counts = label_counts(data) if data.label_form in ("one", "several") else {}
    return sum(counts.values()) / len(counts) if counts else math.inf


def has_small_classes(data: Dataset, task: Any) -> bool:
    """Of single texts. A pair's features say little until the encoder has learned to compare."""
    return bool(task.labels) and not has_pairs(data) and _examples_for_a_label(data) < _SMALL_CLASS


def _optimizer(learning_rate: Any) -> optax.GradientTransformation:
    """The head is new, so it learns faster than the encoder."""
    return optax.chain(optax.adam(learning_rate), scale_by_name({"head": 10}))


def _mean_words(data: Dataset) -> float:
    columns = (one_input(data[:1000], name).texts for name in data.kinds)
    means = [np.mean([len(text.split() if isinstance(text, str) else text) for text in own]) for own in columns]
    return float(sum(means))


def default_options(data: Dataset, task: Any, size: int, head_only: bool, linear_probe: bool) -> dict[str, Any]:
    """The options of `fit` for an encoder whose width times depth is `size`."""
    has_head = task is None or not task.compares
    examples = len(data) if has_head else len(data) // 2  # `data` then has each text alone.
    batch_size = 16 if (examples < 2000 and not linear_probe) or _mean_words(data) > 60 else 32
    epochs = min(max(math.ceil(_STEPS * batch_size / examples), 2), 5 if linear_probe else 8)
    shared = {"batch_size": batch_size, "schedule": "linear", "epochs": epochs}
    if linear_probe and _examples_for_a_label(data) < _FEW_SHOT:
        shared["valid_fraction"] = 0.0
    if head_only:
        head = {"epochs": 1, "learning_rate": 1e-3} if linear_probe else {"learning_rate": 2e-2}
        return shared | head | {"optimizer": by_rows(optax.adam), "frozen": "encoder"}
    rate = next(rate for most, rate in _RATES if size <= most)
    optimizer = by_rows(_optimizer if has_head else optax.adam)
    return shared | {"learning_rate": rate, "optimizer": optimizer, "warmup": 0.1, "clip": 1.0}
