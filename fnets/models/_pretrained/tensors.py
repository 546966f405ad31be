"""Reading safetensors files a tensor at a time, so that loading needs little more memory than the weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from fnets.runtime import aligned_zeros

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_LENGTH_BYTES = 8  # They give the length of the header that follows.
_BLOCK = 1 << 20  # Numbers that are read at once.


class _Entry(NamedTuple):
    path: Path
    start: int
    dtype: type
    shape: tuple[int, ...]


class Tensors:
    """The floats in a model's files, by their names without `prefix`.

    The library checks each file. Its reader is of no use here: it refuses bfloat16, and keeps all that it read mapped.
    """

    def __init__(self, paths: Iterable[Path], model: str, prefix: str) -> None:
        self._model = model
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                    names = checked.keys()
                    first = file.tell()
            except safetensors.SafetensorError as error:
                raise ValueError(f"The {path.name} of {model} is damaged ({error}). Fetch it again.") from None
            for name in names:
                about = header[name]
                if about["dtype"] not in _FLOATS:
                    continue
                usual = name.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias")
                start = first + about["data_offsets"][0]
                self._entries[usual] = _Entry(path, start, _FLOATS[about["dtype"]], tuple(about["shape"]))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor in float32, after checking that it has this shape."""
        entry = self._entries.get(name)
        if entry is None:
            raise ValueError(f"The weight '{name}' is missing from {self._model}. Fetch or save the whole model again.")
        if entry.shape != shape:
            raise ValueError(
                f"The weight '{name}' of {self._model} has shape {list(entry.shape)}, but its configuration calls for "
                f"{list(shape)}. Take config.json and the weights from one model."
            )
        tensor = aligned_zeros(shape)
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            for block in np.split(tensor.reshape(-1), range(_BLOCK, tensor.size, _BLOCK)):
                block[:] = np.fromfile(file, entry.dtype, len(block))
        return tensor
