"""The artifact of a model: that of its function, with its inputs, its task and the record of its training."""

import copyreg
import dataclasses
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fnets._core import (
    COARSE_TOLERANCE,
    Nesting,
    PathLike,
    Ragged,
    Weights,
    as_names,
    check_writable,
    describe,
    fill_fields,
    first_difference,
    first_line,
    is_float,
    is_ragged,
    name_of,
    pack_arrays,
    plain_json,
    real_arrays,
    show,
    unpack_arrays,
    without_folders,
)
from fnets._engine import (
    MIXES_EXAMPLES,
    Deferred,
    FixedBuckets,
    Predictor,
    Resident,
    count_examples,
    get_places,
    local_places,
    take,
)
from fnets._export import PLATFORMS, PROGRAMS, WEIGHTS, Artifact, NotExportable, Port, Program, check_options
from fnets.data import TOKENIZER_FILE, Columns
from fnets.inference._model import Model, fields_for, module_function, probes_of
from fnets.inference._storable import check_decoding, check_kinds, stored_options
from fnets.inputs import INPUTS, NO_LIMITS, Ids, Input, Text, reading_limits
from fnets.tasks import TASKS, Classify, Embed, Generate, Multilabel, Tag, Task, Transcribe, make_task

T = TypeVar("T")

_PROBE = "probe.safetensors"
_SLOTS_IF_FIXED = 16
_TASKS_OF_FORMAT_1 = (Classify, Multilabel, Tag, Embed)
_OPTIONS_OF_FORMAT_1 = {"scheme", "width"}  # Its readers would ignore any other, and give other answers.
_RECIPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
_MOST_FLIPPED_ANSWERS = 0.1  # The share of a probe's whole numbers, such as tags, that coarse rounding may change.


def _built_in(name: str) -> type | None:
    from fnets import models

    found = getattr(models, name) if name in models.__all__ else None
    return found if isinstance(found, type) and dataclasses.is_dataclass(found) else None


def _scalar(value: Any) -> Any:
    if isinstance(value, Mapping):  # The sizes of several inputs.
        return plain_json(value)
    if isinstance(value, str | os.PathLike):
        return without_folders(value)
    return value.item() if isinstance(value, np.generic) else value


def _recipe_of(module: Any) -> dict[str, Any] | None:
    """JSON for a built-in module. None for a user's own, a subclass included, or if a field is no scalar."""
    name = type(module).__name__
    if (kind := _built_in(name)) is not type(module):
        return None
    fields = {
        field.name: _scalar(getattr(module, field.name))
        for field in dataclasses.fields(kind)
        if field.name not in ("parent", "name")
        and not (field.metadata.get("stored_if_set") and getattr(module, field.name) == field.default)
    }
    is_plain = all(isinstance(value, str | int | float | dict | tuple | None) for value in fields.values())
    return {"class": name, "fields": fields} if is_plain else None


def _follow(recipe: dict[str, Any] | None) -> Any:
    """The module again. Raises one of `_RECIPE_ERRORS` if this fnets has no such class or field."""
    if not recipe:
        raise ValueError("its module is not one of fnets.models")
    if (kind := _built_in(recipe["class"])) is None:
        raise ValueError(f"this fnets has no model called {recipe['class']!r}")
    return kind(**recipe["fields"])


def _rebuilt(recipe: dict[str, Any] | None) -> Any:
    try:
        return _follow(recipe)
    except _RECIPE_ERRORS:  # The program can run without it.
        return None


def _format_1_input(
    task: Task, limits: dict[str, Any], files: Mapping[str, bytes], size: int | None, levels: int
) -> Input:
    """Format 1 has one input, which follows from the task and from whether there is a tokenizer."""
    if TOKENIZER_FILE in files:
        return task.input.from_stored(limits, files)
    return Ids(size, levels=levels, **limits)


def _fits_format_1(model: Model, recipe: Any, sizes: dict[str, Any], port: Port) -> bool:
    if (
        list(model.inputs) != [Text.default_name]
        or port.form != "ids"
        or type(model.task_spec) not in _TASKS_OF_FORMAT_1
    ):
        return False
    if set(model.task_spec.options) - _OPTIONS_OF_FORMAT_1:
        return False
    own, limits = model.inputs[Text.default_name], reading_limits(recipe and model.module)
    if own.files:
        return type(own) is model.task_spec.input and own.options == NO_LIMITS | limits
    return type(own) is Ids and own.options == Ids(sizes["vocab_size"], levels=port.levels, **limits).options


