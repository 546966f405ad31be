"""Everything before the first step: settings, examples, parameters, optimizer and devices."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnets._engine._gradients import Objective, Survey, survey
from fnets._engine._replicas import Replicas
from fnets._engine._updates import sparse_obstacle
from fnets._files import PathLike
from fnets._ids import token_counts
from fnets._inference._model import Model
from fnets._inference._module import fill_fields
from fnets._inference._predictor import Predictor
from fnets._inference._tasks import Task
from fnets._messages import show, show_all
from fnets._names import named_leaves
from fnets._ragged import Ragged
from fnets.data import Dataset, read_vectors
from fnets.training import _contract
from fnets.training._devices import fastest_places
from fnets.training._examples import Examples, open_source, prepare_examples, trained_columns
from fnets.training._settings import Settings, resolve
from fnets.training._step import Stepper, trainable_part


@dataclasses.dataclass
class Setup:
    module: Any  # With its fields filled in.
    examples: Examples
    predictor: Predictor
    stepper: Stepper


def _settings(module: Any, source: Any, data: Dataset, asked: dict[str, Any]) -> Settings:
    if not len(data):
        raise ValueError("There are no examples to train on. Give at least one of each label.")
    defaults, streamed = dict(_contract.offer(module, "defaults", data=data) or {}), asked["shuffle_buffer"] is not None
    if streamed:
        defaults["epochs"] = 1
    if data.has_ids:  # No vocabulary is learned, so there is none to limit.
        defaults["vocab_size"] = None
    settings = resolve(asked, defaults)
    if streamed and isinstance(source, Iterator) and settings.epochs > 1 and not settings.steps_per_epoch:
        raise ValueError("An iterator can be read only once. Give steps_per_epoch, or an iterable that starts again.")
    return settings


def _fresh_params(module: Any, examples: Examples, probe: Ragged, seed: int, vectors: PathLike | None) -> Any:
    """The module, whose embedding may have taken the width of the word vectors, and its first parameters."""
    task, offered = examples.task, {"ids": examples.given.ids, "targets": examples.given.targets, "rows": examples.rows}
    if vectors is None:
        return module, _contract.initial_params(module, task, probe, seed, **offered)
    if examples.tokenizer is None:
        raise ValueError("Word vectors are matched by their words, but the examples hold ids. Leave vectors out.")
    table, found = read_vectors(vectors, examples.tokenizer.vocabulary)
    if isinstance(getattr(module, "embedding", None), int):
        module = module.clone(embedding=table.shape[1])
    return module, _contract.with_vectors(_contract.initial_params(module, task, probe, seed, **offered), table, found)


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


def _objective(module: Any, task: Task, weights: np.ndarray | None, settings: Settings) -> Objective:
    def loss(params: Any, batch: dict[str, Any], key: Any) -> tuple[Any, Any]:
        outputs = _contract.apply_in_training(module, params, batch["ids"], key)
        return task.loss(outputs, batch["targets"], weights), task.hits(outputs, batch["targets"])

    dtype = jnp.bfloat16 if settings.mixed_precision else None
    return Objective(loss, has_aux=True, frozen=settings.frozen, compute_dtype=dtype)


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


def _stepper(
    module: Any, params: Any, examples: Examples, probe: Any, settings: Settings, places: list[Any], choose_places: bool
) -> Stepper:
    weights = _class_weights(settings.class_weights, examples.task, examples.given.data[examples.rows])
    objective = _objective(module, examples.task, weights, settings)
    steps = [examples.source.steps(epoch) for epoch in range(settings.epochs)]
    optimizer = settings.build_optimizer(None if None in steps else sum(filter(None, steps)))
    found = survey(objective, params, probe, np.zeros(2, np.uint32))
    trainable = trainable_part(objective, params)
    sparse = _choose_sparse(found, optimizer, trainable, settings.sparse)
    dense_weights = sum(x.size for name, x in named_leaves(trainable).items() if name not in dict(found.lookups))
    if choose_places:
        tokens = token_counts(examples.given.ids, examples.rows)
        places = fastest_places(places, found.jaxpr, settings.batch_tokens or settings.batch_size * tokens.mean())
    return Stepper(objective, optimizer, Replicas(places), settings, sparse, dense_weights)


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
) -> tuple[Setup, Any]:
    """All that lasts for the run, and the first parameters."""
    if valid is not None and asked["valid_fraction"] is not None:
        raise ValueError("Validation examples come from valid or from valid_fraction. Give only one of them.")
    if start_from is not None and not (tokenizer is None and vectors is None):
        raise ValueError("start_from brings its own tokenizer and word vectors. Leave tokenizer and vectors out.")
    data, passes = open_source(source, asked["shuffle_buffer"], trained_columns(start_from))
    settings = _settings(module, source, data, asked)
    examples = prepare_examples(module, data, passes, settings, valid=valid, tokenizer=tokenizer, start_from=start_from)
    if settings.patience is not None and examples.validation is None:
        raise ValueError("patience needs validation examples. Give valid, or a valid_fraction above 0.")

    task, ids = examples.task, examples.given.ids
    module = fill_fields(module, {"vocab_size": examples.vocab_size, "classes": len(task.labels)})
    shortest = examples.rows[np.argsort(token_counts(ids, examples.rows), kind="stable")[:3]]
    probe = {"ids": ids[shortest], "targets": examples.given.targets[shortest]}
    if start_from is None:
        module, params = _fresh_params(module, examples, probe["ids"], settings.seed, vectors)
    else:
        params = _contract.adopt(module, task, probe["ids"], start_from.module, start_from.params)

    stepper = _stepper(module, params, examples, probe, settings, places, choose_places)
    columns = trained_columns(start_from, data)
    predictor = Predictor.of_module(module, task, ids.levels, stepper.replicas.places, examples.hashes, columns)
    return Setup(module, examples, predictor, stepper), params
