"""Streaming metrics: `update` with each batch, `read` at any time, `reset` for the next pass.

A metric holds only totals, so `merge` gives what one metric over all the batches gives. `update(...)` is
`add(count(...))`, and `count` is a pure function with an entry for each example. It runs under `jit` and export, and
can be the `aux` of `backward` and `parallel_do`. On concrete arrays it uses NumPy, so a new shape compiles nothing.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Ragged,
    aligned,
    as_numbers,
    describe,
    expect_count,
    expect_integers,
    expect_ragged,
    is_float,
    is_traced,
    owners,
    per_row,
    refuse,
    suggest,
    sum_dtype,
)

__all__ = ["AUC", "Accuracy", "ChunkF1", "ChunkScores", "Mean"]


class _Entries:
    """The arguments of a count as flat arrays of one kind, NumPy's or JAX's, and the example that owns each row."""

    def __init__(self, who: str, **arguments: Any) -> None:
        self.who = who
        self.xp: Any = jnp if is_traced(arguments) else np
        given = {f"'{name}'": x for name, x in arguments.items()}
        self.like = next((x for x in given.values() if isinstance(x, Ragged)), None)
        if self.like is None:
            self.arrays = [self.xp.asarray(as_numbers(x, f"{who}: {name}")) for name, x in given.items()]
            if len({array.shape[:1] for array in self.arrays}) > 1 or not self.arrays[0].ndim:
                found = " and ".join(f"{name} is {describe(x)}" for name, x in zip(given, self.arrays, strict=True))
                raise ValueError(f"{who} needs one entry for each example on the first axis, but {found}.")
            self.examples = self.arrays[0].shape[0]
            self.owner = self.xp.arange(self.examples, dtype=np.int32)
        else:
            self.arrays = [self.xp.asarray(aligned(x, self.like, who, name).values) for name, x in given.items()]
            self.examples = self.like.offsets[0].shape[0] - 1
            self.owner = self.owners(self.like.offsets)
        self.real = self.owner < self.examples

    def owners(self, levels: tuple[Any, ...]) -> Any:
        """For each row, its sequence in the outermost of these levels."""
        bounds, rows = self.xp.asarray(levels[0]), self.arrays[0].shape[0]
        for offsets in levels[1:]:
            bounds = self.xp.asarray(offsets)[bounds]
        return owners(bounds, rows) if self.xp is jnp else np.searchsorted(bounds[1:], np.arange(rows), "right")

    def check_range(self, labels: Any, count: int, noun: str, of: str) -> None:
        expect_integers(labels, self.who, f"the {noun}s")
        bad, each = ((labels < 0) | (labels >= count)) & per_row(self.real, labels), math.prod(labels.shape[1:])
        refuse(
            bad.reshape(-1),
            f"{self.who}: {noun} {{value}} of example {{sequence}} is outside the {count} {of}, 0 to {count - 1}. "
            f"Correct the {noun}.",
            lambda at: {"value": labels.reshape(-1)[at], "sequence": self.owner[at // each]},
        )

    def totals(self, rows: Any) -> Any:
        """The sum of each example's rows."""
        if self.xp is jnp:
            return jax.ops.segment_sum(rows, self.owner, self.examples)
        totals = np.zeros((self.examples, *rows.shape[1:]), rows.dtype)
        np.add.at(totals, self.owner[self.real], rows[self.real])
        return totals

    def pair_totals(self, first: Any, second: Any) -> Any:
        """`[examples, 2]`: the sum of all of each example's entries in either array."""
        axes = tuple(range(1, first.ndim))
        return self.totals(self.xp.stack([part.sum(axes, dtype=first.dtype) for part in (first, second)], 1))


