"""The input of ids that the user has made."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.cells import numbers_in, plain
from fnets.runtime.inputs.tokens import TokenInput, as_int32_ids
from fnets.runtime.messages import describe
from fnets.runtime.ragged import Ragged, offsets_of_sequences, token_counts


class Ids(TokenInput):
    """A list of ids that the user has made, which needs no tokenizer.

    Args:
        size: one more than the greatest id, where that is known.
        levels: how deeply the lists of one example are nested.
        max_length, reserved, cut: as for `Text`.
    """

    name = "ids"
    form = "ids"
    empty = ()

    @classmethod
    def parse(cls, cell: Any) -> Any:
        return plain(numbers_in(cell))

    def __init__(
        self,
        size: int | None = None,
        *,
        levels: int = 1,
        max_length: int | None = None,
        reserved: int = 0,
        cut: str = "right",
    ) -> None:
        super().__init__(max_length, reserved, cut)
        self.size = size
        self.levels = levels
        self._limit = math.inf if size is None else size + 1  # The embedding may take one more, as its padding_idx.

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        held_out: Sequence[Any] = (),
        vocab_size: int | None = None,
        module: Any = None,
        limits: Mapping[str, Any] | None = None,
    ) -> Self:
        """With the size that the module or `vocab_size` fixes, or else the least that holds every id."""
        fixed = getattr(module, "vocab_size", None)
        size = fixed or vocab_size
        if not size:
            filled = filter(len, itertools.chain(values, held_out))
            size = 1 + max(map(max, filled), default=0)
        ids = cls(size, **(limits or {}))
        ids._limit = size + 1 if fixed else size
        return ids

    @property
    def _levels(self) -> int:
        return self.levels

    @property
    def options(self) -> dict[str, Any]:
        return {"size": self.size, "levels": self.levels, **super().options}

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        # The reader gives an empty string for a missing cell of any kind.
        values = [self.empty if isinstance(value, str) and not value else value for value in values]
        if any(isinstance(value, str) for value in values):
            raise TypeError("This model was trained on ids and has no tokenizer, but got texts. Pass lists of ids.")
        return _flattened(values, self.levels, first)

    def check_examples(self, encoded: Ragged, origin: Callable[[int], str]) -> None:
        ids = encoded.values[: encoded.offsets[-1][-1]]
        bad = np.flatnonzero((ids < 0) | (ids >= self._limit))
        if len(bad):
            ends = np.cumsum(token_counts(encoded, np.arange(len(encoded))))
            example = int(ends.searchsorted(bad[0], "right"))
            if ids[bad[0]] < 0:
                remedy = "Ids start at 0"
            else:
                remedy = f"Train with a vocab_size of {ids.max() + 1} or more"
            raise ValueError(
                f"word id {ids[bad[0]]} in sequence {example}, at {origin(example)}, is outside the table of "
                f"{self.size} rows. {remedy}."
            )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))


def _flattened(sequences: list[Any], least_levels: int, first: int) -> Ragged:
    """Lists or arrays of ids, with a level for each depth of their nesting."""
    levels: list[np.ndarray] = []
    while True:
        for number, sequence in enumerate(sequences, first):
            if not _is_sequence(sequence) or isinstance(sequence, str | bytes):
                raise TypeError(
                    f"Sequence {number} is {describe(sequence)}, not a list or an array. Pass lists of ids."
                )
        levels.append(offsets_of_sequences(sequences))
        filled = [sequence for sequence in sequences if len(sequence)]
        if len(levels) >= least_levels and not (filled and _is_sequence(filled[0][0])):
            break
        sequences = list(itertools.chain.from_iterable(filled))
        first = 0  # Inner sequences are no examples, and count from 0.
    arrays = [np.asarray(sequence) for sequence in filled]
    for array in arrays:
        if array.ndim > 1 or array.dtype.kind not in "iu":
            raise TypeError(f"This model takes one whole number for each token, but got {describe(array)}. Pass ids.")
    ids = np.concatenate([np.zeros(0, np.int32), *map(as_int32_ids, arrays)])
    return Ragged.from_offsets(ids, *levels)
