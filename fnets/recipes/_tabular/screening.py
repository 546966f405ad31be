"""Finding the number columns that tell something of the targets, before the net is trained.

Among hundreds of idle columns a net learns the noise before it finds the few that count. Boosting does not, so a quick
round of it goes first: over single columns in a few bins, and then over products of two.
"""

import math
from typing import Any

import numpy as np

_MOST_CELLS = 2_000_000
_MOST_COLUMNS_IN_PAIRS = 2000
_MOST_TARGETS = 10
_BINS = 8
_ROUNDS = 100
_ROUNDS_OF_PAIRS = 8


def target_columns(targets: Any) -> np.ndarray | None:
    """Floats `[examples, targets]`, in which a class is a column. None for targets of another form."""
    if not isinstance(targets, np.ndarray) or targets.ndim > 2 or targets.dtype.kind not in "bif":
        return None
    if targets.ndim == 1 and targets.dtype.kind == "i":
        classes, counts = np.unique(targets, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_TARGETS]
        return targets[:, None] == classes[commonest][None]
    columns = targets.reshape(len(targets), -1)
    most_varied = np.argsort(-columns.std(0), kind="stable")[:_MOST_TARGETS]
    return columns[:, most_varied]


def _single_columns(ranks: np.ndarray, residuals: np.ndarray) -> set[int]:
    """The columns whose bins explain more than chance would. What they explain is taken out of `residuals`."""
    examples, columns = ranks.shape
    bins = np.minimum((ranks + 1) * (_BINS / 2), _BINS - 1).astype(np.intp) + np.arange(columns) * _BINS
    counts = np.bincount(bins.ravel(), minlength=columns * _BINS).clip(1)
    by_chance = _BINS + 3 + 3 * math.log(columns)
    found = set()
    for _ in range(_ROUNDS):
        sums = np.stack([np.bincount(bins.ravel(), own.repeat(columns), len(counts)) for own in residuals.T], 1)
        means = sums / counts[:, None]
        gains = (sums * means).reshape(columns, -1).sum(1)
        best = int(gains.argmax())
        is_telling = gains > by_chance * np.square(residuals).sum() / examples
        if not is_telling.any():
            break
        found.update(np.flatnonzero(is_telling).tolist())
        residuals -= means[bins[:, best]] / 2
    return found


def _pairs_of_columns(ranks: np.ndarray, residuals: np.ndarray) -> set[int]:
    """The columns of each pair whose product explains more than chance would."""
    examples, columns = ranks.shape
    signs = np.tanh(2 * (ranks - ranks.mean(0)))
    signs -= signs.mean(0)
    squares = np.square(signs).T @ np.square(signs) + 1e-6
    by_chance = 8 + 5 * math.log(columns)
    found = set()
    for _ in range(_ROUNDS_OF_PAIRS):
        products = ((signs * own[:, None]).T @ signs for own in residuals.T)  # Of each target with each pair.
        gains = np.triu(sum(map(np.square, products)) / squares, 1)
        first, second = np.unravel_index(gains.argmax(), gains.shape)
        if gains[first, second] <= by_chance * np.square(residuals).sum() / examples:
            break
        found |= {int(first), int(second)}
        product = signs[:, first] * signs[:, second]
        residuals -= np.outer(product, product @ residuals / (product @ product))
    return found


def relevance_of(ranks: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """float32 `[columns]`: 1 for each column that tells something of the targets, and 1/sqrt(columns) for the others.

    Args:
        ranks: `[examples, columns]`, from -1 to 1.
        targets: floats `[examples, targets]`.
    """
    columns = ranks.shape[1]
    rows = np.random.default_rng(0).permutation(len(ranks))[: max(_MOST_CELLS // columns, 1000)]
    ranks = ranks[rows]
    residuals = (targets[rows] - targets[rows].mean(0)).astype(np.float32)
    telling = _single_columns(ranks, residuals)
    if columns <= _MOST_COLUMNS_IN_PAIRS:
        telling |= _pairs_of_columns(ranks, residuals)
    relevance = np.full(columns, columns**-0.5, np.float32)
    relevance[sorted(telling)] = 1
    return relevance
