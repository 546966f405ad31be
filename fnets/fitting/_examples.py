"""From what `fit` is given to encoded inputs and targets: the task, the input, and the validation split."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fnets._core import count_of, find_kind, offer, real_arrays, show, show_all
from fnets._engine import Predictor, take
from fnets._views import shortened
from fnets.data import (
    INPUTS,
    TASKS,
    UNNAMED,
    Columns,
    Dataset,
    Tokenizer,
    by_example,
    checksums,
    columns_of,
    describe_labels,
    fingerprint,
    forms_of,
    input_hashes,
    label_counts,
    one_input,
    read_like,
    read_records,
    records_of,
    warn_of_overlap,
)
from fnets.fitting._settings import Settings
from fnets.fitting._sharing import encode_in_shares
from fnets.fitting._sides import as_seen, grouped, sides_of
from fnets.inference import Model, as_given, encode_all, reading_of
from fnets.inputs import Ids, Input, Text
from fnets.tasks import Task, conform_for_training
from fnets.training import Batches, check_processes_agree

T = TypeVar("T")
Passes = Iterator[Iterable[Any]]

_SHOWN = 80  # Characters of the first example.
_STREAM_BLOCK = 4096  # Examples of a stream that are encoded at a time.
_NEW_LABEL = "This task cannot gain labels. Remove those examples, or train a new model without start_from"
_LATE_LABEL = "The labels come from the stream's first bufferful. Correct this one, or raise shuffle_buffer"


@dataclasses.dataclass
class Examples:
    task: Task
    inputs: dict[str, Input]
    data: Dataset  # Of a stream, its first examples.
    batch: dict[str, Any]  # Their "inputs", as the module gets them, and their "targets".
    rows: np.ndarray  # Those of them that are trained on.
    hashes: np.ndarray | None  # Of their inputs.
    validation: tuple[Dataset, tuple[Any, ...]] | None  # With each encoded input.
    min_count: int
    features: Predictor | None = None  # If what this gave has taken the place of the encoded inputs.

    @property
    def sides(self) -> int:
        return sides_of(self.task, self.data)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """That of the one input, if it has one."""
        one, *others = self.inputs.values()
        return None if others else getattr(one, "tokenizer", None)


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
    return UNNAMED if start_from is None else reading_of(start_from)


def later_columns(start_from: Model | None, data: Dataset) -> Columns:
    """How to read the validation and test examples that go with this training data."""
    labels = dict.fromkeys([*(start_from.labels if start_from else ()), *label_counts(data)])
    return trained_columns(start_from, data)._replace(model_task=data.task, model_labels=tuple(labels))


def _first_example(data: Dataset) -> str:
    value, label = data[0]
    if data.label_form == "per word" and isinstance(value, list):
        return show(" ".join(f"{word}/{tag}" for word, tag in zip(value[:_SHOWN], label, strict=False)), _SHOWN)
    answer = (
        "no label" if label in (None, []) else show_all(label, 10) if isinstance(label, list) else show(label, _SHOWN)
    )
    return f"{show(shortened(value, _SHOWN), _SHOWN + 1)}, with {answer}"


def describe_reading(data: Dataset) -> str:
    counts, columns = label_counts(data), str(columns_of(data))
    single = [label for label, count in counts.items() if count == 1]
    rare = f" ({show_all(single, 3)} only once)" if single else ""
    labels = describe_labels(data, "tag" if data.label_form == "per word" else "label")
    summary = f"Read {count_of(len(data), 'example')} with {labels}{rare}{columns and '; '}{columns}."
    return f"{summary}\nThe first, from {data.origin(0)}: {_first_example(data)}."


def as_asked(trained: Columns, task: Any, inputs: Any) -> dict[str, Any]:
    """The options of `read` that those of `fit` stand for. One kind of input has no column's name."""
    if inputs is None or isinstance(inputs, Mapping | list | tuple):
        return {"trained": trained, "task": task, "inputs": inputs}
    kind = type(inputs) if isinstance(inputs, Input) else find_kind(inputs, Input, INPUTS, "input")
    return {"trained": trained._replace(kinds=(kind.name,)), "task": task}


