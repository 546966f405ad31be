"""How a notebook shows a model."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._core import is_module, name_of_net, named_leaves
from fnets._views import block, html_table, shortened, tag

_LABELS_SHOWN = 10


def _labels(labels: Sequence[str]) -> str:
    names = ", ".join(shortened(label, 50) for label in labels[:_LABELS_SHOWN])
    if len(labels) > _LABELS_SHOWN:
        return f"The first {_LABELS_SHOWN} of {len(labels):,} labels: {names}."
    return f"Labels: {names}."


def _facts(model: Any, names_inputs: bool) -> str:
    facts = [f"Task: {model.task}."]
    if model.labels:
        facts.append(_labels(model.labels))
    if names_inputs:
        inputs = ", ".join(f"{name} ({kind.name})" for name, kind in model.inputs.items())
        facts.append(f"Inputs: {inputs}.")
    if model.best_epoch:
        accuracy = model.history[model.best_epoch - 1].get("valid_accuracy")
        if accuracy is not None:
            facts.append(f"Validation accuracy: {accuracy:.1%}, at epoch {model.best_epoch}.")
    return " ".join(facts)


def model_html(model: Any, *, names_inputs: bool) -> str:
    """A table of the model's layers, and a line of facts."""
    shapes: dict[str, list[str]] = collections.defaultdict(list)
    sizes = collections.Counter[str]()
    for path, array in named_leaves(model.backend.weights.tree["params"]).items():
        layer, _, name = path.rpartition(".")
        layer = layer or name
        shapes[layer].append(f"{name}{list(np.shape(array))}")
        sizes[layer] += np.size(array)
    rows = [[layer, ", ".join(shapes[layer]), f"{size:,}"] for layer, size in sizes.items()]
    table = html_table(["layer", "arrays", "parameters"], rows, left=(0, 1))
    net = name_of_net(model.module) if is_module(model.module) else "Model"
    return block(f"{net}: {sizes.total():,} parameters", table, tag("p", _facts(model, names_inputs)))
