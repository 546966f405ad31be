"""Fluid's LSTM and GRU: one step of each, and whole sequences on the kernel that runs every recurrence.

With the usual activations, the backward passes are written out, and any others are left to automatic differentiation.
All gates of a step pass through one tanh, since σ(z) = tanh(z / 2) / 2 + 1 / 2, and the gates are saved for the
backward pass. Barriers stop XLA from computing an activation again in each consumer. States are at least float32.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Activation,
    Array,
    Batch,
    Pooled,
    Ragged,
    as_pooled,
    common_dtype,
    dictionary,
    distinct_rows,
    expect_array,
    one_per_sequence,
    sequence_width,
    sum_dtype,
    vary,
    width_of,
)
from fnets.ops._kernels import Cell, Rows, current_tuning, recur
from fnets.ops._masks import draws_masks
from fnets.ops._scan import AutodiffCell

_keep = lax.optimization_barrier


def _sigmoid(z: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * z) + 0.5


def _outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return _keep(a.T) @ b


def _lstm_preactivations(params: Any, state: Rows, x: Rows) -> Rows:
    """Those of the candidate and the three gates. The output gate's peephole is missing, since it sees the new cell."""
    w, _, peepholes = params
    h, c = state
    z_g, z_i, z_f, z_o = jnp.split(x[0] + h @ w, 4, 1)
    if peepholes is not None:
        z_i = z_i + peepholes[0] * c
        z_f = z_f + peepholes[1] * c
    return z_g, z_i, z_f, z_o


def _candidate_share(update: jax.Array, origin_mode: bool) -> jax.Array:
    """The weight of a GRU's candidate in its new state."""
    if origin_mode:
        return 1 - update
    return update


@dataclasses.dataclass(frozen=True)
class _LSTM:
    """Parameters: `w[H, 4H]`, its transpose, and peepholes `[3, 1, H]` or None."""

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        _, _, peepholes = params
        _, c = state
        z_g, z_i, z_f, z_o = _lstm_preactivations(params, state, x)
        g, i, f = _keep((jnp.tanh(z_g), _sigmoid(z_i), _sigmoid(z_f)))
        c = _keep(f * c + i * g)
        if peepholes is not None:
            z_o = z_o + peepholes[2] * c
        o = _keep(_sigmoid(z_o))
        return (_keep(o * jnp.tanh(c)), c), (g, i, f, o)

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        _, transposed, peepholes = params
        g, i, f, o = saved
        d_h, d_c = d_new
        squashed = _keep(jnp.tanh(new[1]))
        d_o = _keep(d_h * squashed * o * (1 - o))
        d_c = d_c + d_h * o * (1 - squashed * squashed)
        if peepholes is not None:
            d_c = d_c + d_o * peepholes[2]
        d_c = _keep(d_c)
        d_g, d_i, d_f = _keep((d_c * i * (1 - g * g), d_c * g * i * (1 - i), d_c * old[1] * f * (1 - f)))
        d_z = _keep(jnp.concatenate([d_g, d_i, d_f, d_o], 1))
        if peepholes is None:
            d_c = d_c * f
        else:
            d_c = d_c * f + d_i * peepholes[0] + d_f * peepholes[1]
        return (d_z @ transposed, d_c), (d_z,), old[:1]

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        d_peepholes = None
        if params[2] is not None:
            _, d_i, d_f, d_o = jnp.split(d_x[0], 4, 1)
            ones = jnp.ones((1, d_i.shape[0]), d_i.dtype)
            d_peepholes = jnp.stack([ones @ _keep(d * c) for d, c in ((d_i, old[1]), (d_f, old[1]), (d_o, new[1]))])
        return _outer(kept[0], d_x[0]), jnp.zeros_like(params[1]), d_peepholes


