"""Examples whose inputs are compared with each other, as pairs of texts are. A score is their only, optional label."""

import numbers
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnets._core import show
from fnets.data._dataset import LabelForm
from fnets.data._reading.source import Parts

PAIR_TASKS = ("match", "embed")
PAIR_NAMES = ("text_a", "text_b")


def side_names(count: int) -> list[str]:
    """For the values of examples that name none."""
    return [f"text_{letter}" for letter in string.ascii_lowercase[:count]]


def split_score(item: Any, where: str) -> tuple[Any, Any]:
    """The values and any score of `(a, b)`, `(a, b, score)` or `((a, b), score)`."""
    if not isinstance(item, tuple | list | np.ndarray) or len(item) < 2:
        raise ValueError(
            f"Expected a pair of texts in {where}, but found {show(item)}. Give (a, b), (a, b, score) or dicts."
        )
    if not isinstance(item[-1], numbers.Real | np.bool_):
        return Parts(item), None
    return item[0] if len(item) == 2 else Parts(item[:-1]), item[-1]


def form_of_scores(scores: Sequence[Any], place: Callable[[int], str]) -> LabelForm:
    missing = [row for row, score in enumerate(scores) if score is None]
    if 0 < len(missing) < len(scores):
        raise ValueError(f"The pair in {place(missing[0])} has no score, but others have. Fill it in, or remove it.")
    return "none" if missing else "numbers"
