"""A call of a model in two halves: before its program runs, and after."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime.inputs import Mark


class Query(NamedTuple):
    """Examples that are ready to run, alone or together with those of other queries.

    Attributes:
        encoded: each input's array or Ragged.
        marks: what a caller should know of some examples. `finish` adds to them.
        finish: from the scores of `HostModel.run` to the answer.
        requests: for a model that takes options, what it is asked for each example.
    """

    encoded: tuple[Any, ...]
    marks: list[Mark]
    finish: Callable[[Any], Any]
    requests: np.ndarray | None = None
