"""From an artifact to a model, which runs the stored program or the code of its module."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fnets._core import COARSE_TOLERANCE, PathLike, as_names, fill_fields, first_line, name_of, show
from fnets._engine import Deferred, FixedBuckets, Predictor, Resident
from fnets._export import WEIGHTS, Artifact, Program
from fnets.data import INPUTS, TASKS, Columns
from fnets.inference._model import Model, module_function
from fnets.inference._probe import buckets_of, probe_difference
from fnets.inference._recipes import RECIPE_ERRORS, follow_recipe, rebuilt_module
from fnets.inputs import Input
from fnets.tasks import Task, make_task

T = TypeVar("T")


def _stored_kind(name: Any, known: Mapping[str, T], what: str, artifact: Artifact) -> T:
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{name_of(artifact.source)} is for the {what} {show(name)}, which this fnets lacks. If it is one of your "
            "own, define or import its class before loading. If not, upgrade fnets."
        )
    return known[name]


def _read_task_and_inputs(artifact: Artifact) -> tuple[Task, dict[str, Input]]:
    with artifact.reading():
        about = artifact.manifest["model"]
        task_name = about["task"]
        input_names = [entry["kind"] for entry in about["inputs"]]
    task_kind = _stored_kind(task_name, TASKS, "task", artifact)
    input_kinds = [_stored_kind(name, INPUTS, "input", artifact) for name in input_names]
    with artifact.reading():
        task = make_task(task_kind, about["labels"], about["task_options"])
        ports = artifact.signature.inputs
        inputs = {}
        for entry, kind, port in zip(about["inputs"], input_kinds, ports, strict=False):
            folder = f"{port.name}/"
            files = {name.removeprefix(folder): x for name, x in artifact.parts.items() if name.startswith(folder)}
            inputs[entry["name"]] = kind.from_stored(entry["options"], files)
        if len(inputs) != len(ports):
            raise ValueError("its inputs do not fit its program")
    return task, inputs


def _columns(stored: dict[str, Any]) -> Columns:
    text = stored["text"]
    label = stored["label"]
    if not isinstance(text, list) or not all(isinstance(name, str) for name in (*text, *as_names(label or ()))):
        raise ValueError("its columns are not names")
    return Columns(tuple(text), tuple(label) if isinstance(label, list) else label)


def _check_answers(artifact: Artifact, task: Task, trial: Predictor, weights: Resident, tolerance: float) -> None:
    if difference := probe_difference(artifact, task, trial, weights, tolerance):
        raise ValueError(f"it gives other answers than the model gave: {difference}")


def _module_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Predictor:
    """The predictor of the module's code. Raises ValueError unless that answers as the saved model did."""
    function = module_function(model.module, model.task_spec, list(model.inputs))
    tolerance = artifact.tolerance(places[0]) if artifact.manifest["probe_platform"] == "cpu" else COARSE_TOLERANCE
    try:
        trial = Predictor(function, places[:1], FixedBuckets(), quickly=True)
        _check_answers(artifact, model.task_spec, trial, weights, tolerance)
    except Exception as error:  # The module's code may have changed in any way.
        raise ValueError(first_line(error)) from error
    return Predictor(function, places, FixedBuckets())


def _stored_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Predictor:
    """The predictor of the stored program or, if JAX can no longer run that, of a built-in module."""

    def try_out(program: Program) -> None:
        # The probe may have been answered on any device, and a program that JAX misreads is far off.
        trial = Predictor(program, places[:1], buckets_of(artifact), quickly=True)
        _check_answers(artifact, model.task_spec, trial, weights, COARSE_TOLERANCE)

    program, trouble = artifact.open_program(places[0].platform, try_out)
    if program is not None:
        return Predictor(program, places, buckets_of(artifact))
    try:
        if model.module is None:
            follow_recipe(artifact.manifest["model"]["module"])  # It raises the reason.
        return _module_predictor(artifact, model, weights, places)
    except RECIPE_ERRORS as error:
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
        module: run this Linen module with the stored weights, in place of the stored program. Its fields `vocab_size`
            and `classes` are filled in where they are None.
        devices: how many, or a list from `get_places`. By default all, for large requests.
    """
    artifact, is_given = Artifact.read(path), module is not None
    if "model" not in artifact.manifest:
        raise ValueError(f"{name_of(path)} holds a function, not a model. Open it with fnets.export.load_function.")
    with artifact.reading():
        about, weights = artifact.manifest["model"], artifact.weights()
        recipe, sizes = about["module"], {name: about["sizes"][name] for name in ("vocab_size", "classes")}
        record = {
            "history": list(about["history"]),
            "best_epoch": about["best_epoch"],
            "settings": dict(about["settings"]),
        }
        record |= {"temperature": float(weights["temperature"]), "columns": _columns(about["columns"])}
        params = weights["params"]
    del artifact.parts[WEIGHTS]
    given = fill_fields(module, **sizes)
    task, inputs = _read_task_and_inputs(artifact)
    module = Deferred(lambda: fill_fields(given if is_given else rebuilt_module(recipe), per_token=task.per_token))
    model = Model(params, module, inputs, task, None, **record)  # type: ignore[arg-type]
    # The user may change the model before its first use.
    as_loaded, held = model._with(), model._weights
    if not is_given:
        held.artifact = artifact
        model._predictor = artifact.defer(
            lambda: _stored_predictor(artifact, as_loaded, held, artifact.places(platform, devices)), platform
        )
        return model
    places = artifact.places(platform, devices)
    try:
        predictor = _module_predictor(artifact, model, held, places)
    except ValueError as error:
        raise ValueError(f"The module is not the one that {name_of(path)} was saved from: {error}.") from error
    model._predictor = lambda: predictor
    return model
