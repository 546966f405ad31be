"""Going on from a trained model, with its own task or with another."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import jax

from fnets._core import (
    copy_to_host,
    digest_of,
    fields_of,
    fill_fields,
    hide_static,
    name_of_net,
    named_leaves,
    structure,
)
from fnets._examples import Dataset
from fnets.fitting._examples import Split
from fnets.fitting._growth import (
    follows_vocabulary,
    grown_input,
    padded,
    padded_array,
    resized,
    unknown_rows,
    with_rows_for_all,
)
from fnets.fitting._initializer import Initializer
from fnets.fitting._inputs import columns_for
from fnets.fitting._nets import check_arguments, check_classes
from fnets.fitting._run_files import RunFiles
from fnets.fitting._settings import Settings
from fnets.fitting._starts.base import FirstParams, Start, learn_task, with_sizes
from fnets.inference import Model, fields_for
from fnets.recipes import EncodedExamples, Recipe
from fnets.runtime import Input
from fnets.tasks import Task, conform_for_training

_NEW_LABEL = "This task cannot gain labels. Remove those examples, or train a new model without start_from"


def _shapes_the_net(field: dataclasses.Field) -> bool:
    return "dropout" not in field.name and not field.metadata.get("may_change")


def _shape_in(leaves: Mapping[str, Any], name: str) -> list[int] | str:
    if name not in leaves:
        return "absent"
    return list(leaves[name].shape)


class FromModel(Start):
    """The model with its own task. It gains any new words and labels.

    Args:
        vocab_size: the option of `fit`, which limits an input's ids in all. The recipe's default limits the new ids.
    """

    has_new_head = False

    def __init__(self, model: Model, vocab_size: int | None = None) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self.continued = model

    def task_for(self, data: Dataset, learning: Mapping[str, Any]) -> tuple[Task, Dataset]:
        task = self._model.task_spec.grown(data)
        return task, conform_for_training(task, data, _NEW_LABEL)

    def _as_trained(self, net: Any) -> Any:
        """The net with the trained net's value in each field that it leaves None."""
        trained = self._model.module
        if type(net) is type(trained) and dataclasses.is_dataclass(net):
            names = [field.name for field in dataclasses.fields(net) if field.name not in ("parent", "name")]
            net = fill_fields(net, **{name: getattr(trained, name) for name in names})
        return fill_fields(net, **fields_for(self._model.inputs, self._model.task_spec))

    def adapted(self, recipe: Recipe, data: Dataset, task: Task) -> tuple[Recipe, Task]:
        return recipe.with_net(self._as_trained(recipe.net)), task

    def inputs_for(self, recipe: Recipe, split: Split, settings: Settings, files: RunFiles) -> dict[str, Input]:
        inputs = self._model.inputs
        columns = columns_for(inputs, split.to_learn_from(settings.min_count))
        if split.sample is not None:
            sampled = split.sample.inputs
            columns = [sampled.get(name, own) for name, own in zip(inputs, columns, strict=True)]
        if not follows_vocabulary(recipe.net, self._model):
            return inputs
        grown = {}
        for (name, before), values in zip(inputs.items(), columns, strict=True):
            most = settings.vocab_size
            if self._vocab_size is not None:
                most = max(self._vocab_size - (before.size or 0), 0)
            grown[name] = grown_input(before, values, most, settings.min_count, files.tokenizer)
        return with_rows_for_all(grown)

    def sized(self, recipe: Recipe, examples: EncodedExamples, seed: int) -> tuple[Recipe, FirstParams]:
        before = fields_for(self._model.inputs, self._model.task_spec)
        after = fields_for(examples.inputs, examples.task)
        grown = recipe.with_net(resized(recipe.net, before, after))
        check_classes(grown.net, examples)
        check_arguments(recipe.net, examples)
        trained = self._adopted_params(recipe, examples)
        shapes = None
        if before != after and not recipe.shapes_follow_data:
            shapes = Initializer(grown.net, examples.task, examples).shapes()

        def first_params() -> Any:
            params = grown.grow(trained, examples)
            if params is not None:
                return copy_to_host(params)
            if shapes is None:
                return copy_to_host(trained)
            unknown = unknown_rows(self._model.inputs, examples.inputs)
            return copy_to_host(padded(trained, shapes, unknown))

        return grown, first_params

    def _check_fields(self, net: Any) -> None:
        if type(net) is not type(self._model.module):
            return
        here = fields_of(net, _shapes_the_net)
        there = fields_of(self._model.module, _shapes_the_net)
        for name, value in there.items():
            if here.get(name) != value:
                raise ValueError(
                    f"start_from does not suit this module: its field '{name}' is {value!r} there and "
                    f"{here.get(name)!r} here. Pass the module that was trained, which is start_from.module."
                )

    def _adopted_params(self, recipe: Recipe, examples: EncodedExamples) -> Any:
        """The trained parameters, after checking that they are this net's."""
        self._check_fields(recipe.net)
        trained = hide_static(self._model.params)
        initializer = Initializer(recipe.net, self._model.task_spec, examples)
        is_same_class = type(recipe.net) is type(self._model.module)
        if recipe.shapes_follow_data and is_same_class and initializer.runs_on(trained):
            return trained
        shapes = initializer.shapes()
        ours = named_leaves(shapes)
        theirs = named_leaves(trained)
        for name in sorted(set(ours) | set(theirs)):
            here = _shape_in(ours, name)
            there = _shape_in(theirs, name)
            if here != there:
                raise ValueError(
                    f"start_from does not suit this module: '{name}' is {there} there and {here} here. "
                    "Pass the module that was trained, with the same sizes."
                )
        return structure(shapes).unflatten([theirs[name] for name in ours])

    def digest(self) -> str:
        return digest_of(list(named_leaves(hide_static(self._model.params)).values()))


