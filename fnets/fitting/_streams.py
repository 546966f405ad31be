"""The batches of a stream of examples, shuffled through a buffer."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fnets._engine import take
from fnets._examples import Dataset, columns_of
from fnets.data import dataset_of, read, stream_examples
from fnets.fitting._examples import training_batch
from fnets.fitting._inputs import columns_for
from fnets.fitting._settings import Settings
from fnets.fitting._sources import Passes
from fnets.inference import as_given
from fnets.recipes import EncodedExamples
from fnets.runtime import Category, Date, Number, encode_all, in_groups, show, warn_the_caller
from fnets.tasks import Regress, as_seen, conform_for_training, grouped
from fnets.training import Batches

T = TypeVar("T")

_BLOCK = 4096  # Examples that are encoded at a time.
_MOST_VALUES = 2_000_000
_MANY_UNKNOWN = 0.2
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


def sample_of_values(source: Iterable[Any], head: Dataset, reading: dict[str, Any]) -> Dataset | None:
    """The numbers, dates and categories of examples that are evenly spread over a whole pass. None if there are none.

    The first bufferful of a sorted stream would not show their range.
    """
    kinds = {name: kind for name, kind in head.kinds.items() if kind in (Number.name, Date.name, Category.name)}
    if not kinds:
        return None
    columns = columns_of(head)._replace(model_task=head.task)
    values: dict[str, list[Any]] = {name: [] for name in kinds}
    most = max(_MOST_VALUES // len(kinds), len(head))
    stride = 1
    with warnings.catch_warnings(action="ignore"):  # Training will give the same warnings.
        examples = stream_examples(source, **reading)
        for block in in_groups(examples, _BLOCK):
            inputs = dataset_of(block[::stride], columns).inputs
            for name in kinds:
                key = name if len(inputs) > 1 else next(iter(inputs))
                values[name] += inputs[key]
            if len(values[name]) > most:
                values = {name: own[::2] for name, own in values.items()}
                stride *= 2
    label = "_" * max(map(len, kinds)) + "label"  # Longer than the name of any input.
    return read(values | {label: [0] * len(values[name])}, inputs=kinds, label=label, task=Regress)


def _warn_of_late_values(examples: EncodedExamples, encoded: tuple[Any, ...]) -> None:
    for (name, one), column in zip(examples.inputs.items(), encoded, strict=True):
        unknown = one.unknown_examples(column)
        if unknown is not None and len(unknown) > _MANY_UNKNOWN * len(column):
            warn_the_caller(
                f"Many examples of the stream have a category of {show(name)} that its first bufferful lacks, and are "
                "trained on as unknown. Give an iterable that starts again and no steps_per_epoch, raise "
                "shuffle_buffer, or list them all with fnets.inputs.Category in inputs=."
            )


def _encode_block(examples: EncodedExamples, block: list[Any]) -> dict[str, Any]:
    task = examples.task
    columns = columns_of(examples.data)._replace(model_task=task.name)
    data = conform_for_training(task, dataset_of(block, columns), _LATE_LABEL)
    encoded = encode_all(examples.inputs, columns_for(examples.inputs, as_seen(task, data)))
    _warn_of_late_values(examples, encoded)
    inputs = grouped(as_given(examples.inputs, encoded), examples.towers)
    return training_batch(task, inputs, task.targets(data))


def stream_batches(
    examples: EncodedExamples, passes: Passes, settings: Settings, number: int
) -> Iterator[dict[str, Any]]:
    """The batches of the stream's next pass, which has this number."""
    held_out = set(range(len(examples.data))).difference(examples.rows.tolist())
    kept = (example for at, example in enumerate(next(passes, ())) if at not in held_out)
    generator = np.random.default_rng([settings.seed, 1, number])
    assert settings.shuffle_buffer is not None
    shuffled = _through_buffer(kept, settings.shuffle_buffer, generator)
    rest: list[Any] = []  # A block's last batch may not be full, so it joins the next block.
    for fresh in in_groups(shuffled, _BLOCK):
        block = [*rest, *fresh]
        encoded = _encode_block(examples, block)
        *full, last = Batches(encoded, **settings.batch_limit(), shuffle=False).plan(0)
        for rows in full:
            yield take(encoded, rows)
        rest = block[last[0] :]
    if rest:
        yield take(encoded, last)
