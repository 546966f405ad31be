"""Comparing the offsets of two batches that must have the same lengths, and pairing their entries if they do not."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import Size, iota, is_traced, owners, resize, take_rows
from fnets._core.checks import either, refuse

Levels = tuple[Any, ...]  # The offsets of each level, outermost first.


class Mismatch(NamedTuple):
    exists: jax.Array  # Whether any length differs, at any level.
    sequences: jax.Array  # For each innermost sequence: whether it, or a sequence around it, differs from its partner.


def sequence_at(offsets: Levels, entry: Any) -> jax.Array:
    """The outermost sequence that holds an entry of the innermost of these levels."""
    for level in reversed(offsets):
        entry = jnp.sum(jnp.asarray(level)[1:] <= entry, dtype=jnp.int32)
    return entry


def entry_flags(flags: jax.Array, offsets: Any, entries: Size) -> jax.Array:
    """For each of so many entries, the flag of the sequence that holds it. Padding gets false."""
    return take_rows(resize(flags, offsets.shape[0]), owners(offsets, entries))


def _read(array: Any, index: jax.Array) -> jax.Array:
    return jnp.asarray(array).at[index].get(mode="clip")


def partner_entries(found: Levels, expected: Levels, entries: Size) -> jax.Array:
    """For each of so many entries inside the `expected` levels, the entry at the same place inside the `found` ones."""
    partners = iota(expected[0].shape[0] - 1)
    counts = [*(level.shape[0] - 1 for level in expected[1:]), entries]
    for theirs, ours, count in zip(found, expected, counts, strict=True):
        shifts = _read(theirs, partners) - ours[:-1]
        partners = iota(count) + take_rows(resize(shifts, ours.shape[0]), owners(ours, count))
    return partners


def check_lengths(found: Levels, expected: Levels, what: str) -> Mismatch | None:
    """Refuse lengths that differ at any level. If the error may never be raised, the result says where they differ."""
    failures = []
    for depth, (theirs, ours) in enumerate(zip(found, expected, strict=True)):
        if theirs is not ours:
            failures.append(_check_level(theirs, ours, expected[:depth], what))
    exists = either(*(bad.any() for bad in failures if bad is not None))
    if exists is None:
        return None
    differs = jnp.diff(found[0]) != jnp.diff(expected[0])
    for depth in range(1, len(expected)):
        wanted = jnp.diff(expected[depth])
        partners = partner_entries(found[:depth], expected[:depth], wanted.shape[0])
        lengths = _read(found[depth], partners + 1) - _read(found[depth], partners)
        is_real = iota(wanted.shape[0]) < expected[depth - 1][-1]
        differs = (is_real & (lengths != wanted)) | entry_flags(differs, expected[depth - 1], wanted.shape[0])
    return Mismatch(exists, differs)


def _check_level(offsets: Any, expected: Any, outer: Levels, what: str) -> jax.Array | None:
    xp: Any = jnp if is_traced(offsets, expected) else np
    wanted = xp.diff(expected)
    found = resize(xp.diff(offsets), wanted.shape[0])
    return refuse(
        found != wanted,
        what + " must have the same lengths as its partner, but in sequence {sequence} has {found} tokens against "
        "{wanted}. Give them one entry each for every token.",
        lambda at: {"sequence": sequence_at(outer, at), "found": found[at], "wanted": wanted[at]},
    )
