"""Reading an artifact or a checkpoint of any release as one of today's format. No other file knows an older format.

Each step takes the contents of one version and gives those of the next. docs/format.md says how the versions differ.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnets.runtime.archive import MISFITS, damaged, misfit, read_archive
from fnets.runtime.arrays import pack_arrays
from fnets.runtime.files import PathLike

ARTIFACT_VERSION = 3
CHECKPOINT_VERSION = 3
DEFAULTS_FILE = "defaults.json"
"""In a checkpoint of `fit`: the defaults that its run began with, where a new run would get others."""

INPUT_MODULES_IN_PICKLES = ("fnets.inputs._tokens", "fnets.inputs._values")
"""Where a model that release 0.2 pickled looks for the classes of `fnets.inputs`."""

Manifest = dict[str, Any]
Members = dict[str, bytes]
Step = Callable[[Manifest, Members], None]

_TOKENIZER = "tokenizer.json"
_TRIAL_STEPS = 6
# What the built-in nets did in release 0.1, which had none of these fields.
_FIELDS_OF_0_1 = {
    "Ngram": {"hinge": False, "unspaced": False},
    "Encoder": {"linear_probe": False},
}
# How release 0.2 learned its inputs and its tasks, as options of their method `learn`.
_LEARNING_OF_0_2 = {"robust": False, "joined": False, "subwords": False}
_NETS_WITH_NEW_DEFAULTS = ("Seq2Seq", "Tabular", "TCN")
_FIELDS_WITH_NEW_DEFAULTS = ("architecture", "width", "dropout")
_FIELDS_OF_0_2: dict[str, dict[str, Any]] = {"Encoder": {"published_head": False}, "Tabular": {"penalty": 0.0}}


class Contents(NamedTuple):
    """A file in today's format, and the version that it was stored in."""

    manifest: Manifest
    parts: Members
    stored_version: int


def _limits_of_a_built_in_module(description: dict[str, Any] | None) -> dict[str, Any]:
    if description is None or description["class"] != "Encoder":
        return {}
    fields = description["fields"]
    return {"max_length": fields["max_length"] or fields["positions"], "reserved": 2, "cut": "right"}


def _artifact_1_to_2(manifest: Manifest, parts: Members) -> None:
    """Version 1 has one input, which follows from the task and from whether there is a tokenizer."""
    manifest.setdefault("probe_platform", None)
    model = manifest.get("model")
    if model is None:
        return
    model.setdefault("columns", {"text": [], "label": None})
    options = model.pop("limits", None)
    if options is None:
        options = _limits_of_a_built_in_module(model["module"])
    (port,) = manifest["signature"]["inputs"]
    if _TOKENIZER in parts:
        kind = "words" if model["task"] == "tag" else "text"
        parts[f"{port['name']}/{_TOKENIZER}"] = parts.pop(_TOKENIZER)
    else:
        kind = "ids"
        offsets = port["arrays"][2:]  # After the distinct ids and the index.
        options |= {"size": model["sizes"]["vocab_size"], "levels": len(offsets)}
    model["inputs"] = [{"name": "ids", "kind": kind, "options": options}]


def _artifact_2_to_3(manifest: Manifest, parts: Members) -> None:
    """The program of a regression adds the whole mean. A subclass of that task has any name, but the same options."""
    if "model" not in manifest:
        return
    options = manifest["model"]["task_options"]
    if {"mean", "scale", "names"} <= set(options):
        options.setdefault("offset", 0.0)
    for entry in manifest["model"]["inputs"]:
        if entry["kind"] == "category":
            entry["options"].setdefault("ignores_case", False)


def _checkpoint_1_to_2(manifest: Manifest, parts: Members) -> None:
    position = manifest["position"]
    totals = position["totals"]
    position["seconds"] = totals["seconds"]
    position["totals"] = {
        "loss": [totals["loss"], totals["entries"]],
        "accuracy": [totals["hits"], totals["answers"]],
    }
    identity = manifest["identity"]
    identity["optimizer"] = identity["optimizer"][:_TRIAL_STEPS]


def _checkpoint_2_to_3(manifest: Manifest, parts: Members) -> None:
    """Version 2 has no extra state and no chain of calls, and knows the optimizer by its first six steps."""
    identity = manifest["identity"]
    manifest["start_step"] = None
    manifest["earlier_calls"] = []
    manifest["chain"] = "format 2"
    sizes = {"1": identity.pop("optimizer")}
    manifest["behaviour"] = {"optimizer": {"tolerance": 1e-3, "steps": _TRIAL_STEPS, "numbers": sizes}}
    parts["extra.safetensors"] = pack_arrays({})
    parts["best_extra.safetensors"] = pack_arrays({})
    identity.pop("rates", None)
    if identity.get("data") is None:  # Not even a list of batches had a digest.
        identity.pop("data", None)
    if {"module", "start", "settings.seed"} <= set(identity):
        _keep_defaults_of_fit(manifest, parts)


def _entries_under(prefix: str, identity: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in identity.items() if key.startswith(prefix)}


def _keep_defaults_of_fit(manifest: Manifest, parts: Members) -> None:
    """A run of `fit` keeps every word. If release 0.1 began it, it also keeps its settings and that release's net."""
    identity = manifest["identity"]
    settings: dict[str, Any] = {"min_count": 1}
    if identity["module"] == "Ngram" and "settings.learning_rate" in identity:  # It is now lower for rare labels.
        settings["learning_rate"] = identity["settings.learning_rate"]
    fields = _FIELDS_OF_0_2.get(identity["module"], {})
    is_of_0_1 = not identity.pop("adapted", False)
    if is_of_0_1 or identity["module"] in _NETS_WITH_NEW_DEFAULTS:
        settings |= _entries_under("settings.", identity)
    if identity["module"] in _NETS_WITH_NEW_DEFAULTS:
        stored = _entries_under("module.", identity)
        fields = fields | {name: stored[name] for name in _FIELDS_WITH_NEW_DEFAULTS if name in stored}
    if is_of_0_1:
        fields = fields | _FIELDS_OF_0_1.get(identity["module"], {})
        for name in fields:
            identity.pop(f"module.{name}", None)
        manifest["position"]["shapes"] = None  # Those of ids, where a frozen encoder now trains on its features.
    defaults = {"settings": settings, "fields": fields, "learning": _LEARNING_OF_0_2, "takes_guessed_kinds": False}
    parts[DEFAULTS_FILE] = json.dumps(defaults).encode()


def _read(source: PathLike | bytes, kind: str, newest_version: int, steps: Sequence[Step]) -> Contents:
    manifest, parts = read_archive(source, kind, newest_version)
    version = manifest.pop("format_version")
    try:
        for step in steps[version - 1 :]:
            step(manifest, parts)
    except MISFITS as error:
        raise damaged(source, kind, misfit(error)) from None
    return Contents(manifest, parts, version)


def read_artifact(source: PathLike | bytes) -> Contents:
    """An artifact's contents in today's format. Raises the errors of `read_archive`."""
    return _read(source, "artifact", ARTIFACT_VERSION, [_artifact_1_to_2, _artifact_2_to_3])


def read_checkpoint(source: PathLike | bytes) -> Contents:
    """A checkpoint's contents in today's format. Raises the errors of `read_archive`."""
    return _read(source, "checkpoint", CHECKPOINT_VERSION, [_checkpoint_1_to_2, _checkpoint_2_to_3])
