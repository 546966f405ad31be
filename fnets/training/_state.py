"""What training carries from step to step, as a value."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp

from fnets.runtime import suggest

_ARRAY_FIELDS = ("params", "extra", "optimizer_state", "step", "seed")


class StepResult:
    """The loss and the aux of one step, which were computed before its update.

    Attributes:
        loss: the mean of the loss's entries.
    """

    def __init__(self, loss: float, read_aux: Callable[[], Any]) -> None:
        self.loss = loss
        self._read_aux = read_aux

    @functools.cached_property
    def aux(self) -> Any:
        """With `has_aux`, the loss function's second result, on the host and in the order of the batch."""
        return self._read_aux()

    def __getstate__(self) -> dict[str, Any]:
        return {"loss": self.loss, "aux": self.aux}

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss:.6g})"


@dataclasses.dataclass(frozen=True)
class Place:
    """Where training stands in its data, so that the next call of `train` goes on from there.

    Attributes:
        passes: the finished passes over the data.
        updates: the updates made in the current pass.
        checksum: the checksum of that pass's first batch. Data with another checksum is read from its start.
        epoch_updates: the updates made in an epoch that a hook stopped.
        epoch_totals: for the loss and each metric of that epoch, its name, its sum and its count.
    """

    passes: int = 0
    updates: int = 0
    checksum: int = 0
    epoch_updates: int = 0
    epoch_totals: tuple[tuple[str, float, float], ...] = ()


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State:
    """The parameters and everything else that a `Trainer` carries from step to step. `Trainer.init` makes the first.

    A state is a frozen pytree, which can be mapped and pickled. Its leaves are the leaves of `params`, `extra` and
    `optimizer_state`, and then `step` and `seed`. No array has a device axis.

    Attributes:
        params: the parameters, in the tree that `init` was given.
        extra: state that is checkpointed but never trained, which the trainer's `after_step` updates.
        optimizer_state: the optimizer's state, or None before the first step.
        step: the number of updates so far.
        seed: the seed that, together with `step`, fixes the order of the examples and each random key.
        history: a dict for each finished epoch, with `loss`, `seconds`, the means of `aux` and any `valid_` scores.
        best_epoch: the epoch, from 1, that validation chose. None if the parameters are simply the last.
        resumed_from: the step of the checkpoint that the last `train` began at, if any.
        result: the `StepResult` of the last step, if any.
        place: where the last `train` stopped in its data.
        chain: a random name for the checkpointed run that this state comes from, by which its folder recognises it.
    """

    params: Any
    extra: Any = None
    optimizer_state: Any = None
    step: int = 0
    seed: int = 0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    resumed_from: int | None = None
    result: StepResult | None = None
    place: Place = dataclasses.field(default_factory=Place)
    chain: str | None = None

    def replace(self, **changes: Any) -> Self:
        """A new state with other values for some attributes, as in `state.replace(params=...)`.

        The arrays that you pass are copied, so a step on the new state does not overwrite them.
        """
        unknown = sorted(changes.keys() - vars(self).keys())
        if unknown:
            raise TypeError(f"A State has no attribute {unknown[0]!r}. {suggest(unknown[0], vars(self))}")
        for name in changes.keys() & set(_ARRAY_FIELDS):
            changes[name] = jax.tree.map(_copied, changes[name])
        return dataclasses.replace(self, **changes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], "_Past"]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _ARRAY_FIELDS]
        return children, _Past(self)

    @classmethod
    def tree_unflatten(cls, past: "_Past", children: Iterable[Any]) -> Self:
        return cls(**dict(zip(_ARRAY_FIELDS, children, strict=True)), **past.fields)

    def __repr__(self) -> str:
        return f"State(step={self.step}, epochs={len(self.history)})"


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jnp.copy(leaf)
    return leaf


class _Past:
    """The part of a state that is no array. Runs that differ only in their timing have equal pasts."""

    def __init__(self, state: State) -> None:
        self.fields = {name: value for name, value in vars(state).items() if name not in (*_ARRAY_FIELDS, "result")}
        scores = [record | {"seconds": None} for record in state.history]
        self._key = (json.dumps(scores, default=str), state.best_epoch, state.place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Past) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)