class _Metric:
    _totals: np.ndarray
    _settings: tuple[Any, ...] = ()

    def count(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def update(self, *arguments: Any, **keywords: Any) -> Self:
        """Take in a batch. The arguments are those of `count`."""
        return self.add(self.count(*arguments, **keywords))

    def add(self, counts: Any) -> Self:
        """Take in what `count` returned. Further leading axes, such as one of devices, are summed too."""
        counts, shape = self._concrete(counts), self._totals.shape
        if counts.shape[-len(shape) :] != shape:
            raise ValueError(f"{type(self).__name__}.add takes the result of count, but got {describe(counts)}.")
        self._totals = self._totals + counts.sum(tuple(range(counts.ndim - len(shape))), dtype=self._totals.dtype)
        return self

    def merge(self, other: Self) -> Self:
        """Take in everything that another metric of the same kind and settings has seen."""
        if type(other) is not type(self) or other._settings != self._settings:
            raise ValueError(f"{type(self).__name__}.merge needs a metric of the same kind and settings as its own.")
        self._totals = self._totals + other._totals
        return self

    def reset(self) -> None:
        """Forget everything."""
        self._totals = np.zeros_like(self._totals)

    def _concrete(self, counts: Any) -> np.ndarray:
        if is_traced(counts):
            raise TypeError(
                f"{type(self).__name__} keeps its totals on the host, so it cannot be updated under jit. "
                "Return metric.count(...) from the function, and pass that to metric.add outside."
            )
        if isinstance(counts, Ragged):
            return np.asarray(counts.values)[: int(counts.offsets[-1][-1])]
        return np.asarray(counts)


def _ratio(part: Any, whole: Any, empty: float = math.nan) -> float:
    return float(part / whole) if whole else empty


class Mean(_Metric):
    """The weighted mean of every entry seen, added up in float64.

    >>> Mean().update([1.0, 3.0]).update([6.0], weights=[2.0]).read()
    4.0
    """

    def __init__(self) -> None:
        self._totals = np.zeros(2, np.float64)

    def count(self, values: Any, weights: Any = None) -> Any:
        """`[examples, 2]`, the weighted sum and the weight, from `values[examples, ...]` or a Ragged.

        `weights` has the leading axes of `values`. An entry of weight zero is left out, even if it is NaN.
        """
        entries = _Entries("Mean", values=values, **({} if weights is None else {"weights": weights}))
        xp, values = entries.xp, entries.arrays[0]
        dtype = np.float64 if xp is np else sum_dtype(values.dtype) if is_float(values) else np.float32
        weights = xp.ones(values.shape, dtype) if weights is None else entries.arrays[1].astype(dtype)
        if weights.shape != values.shape[: weights.ndim]:
            raise ValueError(f"Mean: 'weights' must have the leading axes of {values.shape}, but has {weights.shape}.")
        weights = xp.broadcast_to(per_row(weights, values), values.shape)
        return entries.pair_totals(xp.where(weights != 0, values.astype(dtype), 0) * weights, weights)

    def read(self) -> float:
        """The mean so far; NaN before any entry."""
        return _ratio(*self._totals)


class Accuracy(_Metric):
    """The share of examples, or of a Ragged's tokens, whose label is among the `k` best scores.

    Of equal scores the earlier class ranks higher, as with `argmax`.

    >>> Accuracy().update([[0.1, 0.9], [0.8, 0.2]], [1, 1]).read()
    0.5
    """

    def __init__(self, k: int = 1) -> None:
        self._k = expect_count(k, "Accuracy", "'k'")
        self._settings, self._totals = (k,), np.zeros(2, np.int64)

    def count(self, scores: Any, labels: Any) -> Any:
        """`[examples, 2]`, the right entries and all entries, from `scores[..., classes]` and `labels[...]`.

        With `k=1`, the scores may be predicted labels instead.
        """
        entries = _Entries("Accuracy", scores=scores, labels=labels)
        xp, (scores, labels) = entries.xp, entries.arrays
        if scores.shape == labels.shape and not is_float(scores) and self._k == 1:
            expect_integers(labels, "Accuracy", "the labels")
            right = scores.astype(np.int32) == labels.astype(np.int32)
        elif scores.shape[:-1] == labels.shape:
            entries.check_range(labels, scores.shape[-1], "label", "classes")
            classes = xp.arange(scores.shape[-1], dtype=np.int32).reshape((1,) * labels.ndim + (-1,))
            label = labels.astype(np.int32)[..., None]
            own = xp.take_along_axis(scores, xp.clip(label, 0, scores.shape[-1] - 1), -1)
            ahead = ~(scores <= own) | ((scores == own) & (classes < label))
            right = (ahead.sum(-1) < self._k) & ((classes == label) & (own == own)).any(-1)
        else:
            raise ValueError(
                f"Accuracy: 'scores' must be [..., classes] and 'labels' [...], but their shapes are {scores.shape} "
                f"and {labels.shape}. Give a score for each class and one integer for each entry."
            )
        return entries.pair_totals(right.astype(np.int32), xp.ones(right.shape, np.int32))

    def read(self) -> float:
        """The accuracy so far; NaN before any entry."""
        return _ratio(*self._totals)


class AUC(_Metric):
    """The area under the ROC curve: the share of pairs in which the positive outscores the negative.

    As in Fluid, a probability falls in bin `floor(p * thresholds)`, and a pair within one bin counts a half.

    >>> AUC().update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]).read()
    0.75
    """

    def __init__(self, thresholds: int = 4095) -> None:
        self._thresholds = expect_count(thresholds, "AUC", "'thresholds'")
        self._settings, self._totals = (thresholds,), np.zeros((thresholds + 1, 2), np.int64)

    def count(self, probabilities: Any, labels: Any) -> Any:
        """`2 * bin + label` in the form of the labels, which are 0 or 1.

        `probabilities` are those of class 1, or `[..., 2]` for both classes.
        """
        entries = _Entries("AUC", probabilities=probabilities, labels=labels)
        xp, (scores, labels) = entries.xp, entries.arrays
        if scores.shape not in (labels.shape, (*labels.shape, 2)):
            raise ValueError(
                f"AUC: 'probabilities' must be {labels.shape} like the labels, or have a last axis of 2 classes, but "
                f"are {scores.shape}. Give the probability of class 1."
            )
        scores = (scores if scores.shape == labels.shape else scores[..., 1]).astype(np.float32)
        labels = labels.astype(np.int32) if labels.dtype == bool else labels
        entries.check_range(labels, 2, "label", "classes")
        valid = (scores >= 0) & (scores <= 1) & (labels >= 0) & (labels <= 1)
        refuse(
            ~valid.all(tuple(range(1, valid.ndim))) & entries.real,
            "AUC: a probability of example {sequence} is not between 0 and 1. Pass logits through a softmax first.",
            lambda at: {"sequence": entries.owner[at]},
        )
        bins = (xp.where(valid, scores, 0) * np.float32(self._thresholds)).astype(np.int32)
        cells = xp.where(valid, 2 * bins + labels.astype(np.int32), -1)
        return cells if entries.like is None else Ragged(cells, entries.like.offsets)

    def add(self, counts: Any) -> Self:
        """Take in what `count` returned."""
        cells = self._concrete(counts).reshape(-1)
        if is_float(cells) or ((cells < 0) | (cells >= self._totals.size)).any():
            raise ValueError("AUC.add takes the result of count, on probabilities from 0 to 1 and labels 0 and 1.")
        self._totals = self._totals + np.bincount(cells, minlength=self._totals.size).reshape(-1, 2)
        return self

    def read(self) -> float:
        """The area so far; NaN until both classes have been seen."""
        negative, positive = self._totals.T.astype(np.float64)
        return _ratio(positive @ (np.cumsum(negative) - negative / 2), positive.sum() * negative.sum())


PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.DOTALL)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}


