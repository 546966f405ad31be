"""Fluid's LSTM and GRU, and a cell of the user's own, on the kernel that runs every recurrence.

All gates of a step pass through one tanh, since σ(z) = tanh(z / 2) / 2 + 1 / 2, and the gates are saved for the
backward pass. Barriers stop XLA from computing an activation again in each consumer. States are at least float32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import unflatten

from fnets._core import (
    Array,
    Batch,
    Pooled,
    Ragged,
    aligned,
    as_pooled,
    common_dtype,
    creates_linen_parameter,
    describe,
    dictionary,
    distinct_rows,
    expect_array,
    expect_ragged,
    is_float,
    is_ragged,
    is_real,
    keep_rows,
    one_per_sequence,
    sequence_width,
    sum_dtype,
    take_rows,
    vary,
    varying_axes,
    widen,
)
from fnets.ops._kernels import Cell, Rows, current_tuning, recur

_keep = lax.optimization_barrier


def _sigmoid(z: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * z) + 0.5


def _outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return _keep(a.T) @ b


@dataclasses.dataclass(frozen=True)
class _LSTM:
    """Parameters: `w[H, 4H]`, its transpose, and peepholes `[3, 1, H]` or None."""

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        (w, _, peepholes), (h, c) = params, state
        z_g, z_i, z_f, z_o = jnp.split(x[0] + h @ w, 4, 1)
        if peepholes is not None:
            z_i, z_f = z_i + peepholes[0] * c, z_f + peepholes[1] * c
        g, i, f = _keep((jnp.tanh(z_g), _sigmoid(z_i), _sigmoid(z_f)))
        c = _keep(f * c + i * g)
        o = _keep(_sigmoid(z_o if peepholes is None else z_o + peepholes[2] * c))
        return (_keep(o * jnp.tanh(c)), c), (g, i, f, o)

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        (_, transposed, peepholes), (g, i, f, o), (d_h, d_c) = params, saved, d_new
        squashed = _keep(jnp.tanh(new[1]))
        d_o = _keep(d_h * squashed * o * (1 - o))
        d_c = d_c + d_h * o * (1 - squashed * squashed)
        d_c = _keep(d_c if peepholes is None else d_c + d_o * peepholes[2])
        d_g, d_i, d_f = _keep((d_c * i * (1 - g * g), d_c * g * i * (1 - i), d_c * old[1] * f * (1 - f)))
        d_z = _keep(jnp.concatenate([d_g, d_i, d_f, d_o], 1))
        d_c = d_c * f if peepholes is None else d_c * f + d_i * peepholes[0] + d_f * peepholes[1]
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

    def _share(self, update: jax.Array) -> jax.Array:
        return 1 - update if self.origin_mode else update

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        (h,), size = state, state[0].shape[1]
        gates = _keep(_sigmoid(x[0][:, : 2 * size] + h @ params[0]))
        candidate = _keep(jnp.tanh(x[0][:, 2 * size :] + (gates[:, size:] * h) @ params[1]))
        return (_keep(h + self._share(gates[:, :size]) * (candidate - h)),), (gates, candidate)

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        (h,), (d_h,), candidate = _keep(old), _keep(d_new), saved[1]
        update, reset = jnp.split(saved[0], 2, 1)
        share = self._share(update)
        d_candidate = _keep(d_h * share * (1 - candidate * candidate))
        d_gated = d_candidate @ params[3]
        d_update = d_h * (h - candidate if self.origin_mode else candidate - h) * update * (1 - update)
        d_gates = _keep(jnp.concatenate(_keep([d_update, d_gated * h * reset * (1 - reset)]), 1))
        d_h = d_h * (1 - share) + d_gated * reset + d_gates @ params[2]
        return (d_h,), (_keep(jnp.concatenate([d_gates, d_candidate], 1)),), (h, reset * h)

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        d_gates, d_candidate = map(_outer, kept, jnp.split(d_x[0], [2 * old[0].shape[1]], 1))
        return d_gates, d_candidate, jnp.zeros_like(params[2]), jnp.zeros_like(params[3])


def _checked(x: Ragged, w: Any, b: Any, gates: int, who: str) -> tuple[jax.Array, jax.Array | None]:
    width = sequence_width(x, who, "'x'")
    if width % gates:
        raise ValueError(
            f"{who}: 'x' must be {gates} times as wide as the state, but is {width} wide. Project it with fc."
        )
    b = None if b is None else expect_array(b, who, "'b'", (width,))
    return expect_array(w, who, "'w'", (width // gates, width)), b


def _recur(
    cell: Cell, params: Any, x: Ragged, b: Any, initial: Sequence[Any], reverse: bool, who: str
) -> tuple[tuple[Ragged, ...], tuple[Pooled, ...]]:
    rows, index = distinct_rows(x)
    dtype = common_dtype(rows, b, *params)
    params, rows, b = jax.tree.map(lambda operand: operand.astype(sum_dtype(dtype)), (params, rows, b))
    rows = rows if b is None else rows + b[None]
    shape = (x.offsets[-1].shape[0] - 1, params[0].shape[0])
    start = tuple(
        jnp.zeros(shape, rows.dtype)
        if part is None
        else expect_array(one_per_sequence(part, x, who, "'initial'"), who, "'initial'", shape).astype(rows.dtype)
        for part in initial
    )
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
) -> tuple[tuple[Ragged, ...], tuple[Pooled, ...]]:
    """An LSTM over inputs that are already projected. Its blocks of columns are candidate, input, forget and output.

    Args:
        x: vectors `[4H]`.
        w: `[H, 4H]`, the recurrent weights.
        b: `[4H]`.
        peepholes: `[3, H]`, from the cell to the input, forget and output gates.
        initial: `(h, c)`, each `[sequences, H]`; zeros by default.
        reverse: read each sequence from its end. Every output stays at the place of its input.

    Returns:
        `(h, c)` for each token, and the final `(h, c)` of each sequence, which for an empty one is the initial.
    """
    who = "dynamic_lstm"
    w, b = _checked(x, w, b, 4, who)
    if peepholes is not None:
        peepholes = expect_array(peepholes, who, "'peepholes'", (3, w.shape[0]))[:, None]
    if initial is not None and not (isinstance(initial, tuple | list) and len(initial) == 2):
        raise TypeError(f"{who}: 'initial' must be a pair (h, c). Give None for a part that starts at zero.")
    return _recur(_LSTM(), (w, lax.stop_gradient(w).T, peepholes), x, b, initial or (None, None), reverse, who)


def dynamic_gru(
    x: Ragged,
    w: Array,
    b: Array | None = None,
    *,
    initial: Batch | None = None,
    reverse: bool = False,
    origin_mode: bool = False,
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

    Returns:
        The state for each token, and the final state of each sequence, which for an empty one is the initial.
    """
    w, b = _checked(x, w, b, 3, "dynamic_gru")
    gates, candidate = jnp.split(w, [2 * w.shape[0]], 1)
    params = (gates, candidate, *lax.stop_gradient((gates.T, candidate.T)))
    (states,), (final,) = _recur(_GRU(origin_mode), params, x, b, (initial,), reverse, "dynamic_gru")
    return states, final


