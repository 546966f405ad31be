"""From an artifact to a model, which runs the stored program or the code of its module."""

from typing import Any

from fnets._core import COARSE_TOLERANCE, as_net, fill_fields
from fnets._engine import Deferred, FixedBuckets, Predictor, Resident
from fnets._export import Artifact, Program
from fnets.inference._backend import JaxBackend, LanguageBackend
from fnets.inference._built_in import BUILD_ERRORS, build_module, rebuilt_module
from fnets.inference._language_artifacts import checked_module_predictor, stored_language_predictor
from fnets.inference._model import Model, module_function
from fnets.inference._probe import buckets_of, probe_difference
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


def _check_answers(artifact: Artifact, task: Task, trial: Predictor, weights: Resident, tolerance: float) -> None:
    difference = probe_difference(artifact, task, trial, weights, tolerance)
    if difference:
        raise ValueError(f"it gives other answers than the model gave: {difference}")


def _module_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Any:
    """The predictor of the module's code. Raises ValueError unless that answers as the saved model did."""
    try:
        if isinstance(model.task_spec, LanguageTask):
            return checked_module_predictor(artifact, model.module, weights, model.task_spec.input, places)
        return _function_predictor(artifact, model, weights, places)
    except Exception as error:  # The module's code may have changed in any way.
        raise ValueError(first_line(error)) from error


def _function_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Predictor:
    function = module_function(model.module, model.task_spec, model.inputs)
    if artifact.manifest["probe_platform"] == "cpu":
        tolerance = artifact.tolerance(places[0])
    else:
        tolerance = COARSE_TOLERANCE
    trial = Predictor(function, places[:1], FixedBuckets(), quickly=True)
    _check_answers(artifact, model.task_spec, trial, weights, tolerance)
    return Predictor(function, places, FixedBuckets())


def _program_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> tuple[Any, str]:
    """The predictor of the stored program, or None and the reasons why JAX cannot run that."""
    if isinstance(model.task_spec, LanguageTask):
        return stored_language_predictor(artifact, weights, model.task_spec.input, places)

    def try_out(program: Program) -> None:
        # The probe may have been answered on any device, and a program that JAX misreads is far off.
        trial = Predictor(program, places[:1], buckets_of(artifact), quickly=True)
        _check_answers(artifact, model.task_spec, trial, weights, COARSE_TOLERANCE)

    program, trouble = artifact.open_program(places[0].platform, try_out)
    if program is None:
        return None, trouble
    return Predictor(program, places, buckets_of(artifact)), ""


def _stored_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Any:
    """The predictor of the stored program or, if JAX can no longer run that, of a built-in module."""
    predictor, trouble = _program_predictor(artifact, model, weights, places)
    if predictor is not None:
        return predictor
    try:
        if model.module is None:
            build_module(artifact.manifest["model"]["module"])  # It raises the reason.
        return _module_predictor(artifact, model, weights, places)
    except BUILD_ERRORS as error:
        obstacle = first_line(error)
    raise ValueError(
        f"{trouble}. Nor can it be rebuilt: {obstacle}. The weights are intact: to export them again, call "
        "fnets.save(fnets.load(path, module=YourModule()), path)."
    )


def load(
    path: PathLike | bytes, *, platform: str | None = None, module: Any = None, devices: int | list[Any] | None = None
) -> Model:
    """The model in a file that `save` wrote, or in its bytes. An artifact is a program: load only what you trust.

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
        }
        record |= {"temperature": float(weights["temperature"]), "columns": stored_columns(about["columns"])}
        params = weights["params"]
    given = fill_fields(as_net(module), **sizes)
    task, inputs = _read_task_and_inputs(artifact)
    module = Deferred(lambda: fill_fields(given if is_given else rebuilt_module(description), per_token=task.per_token))

    def open_program() -> Predictor:
        return _stored_predictor(artifact, as_loaded, as_loaded.backend.weights, artifact.places(platform, devices))

    backend = LanguageBackend if artifact.has_program_set else JaxBackend
    model = Model(params, module, inputs, task, backend(open_program, {}), **record)  # type: ignore[arg-type]
    as_loaded = model.replace()  # The user may change the model before its first use.
    if not is_given:
        model.backend.artifact = artifact
        model.backend.predictor = artifact.defer(open_program, platform)
        return model
    places = artifact.places(platform, devices)
    try:
        predictor = _module_predictor(artifact, model, model.backend.weights, places)
    except ValueError as error:
        raise ValueError(f"The module is not the one that {name_of(path)} was saved from: {error}.") from error
    model.backend.predictor = lambda: predictor
    return model
