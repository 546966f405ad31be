"""The batches of a stream of examples, shuffled through a buffer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fnets._engine import take
from fnets._examples import columns_of
from fnets.data import dataset_of
from fnets.fitting._inputs import columns_for
from fnets.fitting._settings import Settings
from fnets.fitting._sources import Passes
from fnets.inference import as_given
from fnets.recipes import EncodedExamples
from fnets.runtime import encode_all
from fnets.tasks import as_seen, conform_for_training, grouped
from fnets.training import Batches

T = TypeVar("T")

_BLOCK = 4096  # Examples that are encoded at a time.
_LATE_LABEL = "The labels come from the stream's first bufferful. Correct this one, or raise shuffle_buffer"


def _through_buffer(items: Iterable[T], size: int, generator: np.random.Generator) -> Iterator[T]:
    buffer: list[T] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
        else:
            at = int(generator.integers(size))
            yield buffer[at]
            buffer[at] = item
    yield from (buffer[at] for at in generator.permutation(len(buffer)))


def _encode_block(examples: EncodedExamples, block: list[Any]) -> dict[str, Any]:
    task = examples.task
    columns = columns_of(examples.data)._replace(model_task=task.name)
    data = conform_for_training(task, dataset_of(block, columns), _LATE_LABEL)
    encoded = encode_all(examples.inputs, columns_for(examples.inputs, as_seen(task, data)))
    return {"inputs": grouped(as_given(examples.inputs, encoded), examples.towers), "targets": task.targets(data)}


def stream_batches(
    examples: EncodedExamples, passes: Passes, settings: Settings, number: int
) -> Iterator[dict[str, Any]]:
    """The batches of the stream's next pass, which has this number."""
    held_out = set(range(len(examples.data))).difference(examples.rows.tolist())
    kept = (example for at, example in enumerate(next(passes, ())) if at not in held_out)
    shuffled = _through_buffer(kept, settings.shuffle_buffer or 1, np.random.default_rng([settings.seed, 1, number]))
    rest: list[Any] = []  # A block's last batch may not be full, so it joins the next block.
    while fresh := list(itertools.islice(shuffled, _BLOCK)):
        block = [*rest, *fresh]
        encoded = _encode_block(examples, block)
        *full, last = Batches(encoded, **settings.batch_limit(), shuffle=False).plan(0)
        for rows in full:
            yield take(encoded, rows)
        rest = block[last[0] :]
    if rest:
        yield take(encoded, last)
