"""What a family of language models states about itself."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from fnets.models._pretrained import TORCH_PARAMETERS, Config, Fields, Slice
from fnets.runtime import registered_in


def _as_slices(stored: str | Slice | tuple[str, ...]) -> list[Slice]:
    if isinstance(stored, Slice):
        return [stored]
    if isinstance(stored, str):
        return [Slice(stored, 0, of=1)]
    return [Slice(name, 0, of=1) for name in stored]


@dataclasses.dataclass(frozen=True)
class Family:
    """How a `LanguageModel` is read from the files of one architecture, and written to them.

    Attributes:
        class_name: its class in Transformers.
        prefix: what may stand before the name of each weight but the output's.
        sizes: for sizes of the `LanguageModel`, their keys in config.json.
        layers: for each layer, its name among the weights, or the names of those that it joins side by side. `{}`
            stands for a block's number.
        gated_layers: the layers that differ if the model is gated.
        fields: the other fields. It raises NotImplementedError, naming the setting, for one that no field holds.
        settings: the reverse of `fields`.
        is_transposed: whether a projection is stored as `[out, in]`.
    """

    class_name: str
    prefix: str
    sizes: Mapping[str, str]
    layers: Mapping[str, str | Slice | tuple[str, ...]]
    fields: Callable[[Config], dict[str, Any]]
    settings: Callable[[Fields], dict[str, Any]]
    gated_layers: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    is_transposed: bool = True

    def stored_as(self, parameter: str, block: int, *, gated: bool) -> list[Slice]:
        """The tensors whose outputs, side by side, make one block's part of a parameter such as "decoder.norm.w"."""
        layer, _, kind = parameter.rpartition(".")
        if gated and layer in self.gated_layers:
            slices = _as_slices(self.gated_layers[layer])
        else:
            slices = _as_slices(self.layers[layer])
        return [own._replace(name=f"{own.name.format(block)}.{TORCH_PARAMETERS[kind]}") for own in slices]


@functools.cache
def known_families() -> dict[str, Family]:
    """By the model_type in config.json."""
    families: dict[str, Family] = {}
    for own in registered_in(__package__, "FAMILIES"):
        families |= own
    return families
