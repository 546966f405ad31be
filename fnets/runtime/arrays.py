"""Arrays as the bytes of a safetensors file, and in memory that a CPU device can share."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

_ALIGNMENT = 64  # XLA uses an array where it lies if it starts at a multiple of this, and copies it otherwise.
_INTEGER_DTYPES = {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}
_PLAIN_DTYPES = {"bool", "float16", "float32", "float64"} | _INTEGER_DTYPES


def dtype_named(name: str) -> np.dtype:
    """A dtype of NumPy or JAX that holds numbers."""
    if name in _PLAIN_DTYPES or name in ("complex64", "complex128"):
        return np.dtype(name)
    import ml_dtypes  # It comes with JAX, and most models run without it.

    found = getattr(ml_dtypes, name, None)
    if isinstance(found, type) and issubclass(found, np.generic):
        return np.dtype(found)
    raise ValueError(f"{name!r} is not a dtype of numbers that JAX knows")


def pack_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    """A safetensors file. Dtypes that its NumPy reader lacks are stored as bytes, on one more axis."""
    tensors = {}
    dtypes = {}
    for name, array in arrays.items():
        array = np.asarray(array, order="C")
        if name == "__metadata__":
            raise ValueError("An array cannot be called '__metadata__' in a safetensors file. Rename it.")
        if array.dtype.name not in _PLAIN_DTYPES:
            dtypes[name] = dtype_named(array.dtype.name).name
            array = array.reshape(-1).view(np.uint8).reshape(*array.shape, array.itemsize)
        tensors[name] = array
    return safetensors.numpy.save(tensors, {"dtypes": json.dumps(dtypes)})


def unpack_arrays(data: bytes) -> dict[str, np.ndarray]:
    """What `pack_arrays` was given, sorted by name. Raises ValueError if the sizes in `data` do not add up."""
    try:
        arrays = safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"its arrays cannot be read ({error})") from None
    header_size = int.from_bytes(data[:8], "little")
    metadata = json.loads(data[8 : 8 + header_size]).get("__metadata__", {})
    for name, dtype in json.loads(metadata.get("dtypes", "{}")).items():
        arrays[name] = arrays[name].reshape(-1).view(dtype_named(dtype)).reshape(arrays[name].shape[:-1])
    return {name: aligned_copy(arrays.pop(name)) for name in sorted(arrays)}


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Zeros that a CPU device can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy that a CPU device can use without copying it again."""
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def rebuild(outline: Any, leaves: Mapping[str, Any]) -> Any:
    """The dicts, lists and tuples that a stored outline describes, with these leaves by name."""
    if outline is None:
        return None
    if isinstance(outline, str):
        return leaves[outline]
    if "dict" in outline:
        return {key: rebuild(child, leaves) for key, child in outline["dict"]}
    if "tuple" in outline:
        return tuple(rebuild(child, leaves) for child in outline["tuple"])
    return [rebuild(child, leaves) for child in outline["list"]]