def _pull_back(function: Callable[[Any], Rows], point: Any, cotangents: Rows) -> Any:
    """A vector-Jacobian product in which an integer stands for its own gradient."""
    outputs, pull = jax.vjp(function, point)
    (gradients,) = pull(
        tuple(
            d if is_float(out) else jnp.zeros(out.shape, jax.dtypes.float0)
            for d, out in zip(cotangents, outputs, strict=True)
        )
    )
    return jax.tree.map(lambda value, d: d if is_float(value) else value, point, gradients)


@dataclasses.dataclass(frozen=True)
class _Differentiated:
    """A cell whose backward pass computes the step again, under automatic differentiation."""

    step: Callable[[Any, Rows, Rows], Rows]

    def forward(self, params: Any, state: Rows, x: Rows) -> tuple[Rows, Rows]:
        return self.step(params, state, x), ()

    def backward(self, params: Any, old: Rows, new: Rows, x: Rows, saved: Rows, d_new: Rows) -> tuple[Rows, Rows, Rows]:
        d_old, d_x = _pull_back(lambda point: self.step(params, *point), (old, x), d_new)
        return d_old, d_x, d_new

    def weights(self, params: Any, old: Rows, new: Rows, x: Rows, kept: Rows, d_x: Rows) -> Any:
        return _pull_back(lambda point: self.step(point, old, x), params, kept)


