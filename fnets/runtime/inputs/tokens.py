"""What the inputs that give ids share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.cells import is_list, is_missing
from fnets.runtime.inputs.base import Input
from fnets.runtime.inputs.marks import IS_CUT, mark
from fnets.runtime.limits import MAX_LENGTH
from fnets.runtime.messages import show, warn_the_caller
from fnets.runtime.ragged import Ragged, offsets_of, token_counts
from fnets.runtime.tokenizing import TOKENIZER_FILE, Tokenizer, check_texts

_PROBE_LENGTHS = ([5, 0, 11, 1], [1, 1])  # The second is for a module that refuses the first.


class TokenInput(Input):
    """An input that gives a Ragged of ids, and may cut long sequences."""

    default_name = "ids"
    paired = False
    empty: ClassVar[Sequence[Any]] = ""  # What a missing value counts as.

    def __init__(self, max_length: int | None, reserved: int, cut: str) -> None:
        if cut not in ("right", "left"):
            raise ValueError(f"cut must be 'right' or 'left', but got {show(cut)}.")
        self.max_length = max_length
        self.reserved = reserved
        self.cut = cut

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        raise NotImplementedError

    def _without_gaps(self, values: Iterable[Any]) -> Iterable[Any]:
        """With `empty` for each missing value."""
        filled = (self.empty if is_missing(value) else value for value in values)
        if type(values) is list:
            return list(filled)
        return filled

    def _given_ids(self, ids: Ragged) -> Ragged:
        return as_ids(ids)

    @property
    def _levels(self) -> int:
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "reserved": self.reserved, "cut": self.cut}

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        """int32 ids. A Ragged is taken to be ids already."""
        if isinstance(values, Ragged):
            ids = self._given_ids(values)
        else:
            check_texts(values)
            ids = self._ids_of(self._without_gaps(values), first)
        _check_lengths(ids, first)
        if self.max_length is None or self.paired:
            return ids
        return self._within(ids, self.max_length - self.reserved, first)

    def _within(self, ids: Ragged, room: int, first: int) -> Ragged:
        """Warn of texts that are too long, and cut them, so that their ends take no room in a batch."""
        lengths = token_counts(ids, np.arange(len(ids)))
        long = np.flatnonzero(lengths > room)
        if not len(long):
            return ids
        finding = (
            f"{len(long):,} of {len(ids):,} texts have more than the {self.max_length} tokens that the encoder reads "
            f"at once, first text {first + long[0]} (from 0)"
        )
        if ids.levels > 1:
            warn_the_caller(f"{finding}. Each is read in separate windows.")
            return ids
        end = "start" if self.cut == "right" else "end"
        mark(IS_CUT, long, f"{finding}. Only so many are read, from the {end}.")
        return self.cut_to(ids, np.minimum(lengths, room))

    def cut_to(self, ids: Ragged, kept: np.ndarray) -> Ragged:
        """The ids, with text i cut to `kept[i]` tokens."""
        lengths = np.diff(ids.offsets[0])
        skipped = lengths - kept if self.cut == "left" else np.zeros_like(kept)
        runs = np.stack([skipped, kept, lengths - skipped - kept], 1)
        is_kept = np.repeat(np.tile([False, True, False], len(ids)), runs.ravel())
        return Ragged.from_offsets(ids.values[: len(is_kept)][is_kept], offsets_of(kept))

    def is_blank(self, encoded: Ragged) -> bool:
        return not encoded.offsets[-1][-1]

    def probes(self) -> list[Ragged]:
        """Synthetic ids. They go into the file, so they must owe nothing to the training texts."""
        found = []
        for lengths in _PROBE_LENGTHS:
            offsets = [offsets_of(np.array(lengths))]
            for _ in range(1, self._levels):
                offsets.append(offsets_of(1 + np.arange(offsets[-1][-1]) % 3))
            uniform = np.random.default_rng(0).random(offsets[-1][-1])
            ids = (self.size or 2) ** uniform - 0.5  # Low ids are frequent.
            found.append(Ragged(ids.astype(np.int32), tuple(offsets)))
        return found


class StoresTokenizer(Input):
    """An input whose constructor takes a tokenizer first. An artifact keeps the tokenizer as a file."""

    tokenizer: Tokenizer

    @property
    def files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self.tokenizer.to_json().encode()}

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return from_known_keys(cls, options, Tokenizer.from_json(files[TOKENIZER_FILE].decode()))


def _check_lengths(ids: Ragged, first: int) -> None:
    if len(ids.values) <= MAX_LENGTH:
        return
    lengths = token_counts(ids, np.arange(len(ids)))
    if lengths.max() > MAX_LENGTH:
        raise ValueError(
            f"Text {first + lengths.argmax()} has {lengths.max():,} tokens, and the limit is {MAX_LENGTH:,}. Cut it, "
            "or split it into parts."
        )


def as_ids(x: Ragged) -> Ragged:
    values = np.asarray(x.values)
    offsets = tuple(map(np.asarray, x.offsets))
    if values.dtype == np.int32 and values.ndim == 1:
        return Ragged(values, offsets)
    if values.ndim > 1 or (offsets[-1][-1] and values.dtype.kind not in "iu"):
        raise TypeError(f"This model takes one whole number for each token, but got {x!r}. Pass ids.")
    return Ragged(as_int32_ids(values[: offsets[-1][-1]]), offsets)


def as_int32_ids(ids: np.ndarray) -> np.ndarray:
    narrow = ids.astype(np.int32)
    if (narrow != ids).any():
        raise ValueError(f"The ids hold {ids[narrow != ids][0]}, which does not fit int32. Renumber them.")
    return narrow


def is_words(text: Any) -> bool:
    return is_list(text) and all(isinstance(word, str) for word in text)
