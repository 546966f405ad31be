"""The input of a category."""

import collections
import copy
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.cells import parse_category, spelling_key
from fnets.runtime.inputs.base import ALL_CATEGORIES, Input, parse_each
from fnets.runtime.messages import expect_ordered


class Category(Input):
    """A category, as int32 `[examples]`. Known categories have the ids from 1 up, and any other has 0.

    Values count by their names, so 7, 7.0 and "7" are one. A missing value is the category "", if training has any.

    Args:
        ignores_case: take a new value for the first known one that differs from it only in letter case or spacing.
        runs: for a column that shares one table with other columns, the first id and the length of each run of its
            categories. It then gives `[examples, 1]`.
        size: the rows of that table.
    """

    name = "category"
    default_model = "tabular"
    form = "category"
    parse = staticmethod(parse_category)

    def __init__(
        self,
        categories: Iterable[Any],
        *,
        ignores_case: bool = True,
        runs: Sequence[Sequence[int]] | None = None,
        size: int | None = None,
    ) -> None:
        expect_ordered(categories, "categories")
        self.categories = parse_each(parse_category, categories)
        self.ignores_case = ignores_case
        self.runs = runs
        self.size = size or len(self.categories) + 1
        self.joined_in = None if runs is None else ALL_CATEGORIES

    @classmethod
    def learn(cls, values: Sequence[Any], *, min_count: int = 1) -> Self:
        """With the categories that occur at least `min_count` times, the commonest first."""
        counts = collections.Counter(parse_each(parse_category, values))
        return cls(category for category, count in counts.most_common() if count >= min_count)

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        """In a shared table, the new categories have no ids until `share_table` gives them some."""
        found = self.learn(values, min_count=min_count).categories
        new = [category for category in found if not self._id_of(category)][:most]
        categories = [*self.categories, *new]
        if self.runs is not None:
            return self._with(categories=categories)
        return self._with(categories=categories, size=len(categories) + 1)

    def _with(self, **changes: Any) -> Self:
        category = copy.copy(self)
        vars(category).update(changes)
        for cached in ("_ids", "_ids_by_key"):
            vars(category).pop(cached, None)
        return category

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        runs = [(1, len(self.categories))] if self.runs is None else self.runs
        ids: list[int] = []
        for start, length in runs:
            ids.extend(range(start, start + length))
        return dict(zip(self.categories, ids, strict=True))

    @functools.cached_property
    def _ids_by_key(self) -> dict[str, int]:
        return {spelling_key(category): id for category, id in reversed(self._ids.items())}

    def _id_of(self, category: str) -> int:
        if category in self._ids or not self.ignores_case:
            return self._ids.get(category, 0)
        return self._ids_by_key.get(spelling_key(category), 0)

    @property
    def unknown_id(self) -> int:
        return 0

    def _shaped(self, ids: Sequence[int]) -> np.ndarray:
        if self.joined_in:
            return np.array(ids, np.int32)[:, None]
        return np.array(ids, np.int32)

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        return self._shaped(list(map(self._id_of, parse_each(parse_category, values, first))))

    def is_blank(self, encoded: np.ndarray) -> bool:
        return len(self.categories) < 2 and not np.ptp(encoded)

    def unknown_examples(self, encoded: np.ndarray) -> np.ndarray:
        return np.flatnonzero(encoded == 0)

    def probes(self) -> list[np.ndarray]:
        ids = [0, *itertools.islice(self._ids.values(), 3)]
        return [self._shaped([ids[number % len(ids)] for number in (1, 0, 2, 3)])]

    @property
    def options(self) -> dict[str, Any]:
        return {"ignores_case": self.ignores_case, "runs": self.runs, "size": self.size}

    @property
    def files(self) -> dict[str, bytes]:
        return {"categories.json": json.dumps(self.categories).encode()}

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return from_known_keys(cls, options, json.loads(files["categories.json"]))


def share_table(columns: Mapping[str, Category]) -> dict[str, Category]:
    """The inputs with ids in one table. Ids that are in the table already stay, and new ids come last."""
    size = max((one.size or 1 for one in columns.values() if one.runs is not None), default=1)
    runs = {}
    for name, one in columns.items():
        runs[name] = list(one.runs or ())
        new = len(one.categories) - sum(length for _, length in runs[name])
        if new:
            runs[name].append([size, new])
            size += new
    return {name: one._with(runs=runs[name], size=size, joined_in=ALL_CATEGORIES) for name, one in columns.items()}
