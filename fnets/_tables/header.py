"""Finding a column by its name or its number."""

import collections
import difflib
from collections.abc import Iterable, Sequence

from fnets._tables.names import key_of, number_of
from fnets._tables.options import ColumnName
from fnets.runtime import count_of, show, show_all


class Header:
    """The names of a table's columns.

    Attributes:
        keys: each name without its case, spacing and punctuation.
        source: what messages call the table.
    """

    def __init__(self, names: Sequence[object], source: str) -> None:
        self.names = names
        self.keys = list(map(key_of, names))
        self.source = source
        self._by_key: dict[str, list[int]] = collections.defaultdict(list)
        for column, key in enumerate(self.keys):
            self._by_key[key].append(column)

    def __contains__(self, name: object) -> bool:
        return key_of(name) in self._by_key

    def find(self, asked: ColumnName) -> int:
        """The column with that very name, or else with that key, or else with that number."""
        alike = self._by_key.get(key_of(asked), [])
        found = [column for column in alike if self.names[column] == asked]
        if not found and isinstance(asked, str):
            found = alike
        if len(found) > 1:
            raise ValueError(
                f"There are {len(found)} columns named {show(asked)} in {self.source}. Rename all but one."
            )
        if found:
            return found[0]
        count = len(self.names)
        number = number_of(asked)
        if number is not None and -count <= number < count:
            return number % count
        absent = f"There is no column {show(asked)} in {self.source}. It has {count_of(count, 'column')}"
        if number is None:
            raise ValueError(f"{absent}: {show_all(self.names)}.{self._near_miss(asked)}")
        raise ValueError(f"{absent}, counted from 0: {show_all(self.names)}.")

    def find_present(self, names: Iterable[str], taken: Iterable[int]) -> list[int]:
        """The columns with these names, leaving out absent names and taken columns."""
        taken = set(taken)
        found = (self.find(name) for name in names if name in self)
        return [column for column in found if column not in taken]

    def _near_miss(self, asked: object) -> str:
        by_key = dict(zip(self.keys, self.names, strict=True))
        key = key_of(asked)[:200]
        if "," in key and by_key.keys() >= set(key.split(",")):
            return " For several, give a list, or repeat --text to join them, or --input to keep them apart."
        close = [other for other in by_key if key and key in other]
        if not close:
            close = difflib.get_close_matches(key, by_key, 1)
        if len(close) != 1:
            return ""
        return f" Did you mean {show(by_key[close[0]])}?"
