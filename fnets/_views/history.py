"""A run's history, arranged for drawing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

ByEpoch = dict[int, float]
"""The values of a score by epoch, from 1."""


def _finite_values(history: Sequence[Mapping[str, Any]], key: str) -> ByEpoch:
    values = {}
    for epoch, record in enumerate(history, 1):
        value = record.get(key)
        if value is not None and math.isfinite(value):
            values[epoch] = value
    return values


def curves_by_score(history: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, ByEpoch]]:
    """For the loss and each score, its "training" and "validation" curves. A curve with no finite value is left out."""
    keys: dict[str, None] = {}
    for record in history:
        keys |= dict.fromkeys(record)
    curves: dict[str, dict[str, ByEpoch]] = {}
    for key in keys:
        if key in ("epoch", "seconds"):
            continue
        values = _finite_values(history, key)
        if values:
            split = "validation" if key.startswith("valid_") else "training"
            curves.setdefault(key.removeprefix("valid_"), {})[split] = values
    return curves
