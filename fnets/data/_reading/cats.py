"""spaCy's `cats`: a dict from each label to 1 if it applies, and 0 if not."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fnets._core import show
from fnets.data._reading.source import Record, Request, Source
from fnets.data._reading.structure import annotation_in, is_blank


def are_cats(value: Any) -> bool:
    """Arrow gives None for a label that only other rows mention."""
    shares = value.values() if isinstance(value, Mapping) else ()
    return bool(shares) and all(
        x is None or (isinstance(x, numbers.Real | np.bool_) and 0 <= float(x) <= 1) for x in shares
    )


def with_cats(source: Source, request: Request) -> Iterator[Record]:
    """One label that applies is given as one, so that a file of exclusive labels is one to classify."""
    for position, cell, label in source.records:
        if is_blank(label):
            yield position, cell, None
            continue
        if not are_cats(cats := annotation_in(label)):
            raise ValueError(
                f"The label in {source.place(position)} is {show(label, 60)}. As in the rows above, give a dict from "
                "each label to a number from 0 to 1."
            )
        if any(share not in (None, 0, 1) for share in cats.values()):
            request.notices.count("Rounded the shares of labels to 0 or 1, in {rows}", position)
        names = [str(name) for name, share in cats.items() if (share or 0) >= 0.5]
        yield position, cell, names[0] if len(names) == 1 else names
