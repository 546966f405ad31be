"""A model's inputs and its output, made again from what an artifact keeps of them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fnets.runtime.calling import as_names, from_known_keys
from fnets.runtime.columns import Columns
from fnets.runtime.inputs import INPUTS, Input
from fnets.runtime.joining import stored_names
from fnets.runtime.messages import show
from fnets.runtime.outputs import OUTPUTS, Output

Kind = TypeVar("Kind")


def stored_kind(name: Any, known: Mapping[str, Kind], what: str, source: str = "The model") -> Kind:
    """The class that an artifact names."""
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{source} is for the {what} {show(name)}, which this fnets lacks. If it is one of your own, define or "
            "import its class before loading. If not, upgrade fnets."
        )
    return known[name]


def input_files(entries: Sequence[Mapping[str, Any]], parts: Mapping[str, bytes]) -> list[dict[str, bytes]]:
    """For each input, its files by name, from all the parts of an artifact."""
    folders: dict[str, dict[str, bytes]] = {name: {} for name in stored_names([entry["name"] for entry in entries])}
    for path, data in parts.items():
        folder, slash, name = path.partition("/")
        if slash and folder in folders:
            folders[folder][name] = data
    return list(folders.values())


def stored_inputs(entries: Sequence[Mapping[str, Any]], files: Sequence[Mapping[str, bytes]]) -> dict[str, Input]:
    """A model's inputs by name, rebuilt from what an artifact stores.

    Each entry has an input's `name`, `kind` and `options`. `files` has each input's files, by their names.
    """
    inputs = {}
    for entry, own_files in zip(entries, files, strict=True):
        kind = stored_kind(entry["kind"], INPUTS, "input")
        inputs[entry["name"]] = kind.from_stored(entry["options"], own_files)
    return inputs


def stored_output(task: str, labels: Sequence[str], options: Mapping[str, Any]) -> Output:
    """The `Output` of the task with this name, rebuilt from its stored labels and options."""
    return from_known_keys(stored_kind(task, OUTPUTS, "task"), {"labels": list(labels), **options})


def stored_columns(stored: Mapping[str, Any]) -> Columns:
    """The names of the training table's columns."""
    text = stored["text"]
    label = stored["label"]
    if not isinstance(text, list) or not all(isinstance(name, str) for name in (*text, *as_names(label or ()))):
        raise ValueError("its columns are not names")
    if isinstance(label, list):
        label = tuple(label)
    return Columns(tuple(text), label, series=stored.get("series"))
