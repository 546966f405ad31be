"""How much each n-gram counts in a text's vector. No optimizer changes these scales.

The square of a scale is a mix of two measures. For a linear model, that is the same as having both sets of features.

Evidence favours the n-grams that tell the labels apart, as the log-count ratios of naive Bayes do, but it is one number
for any number of classes. Alone it trusts chance counts, so it gets a smaller part as the labels get more uneven.
Rarity, a power of the inverse document frequency, needs no labels and keeps every n-gram in play.
"""

import numpy as np

from fnets.recipes._ngram.counting import Counts

_EVIDENCE = 0.4  # The part of the scale that comes from balanced labels. The rest is the inverse document frequency.
_RARITY_POWER = 2
_PRIOR = 4.0  # Texts' worth of the overall label shares, added to each n-gram's own, if the labels are balanced.
_LUCK = 0.75  # What is taken off each count of an n-gram with a label, and shared out among all labels.
_DISCOUNT = 0.75  # For each word after an n-gram's first.


def _imbalance(counts: Counts) -> float:
    """1 if all labels are equally common. It is about 25 if one of two has a fiftieth of the texts."""
    shares = counts.shares[counts.shares > 0]
    if len(shares):
        return float(shares @ shares / shares.sum() * np.mean(1 / shares))
    return 1.0


def _evidence(counts: Counts) -> np.ndarray:
    """The Kullback-Leibler divergence of each n-gram's labels from all texts'."""

    def divergence(ratio: np.ndarray) -> np.ndarray:
        return ratio * np.log(ratio) - ratio + 1

    total = counts.shares.sum() or 1.0
    size = len(counts.keys)
    prior = _PRIOR * _imbalance(counts)  # One text of a rare label says little.
    weight = 1 / (counts.texts + prior)
    absent = (prior + _LUCK * np.bincount(counts.ngram, minlength=size) / total) * weight
    share = counts.shares[counts.label]
    if_absent = divergence(absent)
    present = absent[counts.ngram] + (counts.together - _LUCK) / share * weight[counts.ngram]
    gains = share * (divergence(present) - if_absent[counts.ngram])
    return np.maximum(total * if_absent + np.bincount(counts.ngram, gains, minlength=size), 0)


def _relative_to_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values / max(np.average(values, weights=weights), 1e-6)


def scales_of(counts: Counts) -> np.ndarray:
    """A number for each n-gram. Words and characters are normalised apart, and each has a greatest of 255."""
    evidence = _evidence(counts)
    sizes = np.zeros(len(counts.keys))
    rarity = (np.log((1 + counts.examples) / (1 + counts.texts)) + 1) ** _RARITY_POWER
    part = _EVIDENCE / _imbalance(counts)  # Or the n-grams of a rare label's few texts would memorise them.
    for block in (counts.words > 0, counts.words == 0):
        if not block.any():
            continue
        relative_evidence = _relative_to_mean(evidence[block], counts.texts[block])
        relative_rarity = _relative_to_mean(rarity[block], counts.texts[block])
        size = np.sqrt(part * relative_evidence + (1 - part) * relative_rarity)
        size *= _DISCOUNT ** np.maximum(counts.words[block] - 1, 0)
        sizes[block] = size * (255 / size.max())
    return sizes
