"""Examples whose inputs are compared with each other, as pairs of texts are. A score is their only, optional label."""

import numbers
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets._core import show
from fnets.data._dataset import LabelForm
from fnets.data._reading.cells import is_number
from fnets.data._reading.source import Parts

PAIR_NAMES = ("text_a", "text_b")


def side_names(count: int) -> list[str]:
    """For the values of examples that name none."""
    return [f"text_{letter}" for letter in string.ascii_lowercase[:count]]


def _may_have_score(item: Any) -> bool:
    return isinstance(item, tuple | list | np.ndarray) and (
        len(item) > 2 or (len(item) == 2 and isinstance(item[0], tuple | Mapping))
    )


def have_scores(items: Iterable[Any]) -> bool:
    """Whether the last value of most is a number, be it written as a string, or is missing. If not, it is a text."""
    found = [is_number(item[-1]) for item in items if _may_have_score(item)]
    return 2 * sum(found) > len(found)


def split_score(item: Any, where: str, is_scored: bool) -> tuple[Any, Any]:
    """The values and any score of `(a, b)`, `(a, b, score)` or `((a, b), score)`."""
    if not isinstance(item, tuple | list | np.ndarray) or len(item) < 2:
        raise ValueError(
            f"Expected a pair of texts in {where}, but found {show(item)}. Give (a, b), (a, b, score) or dicts."
        )
    if not (isinstance(item[-1], numbers.Real | np.bool_) or (is_scored and _may_have_score(item))):
        return Parts(item), None
    return item[0] if len(item) == 2 else Parts(item[:-1]), item[-1]


def form_of_scores(scores: Sequence[Any], place: Callable[[int], str]) -> LabelForm:
    missing = [row for row, score in enumerate(scores) if score is None]
    if 0 < len(missing) < len(scores):
        raise ValueError(f"The pair in {place(missing[0])} has no score, but others have. Fill it in, or remove it.")
    return "none" if missing else "numbers"