class WithNewHead(FromModel):
    """The model's inputs and weights for another task. A parameter with a new name or shape starts at random."""

    has_new_head = True

    def __init__(self, model: Model, task: Any, vocab_size: int | None = None) -> None:
        super().__init__(model, vocab_size)
        self._task = task
        self.continued = None

    def task_for(self, data: Dataset, learning: Mapping[str, Any]) -> tuple[Task, Dataset]:
        task, data = learn_task(self._task, data, None, learning)
        if task.per_token != self._model.task_spec.per_token:
            raise ValueError(
                f"The tasks {self._model.task!r} and {task.name!r} read their texts in different ways, since only one "
                "of them answers for each word. Train a new model, without start_from."
            )
        return task, data

    def adapted(self, recipe: Recipe, data: Dataset, task: Task) -> tuple[Recipe, Task]:
        if recipe.shapes_follow_data:
            raise ValueError(
                f"All weights of {name_of_net(recipe.net)} belong to its task, so none would carry over. Train a new "
                "model, without start_from."
            )
        recipe = recipe.with_net(self._as_trained(recipe.net))
        return Start.adapted(self, recipe.with_net(recipe.without_head()), data, task)

    def sized(self, recipe: Recipe, examples: EncodedExamples, seed: int) -> tuple[Recipe, FirstParams]:
        before = fields_for(self._model.inputs, self._model.task_spec)
        after = {"vocab_size": fields_for(examples.inputs, examples.task)["vocab_size"]}
        recipe = with_sizes(recipe.with_net(resized(recipe.net, before, after)), examples)
        initializer = Initializer(recipe.net, examples.task, examples)
        shapes = initializer.shapes()
        leaves = named_leaves(shapes)
        unknown = unknown_rows(self._model.inputs, examples.inputs)
        for name, old in named_leaves(hide_static(self._model.params)).items():
            if name in leaves and _carries_over(old.shape, leaves[name].shape, unknown):
                leaves[name] = padded_array(old, leaves[name].shape, unknown)
        if all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves.values()):
            raise ValueError(
                "start_from does not suit this module, since they share no parameter. Pass the module that was "
                "trained, which is start_from.module."
            )
        params = structure(shapes).unflatten(leaves.values())
        return recipe, lambda: initializer.draw(copy_to_host(params), seed)


def _carries_over(old: tuple[int, ...], new: tuple[int, ...], table_sizes: Container[tuple[Any, Any]]) -> bool:
    is_grown_table = len(old) == len(new) == 2 and old[1] == new[1] and (old[0], new[0]) in table_sizes
    return old == new or is_grown_table
