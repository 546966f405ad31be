"""The loop under every recurrence.

Sequences are laid end to end in a few lanes, longest first into the emptiest, and a lane's state is reset where a
sequence starts. Lanes are ordered by load, so those still running are always the first ones, and the steps' states are
stored one after the other with no gaps: a token's place there is its slot. As lanes run out, a narrower loop takes
over, so one long text costs what its tokens cost.

Trip counts are data, which keeps lengths out of the compile key but rules out automatic differentiation. The backward
loop is written here. It runs in chunks of steps, and takes each chunk's weight gradients as one matrix product.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Size,
    ceil_div,
    iota,
    is_float,
    is_static,
    keep_rows,
    owners,
    take_rows,
    vary,
    varying_axes,
    with_derivatives,
)
from fnets.ops._kernels.closures import add_gradients
from fnets.ops._kernels.tuning import Tuning

Rows = tuple[jax.Array, ...]
_Reader = Callable[[jax.Array], jax.Array]  # From an array by slot, the rows of some slots.

_FEW_TOKENS = 2048  # With so few, a narrower loop saves less time than it takes to compile.


class Cell(Protocol):
    """One step, on a batch of rows. A gradient has its variable's shape; that of an integer is ignored."""

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        """The next state, and whatever else the backward pass needs."""

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        """The gradients of the old state and of the inputs, and whatever else `weights` needs."""

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        """The gradients of the parameters, summed over the rows."""


class Schedule(NamedTuple):
    loads: jax.Array  # [lanes], falling: the steps that each lane runs for.
    base: jax.Array  # [tokens + 1]: the slot of lane 0 at each step.
    slot: jax.Array  # [tokens]: the slot of each token.
    token: jax.Array  # [slots]: the token of each slot.
    starts: jax.Array  # [slots]: the sequence that starts in each slot, or -1.


def _widths(tuning: Tuning, sequences: Size, tokens: Size) -> tuple[int, ...]:
    if not is_static(sequences):
        return tuning.lanes
    widths = tuple(sorted({min(width, max(sequences, 1)) for width in tuning.lanes}, reverse=True))
    if is_static(tokens) and tokens <= _FEW_TOKENS:
        return widths[:1]
    return widths


