"""Numbers and dates as people write them."""

from fnets.runtime.notation.base import PLAIN, ColumnReader, Notation, says_missing
from fnets.runtime.notation.dates import DateReader, is_time_alone, parse_date
from fnets.runtime.notation.numbers import NumberReader, is_number, is_typed_number, parse_number, unit_of
from fnets.runtime.notation.single import SingleCells
