"""The input of a date or a time."""

import datetime
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.cells import plain
from fnets.runtime.inputs.base import Input, parse_each
from fnets.runtime.inputs.numbers import Number
from fnets.runtime.messages import show
from fnets.runtime.notation import PLAIN, DateReader, Notation, SingleCells, is_time_alone, parse_date, says_missing
from fnets.runtime.printed import BadCell

_DAYS_OF_A_CYCLE = {"trend": 0, "day of the year": 366, "day of the month": 31, "weekday": 7, "hour": 0}
_EPOCHS_WEEKDAY = 3  # 1970 began on a Thursday.
_SAMPLE_DATES = ("2024-02-29 13:45", "1999-12-31", "2020-07-04 06:00", "2031-01-01")
_SAMPLE_TIMES = ("13:45", "00:00", "06:00", "23:59")


def _moment(cell: Any, notation: Notation, has_dates: bool) -> datetime.datetime | None:
    """A time alone is read as one in 1970, so beside dates it would be a wrong date."""
    moment = parse_date(cell, notation)
    if moment is None:
        return None
    text = str(plain(cell))
    if has_dates and is_time_alone(text):
        raise BadCell(f"is {show(text)}, a time of day, but this input has dates. Write it like 2024-02-01 13:45")
    if not has_dates and not is_time_alone(text):
        raise BadCell(f"is {show(text)}, a date, but this input has times of day alone. Write it like 13:45")
    return moment


def _has_dates(values: Sequence[Any]) -> bool:
    """False if most of the values that are not missing are times of day alone."""
    texts = [str(cell) for cell in parse_each(plain, values) if cell is not None]
    present = [text for text in texts if not says_missing(text)]
    return 2 * sum(map(is_time_alone, present)) <= len(present)


def _calendar(values: Iterable[Any], notation: Notation, has_dates: bool, first: int = 0) -> dict[str, np.ndarray]:
    """float64 `[values]` for each part of a date, with NaN for a missing one."""
    moment = functools.partial(_moment, notation=notation, has_dates=has_dates)
    parse = SingleCells(moment, DateReader(PLAIN, notation))
    moments = np.array(parse_each(parse, values, first), "datetime64[s]")
    day = np.timedelta64(1, "D")
    days = (moments - np.datetime64(0, "s")) / day
    dates = moments.astype("datetime64[D]")
    return {
        "trend": days,
        "day of the year": (dates - moments.astype("datetime64[Y]")) / day,
        "day of the month": (dates - moments.astype("datetime64[M]")) / day,
        "weekday": (np.floor(days) + _EPOCHS_WEEKDAY) % 7,
        "hour": (moments - dates) / day * 24,
    }


class Date(Input):
    """A date, a time of day or both, as float32 `[examples, 5]`. Each of the five is standardised as a `Number` is.

    They are the trend, the day of the year, the day of the month, the weekday and the hour. A missing date gives zeros.
    If training has any, a flag follows the trend.

    Args:
        parts: for each of the five by name, the options of its `Number`.
        notation: with `day_first`, how a string such as "01/02/2024" is read.
        has_dates: false for a column of times of day alone. Each kind of column refuses the other's values.
    """

    name = "date"
    default_model = "tabular"
    form = "date"

    def __init__(
        self, parts: Mapping[str, Mapping[str, Any]], notation: Mapping[str, Any] | None = None, has_dates: bool = True
    ) -> None:
        self.parts = {name: Number.from_stored(parts[name], {}) for name in _DAYS_OF_A_CYCLE}
        self.notation = from_known_keys(Notation, notation or {})
        self.has_dates = has_dates
        self.samples = _SAMPLE_DATES if has_dates else _SAMPLE_TIMES
        self.joined_in = self.parts["trend"].joined_in

    @classmethod
    def learn(
        cls, values: Sequence[Any], *, min_count: int = 1, notation: Notation = PLAIN, joined: bool = False
    ) -> Self:
        """A cycle that training does not go all the way through would only repeat the trend, so it gets no effect."""
        has_dates = _has_dates(values)
        calendar = _calendar(values, notation, has_dates)
        is_present = ~np.isnan(calendar["trend"])
        span = np.ptp(calendar["trend"][is_present]) if is_present.any() else 0
        parts = {}
        for name, days in _DAYS_OF_A_CYCLE.items():
            numbers = calendar[name]
            if name != "trend":
                numbers = numbers[is_present & (span >= days)]
            parts[name] = Number.learn(numbers, min_count=min_count, joined=joined).options  # type: ignore[arg-type]
        return cls(parts, notation._asdict(), has_dates)

    @property
    def options(self) -> dict[str, Any]:
        parts = {name: part.options for name, part in self.parts.items()}
        return {"parts": parts, "notation": self.notation._asdict(), "has_dates": self.has_dates}

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        calendar = _calendar(values, self.notation, self.has_dates, first)
        return np.concatenate([part.encode(calendar[name], first) for name, part in self.parts.items()], 1)

    def is_blank(self, encoded: np.ndarray) -> bool:
        return not np.ptp(encoded, 0).any()
