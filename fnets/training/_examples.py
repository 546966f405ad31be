"""From what `fit` is given to encoded inputs and targets: the task, the input, and the validation split."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fnets._core import count_of, find_kind, offer, show_all
from fnets._engine import take
from fnets.data import (
    UNNAMED,
    Columns,
    Dataset,
    Tokenizer,
    columns_of,
    label_counts,
    read_like,
    read_records,
    records_of,
)
from fnets.inference import ONLY_INPUT, Model
from fnets.inputs import INPUTS, Ids, Input
from fnets.tasks import TASKS, Task
from fnets.training._batches import Batches
from fnets.training._settings import Settings

T = TypeVar("T")
Passes = Iterator[Iterable[Any]]

_STREAM_BLOCK = 4096  # Examples of a stream that are encoded at a time.
_NEW_LABEL = "A trained model cannot gain labels. Remove those examples, or train a new model without start_from"
_LATE_LABEL = "The labels come from the stream's first bufferful. Correct this one, or raise shuffle_buffer"


@dataclasses.dataclass
class Examples:
    task: Task
    input: Input
    data: Dataset  # Of a stream, its first examples.
    batch: dict[str, Any]  # Their "inputs" and "targets".
    rows: np.ndarray  # Those of them that are trained on.
    hashes: np.ndarray  # Of their texts.
    validation: tuple[Dataset, Any] | None  # With its encoded inputs.


def text_hashes(data: Dataset) -> np.ndarray:
    return np.fromiter(
        (hash(text if isinstance(text, str) else tuple(text)) for text in data.texts), np.int64, len(data)
    )


def warn_of_overlap(trained_on: np.ndarray | None, data: Dataset, what: str) -> None:
    if trained_on is not None and len(seen := np.flatnonzero(np.isin(text_hashes(data), trained_on))):
        warnings.warn(
            f"{len(seen):,} of the {len(data):,} {what} texts also occur in the training data, first at "
            f"{data.origin(int(seen[0]))}. They make the score look better than it will be on new texts.",
            stacklevel=3,
        )


def hold_out(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples to train on and to validate on. Each stratum gives its share, and keeps at least one."""
    order = np.random.default_rng([seed, 0]).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    chosen = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    chosen[np.unique(strata[order], return_index=True)[1]] = False
    return np.sort(order[~chosen]), np.sort(order[chosen])


def trained_columns(start_from: Model | None, data: Dataset | None = None) -> Columns:
    """Those of the training data or, where it has no names, of the starting point."""
    if data is not None and columns_of(data) != UNNAMED:
        return columns_of(data)
    return UNNAMED if start_from is None else start_from.columns


def describe_reading(data: Dataset) -> str:
    counts, columns = label_counts(data), str(columns_of(data))
    single = [label for label, count in counts.items() if count == 1]
    rare = f" ({show_all(single, 3)} only once)" if single else ""
    labels = count_of(len(counts), "tag" if data.label_form == "per word" else "label")
    return f"Read {count_of(len(data), 'example')} with {labels}{rare}{columns and '; '}{columns}."


def open_source(source: Any, shuffle_buffer: int | None, trained: Columns) -> tuple[Dataset, Passes | None]:
    """All the examples; or a stream's first ones, and its passes. An iterator has only one."""
    if shuffle_buffer is None:
        return read_like(trained, source), None
    if isinstance(source, str | bytes | tuple | dict) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise TypeError(
            "shuffle_buffer is for an iterable of examples. A file or a table is shuffled whole without it."
        )
    items = iter(source)
    records = records_of(items)
    head = list(itertools.islice(records, shuffle_buffer))
    later = () if items is source else map(records_of, itertools.repeat(source))
    return read_records(head), itertools.chain([itertools.chain(head, records)], later)


def _as_tokenizer(given: Any) -> Tokenizer:
    if hasattr(given, "backend_tokenizer") or hasattr(given, "to_str"):  # Of Transformers, or of `tokenizers`.
        return Tokenizer.from_json(getattr(given, "backend_tokenizer", given).to_str())
    return given if isinstance(given, Tokenizer) else Tokenizer.from_file(given)


def _choose_task(asked: Any, data: Dataset, start_from: Model | None) -> Task:
    if start_from is not None:
        return start_from.task_spec
    return asked if isinstance(asked, Task) else find_kind(asked or data.task, Task, TASKS, "task").learn(data)


