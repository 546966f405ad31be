"""Hashed n-grams of words and of characters: their keys, a table of those that are known, and each sequence's set.

Every token has the same number of entries: the n-gram of each order that ends at it, and then any n-grams of its
characters. So arrays are flat `[entries * capacity]`, one entry after the other. An n-gram of words that would reach
back past its sequence's start has a mark there instead.

The table is a set-associative cache. A key picks a bucket of four adjacent slots, which one read from memory brings in,
and is compared with all four. So n-grams do not share rows, and an unknown one gets none. Row 0 stands for none, and is
multiplied by zero: skipping it would cost a branch that the processor cannot guess. On a CPU, repeats within a
sequence are found by scatters, which are many times faster there than a sort.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnets._core import ceil_div, iota, is_listened_to, lookup, owners, sum_dtype, take_rows, unstable, vary, widen
from fnets.ops._kernels.tuning import Tuning, current_tuning

WAYS = 4
MOST_LETTERS = 5
SPELLED = -2  # What a letter of an unknown word counts as among words. It is no id.
_MANY_PRODUCTS = 48  # For each token.
_BLOCK_TOKENS = 256
_FEW_ENTRIES = 8
_WIDE_ROW = 8
_WORD_START = np.uint32(0x7F4A7C15)
_WORD_END = np.uint32(0x2545F491)


def _mix(x: Any) -> Any:
    """A bijection of uint32 in which each bit depends on all. Saved tables depend on it."""
    x = x * np.uint32(0x9E3779B1)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return x ^ (x >> np.uint32(13))


def _previous(x: Any, xp: Any) -> Any:
    """`roll(x, 1)`. JAX's own takes long to trace, and compiles to dynamic slices."""
    return xp.concatenate([x[-1:], x[:-1]])


def ngram_keys(ids: Any, first: Any, orders: int, xp: Any = jnp) -> list[Any]:
    """For each order, the uint32 key of the n-gram that ends at each token. `first` marks where sequences start."""
    word = _mix(ids.astype(np.uint32) + np.uint32(1))
    keys = [word]
    for order in range(1, orders):
        before = xp.where(first, np.uint32(order), _previous(keys[-1], xp))
        keys.append(_mix(before * np.uint32(0xC2B2AE35) + word + np.uint32(order)))
    return keys


