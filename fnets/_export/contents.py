"""What an artifact holds, without running any of it: its facts and its parameters."""

import math
from typing import Any

from fnets._core import stored_params
from fnets._export.artifact import Artifact
from fnets.runtime import OtherKind, PathLike, read_checkpoint

_DECISIONS = ("thresholds", "min_confidence")


def inspect(path: PathLike | bytes) -> dict[str, Any]:
    """An artifact's signature, labels, sizes, scores and versions, in types that JSON can hold. Nothing in it runs."""
    artifact = Artifact.read(path)
    manifest = artifact.manifest
    signature = artifact.signature
    with artifact.reading():
        facts: dict[str, Any] = {
            "kind": "model" if "model" in manifest else "function",
            "inputs": {port.name: str(port) for port in signature.inputs},
            "outputs": {port.name: str(port) for port in signature.outputs},
            "platforms": list(manifest["programs"]),
            "weights": sum(math.prod(map(int, spec.shape)) for spec in signature.weights),
            "parts": {name: len(data) for name, data in artifact.parts.items()},
            "versions": {
                "format": artifact.stored_version,
                **manifest["versions"],
                "stablehlo": manifest["programs"]["cpu"]["stablehlo_version"],
            },
        }
        about = manifest.get("model")
        if about:
            facts |= {key: about[key] for key in ("task", "labels", "settings", "history", "best_epoch")}
            module = about["module"]
            fields = module["fields"] if module else {}
            facts |= {key: fields[key] for key in ("source", "commit") if fields.get(key)}
            facts |= {
                "module": module["class"] if module else None,
                "columns": about["columns"],
                "vocab_size": about["sizes"]["vocab_size"],
                **{key: value for key, value in about["task_options"].items() if key in _DECISIONS},
                "kinds": {entry["name"]: entry["kind"] for entry in about["inputs"]},
            }
    return facts


def read_params(path: PathLike | bytes) -> Any:
    """The parameters of a saved model or function, or of a checkpoint, as NumPy arrays. No program needs to run."""
    try:
        artifact = Artifact.read(path)
    except OtherKind:
        return stored_params(read_checkpoint(path))
    weights = artifact.weights()
    with artifact.reading():
        if "model" in artifact.manifest:
            return weights["params"]
        return weights
