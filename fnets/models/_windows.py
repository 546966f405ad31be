"""Laying texts out as a BERT encoder reads them: in windows of limited length, each between two special tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import (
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


def cut(ids: Ragged, room: int) -> Windows:
    """One window for each text, with its first `room` tokens."""
    offsets = jnp.asarray(ids.offsets[0])
    length = jnp.minimum(jnp.diff(offsets), room)
    return Windows(offsets[:-1], length, offsets_of(length + 2), capacity(ids) + 2 * length.shape[0])


def cut_once(ids: Ragged, room: int) -> tuple[Windows, jax.Array]:
    """Like `cut`, but one window serves all empty texts, which a batch's spare slots are. Gives each text's window."""
    windows, text = cut(ids, room), iota(ids.offsets[0].shape[0] - 1)
    empty = windows.length == 0
    own = jnp.where(empty, jnp.where(empty, text, text.shape[0]).min(initial=2**31 - 1), text)
    return windows._replace(offsets=offsets_of(jnp.where(own == text, windows.length + 2, 0))), own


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


def lay_out(x: Ragged, special: Any, windows: Windows) -> Ragged:
    """A sequence for each window: `special[0]`, its vectors of `x`, and `special[1]`."""
    rows, index = distinct_rows(x)
    window = owners(windows.offsets, windows.capacity)
    start, length = (take_rows(resize(a, windows.offsets.shape[0]), window) for a in windows[:2])
    position = iota(windows.capacity) - take_rows(windows.offsets, window)
    own = 2 + take_rows(index, jnp.clip(start + position - 1, 0, index.shape[0] - 1))
    source = jnp.where(position == 0, 0, jnp.where(position > length, 1, own))
    return Ragged(dictionary(jnp.concatenate([special, rows]), source), (windows.offsets,))


def by_word(states: Ragged, ids: Ragged, windows: Windows) -> Ragged:
    """The reverse of `lay_out` for `cover`, keeping the state of each word's first token."""
    window = owners(offsets_of(windows.length), capacity(ids))
    first = jnp.minimum(jnp.asarray(ids.offsets[1])[:-1], capacity(ids) - 1)
    own = take_rows(window, first)
    start = take_rows(resize(windows.start, windows.offsets.shape[0]), own)
    return take_tokens(states, take_rows(windows.offsets, own) + 1 + first - start, ids.offsets[:1])
