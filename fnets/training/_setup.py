"""Everything before the first step: labels, vocabulary, splits, parameters, optimizer and devices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnets._engine._gradients import Objective, Survey, survey
from fnets._engine._replicas import Replicas
from fnets._engine._shards import token_counts
from fnets._engine._updates import sparse_obstacle
from fnets._files import PathLike
from fnets._inference._model import Model, encode, forward_of
from fnets._inference._scoring import Scorer
from fnets._inference._tasks import TASKS, Task
from fnets._messages import show, show_all
from fnets._names import named_leaves
from fnets._ragged import Ragged, select_sequences
from fnets.data import Dataset, Tokenizer, read, read_vectors
from fnets.training import _contract
from fnets.training._batches import Shuffled, Streamed, hold_out
from fnets.training._devices import fastest_places
from fnets.training._evaluate import targets_of, text_hashes, warn_of_overlap
from fnets.training._settings import Settings, resolve
from fnets.training._step import Stepper, trainable_part


@dataclasses.dataclass
class Validation:
    data: Dataset
    ids: Ragged
    targets: Any


@dataclasses.dataclass
class Setup:
    data: Dataset  # Of a stream, its first examples.
    source: Shuffled | Streamed
    validation: Validation | None
    model: Model  # With its initial parameters.
    stepper: Stepper


def _open_stream(source: Any, size: int) -> tuple[Dataset, Iterator[Iterable[Any]]]:
    """A stream's first examples, and its passes. An iterator has only one."""
    if isinstance(source, str | bytes | tuple) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise TypeError(
            "shuffle_buffer is for an iterable of examples. A file or a table is shuffled whole without it."
        )
    items = iter(source)
    head = list(itertools.islice(items, size))
    later = () if items is source else itertools.repeat(source)
    return read(head), itertools.chain([itertools.chain(head, items)], later)


def _subset(x: Any, rows: np.ndarray) -> Any:
    if not isinstance(x, Ragged):
        return x[rows]
    values, offsets = select_sequences(x, rows)
    return Ragged.from_offsets(values, *offsets)


def _class_weights(asked: Any, task: Task, data: Dataset) -> np.ndarray | None:
    """A weight for each label, scaled so that they average 1 over the examples."""
    if asked is None:
        return None
    found = task.count_labels(data)
    counts = np.array([max(found[label], 1) for label in task.labels])
    if isinstance(asked, Mapping):
        given = {str(label): weight for label, weight in asked.items()}
        for label, weight in given.items():
            if label not in task.labels or not 0 < weight < math.inf:
                raise ValueError(
                    f"class_weights gives {show(label)} the weight {weight}. Give weights above 0 to labels of the "
                    f"data: {show_all(task.labels, 10)}."
                )
        weights = np.array([given.get(label, 1.0) for label in task.labels])
    elif isinstance(asked, str) and asked == "balanced":
        weights = 1 / counts
    else:
        raise ValueError(f"class_weights must be 'balanced' or a dict from label to weight, but got {show(asked)}.")
    return (weights * counts.sum() / (weights @ counts)).astype(np.float32)


def _vocabulary_size(module: Any, tokenizer: Tokenizer | None, ids: Ragged, data: Dataset) -> int:
    """The rows that an embedding needs. The user's own ids are checked here, before any update."""
    if tokenizer is not None:
        return tokenizer.vocab_size
    values, limit = np.asarray(ids.values), getattr(module, "vocab_size", None)
    # One past the table may be a padding id, on which the embedding has the last word.
    if len(bad := np.flatnonzero((values < 0) | (values > (math.inf if limit is None else limit)))):
        example = int(np.searchsorted(np.cumsum(token_counts(ids, np.arange(len(ids)))), bad[0], side="right"))
        raise ValueError(
            f"word id {values[bad[0]]} in sequence {example}, at {data.origin(example)}, is outside the table"
            f"{'' if limit is None else f' of {limit} rows'}. Ids start at 0; leave vocab_size None to have it fitted."
        )
    return int(values.max(initial=0)) + 1


def _check_classes(module: Any, task: Task, data: Dataset) -> None:
    classes = getattr(module, "classes", None)
    if isinstance(classes, int) and 0 <= classes < len(task.labels):
        label = task.labels[classes]
        where = (n for n, own in enumerate(data.labels) if label in ([own] if isinstance(own, str) else own))
        raise ValueError(
            f"The label {show(label)} at {data.origin(next(where, 0))} is beyond the model's {classes} classes: the "
            f"data has {len(task.labels)} labels. Correct it, or leave the field 'classes' None."
        )


def _choose_sparse(found: Survey, optimizer: Any, params: Any, asked: bool | None) -> bool:
    tables = {name for name, _ in found.lookups}
    if asked is False or not (tables or found.tied):
        return False
    obstacle = sparse_obstacle(optimizer, params, tables) if tables else None
    if asked and (obstacle or found.tied):
        reason = obstacle or "the model also uses the table outside its Embedding, as tied weights do"
        name = min(tables if obstacle else found.tied)
        raise ValueError(f"'{name}' cannot be updated row by row: {reason}. Leave sparse out, for dense updates.")
    return obstacle is None


