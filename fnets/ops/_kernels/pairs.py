"""The loops under `pair_reduce`, whose memory grows with the tokens and not with the pairs.

A tile holds tokens of one sequence of x, and meets that sequence's partners in y a tile at a time. Past a sequence's
end it repeats the last token, so the score function sees only real pairs, and nothing passes between sequences. Several
tiles advance side by side. They are ordered by their number of partners, so that those of one step end together. The
backward pass computes the scores again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Size, ceil_div, iota, is_float, keep_rows, owners, take_rows, vary, with_derivatives
from fnets.ops._kernels.closures import add_gradients, pull_back
from fnets.runtime import offsets_of

Score = Callable[[Any, Any], jax.Array]  # Of one token of x and one of y. It is a pytree of its constants.


class Partners(NamedTuple):
    """Sequence i of x is paired with `lengths[i]` tokens of y, from `starts[i]` on."""

    offsets: jax.Array  # Of x.
    starts: jax.Array
    lengths: jax.Array


@dataclasses.dataclass(frozen=True)
class Tiles:
    x: int  # Tokens of x in a tile.
    y: int
    at_once: int


class _Plan(NamedTuple):
    """For each tile of x, in the order of the work. Entries after the last real tile repeat that tile."""

    first: jax.Array
    end: jax.Array  # Of its sequence.
    y_start: jax.Array
    y_length: jax.Array
    real_tiles: jax.Array  # Their number.


class _Tokens(NamedTuple):
    """`[tiles, tokens]` each, for one side of a step."""

    rows: jax.Array
    is_own: jax.Array  # False where a token is repeated.

    def take(self, tables: Any) -> Any:
        return jax.tree.map(lambda table: take_rows(table, self.rows), tables)

    def add_to(self, totals: Any, parts: Any) -> Any:
        def add(total: jax.Array, part: jax.Array) -> jax.Array:
            if not is_float(total):
                return total
            return total.at[self.targets].add(part, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(add, totals, parts)

    @property
    def targets(self) -> jax.Array:
        return jnp.where(self.is_own, self.rows, -1)


def _plan(partners: Partners, tokens: Size, tiles: Tiles) -> _Plan:
    offsets, starts, lengths = partners
    order = jnp.argsort(-lengths).astype(jnp.int32)
    tiles_of_each = jnp.where(lengths > 0, ceil_div(jnp.diff(offsets), tiles.x), 0)
    first_tiles = offsets_of(take_rows(tiles_of_each, order))
    count = first_tiles[-1]
    room = tokens // tiles.x + lengths.shape[0] + tiles.at_once
    tile = jnp.minimum(iota(room), jnp.maximum(count - 1, 0))
    rank = jnp.minimum(take_rows(owners(first_tiles, room), tile), lengths.shape[0] - 1)
    sequence = take_rows(order, rank)
    first = take_rows(offsets, sequence) + (tile - take_rows(first_tiles, rank)) * tiles.x
    end = take_rows(offsets, sequence + 1)
    return _Plan(first, end, take_rows(starts, sequence), take_rows(lengths, sequence), count)


def _over_tiles(tiles: Tiles, plan: _Plan, visit: Callable[[_Tokens, _Plan, Any], Any], carry: Any) -> Any:
    """Call `visit(tokens of x, the plan of these tiles, carry)` for each step."""

    def step(number: jax.Array, carry: Any) -> Any:
        start = number * tiles.at_once
        first, end, y_start, y_length = (take_rows(column, start + iota(tiles.at_once)) for column in plan[:-1])
        own = _Plan(first, end, y_start, y_length, plan.real_tiles)
        rows = own.first[:, None] + iota(tiles.x)[None]
        is_own = (rows < own.end[:, None]) & (start + iota(tiles.at_once) < plan.real_tiles)[:, None]
        return visit(_Tokens(jnp.minimum(rows, own.end[:, None] - 1), is_own), own, carry)

    return lax.fori_loop(jnp.int32(0), ceil_div(plan.real_tiles, tiles.at_once), step, vary(carry, plan))


def _over_partners(tiles: Tiles, plan: _Plan, visit: Callable[[_Tokens, Any], Any], carry: Any) -> Any:
    """Call `visit(tokens of y, carry)` until the tiles of one step have met all their partners."""

    def step(number: jax.Array, carry: Any) -> Any:
        positions = number * tiles.y + iota(tiles.y)[None]
        rows = plan.y_start[:, None] + jnp.minimum(positions, plan.y_length[:, None] - 1)
        return visit(_Tokens(rows, positions < plan.y_length[:, None]), carry)

    return lax.fori_loop(jnp.int32(0), ceil_div(plan.y_length[0], tiles.y), step, vary(carry, plan))


def _scores(score: Score, x: Any, y: Any) -> jax.Array:
    """`[tiles, tokens of y, tokens of x, ...]`. A reduction over a leading axis is the quicker one."""
    return jax.vmap(jax.vmap(jax.vmap(score, (0, None)), (None, 0)))(x, y)


def _score_type(score: Score, x: Any, y: Any) -> jax.ShapeDtypeStruct:
    """The shape and the dtype of one pair's score."""
    first_tokens = jax.tree.map(lambda table: table[0], (x, y))
    return jax.eval_shape(score, *first_tokens)


