"""What an artifact holds, found without running any of it."""

import math
from typing import Any

from fnets._artifacts._archive import CHECKPOINT_VERSION, OtherKind, read_archive, unpack_arrays
from fnets._artifacts._artifact import Artifact
from fnets._artifacts._trees import rebuild
from fnets._files import PathLike
from fnets._inference._display import table
from fnets._messages import printable
from fnets.data._source import Columns

_MOST_LABELS_SHOWN = 50


def inspect(path: PathLike | bytes) -> dict[str, Any]:
    """An artifact's signature, labels, sizes, scores and versions, in types that JSON can hold. Nothing in it runs."""
    artifact = Artifact.read(path)
    manifest, signature = artifact.manifest, artifact.signature
    with artifact.reading():
        facts = {
            "kind": "model" if "model" in manifest else "function",
            "inputs": {port.name: str(port) for port in signature.inputs},
            "outputs": {port.name: str(port) for port in signature.outputs},
            "platforms": list(manifest["programs"]),
            "weights": sum(math.prod(map(int, slot.shape)) for slot in signature.weights),
            "parts": {name: len(data) for name, data in artifact.parts.items()},
            "versions": {
                "format": manifest["format_version"],
                **manifest["versions"],
                "stablehlo": manifest["programs"]["cpu"]["stablehlo_version"],
            },
        }
        if about := manifest.get("model"):
            facts |= {key: about[key] for key in ("task", "labels", "settings", "history", "best_epoch")}
            facts |= {
                "module": about["module"] and about["module"]["class"],
                "columns": {"text": [], "label": None} | about.get("columns", {}),
                "vocab_size": about["sizes"]["vocab_size"],
            }
    return facts


def read_params(path: PathLike | bytes) -> Any:
    """The parameters of a saved model or function, or of a checkpoint, as NumPy arrays. No program needs to run."""
    try:
        artifact = Artifact.read(path)
    except OtherKind:
        manifest, parts = read_archive(path, "checkpoint", CHECKPOINT_VERSION)
        return rebuild(manifest["params_tree"], unpack_arrays(parts["params.safetensors"]))
    weights = artifact.weights()
    with artifact.reading():
        return weights["params"] if "model" in artifact.manifest else weights


def _score(name: str, value: Any) -> str:
    """As training showed it."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.2%}" if name.endswith(("accuracy", "f1")) else f"{value:.{1 if name == 'seconds' else 4}f}"


def summary(facts: dict[str, Any]) -> str:
    """The result of `inspect`, for a terminal."""

    def pairs(key: str, form: str) -> str:
        shown = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in facts.get(key, {}).items()}
        return ", ".join(form.format(*pair) for pair in shown.items() if pair[1] is not None)

    labels = facts.get("labels", [])
    more = f" and {len(labels) - _MOST_LABELS_SHOWN:,} more" if len(labels) > _MOST_LABELS_SHOWN else ""
    rows = {
        "holds": f"a model ({facts['module'] or 'not built in'})" if facts["kind"] == "model" else "a function",
        "task": facts.get("task"),
        "labels": ", ".join(labels[:_MOST_LABELS_SHOWN]) + more,
        "trained on": "columns" in facts and str(Columns(facts["columns"]["text"], facts["columns"]["label"])),
        "inputs": pairs("inputs", "{}: {}"),
        "outputs": pairs("outputs", "{}: {}"),
        "vocabulary": facts.get("vocab_size") and f"{facts['vocab_size']:,}",
        "weights": f"{facts['weights']:,}" + ", with the temperature" * (facts["kind"] == "model"),
        "bytes": pairs("parts", "{} {:,}"),
        "platforms": ", ".join(facts["platforms"]),
        "versions": pairs("versions", "{} {}"),
        "best epoch": _score("epoch", facts.get("best_epoch")),
        "settings": pairs("settings", "{}={}"),
    }
    text = "\n".join(f"{name:<12}{printable(value)}" for name, value in rows.items() if value)
    if history := facts.get("history"):
        columns = list(dict.fromkeys(name for epoch in history for name in epoch if name != "epoch"))
        scores = (
            [number, *(_score(name, epoch.get(name)) for name in columns)] for number, epoch in enumerate(history, 1)
        )
        text += "\n\n" + table([["epoch", *columns], *scores])
    return text