@dataclasses.dataclass(frozen=True)
class _GRU:
    """Parameters: the gates' `w[H, 2H]`, the candidate's `w[H, H]`, and their transposes."""

    origin_mode: bool

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        (h,) = state
        size = state[0].shape[1]
        gates = _keep(_sigmoid(x[0][:, : 2 * size] + h @ params[0]))
        candidate = _keep(jnp.tanh(x[0][:, 2 * size :] + (gates[:, size:] * h) @ params[1]))
        share = _candidate_share(gates[:, :size], self.origin_mode)
        h = _keep(h + share * (candidate - h))
        return (h,), (gates, candidate)

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        (h,) = _keep(old)
        (d_h,) = _keep(d_new)
        candidate = saved[1]
        update, reset = jnp.split(saved[0], 2, 1)
        share = _candidate_share(update, self.origin_mode)
        d_candidate = _keep(d_h * share * (1 - candidate * candidate))
        d_gated = d_candidate @ params[3]
        if self.origin_mode:
            slope = h - candidate
        else:
            slope = candidate - h
        d_update = d_h * slope * update * (1 - update)
        d_gates = _keep(jnp.concatenate(_keep([d_update, d_gated * h * reset * (1 - reset)]), 1))
        d_h = d_h * (1 - share) + d_gated * reset + d_gates @ params[2]
        d_x = _keep(jnp.concatenate([d_gates, d_candidate], 1))
        return (d_h,), (d_x,), (h, reset * h)

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        d_gates, d_candidate = map(_outer, kept, jnp.split(d_x[0], [2 * old[0].shape[1]], 1))
        return d_gates, d_candidate, jnp.zeros_like(params[2]), jnp.zeros_like(params[3])


@dataclasses.dataclass(frozen=True)
class _LSTMStep:
    """One step on rows, with any activations. The parameters are those of `_LSTM`."""

    gate: Activation
    candidate: Activation
    cell: Activation

    def __call__(self, params: Any, state: Rows, x: Rows) -> Rows:
        _, _, peepholes = params
        _, c = state
        z_g, z_i, z_f, z_o = _lstm_preactivations(params, state, x)
        c = self.gate(z_f) * c + self.gate(z_i) * self.candidate(z_g)
        if peepholes is not None:
            z_o = z_o + peepholes[2] * c
        return self.gate(z_o) * self.cell(c), c


@dataclasses.dataclass(frozen=True)
class _GRUStep:
    """One step on rows, with any activations. The parameters are those of `_GRU`."""

    gate: Activation
    candidate: Activation
    origin_mode: bool

    def __call__(self, params: Any, state: Rows, x: Rows) -> Rows:
        (h,) = state
        size = state[0].shape[1]
        update, reset = jnp.split(self.gate(x[0][:, : 2 * size] + h @ params[0]), 2, 1)
        candidate = self.candidate(x[0][:, 2 * size :] + (reset * h) @ params[1])
        return (h + _candidate_share(update, self.origin_mode) * (candidate - h),)


def _activations(who: str, *chosen: Any) -> list[Activation]:
    """The gates' activation and then the others. None stands for the sigmoid in the gates, and for tanh elsewhere."""
    wrong = [one for one in chosen if one is not None and not callable(one)]
    if wrong:
        raise TypeError(
            f"{who}: an activation must be a function, but got {wrong[0]!r}. Pass jax.nn.relu, for example."
        )
    return [chosen[0] or _sigmoid, *(one or jnp.tanh for one in chosen[1:])]


