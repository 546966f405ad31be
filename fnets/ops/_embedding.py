"""Looking ids up in a table, and refusing the ids that lie outside it."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Ragged,
    RaggedOrArray,
    as_numbers,
    dictionary,
    expect_array,
    expect_batch,
    expect_integers,
    iota,
    is_dictionary,
    is_float,
    is_real,
    keep_rows,
    lookup,
    once,
    per_row,
    refuse,
    sequence_at,
    store_of,
    take_rows,
)
from fnets.ops._integers import widen_integers


def padding_row(padding_idx: int | None, rows: int, name: str) -> int | None:
    """`padding_idx`, counted from the start of a table of so many rows. `name` is the table's, for errors."""
    if padding_idx is None:
        return None
    if not -rows <= padding_idx <= rows:
        raise ValueError(
            f"padding_idx={padding_idx} is outside the table '{name}' of {rows} rows. Give a row, or {rows} for an id "
            "one past the table."
        )
    if padding_idx < 0:
        return padding_idx + rows
    return padding_idx


def embedding(ids: RaggedOrArray, w: Array, *, padding_idx: int | None = None, name: str = "w") -> RaggedOrArray:
    """The row of `w[vocabulary, width]` for each id of a Ragged or an array.

    An id outside the table is an error, and gives NaN under a `jit` of your own.

    Args:
        padding_idx: an id that gives zeros and no gradient. It may be one past the table; a negative one counts from
            the end.
        name: what error messages call the table.
    """
    who = f"embedding '{name}'"
    expect_integers(expect_batch(ids, who, "'ids'"), who, "'ids'")
    table = expect_array(w, who, "'w'", ("vocabulary", "width"))
    if not is_float(table):
        raise TypeError(f"{who}: 'w' must hold floats, but holds {table.dtype}. Cast it to float32.")
    return _look_up(ids, table, padding_row(padding_idx, table.shape[0], name), name)


def _outside_messages(name: str, size: int, padding: int | None) -> tuple[str, str]:
    """The errors for an id past the table's end, and for a negative id."""
    fault = f"word id {{id}} in sequence {{sequence}} is outside the table '{name}' of {size} rows. Ids run from 0"
    too_large = f"{fault} to {size - 1}: correct the id or make the table larger"
    if padding != size:
        too_large += f", or pass padding_idx={size} for id {size}"
    return f"{too_large}.", f"{fault}: correct it. If it is padding, leave it out, as Ragged.from_padded does."


def _look_up(ids: Any, table: jax.Array, padding: int | None, name: str) -> Any:
    who = f"embedding '{name}'"
    size = table.shape[0]
    ragged = isinstance(ids, Ragged)
    coded = ragged and is_dictionary(ids)
    if coded:
        words = jnp.asarray(store_of(ids).tables[0])
        index = store_of(ids).indices[0]
        # A dictionary of ids is padded with copies of its first.
        in_use = ((words != words[0]) | (iota(words.shape[0]) == 0)) & (ids.offsets[-1][-1] > 0)
    elif ragged:
        words = jnp.asarray(as_numbers(ids.values, f"{who}: 'ids'"))
        in_use = per_row(is_real(ids), words)
    else:
        words = jnp.asarray(as_numbers(ids, f"{who}: 'ids'"))
        in_use = jnp.ones(words.shape, bool)
    words = widen_integers(words)
    wanted = jnp.ones(words.shape, bool) if padding is None else words != padding
    inside = (words >= 0) & (words < size)

    def offender(at: Any) -> dict[str, Any]:
        token = at // math.prod(words.shape[1:])
        if coded:
            word = words[jnp.asarray(index)[at]]
        else:
            word = words.reshape(-1)[at]
        sequence = sequence_at(ids.offsets, token) if ragged else token
        return {"id": word, "sequence": sequence}

    bad = wanted & ~inside
    if coded:
        bad = take_rows(bad, index) & is_real(ids)
    else:
        bad = (bad & in_use).reshape(-1)
    too_large, negative = _outside_messages(name, size, padding)
    refuse(bad, too_large, offender, special=[(lambda found: found["id"] < 0, negative)])

    touched = jnp.where(wanted & inside & in_use, words, jnp.asarray(-1).astype(words.dtype)).astype(jnp.int32)
    rows = lookup(table, touched.reshape(-1), distinct=coded).reshape(*words.shape, table.shape[1])
    if coded:  # An artifact's caller may point at a copy of the first id, and the lookup gives each copy that id's row.
        wanted &= ids.offsets[-1][-1] > 0
    else:
        wanted &= in_use
    # 1 keeps a row, and NaN or 0 replaces it. Worked out for each entry instead, that makes the gather half as fast.
    verdict = once(jnp.where(wanted, jnp.where(inside, 1, jnp.nan), 0).astype(rows.dtype))
    rows = keep_rows(verdict == 1, rows, verdict[..., None])
    if coded:
        return Ragged(dictionary(rows, index), ids.offsets)
    if ragged:
        return Ragged(rows, ids.offsets)
    return rows
