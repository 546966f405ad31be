"""Taking in whole predicted sequences and the expected ones, and counting the edits between them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from fnets._core import is_traced
from fnets.metrics._base import Metric, ratio
from fnets.runtime import describe, is_ragged, show

Tokens = Sequence[Hashable]


def is_ordered(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, Mapping | Set) and not hasattr(x, "columns")


def _tokens(sequence: Any, place: str) -> Tokens:
    if isinstance(sequence, str):
        return sequence.split()
    if hasattr(sequence, "tolist"):
        sequence = sequence.tolist()
    if not is_ordered(sequence):
        raise TypeError(
            f"{place} is {describe(sequence)}. Give a string or a list of tokens for each example, and '' for none."
        )
    tokens = list(sequence)
    for token in tokens:
        if not isinstance(token, Hashable) or (isinstance(token, str) and len(token.split()) > 1):
            raise ValueError(
                f"{place} holds {show(token)}, which is not one token. Give a single sequence for each example: a "
                "string, or a flat list of ids or of tokens without inner spaces."
            )
    return tokens


def _sequences(given: Any, what: str, who: str) -> list[Tokens]:
    if is_ragged(given):
        if is_traced(given):
            raise TypeError(f"{who} counts on the host, so it cannot run under jit. Return the tokens from there.")
        if given.levels > 1 or given.row_shape:
            raise ValueError(f"{who}: '{what}' must have one level of ids, but is {given!r}. Take the best one.")
        return given.to_list()
    if isinstance(given, str) or not is_ordered(given):
        raise TypeError(
            f"{who}: '{what}' must be a list of sequences, but got {describe(given)}. List them in the order of the "
            "examples, even if there is only one."
        )
    return [_tokens(one, f"{who}: sequence {number} of '{what}'") for number, one in enumerate(given)]


def _first_token(sequences: list[Tokens]) -> Tokens:
    """A list that holds the first token of the sequences, or no token if all are empty."""
    for tokens in sequences:
        if tokens:
            return tokens[:1]
    return []


def token_pairs(who: str, predicted: Any, labels: Any) -> list[tuple[Tokens, Tokens]]:
    ours = _sequences(predicted, "predicted", who)
    theirs = _sequences(labels, "labels", who)
    if len(ours) != len(theirs):
        raise ValueError(f"{who}: {len(ours)} sequences are predicted, but {len(theirs)} expected. Give one for each.")
    firsts = [*_first_token(ours), *_first_token(theirs)]
    if len({isinstance(token, str) for token in firsts}) > 1:
        raise TypeError(
            f"{who}: 'predicted' has tokens such as {show(firsts[0])}, but 'labels' such as {show(firsts[1])}, so "
            "none could match. Give both as ids, or both as text."
        )
    return list(zip(ours, theirs, strict=True))


def _edits(ours: Tokens, theirs: Tokens) -> int:
    """Levenshtein's table, a row at a time. Insertions along a row are a running minimum."""
    numbers = {token: number for number, token in enumerate(theirs)}
    wanted = np.array([numbers[token] for token in theirs])
    steps = np.arange(len(theirs) + 1)
    row = steps
    for done, token in enumerate(ours, 1):
        row = np.concatenate([[done], np.minimum(row[1:] + 1, row[:-1] + (wanted != numbers.get(token, -1)))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


class EditDistance(Metric):
    """The word or character error rate: insertions, deletions and substitutions, over the expected tokens.

    Strings are split at white space, which gives the word error rate. For the character error rate, pass `list(text)`.

    >>> EditDistance().update(["the cat sat", "a b"], ["the dog sat down", "a b c d"]).read()
    0.5
    >>> EditDistance().update([list("a cat")], [list("a cut")]).read()
    0.2
    """

    def __init__(self) -> None:
        self._totals = np.zeros(2, np.int64)

    def count(self, predicted: Any, labels: Any) -> np.ndarray:
        """`[examples, 2]`: the edits and the expected tokens.

        Each argument is a Ragged of ids, or a list of lists of tokens or of strings, which are split at white space.
        """
        pairs = token_pairs("EditDistance", predicted, labels)
        return np.array([(_edits(*pair), len(pair[1])) for pair in pairs], np.int64).reshape(-1, 2)

    def read(self) -> float:
        """The rate so far, which can exceed 1; NaN until a token has been expected."""
        return ratio(*self._totals)