def _trace_cell(cell: Callable[[Any, Any], Any], state: Any, tokens: Any, others: Any) -> tuple[Any, Any]:
    """The cell's jaxpr and the shapes of its result, for one row of these arrays.

    Inside `shard_map` the rows vary wherever these arrays, `others` or what the cell closes over do.
    """
    rows = vary(jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), (state, tokens)), state, tokens, others)
    traced, result = jax.make_jaxpr(lambda rows: cell(*rows), return_shape=True)(rows)
    if any(map(creates_linen_parameter, traced.eqns)):
        raise ValueError(
            "sequence_scan: a Flax layer is first used inside the cell, and parameters cannot be created there. Build "
            "the layer outside the cell and call it once before the scan, as in gru = nn.GRUCell(8); "
            "gru(jnp.zeros(8), jnp.zeros(x.row_shape))."
        )
    if varying_axes(traced.consts) - varying_axes(rows):
        return _trace_cell(cell, state, tokens, (others, traced.consts))
    return traced, result


def sequence_scan(
    cell: Callable[[Any, Any], tuple[Any, Any]], initial: Any, x: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `state, y = cell(state, token)` along each sequence.

    The cell sees one token of one sequence, with no batch axis. It may close over parameters, which get gradients. It
    must be pure: in a Linen module, call each of its layers once before the scan, which creates their parameters.

    Args:
        initial: a pytree of arrays `[sequences, ...]`.
        x: a Ragged, or a pytree of Raggeds with the same lengths.
        reverse: read each sequence from its end. Every output stays at the place of its input.

    Returns:
        A Ragged for each array in `y`, and the final state of each sequence, which for an empty one is the initial.

    >>> x = Ragged.from_sequences([[1, 2, 3], [], [5]])
    >>> totals, final = sequence_scan(lambda total, n: (total + n, total + n), jnp.zeros(3, jnp.int32), x)
    >>> totals.to_list(), final.tolist()
    ([[1, 3, 6], [], [5]], [6, 0, 5])
    """
    who = "sequence_scan"
    members, x_tree = jax.tree.flatten(x, is_leaf=is_ragged)
    first = expect_ragged(members[0] if members and is_ragged(members[0]) else x, who, "'x'")
    inputs = [distinct_rows(aligned(member, first, who, "each member of 'x'")) for member in members]
    parts, state_tree = jax.tree.flatten(initial, is_leaf=is_ragged)
    parts = [one_per_sequence(part, first, who, "each array in 'initial'") for part in parts]

    if any(jnp.issubdtype(part.dtype, jax.dtypes.prng_key) for part in parts):
        raise TypeError(f"{who}: 'initial' cannot hold random keys. Carry jax.random.key_data(keys) instead.")

    state, tables = unflatten(state_tree, parts), unflatten(x_tree, (table for table, _ in inputs))
    traced, result = _trace_cell(cell, state, tables, (inputs, first.offsets[-1]))
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{who}: the cell must return a pair (state, y), but returned {describe(result)}.")
    expected = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[1:])}", state)
    found = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", result[0])
    if expected != found:
        raise TypeError(
            f"{who}: the cell must return a state like one row of 'initial', {expected}, but returned {found}. "
            "Give 'initial' that structure, shape and dtype."
        )
    outputs, y_tree = jax.tree.flatten(result[1])
    consts = [jnp.asarray(const) for const in traced.consts]
    dtypes = [array.dtype for array in (*consts, *(table for table, _ in inputs))]

    def step(params: Any, state: Rows, token: Rows) -> Rows:
        # Parameters and tables come widened, so that their gradients add up in at least float32.
        narrowed = [a.astype(dtype) if is_float(a) else a for a, dtype in zip((*params, *token), dtypes, strict=True)]
        one = jax.vmap(lambda *rows: jax.core.eval_jaxpr(traced.jaxpr, narrowed[: len(params)], *rows))
        return vary(tuple(one(*state[: len(parts)], *narrowed[len(params) :])), state)

    count = first.offsets[-1].shape[0] - 1
    states, slot, final = recur(
        _Differentiated(step),
        [widen(const) if is_float(const) else const for const in consts],
        (*parts, *(jnp.zeros((count, *y.shape), y.dtype) for y in outputs)),
        tuple((widen(table), index) for table, index in inputs),
        first.offsets[-1],
        reverse=reverse,
        tuning=current_tuning(),
    )
    ys = (
        Ragged(dictionary(y, slot) if is_float(y) else keep_rows(is_real(first), take_rows(y, slot)), first.offsets)
        for y in states[len(parts) :]
    )
    return unflatten(y_tree, ys), unflatten(state_tree, (as_pooled(part, first) for part in final[: len(parts)]))
