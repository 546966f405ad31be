"""Laying texts out as an encoder reads them: alone or in pairs, in windows of limited length between special tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Ragged,
    Size,
    capacity,
    dictionary,
    distinct_rows,
    iota,
    keep_rows,
    owners,
    resize,
    take_rows,
    take_tokens,
)
from fnets.runtime import kept_of_pair, offsets_of


class Windows(NamedTuple):
    start: jax.Array  # [windows], the first token.
    length: jax.Array  # [windows], without the special tokens.
    offsets: jax.Array  # [windows + 1], with them. A window of padding is empty.
    capacity: Size


def _first_kept(offsets: jax.Array, length: jax.Array, side: str) -> jax.Array:
    """Each text's first token, after the text is cut at `side` to its `length`."""
    if side == "left":
        return offsets[1:] - length
    return offsets[:-1]


def cut(ids: Ragged, room: int, added: int, side: str) -> Windows:
    """One window for each text, cut at `side` to `room` tokens, with space for `added` special ones."""
    offsets = jnp.asarray(ids.offsets[0])
    length = jnp.minimum(jnp.diff(offsets), room)
    start = _first_kept(offsets, length, side)
    return Windows(start, length, offsets_of(length + added), capacity(ids) + added * length.shape[0])


def cut_pair(first: Ragged, second: Ragged, room: int, added: int, side: str) -> tuple[Windows, Windows]:
    """`cut` for two texts that share a window and its `room`: the part of each that is read."""
    first_offsets = jnp.asarray(first.offsets[0])
    second_offsets = jnp.asarray(second.offsets[0])
    first_length, second_length = kept_of_pair(jnp.diff(first_offsets), jnp.diff(second_offsets), room)
    offsets = offsets_of(first_length + second_length + added)
    size = capacity(first) + capacity(second) + added * first_length.shape[0]
    return (
        Windows(_first_kept(first_offsets, first_length, side), first_length, offsets, size),
        Windows(_first_kept(second_offsets, second_length, side), second_length, offsets, size),
    )


def share_empty(parts: Sequence[Windows]) -> tuple[list[Windows], jax.Array]:
    """Let one window serve all empty texts or pairs, which a batch is padded with. Gives each example's window."""
    text = iota(parts[0].length.shape[0])
    empty = sum(part.length for part in parts) == 0
    first_empty = jnp.where(empty, text, text.shape[0]).min(initial=2**31 - 1)
    own = jnp.where(empty, first_empty, text)
    offsets = offsets_of(jnp.where(own == text, jnp.diff(parts[0].offsets), 0))
    return [part._replace(offsets=offsets) for part in parts], own


def cover(ids: Ragged, room: int) -> Windows:
    """For each sentence of words, the fewest windows that hold all its tokens, as equal in length as they can be."""
    offsets = take_rows(ids.offsets[1], ids.offsets[0])
    lengths = jnp.diff(offsets)
    count = offsets.shape[0] - 1 + capacity(ids) // room
    each = (lengths + room - 1) // room
    firsts = offsets_of(each)
    sentence = owners(firsts, count)
    number = iota(count) - take_rows(firsts, sentence)
    total, among = (take_rows(resize(x, offsets.shape[0]), sentence) for x in (lengths, each))
    least, longer = jnp.divmod(total, jnp.maximum(among, 1))
    start = take_rows(offsets, sentence) + number * least + jnp.minimum(number, longer)
    length = least + (number < longer).astype(jnp.int32)
    return Windows(start, length, offsets_of(jnp.where(among > 0, length + 2, 0)), capacity(ids) + 2 * count)


def lay_out(texts: Sequence[Ragged], special: Sequence[Array], parts: Sequence[Windows]) -> Ragged:
    """A sequence for each window: the rows `special[0]`, its part of `texts[0]`, the rows `special[1]`, and so on."""
    offsets = parts[0].offsets
    size = parts[0].capacity
    window = owners(offsets, size)
    position = iota(size) - take_rows(offsets, window)
    tables = [special[0]]
    source = jnp.minimum(position, special[0].shape[0] - 1)
    for x, part, before, after in zip(texts, parts, special, special[1:], strict=False):
        rows, index = distinct_rows(x)
        earlier = sum(table.shape[0] for table in tables)
        start, length = (take_rows(resize(a, offsets.shape[0]), window) for a in (part.start, part.length))
        position -= before.shape[0]
        own = earlier + take_rows(index, jnp.clip(start + position, 0, index.shape[0] - 1))
        source = jnp.where(position >= 0, own, source)
        position -= length
        source = jnp.where(position >= 0, earlier + rows.shape[0] + jnp.minimum(position, after.shape[0] - 1), source)
        tables += [rows, after]
    return Ragged(dictionary(jnp.concatenate(tables), source), (offsets,))


def by_word(states: Ragged, ids: Ragged, windows: Windows) -> Ragged:
    """The reverse of `lay_out` for `cover`, keeping the state of each word's first token, or zeros if it has none."""
    window = owners(offsets_of(windows.length), capacity(ids))
    first = jnp.minimum(jnp.asarray(ids.offsets[1])[:-1], capacity(ids) - 1)
    own = take_rows(window, first)
    start = take_rows(resize(windows.start, windows.offsets.shape[0]), own)
    words = take_tokens(states, take_rows(windows.offsets, own) + 1 + first - start, ids.offsets[:1])
    return Ragged(keep_rows(jnp.diff(ids.offsets[1]) > 0, words.values), words.offsets)
