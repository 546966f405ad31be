"""What differs in a language model's artifact: it has several programs, and its probe is a few requests."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._core import first_difference
from fnets._engine import Resident, get_places, local_places
from fnets._export import Artifact, Port, ProgramSet
from fnets.inference._backend import LanguageBackend, language_sizes, predictor_of_module
from fnets.inference._language import LanguagePredictor, Programs, traceables
from fnets.inference._probe import PROBE_FILE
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


def export_language_model(
    backend: LanguageBackend, input: LanguageInput, platforms: Sequence[str], path: PathLike
) -> Artifact:
    """The probe is answered on a CPU, whose float32 any other device can be held to."""
    predictor = backend.predictor()
    if isinstance(predictor.programs, ProgramSet):
        platforms = [platform for platform in platforms if platform in predictor.programs.platforms]
    cpu = local_places(get_places(platform="cpu"))[:1]
    answers = _probe_answers(_trial(predictor.programs, predictor, cpu), backend.weights, input)
    functions = traceables(predictor.programs, backend.weights.tree["params"], predictor.sizes)
    port = Port.like(input.default_name, input.probes()[0], ["batch"], None)
    artifact = Artifact.export_set(functions, backend.weights.tree, [port], platforms, path)
    artifact.parts[PROBE_FILE] = pack_arrays(answers)
    artifact.manifest["probe_platform"] = "cpu"
    return artifact


def language_difference(
    artifact: Artifact, backend: LanguageBackend, input: LanguageInput, programs: Programs
) -> str | None:
    """How the stored programs, with the stored weights, differ from the model in memory."""
    predictor = backend.predictor()
    weights = Resident(artifact.weights())
    own = artifact.places("cpu" if predictor.places[0].platform == "cpu" else None)[0]
    for place in dict.fromkeys([artifact.places("cpu")[0], own]):
        difference = _difference(
            artifact, _trial(programs, predictor, [place]), weights, input, artifact.tolerance(place)
        )
        if difference:
            return difference
    return None


def _check(artifact: Artifact, weights: Resident, input: LanguageInput, predictor: LanguagePredictor) -> None:
    trial = _trial(predictor.programs, predictor, predictor.places)
    difference = _difference(artifact, trial, weights, input, artifact.tolerance(predictor.places[0]))
    if difference:
        raise ValueError(f"it gives other answers than the model gave: {difference}")


def checked_module_predictor(
    artifact: Artifact, module: Any, weights: Resident, input: LanguageInput, places: Sequence[Any]
) -> LanguagePredictor:
    """Raises ValueError unless the module's code answers as the saved model did."""
    predictor = predictor_of_module(module, input, places)
    _check(artifact, weights, input, predictor)
    return predictor


def stored_language_predictor(
    artifact: Artifact, weights: Resident, input: LanguageInput, places: Sequence[Any]
) -> tuple[LanguagePredictor | None, str]:
    """The predictor of the stored programs, or None and the reasons why JAX cannot run them."""
    with artifact.reading():
        sizes = language_sizes(artifact.manifest["model"]["module"]["fields"], input)
    predictor_of = functools.partial(LanguagePredictor, sizes=sizes, places=places)
    programs, trouble = artifact.open_program(
        places[0].platform, lambda programs: _check(artifact, weights, input, predictor_of(programs))
    )
    if programs is None:
        return None, trouble
    return predictor_of(programs), ""
