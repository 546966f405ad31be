"""Turning what users pass into arrays, and saying what is wrong with it when that fails."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_FOREIGN = {
    "torch": ("a PyTorch", ".detach().cpu().numpy()"),
    "tensorflow": ("a TensorFlow", ".numpy()"),
    "paddle": ("a Paddle", ".numpy()"),
    "pandas": ("a pandas", ".to_numpy()"),
    "polars": ("a Polars", ".to_numpy()"),
    "pyarrow": ("an Arrow", ".to_numpy()"),
    "cupy": ("a CuPy", ".get()"),
    "scipy": ("a SciPy", ".toarray()"),
}


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | jax.Array)


def _foreign(x: Any) -> tuple[str, str] | None:
    packages = (kind.__module__.split(".")[0] for kind in type(x).__mro__)
    return next((_FOREIGN[package] for package in packages if package in _FOREIGN), None)


def describe(x: Any) -> str:
    """`x` as an error message names it: "a list", "a float32 array of shape (3, 4)", "a PyTorch Tensor"."""
    if is_array(x):
        text = f"{x.dtype} array of shape {x.shape}"
    elif foreign := _foreign(x):
        return f"{foreign[0]} {type(x).__name__}"
    elif x is None:
        return "None"
    else:
        text = type(x).__name__
    return f"an {text}" if text[0] in "aeio" else f"a {text}"


def refuse_foreign(x: Any, what: str) -> None:
    if foreign := _foreign(x):
        raise TypeError(f"{what} is {describe(x)}, but fnets takes NumPy and JAX arrays. Convert it with {foreign[1]}.")


def as_numbers(x: Any, what: str, dtype: Any = None) -> Any:
    """An array of numbers. Python floats become float32, and 64-bit integers int32 unless JAX has x64 enabled."""
    refuse_foreign(x, what)
    if isinstance(x, jax.Array):
        return x if dtype is None else x.astype(dtype)
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError(f"{what} has rows of different lengths. Use Ragged.from_sequences for those.") from None
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"{what} must hold numbers, but holds {'objects' if array.dtype.kind == 'O' else 'text'}. "
            "Turn texts into ids with fnets.data.Tokenizer, and sequences into a Ragged with Ragged.from_sequences."
        )
    if dtype is None and (array.dtype.kind in "iu" or not is_array(x)):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype is None or dtype == array.dtype:
        return array
    if array.size and array.dtype.kind in "iu" and np.dtype(dtype).kind in "iu":
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(f"{what} holds {extreme}, which does not fit {np.dtype(dtype)}. Renumber the values.")
    return array.astype(dtype)


def as_integers(x: Any, what: str) -> Any:
    """A one-dimensional int32 array, such as offsets or lengths."""
    array = as_numbers(x, what)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size != 0):
        raise TypeError(f"{what} must be a flat list of integers, but got {describe(array)}. Flatten or cast it.")
    return as_numbers(array, what, np.int32)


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
    refuse_foreign(sequences, what)
    if isinstance(sequences, str | bytes | dict) or not hasattr(sequences, "__iter__"):
        raise TypeError(f"{what} must be a list of sequences, but got {describe(sequences)}. Try [[4, 7], [9]].")
    if levels is not None and levels < 1:
        raise ValueError(f"Ragged.from_sequences: 'levels' must be at least 1, but got {levels}.")
    items = list(sequences)
    lengths: list[np.ndarray] = []
    while True:
        for number, item in enumerate(items):
            if not (_is_list(item) or (is_array(item) and item.ndim)):
                refuse_foreign(item, f"{what}[{number}]")
                remedy = "Turn texts into ids with fnets.data.Tokenizer" if isinstance(item, str) else "Put it in one"
                raise TypeError(f"{what}: sequence {number} is {describe(item)}, not a list or an array. {remedy}.")
        lengths.append(np.array([len(item) for item in items], np.int32))
        if not (_nests_further(items) if levels is None else len(lengths) < levels):
            break
        items = [entry for item in items for entry in item]

    filled = {n: as_numbers(item, f"{what}: sequence {n}", dtype) for n, item in enumerate(items) if len(item)}
    if not filled:
        like = next((item for item in items if is_array(item)), np.zeros(0, np.int32))
        return as_numbers(like, what, dtype), lengths
    first = next(iter(filled.values()))
    for number, part in filled.items():
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{what}: the tokens of sequence {number} have shape {part.shape[1:]}, but earlier ones have "
                f"{first.shape[1:]}. Give all tokens one shape, or pass levels= if the sequences are nested."
            )
    parts = list(filled.values())
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        return jax.numpy.concatenate(parts), lengths
    floats = {part.dtype for part in parts if jax.numpy.issubdtype(part.dtype, np.floating)}
    return np.concatenate(parts, dtype=floats.pop() if len(floats) == 1 else None, casting="unsafe"), lengths


def check_offsets(offsets: np.ndarray, entries: int, what: str, of: str) -> None:
    if len(offsets) == 0 or offsets[0] != 0:
        raise ValueError(
            f"{what} must start at 0, but got {offsets[:4].tolist()}. Lengths [2, 3] are offsets [0, 2, 5]."
        )
    if (falls := np.flatnonzero(np.diff(offsets) < 0)).size:
        at = falls[0]
        raise ValueError(
            f"{what} fall from {offsets[at]} to {offsets[at + 1]} at position {at + 1}. "
            "Offsets are running totals of the lengths, so they never fall."
        )
    if offsets[-1] != entries:
        raise ValueError(
            f"{what} end at {offsets[-1]}, but there are {entries} {of}. The last offset must be that count."
        )