def _learn_input(
    kind: type[Input], module: Any, data: Dataset, held_out: Sequence[Any], tokenizer: Any, vocab_size: int | None
) -> Input:
    if "tokenizer" not in inspect.signature(kind.learn).parameters:
        if tokenizer is not None:
            raise ValueError(f"The examples hold {kind.name} already, so a tokenizer has nothing to do. Leave it out.")
    else:
        vocab_size = min(filter(None, (vocab_size, getattr(module, "vocab_size", None))), default=None)
        tokenizer = (
            offer(module, "tokenizer", data=data, vocab_size=vocab_size)
            if tokenizer is None
            else _as_tokenizer(tokenizer)
        )
    offered = {"held_out": held_out, "vocab_size": vocab_size, "tokenizer": tokenizer, "module": module}
    return offer(kind, "learn", values=data.texts, **offered)


def _encode(input: Input, data: Dataset) -> Any:
    input.admit(encoded := input.encode(data.texts), data.origin)
    return encoded


def check_test(test: Dataset, data: Dataset, valid: Dataset | None, start_from: Model | None, rows: int | None) -> None:
    """Raise now what scoring `test` would raise after training on `data`, with `rows` as the option `vocab_size`."""
    with warnings.catch_warnings(action="ignore"):  # Training and scoring give theirs.
        _choose_task(None, data, start_from).conform(test)
    if test.has_ids != data.has_ids:
        raise ValueError("The training and the test examples must both hold texts, or both ids. Give them in one form.")
    if test.has_ids and start_from is not None:
        _encode(start_from.inputs[ONLY_INPUT], test)
    elif test.has_ids:
        _encode(Ids.learn(data.texts, held_out=valid.texts if valid else (), vocab_size=rows), test)


def prepare_examples(
    module: Any,
    data: Dataset,
    settings: Settings,
    *,
    task: Any,
    inputs: Any,
    valid: Any,
    tokenizer: Any,
    start_from: Model | None,
) -> Examples:
    task = _choose_task(task, data, start_from)
    data = task.conform(data, _NEW_LABEL if start_from else "Correct it, or add it to the task's labels")
    targets = task.targets(data)
    rows, valid_rows = hold_out(task.strata(targets), settings.valid_fraction if valid is None else 0, settings.seed)
    held_out = data[valid_rows] if valid is None else task.conform(read_like(trained_columns(start_from, data), valid))
    if settings.patience is not None and not len(held_out):
        raise ValueError("patience needs validation examples. Give valid, or a valid_fraction above 0.")
    if settings.class_weights is not None:
        task = task.weighted(settings.class_weights, data[rows])

    if start_from is not None:
        input, *others = start_from.inputs.values()
        if others:
            raise ValueError("fit trains models of one input, and start_from has several. Train it with fnets.Trainer.")
    elif isinstance(inputs, Input):
        input = inputs
    else:
        kind = find_kind(inputs or (Ids if data.has_ids else task.input), Input, INPUTS, "input")
        input = _learn_input(kind, module, data[rows], held_out.texts, tokenizer, settings.vocab_size)
    encoded, hashes, validation = _encode(input, data), text_hashes(data[rows]), None
    if input.is_blank(encoded):
        raise ValueError(
            f"No example, from {data.origin(0)} on, has a word that the model can read, so there is nothing to learn "
            "from. Check that the right column is the text."
        )
    if valid is not None:
        warn_of_overlap(hashes, held_out, "validation")
        validation = held_out, _encode(input, held_out)
    elif len(held_out):
        validation = held_out, take(encoded, valid_rows)
    return Examples(task, input, data, {"inputs": encoded, "targets": targets}, rows, hashes, validation)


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


def stream_batches(examples: Examples, passes: Passes, settings: Settings, number: int) -> Iterator[dict[str, Any]]:
    """The batches of the stream's next pass, which has this number, through a shuffle buffer."""
    held_out = set(range(len(examples.data))).difference(examples.rows.tolist())
    kept = (record for at, record in enumerate(next(passes, ())) if at not in held_out)
    shuffled = _through_buffer(kept, settings.shuffle_buffer or 1, np.random.default_rng([settings.seed, 1, number]))
    rest: list[Any] = []
    while fresh := list(itertools.islice(shuffled, _STREAM_BLOCK)):
        records = [*rest, *fresh]
        data = examples.task.conform(read_records(records), _LATE_LABEL)
        encoded = {"inputs": examples.input.encode(data.texts), "targets": examples.task.targets(data)}
        *whole, last = Batches(encoded, **settings.batch_limit(), shuffle=False).plan(0)
        yield from (take(encoded, which) for which in whole)
        rest = records[last[0] :]
    if rest:
        yield take(encoded, last)
