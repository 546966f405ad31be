"""The inputs that are no tokens: numbers, categories, and sequences of floats."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from fnets.runtime.cells import parse_category, parse_frames, parse_number
from fnets.runtime.inputs.base import Input
from fnets.runtime.messages import describe, expect_ordered
from fnets.runtime.printed import BadCell
from fnets.runtime.ragged import Ragged, offsets_of, select_sequences

T = TypeVar("T")

_LEAST_SPREAD = 1e-12  # Below this share of its mean, a feature is constant.
_FRAMES_AT_ONCE = 4096
_SAMPLE_LENGTHS = (5, 0, 11, 1)


def _parsed(parse: Callable[[Any], T], values: Iterable[Any], first: int = 0) -> list[T]:
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "columns") or not isinstance(values, Iterable):
        raise TypeError(f"Expected a value for each example, but got {describe(values)}. For one, pass [value].")
    found: list[T] = []
    try:
        found.extend(map(parse, values))
    except BadCell as error:
        raise ValueError(f"Example {first + len(found)} (from 0) {error}.") from None
    return found


def mean_and_scale(rows: np.ndarray) -> tuple[list[float], list[float]]:
    """For each column of `[rows, width]`, its mean and its standard deviation. A constant gets the scale 1."""
    if not len(rows):
        return [0.0] * rows.shape[1], [1.0] * rows.shape[1]
    mean = rows.mean(0, dtype=np.float64)
    spread = rows.std(0, dtype=np.float64)
    return mean.tolist(), np.where(spread > _LEAST_SPREAD * np.abs(mean), spread, 1).tolist()


class Number(Input):
    """A number, as float32 `[examples, 1]`: less the training mean, and divided by the standard deviation.

    A missing one (None, NaN, an empty cell, "NA" or "null") counts as the mean, and so gives 0.

    Args:
        flags_missing: add a second column, which is 1 for a missing number. `learn` does so if training has any.
    """

    name = "number"
    default_model = "tabular"
    form = "number"
    parse = staticmethod(parse_number)

    def __init__(self, mean: float = 0.0, scale: float = 1.0, *, flags_missing: bool = False) -> None:
        self.mean = mean
        self.scale = scale
        self.flags_missing = flags_missing
        self.samples = [mean + scale * z for z in (0.5, -1.0, 2.0, 0.0)]

    @classmethod
    def learn(cls, values: Sequence[Any]) -> Self:
        numbers = np.array(_parsed(parse_number, values))
        (mean,), (scale,) = mean_and_scale(numbers[~np.isnan(numbers), None])
        return cls(mean, scale, flags_missing=bool(np.isnan(numbers).any()))

    @property
    def options(self) -> dict[str, Any]:
        return {"mean": self.mean, "scale": self.scale, "flags_missing": self.flags_missing}

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        numbers = (np.array(_parsed(parse_number, values, first), np.float64) - self.mean) / self.scale
        huge = np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)
        if len(huge):
            raise ValueError(f"Example {first + huge[0]} (from 0) is too large for float32. Check its units.")
        if self.flags_missing:
            columns = [np.nan_to_num(numbers), np.isnan(numbers)]
        else:
            columns = [np.nan_to_num(numbers)]
        return np.stack(columns, 1).astype(np.float32)

    def is_blank(self, encoded: np.ndarray) -> bool:
        return not encoded[:, 0].any()


class Category(Input):
    """One of a set of values, as int32 `[examples]`. The known ones have the ids from 1 up, and any other has 0.

    Values count by their names, so 7, 7.0 and "7" are one. A missing value is the category "", if training has any.
    """

    name = "category"
    default_model = "tabular"
    form = "category"
    parse = staticmethod(parse_category)

    def __init__(self, categories: Iterable[Any]) -> None:
        expect_ordered(categories, "categories")
        self.categories = _parsed(parse_category, categories)
        self._ids = {category: id for id, category in enumerate(self.categories, 1)}
        self.size = len(self.categories) + 1

    @classmethod
    def learn(cls, values: Sequence[Any], *, min_count: int = 1) -> Self:
        """With the categories that occur at least `min_count` times, the commonest first."""
        counts = collections.Counter(_parsed(parse_category, values))
        return cls(category for category, count in counts.most_common() if count >= min_count)

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        found = self.learn(values, min_count=min_count).categories
        new = [category for category in found if category not in self._ids]
        return type(self)([*self.categories, *new[:most]])

    @property
    def unknown_id(self) -> int:
        return 0

    def encode(self, values: Iterable[Any], first: int = 0) -> np.ndarray:
        return np.array([self._ids.get(category, 0) for category in _parsed(parse_category, values, first)], np.int32)

    def is_blank(self, encoded: np.ndarray) -> bool:
        return len(self.categories) < 2 and not np.ptp(encoded)

    def probes(self) -> list[np.ndarray]:
        return [np.array([1, 0, 2, 3], np.int32) % (len(self.categories) + 1)]

    @property
    def files(self) -> dict[str, bytes]:
        return {"categories.json": json.dumps(self.categories).encode()}

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["categories.json"]))


class Vectors(Input):
    """A sequence of frames `[time, width]`, as a Ragged of float32 `[width]`. A flat list has a width of 1.

    Frames are standardised in float64, so a large offset, such as a timestamp's, costs no digits.

    Args:
        mean, scale: of each feature over all training frames, by which it is standardised.
    """

    name = "vectors"
    default_model = "tcn"
    form = "vectors"

    def __init__(self, mean: Sequence[float], scale: Sequence[float]) -> None:
        self.mean = list(map(float, mean))
        self.scale = list(map(float, scale))
        self.width = len(mean)
        generator = np.random.default_rng(0)
        self.samples = [generator.normal(mean, scale, (length, self.width)) for length in _SAMPLE_LENGTHS]

    @staticmethod
    def _frames(values: Any, width: int | None, first: int) -> tuple[np.ndarray, np.ndarray]:
        """All frames end to end, and their offsets. Without a `width`, the first example that has frames sets it."""

        def parse(value: Any) -> np.ndarray:
            nonlocal width
            frames = parse_frames(value, width)
            width = frames.shape[1] or None
            # A generator may reuse its buffer.
            if isinstance(values, Iterator):
                return frames.copy()
            return frames

        if isinstance(values, Ragged):
            rows, (offsets, *inner) = select_sequences(values, np.arange(len(values)))
            if inner:
                raise ValueError(f"Sequences of floats have one level of nesting, but got {values!r}.")
            values = np.split(rows, offsets[1:])[:-1]
        sequences = _parsed(parse, values, first)
        filled = [np.zeros((0, width or 1), np.float32), *filter(len, sequences)]
        return np.concatenate(filled), offsets_of(np.array(list(map(len, sequences)), np.int32))

    @classmethod
    def learn(cls, values: Sequence[Any]) -> Self:
        return cls(*mean_and_scale(cls._frames(values, None, 0)[0]))

    @property
    def options(self) -> dict[str, Any]:
        return {"mean": self.mean, "scale": self.scale}

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        frames, offsets = self._frames(values, self.width, first)
        standardised = np.empty(frames.shape, np.float32)
        with np.errstate(over="ignore"):
            for start in range(0, len(frames), _FRAMES_AT_ONCE):
                block = slice(start, start + _FRAMES_AT_ONCE)
                standardised[block] = (frames[block] - np.array(self.mean)) / np.array(self.scale)
        if not np.isfinite(standardised).all():
            example = offsets.searchsorted(np.isfinite(standardised).all(1).argmin(), "right") - 1
            raise ValueError(f"Example {first + example} (from 0) is too large for float32. Check its units.")
        return Ragged.from_offsets(standardised, offsets)

    def is_blank(self, encoded: Ragged) -> bool:
        return not encoded.offsets[0][-1]

    def __repr__(self) -> str:
        return f"Vectors(width={self.width})"
