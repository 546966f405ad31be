"""Pools, and the softmax within a sequence.

Each sequence is cut into blocks of a few tokens. A block's lookups and their reduction are written out term by term,
which XLA fuses into one vectorised pass that never stores the tokens; a reduction over a gathered axis is many times
slower. Only the blocks' results are scattered. A max pool finds its winners without gradients and then reads just those
entries, so its backward pass touches one token for each sequence and channel. After a convolution it goes straight to
the rows and the taps, and leaves out products with tables that would be nearly all zeros.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    RISING,
    Factors,
    Lookups,
    Pooled,
    Ragged,
    as_pooled,
    capacity,
    ceil_div,
    dictionary,
    distinct_rows,
    expect_ragged,
    iota,
    is_among,
    is_dictionary,
    is_float,
    is_real,
    is_static,
    jit_stored,
    keep_rows,
    once,
    owners,
    per_row,
    resize,
    spread,
    store_of,
    sum_dtype,
    take_rows,
    vary,
    widen,
    with_derivatives,
)
from fnets.ops._integers import widen_integers
from fnets.ops._kernels import Tuning, current_tuning
from fnets.runtime import offsets_of

_KINDS = ("sum", "average", "sqrt", "max", "first", "last")


class _Blocks(NamedTuple):
    owner: jax.Array  # [blocks]; blocks of padding have the number of sequences.
    start: jax.Array  # [blocks], the first token.
    end: jax.Array  # [blocks], one past the sequence's last token.


def _blocks(offsets: jax.Array, tokens: Any, size: int) -> _Blocks:
    count = tokens // size + offsets.shape[0] - 1
    firsts = offsets_of(ceil_div(jnp.diff(offsets), size))
    owner = owners(firsts, count)
    start = take_rows(offsets, owner) + (iota(count) - take_rows(firsts, owner)) * size
    return _Blocks(owner, start, take_rows(offsets, jnp.minimum(owner + 1, offsets.shape[0] - 1)))


def _add_lookups(rows: jax.Array, index: jax.Array, save: bool) -> tuple[jax.Array, None]:
    """The sum over k of `rows[index[k]]`, leaving out the index one past the rows."""
    rows = once(resize(rows, rows.shape[0] + 1))
    return functools.reduce(operator.add, (take_rows(rows, at) for at in index)), None


def _add_lookups_backward(operands: Any, _sums: jax.Array, _saved: None, cotangent: jax.Array) -> tuple[Any, ...]:
    rows, index = operands  # Automatic differentiation would give each term a table of its own.
    return lax.scan(lambda total, at: (total.at[at].add(cotangent, mode="drop"), None), jnp.zeros_like(rows), index)


def _sum(x: Ragged, block: int) -> jax.Array:
    offsets = x.offsets[-1]
    tokens = capacity(x)
    if not (is_dictionary(x) and is_float(x)):
        values = widen(widen_integers(x.values))
        return jax.ops.segment_sum(values, owners(offsets, tokens), offsets.shape[0] - 1)
    rows, index = distinct_rows(x)
    blocks = _blocks(offsets, tokens, block)
    token = blocks.start[None] + iota(block)[:, None]
    at = jnp.where(token < blocks.end[None], take_rows(index, jnp.minimum(token, tokens - 1)), rows.shape[0])
    sums = with_derivatives(_add_lookups, _add_lookups_backward, *vary((widen(rows), at)))
    return jax.ops.segment_sum(sums, blocks.owner, offsets.shape[0] - 1)


def _entries(store: Lookups, tokens: jax.Array) -> jax.Array:
    """Channel c of token `tokens[i, c]`."""
    channel = jnp.broadcast_to(iota(tokens.shape[1])[None], tokens.shape)
    terms = [
        widen(table).at[take_rows(index, tokens), channel].get(mode="promise_in_bounds").astype(table.dtype)
        for table, index in zip(store.tables, store.indices, strict=True)
    ]
    return store.combine(terms)


def _winners(store: Lookups, offsets: jax.Array, block: int) -> jax.Array:
    """The earliest token at which each sequence has its maximum in each channel. NaN wins."""
    if all(is_among(activation, RISING) for activation in store.pending):
        store = dataclasses.replace(store, pending=())
    tokens = store.shape[0]
    count = offsets.shape[0] - 1
    blocks = _blocks(offsets, tokens, block)

    def token(start: jax.Array, end: jax.Array, step: Any) -> jax.Array:
        return jnp.clip(jnp.minimum(start + step, end - 1), 0, tokens - 1)

    members = store.reindexed(token(blocks.start[None], blocks.end[None], iota(block)[:, None]))
    indices = lax.optimization_barrier(members.indices)
    terms = (dataclasses.replace(members, indices=tuple(index[k] for index in indices)).decode() for k in range(block))
    local = once(functools.reduce(jnp.maximum, terms))
    best = take_rows(jax.ops.segment_max(local, blocks.owner, count + 1), blocks.owner)
    candidates = jnp.where((local == best) | (local != local), blocks.start[:, None], tokens)
    start = jnp.minimum(jax.ops.segment_min(candidates, blocks.owner, count), tokens)

    def challenge(step: jax.Array, leader: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        at = token(start, offsets[1:, None], step)
        value = _entries(store, at)
        wins = (step == 0) | (value > leader[1]) | (value != value)
        return jnp.where(wins, at, leader[0]), jnp.where(wins, value, leader[1])

    leader = vary((start, jnp.zeros(start.shape, store.dtype)))
    return lax.fori_loop(jnp.int32(0), jnp.int32(block), challenge, leader)[0]


@jax.custom_jvp
def _from_factors(entries: jax.Array, factors: Factors, at: jax.Array) -> jax.Array:
    """`entries[i, c]`, known to be the bias plus the sum over k of `rows[at[i, k, c]] · taps[k, :, c]`."""
    return entries


@_from_factors.defjvp
def _from_factors_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    entries, factors, at = primals

    def computed(factors: Factors) -> jax.Array:
        rows, taps, bias = jax.tree.map(lambda x: x.astype(sum_dtype(entries.dtype)), factors)
        total = jnp.einsum("ikcd,kdc->ic", take_rows(rows, at), taps)
        if bias is not None:
            total += bias[None]
        return total.astype(entries.dtype)

    return _from_factors(*primals), jax.jvp(computed, (factors,), (tangents[1],))[1]


def _from_factors_forward(entries: jax.Array, factors: Factors, at: jax.Array, save: bool) -> tuple[jax.Array, None]:
    return _from_factors(entries, factors, at), None


def _from_factors_backward(
    block: int, operands: Any, _entries: jax.Array, _saved: None, cotangent: jax.Array
) -> tuple[Any, ...]:
    _, factors, at = operands
    d = widen(cotangent)
    rows = factors.rows.astype(d.dtype)
    columns = factors.taps.astype(d.dtype).swapaxes(1, 2)

    def into_rows(total: jax.Array, sequence: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        d_pooled, windows = sequence
        parts = (d_pooled[None, :, None] * columns).reshape(-1, rows.shape[1])
        return total.at[windows.reshape(-1)].add(parts, mode="promise_in_bounds", wrap_negative_indices=False), None

    def into_taps(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        terms = (d_pooled[None, :, None] * take_rows(rows, windows) for d_pooled, windows in zip(*group, strict=True))
        return functools.reduce(operator.add, terms, total), None

    groups = tuple(resize(x, ceil_div(len(x), block) * block).reshape(-1, block, *x.shape[1:]) for x in (d, at))
    d_rows, _ = lax.scan(into_rows, jnp.zeros_like(rows), (d, at))
    d_columns, _ = lax.scan(into_taps, jnp.zeros_like(columns), groups)
    d_taps = d_columns.swapaxes(1, 2)
    d_bias = None if factors.bias is None else d.sum(0)
    gradients = Factors(d_rows, d_taps, d_bias)
    return None, jax.tree.map(lambda gradient, like: gradient.astype(like.dtype), gradients, factors), None


def _max(x: Ragged, tuning: Tuning) -> jax.Array:
    store = store_of(x)
    if not isinstance(store, Lookups):
        store = dictionary(keep_rows(is_real(x), store), iota(capacity(x)))
    flat = tuple(table.reshape(table.shape[0], math.prod(x.row_shape)) for table in store.tables)
    store = dataclasses.replace(store, tables=flat)
    winners = _winners(lax.stop_gradient(store), x.offsets[-1], tuning.pool_block)
    count = winners.shape[0]
    rows = flat[0].shape[0]
    winners = keep_rows(jnp.diff(x.offsets[-1]) > 0, winners, spread(count, capacity(x))[:, None])
    if store.factors is None or not is_static(count, rows) or rows < count * tuning.sparse_from:
        return _entries(store, winners).reshape(count, *x.row_shape)
    entries = _entries(lax.stop_gradient(dataclasses.replace(store, pending=())), winners)
    at = jnp.stack([take_rows(index, winners) for index in store.indices], 1)
    backward = functools.partial(_from_factors_backward, tuning.pool_block)
    return store.combine([with_derivatives(_from_factors_forward, backward, *vary((entries, store.factors, at)))])


@functools.partial(jit_stored, static_argnames=("kind", "tuning"))
def _pool(x: Ragged, pad_value: Any, kind: str, tuning: Tuning) -> jax.Array:
    offsets = x.offsets[-1]
    lengths = jnp.diff(offsets)
    if lengths.shape[0] == 0:
        return jnp.zeros((0, *x.row_shape), x.dtype)
    if kind == "max":
        pooled = _max(x, tuning)
    elif kind in ("first", "last"):
        at = offsets[:-1] if kind == "first" else offsets[1:] - 1
        at = jnp.where(lengths > 0, jnp.clip(at, 0, capacity(x) - 1), spread(lengths.shape[0], capacity(x)))
        if isinstance(store_of(x), Lookups):
            pooled = store_of(x).at(at)
        else:
            pooled = take_rows(x.values, at)
    else:
        pooled = _sum(x, 2 * tuning.pool_block)
        if kind != "sum":
            if not is_float(x):
                pooled = pooled.astype(jnp.float32)
            size = per_row(jnp.maximum(lengths, 1).astype(pooled.dtype), pooled)
            if kind == "sqrt":
                size = jnp.sqrt(size)
            pooled = pooled / size
        if is_float(x):
            pooled = pooled.astype(x.dtype)
    return keep_rows(lengths > 0, pooled, pad_value)


def sequence_pool(x: Ragged, kind: str, *, pad_value: float = 0) -> Pooled:
    """One row for each sequence: `[sequences, ...]`, or for nested input a Ragged with one level fewer.

    Args:
        kind: "sum", "average" (or "mean"), "sqrt" (the sum over the root of the length), "max", "first" or "last".
            Among equal maxima, the earliest takes the whole gradient.
        pad_value: the result for an empty sequence.

    >>> sequence_pool(Ragged.from_sequences([[-3.0, -1.0], [], [5.0]]), "max").tolist()
    [-1.0, 0.0, 5.0]
    """
    expect_ragged(x, "sequence_pool", "'x'")
    if kind not in (*_KINDS, "mean"):
        raise ValueError(f"sequence_pool: unknown kind {kind!r}. Choose one of {', '.join(_KINDS)}.")
    return as_pooled(_pool(x, pad_value, kind=kind, tuning=current_tuning()), x)


@jit_stored
def _softmax(x: Ragged) -> Ragged:
    offsets = x.offsets[-1]
    real = is_real(x)
    owner = owners(offsets, capacity(x))
    count = offsets.shape[0] - 1
    scores = keep_rows(real, widen(x.values))
    top = resize(jax.ops.segment_max(lax.stop_gradient(scores), owner, count), count + 1)
    weights = jnp.exp(scores - take_rows(top, owner))
    totals = jax.ops.segment_sum(weights, owner, count + 1)
    return Ragged(keep_rows(real, weights / take_rows(totals, owner)).astype(x.dtype), x.offsets)


def sequence_softmax(x: Ragged) -> Ragged:
    """The softmax over the tokens of each sequence, for each channel on its own."""
    if not is_float(expect_ragged(x, "sequence_softmax", "'x'")):
        raise TypeError(f"sequence_softmax: 'x' must hold floats, but holds {x.dtype}. Cast it to float32.")
    return _softmax(x)
