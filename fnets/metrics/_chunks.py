"""Precision, recall and F1 of the chunks that tags mark."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import Ragged, expect_ragged
from fnets.metrics._base import Entries, Metric, ratio
from fnets.runtime import expect_count, parse_tag, suggest


class ChunkScores(NamedTuple):
    """How many chunks were predicted, how many the labels hold, and how many agree. A ratio over nothing is 0."""

    predicted: int
    expected: int
    correct: int

    @property
    def precision(self) -> float:
        """The share of the predicted chunks that are right, or 0 if there are none."""
        return ratio(self.correct, self.predicted, 0.0)

    @property
    def recall(self) -> float:
        """The share of the expected chunks that were found, or 0 if there are none."""
        return ratio(self.correct, self.expected, 0.0)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return ratio(2 * self.correct, self.predicted + self.expected, 0.0)


_SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}


class ChunkF1(Metric):
    """Precision, recall and F1 over chunks. A chunk is correct if its start, end and type all agree.

    B and S always start a chunk, and I and E do unless they continue one of their type. E and S end it.

    Args:
        types: the number of chunk types. With R roles, a tag is `type * R + role`, and `types * R` is outside.
        scheme: "IOB" (roles B, I), "IOE" (I, E), "IOBES" (B, I, E, S) or "plain" (I).
        excluded: types that are not counted.

    >>> metric = ChunkF1.from_tags(["O", "B-NP", "I-NP", "B-VP"])
    >>> metric.update([["B-NP", "B-NP", "B-VP"]], [["B-NP", "I-NP", "B-VP"]]).read()
    ChunkScores(predicted=3, expected=2, correct=1)
    """

    def __init__(self, types: int, scheme: str = "IOB", *, excluded: Iterable[int] = ()) -> None:
        if scheme not in _SCHEMES:
            raise ValueError(f"ChunkF1: unknown scheme {scheme!r}. Choose one of {', '.join(_SCHEMES)}.")
        kinds = range(expect_count(types, "ChunkF1", "'types' (for tag names, use ChunkF1.from_tags)"))
        tags = [(role, kind) for kind in kinds for role in _SCHEMES[scheme]]
        self._define([*tags, ("O", None)], excluded, ())

    @classmethod
    def from_tags(cls, names: Sequence[str], *, excluded: Iterable[str] = ()) -> Self:
        """A metric for named tags, which counts as the CoNLL script does: tag i is `names[i]`, such as "B-NP" or "O".

        "_" may stand for "-", and L, U and M for E, S and I. A name with no role, as "NN", is a chunk of one token.
        """
        metric = cls.__new__(cls)
        metric._define([parse_tag(str(name)) for name in names], excluded, tuple(names))
        return metric

    def _define(self, tags: Sequence[tuple[str, Any]], excluded: Iterable[Any], names: tuple[str, ...]) -> None:
        kinds = sorted({kind for _, kind in tags if kind is not None})
        excluded = {excluded} if isinstance(excluded, str) else set(excluded)
        unknown = excluded - set(kinds)
        if unknown:
            raise ValueError(f"ChunkF1: 'excluded' holds {unknown.pop()!r}, but the types are {kinds}.")
        self._types = [kind for kind in kinds if kind not in excluded]
        self._ids = {name: number for number, name in enumerate(names)}
        numbers = {kind: number for number, kind in enumerate(self._types)}
        self._kind = np.array([numbers.get(kind, -1) for _, kind in tags], np.int32)
        self._opens = np.array([role in "BS" for role, _ in tags])
        self._closes = np.array([role in "ES" for role, _ in tags])
        self._settings = (tuple(tags), tuple(self._types))
        self._totals = np.zeros((len(self._types), 3), np.int64)

    def _as_ids(self, tags: Any, argument: str) -> Ragged:
        if self._ids and isinstance(tags, list | tuple):
            for number, sequence in enumerate(tags):
                unknown = [name for name in sequence if name not in self._ids]
                if unknown:
                    raise ValueError(
                        f"ChunkF1: sequence {number} of {argument} holds the tag {unknown[0]!r}, which from_tags was "
                        f"not given. {suggest(str(unknown[0]), map(str, self._ids))}"
                    )
            tags = Ragged.from_sequences([[self._ids[name] for name in sequence] for sequence in tags], levels=1)
        if expect_ragged(tags, "ChunkF1", argument).row_shape:
            raise ValueError(f"ChunkF1: {argument} must hold one tag for each token, not scores. Take their argmax.")
        return tags

    def count(self, predicted: Any, labels: Any) -> Any:
        """`[examples, types, 3]`, the fields of `ChunkScores`, from two Raggeds of tags.

        A metric made by `from_tags` also takes lists of lists of names.
        """
        predicted = self._as_ids(predicted, "'predicted'")
        labels = self._as_ids(labels, "'labels'")
        entries = Entries("ChunkF1", predicted=predicted, labels=labels)
        xp = entries.xp
        sequence = entries.owners(predicted.offsets[-1:])
        token = xp.arange(sequence.shape[0], dtype=np.int32)
        running_max: Any = jax.lax.cummax if xp is jnp else np.maximum.accumulate

        def chunks(tags: Any) -> tuple[Any, Any]:
            """At each chunk's last token, its type, which is -1 elsewhere, and its first token."""
            entries.check_range(tags, len(self._kind), "tag", "tags")
            tags = xp.clip(tags.astype(np.int32), 0, len(self._kind) - 1)
            kind, opens, closes = (xp.asarray(table)[tags] for table in (self._kind, self._opens, self._closes))
            starts = opens | xp.roll(closes, 1) | (kind != xp.roll(kind, 1)) | (sequence != xp.roll(sequence, 1))
            starts = starts | (token == 0)
            first = running_max(xp.where(starts, token, 0))
            return xp.where(xp.roll(starts, -1), kind, -1), first

        (mine, my_start), (theirs, their_start) = map(chunks, entries.arrays)
        both = xp.where((mine == theirs) & (my_start == their_start), mine, -1)
        kinds = xp.arange(len(self._types), dtype=np.int32)[None, :, None]
        return entries.totals((xp.stack([mine, theirs, both], 1)[:, None] == kinds).astype(np.int32))

    def read(self) -> ChunkScores:
        """The scores so far, over all types."""
        return ChunkScores(*self._totals.sum(0).tolist())

    def by_type(self) -> dict[Any, ChunkScores]:
        """The scores so far of each type, by its number or name."""
        return {kind: ChunkScores(*row) for kind, row in zip(self._types, self._totals.tolist(), strict=True)}