def open_source(source: Any, shuffle_buffer: int | None, reading: dict[str, Any]) -> tuple[Dataset, Passes | None]:
    """All the examples; or a stream's first ones, and its passes. An iterator has only one."""
    if shuffle_buffer is None:
        return read_like(source=source, **reading), None
    if isinstance(source, str | bytes | tuple | dict) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise TypeError(
            "shuffle_buffer is for an iterable of examples. A file or a table is shuffled whole without it."
        )
    items = iter(source)
    records = records_of(items, **reading)
    head = list(itertools.islice(records, shuffle_buffer))
    later = () if items is source else (records_of(source, **reading) for _ in itertools.count())
    return read_records(head, **reading), itertools.chain([itertools.chain(head, records)], later)


def _as_tokenizer(given: Any) -> Tokenizer:
    if hasattr(given, "backend_tokenizer") or hasattr(given, "to_str"):  # Of Transformers, or of `tokenizers`.
        return Tokenizer.from_json(getattr(given, "backend_tokenizer", given).to_str())
    return given if isinstance(given, Tokenizer) else Tokenizer.from_file(given)


def _takes_tokenizer(kind: Any) -> bool:
    return "tokenizer" in inspect.signature(kind.learn).parameters


def choose_task(asked: Any, data: Dataset, start_from: Model | None, tokenizer: Any = None) -> tuple[Task, Dataset]:
    """The task, and the training examples as it takes them."""
    if not len(data):
        raise ValueError("There are no examples to train on. Give at least one of each label.")
    if start_from is not None:
        task = start_from.task_spec.grown(data)
        return task, conform_for_training(task, data, _NEW_LABEL)
    if not isinstance(task := asked, Task):
        kind = find_kind(asked or data.task, Task, TASKS, "task")
        task = kind.learn(
            data, **({"tokenizer": _as_tokenizer(tokenizer)} if tokenizer and _takes_tokenizer(kind) else {})
        )
    return task, task.conform(data, training=True)


def _kinds(asked: Any, data: Dataset, task: type[Task] | Task) -> dict[str, Any]:
    """For each input of the data, an `Input` or its class."""
    named = asked if isinstance(asked, Mapping) else {}
    if unknown := [name for name in named if name not in data.kinds and len(data.kinds) > 1]:
        raise ValueError(f"inputs names {show(unknown[0])}, but the data has {show_all(list(data.kinds))}.")
    if len(data.kinds) == 1 and not isinstance(asked, list | tuple):
        named = dict.fromkeys(data.kinds, next(iter(named.values())) if named else asked)
    elif asked is not None and not isinstance(asked, Mapping | list | tuple):
        raise ValueError(f"The data has the inputs {show_all(list(data.kinds))}. Give a dict with a kind for each.")
    usual = {
        name: task.input if form == "words" or len(data.kinds) == 1 else Text
        for name, form in zip(data.kinds, forms_of(data), strict=True)
    }
    chosen = {name: named.get(name) or kind or usual[name] for name, kind in data.kinds.items()}
    return {name: x if isinstance(x, Input) else find_kind(x, Input, INPUTS, "input") for name, x in chosen.items()}


def default_module(data: Dataset, task: Any = None, inputs: Any = None) -> Any:
    """The built-in net that suits the inputs and the task."""
    from fnets import models

    task = task if isinstance(task, Task) else find_kind(task or data.task, Task, TASKS, "task")
    name = task.model_for(list(_kinds(inputs, as_seen(task, data[:1]), task).values()))
    return {known.lower(): getattr(models, known) for known in models.__all__}[name]()


def _learn_input(
    kind: Input | type[Input],
    module: Any,
    data: Dataset,
    held_out: Sequence[Any],
    tokenizer: Any,
    vocab_size: int | None,
    min_count: int,
) -> Input:
    if isinstance(kind, Input):
        return kind
    if _takes_tokenizer(kind):
        vocab_size = min(filter(None, (vocab_size, getattr(module, "vocab_size", None))), default=None)
        tokenizer = (
            offer(module, "tokenizer", data=data, vocab_size=vocab_size, min_count=min_count)
            if tokenizer is None
            else _as_tokenizer(tokenizer)
        )
    offered = {"held_out": held_out, "vocab_size": vocab_size, "tokenizer": tokenizer, "module": module}
    return offer(kind, "learn", values=data.texts, min_count=min_count, **offered)


