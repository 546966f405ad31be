"""The artifact of a trained model: its program and weights, with the tokenizer, the labels and the settings."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnets._artifacts._archive import from_known_keys, name_of, pack_arrays, unpack_arrays
from fnets._artifacts._artifact import Artifact, check_options, real_arrays
from fnets._artifacts._programs import PLATFORMS, NotExportable, Program, export_programs, first_line, from_envelope
from fnets._artifacts._recipes import follow, recipe_of
from fnets._artifacts._signature import Port
from fnets._artifacts._trees import Weights, plain_json
from fnets._files import PathLike, check_writable
from fnets._inference._ladder import Fixed
from fnets._inference._model import Model, predictor_of, weights_of
from fnets._inference._module import SIZES, fill_fields
from fnets._inference._predictor import TASKS, Predictor
from fnets._inference._scoring import Scorer
from fnets._inputs import describe
from fnets._ragged import Ragged
from fnets._shapes import offsets_of
from fnets.data import Tokenizer
from fnets.data._source import Columns

TOKENIZER = "tokenizer.json"
_PROBE = "probe.safetensors"
_PROBE_LENGTHS = ([5, 0, 11, 1], [1, 1])  # The second is for a module that refuses the first.
_SLOTS_IF_FIXED = 16


@dataclasses.dataclass
class _StoredForward:
    """A loaded model's forward function."""

    program: Program

    def __call__(self, weights: Any, ids: Ragged) -> Any:
        if ids.levels != (levels := self.program.signature.inputs[0].levels):
            forms = {1: "a string or a list of ids", 2: "a list of words, or of lists of ids"}
            raise ValueError(
                f"This model takes {levels} level(s) of nesting, but got {ids.levels}. Give each text as in training: "
                f"{forms.get(levels, 'nested lists of ids')}."
            )
        return self.program(weights, ids)


def _fixed(port: Port) -> Fixed:
    return Fixed(*(size if isinstance(size, int) else None for size in (port.sequences, port.capacity)))


def _probe(model: Model, lengths: Sequence[int]) -> Ragged:
    """Synthetic ids. They go into the file, so they must owe nothing to the training texts."""
    offsets = [offsets_of(np.array(lengths))]
    for _ in range(1, predictor_of(model).levels):
        offsets.append(offsets_of(1 + np.arange(offsets[-1][-1]) % 3))
    known = model.tokenizer.vocab_size if model.tokenizer else predictor_of(model).sizes["vocab_size"] or 2
    ids = known ** np.random.default_rng(0).random(offsets[-1][-1]) - 0.5  # Frequent words have low ids.
    return Ragged(ids.astype(np.int32), tuple(offsets))


def _answers(forward: Callable[..., Any], weights: Any, ids: Ragged, place: Any, fixed: Fixed) -> dict[str, np.ndarray]:
    return real_arrays(Scorer(forward, [place], fixed, quickly=True)(weights, ids, {}))


def _record_probe(model: Model) -> bytes:
    scorer = predictor_of(model).scorer
    for lengths in _PROBE_LENGTHS:
        ids = _probe(model, lengths)
        try:
            answers = _answers(scorer.forward, weights_of(model), ids, scorer.place, scorer.fixed)
            break
        except ValueError:
            if lengths is _PROBE_LENGTHS[-1]:
                raise
    return pack_arrays(real_arrays({"ids": ids}) | {f"answer.{name}": array for name, array in answers.items()})


def _try_out(artifact: Artifact, forward: Callable[..., Any], weights: Any, place: Any, fixed: Fixed) -> None:
    """Raise ValueError unless `forward` answers the stored probe as the model in memory did."""
    stored = unpack_arrays(artifact.parts[_PROBE])
    offsets = tuple(stored[f"ids.offsets{level}"] for level in range(artifact.signature.inputs[0].levels))
    expected = {name.removeprefix("answer."): array for name, array in stored.items() if name.startswith("answer.")}
    found = _answers(forward, weights, Ragged(stored["ids.values"], offsets), place, fixed)
    if difference := artifact.difference(expected, found, place):
        raise ValueError(f"it gives other answers than the model gave: {difference}")


def _export(model: Model, weights: Weights, platforms: list[str], capacity: int | None) -> tuple[Any, Any]:
    forward, fixed = predictor_of(model).scorer.forward, predictor_of(model).scorer.fixed
    if isinstance(forward, _StoredForward):
        platforms = [platform for platform in platforms if platform in forward.program.platforms]

    def export(sequences: int | str) -> tuple[Any, Any]:
        port = Port.ragged("ids", "int32", (), predictor_of(model).levels, sequences, fixed.tokens or capacity)
        return export_programs(forward, weights, [port], platforms)

    try:
        return export(fixed.slots or "batch")
    except NotExportable:  # Python code that asks for len(words) needs a number.
        try:
            return export(fixed.slots or _SLOTS_IF_FIXED)
        except NotExportable as error:
            remedy = "If it needs to know the number of tokens, pass capacity=N, the most that a text may have."
            raise ValueError(f"Cannot save the model. {error}. {'' if capacity else remedy}".strip()) from error


