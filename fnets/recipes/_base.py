"""The default recipe, which every other one changes in part."""

import copy
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fnets._core import ObjectNet, as_net, hide_static
from fnets._examples import Dataset, forms_of
from fnets.recipes._examples import EncodedExamples, Features
from fnets.runtime import Tokenizer
from fnets.tasks import Task

Penalty = Callable[[Any, Any], Any]

_RECIPES: dict[type, type["Recipe"]] = {}


class Adapters(NamedTuple):
    """How a net is trained under the option `lora`.

    Attributes:
        matrices: patterns for the names of the matrices that get an adapter.
        frozen: patterns for the names of the parameters that are then frozen.
        learning_rate: the default learning rate.
    """

    matrices: tuple[str, ...]
    frozen: tuple[str, ...]
    learning_rate: float


class Recipe:
    """How to build, start and train a net for some examples. `fit` calls the methods in the order below.

    Pass a recipe to `fit` in place of its net. Or write `class MyRecipe(Recipe, net=MyNet)`, and every `MyNet` gets
    `MyRecipe`. A net without a recipe of its own gets this base class, in which no method changes anything.

    Args:
        net: the net. `fit` fills in its fields step by step, so `self.net` has the values that earlier methods gave.

    Attributes:
        shapes_follow_data: whether the examples decide the shapes of the parameters, so that `grow` must be defined.
        joins_columns: whether the net takes all numbers and dates as one array "all_numbers", `[examples, columns, 3]`,
            and several categories as one array "all_categories", `[examples, columns]`, of ids in one table.
        reads_only_texts: whether a column that the reader took for categories or dates is a text to this net.
    """

    shapes_follow_data: ClassVar[bool] = False
    joins_columns: ClassVar[bool] = False
    reads_only_texts: ClassVar[bool] = False

    def __init__(self, net: Any) -> None:
        self.net = as_net(net)

    def __init_subclass__(cls, net: type | None = None) -> None:
        if net is not None:
            _RECIPES[net] = cls

    def with_net(self, net: Any) -> Self:
        """The same recipe for another net."""
        recipe = copy.copy(self)
        recipe.net = net
        return recipe

    def task_for(self, asked: Any) -> Any:
        """The task of a new model, given the option `task` of `fit`. None lets the examples decide."""
        return asked

    def without_head(self) -> Any:
        """For `start_from` with another task: the net, with the fields that belonged to its old task set to None."""
        fields = {name: None for name in ("classes", "per_token") if hasattr(self.net, name)}
        return self.net.clone(**fields)

    def adapted(self, data: Dataset, task: Task) -> Any:
        """The net to train on these examples. Under `start_from`, the trained net's fields are kept instead."""
        return self.net

    def adapted_task(self, data: Dataset, task: Task) -> Task:
        """The task that the model gets, given the `task` that `fit` has learned from the examples."""
        return task

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        """The defaults of the options of `fit`, such as `{"epochs": 3}`."""
        return {}

    def adapters(self) -> Adapters | None:
        """What the option `lora` trains. None if the net cannot have adapters."""
        return None

    def tokenizer(self, data: Dataset, vocab_size: int | None, min_count: int) -> Tokenizer | None:
        """The tokenizer for these texts, or None for the default tokenizer.

        If you call `Tokenizer.learn`, pass it `min_texts=min_count`.
        """
        return None

    def reading_limits(self) -> dict[str, Any]:
        """For a net that reads only so many tokens: the options `max_length`, `reserved` and `cut` of its input."""
        return {}

    def default_fields(self, examples: EncodedExamples) -> dict[str, Any]:
        """Values by name for the net's fields. Only a field that is still None gets its value."""
        return {}

    def initialize(self, shapes: Any, examples: EncodedExamples) -> Any:
        """The first parameters, in a tree like `shapes`. The net's initializers draw any that are left as shapes."""
        if isinstance(self.net, ObjectNet) and self.net.is_built:
            return hide_static(self.net.source)
        return shapes

    def grow(self, params: Any, examples: EncodedExamples) -> Any:
        """For `start_from`: the trained parameters with room for new words and labels. With None, tables are padded."""
        return None

    @property
    def features(self) -> Callable[[Any, Any], Any] | None:
        """A function from the parameters and an input to what the net's head reads. The net's call takes that too."""
        return None

    @property
    def trains_on_features(self) -> bool:
        """Whether only the head is trained, so that the `features` of each example are computed only once."""
        return False

    def solve_head(self, params: Any, features: Features, examples: EncodedExamples) -> dict[str, np.ndarray]:
        """For a head on `features`: better first values for some parameters, by dotted name."""
        return {}

    @property
    def precompute(self) -> Callable[[Any, Any], Any] | None:
        """A function `precompute(params, inputs)` that puts the examples' one input into a form that trains faster.

        Define it as a method. It runs on the host, and may return None to leave the input as it is. The net's call
        must take the new form too, and the form must not depend on any parameter that is trained.
        """
        return None

    def penalty(self, examples: EncodedExamples) -> Penalty | None:
        """A function `penalty(params, losses)` that returns a penalty for each of the task's losses, or None.

        Training adds the penalty's gradient, but the loss that it reports has no penalty.
        """
        return None

    def task_for_training(self, task: Task) -> Task:
        """The task whose loss is minimised. Validation and the model keep the original."""
        return task


def recipe_for(net: Any) -> Recipe:
    """The recipe that was defined for the net's class or for its nearest base class, or else the default recipe."""
    if isinstance(net, Recipe):
        return net
    wrapped = as_net(net)
    source = wrapped.source if isinstance(wrapped, ObjectNet) else net
    own_class = source if isinstance(source, type) else type(source)
    for base in own_class.__mro__:
        if base in _RECIPES:
            return _RECIPES[base](wrapped)
    return Recipe(wrapped)


def expect_one_sequence(data: Dataset, net: str, forms: Collection[str] = ("text", "words", "ids", "vectors")) -> None:
    """Refuse examples that have several inputs, or an input that has none of these forms."""
    form, *others = forms_of(data)
    if others:
        found = f"{len(others) + 1} inputs"
    elif form not in forms:
        found = f"an input of the kind {form!r}"
    else:
        return
    if form == "vectors" and not others:
        remedy = "Use the model TCN"
    elif data.label_form in ("per word", "tokens"):  # Tabular gives no sequences.
        remedy = "Give one input that is a sequence, with --input or inputs=, or write a module of your own"
    else:
        remedy = "Use the model Tabular"
    raise ValueError(f"{net} cannot take these examples, which have {found}. {remedy}.")
