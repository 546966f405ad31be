"""Any score between the tokens of two sequences, reduced without a table of all pairs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Ragged,
    align,
    capacity,
    either,
    entry_flags,
    iota,
    is_array,
    is_real,
    is_static,
    keep_rows,
    per_row,
    spoil_sequences,
    sum_dtype,
    take_rows,
    widen,
)
from fnets.ops._integers import int32_if_short
from fnets.ops._kernels import (
    Closure,
    Partners,
    Tiles,
    Tuning,
    best_rows,
    current_tuning,
    log_sum_exp_of_pairs,
    sum_of_pairs,
    trace_closure,
)
from fnets.ops._pair_scores import mixes_rows, pair_width, with_dot_products
from fnets.ops._tokens import beside, first_member, locate
from fnets.runtime import describe, is_ragged

_WHO = "pair_reduce"
_KINDS = ("sum", "max", "logsumexp")
_LEAST_TILE = 4
_MOST_TILES_AT_ONCE = 256


def _members(tree: Any, argument: str) -> tuple[list[Ragged], Any, jax.Array | None]:
    """The Raggeds of a pytree, all with the offsets of the first; its structure; and the sequences to spoil."""
    members, structure = jax.tree.flatten(tree, is_leaf=is_ragged)
    first = first_member(tree, _WHO, argument)
    bad = None
    for number, member in enumerate(members):
        members[number], differs = align(member, first, _WHO, f"each member of {argument}")
        bad = either(bad, differs)
    for member in members:
        if jnp.issubdtype(member.dtype, jnp.complexfloating):
            raise TypeError(f"{_WHO}: {argument} holds complex numbers. Pass their two parts as floats.")
    return members, structure, bad


def _result_dtype(dtype: np.dtype, kind: str) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype
    if kind == "logsumexp":
        return np.dtype(np.float32)
    return int32_if_short(dtype)


def _traced(f: Any, kind: str, tokens: tuple[Any, Any], others: Any) -> tuple[Closure, jax.ShapeDtypeStruct]:
    """`f` for one pair of tokens like these, in at least 32 bits, and the type of a token of the result."""
    if not callable(f):
        raise TypeError(f"{_WHO}: 'f' must be a function, but got {describe(f)}. Try lambda a, b: (a * b).sum(-1).")
    result_types = []

    def of_one_pair(a: Any, b: Any) -> jax.Array:
        scores = f(*jax.tree.map(lambda token: token[None], (a, b)))
        if not is_array(scores) or scores.shape[:1] != (1,) or jnp.iscomplexobj(scores):
            raise ValueError(
                f"{_WHO}: 'f' takes two arrays of rows, and must return real numbers with a row for each pair of rows. "
                f"For one pair it returned {describe(scores)}. Reduce over the last axis only, as (a * b).sum(-1) does."
            )
        dtype = _result_dtype(scores.dtype, kind)
        result_types.append(jax.ShapeDtypeStruct(scores.shape[1:], dtype))
        return jnp.asarray(scores[0]).astype(sum_dtype(dtype))

    score = trace_closure(of_one_pair, tokens, others, f"{_WHO}: 'f'")
    if mixes_rows(f, tokens, score):
        raise ValueError(
            f"{_WHO}: 'f' mixes its rows, as b.mean(), a softmax over the rows or a @ b.T does. Each row is another "
            "pair, from any sequence, so work along the last axes only, as (a * b).sum(-1) does."
        )
    return with_dot_products(score, len(jax.tree.leaves(tokens[0]))), result_types[0]


def _tiles(tuning: Tuning, width: int, x: Ragged, y: Ragged) -> Tiles:
    """Tiles that suit the lengths which the shapes suggest, for a function with so many numbers for each pair."""
    short, usual = tuning.pair_tiles
    count = x.offsets[-1].shape[0] - 1
    pairs = max(tuning.pair_entries // width, 1)
    longest = max(1 << (math.isqrt(pairs).bit_length() - 1), _LEAST_TILE)
    sizes = []
    for tokens in (capacity(x), capacity(y)):
        is_short = is_static(tokens, count) and tokens < usual * count
        size = short if is_short else usual
        sizes.append(min(size, longest))
    at_once = min(max(pairs // math.prod(sizes), 1), _MOST_TILES_AT_ONCE)
    if is_static(capacity(x), count):
        at_once = min(at_once, capacity(x) // sizes[0] + count)
    return Tiles(sizes[0], sizes[1], at_once)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ChosenScore:
    """The score in the channels for which a token of x has chosen this row of y, and zero in the others."""

    score: Closure

    def __call__(self, x: tuple[Any, jax.Array], y: tuple[Any, jax.Array]) -> jax.Array:
        return jnp.where(x[1] == y[1], self.score(x[0], y[0]), 0)


def _maxima(score: Closure, x: Any, y: Any, partners: Partners, tiles: Tiles) -> tuple[jax.Array, jax.Array]:
    """The maxima, and their rows in y. The scores at those rows are computed again, with their gradients."""
    rows = best_rows(score, x, y, partners, tiles)
    if math.prod(rows.shape[1:]) == 1:  # Each token is then a sequence with one partner.
        chosen = rows.reshape(rows.shape[0])
        each = Partners(iota(rows.shape[0] + 1), jnp.maximum(chosen, 0), (chosen >= 0).astype(jnp.int32))
        return sum_of_pairs(score, x, y, each, Tiles(1, 1, min(tiles.x * tiles.at_once, _MOST_TILES_AT_ONCE))), rows
    row_numbers = iota(jax.tree.leaves(y)[0].shape[0])
    return sum_of_pairs(_ChosenScore(score), (x, rows), (y, row_numbers), partners, tiles), rows


def _reduced(kind: str, tiles: Tiles, score: Closure, x: Any, y: Any, partners: Partners) -> tuple[jax.Array, Any]:
    """The results, and for "max" the position of each maximum."""
    if kind == "sum":
        return sum_of_pairs(score, x, y, partners, tiles), None
    tokens = jax.tree.leaves(x)[0].shape[0]
    if kind == "logsumexp":
        has_partner = entry_flags(partners.lengths > 0, partners.offsets, tokens)
        return keep_rows(has_partner, log_sum_exp_of_pairs(score, x, y, partners, tiles)), None
    maxima, rows = _maxima(score, x, y, partners, tiles)
    starts = take_rows(partners.starts, locate(partners.offsets, tokens)[0])
    return maxima, jnp.where((rows < 0) | jnp.isneginf(maxima), -1, rows - per_row(starts, rows))


@overload
def pair_reduce(
    f: Callable[[Any, Any], jax.Array], x: Any, y: Any, kind: str, *, return_positions: Literal[False] = False
) -> Ragged: ...
@overload
def pair_reduce(
    f: Callable[[Any, Any], jax.Array], x: Any, y: Any, kind: str, *, return_positions: Literal[True]
) -> tuple[Ragged, Ragged]: ...
def pair_reduce(
    f: Callable[[Any, Any], jax.Array], x: Any, y: Any, kind: str, *, return_positions: bool = False
) -> Ragged | tuple[Ragged, Ragged]:
    """For each token of `x`, reduce its scores with all tokens of the same sequence in `y`. With none, the result is 0.

    Memory grows with the tokens, and not with the pairs. A dot product of the two sides runs as a matrix product. Work
    on one side alone, such as a projection, is quicker before the call. Each eager call compiles, so use `jit`.

    Args:
        f: `f(a, b)` takes tokens of `x` and of `y` as two arrays `[pairs, ...]`, and returns a score for each pair,
            `[pairs]` or `[pairs, ...]`. It must treat each row on its own, and draw no random numbers. It may close
            over parameters, which get gradients. In a Linen module, call each of its layers once before.
        x: a Ragged, or a pytree of Raggeds with the same lengths, such as `(vectors, positions)`.
        y: the same, with as many sequences as `x`, of any lengths.
        kind: "sum", "max" or "logsumexp". Each entry of a score is reduced on its own. Among equal maxima the earliest
            takes the whole gradient, and NaN counts as the greatest.
        return_positions: with "max", also return the int32 position of each maximum in its sequence of `y`. It is -1
            if that sequence is empty, or if all scores are minus infinity.

    Returns:
        A Ragged with the lengths of `x`, whose tokens have the shape of a score.

    >>> x = Ragged.from_sequences([[1.0, 5.0], [2.0]])
    >>> y = Ragged.from_sequences([[0.0, 4.0, 9.0], []])
    >>> closeness, nearest = pair_reduce(lambda a, b: -abs(a - b), x, y, "max", return_positions=True)
    >>> closeness.to_list(), nearest.to_list()
    ([[-1.0, -1.0], [0.0]], [[0, 1], [-1]])
    """
    if kind not in _KINDS:
        raise ValueError(
            f"{_WHO}: unknown kind {kind!r}. Choose one of {', '.join(_KINDS)}. For a minimum, negate the score. For "
            "a mean, divide the sum by y.lengths. For the position of a maximum, pass return_positions=True."
        )
    if return_positions and kind != "max":
        raise ValueError(f"{_WHO}: only a maximum has a position, but the kind is {kind!r}. Pass 'max'.")
    xs, x_structure, bad = _members(x, "'x'")
    ys, y_structure, bad_in_y = _members(y, "'y'")
    first = xs[0]
    starts, lengths, differs = beside(ys[0], first, bad_in_y, _WHO, "'y'")
    bad = either(bad, differs)
    partners = Partners(jnp.asarray(first.offsets[-1]), starts, lengths)

    tables = (x_structure.unflatten(m.values for m in xs), y_structure.unflatten(m.values for m in ys))
    tokens = jax.tree.map(lambda table: jnp.zeros(table.shape[1:], table.dtype), tables)
    score, like = _traced(f, kind, tokens, (tables, partners))
    if lengths.shape[0] == 0:
        values = jnp.zeros((capacity(first), *like.shape), like.dtype)
        positions = jnp.zeros(values.shape, jnp.int32)
    else:
        tiles = _tiles(current_tuning(), pair_width(score, len(xs)), first, ys[0])
        run = jax.jit(functools.partial(_reduced, kind, tiles))
        values, positions = run(score, *jax.tree.map(widen, tables), partners)

    def finished(rows: jax.Array) -> Ragged:
        return spoil_sequences(Ragged(keep_rows(is_real(first), rows), first.offsets), bad)

    if return_positions:
        return finished(values.astype(like.dtype)), finished(positions)
    return finished(values.astype(like.dtype))
