"""Writing the artifact of a model: that of its function, with its inputs, its task and the record of its training."""

import copyreg
import io
import os
from collections.abc import Sequence
from typing import Any

from fnets._core import plain_json
from fnets._engine import LEAST_TOKENS, Predictor, Resident, get_places, local_places
from fnets._export import PLATFORMS, PROGRAMS, Artifact, NotExportable, Port, Program, check_options
from fnets.inference._backend import LanguageBackend
from fnets.inference._built_in import describe_module
from fnets.inference._language_artifacts import export_language_model, language_difference
from fnets.inference._loading import load
from fnets.inference._model import Model, fields_for
from fnets.inference._probe import PROBE_FILE, buckets_of, port_names, probe_difference, record_probe
from fnets.inference._storable import check_kinds, is_users, stored_options
from fnets.runtime import Input, LanguageOutput, PathLike, check_writable, describe, stored_names
from fnets.tasks import Task

_SLOTS_IF_FIXED = 16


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


def _export(
    model: Model, platforms: Sequence[str], capacity: int | None, path: PathLike, *, check_independence: bool
) -> Artifact:
    """The probe is answered on a CPU, whose float32 any other device can be held to."""
    if isinstance(model.backend, LanguageBackend) and isinstance(model.task_spec, LanguageOutput):
        return export_language_model(model.backend, model.task_spec.input, platforms, path)
    function = model.backend.predictor().function
    buckets = model.backend.predictor().buckets
    if isinstance(function, Program):
        platforms = [platform for platform in platforms if platform in function.platforms]
    cpu = local_places(get_places(platform="cpu"))[:1]
    probe, answers = record_probe(model, Predictor(function, cpu, buckets, quickly=True), check_independence)

    least_capacity = buckets.least_tokens if model.backend.weights.is_large else LEAST_TOKENS

    def export(sequences: int | str) -> Artifact:
        examples = zip(port_names(model), probe, strict=True)
        ports = [Port.like(name, x, [buckets.slots or sequences], buckets.tokens or capacity) for name, x in examples]
        return Artifact.export(function, model.backend.weights.tree, ports, platforms, path, least_capacity)

    try:
        artifact = export("batch")
    except NotExportable:  # Python code that asks for len(words) needs a number.
        try:
            artifact = export(_SLOTS_IF_FIXED)
        except NotExportable as error:
            remedy = "If it needs to know the number of tokens, pass capacity=N, the most that a text may have."
            raise ValueError(f"Cannot save the model. {error}. {'' if capacity else remedy}".strip()) from error
    artifact.parts[PROBE_FILE] = answers
    artifact.manifest["probe_platform"] = "cpu"
    return artifact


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
    artifact = _describe(model, _export(model, platforms, capacity, path, check_independence=check_independence))

    def compare(program: Any) -> str | None:
        if isinstance(model.backend, LanguageBackend) and isinstance(model.task_spec, LanguageOutput):
            return language_difference(artifact, model.backend, model.task_spec.input, program)
        own = artifact.places("cpu" if model.backend.predictor().place.platform == "cpu" else None)[0]
        for place in dict.fromkeys([artifact.places("cpu")[0], own]):
            stored = Predictor(program, [place], buckets_of(artifact), quickly=True)
            weights = artifact.weights()
            difference = probe_difference(
                artifact, model.task_spec, stored, Resident(weights), artifact.tolerance(place)
            )
            if difference:
                return difference
        return None

    remedy = "A model must be a pure function of its parameters and one sequence, whatever the sizes of the batch"
    artifact.write(compare, remedy)


def _pickled(model: Model) -> tuple[Any, ...]:
    """A model's artifact is exported once for its weights, and a loaded model has its own, so nothing computes."""
    check_kinds(model.task_spec, model.inputs)
    backend = model.backend
    if backend.artifact is None:
        backend.artifact = _export(model, list(PROGRAMS.values()), None, "the model", check_independence=False)
    artifact = backend.artifact.with_weights(backend.weights.tree)
    file = io.BytesIO()
    _describe(model, artifact).stream(file)
    # Unpickling the user's classes is what defines them.
    parts: list[Task | Input] = [model.task_spec, *model.inputs.values()]
    kinds = [type(part) for part in parts if is_users(part)]
    return _unpickled, (kinds, file.getvalue())


def _unpickled(_: list[type], data: bytes) -> Model:
    return load(data)


copyreg.pickle(Model, _pickled)
