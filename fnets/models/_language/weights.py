"""Between a `LanguageModel`'s parameters and the tensors of its family, in both directions."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from fnets._core import named_leaves, structure
from fnets.models._language.architecture import Architecture
from fnets.models._language.families import Family
from fnets.models._pretrained import Slice, Tensors
from fnets.runtime import aligned_zeros

OUTPUT = "output.w"


def _parts(net: Architecture, family: Family, name: str, array: np.ndarray) -> Iterator[tuple[Slice, np.ndarray, int]]:
    """For each tensor that a parameter draws on: a view of its part as it is stored, and the axis of its outputs."""
    is_stacked = ".blocks." in name
    by_block = array if is_stacked else [array]
    for block, own in enumerate(by_block):
        slices = family.stored_as(name, block, gated=net.gated)
        for stored, part in zip(slices, np.split(own, len(slices), -1), strict=True):
            if is_stacked and family.is_transposed:
                yield stored, part.T, 0
            else:
                yield stored, part, -1


def read_weights(net: Architecture, family: Family, tensors: Tensors) -> Any:
    """The float32 parameters. Only one tensor is in memory beside them."""
    shapes = net.shapes()
    arrays = []
    for name, like in named_leaves(shapes).items():
        if ".blocks." not in name:
            arrays.append(tensors.read(family.stored_as(name, 0, gated=net.gated)[0].name, like.shape))
            continue
        arrays.append(aligned_zeros(like.shape))
        for stored, part, axis in _parts(net, family, name, arrays[-1]):
            shape = list(part.shape)
            shape[axis] *= stored.of
            part[...] = np.split(tensors.read(stored.name, tuple(shape)), stored.of, axis)[stored.number]
    return structure(shapes).unflatten(arrays)


def stored_weights(net: Architecture, family: Family, params: Any) -> dict[str, np.ndarray]:
    """The tensors of model.safetensors."""
    slices: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name, array in named_leaves(params).items():
        prefix = "" if name == OUTPUT else family.prefix
        for stored, part, _ in _parts(net, family, name, np.asarray(array, np.float32)):
            slices[prefix + stored.name][stored.number] = part
    axis = 0 if family.is_transposed else -1
    return {name: np.concatenate([own[number] for number in sorted(own)], axis) for name, own in slices.items()}
