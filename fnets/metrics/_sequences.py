"""Metrics of whole predicted sequences against the expected ones."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fnets._core import describe, is_ragged, is_traced
from fnets.metrics._base import Metric, ratio

Tokens = Sequence[Hashable]

_ORDERS = 4


def _pairs(who: str, predicted: Any, expected: Any) -> list[tuple[Tokens, Tokens]]:
    def sequences(given: Any, argument: str) -> list[Tokens]:
        if is_ragged(given):
            if is_traced(given):
                raise TypeError(f"{who} counts on the host, so it cannot run under jit. Return the tokens from there.")
            if given.levels > 1 or given.row_shape:
                raise ValueError(
                    f"{who}: '{argument}' must have one level of ids, but is {given!r}. Take the best one."
                )
            return given.to_list()
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"{who}: '{argument}' must be a list of sequences, but got {describe(given)}. Pass [one].")
        return [
            one.split() if isinstance(one, str) else one.tolist() if hasattr(one, "tolist") else list(one)
            for one in given
        ]

    ours, theirs = sequences(predicted, "predicted"), sequences(expected, "expected")
    if len(ours) != len(theirs):
        raise ValueError(f"{who}: {len(ours)} sequences are predicted, but {len(theirs)} expected. Give one for each.")
    return list(zip(ours, theirs, strict=True))


def _edits(ours: Tokens, theirs: Tokens) -> int:
    """Levenshtein's table, a row at a time. Insertions along a row are a running minimum."""
    numbers = {token: number for number, token in enumerate(theirs)}
    wanted, steps = np.array([numbers[token] for token in theirs]), np.arange(len(theirs) + 1)
    row = steps
    for done, token in enumerate(ours, 1):
        row = np.concatenate([[done], np.minimum(row[1:] + 1, row[:-1] + (wanted != numbers.get(token, -1)))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


class EditDistance(Metric):
    """The insertions, deletions and substitutions for each expected token: the word or character error rate.

    >>> EditDistance().update(["the cat sat", "a b"], ["the dog sat down", "a b c d"]).read()
    0.5
    """

    def __init__(self) -> None:
        self._totals = np.zeros(2, np.int64)

    def count(self, predicted: Any, expected: Any) -> np.ndarray:
        """`[examples, 2]`: the edits and the expected tokens.

        Each argument is a Ragged of ids, or a list of lists of tokens or of strings, which are split at white space.
        """
        pairs = _pairs("EditDistance", predicted, expected)
        return np.array([(_edits(*pair), len(pair[1])) for pair in pairs], np.int64).reshape(-1, 2)

    def read(self) -> float:
        """The rate so far, which can exceed 1; NaN until a token has been expected."""
        return ratio(*self._totals)


def _ngrams(tokens: Tokens, order: int) -> collections.Counter[tuple[Hashable, ...]]:
    return collections.Counter(zip(*(tokens[shift:] for shift in range(order)), strict=False))


class BLEU(Metric):
    """Corpus BLEU from 0 to 100, on the tokens as they are given and with one reference each.

    It is sacreBLEU's with `tokenize="none"`: four orders of n-grams, a brevity penalty, and exponential smoothing.

    >>> round(BLEU().update(["the cat sat on a mat"], ["the cat sat on the mat"]).read(), 1)
    53.7
    """

    def __init__(self) -> None:
        self._totals = np.zeros((_ORDERS + 1, 2), np.int64)

    def count(self, predicted: Any, expected: Any) -> np.ndarray:
        """`[examples, 5, 2]`: the right and all n-grams of each order, then the two lengths. See `EditDistance`."""

        def counts(ours: Tokens, theirs: Tokens) -> list[tuple[int, int]]:
            orders = ((_ngrams(ours, order), _ngrams(theirs, order)) for order in range(1, _ORDERS + 1))
            return [*(((found & wanted).total(), found.total()) for found, wanted in orders), (len(ours), len(theirs))]

        return np.array([counts(*pair) for pair in _pairs("BLEU", predicted, expected)], np.int64).reshape(
            -1, _ORDERS + 1, 2
        )

    def read(self) -> float:
        """The score so far; 0 until some token is right and some prediction has four tokens."""
        (right, total), (ours, theirs) = self._totals[:-1].T, self._totals[-1]
        if not right.any() or not total.all():
            return 0.0
        precisions = np.where(right > 0, right, 0.5 ** np.cumsum(right == 0)) / total
        return float(100 * np.exp(min(1 - theirs / ours, 0) + np.log(precisions).mean()))
