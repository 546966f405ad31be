"""Checks on values, such as an id outside its table, which JAX would clamp in silence.

On concrete values `refuse` raises at once. A traced value cannot raise, so `refuse` leaves a mark in the traced program
instead. Whoever runs that program gathers the marks into one table of integers (gathering.py), which leaves a compiled
or exported function with its results. The host then raises the first failure.

Under a user's own `jit` nobody gathers the marks, so the operator also spoils the results that the failure concerns.
It saves that work only in a trace that is sure to be gathered: a function that JAX traces apart may be cached, and
called again from anywhere.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import iota, is_traced, keep_rows, per_row
from fnets._core.compat import Equation, check_primitive, trace_state
from fnets._core.tracing import is_listened_to
from fnets.runtime import UNKNOWN_SEQUENCE, Check, fill_message, raise_failure

_gathered_trace: contextvars.ContextVar[object] = contextvars.ContextVar("fnets_gathered_trace", default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Checks:
    """The outcomes of a program's checks: an int32 table with a row for each, or one row of zeros if there is none."""

    table: Any
    meanings: tuple[Check, ...] = dataclasses.field(metadata={"static": True})

    def repeat(self) -> None:
        """Make these checks, of a stored program or a loop, part of the program being traced; or else raise now."""
        if not is_traced(self.table):
            raise_failure(np.asarray(self.table), self.meanings)
        for row, check in zip(self.table, self.meanings, strict=False):
            check_primitive().bind(row[: 1 + len(check.fields)], check=check)

    def or_else(self, later: "Checks") -> "Checks":
        """For each check, its failure in this run of a program, or else its outcome in a `later` run."""
        return Checks(jnp.where(self.table[:, :1] != 0, self.table, later.table), self.meanings)

    def renumbered(self, sequences: jax.Array) -> "Checks":
        """With `sequences[i]` wherever a message names sequence i."""
        is_sequence = np.zeros(self.table.shape, bool)
        for row, check in zip(is_sequence, self.meanings, strict=False):
            row[1 : 1 + len(check.fields)] = [field == "sequence" for field in check.fields]
        renumbered = sequences.at[self.table].get(mode="clip")
        return Checks(jnp.where(is_sequence & (self.table != UNKNOWN_SEQUENCE), renumbered, self.table), self.meanings)


def check_of(equation: Equation) -> Check | None:
    """The check that an equation marks, if it is a mark."""
    if equation.primitive is check_primitive():
        return equation.params["check"]
    return None


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """Promise that the checks which the block makes in the current trace will be gathered and raised."""
    token = _gathered_trace.set(trace_state())
    try:
        yield
    finally:
        _gathered_trace.reset(token)


def is_gathered() -> bool:
    """Whether a check in the current trace is sure to be raised. The engine gathers every trace that it listens to."""
    gathered = _gathered_trace.get()
    return is_listened_to() or (gathered is not None and gathered == trace_state())


def refuse(
    bad: Any,
    message: str,
    numbers: Callable[[Any], dict[str, Any]],
    special: Sequence[tuple[Callable[[dict[str, Any]], Any], str]] = (),
) -> jax.Array | None:
    """Raise ValueError if any of `bad[n]` is true. `numbers(first such position)` fills the message's `{fields}`.

    `special` holds other messages, each after a test of the numbers that says whether it applies.

    Returns:
        `bad` if the error may never be raised, and the caller must then `spoil` its results. Otherwise None.
    """
    if bad.shape[0] == 0:
        return None
    messages = [*special, (lambda _: True, message)]
    if is_traced(bad):
        first = jnp.min(jnp.where(bad, iota(bad.shape[0]), bad.shape[0]))
        found = numbers(first)
        for applies, text in messages:
            entries = ((first < bad.shape[0]) & applies(found), *found.values())
            row = jnp.stack([jnp.asarray(x).astype(jnp.int32) for x in entries])
            check_primitive().bind(row, check=Check(text, tuple(found)))
        if is_gathered():
            return None
        return bad
    bad = np.asarray(bad)
    if bad.any():
        with jax.ensure_compile_time_eval():
            found = {name: int(n) for name, n in numbers(int(bad.argmax())).items()}
        text = next(text for applies, text in messages if applies(found))
        raise ValueError(fill_message(text, found))
    return None


def spoil(rows: Any, bad: jax.Array | None) -> Any:
    """`rows`, with NaN in the value and the gradient of each row that is `bad`. None spoils nothing.

    Integers have no NaN. They get the value furthest from 0, which no operator takes for an id, a label or a length.
    Flags become false.
    """
    if bad is None:
        return rows
    rows = jnp.asarray(rows)
    if jnp.issubdtype(rows.dtype, jnp.inexact):
        return rows * per_row(jnp.where(bad, jnp.nan, 1).astype(rows.dtype), rows)
    if rows.dtype == bool:
        return keep_rows(~bad, rows, False)
    limits = jnp.iinfo(rows.dtype)
    furthest = limits.min if limits.min < 0 else limits.max
    return keep_rows(~bad, rows, np.asarray(furthest, rows.dtype))


def either(*flags: jax.Array | None) -> jax.Array | None:
    """The union of what several calls of `refuse` returned."""
    given = [one for one in flags if one is not None]
    if not given:
        return None
    return functools.reduce(jnp.logical_or, given)
