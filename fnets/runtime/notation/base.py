"""A cell such as `1,234` or `01/02/2024` has two readings. The other cells of its column tell which is meant."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

from fnets.runtime.messages import show
from fnets.runtime.printed import BadCell

_MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "?", "-", "\u2013", "\u2014"}


class Notation(NamedTuple):
    """How a column is written. None stands for what is not known, or makes no difference.

    Attributes:
        decimal: the mark before a number's fraction, "." or ",".
        unit: what stands before or after each number, such as "$" or "kg".
        day_first: whether 01/02/2024 is the first of February.
    """

    decimal: str | None = None
    unit: str | None = None
    day_first: bool | None = None


PLAIN = Notation()


def says_missing(text: str) -> bool:
    """Whether a cell in a column of numbers or dates stands for a missing value, as "NA" and "-" do."""
    return text.strip().lower() in _MISSING


class ColumnReader:
    """Reads the cells of one column under one convention.

    A convention that was asked for comes first. Otherwise the first cell with only one reading decides, and without
    such a cell the notation of training does. So `survey` all the cells that are at hand before you `read` any.

    Args:
        asked: the options of `fnets.read`.
        trained: the notation of the column that a model was trained on, if there is a model.
    """

    option: ClassVar[str]  # The field of `Notation` that holds the convention.
    remedy: ClassVar[str]
    missing: ClassVar[Any]

    def __init__(self, asked: Notation, trained: Notation | None = None) -> None:
        self.convention = getattr(asked, self.option)
        self.trained = trained
        self._reason = f"{self.option}={self.convention!r}"

    @staticmethod
    def readings(text: str) -> Mapping[Any, Hashable]:
        """The cell's value under each convention that it fits. Raises BadCell if it fits none."""
        raise NotImplementedError

    @property
    def notation(self) -> Notation:
        """What a model must keep, to read single cells as these were read."""
        return Notation(**{self.option: self.convention})

    def survey(self, text: str) -> None:
        if self.convention is None and not says_missing(text):
            readings = self.readings(text)
            if len(readings) == 1:
                (self.convention,) = readings
                self._reason = f"{show(text)} in the same column"

    def usual_convention(self, text: str) -> Any:
        """For a cell with two readings that no other cell has settled. None if there is no telling."""
        if self.trained is None:
            return None
        return getattr(self.trained, self.option)

    def read(self, text: str) -> Any:
        if says_missing(text):
            return self.missing
        readings = self.readings(text)
        if self.convention is None:
            if len(readings) == 1:
                self.survey(text)
            elif len(set(readings.values())) == 1:
                return next(iter(readings.values()))
            else:
                self.convention = self.usual_convention(text)
                self._reason = f"the way in which {show(text)} above it was read"
        if self.convention is None:
            raise BadCell(f"is {show(text)}, which could be {' or '.join(map(str, readings.values()))}. {self.remedy}")
        if self.convention not in readings:
            raise BadCell(
                f"is {show(text)}, which does not fit {self._reason}. Write the column one way. {self.remedy}"
            )
        return readings[self.convention]
