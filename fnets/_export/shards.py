"""Large float32 weights in several parts of an archive, each in the shortest dtype that holds it exactly.

A model that was published in bfloat16 keeps its size. The parts are read one by one and then let go, so loading needs
little more memory than the weights.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnets._core import Weights, ceil_div
from fnets._export.signature import ArraySpec
from fnets.runtime import aligned_zeros, pack_arrays, rebuild, unpack_arrays

_LEAST_VALUES = 1 << 22  # In a part.
_MOST_SHARDS = 128
_SAMPLE = 256


def _shortest(values: np.ndarray) -> np.ndarray:
    for dtype in (jnp.bfloat16, np.float16):
        with np.errstate(over="ignore"):
            if all(np.array_equal(own.astype(dtype).astype(np.float32), own) for own in (values[:_SAMPLE], values)):
                return values.astype(dtype)
    return values


def pack_shards(weights: Weights) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest's entry, and the parts. Each has runs of values, called by their array and their start in it."""
    size = max(ceil_div(sum(array.size for array in weights.arrays.values()), _MOST_SHARDS), _LEAST_VALUES)
    shards: list[dict[str, np.ndarray]] = [{}]
    room = size
    for name, array in weights.arrays.items():
        values = np.asarray(array, np.float32).reshape(-1)
        start = 0
        while start < len(values):
            if not room:
                shards.append({})
                room = size
            run = values[start : start + room]
            shards[-1][f"{name}@{start}"] = run
            start += len(run)
            room -= len(run)
    parts = {}
    for number, runs in enumerate(shards):
        parts[f"weights-{number}.safetensors"] = pack_arrays({key: _shortest(run) for key, run in runs.items()})
    return {"tree": weights.outline, "shards": list(parts)}, parts


def take_shards(description: Mapping[str, Any], specs: Sequence[ArraySpec], parts: MutableMapping[str, bytes]) -> Any:
    """The tree of float32 weights. Their parts are removed."""
    arrays = {spec.name: aligned_zeros(tuple(map(int, spec.shape))) for spec in specs}
    missing = {name: array.size for name, array in arrays.items()}
    for shard in description["shards"]:
        for key, run in unpack_arrays(parts.pop(shard)).items():
            name, _, start = key.rpartition("@")
            arrays[name].reshape(-1)[int(start) : int(start) + len(run)] = run
            missing[name] -= len(run)
    if any(missing.values()):
        raise ValueError("its weights do not fit its program")
    return rebuild(description["tree"], arrays)
