"""The probe: a synthetic batch and a model's answers to it, to which an artifact's program is held."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import COARSE_TOLERANCE, Nesting, Ragged, first_difference, is_float, real_arrays
from fnets._engine import FixedBuckets, Predictor, Resident, count_examples, take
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


def buckets_of(artifact: Artifact) -> FixedBuckets:
    signature = artifact.signature
    ports = signature.inputs
    sizes = (ports[0].sequences, next((port.capacity for port in ports if port.form != "dense"), None))
    slots, tokens = (size if isinstance(size, int) else None for size in sizes)
    return FixedBuckets(slots, tokens, signature.least_capacity)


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
    if set(real_arrays(answers)) != set(expected) or not any(is_ragged(x) and not is_float(x) for x in found.values()):
        return False
    wanted = {name: _stored_value(expected, name, x.levels if is_ragged(x) else 0) for name, x in found.items()}
    pairs = ((take(wanted, one), take(found, one)) for one in np.arange(count_examples(found))[:, None])
    agree = [not first_difference(real_arrays(a), real_arrays(b), COARSE_TOLERANCE) for a, b in pairs]
    return 2 * sum(agree) > len(agree)


def few_answers_flipped(wanted: np.ndarray, found: np.ndarray | None, share: float = _MOST_FLIPPED_ANSWERS) -> bool:
    """Whether both are whole numbers, of which at most this share differs."""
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
