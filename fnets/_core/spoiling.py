"""Keeping a mistake that cannot be raised within its own sequence, and making it show there. See checks.py."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fnets._core.alignment import check_lengths, entry_flags, partner_entries
from fnets._core.arrays import iota, is_float, keep_rows, owners, resize, take_rows
from fnets._core.checks import is_gathered, spoil
from fnets._core.compat import vary
from fnets._core.ragged import Ragged, capacity, distinct_rows, is_dictionary, take_tokens
from fnets._core.storage import dictionary
from fnets.runtime import offsets_of


def _through_the_index(function: Callable[[Ragged, jax.Array], Ragged], x: Ragged, bad: jax.Array) -> Ragged:
    """Spoil a dictionary of floats without writing its tokens out: `function` spoils its index, for one more row."""
    rows, index = distinct_rows(x)
    spoiled = function(Ragged(index, x.offsets), bad)
    extra = spoil(jnp.zeros((1, *x.row_shape), x.dtype), bad.any()[None])  # Unused, NaN would still reach gradients.
    index = jnp.where(spoiled.values < 0, rows.shape[0], spoiled.values)
    return Ragged(dictionary(jnp.concatenate([rows, extra]), index), spoiled.offsets)


def spoil_sequences(x: Ragged, bad: jax.Array | None) -> Ragged:
    """`x`, with every token spoiled in the innermost sequences that are `bad`."""
    if bad is None:
        return x
    if is_dictionary(x) and is_float(x):
        return _through_the_index(spoil_sequences, x, bad)
    return Ragged(spoil(x.values, entry_flags(bad, x.offsets[-1], capacity(x))), x.offsets)


def _laid_out(x: Ragged, starts: jax.Array, lengths: jax.Array) -> Ragged:
    """With one level, whose sequence i is so many tokens of `x` from `starts[i]` on."""
    offsets = offsets_of(lengths)
    shifts = resize(starts - offsets[:-1], offsets.shape[0])
    source = iota(capacity(x)) + take_rows(shifts, owners(offsets, capacity(x)))
    return take_tokens(Ragged(x.values, x.offsets), source, (offsets,))


def spoil_even_if_empty(x: Ragged, bad: jax.Array | None) -> Ragged:
    """`spoil_sequences` for a result with lengths of its own. An empty sequence gets a token while there is room."""
    if bad is None:
        return x
    if is_dictionary(x) and is_float(x):
        return _through_the_index(spoil_even_if_empty, x, bad)
    values, offsets = vary((x.values, jnp.asarray(x.offsets[-1])), bad)

    def spoiled() -> tuple[jax.Array, jax.Array]:
        lengths = jnp.diff(offsets)
        needs_one = bad & (lengths == 0)
        gets_one = needs_one & (jnp.cumsum(needs_one, dtype=jnp.int32) <= capacity(x) - offsets[-1])
        filled = _laid_out(Ragged(values, (offsets,)), offsets[:-1], jnp.where(gets_one, 1, lengths))
        # The new token is a copy of a neighbour's, whose gradient must stay its own.
        is_new = entry_flags(gets_one, filled.offsets[0], capacity(x))
        filled = Ragged(keep_rows(~is_new, filled.values), filled.offsets)
        return jnp.asarray(spoil_sequences(filled, bad).values), filled.offsets[0]

    values, offsets = jax.lax.cond(bad.any(), spoiled, lambda: (jnp.asarray(values), offsets))
    return Ragged(values, (*x.offsets[:-1], offsets))


def grouped_like(x: Ragged, like: Ragged, what: str) -> tuple[Ragged, jax.Array | None]:
    """Nested `x`, whose innermost sequences may have any lengths, but must be grouped as those of `like` are.

    Where a failure may never be raised, a group of another size is emptied, and the flags name its innermost sequences.
    In all other cases this does nothing, and `one_per_sequence` refuses.
    """
    if x.levels == 1 or x.levels != like.levels or x.offsets[0].shape != like.offsets[0].shape or is_gathered():
        return x, None
    found = x.offsets[:-1]
    outer = like.offsets[:-1]
    mismatch = check_lengths(found, outer, what)
    if mismatch is None:
        return x, None
    count = like.offsets[-1].shape[0] - 1
    bad = entry_flags(mismatch.sequences, outer[-1], count)
    partners = jnp.clip(partner_entries(found, outer, count), 0, x.offsets[-1].shape[0] - 1)
    is_kept = (iota(count) < outer[-1][-1]) & ~bad
    lengths = take_rows(resize(jnp.diff(x.offsets[-1]), x.offsets[-1].shape[0]), partners)
    moved = _laid_out(x, take_rows(x.offsets[-1], partners), jnp.where(is_kept, lengths, 0))
    return Ragged(moved.values, (*outer, *moved.offsets)), bad
