"""Low-rank adapters (LoRA; Hu et al., 2021): two thin matrices beside a layer's `w`, whose product adds to it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnets._core.trees import matches
from fnets.runtime import aligned_zeros

LORA_DOWN = "lora_down"
LORA_UP = "lora_up"
LORA_SCALE = 2.0  # Of their product. In the paper's terms, alpha is twice the rank.


def with_adapters(params: Mapping[str, Any], layers: Sequence[str], rank: int, seed: int) -> dict[str, Any]:
    """The parameters with an adapter that adds nothing yet, for each `w[..., in, out]` that these patterns name."""
    generator = np.random.default_rng([seed, rank])

    def adapted(layer: Mapping[str, Any], path: str) -> dict[str, Any]:
        if "w" not in layer:
            return {name: adapted(layer[name], f"{path}{name}.") for name in sorted(layer)}
        if not any(matches(f"{path}w", pattern) for pattern in layers):
            return dict(layer)
        *stack, rows, columns = layer["w"].shape
        if rank > min(rows, columns):
            raise ValueError(
                f"lora={rank} is more than the rank of '{path}w', {min(rows, columns)}. Give at most that."
            )
        bound = 1 / math.sqrt(rows)
        down = generator.uniform(-bound, bound, (*stack, rows, rank)).astype(np.float32)
        return {**layer, LORA_DOWN: down, LORA_UP: np.zeros((*stack, rank, columns), np.float32)}

    return {name: adapted(layer, f"{name}.") for name, layer in sorted(params.items())}


def with_adapters_merged(params: Any) -> Any:
    """The parameters in which each adapter has been added to its matrix, on the host. The other arrays are shared."""
    if not isinstance(params, Mapping):
        return params
    if LORA_DOWN not in params:
        return {name: with_adapters_merged(layer) for name, layer in params.items()}
    layer = dict(params)
    down = np.asarray(layer.pop(LORA_DOWN))
    up = np.asarray(layer.pop(LORA_UP))
    merged = np.matmul(down, up * np.float32(LORA_SCALE), out=aligned_zeros(layer["w"].shape))
    merged += np.asarray(layer["w"])
    return layer | {"w": merged}
