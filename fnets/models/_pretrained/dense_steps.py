"""Reading a head that `to_transformers` wrote as steps of Sentence Transformers, after the pooling."""

import re
from typing import Any

import numpy as np

from fnets.models._pretrained.hub import Repository
from fnets.models._pretrained.names import TORCH_CLASSES, TORCH_PARAMETERS
from fnets.models._pretrained.parts import ACTIVATIONS
from fnets.models._pretrained.sentence_transformers import step_kind
from fnets.models._pretrained.tensors import Tensors
from fnets.runtime import aligned_zeros, show

_ORDER = re.compile(r"Transformer Pooling( Normalize)?( Dense){1,2}( Normalize)?")
_ACTIVATION_OF_CLASS = {name: activation for activation, name in TORCH_CLASSES.items()}


def _kinds(files: Repository) -> list[str]:
    return [step_kind(step) for step in files.json("modules.json", list)]


def has_dense_step(files: Repository) -> bool:
    return "Dense" in _kinds(files)


class DenseSteps:
    """The last dense layer, any pooler before it, and any Normalize before those. A later Normalize is the task's."""

    def __init__(self, files: Repository) -> None:
        self._files = files
        self._kinds = _kinds(files)
        steps = zip(self._kinds, files.json("modules.json", list), strict=True)
        folders = [files.inside(step.get("path", "")) for kind, step in steps if kind == "Dense"]
        self._layers = dict(zip(("head.fc", "head.pooler"), reversed(folders), strict=False))

    def _activation(self, layer: str, allowed: tuple[str | None, ...]) -> str | None:
        name = self._layers[layer].json("config.json").get("activation_function")
        if name not in _ACTIVATION_OF_CLASS or _ACTIVATION_OF_CLASS[name] not in allowed:
            raise self._files.cannot_apply(f"the activation_function {show(name, 80)}", "step Dense")
        return _ACTIVATION_OF_CLASS[name]

    @property
    def ends_in_sigmoid(self) -> bool:
        return self._activation("head.fc", (None, "sigmoid", "softmax")) == "sigmoid"

    def fields(self) -> dict[str, Any]:
        """The `Encoder`'s fields for this head."""
        if not _ORDER.fullmatch(" ".join(self._kinds)):
            raise self._files.cannot_apply(f"the steps {', '.join(self._kinds)}", "modules.json")
        if any(folder.json("config.json").get("use_residual") for folder in self._layers.values()):
            raise self._files.cannot_apply("use_residual", "step Dense")
        pooler = None
        if "head.pooler" in self._layers:
            pooler = self._activation("head.pooler", tuple(ACTIVATIONS))
        return {
            "classes": self._layers["head.fc"].json("config.json").get("out_features"),
            "pooler": pooler,
            "linear_probe": self._kinds[2] == "Normalize",
        }

    def weight(self, parameter: str, shape: tuple[int, ...]) -> np.ndarray:
        """The values of a parameter such as "head.fc.w"."""
        layer, _, kind = parameter.rpartition(".")
        stored = Tensors(self._layers[layer].weight_files(), self._files.name, "linear.")
        weight = aligned_zeros(shape)
        weight[...] = stored.read(TORCH_PARAMETERS[kind], shape[::-1]).T
        return weight
