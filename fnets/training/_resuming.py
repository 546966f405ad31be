"""The checkpoints of one call of `Trainer.train`: recognising them, resuming from them, and writing the next.

A folder holds a chain of calls, each of which is known by the step that it started at. It keeps the last checkpoint of
every call, so that a script which is run again gets from each call what it got the first time.
"""

import dataclasses
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fnets._core import Nesting, Weights, filled_like, named_leaves, shape_difference, with_leaves
from fnets._engine import Traits
from fnets.runtime import Contents, from_known_keys, pack_arrays, unpack_arrays
from fnets.training._behaviour import Measurement, OptimizerTrial, first_deviation, measure_loss, measure_weights
from fnets.training._carry import Carry, carry_of
from fnets.training._checkpoints import Checkpoints
from fnets.training._feeds import Selection
from fnets.training._identity import from_first_process
from fnets.training._options import StepOptions
from fnets.training._state import State


@dataclasses.dataclass
class Position:
    """How far a call has come, apart from its arrays."""

    epoch: int = 0
    batch: int = 0
    totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # This epoch's sums and their counts.
    seconds: float = 0.0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # On a tie, the later epoch.
    best_merit: list[float] | None = None
    improved_epoch: int = 0  # On a tie, the earlier epoch. Patience counts from it.
    is_stopped: bool = False  # By a hook.
    stream_checksum: int | None = None
    validation_checksum: int | None = None
    shapes: Any = None  # The same shapes add numbers up in the same order, so a resumed run matches to the bit.


class Snapshot(NamedTuple):
    """All that a checkpoint restores."""

    step: int
    carry: Carry
    best: Carry | None  # The parameters and the extra state of the best epoch.
    position: Position


def _array_groups(carry: Carry, best: Carry | None) -> dict[str, Any]:
    """The trees of a checkpoint, by the names of their files."""
    if best is None:
        best = Carry(None, None, None)
    return {
        "params": carry.params,
        "extra": carry.extra,
        "optimizer": {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(carry.optimizer))},
        "best": best.params,
        "best_extra": best.extra,
    }


def _is_call_from(step: int, start: int | None, end: int) -> bool:
    """Whether the stored call from `start` to `end` began at this step. `start` is None if it was not recorded."""
    if start is None:
        return step < max(end, 1)
    return step == start


