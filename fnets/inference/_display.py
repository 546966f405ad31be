"""How a notebook shows a model."""

import collections
from typing import Any

import numpy as np

from fnets._core import is_module, name_of_net, named_leaves
from fnets._views import block, html_table, shortened, tag


def model_html(model: Any, *, names_inputs: bool) -> str:
    """A table of its layers, and a line of facts."""
    layers: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in named_leaves(model.backend.weights.tree["params"]).items():
        layer, _, own = name.rpartition(".")
        layers[layer or own][own] = array
    sizes = {layer: sum(map(np.size, own.values())) for layer, own in layers.items()}
    rows = [
        [layer, ", ".join(f"{name}{list(np.shape(x))}" for name, x in own.items()), f"{sizes[layer]:,}"]
        for layer, own in layers.items()
    ]
    facts = f"Task: {model.task}."
    if model.labels:
        facts += f" Labels: {shortened(', '.join(model.labels))}."
    if names_inputs:
        facts += " Inputs: " + ", ".join(f"{name} ({one.name})" for name, one in model.inputs.items()) + "."
    if model.best_epoch and (accuracy := model.history[model.best_epoch - 1].get("valid_accuracy")) is not None:
        facts += f" Validation accuracy: {accuracy:.1%}, at epoch {model.best_epoch}."
    name = name_of_net(model.module) if is_module(model.module) else "Model"
    title = f"{name}: {sum(sizes.values()):,} parameters"
    return block(title, html_table(["layer", "arrays", "parameters"], rows, left=(0, 1)), tag("p", facts))