def _deal(offsets: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The lanes' loads, falling. For each sequence and for the padding, its lane and the step at which it begins."""
    lengths = jnp.diff(offsets)
    zeros = jnp.zeros_like(offsets)
    order = jnp.argsort(-lengths)
    if lengths.shape[0] == lanes:
        return lengths[order], zeros.at[order].set(iota(lanes)), zeros

    def place(loads: jax.Array, length: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        lane = jnp.argmin(loads).astype(jnp.int32)
        return loads + jnp.where(iota(lanes) == lane, length, 0), (lane, loads[lane])

    loads, placed = lax.scan(place, vary(jnp.zeros(lanes, jnp.int32), offsets), lengths[order])
    lane, begin = (zeros.at[order].set(column) for column in placed)
    by_load = jnp.argsort(-loads)
    return loads[by_load], jnp.zeros(lanes, jnp.int32).at[by_load].set(iota(lanes))[lane], begin


def _schedule(offsets: jax.Array, tokens: Size, lanes: int, reverse: bool) -> Schedule:
    loads, lane, begin = _deal(offsets, lanes)
    base = jnp.minimum(iota(tokens + 1)[None], loads[:, None]).sum(0, dtype=jnp.int32)
    owner = owners(offsets, tokens)
    token = iota(tokens)
    real = token < offsets[-1]
    if reverse:
        position = take_rows(offsets, jnp.minimum(owner + 1, offsets.shape[0] - 1)) - 1 - token
    else:
        position = token - take_rows(offsets, owner)
    slot = take_rows(base, jnp.where(real, take_rows(begin, owner) + position, 0)) + take_rows(lane, owner)
    slots = tokens + lanes
    target = jnp.where(real, slot, slots)
    return Schedule(
        loads,
        base,
        jnp.where(real, slot, token),  # The slots after the last real one hold zeros.
        jnp.zeros(slots, jnp.int32).at[target].set(token, mode="drop"),
        jnp.full(slots, -1, jnp.int32).at[target].set(jnp.where(position == 0, owner, -1), mode="drop"),
    )


def _phases(widths: tuple[int, ...], loads: jax.Array) -> list[tuple[int, jax.Array, jax.Array]]:
    """Each width with the steps it runs from and to: until the next one can hold the lanes that are left."""
    ends = [loads[narrower] for narrower in (*widths[1:], 0)]
    return list(zip(widths, [jnp.int32(0), *ends[:-1]], ends, strict=True))


def _take(arrays: Rows, index: jax.Array) -> Rows:
    return tuple(take_rows(array, index) for array in arrays)


def _window(array: jax.Array, at: jax.Array, width: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, at, width, allow_negative_indices=False)


def _restart(starts: jax.Array, state: Rows, initial: Rows) -> Rows:
    fresh = _take(initial, jnp.maximum(starts, 0))
    return tuple(keep_rows(starts < 0, old, new) for old, new in zip(state, fresh, strict=True))


def _forward(
    cell: Cell,
    widths: tuple[int, ...],
    tuning: Tuning,
    params: Any,
    initial: Rows,
    tables: Rows,
    rows: Rows,
    plan: Schedule,
    save: bool,
) -> tuple[Rows, Rows]:
    state = _take(initial, jnp.zeros(widths[0], jnp.int32))
    x = tuple(table[:1] for table in tables)

    def to_store(state: Rows, saved: Rows) -> tuple[Rows, Rows]:
        if save:
            return state, saved
        return state, ()

    stored = to_store(*jax.eval_shape(cell.forward, params, tuple(part[:1] for part in state), x))
    buffers = jax.tree.map(lambda like: jnp.zeros((plan.token.shape[0], *like.shape[1:]), like.dtype), stored)

    def step(width: int, time: jax.Array, carry: tuple[Rows, Any]) -> tuple[Rows, Any]:
        state, buffers = carry
        at = lax.dynamic_index_in_dim(plan.base, time, keepdims=False, allow_negative_indices=False)
        window = functools.partial(_window, at=at, width=width)

        def store(buffer: jax.Array, value: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(buffer, value, at, 0, allow_negative_indices=False)

        # A lane that has run out computes on its neighbours' tokens, and the next step overwrites what it stores.
        x = tuple(take_rows(table, window(row)) for table, row in zip(tables, rows, strict=True))
        state, saved = cell.forward(params, _restart(window(plan.starts), state, initial), x)
        return state, jax.tree.map(store, buffers, to_store(state, saved))

    def steps(width: int, begin: jax.Array, number: jax.Array, carry: tuple[Rows, Any]) -> tuple[Rows, Any]:
        first = begin + number * tuning.steps_at_once
        if tuning.steps_at_once == 1:
            return step(width, first, carry)
        times = first + iota(tuning.steps_at_once)
        return lax.scan(lambda carry, time: (step(width, time, carry), None), carry, times)[0]

    begin = jnp.int32(0)
    for width, _, end in _phases(widths, plan.loads):
        state = tuple(part[:width] for part in state)
        trips = ceil_div(jnp.maximum(end - begin, 0), tuning.steps_at_once)
        body = functools.partial(steps, width, begin)
        state, buffers = lax.fori_loop(jnp.int32(0), trips, body, vary((state, buffers), initial))
        begin += trips * tuning.steps_at_once
    # The last step's idle lanes wrote past the last slot.
    clear = functools.partial(lax.dynamic_update_slice_in_dim, start_index=plan.base[-1], axis=0)
    return tuple(clear(buffer, jnp.zeros_like(buffer[: widths[0]])) for buffer in buffers[0]), buffers[1]


def _scatter_add(totals: Rows, indices: Rows, parts: Rows, wanted: jax.Array) -> Rows:
    sums = []
    for total, index, part in zip(totals, indices, parts, strict=True):
        if is_float(total):
            total = total.at[jnp.where(wanted, index, total.shape[0])].add(part, mode="drop")
        sums.append(total)
    return tuple(sums)


def _backward(
    cell: Cell, widths: tuple[int, ...], tuning: Tuning, inputs: Any, states: Rows, saved: Rows, d_states: Rows
) -> tuple[Any, ...]:
    params, initial, tables, rows, plan = inputs
    chunk = tuning.chunk
    # Inside shard_map, the gradient of a parameter that devices share is summed over them in each chunk. All must then
    # run as many chunks, and one that has no token computes on ones, since zeros could give NaN.
    in_step = any(varying_axes(plan) - varying_axes(param) for param in jax.tree.leaves(params))
    if in_step:
        tables = tuple(keep_rows(plan.loads[0] > 0, table, 1) for table in tables)

    def operands(now: _Reader, before: _Reader) -> tuple[Rows, Rows, Rows]:
        old = _restart(now(plan.starts), tuple(map(before, states)), initial)
        x = tuple(take_rows(table, now(row)) for table, row in zip(tables, rows, strict=True))
        return old, tuple(map(now, states)), x

    def step(d_state: Rows, where: Rows) -> tuple[Rows, tuple[Rows, Rows, Rows]]:
        *firsts, active = where
        now, before = (functools.partial(_window, at=at, width=active.shape[0]) for at in firsts)
        d_new = tuple(keep_rows(active, add_gradients(d, now(out))) for d, out in zip(d_state, d_states, strict=True))
        d_old, d_x, kept = cell.backward(params, *operands(now, before), tuple(map(now, saved)), d_new)
        continues = now(plan.starts) < 0
        passed = (keep_rows(active, keep_rows(continues, d), idle) for d, idle in zip(d_old, d_state, strict=True))
        return tuple(passed), (kept, d_old, d_x)

    def run_chunk(width: int, begin: jax.Array, end: jax.Array, number: jax.Array, carry: Any) -> Any:
        d_state, d_params, d_initial, d_tables = carry
        time = end - 1 - number * chunk - iota(chunk)
        active = (time >= begin)[:, None] & (time[:, None] < plan.loads[None, :width])
        time = jnp.where(time >= begin, time, 0)
        firsts = [take_rows(plan.base, jnp.maximum(time - back, 0)) for back in (0, 1)]
        d_state, results = lax.scan(step, d_state, (*firsts, active))

        lane = jnp.where(active, iota(width)[None], 0)  # An idle lane repeats lane 0, with a cotangent of zero.
        slot, before, active, (kept, d_old, d_x) = jax.tree.map(
            lambda array: array.reshape(chunk * width, *array.shape[2:]),
            (*(first[:, None] + lane for first in firsts), active, results),
        )
        readers = (functools.partial(take_rows, index=index) for index in (slot, before))
        d_params = add_gradients(d_params, cell.weights(params, *operands(*readers), kept, d_x))
        starts = take_rows(plan.starts, slot)
        d_initial = _scatter_add(d_initial, (starts,) * len(d_old), d_old, active & (starts >= 0))
        return d_state, d_params, d_initial, _scatter_add(d_tables, _take(rows, slot), d_x, active)

    d_state = tuple(jnp.zeros((0, *part.shape[1:]), part.dtype) for part in initial)
    totals = jax.tree.map(jnp.zeros_like, (params, initial, tables))
    for width, begin, end in reversed(_phases(widths, plan.loads)):
        d_state = tuple(jnp.pad(d, [(0, width - d.shape[0])] + [(0, 0)] * (d.ndim - 1)) for d in d_state)
        body = functools.partial(run_chunk, width, begin, end)
        chunks = ceil_div(end - begin, chunk)
        if in_step:
            chunks = lax.pmax(chunks, tuple(sorted(varying_axes(plan), key=str)))
        d_state, *totals = lax.fori_loop(jnp.int32(0), chunks, body, (vary(d_state, initial), *totals))
    return (*totals, None, None)


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "tuning"))
def recur(
    cell: Cell,
    params: Any,
    initial: Rows,
    inputs: tuple[tuple[jax.Array, jax.Array], ...],
    offsets: jax.Array,
    *,
    reverse: bool,
    tuning: Tuning,
) -> tuple[Rows, jax.Array, Rows]:
    """Run `cell` over each sequence, from row i of `initial` for sequence i. Each input is a table and an index.

    Returns:
        The states by slot, the slot of each token, and the final state of each sequence.
    """
    tables, indices = zip(*inputs, strict=True)
    tokens = indices[0].shape[0]
    count = offsets.shape[0] - 1
    if count == 0:
        return tuple(jnp.zeros((1, *a.shape[1:]), a.dtype) for a in initial), jnp.zeros(tokens, jnp.int32), initial
    widths = _widths(tuning, count, tokens)
    plan = _schedule(offsets, tokens, widths[0], reverse)
    initial, tables, rows = vary((initial, tables, _take(indices, plan.token)), params, plan)
    forward = functools.partial(_forward, cell, widths, tuning)
    backward = functools.partial(_backward, cell, widths, tuning)
    states = with_derivatives(forward, backward, params, initial, tables, rows, plan)
    last_token = offsets[:-1] if reverse else offsets[1:] - 1
    last = take_rows(plan.slot, jnp.clip(last_token, 0, tokens - 1))
    final = (keep_rows(jnp.diff(offsets) > 0, *pair) for pair in zip(_take(states, last), initial, strict=True))
    return states, plan.slot, tuple(final)
