"""Choosing a net for the examples, and checking that a given net suits them."""

import os
from typing import Any

import jax
import numpy as np

from fnets import models
from fnets._core import (
    ObjectNet,
    call_signature,
    in_mode,
    is_module,
    name_of_net,
)
from fnets._engine import take
from fnets._examples import Dataset, first_with_label, label_counts
from fnets.fitting._inputs import input_kinds
from fnets.recipes import EncodedExamples
from fnets.runtime import describe, find_kind, show
from fnets.tasks import TASKS, Task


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
    class_names = {known.lower(): known for known in models.__all__}
    net_class = getattr(models, class_names[name])
    return net_class()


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
