"""Holding each of a bundle's programs to the model, on synthetic examples that fill its shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._core import Ragged, first_difference, real_arrays
from fnets._engine import Predictor, take
from fnets._export import Artifact
from fnets.inference._model import Model
from fnets.inference._probe import buckets_of, few_answers_flipped, stored_probe
from fnets.runtime import (
    IreeBackend,
    Shape,
    example_sizes,
    is_ragged,
    join_scores,
    select_sequences,
)

_MOST_TOKENS = 2048  # Of a shape's examples. More would only take longer.
_MOST_FLIPPED_ANSWERS = 0.01  # The share of whole numbers, such as tags, that rounding may change.

Batch = tuple[Any, ...]


def _repeated(probe: Batch, tokens: int, slots: int) -> Batch:
    """The probe's examples in turn, as many as fit."""
    which = np.arange(slots) % len(probe[0])
    fits = np.cumsum(example_sizes(probe)[which]) <= tokens
    return take(probe, which[fits])


def _as_one_example(x: Any) -> Any:
    """All of a Ragged's sequences end to end, or an array's first entry."""
    if not is_ragged(x):
        return x[:1]
    values, (outermost, *inner) = select_sequences(x, np.arange(len(x)))
    return Ragged.from_offsets(values, [0, outermost[-1]], *inner)


def _joined(batches: Sequence[Batch]) -> Batch:
    return join_scores(batches, [len(batch[0]) for batch in batches])


def _filling(probe: Batch, shape: Shape, longest: int) -> Batch:
    """Examples for this shape: a long example in half of the room, or all of a single slot, and then short ones."""
    probe = take(probe, np.flatnonzero(example_sizes(probe) <= shape.capacity))
    room = min(shape.capacity, _MOST_TOKENS)
    room_for_long = room if shape.slots == 1 else room // 2
    length = min(room_for_long, longest)
    parts = _repeated(probe, length, length)
    if not len(parts[0]):
        return _repeated(probe, shape.capacity, shape.slots)
    long = tuple(map(_as_one_example, parts))
    return _joined([long, _repeated(probe, room - length, shape.slots - 1)])


def _difference(expected: Any, found: Any, tolerance: float) -> str | None:
    wanted = real_arrays(expected)
    got = real_arrays(found)
    for name, array in wanted.items():
        if few_answers_flipped(array, got[name], _MOST_FLIPPED_ANSWERS):
            got[name] = array
    return first_difference(wanted, got, tolerance)


def bundle_difference(model: Model, backends: Sequence[IreeBackend], artifact: Artifact) -> str | None:
    """How the answers of any of a bundle's backends, which have the same shapes, differ from those of the model."""
    probe = stored_probe(artifact)
    shapes = backends[0].shapes
    loaded = model.backend.predictor()
    predictor = Predictor(loaded.function, loaded.places, buckets_of(artifact), quickly=True)
    try:
        batches = [_filling(probe, shape, backends[0].max_tokens) for shape in shapes]
        expected = predictor(model.backend.weights, _joined(batches))
    except ValueError:  # The net has a limit of its own on the length.
        batches = [_filling(probe, shape, 0) for shape in shapes]
        expected = predictor(model.backend.weights, _joined(batches))
    counts = [len(batch[0]) for batch in batches]
    for backend in backends:
        found = list(map(backend.run_in, shapes, batches, map(range, counts)))
        difference = _difference(expected, join_scores(found, counts), artifact.tolerance())
        if difference:
            return difference
    return None
