"""The artifact of a language model. It has several programs, and its probe is a few requests."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._core import first_difference
from fnets._engine import Resident
from fnets._export import Artifact, Port, ProgramSet
from fnets.inference._backend import LanguageBackend, language_sizes, predictor_of_module
from fnets.inference._language import LanguagePredictor, Programs, traceables
from fnets.inference._model import Model
from fnets.inference._probe import PROBE_FILE, places_to_check, recording_places
from fnets.runtime import (
    Continuation,
    Generation,
    LanguageInput,
    PathLike,
    ScoringRequest,
    WritingRequest,
    joined_ids,
    pack_arrays,
    unpack_arrays,
)

_PROBE_LENGTHS = (3, 1, 2)


def _probe_answers(predictor: LanguagePredictor, weights: Resident, input: LanguageInput) -> dict[str, np.ndarray]:
    """From synthetic ids, through every program. Only scores are kept, since a near tie could change a token."""
    ids = (input.size // np.arange(2, 5)).astype(np.int32)
    prompts = joined_ids([ids[: min(length, input.context)] for length in _PROBE_LENGTHS])
    following = ids[: input.context - min(max(_PROBE_LENGTHS), input.context) + 1]
    scoring = ScoringRequest([Continuation(following, np.ones(len(following), bool))])
    writing = WritingRequest(Generation(max_tokens=1), seed=())
    scored = predictor(weights, prompts, [scoring] * len(prompts))["log_likelihoods"]
    written = predictor(weights, prompts, [writing] * len(prompts))["scores"]
    return {"answer.scores": np.array([*scored.to_list(), *written.to_list()], np.float32)}


def _trial(programs: Programs, like: LanguagePredictor, places: Sequence[Any]) -> LanguagePredictor:
    return LanguagePredictor(programs, like.sizes, places, quickly=True)


def _difference(
    artifact: Artifact, predictor: LanguagePredictor, weights: Resident, input: LanguageInput, tolerance: float
) -> str | None:
    expected = unpack_arrays(artifact.parts[PROBE_FILE])
    return first_difference(expected, _probe_answers(predictor, weights, input), tolerance)


def _input_of(model: Model) -> LanguageInput:
    (input,) = model.inputs.values()
    assert isinstance(input, LanguageInput)
    return input


def _predictor_of(model: Model) -> LanguagePredictor:
    assert isinstance(model.backend, LanguageBackend)
    return model.backend.predictor()


def export(
    model: Model, platforms: Sequence[str], capacity: int | None, path: PathLike, check_independence: bool
) -> Artifact:
    """The programs take any number of tokens, and mix no examples."""
    backend = model.backend
    input = _input_of(model)
    predictor = _predictor_of(model)
    if isinstance(predictor.programs, ProgramSet):
        platforms = [platform for platform in platforms if platform in predictor.programs.platforms]
    answers = _probe_answers(_trial(predictor.programs, predictor, recording_places()), backend.weights, input)
    functions = traceables(predictor.programs, backend.weights.tree["params"], predictor.sizes)
    port = Port.like(input.default_name, input.probes()[0], ["batch"], None)
    artifact = Artifact.export_set(functions, backend.weights.tree, [port], platforms, path)
    artifact.parts[PROBE_FILE] = pack_arrays(answers)
    artifact.manifest["probe_platform"] = "cpu"
    return artifact


def difference(artifact: Artifact, model: Model, programs: Programs) -> str | None:
    predictor = _predictor_of(model)
    weights = Resident(artifact.weights())
    for place in places_to_check(artifact, predictor.places[0]):
        trial = _trial(programs, predictor, [place])
        found = _difference(artifact, trial, weights, _input_of(model), artifact.tolerance(place))
        if found:
            return found
    return None


def _check(artifact: Artifact, model: Model, predictor: LanguagePredictor) -> None:
    trial = _trial(predictor.programs, predictor, predictor.places)
    tolerance = artifact.tolerance(predictor.places[0])
    found = _difference(artifact, trial, model.backend.weights, _input_of(model), tolerance)
    if found:
        raise ValueError(f"it gives other answers than the model gave: {found}")


def module_predictor(artifact: Artifact, model: Model, places: list[Any]) -> LanguagePredictor:
    predictor = predictor_of_module(model.module, _input_of(model), places)
    _check(artifact, model, predictor)
    return predictor


def stored_predictor(artifact: Artifact, model: Model, places: list[Any]) -> tuple[LanguagePredictor | None, str]:
    with artifact.reading():
        sizes = language_sizes(artifact.manifest["model"]["module"]["fields"], _input_of(model))
    predictor_of = functools.partial(LanguagePredictor, sizes=sizes, places=places)
    programs, trouble = artifact.open_program(
        places[0].platform, lambda programs: _check(artifact, model, predictor_of(programs))
    )
    if programs is None:
        return None, trouble
    return predictor_of(programs), ""
