"""Functions of the state that `Trainer.train` calls now and then."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from fnets._core import draw_counters, is_array, named_leaves
from fnets.runtime import describe
from fnets.training._batches import check_counts
from fnets.training._state import State


@dataclasses.dataclass(frozen=True)
class Hook:
    """A function that `Trainer.train` calls with the `State` at regular intervals, by default after each epoch.

    Attributes:
        function: if it returns True, the run stops. If it returns a state, such as `state.replace(extra=...)`, the run
            goes on with that state's `params`, `extra` and `optimizer_state`.
        steps: the number of steps between two calls.
        epochs: the number of epochs between two calls. Give `steps` or `epochs`, not both.
    """

    function: Callable[[State], object]
    _: KW_ONLY
    steps: int | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, epochs=self.epochs)
        if not callable(self.function):
            raise TypeError(f"A hook must be a function of the state, but got {describe(self.function)}.")
        if self.steps and self.epochs:
            raise ValueError("A hook runs every so many steps, or every so many epochs. Give only one of them.")


def is_due_after_epoch(hook: Hook, epoch: int) -> bool:
    """The epoch counts from 1."""
    if hook.steps is not None:
        return False
    return hook.epochs is None or epoch % hook.epochs == 0


def _changeable_leaves(state: State) -> dict[str, Any]:
    """Calling an NNX module counts its random draws, which is no change that a hook means to make."""
    trees = {"params": state.params, "extra": state.extra}
    counters = set(map(id, draw_counters(trees)))
    return {name: leaf for name, leaf in named_leaves(trees).items() if id(leaf) not in counters}


def call_hook(hook: Hook, state: State) -> State | bool:
    """The state that the hook returned, or else whether it asks to stop."""
    before = _changeable_leaves(state)
    answer = hook.function(state)
    if isinstance(answer, State):
        return answer
    after = _changeable_leaves(state)
    changed = [name for name in before | after if before.get(name) is not after.get(name)]
    if changed:
        raise TypeError(
            f"A hook set '{changed[0]}', but a State is frozen. Return state.replace(params=...) or "
            "state.replace(extra=...) from the hook."
        )
    is_flag = isinstance(answer, bool) or (is_array(answer) and np.asarray(answer).dtype == bool)
    return is_flag and bool(answer)
