"""Checks on values, such as an id outside its table, which JAX would clamp in silence.

On concrete values `refuse` raises at once. A traced value cannot raise, so `refuse` leaves a mark in the traced program
instead. Whoever runs that program gathers the marks, from inside loops and calls too, into one table of integers, which
leaves a compiled or exported function with its results. The host then raises the first failure.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnets._core.arrays import iota, is_traced, resize
from fnets._core.compat import Equation, Jaxpr, inner_jaxprs, scan_sizes
from fnets._core.tracing import mark, note_of

_NOTE = "check "
_APART = "checked_apart"  # The name of a call whose checks its caller gathers.
_UNKNOWN = -1  # The sequence of a check under vmap, which sees only a part of the batch.


class Check(NamedTuple):
    """What a row of the table means. Its first entry is 1 on failure, and the next ones fill the message's fields."""

    message: str
    fields: tuple[str, ...]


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
            mark(row[: 1 + len(check.fields)], _NOTE + json.dumps(check))

    def or_else(self, later: "Checks") -> "Checks":
        """The first failure of each check, of two runs of one program."""
        return Checks(jnp.where(self.table[:, :1] != 0, self.table, later.table), self.meanings)

    def renumbered(self, sequences: jax.Array) -> "Checks":
        """With `sequences[i]` wherever a message names sequence i."""
        is_sequence = np.zeros(self.table.shape, bool)
        for row, check in zip(is_sequence, self.meanings, strict=False):
            row[1 : 1 + len(check.fields)] = [field == "sequence" for field in check.fields]
        renumbered = sequences.at[self.table].get(mode="clip")
        return Checks(jnp.where(is_sequence & (self.table != _UNKNOWN), renumbered, self.table), self.meanings)


def _fill(message: str, numbers: dict[str, Any]) -> str:
    for name, number in numbers.items():  # Not str.format: a layer's name may hold braces.
        message = message.replace("{" + name + "}", str(number))
    return message


def refuse(
    bad: Any,
    message: str,
    numbers: Callable[[Any], dict[str, Any]],
    special: Sequence[tuple[Callable[[dict[str, Any]], Any], str]] = (),
) -> None:
    """Raise ValueError if any of `bad[n]` is true. `numbers(first such position)` fills the message's `{fields}`.

    `special` holds other messages, each after a test of the numbers that says whether it applies.
    """
    if bad.shape[0] == 0:
        return
    messages = [*special, (lambda _: True, message)]
    if is_traced(bad):
        first = jnp.min(jnp.where(bad, iota(bad.shape[0]), bad.shape[0]))
        found = numbers(first)
        for applies, text in messages:
            row = ((first < bad.shape[0]) & applies(found), *found.values())
            mark(jnp.stack([jnp.asarray(x).astype(jnp.int32) for x in row]), _NOTE + json.dumps([text, list(found)]))
    elif np.any(bad := np.asarray(bad)):
        with jax.ensure_compile_time_eval():
            found = {name: int(n) for name, n in numbers(int(bad.argmax())).items()}
        raise ValueError(_fill(next(text for applies, text in messages if applies(found)), found))


def raise_failure(table: np.ndarray, meanings: Sequence[Check], examples: Sequence[int] | None = None) -> None:
    """Raise the table's first failure. `examples` numbers the batch's real sequences; any after them are padding."""
    for check, (failed, *entries) in zip(meanings, table.tolist(), strict=False):
        if not failed:
            continue
        numbers = dict(zip(check.fields, entries, strict=False))
        if numbers.get("sequence") == _UNKNOWN:
            numbers["sequence"] = "(unknown under vmap)"
        elif examples is not None and "sequence" in numbers:
            if numbers["sequence"] >= len(examples):  # Real sequences come first, so none of those failed.
                continue
            numbers["sequence"] = examples[numbers["sequence"]]
        raise ValueError(_fill(check.message, numbers))


def _meanings(equation: Equation) -> list[Check]:
    """The checks that an equation makes or holds, in the order of their rows."""
    if (note := note_of(equation)).startswith(_NOTE):
        message, fields = json.loads(note.removeprefix(_NOTE))
        return [Check(message, tuple(fields))]
    # The checks inside are computed beside the equation itself, which would repeat a callback.
    if equation.primitive.name not in _ROWS_INSIDE or equation.effects:
        return []
    if equation.params.get("name") == _APART:
        return []
    bodies = [equation.params["body_jaxpr"].jaxpr] if equation.primitive.name == "while" else inner_jaxprs(equation)
    return [check for body in bodies for inner in body.eqns for check in _meanings(inner)]


def _first_failed(rows: jax.Array) -> jax.Array:
    rows = rows.reshape(-1, rows.shape[-1])
    return rows[rows[:, 0].argmax()] if rows.shape[0] != 0 else jnp.zeros(rows.shape[1], jnp.int32)


def _no_failures(checks: Sequence[Check]) -> list[jax.Array]:
    return [jnp.zeros(1 + len(check.fields), jnp.int32) for check in checks]


