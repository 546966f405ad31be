"""What `fit` asks of a module: its first parameters, and its loss. docs/models.md states it for users."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._core import (
    COMPILE_FULLY,
    COMPILE_QUICKLY,
    PathLike,
    copy_to_host,
    describe,
    evaluate_module,
    fields_of,
    fill_fields,
    in_mode,
    is_module,
    is_ragged,
    jit_quickly,
    named_leaves,
    offer,
    offers,
    show,
    structure,
)
from fnets._engine import count_tokens, take
from fnets.data import Dataset, first_with_label, label_counts, read_vectors
from fnets.fitting._examples import Examples
from fnets.fitting._growth import padded, resized
from fnets.fitting._sides import as_seen, grouped, ungrouped
from fnets.inference import Model, fields_for
from fnets.layers import noting_dropout
from fnets.tasks import Task, refuse_probabilities

_VALUES_WORTH_OPTIMISING = 10_000_000  # Drawing fewer takes less time than optimising the code that draws them.


def check_module(module: Any) -> None:
    if isinstance(module, type):
        raise TypeError(f"fit takes a module, not its class. Pass {module.__name__}(), with the parentheses.")
    if not is_module(module):
        if hasattr(module, "predict"):
            remedy = "To train it further, call fit(model.module, data, start_from=model)"
        elif isinstance(module, str | os.PathLike):
            remedy = (
                "For a built-in net, pass one of fnets.models, such as fnets.models.BOW(). For a pretrained encoder, "
                f"pass fnets.models.Encoder.from_pretrained({show(module, 80)})"
            )
        else:
            remedy = "Try fit(fnets.models.CNN(), data), or fnets.Trainer for a loss of your own"
        raise TypeError(
            f"fit takes a Flax Linen module first and the data second, but got {describe(module)}. {remedy}."
        )


def _arguments(task: Task, batch: dict[str, Any]) -> tuple[Any, ...]:
    return batch["inputs"], *task.training_arguments(batch["targets"])


def _initializer(module: Any, task: Task) -> Any:
    @jax.jit
    def initialize(key: jax.Array, batch: dict[str, Any]) -> Any:
        (evaluating, flags), arguments = in_mode(module, train=False), _arguments(task, batch)
        variables = evaluating.init({"params": key, "dropout": key}, *arguments, **flags)
        if extra := sorted(set(variables) - {"params", "intermediates", "perturbations"}):
            raise ValueError(
                f"The model keeps state in {extra}, but fit trains pure functions of 'params', in which no example "
                "depends on its batch. Use layers.LayerNorm in place of batch normalisation, and freeze constants."
            )
        if not variables.get("params"):
            raise ValueError("The model has no parameters, so there is nothing to train. Add a layer.")

        def outputs() -> Any:
            task.check_outputs(
                result := evaluate_module(module, variables["params"], *arguments),
                len(jax.tree.leaves(batch, is_leaf=is_ragged)[0]),
            )
            return result

        refuse_probabilities(task, outputs)
        return variables["params"]

    return initialize


def _strongly_typed(x: jax.Array) -> jax.Array:
    """What starts as a Python number has a weak type. An update takes that away, so the step would compile twice."""
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x


def _initial_params(module: Any, task: Task, probe: Any, seed: int, **examples: Any) -> Any:
    """What the module's `initialize` gives, and random values for all that it leaves open. Only those are drawn."""
    initialize, key = _initializer(module, task), jax.random.key(seed)
    params = initialize.eval_shape(key, probe)
    if offers(module, "initialize"):
        params = copy_to_host(offer(module, "initialize", shapes=params, **examples))
        if params is None:
            raise TypeError(
                "The model's method 'initialize' returned None. Return the parameters, shaped like 'shapes'."
            )
    leaves = named_leaves(params)
    if left := [name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]:

        def draw(key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
            drawn = named_leaves(initialize(key, batch))
            return {name: _strongly_typed(drawn[name]) for name in left}

        few = sum(leaves[name].size for name in left) < _VALUES_WORTH_OPTIMISING
        leaves |= jit_quickly(draw, COMPILE_QUICKLY if few else COMPILE_FULLY)(key, probe)
    return structure(params).unflatten(leaves.values())


def _shapes_the_net(field: dataclasses.Field) -> bool:
    return "dropout" not in field.name and not field.metadata.get("may_change")


def _runs_on(module: Any, task: Task, params: Any, probe: Any) -> bool:
    try:
        jax.eval_shape(lambda params, batch: evaluate_module(module, params, *_arguments(task, batch)), params, probe)
    except Exception:  # The comparison of shapes then names the parameter at fault.
        return False
    return True


def _adopt(module: Any, task: Task, probe: Any, trained_module: Any, trained: Any) -> Any:
    """The trained parameters, after checking that they are this module's."""
    if type(module) is type(trained_module):
        here, there = (fields_of(one, _shapes_the_net) for one in (module, trained_module))
        if name := next((name for name in there if here.get(name) != there[name]), None):
            raise ValueError(
                f"start_from does not suit this module: its field '{name}' is {there[name]!r} there and "
                f"{here.get(name)!r} here. Pass the module that was trained, which is start_from.module."
            )
        if offers(module, "initialize") and _runs_on(module, task, trained, probe):  # The data chose their shapes.
            return trained
    shapes = _initializer(module, task).eval_shape(jax.random.key(0), probe)
    ours, theirs = named_leaves(shapes), named_leaves(trained)
    for name in sorted(set(ours) | set(theirs)):
        sizes = [list(tree[name].shape) if name in tree else "absent" for tree in (ours, theirs)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"start_from does not suit this module: '{name}' is {sizes[1]} there and {sizes[0]} here. "
                "Pass the module that was trained, with the same sizes."
            )
    return structure(shapes).unflatten([theirs[name] for name in ours])


def _with_vectors(params: Any, vectors: np.ndarray, found: np.ndarray) -> Any:
    """The parameters with word vectors in the one table that has a row for each word."""
    leaves = named_leaves(params)
    tables = [name for name, leaf in leaves.items() if leaf.shape == vectors.shape]
    if len(tables) != 1:
        raise ValueError(
            f"The word vectors need one embedding of {len(vectors)} rows and {vectors.shape[1]} features, but the "
            f"model has {len(tables)}. Use Embedding(self.vocab_size, {vectors.shape[1]})."
        )
    leaves[tables[0]] = np.where(found[:, None], vectors, leaves[tables[0]])
    return structure(params).unflatten(leaves.values())


def _check_arguments(module: Any, task: Task, batch: dict[str, Any]) -> None:
    extra = jax.eval_shape(task.training_arguments, take(batch["targets"], np.arange(1)))
    try:
        if extra:
            inspect.signature(module.__call__).bind_partial(None, *extra, **in_mode(module, train=True)[1])
    except TypeError:
        raise TypeError(
            f"For the task {task.name!r}, a model takes {1 + len(extra)} arguments in training, but "
            f"{type(module).__name__} does not. Use the model {task.default_model}, or see the "
            f"docstring of {type(task).__name__}."
        ) from None


def adapt_module(module: Any, data: Dataset, task: Task, start_from: Model | None) -> Any:
    """What a module's `adapted` makes of it for these examples, or made of it when the starting point was trained."""
    if not offers(module, "adapted"):
        return module
    if start_from is None:
        return offer(module, "adapted", data=as_seen(task, data), task=task)
    return fill_fields(module, **fields_of(start_from.module))


def _check_classes(module: Any, examples: Examples) -> None:
    labels, classes = examples.task.labels, getattr(module, "classes", None)
    if isinstance(classes, int) and 0 <= classes < len(labels) and labels[classes] in label_counts(examples.data):
        label, origin = first_with_label(examples.data, [labels[classes]])
        raise ValueError(
            f"The label {show(label)} at {origin} is beyond the model's {classes} classes: the data has "
            f"{len(labels)} labels. Correct it, or leave the field 'classes' None."
        )


def _probe(examples: Examples) -> Any:
    """The three shortest training examples, which are enough to find shapes with."""
    lengths = count_tokens(examples.batch["inputs"], examples.rows)
    probe = take(examples.batch, examples.rows[np.argsort(lengths, kind="stable")[:3]])
    return probe | {"inputs": ungrouped(probe["inputs"], examples.sides)}


def _offered(examples: Examples) -> dict[str, Any]:
    ids, targets = ungrouped(examples.batch["inputs"], examples.sides), examples.batch["targets"]
    return {
        "ids": ids,
        "targets": targets,
        "rows": examples.rows,
        "tokenizer": examples.tokenizer,
        "min_count": examples.min_count,
    }


def continue_module(module: Any, examples: Examples, start_from: Model, stored: Any) -> tuple[Any, Any]:
    """The module with its fields filled in, and the trained parameters with room for any new words and labels.

    Parameters that a checkpoint has `stored` take their place.
    """
    before, after = fields_for(start_from.inputs, start_from.task_spec), fields_for(examples.inputs, examples.task)
    module, probe = fill_fields(module, **before), _probe(examples)
    if offers(module, "default_fields"):
        module = fill_fields(module, **fields_of(start_from.module))
    grown = resized(module, before, after)
    _check_classes(grown, examples)
    _check_arguments(module, examples.task, examples.batch)
    params = _adopt(module, start_from.task_spec, probe, start_from.module, start_from.params)
    if stored is not None:
        return grown, stored
    if offers(grown, "grow"):
        return grown, offer(grown, "grow", params=params, **_offered(examples))
    if before == after:
        return module, params
    shapes = _initializer(grown, examples.task).eval_shape(jax.random.key(0), probe)
    return grown, padded(params, shapes, start_from.inputs, examples.inputs)


def start_module(module: Any, examples: Examples, seed: int, vectors: PathLike | None, stored: Any) -> tuple[Any, Any]:
    """The module with its fields filled in, and its first parameters, which are any that a checkpoint has `stored`."""
    task, offered = examples.task, _offered(examples)
    _check_classes(module, examples)
    module = fill_fields(module, **fields_for(examples.inputs, task))
    module = fill_fields(module, **offer(module, "default_fields", data=examples.data, **offered) or {})
    _check_arguments(module, task, examples.batch)
    probe = _probe(examples)
    if stored is not None:
        return module, stored
    if vectors is None:
        return module, _initial_params(module, task, probe, seed, **offered)
    if (tokenizer := examples.tokenizer) is None:
        raise ValueError(
            "Word vectors are matched by their words, but the examples' input is not one text. Leave vectors out."
        )
    table, found = read_vectors(vectors, tokenizer.vocabulary)
    if isinstance(getattr(module, "embedding", None), int):
        module = module.clone(embedding=table.shape[1])
    return module, _with_vectors(_initial_params(module, task, probe, seed, **offered), table, found)


def module_loss(module: Any, task: Task, sides: int) -> Callable[[Any, dict[str, Any], jax.Array], tuple[Any, Any]]:
    """The task's loss and metrics for the module in training mode, as `Trainer` takes them."""
    training, flags = in_mode(module, train=True)
    task, has_warned = offer(module, "task_for_training", task=task) or task, False

    def loss(params: Any, batch: dict[str, Any], key: jax.Array) -> tuple[Any, Any]:
        nonlocal has_warned
        arguments = _arguments(task, batch | {"inputs": ungrouped(batch["inputs"], sides)})
        with noting_dropout() as drops:
            outputs = grouped(training.apply({"params": params}, *arguments, rngs={"dropout": key}, **flags), sides)
        if drops and not any(drops.values()) and not has_warned:
            has_warned = True
            warnings.warn(
                f"The model trains without dropout: its layer '{next(iter(drops))}' drops nothing. Give the module an "
                "argument 'train', which fit sets, and hand it on to each layer that drops out.",
                stacklevel=1,
            )
        return task.loss(outputs, batch["targets"]), task.training_metrics(outputs, batch["targets"])

    return loss