def _describe(model: Model, artifact: Artifact) -> Artifact:
    """The function's artifact with all that makes it a model's, in the oldest format that can hold it."""
    recipe, task = _recipe_of(model.module), model.task_spec
    sizes = fields_for(model.inputs, task)
    del sizes["per_token"]
    sizes = plain_json({name: getattr(model.module, name, size) for name, size in sizes.items()})
    about = {
        "task": task.name,
        "labels": model.labels,
        "task_options": stored_options(task),
        "columns": {"text": model.columns.text, "label": model.columns.label},
        "module": recipe,
        "sizes": sizes,
        "settings": plain_json(model.settings),
        "history": plain_json(model.history),
        "best_epoch": model.best_epoch,
    }
    if _fits_format_1(model, recipe, sizes, artifact.signature.inputs[0]):
        version, files = 1, model.inputs[Text.default_name].files
        about["limits"] = plain_json(reading_limits(recipe and model.module))
    else:
        about["inputs"] = [
            {"name": name, "kind": x.name, "options": stored_options(x)} for name, x in model.inputs.items()
        ]
        folders = zip(artifact.signature.inputs, model.inputs.values(), strict=True)
        version, files = 2, {f"{port.name}/{file}": data for port, x in folders for file, data in x.files.items()}
    return Artifact(artifact.source, artifact.manifest | {"model": about}, artifact.parts | files, version)


def _port_names(model: Model) -> list[str]:
    """The inputs' names, or numbers for them if any is no identifier, since symbolic sizes are named after them."""
    are_plain = all(name.isascii() and name.isidentifier() and name != "answer" for name in model.inputs)
    return list(model.inputs) if are_plain else [f"input{number}" for number in range(len(model.inputs))]


def _buckets_of(artifact: Artifact) -> FixedBuckets:
    ports = artifact.signature.inputs
    sizes = (ports[0].sequences, next((port.capacity for port in ports if port.form != "dense"), None))
    return FixedBuckets(*(size if isinstance(size, int) else None for size in sizes))


def _stored_value(stored: Mapping[str, np.ndarray], name: str, levels: int) -> Any:
    if not levels:
        return stored[name]
    return Ragged(stored[f"{name}.values"], tuple(stored[f"{name}.offsets{level}"] for level in range(levels)))


def _most_examples_agree(expected: dict[str, np.ndarray], answers: Any) -> bool:
    """For answers that were searched for. Coarse rounding can tip one choice, and all that follows it then differs."""
    found = Nesting(answers, "result").flatten(answers)
    if set(real_arrays(answers)) != set(expected) or not any(is_ragged(x) and not is_float(x) for x in found.values()):
        return False
    wanted = {name: _stored_value(expected, name, x.levels if is_ragged(x) else 0) for name, x in found.items()}
    pairs = ((take(wanted, one), take(found, one)) for one in np.arange(count_examples(found))[:, None])
    agree = [not first_difference(real_arrays(a), real_arrays(b), COARSE_TOLERANCE) for a, b in pairs]
    return 2 * sum(agree) > len(agree)


def _probe_difference(
    artifact: Artifact, task: Task, predictor: Predictor, weights: Resident, tolerance: float
) -> str | None:
    """How the predictor's answers to the stored probe differ from those of the model that was saved."""
    stored = unpack_arrays(artifact.parts[_PROBE])
    inputs = tuple(_stored_value(stored, port.name, port.levels) for port in artifact.signature.inputs)
    expected = {name.removeprefix("answer."): array for name, array in stored.items() if name.startswith("answer.")}
    found = real_arrays(answers := predictor(weights, inputs))
    if (
        tolerance == COARSE_TOLERANCE
        and isinstance(task, Generate | Transcribe)
        and _most_examples_agree(expected, answers)
    ):
        return None
    for name, wanted in list(expected.items()) if tolerance == COARSE_TOLERANCE else ():
        is_comparable = not is_float(wanted) and name in found and found[name].shape == wanted.shape
        if is_comparable and np.count_nonzero(found[name] != wanted) <= _MOST_FLIPPED_ANSWERS * wanted.size:
            del expected[name]
    return first_difference(expected, found, tolerance)