def set_up(
    module: Any,
    source: Any,
    asked: dict[str, Any],
    *,
    valid: Any,
    tokenizer: Any,
    vectors: PathLike | None,
    start_from: Model | None,
    places: list[Any],
    choose_places: bool,
) -> Setup:
    if valid is not None and asked["valid_fraction"] is not None:
        raise ValueError("Validation examples come from valid or from valid_fraction. Give only one of them.")
    data, passes = (
        (read(source), None) if asked["shuffle_buffer"] is None else _open_stream(source, asked["shuffle_buffer"])
    )
    if not len(data):
        raise ValueError("There are no examples to train on. Give at least one of each label.")
    defaults = _contract.offer(module, "defaults", data) or {}
    settings = resolve(asked, defaults if passes is None else defaults | {"epochs": 1})
    if isinstance(source, Iterator) and passes is not None and settings.epochs > 1 and not settings.steps_per_epoch:
        raise ValueError("An iterator can be read only once. Give steps_per_epoch, or an iterable that starts again.")

    task = TASKS[data.task].learn(data) if start_from is None else start_from._task
    targets = targets_of(task, data, training=True)
    _check_classes(module, task, data)
    held_out = None if valid is None else read(valid)
    held_out_targets = None if held_out is None else targets_of(task, held_out)
    rows, valid_rows = hold_out(task.strata(targets), settings.valid_fraction if valid is None else 0, settings.seed)
    limit = getattr(module, "vocab_size", None)
    if start_from is None:
        most = min(filter(None, (settings.vocab_size, limit)), default=None)
        tokenizer = _contract.choose_tokenizer(module, data[rows], tokenizer, most)
    elif tokenizer is None and vectors is None:
        tokenizer = start_from.tokenizer
    else:
        raise ValueError("start_from brings its own tokenizer and word vectors. Leave tokenizer and vectors out.")
    ids, hashes = encode(data.texts, tokenizer, task, module), text_hashes(data[rows])
    validation = None
    if held_out is not None:
        warn_of_overlap(hashes, held_out, "validation")
        validation = Validation(held_out, encode(held_out.texts, tokenizer, task, module), held_out_targets)
    elif len(valid_rows):
        validation = Validation(data[valid_rows], _subset(ids, valid_rows), _subset(targets, valid_rows))

    if settings.patience is not None and validation is None:
        raise ValueError("patience needs validation examples. Give valid, or a valid_fraction above 0.")

    module = _contract.fill_fields(
        module, vocab_size=_vocabulary_size(module, tokenizer, ids, data), classes=len(task.labels)
    )
    examples = {"ids": ids, "targets": targets}
    tokens = token_counts(ids, rows)
    probe = {name: _subset(x, rows[np.argsort(tokens, kind="stable")[:3]]) for name, x in examples.items()}
    module, params = _first_params(module, task, probe["ids"], settings, tokenizer, vectors, start_from)
    if start_from is None:
        params = _contract.offer(module, "initialize", params, ids, targets, rows) or params

    def encode_block(block: list[Any]) -> dict[str, Any]:
        part = read(block)
        return {"ids": encode(part.texts, tokenizer, task, module), "targets": targets_of(task, part, training=True)}

    batches = (
        Shuffled(examples, rows, settings) if passes is None else Streamed(passes, valid_rows, encode_block, settings)
    )
    objective = _objective(module, task, _class_weights(settings.class_weights, task, data[rows]), settings)
    steps = [batches.steps(epoch) for epoch in range(settings.epochs)]
    optimizer = settings.build_optimizer(None if None in steps else sum(filter(None, steps)))
    found = survey(objective, params, probe, np.zeros(2, np.uint32))
    trainable = trainable_part(objective, params)
    sparse = _choose_sparse(found, optimizer, trainable, settings.sparse)
    dense_weights = sum(x.size for name, x in named_leaves(trainable).items() if name not in dict(found.lookups))
    if choose_places:
        places = fastest_places(places, found.jaxpr, settings.batch_tokens or settings.batch_size * tokens.mean())

    scorer = Scorer(forward_of(functools.partial(_contract.apply, module), task), places)
    model = Model(params, tokenizer, module, task, scorer, settings=settings.to_dict(), _trained_on=hashes)
    model._levels = ids.levels
    return Setup(
        data,
        batches,
        validation,
        model,
        Stepper(objective, optimizer, Replicas(places), settings, sparse, dense_weights),
    )


def _first_params(
    module: Any,
    task: Task,
    probe: Ragged,
    settings: Settings,
    tokenizer: Tokenizer | None,
    vectors: PathLike | None,
    start_from: Model | None,
) -> tuple[Any, Any]:
    if start_from is not None and _contract.sized_by_data(module, start_from.module, start_from.params, probe):
        return module, start_from.params
    if vectors is None:
        params = _contract.initial_params(module, task, probe, settings.seed)
        return module, params if start_from is None else _contract.adopt(params, start_from.params)
    if tokenizer is None:
        raise ValueError("Word vectors are matched by their words, but the examples hold ids. Leave vectors out.")
    table, found = read_vectors(vectors, tokenizer.vocabulary)
    if isinstance(getattr(module, "embedding", None), int):
        module = module.clone(embedding=table.shape[1])
    return module, _contract.with_vectors(_contract.initial_params(module, task, probe, settings.seed), table, found)


def _objective(module: Any, task: Task, weights: np.ndarray | None, settings: Settings) -> Objective:
    def loss(params: Any, batch: dict[str, Any], key: Any) -> tuple[Any, Any]:
        outputs = _contract.apply(module, params, batch["ids"], key)
        return task.loss(outputs, batch["targets"], weights), task.hits(outputs, batch["targets"])

    dtype = jnp.bfloat16 if settings.mixed_precision else None
    return Objective(loss, has_aux=True, frozen=settings.frozen, compute_dtype=dtype)