def _checked(width: int, w: Any, b: Any, gates: int, who: str) -> tuple[jax.Array, jax.Array | None]:
    if width % gates:
        raise ValueError(
            f"{who}: 'x' must be {gates} times as wide as the state, but is {width} wide. Project it with fc."
        )
    if b is not None:
        b = expect_array(b, who, "'b'", (width,))
    return expect_array(w, who, "'w'", (width // gates, width)), b


def _lstm_operands(width: int, w: Any, b: Any, peepholes: Any, state: Any, who: str) -> tuple[Any, Any, Sequence[Any]]:
    w, b = _checked(width, w, b, 4, who)
    if peepholes is not None:
        peepholes = expect_array(peepholes, who, "'peepholes'", (3, w.shape[0]))[:, None]
    if state is None:
        state = (None, None)
    if not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"{who}: the state must be a pair (h, c). Give None for a part that starts at zero.")
    return (w, w.T, peepholes), b, state


def _gru_operands(width: int, w: Any, b: Any, who: str) -> tuple[Any, Any]:
    w, b = _checked(width, w, b, 3, who)
    gates, candidate = jnp.split(w, [2 * w.shape[0]], 1)
    return (gates, candidate, gates.T, candidate.T), b


def _one_step(step: Callable[..., Rows], params: Any, x: Any, b: Any, state: Sequence[Any], who: str) -> Rows:
    x = expect_array(x, who, "'x'")
    shape = (*x.shape[:-1], params[0].shape[0])
    dtype = common_dtype(x, b, *params)

    def checked(part: Any) -> jax.Array:
        if part is None:
            return jnp.zeros(shape, dtype)
        return expect_array(part, who, "the state", shape)

    state = [checked(part) for part in state]
    params, x, b, state = jax.tree.map(lambda operand: operand.astype(sum_dtype(dtype)), (params, x, b, state))
    x, *rows = (part.reshape(math.prod(shape[:-1]), part.shape[-1]) for part in (x, *state))
    if b is not None:
        x = x + b[None]
    return tuple(part.reshape(shape).astype(dtype) for part in step(params, rows, (x,)))


def _refuse_dropout(cell: AutodiffCell, params: Any, state: Rows, rows: jax.Array, who: str) -> None:
    one_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), (state, (rows,)))
    if draws_masks(jax.make_jaxpr(cell.step)(params, *one_row)):
        raise ValueError(
            f"{who}: an activation draws a dropout mask, which would be the same at every step. Put the dropout in a "
            "cell of ops.sequence_scan, around ops.lstm_unit or ops.gru_unit."
        )


def _recur(
    cell: Cell, params: Any, x: Ragged, b: Any, initial: Sequence[Any], reverse: bool, who: str
) -> tuple[tuple[Ragged, ...], tuple[Pooled, ...]]:
    rows, index = distinct_rows(x)
    dtype = common_dtype(rows, b, *params)
    params, rows, b = jax.tree.map(lambda operand: operand.astype(sum_dtype(dtype)), (params, rows, b))
    if b is not None:
        rows = rows + b[None]
    shape = (x.offsets[-1].shape[0] - 1, params[0].shape[0])

    def checked(part: Any) -> jax.Array:
        if part is None:
            return jnp.zeros(shape, rows.dtype)
        part = one_per_sequence(part, x, who, "'initial'")
        return expect_array(part, who, "'initial'", shape).astype(rows.dtype)

    start = tuple(checked(part) for part in initial)
    if isinstance(cell, AutodiffCell):
        _refuse_dropout(cell, params, start, rows, who)
    params = vary(params, start, rows, index, x.offsets[-1])
    states, slot, final = recur(
        cell, params, start, ((rows, index),), x.offsets[-1], reverse=reverse, tuning=current_tuning()
    )
    outputs = tuple(Ragged(dictionary(part.astype(dtype), slot), x.offsets) for part in states)
    return outputs, tuple(as_pooled(part.astype(dtype), x) for part in final)


