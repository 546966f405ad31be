"""Labels as a dict from each name to its probability: soft labels, and spaCy's `cats`."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fnets._examples import LabelForm
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import annotation_in, as_names, is_blank, show

_ROUNDING = 0.05  # How far from 1 the shares of labels that exclude each other may add up to.


def are_shares(value: Any) -> bool:
    """Arrow gives None for a label that only other rows mention."""

    def is_share(x: Any) -> bool:
        return x is None or (isinstance(x, numbers.Real | np.bool_) and 0 <= float(x) <= 1)

    return isinstance(value, Mapping) and bool(value) and all(map(is_share, value.values()))


def with_shares(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """Shares of 0 and 1 alone give plain labels. One label is then given as one, so that such a file is classified."""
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
    totals = [sum(shares[row]) if row in shares else len(as_names(label)) for row, label in enumerate(labels)]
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