def _record_probe(model: Model, predictor: Predictor) -> tuple[tuple[Any, ...], bytes]:
    """The first synthetic batch that the model takes, and that batch with its answers."""
    probes = probes_of(model)
    for probe in probes:
        try:
            answers = real_arrays(scores := predictor(model._weights, probe))
            break
        except ValueError:
            if probe is probes[-1]:
                raise
    check_decoding(model.task_spec, scores)
    if predictor.mixes_examples(model._weights, probe):
        warnings.warn(MIXES_EXAMPLES, stacklevel=4)
    inputs = real_arrays(dict(zip(_port_names(model), probe, strict=True)))
    return probe, pack_arrays(inputs | {f"answer.{name}": array for name, array in answers.items()})


def _export(model: Model, platforms: Sequence[str], capacity: int | None, path: PathLike) -> Artifact:
    """The probe is answered on a CPU, whose float32 any other device can be held to."""
    function, buckets = model._predictor().function, model._predictor().buckets
    if isinstance(function, Program):
        platforms = [platform for platform in platforms if platform in function.platforms]
    cpu = local_places(get_places(platform="cpu"))[:1]
    probe, answers = _record_probe(model, Predictor(function, cpu, buckets, quickly=True))

    def export(sequences: int | str) -> Artifact:
        examples = zip(_port_names(model), probe, strict=True)
        ports = [Port.like(name, x, [buckets.slots or sequences], buckets.tokens or capacity) for name, x in examples]
        return Artifact.export(function, model._weights.tree, ports, platforms, path)

    try:
        artifact = export("batch")
    except NotExportable:  # Python code that asks for len(words) needs a number.
        try:
            artifact = export(_SLOTS_IF_FIXED)
        except NotExportable as error:
            remedy = "If it needs to know the number of tokens, pass capacity=N, the most that a text may have."
            raise ValueError(f"Cannot save the model. {error}. {'' if capacity else remedy}".strip()) from error
    artifact.parts[_PROBE], artifact.manifest["probe_platform"] = answers, "cpu"
    return artifact


def save(model: Model, path: PathLike, *, platforms: Sequence[str] = PLATFORMS, capacity: int | None = None) -> None:
    """Write a trained model to one file, which `load` runs without the model's code.

    The stored program is checked against the model in memory, and the file appears whole or not at all.

    Args:
        model: what `fit`, `load` or `Model.from_module` returned.
        platforms: `["cpu"]` leaves the program for NVIDIA GPUs out.
        capacity: the most tokens in a text. Only a module whose Python code needs the number of tokens needs it.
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
    artifact = _describe(model, _export(model, platforms, capacity, path))

    def compare(program: Program) -> str | None:
        own = artifact.places("cpu" if model._predictor().place.platform == "cpu" else None)[0]
        for place in dict.fromkeys([artifact.places("cpu")[0], own]):
            stored, weights = Predictor(program, [place], _buckets_of(artifact), quickly=True), artifact.weights()
            if difference := _probe_difference(
                artifact, model.task_spec, stored, Resident(weights), artifact.tolerance(place)
            ):
                return difference
        return None

    remedy = "A model must be a pure function of its parameters and one sequence, whatever the sizes of the batch"
    artifact.write(compare, remedy)


def _pickled(model: Model) -> tuple[Any, ...]:
    """A model's artifact is exported once for its weights, and a loaded model has its own, so nothing computes."""
    check_kinds(model.task_spec, model.inputs)
    held = model._weights
    if held.artifact is None:
        held.artifact = _export(model, list(PROGRAMS.values()), None, "the model")
    artifact = dataclasses.replace(held.artifact, parts=held.artifact.parts | {WEIGHTS: Weights(held.tree).pack()[1]})
    _describe(model, artifact).stream(file := io.BytesIO())
    kinds = [type(model.task_spec), *map(type, model.inputs.values())]  # Unpickling them is what defines them.
    return _unpickled, (kinds, file.getvalue())


def _unpickled(_: list[type], data: bytes) -> Model:
    return load(data)


