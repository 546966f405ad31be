"""The table in which a program reports its failed checks, and the errors that the host raises from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

UNKNOWN_SEQUENCE = -1  # The sequence of a check that sees only a part of the batch, as under vmap.


class Check(NamedTuple):
    """What a row of the table means. Its first entry is 1 on failure, and the next ones fill the message's fields."""

    message: str
    fields: tuple[str, ...]


def fill_message(message: str, numbers: dict[str, Any]) -> str:
    for name, number in numbers.items():  # Not str.format: a layer's name may hold braces.
        message = message.replace("{" + name + "}", str(number))
    return message


def raise_failure(table: np.ndarray, meanings: Sequence[Check], examples: Sequence[int] | None = None) -> None:
    """Raise the table's first failure. `examples` numbers the batch's real sequences; any after them are padding."""
    for check, (failed, *entries) in zip(meanings, table.tolist(), strict=False):
        if not failed:
            continue
        numbers = dict(zip(check.fields, entries, strict=False))
        if numbers.get("sequence") == UNKNOWN_SEQUENCE:
            numbers["sequence"] = "(unknown under vmap or scan)"
        elif examples is not None and "sequence" in numbers:
            if numbers["sequence"] >= len(examples):  # Real sequences come first, so none of those failed.
                continue
            numbers["sequence"] = examples[numbers["sequence"]]
        raise ValueError(fill_message(check.message, numbers))
