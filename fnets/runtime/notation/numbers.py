"""Numbers with a decimal point or comma, marks between the thousands, and a currency or a unit."""

import math
import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.runtime.cells import plain
from fnets.runtime.messages import show
from fnets.runtime.notation.base import PLAIN, ColumnReader, Notation, says_missing
from fnets.runtime.printed import BadCell

_CURRENCY = r"(?:[A-Z]{0,2}[$\u00a2-\u00a5\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY)"
_WITH_UNIT = re.compile(
    rf"(?P<sign>[-+]?)\s?(?P<before>{_CURRENCY})?\s?(?P<late_sign>[-+]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9])?[.,]?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"\s?(?P<after>{_CURRENCY}|[%\u2030\u00b0]|\u00b0?[^\W\d_]{{1,12}}(?:/[^\W\d_]{{1,6}})?\.?)?"
)
_DIGITS = {
    ".": re.compile(r"([0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{2})*(?:[,'\u2019\s][0-9]{3})+)(?:\.([0-9]*))?"),
    ",": re.compile(r"([0-9]*|[1-9][0-9]{0,2}(?:[.'\u2019\s][0-9]{3})+)(?:,([0-9]*))?"),
}
# The minus sign, and wide forms.
_TO_ASCII = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c\uff05\uffe5", "--+.,%\u00a5")
_LONGEST = 100  # Characters.
_ONLY_A_POINT = re.compile(r"\.(?![0-9]{3}\s*$)|(?<![0-9])0?\.|[0-9]{4}\.", re.MULTILINE)


def _not_a_number(value: Any) -> BadCell:
    return BadCell(f"is {show(value)}, which is not a number. Write it like 1234.5, or leave it empty if it is missing")


def _parts(text: str) -> re.Match[str]:
    """The sign, the digits, the exponent and the unit. Accountants put a negative amount in parentheses."""
    if len(text) > _LONGEST:
        raise _not_a_number(text)
    tidy = text.strip().translate(_TO_ASCII)
    if not tidy.isascii():
        tidy = re.sub(r"\d", lambda digit: str(int(digit[0])), tidy)
    if tidy.startswith("(") and tidy.endswith(")"):
        tidy = "-" + tidy[1:-1]
    found = _WITH_UNIT.fullmatch(tidy)
    if found is None or (found["sign"] and found["late_sign"]):
        raise _not_a_number(text)
    return found


def unit_of(text: str) -> str:
    """The unit of a number, or the empty string."""
    found = _parts(text)
    return " ".join(filter(None, (found["before"], found["after"])))


class NumberReader(ColumnReader):
    """All of a column's numbers must have one unit, or none. The unit is left out, so `63.7%` is 63.7."""

    option = "decimal"
    remedy = "Give fnets.read the mark before the fraction, as decimal='.' or decimal=',' (--decimal)"
    missing = math.nan

    def __init__(self, asked: Notation, trained: Notation | None = None) -> None:
        super().__init__(asked, trained)
        self._unit = None if trained is None else trained.unit
        self._has_whole_numbers = False
        self._has_commas = False

    @staticmethod
    def readings(text: str) -> dict[str, float]:
        found = _parts(text)
        readings = {}
        for mark, pattern in _DIGITS.items():
            digits = pattern.fullmatch(found["digits"])
            if digits is not None:
                whole = re.sub(r"\D", "", digits[1])
                sign = found["sign"] + found["late_sign"]
                readings[mark] = float(f"{sign}{whole}.{digits[2] or ''}{found['exponent'] or ''}")
        if not readings or any(map(math.isinf, readings.values())):
            raise _not_a_number(text)
        return readings

    @property
    def notation(self) -> Notation:
        """A column with points alone says nothing of what a comma would mean."""
        if self._has_commas or self.convention == ",":
            return Notation(decimal=self.convention, unit=self._unit)
        return Notation(unit=self._unit)

    def survey(self, text: str) -> None:
        super().survey(text)
        if self.convention is None and not says_missing(text):
            self._has_whole_numbers |= "." not in _parts(text)["digits"]

    def usual_convention(self, text: str) -> str | None:
        """`12.500` is twelve and a half, unless it stands beside numbers such as `950`."""
        if self.trained is not None and self.trained.decimal is not None:
            return self.trained.decimal
        if "," in text or (self._has_whole_numbers and self.trained is None):
            return None
        return "."

    def read(self, text: str) -> float:
        number = super().read(text)
        if not math.isnan(number):
            self._has_commas |= "," in text
            self._check_unit(text)
        return number

    def _check_unit(self, text: str) -> None:
        unit = unit_of(text)
        if not unit or unit == self._unit:
            return
        if self._unit:
            raise BadCell(
                f"is {show(text)}, but the column's unit is {show(self._unit)}. Convert it or, if these are no "
                "amounts, name the column's kind: 'category' or 'text'"
            )
        if self.trained is not None and not re.fullmatch(_CURRENCY, unit):
            raise BadCell(f"is {show(text)}, but this column had no unit in training. Write it as it was written there")
        self._unit = unit

    def read_plain(self, texts: Sequence[str]) -> np.ndarray | None:
        """What `survey` and `read` give, at once, if all cells are empty or written as in Python. Otherwise None."""
        column = "\n".join(texts)
        may_be_thousands = "." in column and not _ONLY_A_POINT.search(column)
        if self.convention == "," or may_be_thousands or "_" in column or not column.isascii():
            return None
        try:
            numbers = np.array([text or "nan" for text in texts], np.float64)
        except ValueError:
            return None
        if np.isinf(numbers).any():
            return None
        return numbers


def is_typed_number(cell: Any) -> bool:
    """Whether it is a number already, and so has no notation."""
    return isinstance(cell, numbers.Number) and not isinstance(cell, complex | np.complexfloating | np.timedelta64)


def parse_number(cell: Any, trained: Notation = PLAIN) -> float:
    """The number in a single cell, or NaN if it is missing."""
    if is_typed_number(cell) or isinstance(cell, np.bool_):
        if abs(cell) == math.inf or (type(cell) is int and abs(cell) > sys.float_info.max):
            raise _not_a_number(cell)
        return float(cell)
    text = plain(cell)
    if text is None:
        return math.nan
    if not isinstance(text, str):
        raise _not_a_number(text)
    if not isinstance(cell, str | bytes):  # Such as a duration, or a scalar of Arrow.
        trained = trained._replace(decimal=".")
    return NumberReader(PLAIN, trained).read(text)


def is_number(cell: Any) -> bool:
    """Whether the cell is a number, with no unit but a currency. A missing number counts."""
    try:
        parse_number(cell, Notation(decimal="."))
    except BadCell:
        return False
    return True