copyreg.pickle(Model, _pickled)


def _stored_kind(name: Any, known: Mapping[str, T], what: str, artifact: Artifact) -> T:
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{name_of(artifact.source)} is for the {what} {show(name)}, which this fnets lacks. If it is one of your "
            "own, define or import its class before loading. If not, upgrade fnets."
        )
    return known[name]


def _read_task_and_inputs(artifact: Artifact, module: Any) -> tuple[Task, dict[str, Input]]:
    """`module` is the user's, or a `Deferred` that rebuilds the built-in one."""
    with artifact.reading():
        about, ports = artifact.manifest["model"], artifact.signature.inputs
        task_name, listed = about["task"], about["inputs"] if artifact.version > 1 else []
        input_names = [entry["kind"] for entry in listed]
    task_kind = _stored_kind(task_name, TASKS, "task", artifact)
    input_kinds = [_stored_kind(name, INPUTS, "input", artifact) for name in input_names]
    with artifact.reading():
        task, inputs = make_task(task_kind, about["labels"], about["task_options"]), {}
        for entry, kind, port in zip(listed, input_kinds, ports, strict=False):
            folder = f"{port.name}/"
            files = {name.removeprefix(folder): x for name, x in artifact.parts.items() if name.startswith(folder)}
            inputs[entry["name"]] = kind.from_stored(entry["options"], files)
        if artifact.version == 1:
            if isinstance(module, Deferred):
                limits = about["limits"] if "limits" in about else reading_limits(module())
            else:
                limits = reading_limits(module)
            inputs[Text.default_name] = _format_1_input(
                task, limits, artifact.parts, about["sizes"]["vocab_size"], ports[0].levels
            )
        if len(inputs) != len(ports):
            raise ValueError("its inputs do not fit its program")
    return task, inputs


def _columns(stored: dict[str, Any]) -> Columns:
    text, label = stored.get("text", []), stored.get("label")
    if not isinstance(text, list) or not all(isinstance(name, str) for name in (*text, *as_names(label or ()))):
        raise ValueError("its columns are not names")
    return Columns(tuple(text), tuple(label) if isinstance(label, list) else label)


def _module_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Predictor:
    """The predictor of the module's code. Raises ValueError unless that answers as the saved model did."""
    function = module_function(model.module, model.task_spec, list(model.inputs))
    tolerance = artifact.tolerance(places[0]) if "probe_platform" in artifact.manifest else COARSE_TOLERANCE
    try:
        trial = Predictor(function, places[:1], FixedBuckets(), quickly=True)
        difference = _probe_difference(artifact, model.task_spec, trial, weights, tolerance)
    except Exception as error:  # The module's code may have changed in any way.
        raise ValueError(first_line(error)) from error
    if difference:
        raise ValueError(f"it gives other answers than the model gave: {difference}")
    return Predictor(function, places, FixedBuckets())


def _stored_predictor(artifact: Artifact, model: Model, weights: Resident, places: list[Any]) -> Predictor:
    """The predictor of the stored program or, if JAX can no longer run that, of a built-in module."""

    def try_out(program: Program) -> None:
        # The probe may have been answered on any device, and a program that JAX misreads is far off.
        trial = Predictor(program, places[:1], _buckets_of(artifact), quickly=True)
        if difference := _probe_difference(artifact, model.task_spec, trial, weights, COARSE_TOLERANCE):
            raise ValueError(f"it gives other answers than the model gave: {difference}")

    program, trouble = artifact.open_program(places[0].platform, try_out)
    if program is not None:
        return Predictor(program, places, _buckets_of(artifact))
    try:
        if model.module is None:
            _follow(artifact.manifest["model"]["module"])  # It raises the reason.
        return _module_predictor(artifact, model, weights, places)
    except _RECIPE_ERRORS as error:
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
        record |= {"temperature": float(weights["temperature"]), "columns": _columns(about.get("columns", {}))}
        params = weights["params"]
    del artifact.parts[WEIGHTS]
    built = fill_fields(module, **sizes) if is_given else Deferred(lambda: _rebuilt(recipe))
    task, inputs = _read_task_and_inputs(artifact, built)
    module = Deferred(lambda: fill_fields(built if is_given else built(), per_token=task.per_token))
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
