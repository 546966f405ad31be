"""Looking ids up in a table. Dictionary-encoded ids give dictionary-encoded vectors, at one row for each word."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fnets import _watch
from fnets._inputs import as_numbers
from fnets._lookups import dictionary
from fnets._ragged import Ragged, is_dictionary, is_real, sequence_at, store_of
from fnets._shapes import iota, is_float, keep_rows, per_row, take_rows
from fnets.ops._arguments import Array, Batch, expect_array, expect_batch, expect_integers


def padding_row(padding_idx: int | None, rows: int, name: str) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx <= rows:
        raise ValueError(
            f"padding_idx={padding_idx} is outside the table '{name}' of {rows} rows. Give a row, or {rows} for an id "
            "one past the table."
        )
    return padding_idx + rows if padding_idx is not None and padding_idx < 0 else padding_idx


def embedding(ids: Batch, w: Array, *, padding_idx: int | None = None, name: str = "w") -> Any:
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


def _look_up(ids: Any, table: jax.Array, padding: int | None, name: str) -> Any:
    who, size = f"embedding '{name}'", table.shape[0]
    ragged = isinstance(ids, Ragged)
    coded = ragged and is_dictionary(ids)
    if coded:
        words, index = jnp.asarray(store_of(ids).tables[0]), store_of(ids).indices[0]
        # `fill_ids` fills a dictionary of ids up with copies of its first.
        in_use = ((words != words[0]) | (iota(words.shape[0]) == 0)) & (ids.offsets[-1][-1] > 0)
    else:
        words = jnp.asarray(as_numbers(ids.values if ragged else ids, f"{who}: 'ids'"))
        in_use = per_row(is_real(ids), words) if ragged else jnp.ones(words.shape, bool)
    words = words if words.dtype.itemsize >= 4 else words.astype(jnp.int32)
    wanted = jnp.ones(words.shape, bool) if padding is None else words != padding
    inside = (words >= 0) & (words < size)

    def offender(at: Any) -> dict[str, Any]:
        token = at // math.prod(words.shape[1:])
        return {
            "id": words[jnp.asarray(index)[at]] if coded else words.reshape(-1)[at],
            "sequence": sequence_at(ids.offsets, token) if ragged else token,
        }

    bad = wanted & ~inside
    remedy = f"Ids run from 0 to {size - 1}: correct the id or make the table larger"
    remedy += "." if padding == size else f", or pass padding_idx={size} for id {size}."
    _watch.refuse(
        take_rows(bad, index) & is_real(ids) if coded else (bad & in_use).reshape(-1),
        f"word id {{id}} in sequence {{sequence}} is outside the table '{name}' of {size} rows. {remedy}",
        offender,
    )

    touched = jnp.where(wanted & inside & in_use, words, jnp.asarray(-1).astype(words.dtype)).astype(jnp.int32)
    if coded:  # An artifact's caller may point at a copy of the first id, and the lookup gives those its row.
        rows = _watch.lookup(table, touched, distinct=True)
        return Ragged(dictionary(keep_rows(wanted, keep_rows(inside, rows, jnp.nan)), index), ids.offsets)
    rows = _watch.lookup(table, touched.reshape(-1), distinct=False).reshape(*words.shape, table.shape[1])
    rows = keep_rows(wanted & in_use, keep_rows(inside, rows, jnp.nan))
    return Ragged(rows, ids.offsets) if ragged else rows
