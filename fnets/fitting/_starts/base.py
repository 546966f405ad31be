"""What each starting point decides."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fnets._core import fill_fields
from fnets._examples import Dataset
from fnets.fitting._examples import Split
from fnets.fitting._inputs import as_tokenizer, takes_tokenizer
from fnets.fitting._nets import check_arguments, check_classes
from fnets.fitting._run_files import RunFiles
from fnets.fitting._settings import Settings
from fnets.inference import Model, fields_for
from fnets.recipes import EncodedExamples, Recipe
from fnets.runtime import Input, declared, find_kind
from fnets.tasks import TASKS, Task, as_seen

FirstParams = Callable[[], Any]
"""Makes the first parameters. Each call gives new arrays, which a step may overwrite."""


class Start(abc.ABC):
    """The starting point of a run. `prepare` calls the methods in the order below.

    Attributes:
        has_new_head: whether the recipe may solve for the head.
        continued: the trained model whose task, labels and columns the run keeps, if any.
    """

    has_new_head: ClassVar[bool] = True
    continued: Model | None = None

    @abc.abstractmethod
    def task_for(self, data: Dataset, learning: Mapping[str, Any]) -> tuple[Task, Dataset]:
        """The task, and the training examples as it takes them. `learning` has options for the task's `learn`."""

    def adapted(self, recipe: Recipe, data: Dataset, task: Task) -> tuple[Recipe, Task]:
        """The recipe and the task for these examples."""
        seen = as_seen(task, data)
        recipe = recipe.with_net(recipe.adapted(seen, task))
        return recipe, recipe.adapted_task(seen, task)

    @abc.abstractmethod
    def inputs_for(self, recipe: Recipe, split: Split, settings: Settings, files: RunFiles) -> dict[str, Input]:
        """The inputs by name. A run that is resumed goes on with the tokenizer in its checkpoint's `files`."""

    @abc.abstractmethod
    def sized(self, recipe: Recipe, examples: EncodedExamples, seed: int) -> tuple[Recipe, FirstParams]:
        """The recipe with all of its net's fields filled in, and a function that makes the first parameters."""

    @abc.abstractmethod
    def digest(self) -> str:
        """A digest of any weights that the user brought."""


def learn_task(asked: Any, data: Dataset, tokenizer: Any, learning: Mapping[str, Any]) -> tuple[Task, Dataset]:
    """The task that the option `task` stands for, and the training examples as it takes them."""
    task = asked
    if not isinstance(task, Task):
        kind = find_kind(asked or data.task, Task, TASKS, "task")
        options = declared(kind.learn, learning)
        if tokenizer and takes_tokenizer(kind):
            options["tokenizer"] = as_tokenizer(tokenizer)
        task = kind.learn(data, **options)
    return task, task.conform(data, training=True)


def with_sizes(recipe: Recipe, examples: EncodedExamples) -> Recipe:
    """The recipe with a value in each field of its net that is still None."""
    check_classes(recipe.net, examples)
    recipe = recipe.with_net(fill_fields(recipe.net, **fields_for(examples.inputs, examples.task)))
    recipe = recipe.with_net(fill_fields(recipe.net, **recipe.default_fields(examples)))
    check_arguments(recipe.net, examples)
    return recipe
