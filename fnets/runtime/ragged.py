"""The part of a Ragged that needs no JAX: values and offsets in NumPy, on the host."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np


class HostRagged:
    """A batch of sequences, stored end to end in NumPy: the part of a Ragged that needs no JAX.

    Once `fnets.Ragged` is imported, this class builds a Ragged, as `pathlib.Path` builds the class for the system.
    """

    __slots__ = ("_offsets", "_store")
    built_as: ClassVar[type["HostRagged"] | None] = None

    def __new__(cls, *_: Any, **__: Any) -> Any:
        if cls is HostRagged:
            return object.__new__(cls.built_as or cls)
        return object.__new__(cls)

    def __init__(self, values: Any, offsets: tuple[Any, ...] = ()) -> None:
        """Wrap the arrays as they are. Rows past the last offset are padding. Only the `from_*` methods validate."""
        if isinstance(values, list) or not len(offsets):
            raise TypeError("Build a Ragged with Ragged.from_sequences, Ragged.from_offsets or Ragged.from_padded.")
        self._store = values
        self._offsets = tuple(offsets)

    @classmethod
    def from_offsets(cls, values: Any, *offsets: Any) -> Self:
        """Build from flat `values[tokens, ...]` and the offsets of each level, outermost first."""
        levels = [np.asarray(level, np.int32) for level in offsets]
        check_levels(levels, len(values))
        return cls(with_spare_rows(values), (levels[0], *map(pad_offsets, levels[1:])))

    @property
    def values(self) -> Any:
        """All tokens end to end, `[capacity, ...]`. Rows from `offsets[-1][-1]` on are padding."""
        return self._store

    @property
    def offsets(self) -> tuple[Any, ...]:
        """One int32 array for each level of nesting, outermost first."""
        return self._offsets

    @property
    def lengths(self) -> Any:
        """The length of each sequence of the outermost level, int32 `[sequences]`."""
        return self.offsets[0][1:] - self.offsets[0][:-1]

    @property
    def levels(self) -> int:
        """The depth of nesting: 1 for sequences of tokens, 2 for sequences of those."""
        return len(self._offsets)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one token: `()` for ids, `(width,)` for vectors."""
        return tuple(self._store.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the tokens."""
        return self._store.dtype

    def to_list(self) -> list[Any]:
        """The real entries as nested Python lists."""
        entries = np.asarray(self.values)[: int(self.offsets[-1][-1])].tolist()
        for offsets in reversed(self.offsets):
            entries = [entries[start:end] for start, end in itertools.pairwise(np.asarray(offsets).tolist())]
        return entries

    def __len__(self) -> int:
        return self.offsets[0].shape[0] - 1

    def __getitem__(self, which: Any) -> Any:
        """`x[i]` is one sequence, and a slice or an array of positions gives a smaller batch."""
        if not isinstance(which, int | np.integer):
            values, offsets = select_sequences(self, np.arange(len(self))[which])
            return self.from_offsets(values, *offsets)
        position = range(len(self))[which]  # A negative index counts from the end, and one outside raises IndexError.
        values, offsets = select_sequences(self, np.array([position]))
        if self.levels == 1:
            return values
        return self.from_offsets(values, *offsets[1:])

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))


if TYPE_CHECKING:  # Users of `Tokenizer.encode` get the whole class, and their type checkers should know.
    from fnets._core import Ragged as Ragged
else:
    Ragged = HostRagged


def round_up(size: int, least: int = 8) -> int:
    """The next of four sizes for each doubling: 8, 10, 12, 14, 16, 20, 24 and so on."""
    size = max(int(size), least)
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def offsets_of(lengths: Any) -> Any:
    """[3, 0, 2] gives [0, 3, 3, 5], on the host if the lengths are there."""
    xp = lengths.__array_namespace__()
    return xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths, dtype=np.int32)])


def offsets_of_sequences(sequences: Iterable[Sized]) -> np.ndarray:
    """int32 `[sequences + 1]`: the offsets of these sequences when they lie end to end."""
    return offsets_of(np.array(list(map(len, sequences)), np.int32))


def pad_offsets(offsets: np.ndarray) -> np.ndarray:
    """An inner level's offsets, followed by as many empty sequences as round their number up."""
    sequences = len(offsets) - 1
    return np.pad(offsets, (0, round_up(sequences) - sequences), mode="edge")


def with_spare_rows(values: np.ndarray) -> np.ndarray:
    """The rows, followed by as many rows of zeros as round their number up."""
    rows = round_up(len(values))
    if rows == len(values):
        return values
    padded = np.zeros((rows, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def check_levels(levels: Sequence[np.ndarray], rows: int) -> None:
    """Refuse offsets that do not divide so many rows into nested sequences."""
    names = [f"Ragged.from_offsets: the offsets of level {level}" for level in range(len(levels))]
    check_offsets(levels[-1], rows, names[-1], "rows of values")
    for depth in range(len(levels) - 1):
        check_offsets(levels[depth], len(levels[depth + 1]) - 1, names[depth], "sequences in the next level")


def check_offsets(offsets: np.ndarray, entries: int, what: str, of: str) -> None:
    if len(offsets) == 0 or offsets[0] != 0:
        raise ValueError(
            f"{what} must start at 0, but got {offsets[:4].tolist()}. Lengths [2, 3] are offsets [0, 2, 5]."
        )
    falls = np.flatnonzero(np.diff(offsets) < 0)
    if falls.size:
        at = falls[0]
        raise ValueError(
            f"{what} fall from {offsets[at]} to {offsets[at + 1]} at position {at + 1}. "
            "Offsets are running totals of the lengths, so they never fall."
        )
    if offsets[-1] != entries:
        raise ValueError(
            f"{what} end at {offsets[-1]}, but there are {entries} {of}. The last offset must be that count."
        )


def is_ragged(x: object) -> bool:
    return isinstance(x, HostRagged)


def select_sequences(x: HostRagged, which: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """On the host: the values and offsets of these sequences, without padding."""
    levels = []
    for offsets in map(np.asarray, x.offsets):
        starts = offsets[which]
        lengths = (offsets[which + 1] - starts).astype(np.int32)
        levels.append(offsets_of(lengths))
        which = np.repeat(starts - levels[-1][:-1], lengths) + np.arange(levels[-1][-1])
    return np.asarray(x.values).take(which, axis=0), levels


def token_counts(x: HostRagged, which: np.ndarray) -> np.ndarray:
    """On the host: how many tokens each of these sequences holds, through all its levels."""
    starts = which
    ends = which + 1
    for offsets in x.offsets:
        starts = offsets[starts]
        ends = offsets[ends]
    return ends - starts


def map_scores(function: Callable[[Any], Any], scores: Any) -> Any:
    """`function` of each array and Ragged, in the same dicts, lists and tuples."""
    if isinstance(scores, Mapping):
        return {name: map_scores(function, part) for name, part in scores.items()}
    if not isinstance(scores, list | tuple):
        return function(scores)
    return container_like(scores, [map_scores(function, part) for part in scores])


def container_like(original: list[Any] | tuple[Any, ...], members: list[Any]) -> Any:
    """The members in a list, a tuple or a named tuple of the original's type."""
    is_named_tuple = hasattr(original, "_fields")
    if is_named_tuple:
        return type(original)(*members)
    return type(original)(members)
