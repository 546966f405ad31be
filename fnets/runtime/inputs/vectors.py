"""The input of sequences of floats."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.cells import parse_frames
from fnets.runtime.inputs.base import Input, parse_each
from fnets.runtime.ragged import Ragged, offsets_of_sequences, select_sequences
from fnets.runtime.scaling import learn_scaling

_FRAMES_AT_ONCE = 4096
_SAMPLE_LENGTHS = (5, 0, 11, 1)


class Vectors(Input):
    """A sequence of frames `[time, width]`, as a Ragged of float32 `[width]`. A flat list has a width of 1.

    Frames are standardised in float64, so a large offset, such as a timestamp's, costs no digits.

    Args:
        mean, scale: of each feature over all training frames, by which it is standardised.
        limits: for each feature, the least and the greatest that it may then be. See `Number`.
    """

    name = "vectors"
    default_model = "tcn"
    form = "vectors"

    def __init__(
        self, mean: Sequence[float], scale: Sequence[float], limits: Sequence[Sequence[float]] | None = None
    ) -> None:
        self.mean = list(map(float, mean))
        self.scale = list(map(float, scale))
        self.limits = None if limits is None else list(map(list, limits))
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
        sequences = parse_each(parse, values, first)
        filled = [np.zeros((0, width or 1), np.float32), *filter(len, sequences)]
        return np.concatenate(filled), offsets_of_sequences(sequences)

    @classmethod
    def learn(cls, values: Sequence[Any], *, robust: bool = True) -> Self:
        """Each feature is learned as `Number.learn` learns a column."""
        frames, _ = cls._frames(values, None, 0)
        scalings = [learn_scaling(feature, robust=robust) for feature in frames.T]
        mean, scale, limits = zip(*scalings, strict=True)
        return cls(mean, scale, limits if robust else None)

    @property
    def options(self) -> dict[str, Any]:
        return {"mean": self.mean, "scale": self.scale, "limits": self.limits}

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        frames, offsets = self._frames(values, self.width, first)
        standardised = np.empty(frames.shape, np.float32)
        with np.errstate(over="ignore"):
            for start in range(0, len(frames), _FRAMES_AT_ONCE):
                block = slice(start, start + _FRAMES_AT_ONCE)
                standardised[block] = (frames[block] - np.array(self.mean)) / np.array(self.scale)
        if self.limits:
            np.clip(standardised, *np.array(self.limits, np.float32).T, out=standardised)
        if not np.isfinite(standardised).all():
            frame = np.isfinite(standardised).all(1).argmin()
            example = offsets.searchsorted(frame, "right") - 1
            raise ValueError(f"Example {first + example} (from 0) is too large for float32. Check its units.")
        return Ragged.from_offsets(standardised, offsets)

    def is_blank(self, encoded: Ragged) -> bool:
        return not encoded.offsets[0][-1]

    def __repr__(self) -> str:
        return f"Vectors(width={self.width})"
