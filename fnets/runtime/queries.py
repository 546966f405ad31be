"""A call of a model in two halves: before its program runs, and after."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fnets.runtime.inputs import Mark


class Query(NamedTuple):
    """Examples that are ready to run, alone or together with those of other queries.

    Attributes:
        encoded: each input's array or Ragged.
        marks: what a caller should know of some examples. `finish` adds to them.
        finish: from the scores of `HostModel.run` to the answer.
    """

    encoded: tuple[Any, ...]
    marks: list[Mark]
    finish: Callable[[Any], Any]