class CallCheckpoints:
    """The checkpoints of the call that starts from `state`.

    Attributes:
        chain: the name that all calls in the folder share.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        options: StepOptions,
        state: State,
        identity: dict[str, Any],
        *,
        keeps_frozen: bool,
    ) -> None:
        self._keeps_frozen = keeps_frozen
        self._checkpoints = checkpoints
        self._folder = checkpoints.storage
        self._options = options
        self._identity = identity
        self._start_step = int(state.step)
        self.chain = state.chain
        self._earlier_calls: list[Any] = []
        self._has_later_calls = False
        self._behaviour: dict[str, Measurement] = {}
        self._saved_at = time.monotonic()
        carry = carry_of(state)
        self._optimizer_trial = OptimizerTrial(options, carry.params)
        self._start_weights = measure_weights(carry)

    @property
    def path(self) -> Path:
        return self._folder.path

    def _find(self) -> Contents | None:
        """This call's newest checkpoint. None if the call is new, and may go into the folder."""
        if self._folder.newest is None:  # An earlier call may have taken it.
            self._folder.read_newest()
        newest = self._folder.newest
        self._folder.newest = None
        if newest is None:
            self.chain = self.chain or secrets.token_hex(8)
            if jax.process_count() > 1:
                self.chain = from_first_process(self.chain)
            return None
        manifest = newest.manifest
        is_from_this_chain = self.chain == manifest["chain"]
        self.chain = manifest["chain"]
        self._earlier_calls = manifest["earlier_calls"]
        for start, end in self._earlier_calls:
            if _is_call_from(self._start_step, start, end):
                self._has_later_calls = True
                return self._folder.read(end)
        if _is_call_from(self._start_step, manifest["start_step"], manifest["step"]):
            return newest
        if not is_from_this_chain or self._start_step < manifest["step"]:
            raise self._folder.refusal(
                f"this state is at step {self._start_step}, where no call of train in that run began, and it does not "
                "come from that run's last call"
            )
        self._earlier_calls.append([manifest["start_step"], manifest["step"]])
        return None

    def restore(self, carry: Carry, epochs: range) -> Snapshot | None:
        """This call's newest checkpoint, after checking its settings, its starting weights and its optimizer."""
        stored = self._find()
        if stored is None:
            self._behaviour = {"start": self._start_weights, "optimizer": self._optimizer_trial.covering(0)}
            return None
        position = from_known_keys(Position, stored.manifest["position"])
        identity = dict(self._identity)
        if position.epoch == epochs.start:  # Nothing was validated yet, so those examples may still be mended.
            del identity["validation"]
        self._folder.check_identity(stored, identity)
        begun = position.epoch
        if position.batch:
            begun += 1
        if begun > epochs.stop:
            raise self._folder.refusal(f"epochs was {begun - epochs.start} or more, and is now {len(epochs)}")
        self._behaviour = stored.manifest["behaviour"]
        self._check_optimizer(may_differ=stored.manifest["halted"])
        snapshot = self._read_arrays(stored, carry, position)
        if "start" in self._behaviour:
            name = first_deviation(self._behaviour["start"], self._start_weights)
            if name is not None:
                raise self._folder.refusal(f"the starting weights differ, first in '{name}'")
        return snapshot

    def _check_optimizer(self, *, may_differ: bool) -> None:
        then = self._behaviour["optimizer"]
        now = self._optimizer_trial.measure(then["steps"])
        if not may_differ and first_deviation(then, now, each=True) is not None:
            raise self._folder.refusal("the optimizer or its learning rate differs")
        self._behaviour["optimizer"] = now

    def _stored_part(self, carry: Carry, *, keeps_frozen: bool) -> Carry:
        if keeps_frozen:
            return carry
        return carry._replace(params=self._options.optimized_part(carry.params))

    def _read_arrays(self, stored: Contents, carry: Carry, position: Position) -> Snapshot:
        """Any parameter that the checkpoint leaves out is taken from `carry`."""
        optimizer_shapes = self._options.optimizer_state_shapes(carry.params)
        has_frozen = stored.manifest.get("has_frozen", True)
        like = self._stored_part(carry, keeps_frozen=has_frozen)._replace(optimizer=optimizer_shapes)
        like_best = like if position.best_epoch else None
        trees = {}
        for group, tree in _array_groups(like, like_best).items():
            arrays = unpack_arrays(stored.parts[f"{group}.safetensors"])
            difference = shape_difference(arrays, tree)
            if difference is not None:
                name, then, now = difference
                raise self._folder.refusal(f"the array '{name}' of its {group} was {then}, and is now {now}")
            trees[group] = filled_like(tree, arrays)
        params = with_leaves(carry.params, named_leaves(trees["params"]))
        leaves = (trees["optimizer"][str(number)] for number in range(len(trees["optimizer"])))
        optimizer = jax.tree.unflatten(jax.tree.structure(optimizer_shapes), leaves)
        best = None
        if position.best_epoch:
            best_params = with_leaves(carry.params, named_leaves(trees["best"]))
            best = Carry(best_params, trees["best_extra"], None)
        return Snapshot(stored.manifest["step"], Carry(params, trees["extra"], optimizer), best, position)

    def check_checksum(self, what: str, stored: int | None, read: Callable[[], int | None]) -> None:
        """Refuse a stream that gave other batches than it gives now."""
        if stored is not None and stored != read():
            raise self._folder.refusal(f"the {what} data differs, or its stream does not repeat itself")

    def note_loss(self, carry: Carry, first: Selection, traits: Traits) -> None:
        """Record what the loss computes at the call's start, unless this extra run would have side effects."""
        if not traits.has_side_effects:
            self._behaviour["loss"] = measure_loss(self._options, carry, first, traits)

    def check_loss(self, carry: Carry, first: Selection, traits: Traits) -> None:
        if "loss" not in self._behaviour or traits.has_side_effects:
            return
        then = self._behaviour["loss"]
        now = measure_loss(self._options, carry, first, traits)
        name = first_deviation(then, now) or first_deviation(now, then)
        if name is not None and name.startswith("after_step"):
            raise self._folder.refusal("after_step differs")
        if name is not None:
            raise self._folder.refusal("the loss, or the net inside it, computes something else")

    def check_may_step(self) -> None:
        if self._has_later_calls:
            raise self._folder.refusal(
                "this call of train ended sooner there, by its epochs or by a hook, and later calls went on from it"
            )

    def is_due(self) -> bool:
        return jax.process_index() == 0 and time.monotonic() - self._saved_at >= self._checkpoints.seconds

    def save(self, snapshot: Snapshot, *, halted: bool) -> None:
        if jax.process_index() != 0 or snapshot.step == self._start_step or self._has_later_calls:
            return
        self._behaviour["optimizer"] = self._optimizer_trial.covering(snapshot.step, self._behaviour["optimizer"])
        carry = self._stored_part(snapshot.carry, keeps_frozen=self._keeps_frozen)
        best = None
        if snapshot.best is not None:
            best = self._stored_part(snapshot.best, keeps_frozen=self._keeps_frozen)
        manifest = {
            "step": snapshot.step,
            "start_step": self._start_step,
            "earlier_calls": self._earlier_calls,
            "chain": self.chain,
            "halted": halted,
            "identity": self._identity,
            "behaviour": self._behaviour,
            "position": dataclasses.asdict(snapshot.position),
            "params_tree": Nesting(carry.params, "params").outline,
            "has_frozen": self._keeps_frozen,
        }
        parts = dict(self._checkpoints.files)
        for group, tree in _array_groups(carry, best).items():
            parts[f"{group}.safetensors"] = pack_arrays(Weights(tree).arrays)
        self._folder.write(manifest, parts)
        self._saved_at = time.monotonic()