def _learn_inputs(
    kinds: dict[str, Any], module: Any, data: Dataset, held_out: Dataset, tokenizer: Any, settings: Settings
) -> dict[str, Input]:
    """By their columns' names, or by its own if there is one. A `tokenizer` and a `vocab_size` are for every text."""
    if len(kinds) > 1 and getattr(module, "vocab_size", None) is not None:
        module = module.clone(vocab_size=None)  # It cannot limit them all.
    inputs = {}
    for (name, kind), others in zip(kinds.items(), _columns_for(kinds, held_out), strict=True):
        limit = None if len(kinds) > 1 and kind is Ids else settings.vocab_size
        inputs[name] = _learn_input(kind, module, one_input(data, name), others, tokenizer, limit, settings.min_count)
    return inputs if len(inputs) > 1 else {one.default_name: one for one in inputs.values()}


def _columns_for(inputs: Collection[str], data: Dataset) -> list[Sequence[Any]]:
    if len(inputs) == len(data.inputs) == 1:
        return [data.texts]
    if set(inputs) - set(data.inputs) or len(inputs) == 1:
        raise ValueError(
            f"The model's inputs are {show_all(list(inputs))}, but the examples have {show_all(list(data.inputs))}. "
            "Read them as the training data was read."
        )
    return [data.inputs[name] for name in inputs]


def _encode(inputs: dict[str, Input], data: Dataset, *, in_shares: bool = False) -> tuple[Any, ...]:
    """`in_shares` is for a run of several processes. Only tokenizing takes longer than sending its result."""

    def encode(share: range) -> tuple[Any, ...]:
        return encode_all(inputs, _columns_for(inputs, data[share.start : share.stop]), share.start)

    if in_shares and any(isinstance(one, Text) for one in inputs.values()):
        encoded = encode_in_shares(encode, len(data))
    else:
        encoded = encode(range(len(data)))
    for one, x in zip(inputs.values(), encoded, strict=True):
        one.check_examples(x, data.origin)
    return encoded


def task_for_scoring(task: Task, data: Dataset, unknown_labels: str) -> Task:
    if unknown_labels not in ("error", "wrong"):
        raise ValueError(f"unknown_labels must be 'error' or 'wrong', but got {show(unknown_labels)}.")
    return task.with_unknown_labels(data) if unknown_labels == "wrong" else task


def check_test(
    test: Dataset,
    data: Dataset,
    valid: Dataset | None,
    start_from: Model | None,
    rows: int | None,
    tokenizer: Any,
    unknown_labels: str,
) -> None:
    """Raise now what scoring `test` would raise after training on `data`, with `rows` as the option `vocab_size`."""
    with warnings.catch_warnings(action="ignore"):  # Training and scoring give theirs.
        task_for_scoring(choose_task(None, data, start_from, tokenizer)[0], test, unknown_labels).conform(test)
    if len(data.kinds) == 1 and test.has_ids != data.has_ids:
        raise ValueError("The training and the test examples must both hold texts, or both ids. Give them in one form.")
    if test.has_ids and start_from is not None:
        _encode(start_from.inputs, test)
    elif test.has_ids:
        _encode({Ids.default_name: Ids.learn(data.texts, held_out=valid.texts if valid else (), vocab_size=rows)}, test)


def _are_alike(values: Any, rows: np.ndarray) -> bool:
    """Whether these examples of an array, a Ragged or a pytree of those are all the same."""
    first = real_arrays(take(values, rows[:1]))
    others = (real_arrays(take(values, row)) for row in rows[1:, None])
    return all(np.array_equal(first[name], other[name]) for other in others for name in first)


