"""The loop under `linear_scan`: `h[t] = a[t] * h[t - 1] + b[t]`, with work that is linear in the tokens.

All sequences are one run of rows, in which the state is reset where a sequence starts. Wide rows on a CPU take one
pass, a row at a time. Otherwise the rows are cut into equal lanes, which advance side by side. A first pass finds what
each lane does to a state, a few rounds of doubling give the state in which each lane begins, and a second pass starts
from those states.

The recurrence is a triangular system, whose transpose is the recurrence in the other direction. JAX's
`custom_linear_solve` derives every derivative from those two.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Size, ceil_div, iota, keep_rows, resize, vary
from fnets.ops._kernels.tuning import Tuning

_MOST_LANES = 256
_LEAST_LANES = 4  # Fewer gain less than the second pass costs.


class _Rows(NamedTuple):
    """The terms of the recurrence, by row, or by lane and step."""

    a: jax.Array
    b: jax.Array
    continues: jax.Array  # False where the scan enters a sequence.


class _Step(NamedTuple):
    enter: Callable[[_Rows, jax.Array], jax.Array]  # From a row and the state, the row's result.
    leave: Callable[[_Rows, jax.Array], jax.Array]  # From a row and its result, the next state.


_STEP = _Step(
    enter=lambda row, state: row.a * keep_rows(row.continues, state) + row.b,
    leave=lambda row, result: result,
)
# A row's factor applies on the way out of it, so the factors need no shifted copy.
_TRANSPOSED_STEP = _Step(
    enter=lambda row, state: state + row.b,
    leave=lambda row, result: keep_rows(row.continues, row.a * result),
)


def _shifted(rows: jax.Array, distance: int, reverse: bool) -> jax.Array:
    """For each row, the one that the scan met so many rows earlier; zeros if there is none."""
    if reverse:
        distance = -distance
    edges = [(distance, -distance, 0)] + [(0, 0, 0)] * (rows.ndim - 1)
    return lax.pad(rows, jnp.zeros((), rows.dtype), edges)


def _at_step(x: jax.Array, step: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, step, 1, keepdims=False, allow_negative_indices=False)


def _over_steps(steps: Any, reverse: bool, visit: Any, carry: Any) -> Any:
    def visit_in_order(number: jax.Array, carry: Any) -> Any:
        if reverse:
            return visit(steps - 1 - number, carry)
        return visit(number, carry)

    return lax.fori_loop(jnp.int32(0), steps, visit_in_order, carry)


def _joined(earlier: _Rows, later: _Rows) -> _Rows:
    """One row that does to a state what these two do in turn."""
    state = keep_rows(later.continues, earlier.b)
    # A product of many factors may overflow where the state stays at zero.
    state = jnp.where(state == 0, 0, later.a * state) + later.b
    return _Rows(earlier.a * later.a, state, earlier.continues & later.continues)


def _first_states(rule: _Step, lanes: _Rows, steps: Any, reverse: bool) -> jax.Array:
    """The state in which each lane begins."""

    def visit(step: jax.Array, effect: _Rows) -> _Rows:
        row = _Rows(*(_at_step(x, step) for x in lanes))
        state = rule.leave(row, rule.enter(row, effect.b))
        return _Rows(effect.a * row.a, state, effect.continues & row.continues)

    like = _Rows(*(x[:, 0] for x in lanes))
    effect = _Rows(jnp.ones_like(like.a), jnp.zeros_like(like.b), jnp.ones_like(like.continues))
    effect = _over_steps(steps, reverse, visit, effect)
    distance = 1
    while distance < lanes.b.shape[0]:
        effect = _joined(_Rows(*(_shifted(x, distance, reverse) for x in effect)), effect)
        distance *= 2
    return _shifted(effect.b, 1, reverse)


def _count_lanes(tuning: Tuning, width: int) -> int:
    lanes = min(tuning.scan_entries // max(width, 1), _MOST_LANES)
    if lanes < _LEAST_LANES:
        return 1
    return lanes


def _solve(rule: _Step, rows: _Rows, tokens: jax.Array, reverse: bool, tuning: Tuning) -> jax.Array:
    capacity: Size = rows.b.shape[0]
    count = _count_lanes(tuning, math.prod(rows.b.shape[1:]))
    length = ceil_div(capacity, count)
    lanes = _Rows(*(resize(x, count * length).reshape(count, length, *x.shape[1:]) for x in rows))
    steps = jnp.asarray(length).astype(jnp.int32)
    if count == 1:
        steps = jnp.minimum(steps, tokens)
        state = jnp.zeros_like(lanes.b[:, 0])
    else:
        state = _first_states(rule, lanes, steps, reverse)

    def visit(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, results = carry  # The results overwrite `b`.
        row = _Rows(*(_at_step(x, step) for x in lanes._replace(b=results)))
        results = lax.dynamic_update_index_in_dim(
            results, rule.enter(row, state), step, 1, allow_negative_indices=False
        )
        # If the state came from the old rows, XLA would copy them all at each step.
        return rule.leave(row, _at_step(results, step)), results

    _, results = _over_steps(steps, reverse, visit, (state, lanes.b))
    return resize(results.reshape(count * length, *rows.b.shape[1:]), capacity)


@functools.partial(jax.jit, static_argnames=("reverse", "tuning"))
def solve_recurrence(
    a: jax.Array, b: jax.Array, continues: jax.Array, tokens: jax.Array, *, reverse: bool, tuning: Tuning
) -> jax.Array:
    """The states `[capacity, ...]`, of which the first `tokens` are real. `a` broadcasts to the shape of `b`."""
    a, b, continues, tokens = vary((a, b, continues, tokens))
    is_real = iota(b.shape[0]) < tokens
    a = keep_rows(is_real, a)
    b = keep_rows(is_real, b)

    def left_side(states: jax.Array) -> jax.Array:
        return states - a * keep_rows(continues, _shifted(states, 1, reverse))

    def solve(_: Any, b: jax.Array) -> jax.Array:
        return _solve(_STEP, _Rows(a, b, continues), tokens, reverse, tuning)

    def solve_transposed(_: Any, b: jax.Array) -> jax.Array:
        return _solve(_TRANSPOSED_STEP, _Rows(a, b, continues), tokens, not reverse, tuning)

    if not jnp.issubdtype(b.dtype, jnp.inexact):
        return solve(None, b)
    return lax.custom_linear_solve(left_side, b, solve, solve_transposed)
