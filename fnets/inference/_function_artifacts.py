"""The artifact of a model that is one function of its weights and inputs. Its probe is a few synthetic examples."""

from collections.abc import Sequence
from typing import Any

from fnets._core import COARSE_TOLERANCE
from fnets._engine import LEAST_TOKENS, FixedBuckets, Predictor, Resident
from fnets._export import Artifact, NotExportable, Port, Program
from fnets.inference._forward import module_function
from fnets.inference._model import Model
from fnets.inference._probe import (
    PROBE_FILE,
    buckets_of,
    places_to_check,
    port_names,
    probe_difference,
    record_probe,
    recording_places,
)
from fnets.runtime import PathLike

_SLOTS_IF_FIXED = 16


def export(
    model: Model, platforms: Sequence[str], capacity: int | None, path: PathLike, check_independence: bool
) -> Artifact:
    function = model.backend.predictor().function
    buckets = model.backend.predictor().buckets
    if isinstance(function, Program):
        platforms = [platform for platform in platforms if platform in function.platforms]
    trial = Predictor(function, recording_places(), buckets, quickly=True)
    probe, answers = record_probe(model, trial, check_independence)

    least_capacity = buckets.least_tokens if model.backend.weights.is_large else LEAST_TOKENS

    def for_sequences(sequences: int | str) -> Artifact:
        examples = zip(port_names(model), probe, strict=True)
        ports = [Port.like(name, x, [buckets.slots or sequences], buckets.tokens or capacity) for name, x in examples]
        return Artifact.export(function, model.backend.weights.tree, ports, platforms, path, least_capacity)

    try:
        artifact = for_sequences("batch")
    except NotExportable:  # Python code that asks for len(words) needs a number.
        try:
            artifact = for_sequences(_SLOTS_IF_FIXED)
        except NotExportable as error:
            message = f"Cannot save the model. {error}."
            if not capacity:
                message += " If it needs to know the number of tokens, pass capacity=N, the most that a text may have."
            raise ValueError(message) from error
    artifact.parts[PROBE_FILE] = answers
    artifact.manifest["probe_platform"] = "cpu"
    return artifact


def difference(artifact: Artifact, model: Model, program: Program) -> str | None:
    for place in places_to_check(artifact, model.backend.predictor().place):
        stored = Predictor(program, [place], buckets_of(artifact), quickly=True)
        weights = Resident(artifact.weights())
        found = probe_difference(artifact, model.task_spec, stored, weights, artifact.tolerance(place))
        if found:
            return found
    return None


def _check(artifact: Artifact, model: Model, trial: Predictor, tolerance: float) -> None:
    found = probe_difference(artifact, model.task_spec, trial, model.backend.weights, tolerance)
    if found:
        raise ValueError(f"it gives other answers than the model gave: {found}")


def module_predictor(artifact: Artifact, model: Model, places: list[Any]) -> Predictor:
    function = module_function(model.module, model.task_spec, model.inputs)
    if artifact.manifest["probe_platform"] == "cpu":
        tolerance = artifact.tolerance(places[0])
    else:
        tolerance = COARSE_TOLERANCE
    trial = Predictor(function, places[:1], FixedBuckets(), quickly=True)
    _check(artifact, model, trial, tolerance)
    return Predictor(function, places, FixedBuckets())


def stored_predictor(artifact: Artifact, model: Model, places: list[Any]) -> tuple[Any, str]:
    def try_out(program: Program) -> None:
        # The probe may have been answered on any device, and a program that JAX misreads is far off.
        trial = Predictor(program, places[:1], buckets_of(artifact), quickly=True)
        _check(artifact, model, trial, COARSE_TOLERANCE)

    program, trouble = artifact.open_program(places[0].platform, try_out)
    if program is None:
        return None, trouble
    return Predictor(program, places, buckets_of(artifact)), ""