def _check_learnable(batch: dict[str, Any], is_blank: bool, data: Dataset, rows: np.ndarray, min_count: int) -> None:
    """Refuse training examples in which nothing varies, or nothing that `min_count` has left."""
    may_be_too_rare = is_blank or (_are_alike(batch["inputs"], rows) and not _are_alike(batch["targets"], rows))
    if min_count > 1 and may_be_too_rare and not _are_alike(checksums(data), rows):
        raise ValueError(
            f"No word or value that the model can read, and that tells the training examples apart, occurs in "
            f"{min_count} of them, so there is nothing to learn from. Check that the right column is the input, and "
            "give more examples, or pass min_count=1 (--min-count 1), with which the model stores what a single "
            "example says."
        )
    if is_blank:
        raise ValueError(
            f"No example, from {data.origin(0)} on, has a word or a value that the model can read and that varies, so "
            "there is nothing to learn from. Check that the right column is the input."
        )


def prepare_examples(
    module: Any,
    data: Dataset,
    settings: Settings,
    *,
    task: Task,
    inputs: Any,
    valid: Any,
    tokenizer: Any,
    start_from: Model | None,
    grow: Callable[[dict[str, Sequence[Any]]], dict[str, Input]] | None,
    in_shares: bool,
) -> Examples:
    """`grow` gives the inputs of `start_from` for these training values."""
    targets = task.targets(data)
    rows, valid_rows = hold_out(task.strata(targets), settings.valid_fraction if valid is None else 0, settings.seed)
    held_out = data[valid_rows] if valid is None else task.conform(read_like(later_columns(start_from, data), valid))
    if in_shares:
        check_processes_agree({"data": fingerprint(data), "validation": fingerprint(held_out)})
    if settings.patience is not None and not len(held_out):
        raise ValueError("patience needs validation examples. Give valid, or a valid_fraction above 0.")
    if settings.class_weights is not None:
        task = task.weighted(settings.class_weights, data[rows])

    is_joined = task.compares and settings.min_count > 1
    to_learn_from = by_example(data[rows]) if is_joined else as_seen(task, data[rows])
    if start_from is None or grow is None:
        kinds = _kinds(inputs, as_seen(task, data[:1]), task)
        learners = [task, *(kind for kind in kinds.values() if not isinstance(kind, Input))]
        if tokenizer is not None and not any(map(_takes_tokenizer, learners)):
            found = next(iter(kinds.values())).name
            raise ValueError(f"The examples hold {found} already, so a tokenizer has nothing to do. Leave it out.")
        inputs = _learn_inputs(kinds, module, to_learn_from, as_seen(task, held_out), tokenizer, settings)
    else:
        names = list(start_from.inputs)
        inputs = grow(dict(zip(names, _columns_for(names, to_learn_from), strict=True)))
    encoded = _encode(inputs, as_seen(task, data), in_shares=in_shares)
    hashes, validation = input_hashes(data[rows]), None
    sides = sides_of(task, data)
    batch = {"inputs": grouped(as_given(inputs, encoded), sides), "targets": targets}
    is_blank = all(one.is_blank(x) for one, x in zip(inputs.values(), encoded, strict=True))
    _check_learnable(batch, is_blank, data, rows, settings.min_count)
    task.check_examples(batch["inputs"], targets, data.origin)
    if valid is not None:
        warn_of_overlap(hashes, held_out, "validation")
        validation = held_out, _encode(inputs, as_seen(task, held_out), in_shares=in_shares)
    elif len(held_out):
        validation = held_out, take(encoded, (valid_rows[:, None] * sides + np.arange(sides)[None]).ravel())
    return Examples(task, inputs, data, batch, rows, hashes, validation, settings.min_count)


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
        data = conform_for_training(examples.task, read_records(records, columns_of(examples.data)), _LATE_LABEL)
        given = encode_all(examples.inputs, _columns_for(examples.inputs, as_seen(examples.task, data)))
        encoded = {
            "inputs": grouped(as_given(examples.inputs, given), examples.sides),
            "targets": examples.task.targets(data),
        }
        *whole, last = Batches(encoded, **settings.batch_limit(), shuffle=False).plan(0)
        yield from (take(encoded, which) for which in whole)
        rest = records[last[0] :]
    if rest:
        yield take(encoded, last)
