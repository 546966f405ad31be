"""What a `Trainer` was given: a loss with the arguments that it declares, an optimizer, and options."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import is_float, jit_quickly, named_leaves, show_static, structure, with_new_draws, without_dropout
from fnets._engine import Objective
from fnets.runtime import describe, show_all
from fnets.training._schedule import Scheduled

_KEY_NAMES = ("key", "rng", "rngs", "dropout_key")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

AfterStep = Callable[[Any, Any, Any], Any]
"""From the extra state, the new parameters and the means of the aux, to the new extra state."""


def is_optimizer(x: object) -> bool:
    return hasattr(x, "init") and hasattr(x, "update")


class DeclaredArguments:
    """Which of `key`, `step` and `extra` a loss takes after the parameters and the batch.

    Attributes:
        names: which of "step" and "extra" the loss takes. They are passed by name.
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        parameters = [x for x in inspect.signature(loss).parameters.values() if x.kind not in _VARIADIC]
        already_given = getattr(loss, "keywords", {})  # By functools.partial.
        further = {x.name: x for x in parameters[2:] if x.name not in already_given}
        third = next(iter(further.values()), None)
        self._key = further.get("key")
        self._is_key_third = False
        if third is not None and third.kind in _POSITIONAL and third.name not in ("step", "extra"):
            self._is_key_third = third.default is third.empty or third.name in _KEY_NAMES
        if self._is_key_third:
            self._key = third
        self.names = [name for name in ("step", "extra") if name in further]

    def call(self, loss: Callable[..., Any], params: Any, batch: Any, given: dict[str, Any], *, training: bool) -> Any:
        """In validation, a loss whose key has a default gets no key."""
        named = {name: given[name] for name in self.names}
        key_is_required = self._key is not None and self._key.default is self._key.empty
        if self._key is None or not (training or key_is_required):
            return loss(params, batch, **named)
        if self._is_key_third:
            return loss(params, batch, given["key"], **named)
        return loss(params, batch, key=given["key"], **named)


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The arguments of `Trainer`, checked."""

    objective: Objective
    declared: DeclaredArguments
    optimizer: Any
    after_step: AfterStep | None
    accumulate: int
    sparse: bool | None
    places: list[Any]
    may_use_fewer_places: bool
    checks_independence: bool

    def objective_at(self, step: Any, extra: Any, *, training: bool = True) -> Objective:
        """The loss as a function of the parameters, the batch and a key."""

        def loss(params: Any, batch: Any, key: jax.Array) -> Any:
            params = show_static(params)
            own_extra = with_new_draws(show_static(extra), key)
            if not training:
                params, own_extra = without_dropout((params, own_extra))
            given = {"key": key, "step": step, "extra": own_extra}
            return self.declared.call(self.objective.loss, params, batch, given, training=training)

        return dataclasses.replace(self.objective, loss=loss)

    def next_extra(self, extra: Any, params: Any, means: Any) -> Any:
        """Under a trace: what `after_step` returns, after checking that it can take the place of `extra`."""
        if self.after_step is None:
            return extra
        result = self.after_step(show_static(extra), show_static(params), means)
        return _shaped_like(extra, result)

    @property
    def schedule(self) -> np.ndarray | None:
        if isinstance(self.optimizer, Scheduled):
            return self.optimizer.numbers
        return None

    def optimizer_with(self, schedule: Any) -> Any:
        if isinstance(self.optimizer, Scheduled):
            return self.optimizer.with_numbers(schedule)
        return self.optimizer

    def optimized_part(self, params: Any) -> Any:
        """The tree that the optimizer sees, with None for whatever is frozen or no float."""
        if not self.objective.trainable(params):
            raise ValueError("frozen leaves no parameter to train. Freeze fewer.")
        names = set(self.objective.unfrozen(params))
        leaves = [leaf if name in names else None for name, leaf in named_leaves(params).items()]
        return structure(params).unflatten(leaves)

    def _init_optimizer(self, schedule: Any, params: Any) -> Any:
        return self.optimizer_with(schedule).init(params)

    def new_optimizer_state(self, params: Any) -> Any:
        return jit_quickly(self._init_optimizer)(self.schedule, self.optimized_part(params))

    def optimizer_state_shapes(self, params: Any) -> Any:
        return jax.eval_shape(self._init_optimizer, self.schedule, self.optimized_part(params))

    def check_optimizer_state(self, params: Any, optimizer_state: Any) -> None:
        """Refuse an optimizer state that belongs to another optimizer or to other parameters."""
        if _layout(optimizer_state) != _layout(self.optimizer_state_shapes(params)):
            raise ValueError(
                "The state's optimizer_state is that of another optimizer, or is for other parameters or other frozen "
                "ones. To go on with a new one, pass state.replace(optimizer_state=None)."
            )


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    """A tree's structure and the shapes of its leaves."""
    return structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _shaped_like(extra: Any, result: Any) -> Any:
    """The arrays of `result` in the tree of `extra`."""
    old = named_leaves(extra, "extra")
    shown = named_leaves(show_static(extra), "extra")
    new = named_leaves(result, "extra")
    if list(new) != list(shown):
        raise TypeError(
            f"after_step must return the extra state, with the leaves {show_all(list(shown), 5) or 'that it had'}, but "
            f"returned {show_all(list(new), 5) or 'none'}. Give trainer.init(params, extra=...) all that it updates."
        )
    arrays = []
    for name, before in old.items():
        after = jnp.asarray(new[name])
        would_truncate = is_float(after) and not is_float(before)
        if jax.typeof(after).weak_type and not would_truncate:
            after = after.astype(before.dtype)
        if after.shape != before.shape or after.dtype != before.dtype:
            raise TypeError(
                f"after_step got {describe(before)} as '{name}', but returned {describe(after)}. Start the extra "
                "state with the shape and the dtype that it keeps."
            )
        arrays.append(after)
    return structure(extra).unflatten(arrays)