def save(model: Model, path: PathLike, *, platforms: Sequence[str] = PLATFORMS, capacity: int | None = None) -> None:
    """Write a trained model to one file, which `load` runs without the model's code.

    The stored program is checked against the model in memory, and the file appears whole or not at all.

    Args:
        model: what `fit` or `load` returned.
        platforms: `["cpu"]` leaves the program for NVIDIA GPUs out.
        capacity: the most tokens in a text. Only a module whose Python code needs the number of tokens needs it.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("save takes the model first and the path second. Swap them: fnets.save(model, path).")
    if not isinstance(model, Model):
        raise TypeError(
            f"save takes what fit or load returns and then a path, but got {describe(model)} first. For a function or "
            "a module with its parameters, use fnets.export.save_function."
        )
    platforms = check_options(platforms, capacity)
    check_writable(path)
    weights = Weights(weights_of(model))
    probe = _record_probe(model)
    manifest, parts = _export(model, weights, platforms, capacity)
    manifest["model"] = {
        "task": model.task,
        "labels": model.labels,
        "task_options": predictor_of(model).task.options,
        "columns": predictor_of(model).columns._asdict(),
        "module": recipe_of(model.module),
        "sizes": plain_json(predictor_of(model).sizes),
        "settings": plain_json(model.settings),
        "history": plain_json(model.history),
        "best_epoch": model.best_epoch,
    }
    parts[_PROBE] = probe
    if model.tokenizer is not None:
        parts[TOKENIZER] = model.tokenizer.to_json().encode()
    artifact = Artifact.gather(path, weights, manifest, parts)

    def check() -> None:
        program, place = Program(artifact.manifest, artifact.parts, from_envelope), predictor_of(model).scorer.place
        place = artifact.places("cpu" if place.platform == "cpu" else None)[0]
        try:
            _try_out(artifact, program, artifact.weights(), place, _fixed(program.signature.inputs[0]))
        except ValueError as error:
            raise ValueError(
                f"{name_of(path)} was not written, because {first_line(error)}. A model must be a pure function of its "
                "parameters and one sequence, whatever the sizes of the batch."
            ) from None

    artifact.write(check)


def _columns(stored: dict[str, Any]) -> Columns:
    text, label = stored.get("text", []), stored.get("label")
    if not (isinstance(text, list) and all(isinstance(name, str) for name in text) and isinstance(label, str | None)):
        raise ValueError("its columns are not names")
    return Columns(tuple(text), label)


def _read(path: PathLike | bytes, platform: str | None) -> tuple[Artifact, Model]:
    """The model in a file, with its stored program, which has yet to be tried."""
    artifact = Artifact.read(path)
    if "model" not in artifact.manifest:
        raise ValueError(f"{name_of(path)} holds a function, not a model. Open it with fnets.export.load_function.")
    weights, places = artifact.weights(), artifact.places(platform)
    with artifact.reading():
        about, (port,) = artifact.manifest["model"], artifact.signature.inputs
        if about["task"] in TASKS:
            task = from_known_keys(TASKS[about["task"]], about["task_options"], list(about["labels"]))
            forward = _StoredForward(Program(artifact.manifest, artifact.parts, from_envelope))
            sizes = {name: about["sizes"][name] for name in SIZES}
            columns = _columns(about.get("columns", {}))
            return artifact, Model(
                weights["params"],
                Tokenizer.from_json(artifact.parts[TOKENIZER].decode()) if TOKENIZER in artifact.parts else None,
                None,
                Predictor(task, Scorer(forward, places, _fixed(port)), port.levels, sizes, columns=columns),
                history=list(about["history"]),
                best_epoch=about["best_epoch"],
                settings=dict(about["settings"]),
                temperature=float(weights["temperature"]),
            )
    raise ValueError(f"{name_of(path)} is for the task {about['task']!r}, which this fnets lacks. Upgrade fnets.")


def _run_module(artifact: Artifact, model: Model, module: Any) -> Model:
    """The model running on this module's code, if that answers as the saved one did."""
    stored = predictor_of(model)
    predictor = Predictor.of_module(module, stored.task, stored.levels, stored.scorer.places, columns=stored.columns)
    try:
        _try_out(artifact, predictor.scorer.forward, weights_of(model), stored.scorer.place, Fixed())
    except Exception as error:  # The module's code may have changed in any way.
        raise ValueError(first_line(error)) from error
    return dataclasses.replace(model, module=module, _predictor=predictor)


def load(path: PathLike | bytes, *, platform: str | None = None, module: Any = None) -> Model:
    """The model in a file that `save` wrote, or in its bytes. An artifact is a program: load only what you trust.

    Args:
        platform: "cpu" or "gpu". By default an NVIDIA GPU if there is one.
        module: run this Linen module with the stored weights, in place of the stored program. Its fields `vocab_size`
            and `classes` are filled in where they are None.
    """
    artifact, model = _read(path, platform)
    predictor = predictor_of(model)
    with artifact.reading():
        recipe = artifact.manifest["model"]["module"]
    if module is not None:
        try:
            return _run_module(artifact, model, fill_fields(module, predictor.sizes))
        except ValueError as error:
            raise ValueError(f"The module is not the one that {name_of(path)} was saved from: {error}.") from error
    obstacle = "its module is not one of fnets.models"
    try:
        module = None if recipe is None else follow(recipe)
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # The program can run without it.
        obstacle = first_line(error)
    scorer = predictor.scorer
    program, trouble = artifact.open_program(
        scorer.place, lambda program: _try_out(artifact, program, weights_of(model), scorer.place, scorer.fixed)
    )
    if program is not None:
        scorer = Scorer(_StoredForward(program), scorer.places, scorer.fixed)
        return dataclasses.replace(model, module=module, _predictor=dataclasses.replace(predictor, scorer=scorer))
    if module is not None:
        try:
            return _run_module(artifact, model, module)
        except ValueError as error:
            obstacle = str(error)
    raise ValueError(
        f"{trouble}. Nor can it be rebuilt: {obstacle}. The weights are intact: to export them again, call "
        "fnets.save(fnets.load(path, module=YourModule()), path)."
    )
