"""The start of a ragged batch, as an HTML table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from fnets._views.html import BLUE, html_table, shade, tag

_SEQUENCES_SHOWN = 10
_IDS_SHOWN = 10
_VECTORS_SHOWN = 3
_NUMBERS_SHOWN = 3  # Of each vector.
_BOX = "display:inline-block;margin:1px 2px;padding:0 4px;border-radius:3px;"


def _token(value: np.ndarray) -> Markup:
    numbers = []
    for number in value.ravel()[:_NUMBERS_SHOWN].tolist():
        if isinstance(number, float):
            numbers.append(f"{number:.3g}")
        else:
            numbers.append(str(number))
    if value.size > _NUMBERS_SHOWN:
        numbers.append("…")
    return tag("span", ", ".join(numbers), style=_BOX + shade(BLUE, 0.35))


def _entries(values: np.ndarray, offsets: Sequence[np.ndarray], sequence: int) -> list[Any]:
    """The first tokens or inner sequences of a sequence of the outermost level."""
    start, end = offsets[0][sequence : sequence + 2].tolist()
    if start == end:
        return [tag("i", "empty")]
    most = _VECTORS_SHOWN if values.ndim > 1 else _IDS_SHOWN
    parts: list[Any] = []
    for entry in range(start, end)[:most]:
        if len(offsets) > 1:
            parts.append(tag("span", *_entries(values, offsets[1:], entry), style=_BOX + "border:1px solid #8888"))
        else:
            parts.append(_token(values[entry]))
    if end - start > most:
        parts.append(f" … {end - start - most:,} more")
    return parts


def sequences_table(values: np.ndarray, offsets: Sequence[np.ndarray]) -> Markup:
    """The first entries of the first sequences of a batch."""
    lengths = np.diff(offsets[0]).tolist()
    rows: list[list[Any]] = []
    for sequence, length in enumerate(lengths[:_SEQUENCES_SHOWN]):
        rows.append([sequence, length, tag("span", *_entries(values, offsets, sequence))])
    if len(lengths) > _SEQUENCES_SHOWN:
        rows.append(["…", "", f"{len(lengths) - _SEQUENCES_SHOWN:,} more"])
    return html_table(["", "length", "entries"], rows, left=(2,))
