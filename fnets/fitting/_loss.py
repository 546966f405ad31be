"""The loss that `fit` gives its `Trainer`."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from fnets import ops
from fnets._core import Ragged, train_module
from fnets.layers import noting_dropout
from fnets.recipes import Penalty
from fnets.tasks import Task, Towers

Loss = Callable[[Any, dict[str, Any], jax.Array], tuple[Any, Any]]
"""Takes the parameters, a batch and a key. Returns the losses and the metrics of each example or token."""


def _weighted(losses: Any, weights: jax.Array) -> Any:
    """Each token's loss has the weight of its example."""
    if isinstance(losses, Ragged):
        return losses * ops.sequence_expand_as(weights, losses)
    return losses * weights


def net_loss(net: Any, task: Task, towers: int, penalty: Penalty | None) -> Loss:
    """The task's loss and metrics for the net in training mode. A penalty adds only to the gradient."""
    net = Towers(net, towers)
    has_warned = False

    def loss(params: Any, batch: dict[str, Any], key: jax.Array) -> tuple[Any, Any]:
        nonlocal has_warned
        targets = batch["targets"]
        with noting_dropout() as drops:
            outputs = train_module(net, params, key, batch["inputs"], *task.training_arguments(targets))
        if drops and not any(drops.values()) and not has_warned:
            has_warned = True
            warnings.warn(
                f"The model trains without dropout: its layer '{next(iter(drops))}' drops nothing. Give the module an "
                "argument 'train', which fit sets, and hand it on to each layer that drops out.",
                stacklevel=1,
            )
        losses = task.loss(outputs, targets)
        if penalty is not None:
            added = penalty(params, losses)
            losses += (added - jax.lax.stop_gradient(added)).astype(losses.dtype)
        if "weights" in batch:
            losses = _weighted(losses, batch["weights"])
        return losses, task.training_metrics(outputs, targets)

    return loss
