"""Dates and times of day. They count as they are written, so a time zone is left aside."""

import contextlib
import datetime
import re
from typing import Any

from fnets.runtime.cells import plain
from fnets.runtime.messages import show
from fnets.runtime.notation.base import PLAIN, ColumnReader, Notation
from fnets.runtime.printed import BadCell

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, None)}
_LONGEST = 64  # Characters.
_CENTURY_TURN = 69  # As in POSIX, 68 is 2068 and 69 is 1969.

_TIME = re.compile(
    r"(?:^|,?\s+|(?<=[0-9])t)(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:[.,][0-9]+)?)?"
    r"\s?(?P<half>[ap]m)?\s?(?:z|utc|gmt|[-+][0-9]{2}(?::?[0-9]{2})?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th|\.)?"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>[0-9]{4}|[0-9]{2})"
_OF_ONE_ORDER = [
    re.compile(r"(?P<year>[0-9]{4})([-/.])(?P<month>[0-9]{1,2})\2(?P<day>[0-9]{1,2})"),
    re.compile(r"(?P<year>(?:19|20)[0-9]{2})-(?P<month>[0-9]{2})"),
    re.compile(r"(?P<day>[0-9]{1,2})\.(?P<month>[0-9]{1,2})\.(?P<year>[0-9]{4})"),
    re.compile(r"(?P<day>[0-9]{2})\.(?P<month>[0-9]{2})\.(?P<year>[0-9]{2})"),
    re.compile(rf"{_DAY}[- /]{_MONTH_NAME},?[- /]{_YEAR}"),
    re.compile(rf"{_MONTH_NAME} {_DAY},? {_YEAR}"),
    re.compile(rf"{_MONTH_NAME}[- ](?P<year>[0-9]{{4}})"),
]
_OF_EITHER_ORDER = re.compile(r"([0-9]{1,2})(?:/([0-9]{1,2})/([0-9]{4}|[0-9]{2})|-([0-9]{1,2})-([0-9]{4}))")
_NO_DATE = "1970-01-01"  # For a time of day alone.


def _tidy(text: str) -> str:
    return _WEEKDAY.sub("", " ".join(text[: _LONGEST + 1].lower().split()))


def is_time_alone(text: str) -> bool:
    """Whether a cell is a time of day with no date."""
    return _TIME.match(_tidy(text)) is not None


def _time_of_day(found: re.Match[str]) -> tuple[int, int, int]:
    hour = int(found["hour"])
    if found["half"] and hour <= 12:
        hour %= 12
        if found["half"] == "pm":
            hour += 12
    return hour, int(found["minute"]), int(found["second"] or 0)


def _fields(text: str) -> dict[bool, tuple[str, str, str]]:
    """The year, the month and the day, by whether the day comes first."""
    for pattern in _OF_ONE_ORDER:
        found = pattern.fullmatch(text)
        if found is not None:
            fields = (found["year"], found["month"], found.groupdict().get("day", "1"))
            return {True: fields, False: fields}
    found = _OF_EITHER_ORDER.fullmatch(text)
    if found is None:
        return {}
    first, second, year = filter(None, found.groups())
    return {True: (year, second, first), False: (year, first, second)}


def _moment(year: str, month: str, day: str, time: tuple[int, int, int]) -> datetime.datetime:
    """Raises ValueError if there is no such day or time."""
    century = 0
    if len(year) == 2:
        century = 1900 if int(year) >= _CENTURY_TURN else 2000
    return datetime.datetime(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day), *time)


class DateReader(ColumnReader):
    """Reads each cell as a `datetime`, or as None if the date is missing."""

    option = "day_first"
    remedy = "Write it like 2024-02-01, or give fnets.read day_first=True or False (--day-first, --no-day-first)"
    missing = None

    @staticmethod
    def readings(text: str) -> dict[bool, datetime.datetime]:
        date = _tidy(text)
        time = (0, 0, 0)
        found = _TIME.search(date)
        if found is not None:
            time = _time_of_day(found)
            date = date[: found.start()] or _NO_DATE
        readings = {}
        for day_first, fields in _fields(date).items():
            with contextlib.suppress(ValueError):
                readings[day_first] = _moment(*fields, time)
        if not readings or len(text) > _LONGEST:
            raise BadCell(f"is {show(text)}, which is not a date. Write it like 2024-02-01 or 2024-02-01 13:45")
        return readings


def parse_date(cell: Any, trained: Notation = PLAIN) -> datetime.datetime | None:
    """The date in a single cell, or None if it is missing."""
    text = plain(cell)
    if text is None:
        return None
    return DateReader(PLAIN, trained).read(str(text))
