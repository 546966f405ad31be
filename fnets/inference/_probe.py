"""The probe: a synthetic batch and a model's answers to it, to which an artifact's program is held."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import COARSE_TOLERANCE, Nesting, Ragged, first_difference, is_float, real_arrays
from fnets._engine import FixedBuckets, Predictor, Resident, count_examples, get_places, local_places, take
from fnets._export import Artifact
from fnets.inference._model import Model
from fnets.inference._storable import check_decoding
from fnets.runtime import inputs_by_array, is_ragged, pack_arrays, probes_of, stored_names, unpack_arrays
from fnets.tasks import Task

PROBE_FILE = "probe.safetensors"
_MOST_FLIPPED_ANSWERS = 0.1  # The share of a probe's whole numbers, such as tags, that coarse rounding may change.


def port_names(model: Model) -> list[str]:
    """What an artifact calls the arrays that the model's program takes."""
    return stored_names(list(inputs_by_array(model.inputs)))


def _if_fixed(size: int | str | None) -> int | None:
    """None for a size that the program leaves open."""
    return size if isinstance(size, int) else None


def buckets_of(artifact: Artifact) -> FixedBuckets:
    signature = artifact.signature
    ports = signature.inputs
    capacity = next((port.capacity for port in ports if port.form != "dense"), None)
    return FixedBuckets(_if_fixed(ports[0].sequences), _if_fixed(capacity), signature.least_capacity)


def recording_places() -> list[Any]:
    """The device on which a probe is answered when a model is saved: this process's first CPU."""
    return local_places(get_places(platform="cpu"))[:1]


def places_to_check(artifact: Artifact, model_place: Any) -> list[Any]:
    """The devices on which a new artifact is checked: a CPU, and a GPU too if the model and the artifact run on one."""
    cpu = artifact.places("cpu")[0]
    if model_place.platform == "cpu":
        return [cpu]
    best = artifact.places(None)[0]
    if best == cpu:
        return [cpu]
    return [cpu, best]


def record_probe(model: Model, predictor: Predictor, check_independence: bool) -> tuple[tuple[Any, ...], bytes]:
    """The first synthetic batch that the model takes, and that batch with its answers."""
    probes = probes_of(model.inputs)
    for probe in probes:
        try:
            scores = predictor(model.backend.weights, probe)
            answers = real_arrays(scores)
            break
        except ValueError:
            if probe is probes[-1]:
                raise
    check_decoding(model.task_spec, scores)
    if check_independence:
        predictor.check_independence(model.backend.weights, probe)
    inputs = real_arrays(dict(zip(port_names(model), probe, strict=True)))
    return probe, pack_arrays(inputs | {f"answer.{name}": array for name, array in answers.items()})


def _stored_value(stored: Mapping[str, np.ndarray], name: str, levels: int) -> Any:
    if not levels:
        return stored[name]
    return Ragged(stored[f"{name}.values"], tuple(stored[f"{name}.offsets{level}"] for level in range(levels)))


def stored_probe(artifact: Artifact) -> tuple[Any, ...]:
    """The synthetic batch that the model answered when it was saved."""
    stored = unpack_arrays(artifact.parts[PROBE_FILE])
    return tuple(_stored_value(stored, port.name, port.levels) for port in artifact.signature.inputs)


def _most_examples_agree(expected: dict[str, np.ndarray], answers: Any) -> bool:
    """For answers that were searched for. Coarse rounding can tip one choice, and all that follows it then differs."""
    found = Nesting(answers, "result").flatten(answers)
    has_tokens = any(is_ragged(x) and not is_float(x) for x in found.values())
    if set(real_arrays(answers)) != set(expected) or not has_tokens:
        return False
    wanted = {}
    for name, x in found.items():
        levels = x.levels if is_ragged(x) else 0
        wanted[name] = _stored_value(expected, name, levels)

    def agrees(example: int) -> bool:
        which = np.array([example])
        return not first_difference(real_arrays(take(wanted, which)), real_arrays(take(found, which)), COARSE_TOLERANCE)

    agree = list(map(agrees, range(count_examples(found))))
    return 2 * sum(agree) > len(agree)


def few_answers_flipped(wanted: np.ndarray, found: np.ndarray | None, share: float = _MOST_FLIPPED_ANSWERS) -> bool:
    """Whether both arrays hold whole numbers, of which at most this share differs."""
    if is_float(wanted) or found is None or found.shape != wanted.shape:
        return False
    return bool(np.count_nonzero(found != wanted) <= share * wanted.size)


def probe_difference(
    artifact: Artifact, task: Task, predictor: Predictor, weights: Resident, tolerance: float
) -> str | None:
    """How the predictor's answers to the stored probe differ from those of the model that was saved."""
    stored = unpack_arrays(artifact.parts[PROBE_FILE])
    expected = {name.removeprefix("answer."): array for name, array in stored.items() if name.startswith("answer.")}
    answers = predictor(weights, stored_probe(artifact))
    found = real_arrays(answers)
    if tolerance == COARSE_TOLERANCE:
        if task.searches and _most_examples_agree(expected, answers):
            return None
        expected = {name: x for name, x in expected.items() if not few_answers_flipped(x, found.get(name))}
    return first_difference(expected, found, tolerance)
