"""Labels as a dict from each name to its probability: soft labels, and spaCy's `cats`."""

import itertools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fnets._tables import key_of
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import LabelForm, annotation_in, as_names, is_blank, show, spelling_key

_ROUNDING = 0.05  # How far from 1 the shares of labels that exclude each other may add up to.


def are_shares(value: Any) -> bool:
    """Arrow gives None for a label that only other rows mention."""

    def is_share(x: Any) -> bool:
        return x is None or (isinstance(x, numbers.Real | np.bool_) and 0 <= float(x) <= 1)

    return isinstance(value, Mapping) and bool(value) and all(map(is_share, value.values()))


def with_shares(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """Shares of 0 and 1 alone give plain labels. One label is then given as one, so that such a file is classified."""
    is_column_of_cats = "cats" in map(key_of, reading.names_of(reading.choice.labels))
    for example in examples:
        if is_blank(example.label):
            example.label = None
            yield example
            continue
        given = annotation_in(example.label)
        if not are_shares(given):
            raise ValueError(
                f"The label in {reading.place(example.position)} is {show(example.label, 60)}. Give a string, a "
                "list of strings or, in every row, a dict from each label to a number from 0 to 1."
            )
        shares = {str(name): float(share) for name, share in given.items() if share}
        if is_column_of_cats or example.judged is not None:
            example.judged = [str(name) for name, share in given.items() if share is not None]
        names = list(shares)
        example.label = names[0] if len(names) == 1 else names
        if any(share != 1 for share in shares.values()):
            example.shares = list(shares.values())
        yield example


def settle_soft_labels(
    labels: list[Any], shares: Mapping[int, list[float]], form: LabelForm | None, place: Callable[[int], str]
) -> tuple[list[Any], dict[int, dict[str, float]]]:
    """The labels that reports count, and by row each soft label as a dict.

    If every example's shares add up to 1, the labels exclude each other, and the likeliest counts. Otherwise each label
    counts from one half up. If only a few do not add up to 1, they may be mistakes, so the task must be named.
    """
    soft = {row: dict(zip(as_names(labels[row]), own, strict=True)) for row, own in shares.items()}
    totals: list[float] = [len(as_names(label)) for label in labels]
    for row, own_shares in shares.items():
        totals[row] = sum(own_shares)
    odd = next((row for row, total in enumerate(totals) if abs(total - 1) > _ROUNDING), None)
    are_mostly_whole = 2 * sum(abs(totals[row] - 1) <= _ROUNDING for row in shares) > len(shares)
    if odd is not None and (form == "one" or (form is None and are_mostly_whole)):
        raise ValueError(
            f"The shares of the labels in {place(odd)} add up to {totals[odd]:.3g}. Make them add up to 1 or, if "
            "several labels may apply, give task='multilabel' (--task multilabel)."
        )
    labels = list(labels)
    for row, own in soft.items():
        if odd is None and form in (None, "one"):
            labels[row] = max(sorted(own), key=own.__getitem__)
            soft[row] = {name: share / totals[row] for name, share in own.items()}
        else:
            labels[row] = [name for name, share in own.items() if share >= 0.5]
    return labels, soft


def with_open_labels(
    labels: list[list[str]],
    soft_labels: dict[int, dict[str, float]],
    judged: Mapping[int, Collection[str]],
    place: Callable[[int], str],
) -> dict[int, dict[str, float]]:
    """The soft labels, with NaN for each label that an example's `cats` lack. For spaCy, such a label is not known."""
    known = itertools.chain.from_iterable([*labels, *soft_labels.values()])
    by_key = {spelling_key(name): name for name in known}
    soft_labels = dict(soft_labels)
    never_denied = set(by_key.values())
    has_open_labels = False
    for row, names in judged.items():
        keys = set(map(spelling_key, names))
        shares = soft_labels.get(row) or dict.fromkeys(labels[row], 1.0)
        open_labels = [name for key, name in by_key.items() if key not in keys]
        never_denied &= {*open_labels, *labels[row]}
        if open_labels:
            soft_labels[row] = shares | dict.fromkeys(open_labels, math.nan)
            has_open_labels = True
    if has_open_labels and never_denied == set(by_key.values()):
        raise ValueError(
            f"The 'cats' from {place(0)} on never say that a label does not apply, and one that they lack is not "
            "known. Give each label that does not apply a 0, or give a list of the labels that do."
        )
    return soft_labels
