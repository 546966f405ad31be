"""From an artifact to a model, which runs the stored program or the code of its module."""

from typing import Any

from fnets._core import as_net, fill_fields
from fnets._engine import Deferred, Predictor
from fnets._export import Artifact
from fnets.inference._backend import JaxBackend, LanguageBackend
from fnets.inference._built_in import BUILD_ERRORS, build_module, rebuilt_module
from fnets.inference._model import Model
from fnets.inference._storage import storage_of
from fnets.runtime import (
    INPUTS,
    Input,
    PathLike,
    first_line,
    from_known_keys,
    input_files,
    inputs_by_array,
    name_of,
    stored_columns,
    stored_inputs,
    stored_kind,
)
from fnets.tasks import TASKS, LanguageTask, Task, make_task


def _read_task_and_inputs(artifact: Artifact) -> tuple[Task, dict[str, Input]]:
    with artifact.reading():
        about = artifact.manifest["model"]
        task_name = about["task"]
        input_names = [entry["kind"] for entry in about["inputs"]]
    task_kind = stored_kind(task_name, TASKS, "task", name_of(artifact.source))
    for name in input_names:  # A class that is not defined is no damage to the file.
        stored_kind(name, INPUTS, "input", name_of(artifact.source))
    with artifact.reading():
        inputs = stored_inputs(about["inputs"], input_files(about["inputs"], artifact.parts))
        task: Task
        if artifact.has_program_set:
            task = from_known_keys(LanguageTask, about["task_options"], *inputs.values())
        else:
            task = make_task(task_kind, about["labels"], about["task_options"])
        if len(inputs_by_array(inputs)) != len(artifact.signature.inputs):
            raise ValueError("its inputs do not fit its program")
    return task, inputs


def _module_predictor(artifact: Artifact, model: Model, places: list[Any]) -> Any:
    try:
        return storage_of(model).module_predictor(artifact, model, places)
    except Exception as error:  # The module's code may have changed in any way.
        raise ValueError(first_line(error)) from error


def _stored_predictor(artifact: Artifact, model: Model, places: list[Any]) -> Any:
    """The predictor of the stored program or, if JAX can no longer run that, of a built-in module."""
    predictor, trouble = storage_of(model).stored_predictor(artifact, model, places)
    if predictor is not None:
        return predictor
    try:
        if model.module is None:
            build_module(artifact.manifest["model"]["module"])  # It raises the reason.
        return _module_predictor(artifact, model, places)
    except BUILD_ERRORS as error:
        obstacle = first_line(error)
    raise ValueError(
        f"{trouble}. Nor can it be rebuilt: {obstacle}. The weights are intact: to export them again, call "
        "fnets.save(fnets.load(path, module=YourModule()), path)."
    )


def load(
    path: PathLike | bytes, *, platform: str | None = None, module: Any = None, devices: int | list[Any] | None = None
) -> Model:
    """Read a model from a file that `save` wrote, or from that file's bytes.

    An artifact is a program: load only what you trust.

    JAX starts at the first prediction, so a process may fork after loading.

    Args:
        platform: "cpu" or "gpu". By default an NVIDIA GPU if there is one.
        module: run this module with the stored weights, in place of the stored program. Its fields `vocab_size`
            and `classes` are filled in where they are None.
        devices: how many, or a list from `get_places`. By default all, for large requests.
    """
    artifact = Artifact.read(path)
    is_given = module is not None
    if "model" not in artifact.manifest:
        raise ValueError(f"{name_of(path)} holds a function, not a model. Open it with fnets.export.load_function.")
    with artifact.reading():
        about = artifact.manifest["model"]
        weights = artifact.take_weights()
        description = about["module"]
        sizes = {name: about["sizes"][name] for name in ("vocab_size", "classes")}
        record = {
            "history": list(about["history"]),
            "best_epoch": about["best_epoch"],
            "settings": dict(about["settings"]),
            "temperature": float(weights["temperature"]),
            "columns": stored_columns(about["columns"]),
        }
        params = weights["params"]
    given = fill_fields(as_net(module), **sizes)
    task, inputs = _read_task_and_inputs(artifact)

    def filled_module() -> Any:
        net = given if is_given else rebuilt_module(description)
        return fill_fields(net, per_token=task.per_token)

    def open_program() -> Predictor:
        return _stored_predictor(artifact, as_loaded, artifact.places(platform, devices))

    backend = LanguageBackend if artifact.has_program_set else JaxBackend
    model = Model(params, Deferred(filled_module), inputs, task, backend(open_program, {}), **record)  # type: ignore[arg-type]
    as_loaded = model.replace()  # The user may change the model before its first use.
    if not is_given:
        model.backend.artifact = artifact
        model.backend.predictor = artifact.defer(open_program, platform)
        return model
    places = artifact.places(platform, devices)
    try:
        predictor = _module_predictor(artifact, model, places)
    except ValueError as error:
        raise ValueError(f"The module is not the one that {name_of(path)} was saved from: {error}.") from error
    model.backend.predictor = lambda: predictor
    return model
