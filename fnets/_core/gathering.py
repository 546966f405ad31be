"""Gathering the marks that `refuse` left in a traced program, from inside its loops and calls too, into one table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core.arrays import keep_rows, per_row, resize
from fnets._core.branches import branch_flags
from fnets._core.checks import Checks, check_of, gathering
from fnets._core.compat import Equation, Jaxpr, inner_jaxprs, scan_sizes, unstable
from fnets._core.tracing import equations
from fnets.runtime import UNKNOWN_SEQUENCE, Check

T = TypeVar("T")
# Under vmap, a loop's body and a branch also run for entries that have no use for them. Each array flags the others.
_Live = tuple[jax.Array, ...]

_APART = "checked_apart"  # The name of a call whose checks are not gathered from outside.


def _meanings(equation: Equation) -> list[Check]:
    """The checks that an equation makes or holds, in the order of their rows."""
    check = check_of(equation)
    if check:
        return [check]
    name = equation.primitive.name
    # The checks inside are computed beside the equation itself, which would repeat a callback or a collective.
    if equation.effects or name == "shard_map" or equation.params.get("name") == _APART:
        return []
    checks = [check for body in _bodies(equation) for check in _meanings_in(body)]
    if checks and name not in _ROWS_INSIDE:
        raise TypeError(
            f"An operator of fnets checks its input inside JAX's '{name}', from where a failure cannot be reported. "
            f'Call the operator outside, and pass its result in. The check is: "{checks[0].message}"'
        )
    return checks


def _bodies(equation: Equation) -> list[Jaxpr]:
    if equation.primitive.name == "while":
        return [equation.params["cond_jaxpr"], equation.params["body_jaxpr"]]
    return inner_jaxprs(equation)


def _meanings_in(traced: Jaxpr) -> list[Check]:
    return [check for equation in traced.eqns for check in _meanings(equation)]


def _first_failed(rows: jax.Array) -> jax.Array:
    rows = rows.reshape(-1, rows.shape[-1])
    if rows.shape[0] != 0:
        return rows[rows[:, 0].argmax()]
    return jnp.zeros(rows.shape[1], jnp.int32)


def _no_failures(checks: Sequence[Check]) -> list[jax.Array]:
    return [jnp.zeros(1 + len(check.fields), jnp.int32) for check in checks]


def _earlier_or_later(earlier: list[jax.Array], later: list[jax.Array]) -> list[jax.Array]:
    return [jnp.where(old[0] != 0, old, new) for old, new in zip(earlier, later, strict=True)]


def _without_sequence(rows: jax.Array, check: Check) -> jax.Array:
    if "sequence" not in check.fields:
        return rows
    return rows.at[..., 1 + check.fields.index("sequence")].set(UNKNOWN_SEQUENCE)


def _rows_of_mark(equation: Equation, live: _Live, rows: jax.Array) -> list[jax.Array]:
    """`rows` has a leading axis for each vmap around the check, the outermost first."""
    for flags in live:
        is_per_entry = flags.shape == rows.shape[:-1][: flags.ndim]
        if not is_per_entry:
            flags = flags.any()
        rows = keep_rows(flags, rows)
    if rows.ndim == 1:
        return [rows]
    (check,) = _meanings(equation)
    return [_first_failed(_without_sequence(rows, check))]


def _rows_of_call(equation: Equation, live: _Live, *operands: Any) -> list[jax.Array]:
    body = next(equation.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in equation.params)
    return _evaluate(body, live, *operands)[1]


def _rows_of_cond(equation: Equation, live: _Live, index: jax.Array, *operands: Any) -> list[jax.Array]:
    branches = equation.params["branches"]
    checks = [_meanings_in(branch) for branch in branches]

    def taking(number: int) -> list[jax.Array]:
        rows = list(map(_no_failures, checks))
        rows[number] = _evaluate(branches[number], live, *operands)[1]
        return [row for own in rows for row in own]

    return lax.switch(index, [functools.partial(taking, number) for number in range(len(branches))])


def _rows_of_scan(equation: Equation, live: _Live, *operands: Any) -> list[jax.Array]:
    constants, carried = scan_sizes(equation)

    def step(carry: list[Any], entries: Sequence[Any]) -> tuple[list[Any], list[jax.Array]]:
        results, rows = _evaluate(equation.params["jaxpr"], live, *operands[:constants], *carry, *entries)
        return results[:carried], rows

    start = list(operands[constants : constants + carried])
    entries = operands[constants + carried :]
    _, steps = lax.scan(step, start, entries, length=equation.params["length"], reverse=equation.params["reverse"])

    def first_failed(rows: jax.Array, check: Check) -> jax.Array:
        in_order = rows[::-1] if equation.params["reverse"] else rows
        row = _first_failed(in_order)
        if not entries:
            return row
        # The steps may be the examples, as in lax.map. Only a failure that all steps share is about the whole batch.
        return jnp.where((rows == row[None]).all(), row, _without_sequence(row, check))

    return list(map(first_failed, steps, _meanings(equation)))


def _rows_of_while(equation: Equation, live: _Live, *operands: Any) -> list[jax.Array]:
    for_test = equation.params["cond_nconsts"]
    constants = for_test + equation.params["body_nconsts"]

    def test(carry: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
        (goes_on,), rows = _evaluate(equation.params["cond_jaxpr"], live, *operands[:for_test], *carry)
        return goes_on, rows

    def step(state: tuple[jax.Array, list[Any], list[jax.Array]]) -> tuple[jax.Array, list[Any], list[jax.Array]]:
        goes_on, old, earlier = state
        carry, of_body = _evaluate(equation.params["body_jaxpr"], (*live, goes_on), *operands[for_test:constants], *old)
        if goes_on.ndim:
            carry = [jnp.where(per_row(goes_on, new), new, kept) for new, kept in zip(carry, old, strict=True)]
        goes_on, of_test = test(carry)
        return goes_on, carry, _earlier_or_later(earlier, of_test + of_body)

    start = list(operands[constants:])
    goes_on, rows = test(start)
    rows += _no_failures(_meanings_in(equation.params["body_jaxpr"]))
    return lax.while_loop(lambda state: state[0].any(), step, (goes_on, start, rows))[2]


_CALLS = (
    "jit",
    "call",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "composite",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
)
_ROWS_INSIDE: dict[str, Callable[..., list[jax.Array]]] = {
    "cond": _rows_of_cond,
    "scan": _rows_of_scan,
    "while": _rows_of_while,
    **dict.fromkeys(_CALLS, _rows_of_call),
}


def _evaluate(traced: Jaxpr, live: _Live, *arguments: Any) -> tuple[list[Any], list[jax.Array]]:
    """A jaxpr's results, and a row for each of its checks. XLA drops whatever is computed again and not needed."""
    if hasattr(traced, "consts"):
        jaxpr = traced.jaxpr
        constants = traced.consts
    else:
        jaxpr = traced
        constants = []
    checking = []
    needed = []
    for equation, flags in zip(jaxpr.eqns, branch_flags(jaxpr), strict=True):
        if _meanings(equation):
            checking.append((equation, flags))
            needed += [*flags, *equation.invars]
    values = iter(unstable.eval_jaxpr(jaxpr.replace(outvars=[*jaxpr.outvars, *needed]), constants, *arguments))
    results = [next(values) for _ in jaxpr.outvars]
    rows = []
    for equation, flags in checking:
        own_live = (*live, *(next(values) for _ in flags))
        operands = lax.stop_gradient([next(values) for _ in equation.invars])
        rows_of = _ROWS_INSIDE.get(equation.primitive.name, _rows_of_mark)
        rows += rows_of(equation, own_live, *operands)
    return results, rows