class ParsedTag(NamedTuple):
    role: str  # Begins a span, is Inside one, Ends one, is a Single word's, or is Outside.
    kind: str | None


OUTSIDE = ParsedTag("O", None)  # Also what lies beyond either end of a sentence.


def parse_tag(name: str) -> ParsedTag:
    """A name with no role in front, such as "NN", is a span of one word."""
    if match := PREFIXED.fullmatch(name):
        return ParsedTag(_SYNONYMS.get(match[1], match[1]), match[2] or "")
    return OUTSIDE if name == "O" else ParsedTag("S", name)


class ChunkScores(NamedTuple):
    """How many chunks were predicted, how many the labels hold, and how many agree. A ratio over nothing is 0."""

    predicted: int
    expected: int
    correct: int

    @property
    def precision(self) -> float:
        return _ratio(self.correct, self.predicted, 0.0)

    @property
    def recall(self) -> float:
        return _ratio(self.correct, self.expected, 0.0)

    @property
    def f1(self) -> float:
        return _ratio(2 * self.correct, self.predicted + self.expected, 0.0)


_SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}


class ChunkF1(_Metric):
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
        self._define([*((role, kind) for kind in kinds for role in _SCHEMES[scheme]), ("O", None)], excluded, ())

    @classmethod
    def from_tags(cls, names: Sequence[str], *, excluded: Iterable[str] = ()) -> Self:
        """For tags with names, counted as the CoNLL script does: tag i is `names[i]`, such as "B-NP", "I-NP" or "O".

        "_" may stand for "-", and L, U and M for E, S and I. A name with no role, as "NN", is a chunk of one token.
        """
        metric = cls.__new__(cls)
        metric._define([parse_tag(str(name)) for name in names], excluded, tuple(names))
        return metric

    def _define(self, tags: Sequence[tuple[str, Any]], excluded: Iterable[Any], names: tuple[str, ...]) -> None:
        kinds = sorted({kind for _, kind in tags if kind is not None})
        excluded = {excluded} if isinstance(excluded, str) else set(excluded)
        if unknown := excluded - set(kinds):
            raise ValueError(f"ChunkF1: 'excluded' holds {unknown.pop()!r}, but the types are {kinds}.")
        self._types = [kind for kind in kinds if kind not in excluded]
        self._ids = {name: number for number, name in enumerate(names)}
        self._kind = np.array([self._types.index(k) if k in self._types else -1 for _, k in tags], np.int32)
        self._opens, self._closes = (np.array([role in roles for role, _ in tags]) for roles in ("BS", "ES"))
        self._settings, self._totals = (tuple(tags), tuple(self._types)), np.zeros((len(self._types), 3), np.int64)

    def _as_ids(self, tags: Any, argument: str) -> Ragged:
        if self._ids and isinstance(tags, list | tuple):
            for number, sequence in enumerate(tags):
                if unknown := [name for name in sequence if name not in self._ids]:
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
        predicted, labels = self._as_ids(predicted, "'predicted'"), self._as_ids(labels, "'labels'")
        entries = _Entries("ChunkF1", predicted=predicted, labels=labels)
        xp, sequence = entries.xp, entries.owners(predicted.offsets[-1:])
        token = xp.arange(sequence.shape[0], dtype=np.int32)

        def chunks(tags: Any) -> tuple[Any, Any]:
            """At each chunk's last token, its type, which is -1 elsewhere, and its first token."""
            entries.check_range(tags, len(self._kind), "tag", "tags")
            tags = xp.clip(tags.astype(np.int32), 0, len(self._kind) - 1)
            kind, opens, closes = (xp.asarray(table)[tags] for table in (self._kind, self._opens, self._closes))
            starts = opens | xp.roll(closes, 1) | (kind != xp.roll(kind, 1)) | (sequence != xp.roll(sequence, 1))
            starts = starts | (token == 0)
            first = (jax.lax.cummax if xp is jnp else np.maximum.accumulate)(xp.where(starts, token, 0))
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