def _rows_of_mark(equation: Equation, row: jax.Array) -> list[jax.Array]:
    (check,) = _meanings(equation)
    if row.ndim > 1 and "sequence" in check.fields:
        row = row.at[..., 1 + check.fields.index("sequence")].set(_UNKNOWN)
    return [row if row.ndim == 1 else _first_failed(row)]


def _rows_of_call(equation: Equation, *operands: Any) -> list[jax.Array]:
    return _evaluate(equation.params.get("jaxpr") or equation.params["call_jaxpr"], *operands)[1]


def _rows_of_cond(equation: Equation, index: jax.Array, *operands: Any) -> list[jax.Array]:
    branches = equation.params["branches"]
    checks = [[check for inner in branch.eqns for check in _meanings(inner)] for branch in branches]

    def taking(number: int) -> list[jax.Array]:
        rows = list(map(_no_failures, checks))
        rows[number] = _evaluate(branches[number], *operands)[1]
        return [row for own in rows for row in own]

    return lax.switch(index, [functools.partial(taking, number) for number in range(len(branches))])


def _rows_of_scan(equation: Equation, *operands: Any) -> list[jax.Array]:
    constants, carried = scan_sizes(equation)

    def step(carry: list[Any], entries: Sequence[Any]) -> tuple[list[Any], list[jax.Array]]:
        results, rows = _evaluate(equation.params["jaxpr"], *operands[:constants], *carry, *entries)
        return results[:carried], rows

    start, entries = list(operands[constants : constants + carried]), operands[constants + carried :]
    _, rows = lax.scan(step, start, entries, length=equation.params["length"], reverse=equation.params["reverse"])
    return list(map(_first_failed, rows))


def _rows_of_while(equation: Equation, *operands: Any) -> list[jax.Array]:
    for_test = equation.params["cond_nconsts"]
    constants = for_test + equation.params["body_nconsts"]

    def goes_on(state: tuple[list[Any], list[jax.Array]]) -> jax.Array:
        return _evaluate(equation.params["cond_jaxpr"], *operands[:for_test], *state[0])[0][0].any()

    def step(state: tuple[list[Any], list[jax.Array]]) -> tuple[list[Any], list[jax.Array]]:
        carry, rows = _evaluate(equation.params["body_jaxpr"], *operands[for_test:constants], *state[0])
        return carry, [jnp.where(old[0] != 0, old, new) for old, new in zip(state[1], rows, strict=True)]

    return lax.while_loop(goes_on, step, (list(operands[constants:]), _no_failures(_meanings(equation))))[1]


# A custom_vjp is left out: the kernels are such, and their loops also compute on padding.
_ROWS_INSIDE: dict[str, Callable[..., list[jax.Array]]] = {
    "cond": _rows_of_cond,
    "scan": _rows_of_scan,
    "while": _rows_of_while,
    **dict.fromkeys(["jit", "closed_call", "remat2", "custom_jvp_call"], _rows_of_call),
}


def _evaluate(traced: Jaxpr, *arguments: Any) -> tuple[list[Any], list[jax.Array]]:
    """A jaxpr's results, and a row for each of its checks. XLA drops whatever is computed again and not needed."""
    jaxpr, constants = (traced.jaxpr, traced.consts) if hasattr(traced, "consts") else (traced, [])
    checking = [equation for equation in jaxpr.eqns if _meanings(equation)]
    widened = jaxpr.replace(outvars=[*jaxpr.outvars, *(variable for e in checking for variable in e.invars)])
    values = iter(jax.core.eval_jaxpr(widened, constants, *arguments))
    results, rows = [next(values) for _ in jaxpr.outvars], []
    for equation in checking:
        operands = lax.stop_gradient([next(values) for _ in equation.invars])
        rows += _ROWS_INSIDE.get(equation.primitive.name, _rows_of_mark)(equation, *operands)
    return results, rows


def evaluate_checked(traced: Jaxpr, *arguments: Any) -> tuple[list[Any], Checks]:
    """Under a trace: the results of a jaxpr, and the outcomes of its checks."""
    results, rows = _evaluate(traced, *arguments)
    width = max((row.shape[0] for row in rows), default=1)
    table = jnp.stack([resize(row, width) for row in rows]) if rows else jnp.zeros((1, 1), jnp.int32)
    return results, Checks(table, tuple(check for equation in traced.eqns for check in _meanings(equation)))


def evaluate_apart(traced: Jaxpr, *arguments: Any) -> tuple[list[Any], Checks]:
    """`evaluate_checked`, whose checks nobody else gathers. The caller must `repeat` them.

    Gathering a check that depends on a loop's carry runs the loop again. A costly loop carries the outcomes instead.
    """

    def evaluate(*arguments: Any) -> tuple[list[Any], Checks]:
        return evaluate_checked(traced, *arguments)

    evaluate.__name__ = _APART
    return jax.jit(evaluate)(*arguments)


def run_checked(function: Callable[[], Any]) -> tuple[Any, Checks, Jaxpr]:
    """Under a trace: the function's result, the outcomes of its checks, and its jaxpr."""
    traced, like = jax.make_jaxpr(function, return_shape=True)()
    results, checks = evaluate_checked(traced)
    return jax.tree.unflatten(jax.tree.structure(like), results), checks, traced.jaxpr