def dynamic_lstm(
    x: Ragged,
    w: Array,
    b: Array | None = None,
    *,
    peepholes: Array | None = None,
    initial: Sequence[Batch | None] | None = None,
    reverse: bool = False,
    gate_activation: Activation | None = None,
    candidate_activation: Activation | None = None,
    cell_activation: Activation | None = None,
) -> tuple[tuple[Ragged, ...], tuple[Pooled, ...]]:
    """An LSTM over inputs that are already projected. Its blocks of columns are candidate, input, forget and output.

    Args:
        x: vectors `[4H]`.
        w: `[H, 4H]`, the recurrent weights.
        b: `[4H]`.
        peepholes: `[3, H]`, from the cell to the input, forget and output gates.
        initial: `(h, c)`, each `[sequences, H]`; zeros by default.
        reverse: read each sequence from its end. Every output stays at the place of its input.
        gate_activation: of the three gates; the sigmoid by default.
        candidate_activation: of what the input gate lets in; tanh by default.
        cell_activation: of what the output gate lets out; tanh by default.

    Returns:
        `(h, c)` for each token, and the final `(h, c)` of each sequence. An empty sequence keeps its initial state.
    """
    who = "dynamic_lstm"
    chosen = (gate_activation, candidate_activation, cell_activation)
    params, b, initial = _lstm_operands(sequence_width(x, who, "'x'"), w, b, peepholes, initial, who)
    cell: Cell = _LSTM()
    if any(chosen):
        cell = AutodiffCell(_LSTMStep(*_activations(who, *chosen)))
    return _recur(cell, params, x, b, initial, reverse, who)


def lstm_unit(
    x: Array,
    state: Sequence[Array | None] | None,
    w: Array,
    b: Array | None = None,
    *,
    peepholes: Array | None = None,
    gate_activation: Activation | None = None,
    candidate_activation: Activation | None = None,
    cell_activation: Activation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `dynamic_lstm`: the next `(h, c)`, each `[..., H]`, from `x[..., 4H]`. A state of None is zeros."""
    who = "lstm_unit"
    params, b, state = _lstm_operands(width_of(x, who, "'x'"), w, b, peepholes, state, who)
    step = _LSTMStep(*_activations(who, gate_activation, candidate_activation, cell_activation))
    h, c = _one_step(step, params, x, b, state, who)
    return h, c


def dynamic_gru(
    x: Ragged,
    w: Array,
    b: Array | None = None,
    *,
    initial: Batch | None = None,
    reverse: bool = False,
    origin_mode: bool = False,
    gate_activation: Activation | None = None,
    candidate_activation: Activation | None = None,
) -> tuple[Ragged, Pooled]:
    """A GRU over inputs that are already projected. Its blocks of columns are update, reset and candidate.

    The reset gate applies before the candidate's product, and the new state is `(1 - update) * h + update * candidate`.

    Args:
        x: vectors `[3H]`.
        w: `[H, 3H]`, the recurrent weights.
        b: `[3H]`.
        initial: `[sequences, H]`; zeros by default.
        reverse: read each sequence from its end. Every output stays at the place of its input.
        origin_mode: swap the roles of `update` and `1 - update`.
        gate_activation: of the two gates; the sigmoid by default.
        candidate_activation: tanh by default.

    Returns:
        The state for each token, and the final state of each sequence. An empty sequence keeps its initial state.
    """
    who = "dynamic_gru"
    chosen = (gate_activation, candidate_activation)
    params, b = _gru_operands(sequence_width(x, who, "'x'"), w, b, who)
    gate, candidate = _activations(who, *chosen)
    cell: Cell = _GRU(origin_mode)
    if any(chosen):
        cell = AutodiffCell(_GRUStep(gate, candidate, origin_mode))
    (states,), (final,) = _recur(cell, params, x, b, (initial,), reverse, who)
    return states, final


def gru_unit(
    x: Array,
    state: Array | None,
    w: Array,
    b: Array | None = None,
    *,
    origin_mode: bool = False,
    gate_activation: Activation | None = None,
    candidate_activation: Activation | None = None,
) -> jax.Array:
    """One step of `dynamic_gru`: the next state `[..., H]`, from `x[..., 3H]`. A state of None is zeros."""
    who = "gru_unit"
    params, b = _gru_operands(width_of(x, who, "'x'"), w, b, who)
    gate, candidate = _activations(who, gate_activation, candidate_activation)
    return _one_step(_GRUStep(gate, candidate, origin_mode), params, x, b, (state,), who)[0]
