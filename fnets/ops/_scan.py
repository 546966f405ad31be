"""A cell of the user's own, on the kernel that runs every recurrence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree import unflatten

from fnets._core import (
    Jaxpr,
    Ragged,
    align,
    as_pooled,
    call_apart,
    capacity,
    creates_linen_parameter,
    dictionary,
    distinct_rows,
    either,
    expect_ragged,
    grouped_like,
    has_checks,
    iota,
    is_float,
    is_real,
    keep_rows,
    one_per_sequence,
    spoil,
    spoil_sequences,
    take_rows,
    unstable,
    vary,
    varying_axes,
    widen,
)
from fnets.ops._kernels import Rows, current_tuning, pull_back, recur
from fnets.ops._masks import refuse_batched_generators, with_new_masks
from fnets.ops._rearrange import sequence_expand_as
from fnets.ops._stepwise import views_for_rows, views_of
from fnets.ops._tokens import first_member
from fnets.runtime import describe, is_ragged


@dataclasses.dataclass(frozen=True)
class AutodiffCell:
    """A cell whose backward pass computes the step again, under automatic differentiation."""

    step: Callable[[Any, Rows, Rows], Rows]

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        return self.step(params, state, x), ()

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        d_old, d_x = pull_back(lambda point: self.step(params, *point), (old, x), d_new)
        return d_old, d_x, d_new

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        return pull_back(lambda point: self.step(point, old, x), params, kept)


def trace_step(step: Callable[..., Any], arguments: tuple[Any, ...], others: Any, who: str) -> tuple[Jaxpr, Any]:
    """The jaxpr of `step(*arguments)`, and the shapes of its result, which must be a pair.

    Inside `shard_map` the arguments vary wherever any of them, `others` or what the step closes over do.
    """
    arguments = vary(arguments, others)
    traced, result = jax.make_jaxpr(lambda arguments: step(*arguments), return_shape=True)(arguments)
    if any(map(creates_linen_parameter, traced.eqns)):
        raise ValueError(
            f"{who}: a Flax layer is first used inside the loop, and parameters cannot be created there. Build the "
            "layer outside and call it once before the loop, as in gru = layers.GRU(8); "
            "gru.step(None, jnp.zeros(width))."
        )
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{who}: the function must return a pair (state, output), but returned {describe(result)}.")
    if varying_axes(traced.consts) - varying_axes(arguments):
        return trace_step(step, arguments, traced.consts, who)
    expected, found = (jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", x) for x in (arguments[0], result[0]))
    if expected != found:
        raise TypeError(
            f"{who}: the function must return a state like the one that it is given, {expected}, but returned {found}. "
            "Give the initial state that structure, shape and dtype."
        )
    return traced, result[1]


def _with_static(cell: Callable[..., Any], static: Any, x: Ragged) -> tuple[Callable[[Any, Any], Any], Ragged, Any]:
    """A cell that reads pairs `(token, sequence number)`, a Ragged of the numbers, and the sequences to spoil."""
    who = "sequence_scan"
    members, tree = jax.tree.flatten(static, is_leaf=is_ragged)
    bad = None
    for number, member in enumerate(members):
        member, differs = grouped_like(expect_ragged(member, who, "each member of 'static'"), x, f"{who}: 'static'")
        one_per_sequence(as_pooled(jnp.diff(member.offsets[-1]), member), x, who, "'static'")
        members[number] = member
        bad = either(bad, differs)
    views = views_of(unflatten(tree, members), who)

    def cell_with_views(state: Any, pair: tuple[Any, jax.Array]) -> Any:
        token, sequence = pair
        return cell(state, token, views_for_rows(views, sequence))

    numbers = as_pooled(iota(x.offsets[-1].shape[0] - 1), x)
    return cell_with_views, sequence_expand_as(numbers, x), bad


def sequence_scan(
    cell: Callable[..., tuple[Any, Any]], initial: Any, x: Any, *, reverse: bool = False, static: Any = None
) -> tuple[Any, Any]:
    """Run `state, y = cell(state, token)` along each sequence.

    The cell sees one token of one sequence, with no batch axis. It may close over parameters, which get gradients. It
    must be pure: in a Linen module, call each of its layers once before the scan, which creates their parameters.

    Dropout in the cell draws a new mask for each token, from one key that the cell closes over. So do
    `jax.random.bernoulli` and any draw from Flax's `make_rng`. Other draws from such a key give every token the same
    numbers, and a key that comes with the state or the token is used as it is.

    Args:
        initial: a pytree of arrays `[sequences, ...]`.
        x: a Ragged, or a pytree of Raggeds with the same lengths.
        reverse: read each sequence from its end. Every output stays at the place of its input.
        static: a Ragged or a pytree of them, with as many sequences as `x` but any lengths, such as an encoder's
            states. The cell then takes a third argument: that pytree, with a `StaticSequence` for each Ragged.

    Returns:
        A Ragged for each array in `y`, and each sequence's final state. An empty sequence keeps its initial state.

    >>> x = Ragged.from_sequences([[1, 2, 3], [], [5]])
    >>> totals, final = sequence_scan(lambda total, n: (total + n, total + n), jnp.zeros(3, jnp.int32), x)
    >>> totals.to_list(), final.tolist()
    ([[1, 3, 6], [], [5]], [6, 0, 5])
    """
    who = "sequence_scan"
    members, x_tree = jax.tree.flatten(x, is_leaf=is_ragged)
    first = first_member(x, who, "'x'")
    bad = None
    if static is not None:
        cell, sequences, bad = _with_static(cell, static, first)
        members, x_tree = jax.tree.flatten((x, sequences), is_leaf=is_ragged)
    inputs = []
    for member in members:
        member, differs = align(member, first, who, "each member of 'x'")
        inputs.append(distinct_rows(member))
        bad = either(bad, differs)
    parts, state_tree = jax.tree.flatten(initial, is_leaf=is_ragged)
    parts = [one_per_sequence(part, first, who, "each array in 'initial'") for part in parts]

    if any(jnp.issubdtype(part.dtype, jax.dtypes.prng_key) for part in parts):
        raise TypeError(f"{who}: 'initial' cannot hold random keys. Carry jax.random.key_data(keys) instead.")

    state = unflatten(state_tree, parts)
    tables = unflatten(x_tree, (table for table, _ in inputs))
    rows = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), (state, tables))
    traced, y = trace_step(cell, rows, (state, inputs, first.offsets[-1]), who)
    numbered = with_new_masks(traced, (state, inputs, first.offsets[-1], traced.consts), who)
    if numbered is not None:
        refuse_batched_generators(numbered, who)
        traced = numbered
        inputs.append((iota(capacity(first)), iota(capacity(first))))
    outputs, y_tree = jax.tree.flatten(y)
    # An output that is also a part of the state, as it often is, is stored once.
    made = list(map(id, traced.jaxpr.outvars))
    sources = [made.index(variable) for variable in made[len(parts) :]]
    stored = sorted({*range(len(parts)), *sources})
    consts = [jnp.asarray(const) for const in traced.consts]
    dtypes = [array.dtype for array in (*consts, *(table for table, _ in inputs))]

    def step(params: Any, state: Rows, token: Rows) -> Rows:
        # Parameters and tables come widened, so that their gradients add up in at least float32.
        narrowed = [a.astype(dtype) if is_float(a) else a for a, dtype in zip((*params, *token), dtypes, strict=True)]
        one = jax.vmap(lambda *rows: unstable.eval_jaxpr(traced.jaxpr, narrowed[: len(params)], *rows))
        results = one(*state[: len(parts)], *narrowed[len(params) :])
        return vary(tuple(results[n] for n in stored), state)

    count = first.offsets[-1].shape[0] - 1
    run = functools.partial(recur, AutodiffCell(step), reverse=reverse, tuning=current_tuning())
    if has_checks(traced):  # The kernel also runs the cell on padding, where a check may fail.
        run = functools.partial(call_apart, run)
    params = [widen(const) if is_float(const) else const for const in consts]
    start = list(parts)
    for number, output in enumerate(outputs, len(parts)):
        if number in stored:
            start.append(jnp.zeros((count, *output.shape), output.dtype))
    wide_inputs = tuple((widen(table), index) for table, index in inputs)
    states, slot, final = run(params, tuple(start), wide_inputs, first.offsets[-1])

    def by_token(by_slot: jax.Array) -> Ragged:
        if is_float(by_slot):
            return Ragged(dictionary(by_slot, slot), first.offsets)
        return Ragged(keep_rows(is_real(first), take_rows(by_slot, slot)), first.offsets)

    ys = [spoil_sequences(by_token(states[stored.index(source)]), bad) for source in sources]
    finals = [as_pooled(spoil(part, bad), first) for part in final[: len(parts)]]
    return unflatten(y_tree, ys), unflatten(state_tree, finals)