def evaluate_checked(traced: Jaxpr, *arguments: Any) -> tuple[list[Any], Checks]:
    """Under a trace: the results of a jaxpr, and the outcomes of its checks."""
    results, rows = _evaluate(traced, (), *arguments)
    width = max((row.shape[0] for row in rows), default=1)
    if rows:
        table = jnp.stack([resize(row, width) for row in rows])
    else:
        table = jnp.zeros((1, 1), jnp.int32)
    return results, Checks(table, tuple(_meanings_in(traced)))


def has_checks(traced: Jaxpr) -> bool:
    return any(map(check_of, equations(traced)))


def call_apart(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, whose checks nobody gathers from outside."""

    def call(*arguments: Any) -> T:
        return function(*arguments)

    call.__name__ = _APART
    return jax.jit(call)(*arguments)


def evaluate_apart(traced: Jaxpr, *arguments: Any) -> tuple[list[Any], Checks]:
    """`evaluate_checked`, whose checks nobody else gathers. The caller must `repeat` them.

    Gathering a check that depends on a loop's carry runs the loop again. A costly loop carries the outcomes instead.
    """
    return call_apart(functools.partial(evaluate_checked, traced), *arguments)


def run_checked(function: Callable[[], Any]) -> tuple[Any, Checks, Jaxpr]:
    """Under a trace: the function's result, the outcomes of its checks, and its jaxpr. The caller must raise them."""

    @functools.wraps(function)
    def gathered() -> Any:
        with gathering():
            return function()

    traced, like = jax.make_jaxpr(gathered, return_shape=True)()
    results, checks = evaluate_checked(traced)
    return jax.tree.unflatten(jax.tree.structure(like), results), checks, traced.jaxpr
