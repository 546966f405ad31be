"""From nested lists, or Arrow's, to flat values and the lengths of their sequences."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnets._core.arrays import is_array, is_float, sum_dtype
from fnets._core.compat import unstable
from fnets._core.conversions import as_numbers, default_dtype, expect_exact, read_numbers
from fnets.runtime import describe, refuse_foreign


def _is_list(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes)


def _nests_further(items: list[Any]) -> bool:
    """Whether the entries of these sequences are themselves sequences, rather than tokens."""
    entries = [entry for item in items if _is_list(item) for entry in item]
    if not entries or not all(_is_list(entry) or getattr(entry, "ndim", 0) for entry in entries):
        return False
    try:
        tokens = np.asarray(entries)
    except ValueError:
        return True
    return tokens.dtype.kind in "iu" or tokens.size == 0 or tokens.ndim > 2


def flatten_sequences(sequences: Any, levels: int | None, dtype: Any) -> tuple[Any, list[np.ndarray]]:
    """Nested sequences as flat values and the lengths at each level, outermost first."""
    what = "Ragged.from_sequences: 'sequences'"
    if levels is not None and levels < 1:
        raise ValueError(f"Ragged.from_sequences: 'levels' must be at least 1, but got {levels}.")
    if hasattr(sequences, "to_pylist"):
        values, lengths = _flatten_arrow(sequences, levels)
        return as_numbers(values, what, dtype), lengths
    if hasattr(sequences, "to_list") and not hasattr(sequences, "columns"):  # A Series of pandas or Polars.
        sequences = sequences.to_list()
    refuse_foreign(sequences, what)
    if isinstance(sequences, str | bytes | dict) or not hasattr(sequences, "__iter__"):
        raise TypeError(f"{what} must be a list of sequences, but got {describe(sequences)}. Try [[4, 7], [9]].")
    items = list(sequences)
    lengths = []
    while True:
        for number, item in enumerate(items):
            if not (_is_list(item) or (is_array(item) and item.ndim)):
                refuse_foreign(item, f"{what}[{number}]")
                if isinstance(item, str):
                    remedy = "Turn texts into ids with fnets.data.Tokenizer"
                else:
                    remedy = "Put it in one"
                raise TypeError(f"{what}: sequence {number} is {describe(item)}, not a list or an array. {remedy}.")
        lengths.append(np.array([len(item) for item in items], np.int32))
        if levels is None:
            has_another_level = _nests_further(items)
        else:
            has_another_level = len(lengths) < levels
        if not has_another_level:
            break
        items = [entry for item in items for entry in item]

    filled = {number: item for number, item in enumerate(items) if len(item)}
    if not filled:
        like = next((item for item in items if is_array(item)), np.zeros(0, np.int32))
        return as_numbers(like, what, dtype), lengths
    return _joined(filled, what, dtype), lengths


def _joined(sequences: dict[int, Any], what: str, dtype: Any) -> Any:
    """The tokens of these sequences, which are not empty, end to end."""
    parts = []
    floats = set()  # The dtypes that the sequences of floats would get on their own.
    for number, sequence in sequences.items():
        name = f"{what}: sequence {number}"
        part = sequence if isinstance(sequence, jax.Array) else read_numbers(sequence, name)
        if dtype is not None or not is_float(part):
            part = as_numbers(part, name, dtype)
        if is_float(part):
            own_dtype = default_dtype(sequence, part) if dtype is None else part.dtype
            floats.add(own_dtype)
        parts.append(part)
        if part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"{what}: the tokens of sequence {number} have shape {part.shape[1:]}, but earlier ones have "
                f"{parts[0].shape[1:]}. Give all tokens one shape, or pass levels= if the sequences are nested."
            )
    if any(isinstance(part, unstable.Tracer) for part in parts):
        return jax.numpy.concatenate(parts)
    if len(floats) != 1 or any(part.dtype.kind == "c" for part in parts):
        return np.concatenate(parts)
    # Floats are narrowed last, because their spread is that of the whole batch.
    (target,) = floats
    is_mixed = any(part.dtype != parts[0].dtype for part in parts)
    joined = np.concatenate(parts, dtype=np.float64 if is_mixed else None, casting="unsafe")
    expect_exact(joined, sum_dtype(target), what)
    return joined.astype(target, copy=False)


def _flatten_arrow(column: Any, levels: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """An Arrow array of lists as flat values and the lengths at each level. Lists of a fixed size are the tokens."""
    if hasattr(column, "columns"):
        raise TypeError(f"Ragged.from_sequences: got {describe(column)}. Pass one column of it, as in table['ids'].")
    if hasattr(column, "chunks"):
        column = column.combine_chunks()
    lengths: list[np.ndarray] = []
    row_shape: list[int] = []
    while True:
        if column.null_count:
            raise ValueError(
                f"Ragged.from_sequences: the Arrow array has a null at depth {len(lengths) + len(row_shape)}, entry "
                f"{column.is_null().index(True)}. Fill it with fill_null, or drop its row."
            )
        if not hasattr(column, "value_lengths"):
            break
        sizes = column.value_lengths().to_numpy().astype(np.int32)
        is_fixed = hasattr(column.type, "list_size")
        if levels is None:
            is_a_level = not is_fixed and not row_shape
        else:
            is_a_level = len(lengths) < levels
        if is_a_level or not lengths:
            lengths.append(sizes)
        elif len(np.unique(sizes)) > 1:
            raise ValueError("Ragged.from_sequences: the Arrow array's tokens differ in size. Pass a greater 'levels'.")
        elif is_fixed:
            row_shape.append(column.type.list_size)
        else:
            row_shape.append(int(sizes.max(initial=0)))
        column = column.flatten()
    if len(lengths) < (levels or 1):
        raise TypeError(f"Ragged.from_sequences: the Arrow array must hold lists, nested {levels or 1} deep.")
    # Arrow infers no type for empty lists.
    if column.type == "null":
        column = column.cast("int32")
    return column.to_numpy(zero_copy_only=False).reshape(lengths[-1].sum(), *row_shape), lengths
