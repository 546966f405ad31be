"""Laying texts out as a BERT encoder reads them: in windows of limited length, each between special tokens."""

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
    offsets_of,
    owners,
    resize,
    take_rows,
    take_tokens,
)


class Windows(NamedTuple):
    start: jax.Array  # [windows], the first token.
    length: jax.Array  # [windows], without the special tokens.
    offsets: jax.Array  # [windows + 1], with them. A spare window is empty.
    capacity: Size


def cut(ids: Ragged, room: int, added: int, side: str) -> Windows:
    """One window for each text, cut at `side` to `room` tokens, with space for `added` special ones."""
    offsets = jnp.asarray(ids.offsets[0])
    length = jnp.minimum(jnp.diff(offsets), room)
    start = offsets[1:] - length if side == "left" else offsets[:-1]
    return Windows(start, length, offsets_of(length + added), capacity(ids) + added * length.shape[0])


def share_empty(windows: Windows) -> tuple[Windows, jax.Array]:
    """Let one window of `cut` serve all empty texts, which a batch's spare slots are. Gives each text's window."""
    text = iota(windows.length.shape[0])
    empty = windows.length == 0
    own = jnp.where(empty, jnp.where(empty, text, text.shape[0]).min(initial=2**31 - 1), text)
    return windows._replace(offsets=offsets_of(jnp.where(own == text, jnp.diff(windows.offsets), 0))), own


def cover(ids: Ragged, room: int) -> Windows:
    """For each sentence of words, the fewest windows that hold all its tokens, as equal in length as they can be."""
    offsets = take_rows(ids.offsets[1], ids.offsets[0])
    lengths, count = jnp.diff(offsets), offsets.shape[0] - 1 + capacity(ids) // room
    each = (lengths + room - 1) // room
    firsts = offsets_of(each)
    sentence = owners(firsts, count)
    number = iota(count) - take_rows(firsts, sentence)
    total, among = (take_rows(resize(x, offsets.shape[0]), sentence) for x in (lengths, each))
    least, longer = jnp.divmod(total, jnp.maximum(among, 1))
    start = take_rows(offsets, sentence) + number * least + jnp.minimum(number, longer)
    length = least + (number < longer).astype(jnp.int32)
    return Windows(start, length, offsets_of(jnp.where(among > 0, length + 2, 0)), capacity(ids) + 2 * count)


def lay_out(x: Ragged, special: Array, windows: Windows) -> Ragged:
    """A sequence for each window: `special[:-1]`, its vectors of `x`, and `special[-1]`."""
    rows, index = distinct_rows(x)
    window = owners(windows.offsets, windows.capacity)
    start, length = (take_rows(resize(a, windows.offsets.shape[0]), window) for a in windows[:2])
    position = iota(windows.capacity) - take_rows(windows.offsets, window)
    before = special.shape[0] - 1
    own = special.shape[0] + take_rows(index, jnp.clip(start + position - before, 0, index.shape[0] - 1))
    source = jnp.where(position < before, position, jnp.where(position >= before + length, before, own))
    return Ragged(dictionary(jnp.concatenate([special, rows]), source), (windows.offsets,))


def by_word(states: Ragged, ids: Ragged, windows: Windows) -> Ragged:
    """The reverse of `lay_out` for `cover`, keeping the state of each word's first token."""
    window = owners(offsets_of(windows.length), capacity(ids))
    first = jnp.minimum(jnp.asarray(ids.offsets[1])[:-1], capacity(ids) - 1)
    own = take_rows(window, first)
    start = take_rows(resize(windows.start, windows.offsets.shape[0]), own)
    return take_tokens(states, take_rows(windows.offsets, own) + 1 + first - start, ids.offsets[:1])
