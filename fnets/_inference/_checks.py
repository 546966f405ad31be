"""The checks of a traced function as one table of integers, which can leave a compiled or exported program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets import _watch


class Check(NamedTuple):
    """What a row of the table means. Its first entry is 1 on failure, and the next ones fill the message's fields."""

    message: str
    fields: Sequence[str]


def run_checked(function: Callable[..., Any], *arguments: Any) -> tuple[Any, jax.Array, list[Check]]:
    """Under a trace: the function's result, the int32 table of its checks (of at least one row), and their meanings."""
    with _watch.watching() as watch:
        result = function(*arguments)
    rows = [[report.failed, *report.numbers.values()] for report in watch.reports] or [[0]]
    width = max(map(len, rows))
    table = jnp.array([[jnp.int32(entry) for entry in row + [0] * (width - len(row))] for row in rows])
    return result, table, [Check(report.message, list(report.numbers)) for report in watch.reports]


def repeat_checks(checks: Sequence[Check], table: jax.Array) -> None:
    """Under a trace: hand the checks of a stored program to whoever is watching."""
    for row, check in enumerate(checks):
        numbers = {field: table[row, column] for column, field in enumerate(check.fields, 1)}
        _watch.refuse(table[row, :1] != 0, check.message, lambda _, numbers=numbers: numbers)  # type: ignore[misc]


def raise_checks(checks: Sequence[Check], table: np.ndarray, sequences: range | None = None) -> None:
    """On the host: raise the first failure. `sequences` numbers the slots that are not spare."""
    for check, (failed, *numbers) in zip(checks, table.tolist(), strict=False):
        if failed:
            report = _watch.Verdict(True, dict(zip(check.fields, numbers, strict=False)), check.message)
            _watch.raise_reports([report], None if sequences is None else np.array([*sequences, -1]))
