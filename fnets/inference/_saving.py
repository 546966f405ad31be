"""Writing the artifact of a model: its programs and weights, with its inputs, its task and its training history."""

import copyreg
import functools
import io
import os
from collections.abc import Sequence
from typing import Any

from fnets._core import plain_json
from fnets._export import PLATFORMS, PROGRAMS, Artifact, check_options
from fnets.inference._built_in import describe_module
from fnets.inference._forward import fields_for
from fnets.inference._loading import load
from fnets.inference._model import Model
from fnets.inference._storable import check_kinds, stored_options, users_classes
from fnets.inference._storage import storage_of
from fnets.runtime import PathLike, check_writable, describe, stored_names


def _describe(model: Model, artifact: Artifact) -> Artifact:
    """The function's artifact with all that makes it a model's."""
    task = model.task_spec
    sizes = fields_for(model.inputs, task)
    del sizes["per_token"]
    sizes = plain_json({name: getattr(model.module, name, size) for name, size in sizes.items()})
    columns: dict[str, Any] = {"text": model.columns.text, "label": model.columns.label}
    if model.columns.series is not None:
        columns["series"] = model.columns.series
    about = {
        "task": task.name,
        "labels": model.labels,
        "task_options": stored_options(task),
        "columns": columns,
        "module": describe_module(model.module),
        "sizes": sizes,
        "settings": plain_json(model.settings),
        "history": plain_json(model.history),
        "best_epoch": model.best_epoch,
        "inputs": [{"name": name, "kind": x.name, "options": stored_options(x)} for name, x in model.inputs.items()],
    }
    parts = dict(artifact.parts)
    for folder, one in zip(stored_names(list(model.inputs)), model.inputs.values(), strict=True):
        parts |= {f"{folder}/{name}": data for name, data in one.files.items()}
    return Artifact(artifact.source, artifact.manifest | {"model": about}, parts)


def save(
    model: Model,
    path: PathLike,
    *,
    platforms: Sequence[str] = PLATFORMS,
    capacity: int | None = None,
    check_independence: bool = True,
) -> None:
    """Write a trained model to one file, which `load` runs without the model's code.

    The stored program is checked against the model in memory, and the file appears whole or not at all.

    Args:
        model: what `fit`, `load` or `Model.from_module` returned.
        platforms: `["cpu"]` leaves the program for NVIDIA GPUs out.
        capacity: the most tokens in a text. Only a module whose Python code needs the number of tokens needs it.
        check_independence: refuse a model whose answer for an example depends on its batch mates.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("save takes the model first and the path second. Swap them: fnets.save(model, path).")
    if not isinstance(model, Model):
        raise TypeError(
            f"save takes what fit or load returns and then a path, but got {describe(model)} first. For a module "
            "with its parameters, use Model.from_module or fnets.export.save_function. For an estimator of "
            "fnets.sklearn, pass estimator.model_."
        )
    platforms = check_options(platforms, capacity)
    check_writable(path)
    check_kinds(model.task_spec, model.inputs)
    storage = storage_of(model)
    artifact = _describe(model, storage.export(model, platforms, capacity, path, check_independence))
    remedy = "A model must be a pure function of its parameters and one sequence, whatever the sizes of the batch"
    artifact.write(functools.partial(storage.difference, artifact, model), remedy)


def _pickled(model: Model) -> tuple[Any, ...]:
    """A model's artifact is exported once for its weights, and a loaded model has its own, so nothing computes."""
    check_kinds(model.task_spec, model.inputs)
    backend = model.backend
    if backend.artifact is None:
        export = storage_of(model).export
        backend.artifact = export(model, list(PROGRAMS.values()), None, "the model", check_independence=False)
    artifact = backend.artifact.with_weights(backend.weights.tree)
    file = io.BytesIO()
    _describe(model, artifact).stream(file)
    # Unpickling the user's classes is what defines them.
    kinds = users_classes(model.task_spec, model.inputs)
    return _unpickled, (kinds, file.getvalue())


def _unpickled(_: list[type], data: bytes) -> Model:
    return load(data)


copyreg.pickle(Model, _pickled)
