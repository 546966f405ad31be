"""What the operators share: finding a token's sequence and its neighbours, and checking Ragged arguments."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Ragged,
    Size,
    align,
    capacity,
    expect_integers,
    expect_ragged,
    iota,
    is_real,
    keep_rows,
    owners,
    resize,
    take_rows,
)
from fnets.runtime import is_ragged, offsets_of


def locate(offsets: Any, tokens: Size) -> tuple[jax.Array, jax.Array]:
    """The sequence of each token and its position there. Padding counts as part of the last sequence."""
    owner = jnp.minimum(owners(offsets, tokens), jnp.maximum(offsets.shape[0] - 2, 0))
    return owner, iota(tokens) - take_rows(offsets, owner)


def at_least_one_row(rows: Any) -> Any:
    """`rows`, or a row of zeros if there are no rows. A Ragged needs a row, and so does a gather."""
    if rows.shape[0] == 0:
        return resize(rows, 1)
    return rows


def rows_of_sequences(rows: Any, sequences: jax.Array) -> jax.Array:
    """`rows[sequences]`, also for a batch of no sequences."""
    return take_rows(at_least_one_row(rows), sequences)


def any_in_sequence(flags: jax.Array, offsets: Any) -> jax.Array:
    """For each sequence, whether any of its tokens is flagged."""
    flagged_before = offsets_of(flags.astype(jnp.int32))
    return jnp.diff(take_rows(flagged_before, offsets)) > 0


def first_member(tree: Any, who: str, argument: str) -> Ragged:
    """The first Ragged of an argument that must be a Ragged or a pytree of Raggeds."""
    members = jax.tree.leaves(tree, is_leaf=is_ragged)
    if members and is_ragged(members[0]):
        return expect_ragged(members[0], who, argument)
    return expect_ragged(tree, who, argument)  # This raises, and describes the whole argument.


def neighbours(x: Ragged, shifts: Iterable[int]) -> list[tuple[jax.Array, jax.Array]]:
    """For each shift, where every token's neighbour lies, and whether that is within its own sequence."""
    owner, position = locate(x.offsets[-1], capacity(x))
    length = rows_of_sequences(jnp.diff(x.offsets[-1]), owner)
    token = iota(capacity(x))
    found = []
    for shift in shifts:
        at = jnp.clip(token + shift, 0, capacity(x) - 1)
        is_inside = (position + shift >= 0) & (position + shift < length) & is_real(x)
        found.append((at, is_inside))
    return found


def beside(
    x: Ragged, like: Ragged, bad: jax.Array | None, who: str, argument: str
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """For each innermost sequence of `like`: the first row and the length of its partner in `x`, and any flag.

    The two must be grouped alike, but their innermost sequences may have any lengths. The flags mark the sequences
    to spoil: those whose partner is `bad`, and those in a group of another size.
    """
    if x.levels != like.levels or x.offsets[0].shape != like.offsets[0].shape:
        raise ValueError(
            f"{who}: {argument} must have the same sequences as its partner, but has {x.offsets[0].shape[0] - 1} in "
            f"{x.levels} level(s) against {like.offsets[0].shape[0] - 1} in {like.levels}. Take both from one batch."
        )
    offsets = jnp.asarray(x.offsets[-1])
    if x.levels == 1:
        return offsets[:-1], jnp.diff(offsets), bad
    flags = jnp.zeros(offsets.shape[0] - 1, bool) if bad is None else bad
    columns = jnp.stack([offsets[:-1], jnp.diff(offsets), flags.astype(jnp.int32)], 1)
    groups = Ragged(jnp.zeros(like.offsets[-1].shape[0] - 1), like.offsets[:-1])
    moved, differs = align(Ragged(columns, x.offsets[:-1]), groups, who, argument)
    rows = keep_rows(is_real(groups), moved.values)
    if bad is not None or differs is not None:
        bad = rows[:, 2] != 0  # A group of another size is spoiled in every column.
        rows = keep_rows(~bad, rows)
    return rows[:, 0], rows[:, 1], bad


def expect_ids(ids: Any, who: str, argument: str = "'ids'") -> None:
    expect_integers(expect_ragged(ids, who, argument), who, argument)
    if ids.row_shape:
        raise ValueError(
            f"{who}: {argument} must hold one id for each token, but holds {ids.row_shape}. Drop that axis."
        )