def _reduce(tiles: Tiles, score: Score, x: Any, y: Any, plan: _Plan, start: Any, update: Callable[..., Any]) -> Any:
    """For each token of x, the last of `state = update(state, scores, tokens of y)`, or `start` if it has no partner.

    `start` is a pytree of scalars, and each becomes an array with the shape of a score.
    """
    shape = _score_type(score, x, y).shape

    def filled(*rows: Size) -> Any:
        return jax.tree.map(lambda value: jnp.full((*rows, *shape), value), start)

    def visit_tiles(of_x: _Tokens, own: _Plan, results: Any) -> Any:
        x_tiles = of_x.take(x)

        def visit(of_y: _Tokens, state: Any) -> Any:
            return update(state, _scores(score, x_tiles, of_y.take(y)), of_y)

        def store(result: jax.Array, part: jax.Array) -> jax.Array:
            return result.at[of_x.targets].set(part, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(store, results, _over_partners(tiles, own, visit, filled(tiles.at_once, tiles.x)))

    return _over_tiles(tiles, plan, visit_tiles, filled(jax.tree.leaves(x)[0].shape[0]))


def _gradients(tiles: Tiles, operands: Any, by_token: Any, cotangent_of: Callable[..., jax.Array]) -> tuple[Any, ...]:
    """The gradients of the score, x and y. `cotangent_of(scores, rows)` gets the tiles' rows of `by_token`."""
    score, x, y, plan = operands

    def visit_tiles(of_x: _Tokens, own: _Plan, totals: Any) -> Any:
        x_tiles = of_x.take(x)
        by_tile = jax.tree.map(lambda rows: rows[:, None], of_x.take(by_token))

        def visit(of_y: _Tokens, totals: Any) -> Any:
            d_score, d_x_tiles, d_y = totals
            point = (score, x_tiles, of_y.take(y))
            is_own = of_y.is_own[:, :, None] & of_x.is_own[:, None]
            d_scores = keep_rows(is_own, cotangent_of(_scores(*point), by_tile))
            parts = pull_back(lambda point: _scores(*point), point, d_scores)
            return add_gradients(d_score, parts[0]), add_gradients(d_x_tiles, parts[1]), of_y.add_to(d_y, parts[2])

        d_score, d_x, d_y = totals
        zeros = jax.tree.map(jnp.zeros_like, x_tiles)
        d_score, d_x_tiles, d_y = _over_partners(tiles, own, visit, (d_score, zeros, d_y))
        return d_score, of_x.add_to(d_x, d_x_tiles), d_y

    return *_over_tiles(tiles, plan, visit_tiles, jax.tree.map(jnp.zeros_like, (score, x, y))), None


def _sum_forward(tiles: Tiles, score: Score, x: Any, y: Any, plan: _Plan, save: bool) -> tuple[jax.Array, None]:
    def update(total: jax.Array, scores: jax.Array, of_y: _Tokens) -> jax.Array:
        return total + keep_rows(of_y.is_own, scores).sum(1, dtype=total.dtype)

    return _reduce(tiles, score, x, y, plan, jnp.zeros((), _score_type(score, x, y).dtype), update), None


def _sum_backward(tiles: Tiles, operands: Any, _sums: jax.Array, _saved: None, d_sums: jax.Array) -> tuple[Any, ...]:
    return _gradients(tiles, operands, d_sums, lambda scores, d_sums: jnp.broadcast_to(d_sums, scores.shape))


def _log_sum_exp_forward(tiles: Tiles, score: Score, x: Any, y: Any, plan: _Plan, save: bool) -> tuple[jax.Array, Any]:
    limits = jnp.finfo(_score_type(score, x, y).dtype)

    def update(state: tuple[jax.Array, jax.Array], scores: jax.Array, of_y: _Tokens) -> tuple[jax.Array, jax.Array]:
        top, total = state
        new_top = jnp.clip(lax.stop_gradient(scores).max(1), top, limits.max)
        weights = keep_rows(of_y.is_own, jnp.exp(scores - new_top[:, None]))
        return new_top, total * jnp.exp(top - new_top) + weights.sum(1)

    start = (jnp.asarray(limits.min, limits.dtype), jnp.zeros((), limits.dtype))
    top, total = _reduce(tiles, score, x, y, plan, start, update)
    is_empty = total == 0  # Also if every score is minus infinity.
    total = jnp.where(is_empty, 1, total)
    return jnp.where(is_empty, -jnp.inf, top + jnp.log(total)), (top, total)


def _log_sum_exp_backward(tiles: Tiles, operands: Any, _: jax.Array, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    def cotangent_of(scores: jax.Array, by_token: tuple[jax.Array, jax.Array]) -> jax.Array:
        top, factor = by_token
        return jnp.exp(scores - top) * factor

    top, total = saved
    return _gradients(tiles, operands, (top, d_out / total), cotangent_of)


def _operands(score: Score, x: Any, y: Any, partners: Partners, tiles: Tiles) -> tuple[Any, ...]:
    plan = _plan(partners, jax.tree.leaves(x)[0].shape[0], tiles)
    return score, *vary((x, y, plan), score)


def sum_of_pairs(score: Score, x: Any, y: Any, partners: Partners, tiles: Tiles) -> jax.Array:
    """For each token of x, the sum of its scores. `x` and `y` are pytrees of arrays `[tokens, ...]`."""
    forward = functools.partial(_sum_forward, tiles)
    backward = functools.partial(_sum_backward, tiles)
    return with_derivatives(forward, backward, *_operands(score, x, y, partners, tiles))


def log_sum_exp_of_pairs(score: Score, x: Any, y: Any, partners: Partners, tiles: Tiles) -> jax.Array:
    """As `sum_of_pairs`. A token with no partner gets minus infinity."""
    forward = functools.partial(_log_sum_exp_forward, tiles)
    backward = functools.partial(_log_sum_exp_backward, tiles)
    return with_derivatives(forward, backward, *_operands(score, x, y, partners, tiles))


def best_rows(score: Score, x: Any, y: Any, partners: Partners, tiles: Tiles) -> jax.Array:
    """For each token of x, the row of y that has its first maximum, or -1 if it has no partner. NaN wins."""
    score, x, y, plan = lax.stop_gradient(_operands(score, x, y, partners, tiles))

    def update(state: tuple[jax.Array, jax.Array], scores: jax.Array, of_y: _Tokens) -> tuple[jax.Array, jax.Array]:
        top, row = state
        rows = of_y.rows.reshape(of_y.rows.shape + (1,) * (scores.ndim - 2))
        last = jnp.iinfo(jnp.int32).max
        new_top = scores.max(1)
        first_best = jnp.where(scores == new_top[:, None], rows, last).min(1)
        first_nan = jnp.where(jnp.isnan(scores), rows, last).min(1)
        has_nan = first_nan < last
        new_top = jnp.where(has_nan, jnp.asarray(jnp.nan).astype(top.dtype), new_top)
        wins = (row < 0) | (new_top > top) | (has_nan & ~jnp.isnan(top))
        return jnp.where(wins, new_top, top), jnp.where(wins, jnp.where(has_nan, first_nan, first_best), row)

    start = (jnp.zeros((), _score_type(score, x, y).dtype), jnp.int32(-1))
    return _reduce(tiles, score, x, y, plan, start, update)[1]
