"""From a model's numbers to those in the units of its targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.runtime.calling import as_names
from fnets.runtime.messages import count_of
from fnets.runtime.outputs.base import Output

_FAR = 1000  # Standard deviations from 0, beyond which float32 has too few digits left for a target's changes.


class NumberOutput(Output):
    """A number for each example, or several. `fnets.tasks.Regress` has the arguments."""

    name = "regress"
    label_form = "numbers"

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] = 1.0,
        names: Sequence[str] = (),
        *,
        offset: float | Sequence[float] | None = None,
    ) -> None:
        means = np.array(mean, np.float64, ndmin=1)
        scales = np.array(scale, np.float64, ndmin=1)
        self.names = list(map(str, as_names(names)))
        if not self.names:
            self.names = [str(number) for number in range(max(len(means), len(scales)))]
        if not {len(means), len(scales)} <= {1, len(self.names)}:
            raise ValueError(
                f"Regress has {count_of(len(self.names), 'target')}, but got {count_of(len(means), 'mean')} and "
                f"{count_of(len(scales), 'scale')}. Give one for all, or one for each name."
            )
        self.mean = np.broadcast_to(means, len(self.names))
        self.scale = np.broadcast_to(scales, len(self.names))
        if offset is None:
            self.offset = np.where(np.abs(self.mean) > _FAR * self.scale, self.mean, 0.0)
        else:
            self.offset = np.broadcast_to(np.array(offset, np.float64), len(self.names))

    @property
    def options(self) -> dict[str, Any]:
        return {
            "mean": self.mean.tolist(),
            "scale": self.scale.tolist(),
            "names": self.names,
            "offset": self.offset.tolist(),
        }

    def restored(self, scores: np.ndarray) -> np.ndarray:
        if self.offset.any():
            return scores + self.offset
        return scores

    def fields(self, record: dict[str, Any]) -> list[str]:
        digits = 15 if self.offset.any() else 7
        return [f"{value:.{digits}g}" for value in np.ravel(record["value"])]

    def headings(self) -> list[str]:
        if len(self.names) == 1:
            return ["value"]
        return self.names
