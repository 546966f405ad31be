"""What `fit` asks of a net: that it suits the task, and its parameters' shapes and random values."""

import os
from typing import Any

import jax
import numpy as np

from fnets import models
from fnets._core import (
    COMPILE_FULLY,
    COMPILE_QUICKLY,
    ObjectNet,
    call_signature,
    evaluate_module,
    in_mode,
    is_module,
    jit_quickly,
    name_of_net,
    named_leaves,
    structure,
)
from fnets._engine import count_tokens, take
from fnets._examples import Dataset, first_with_label, label_counts
from fnets.fitting._inputs import input_kinds
from fnets.recipes import EncodedExamples
from fnets.runtime import describe, find_kind, is_ragged, show
from fnets.tasks import TASKS, Task, refuse_probabilities, ungrouped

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
                f"pass fnets.models.Encoder.from_pretrained({show(module, 80)}), and for a language model "
                "LanguageModel.from_pretrained"
            )
        else:
            remedy = "Try fit(fnets.models.CNN(), data), or fnets.Trainer for a loss of your own"
        raise TypeError(
            f"fit takes a net of Linen, NNX or Equinox first and the data second, but got {describe(module)}. {remedy}."
        )


def default_module(data: Dataset, task: Any = None, inputs: Any = None) -> Any:
    """The built-in net that suits the inputs and the task."""
    if not isinstance(task, Task):
        task = find_kind(task or data.task, Task, TASKS, "task")
    name = task.model_for(list(input_kinds(inputs, data, task).values()))
    return {known.lower(): getattr(models, known) for known in models.__all__}[name]()


def check_classes(net: Any, examples: EncodedExamples) -> None:
    labels = examples.task.labels
    classes = getattr(net, "classes", None)
    if isinstance(classes, int) and 0 <= classes < len(labels) and labels[classes] in label_counts(examples.data):
        label, origin = first_with_label(examples.data, [labels[classes]])
        raise ValueError(
            f"The label {show(label)} at {origin} is beyond the model's {classes} classes: the data has "
            f"{len(labels)} labels. Correct it, or leave the field 'classes' None."
        )


def check_arguments(net: Any, examples: EncodedExamples) -> None:
    """Refuse a net that cannot take what the task gives it after its input."""
    task = examples.task
    further = jax.eval_shape(task.training_arguments, take(examples.targets, np.arange(1)))
    if not further:
        return
    _, flags = in_mode(net, train=True)
    try:
        call_signature(net).bind_partial(None, *further, **flags)
    except TypeError:
        raise TypeError(
            f"For the task {task.name!r}, a model takes {1 + len(further)} arguments in training, but "
            f"{name_of_net(net)} does not. Use the model {task.default_model}, or see the "
            f"docstring of {type(task).__name__}."
        ) from None


def check_tables(net: Any, shapes: Any, examples: EncodedExamples) -> None:
    """A net that is built already cannot follow the vocabulary, and its library may clamp an id in silence."""
    if not isinstance(net, ObjectNet) or net.follows_vocab_size:
        return
    most_rows = max((leaf.shape[0] for leaf in jax.tree.leaves(shapes) if leaf.ndim == 2), default=0)
    for name, one in examples.inputs.items():
        if one.size is not None and one.size > most_rows:
            raise ValueError(
                f"The input {show(name)} has {one.size:,} ids, but no table of {name_of_net(net)} has more than "
                f"{most_rows:,} rows. Pass its class or a function that builds it from 'vocab_size', or pass "
                f"vocab_size={most_rows}."
            )


def _strongly_typed(x: jax.Array) -> jax.Array:
    """What starts as a Python number has a weak type. An update takes that away, so the step would compile twice."""
    if jax.typeof(x).weak_type:
        return x.astype(x.dtype)
    return x


class Initializer:
    """A net's `init`, traced once on the three shortest training examples. Only `draw` compiles."""

    def __init__(self, net: Any, task: Task, examples: EncodedExamples) -> None:
        self._net = net
        self._task = task
        lengths = count_tokens(examples.batch["inputs"], examples.rows)
        shortest = take(examples.batch, examples.rows[np.argsort(lengths, kind="stable")[:3]])
        self._batch = {"inputs": ungrouped(shortest["inputs"], examples.towers), "targets": shortest["targets"]}
        self._init = jax.jit(self._checked_params)

    def _arguments(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        return batch["inputs"], *self._task.training_arguments(batch["targets"])

    def _checked_params(self, key: jax.Array, batch: dict[str, Any]) -> Any:
        net, flags = in_mode(self._net, train=False)
        arguments = self._arguments(batch)
        variables = net.init({"params": key, "dropout": key}, *arguments, **flags)
        other_collections = sorted(set(variables) - {"params", "intermediates", "perturbations"})
        if other_collections:
            raise ValueError(
                f"The model keeps state in {other_collections}, but fit trains pure functions of 'params', in which no "
                "example depends on its batch. Use layers.LayerNorm in place of batch normalisation, and freeze "
                "constants."
            )
        if not jax.tree.leaves(variables.get("params")):
            raise ValueError("The model has no parameters, so there is nothing to train. Add a layer.")

        def outputs() -> Any:
            result = evaluate_module(self._net, variables["params"], *arguments)
            self._task.check_outputs(result, len(jax.tree.leaves(batch, is_leaf=is_ragged)[0]))
            return result

        refuse_probabilities(self._task, outputs)
        return variables["params"]

    def shapes(self) -> Any:
        """The parameters' shapes, after checking the net's outputs."""
        return self._init.eval_shape(jax.eval_shape(jax.random.key, 0), self._batch)

    def runs_on(self, params: Any) -> bool:
        def outputs(params: Any, batch: dict[str, Any]) -> Any:
            return evaluate_module(self._net, params, *self._arguments(batch))

        try:
            jax.eval_shape(outputs, params, self._batch)
        except Exception:  # The comparison of shapes then names the parameter at fault.
            return False
        return True

    def draw(self, params: Any, seed: int) -> Any:
        """The parameters with random values for those that are still shapes. Only those are drawn."""
        leaves = named_leaves(params)
        names = [name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]
        if not names:
            return params

        def draw(key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
            drawn = named_leaves(self._init(key, batch))
            return {name: _strongly_typed(drawn[name]) for name in names}

        are_few = sum(leaves[name].size for name in names) < _VALUES_WORTH_OPTIMISING
        options = COMPILE_QUICKLY if are_few else COMPILE_FULLY
        leaves |= jit_quickly(draw, options)(jax.random.key(seed), self._batch)
        return structure(params).unflatten(leaves.values())