def spelling_of(letters: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """Whether each token begins a word, and whether it ends one. `letters` is negative where one continues a word."""
    return letters >= 0, xp.concatenate([letters[1:], letters[:1]]) >= 0


def character_keys(letters: Any, xp: Any = jnp) -> list[Any]:
    """The uint32 keys of the n-grams of characters within words, which have a mark at either end. 0 stands for none.

    For each length from 2 up, there are two arrays: the n-grams that end at each letter, and those that end at the mark
    after it. `letters` holds code points, negated for all but the first of a word.
    """

    def extended(before: Any, after: Any) -> Any:
        return xp.where(before != 0, _mix(before * np.uint32(0xC2B2AE35) + after), np.uint32(0))

    first, last = spelling_of(letters, xp)
    letter = _mix(abs(letters).astype(np.uint32) + np.uint32(1 << 31))
    ending = letter
    keys = []
    for length in range(2, MOST_LETTERS + 1):
        closed = extended(xp.where(last, ending, np.uint32(0)), _WORD_END)
        before_word = _WORD_START if length == 2 else np.uint32(0)
        ending = extended(xp.where(first, before_word, _previous(ending, xp)), letter)
        keys += [ending, closed]
    return keys


def rank_in_runs(sorted_values: np.ndarray) -> np.ndarray:
    """On the host: for each value, how many equal ones come before it."""
    number = np.arange(len(sorted_values))
    return number - np.maximum.accumulate(np.where(sorted_values != np.roll(sorted_values, 1), number, 0))


def place(keys: np.ndarray, buckets: int) -> np.ndarray:
    """On the host: a slot for each of these distinct keys, or -1 where earlier keys have filled its bucket."""
    packed = np.sort((keys % np.uint32(buckets)).astype(np.int64) << 32 | np.arange(len(keys)))
    bucket = packed >> 32
    way = rank_in_runs(bucket)
    slots = np.empty(len(keys), np.int64)
    slots[packed & 0xFFFFFFFF] = np.where(way < WAYS, bucket * WAYS + way, -1)
    return slots


def find(keys: Any, table: Any, rows: Any, xp: Any = jnp) -> Any:
    """The row of each key, or 0. `table` has the key in each slot, and `rows` its row: by default the slot plus 1."""
    take: Callable[..., Any] = np.take
    if xp is jnp:
        take = take_rows
    start = (keys % np.uint32(table.shape[0] // WAYS)).astype(np.int32) * WAYS
    hits = ((take(table, start + way) == keys).astype(np.int32) * (start + way + 1) for way in range(WAYS))
    found = functools.reduce(xp.maximum, hits)
    if rows is None:
        return found
    return xp.where(found > 0, take(rows, xp.maximum(found - 1, 0)), 0)


def _without_repeats(rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """`rows` with 0 wherever the same owner had that row before.

    Each entry goes to the cell `hash(row) + owner`, and the earliest in a cell wins it. Entries with the winner's row
    have its owner too, so they are settled. The others try another hash, and being few, need only three or four rounds.
    """
    count = rows.shape[0]
    entry = iota(count)
    unused = 2 * count + sequences

    def settle(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        salt, state = carry  # An entry that is not settled yet holds minus its row.
        cell = lax.rem(_mix(state.astype(jnp.uint32) + salt), jnp.asarray(2 * count).astype(jnp.uint32))
        cell = jnp.where(state < 0, cell.astype(jnp.int32) + owner, unused)
        winners = jnp.full(unused + 1, count, jnp.int32).at[cell].min(entry, mode="promise_in_bounds")
        winner = take_rows(winners, cell)
        settled = take_rows(rows, winner) == -state
        return salt + np.uint32(0x3C6EF372), jnp.where(settled, jnp.where(winner == entry, -state, 0), state)

    return lax.while_loop(lambda carry: carry[1].min() < 0, settle, (jnp.uint32(0), vary(-rows, owner)))[1]


def _without_repeats_by_sorting(rows: jax.Array, owner: jax.Array) -> jax.Array:
    """`_without_repeats`, with no loop."""
    entry = iota(rows.shape[0])
    owner, rows, place = lax.sort((owner, rows, entry), num_keys=2, is_stable=True)
    is_first = (entry == 0) | (owner != _previous(owner, jnp)) | (rows != _previous(rows, jnp))
    return jnp.zeros_like(rows).at[place].set(jnp.where(is_first, rows, 0), unique_indices=True)


def _character_rows(
    ids: jax.Array, first: jax.Array, is_real: jax.Array, table: dict[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Which tokens are letters of unknown words, and the rows of each token's characters, `[entries, capacity]`."""
    ids = ids.astype(jnp.int32).clip(0, table["letters"].shape[0] - 1)
    letters = jnp.where(is_real, take_rows(table["letters"], ids), 0)
    stored = take_rows(table["subwords"], ids).T
    letters = jnp.where(first, abs(letters), letters)  # Whatever the ids, no word runs on into the next sequence.
    is_spelled = ~jnp.logical_and(*spelling_of(letters))
    spelled = find(jnp.stack(character_keys(letters)), table["keys"], table["rows"])
    spelled = jnp.pad(spelled, ((0, stored.shape[0] - spelled.shape[0]), (0, 0)))
    return is_spelled, jnp.where(is_spelled[None], spelled, stored)


@functools.partial(jax.jit, static_argnames=("orders", "size"))  # The programs of all platforms share its trace.
def _all_rows(
    ids: jax.Array, offsets: jax.Array, table: dict[str, jax.Array] | None, orders: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The row of every entry, repeats included; each entry's sequence; and each token's."""
    sequences = offsets.shape[0] - 1
    owner = owners(offsets, ids.shape[0])
    first = (owner != _previous(owner, jnp)) | (iota(ids.shape[0]) == 0)
    characters = []
    if table and "subwords" in table:
        is_spelled, found = _character_rows(ids, first, owner < sequences, table)
        ids = jnp.where(is_spelled, SPELLED, ids.astype(jnp.int32))
        characters = [found.reshape(-1)]
    keys = jnp.concatenate(ngram_keys(ids, first, orders))
    if table:
        rows = find(keys, table["keys"], table.get("rows"))
    else:
        rows = (keys % np.uint32(size)).astype(jnp.int32) + 1
    rows = jnp.concatenate([rows, *characters])
    each = jnp.tile(owner, int(rows.shape[0] // owner.shape[0]))
    return jnp.where(each < sequences, rows, 0), each, owner


@functools.partial(jax.jit, static_argnames=("orders", "size", "tuning"))
def ngram_rows(
    ids: jax.Array, offsets: jax.Array, table: dict[str, jax.Array] | None, orders: int, size: int, tuning: Tuning
) -> tuple[jax.Array, jax.Array]:
    """The rows, from 1 to `size`, of each sequence's distinct n-grams; all other entries are 0.

    Args:
        table: the `keys` and any `rows` of the slots. For characters, also each id's `letters`, and in `subwords` the
            rows of its n-grams. Without a table, every n-gram of words is hashed straight to a row.

    Returns:
        The rows, `[entries * capacity]`, and each token's sequence.
    """
    rows, each, owner = _all_rows(ids, offsets, table, orders, size)
    if tuning.branches_are_cheap:
        return _without_repeats(rows, each, offsets.shape[0] - 1), owner
    return _without_repeats_by_sorting(rows, each), owner


def _written_to(rows: jax.Array) -> jax.Array:
    """The rows for a sum by rows, in which -1 drops an entry. Most entries are for row 0, which stands for none."""
    if current_tuning().collisions_are_cheap:
        return rows
    return jnp.where(rows > 0, rows, -1)


def _by_entry(x: jax.Array, owner: jax.Array) -> jax.Array:
    return x.reshape(int(x.shape[0] // owner.shape[0]), owner.shape[0], *x.shape[1:])


@jax.custom_jvp
def _sum_entries(x: jax.Array) -> jax.Array:
    """`x.sum(0)`, as additions that XLA fuses with what makes their terms. The gradient of those would pad each.

    Many terms take longer to compile, which pays only for wide rows: there a reduction is most of a training step.
    """
    is_written_out = x.shape[0] <= _FEW_ENTRIES or math.prod(x.shape[2:]) >= _WIDE_ROW
    if is_written_out:
        return functools.reduce(operator.add, list(x))
    return x.sum(0)


_sum_entries.defjvps(lambda tangent, _total, _x: tangent.sum(0))


def sum_ngrams(x: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """The sum for each sequence of `x[entries * capacity, ...]`."""
    return jax.ops.segment_sum(_sum_entries(_by_entry(x, owner)), owner, sequences)


def _add(total: jax.Array, terms: jax.Array, columns: jax.Array | None, rows: jax.Array, owner: jax.Array) -> jax.Array:
    """`total` plus the `terms` of these rows, each at its token's sequence and in its own columns or else in all."""
    if columns is None:
        return total + sum_ngrams(terms, owner, total.shape[0])
    own = _by_entry(take_rows(columns, rows).astype(jnp.int32), owner)
    return total.at[owner[None, :, None], own].add(_by_entry(terms, owner), mode="drop", wrap_negative_indices=False)


def _add_at_once(total: Any, w: Any, values: Any, columns: Any, rows: Any, owner: Any) -> jax.Array:
    found = widen(lookup(w, _written_to(rows), distinct=False))
    return _add(total, found * values.astype(found.dtype)[:, None], columns, rows, owner)


@jax.custom_jvp
def _add_in_blocks(total: Any, w: Any, values: Any, columns: Any, rows: Any, owner: Any) -> jax.Array:
    capacity = owner.shape[0]
    sequences = total.shape[0]
    size = unstable.min_dim(capacity, _BLOCK_TOKENS)

    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(number * size, capacity - size)  # The last block may overlap the one before.
        own = jnp.where(start + iota(size) >= number * size, lax.dynamic_slice_in_dim(owner, start, size), sequences)
        weights, block = (lax.dynamic_slice_in_dim(_by_entry(x, owner), start, size, 1).ravel() for x in (values, rows))
        found = widen(take_rows(w, block))
        terms = found * weights.astype(found.dtype)[:, None]
        if columns is not None:
            return _add(total, terms, columns, block, own)
        return total.at[own].add(_sum_entries(_by_entry(terms, own)), mode="drop")

    blocks = ceil_div((owner < sequences).sum(dtype=jnp.int32), size)
    return lax.fori_loop(jnp.int32(0), blocks, add, vary(total, w, values, rows, owner))


@_add_in_blocks.defjvp
def _derivative(primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda *floats: _add_at_once(*floats, *primals[3:]), primals[:3], tangents[:3])


def add_weighted_rows(
    total: jax.Array, w: jax.Array, values: jax.Array, columns: jax.Array | None, rows: jax.Array, owner: jax.Array
) -> jax.Array:
    """`total[sequences, classes]` plus each sequence's sum of `w[rows] * values`. The engine can update `w` by rows.

    `columns` has the class of each weight, or -1; without it, a row has a weight for every class. Prediction goes
    through the tokens in blocks, so its memory is not that of `[tokens, classes]`.
    """
    in_blocks = int(rows.shape[0] // owner.shape[0]) * w.shape[1] >= _MANY_PRODUCTS and not is_listened_to()
    if in_blocks:
        return _add_in_blocks(total, w, values, columns, rows, owner)
    return _add_at_once(total, w, values, columns, rows, owner)


def first_rows_product(w: jax.Array, values: jax.Array, rows: jax.Array, owner: jax.Array, sequences: Any) -> jax.Array:
    """Each sequence's sum of `w[rows] * values` over the rows that `w` has, as one product of matrices."""
    x = jnp.zeros((sequences, w.shape[0]), sum_dtype(w.dtype))
    cells = x.at[owner[None], _by_entry(_written_to(rows), owner)]
    x = cells.add(_by_entry(values, owner).astype(x.dtype), mode="drop", wrap_negative_indices=False)
    return x @ widen(w)
