"""The input of a date or a time."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.inputs.base import Input, parse_each
from fnets.runtime.inputs.numbers import Number
from fnets.runtime.notation import PLAIN, DateReader, Notation, SingleCells, parse_date

_DAYS_OF_A_CYCLE = {"trend": 0, "day of the year": 366, "day of the month": 31, "weekday": 7, "hour": 0}
_EPOCHS_WEEKDAY = 3  # 1970 began on a Thursday.


def _calendar(values: Iterable[Any], notation: Notation, first: int = 0) -> dict[str, np.ndarray]:
    """float64 `[values]` for each part of a date, with NaN for a missing one."""
    parse = SingleCells(functools.partial(parse_date, trained=notation), DateReader(PLAIN, notation))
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
    """

    name = "date"
    default_model = "tabular"
    form = "date"
    samples = ("2024-02-29 13:45", "1999-12-31", "2020-07-04 06:00", "2031-01-01")

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], notation: Mapping[str, Any] | None = None) -> None:
        self.parts = {name: Number.from_stored(parts[name], {}) for name in _DAYS_OF_A_CYCLE}
        self.notation = from_known_keys(Notation, notation or {})
        self.joined_in = self.parts["trend"].joined_in

    @classmethod
    def learn(
        cls, values: Sequence[Any], *, min_count: int = 1, notation: Notation = PLAIN, joined: bool = False
    ) -> Self:
        """A cycle that training does not go all the way through would only repeat the trend, so it gets no effect."""
        calendar = _calendar(values, notation)
        is_present = ~np.isnan(calendar["trend"])
        span = np.ptp(calendar["trend"][is_present]) if is_present.any() else 0
        parts = {}
        for name, days in _DAYS_OF_A_CYCLE.items():
            numbers = calendar[name]
            if name != "trend":
                numbers = numbers[is_present & (span >= days)]
            parts[name] = Number.learn(numbers, min_count=min_count, joined=joined).options  # type: ignore[arg-type]
        return cls(parts, notation._asdict())

    @property
    def options(self) -> dict[str, Any]:
        return {"parts": {name: part.options for name, part in self.parts.items()}, "notation": self.notation._asdict()}

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        calendar = _calendar(values, self.notation, first)
        return np.concatenate([part.encode(calendar[name], first) for name, part in self.parts.items()], 1)

    def is_blank(self, encoded: np.ndarray) -> bool:
        return not np.ptp(encoded, 0).any()
