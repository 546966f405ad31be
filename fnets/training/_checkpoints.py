"""Saving a run's whole state in a folder, and knowing it again. docs/format.md specifies the files.

A run's identity is what must agree for it to resume, and among its processes. Nothing in it may depend on the number of
devices, or on the versions of JAX and its neighbours.
"""

import contextlib
import dataclasses
import json
import re
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from fnets._core import (
    CHECKPOINT_VERSION,
    Contents,
    DamagedFile,
    Nesting,
    PathLike,
    Weights,
    check_writable,
    from_known_keys,
    jit_quickly,
    pack_arrays,
    read_checkpoint,
    rebuild,
    unpack_arrays,
    write_archive,
)
from fnets._engine import ask_optimizer, from_process, in_any_process
from fnets.training._step import Carry, Recipe

_NAME = re.compile(r"step-(\d+)\.checkpoint")
_UNSHOWN = {  # Keys of the identity whose values would tell a user nothing, and what messages call them.
    "data": "the training data",
    "validation": "the validation data",
    "tokenizer": "the tokenizer",
    "start": "the starting weights",
    "optimizer": "the optimizer or its learning rate",
    "rates": "the optimizer or its learning rate",
}
# What may change when a run that met a NaN resumes.
_REMEDIES = ("settings.learning_rate", "settings.schedule", "settings.warmup", "settings.clip", "optimizer", "rates")
_TRIAL_GRADIENTS = (1, -3, 0.1, 2, 1, 1)


@dataclasses.dataclass
class Position:
    """How far a run has come, apart from its arrays."""

    epoch: int = 0
    batch: int = 0
    totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # This epoch's sums and their counts.
    seconds: float = 0.0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # The latest of equals.
    best_merit: list[float] | None = None
    improved_epoch: int = 0  # The earliest of equals, from which patience counts.
    shapes: Any = None  # The same shapes add numbers up in the same order, so a resumed run matches to the bit.


def behaviour_of(recipe: Recipe, params: Any) -> list[float]:
    """An optimizer is code, so it is known by what it does: the sizes of its first steps on small parameters."""
    start = jax.tree.map(lambda x: np.full([min(size, 2) for size in x.shape], 0.5, np.float32), params)

    def sizes(start: Any, schedule: Any) -> jax.Array:
        optimizer = recipe.optimizer_with(schedule)

        def step(state: Any, scale: Any) -> tuple[Any, Any]:
            updates, state = ask_optimizer(optimizer, jax.tree.map(lambda x: x * scale, start), state, start, scale)
            return state, sum(abs(update).sum() for update in jax.tree.leaves(updates))

        return jax.lax.scan(step, optimizer.init(start), np.array(_TRIAL_GRADIENTS, np.float32))[1]

    return jit_quickly(sizes)(start, recipe.schedule).tolist()


def _differ(key: str, old: Any, new: Any) -> bool:
    if key in ("optimizer", "rates"):
        return len(old) != len(new) or not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True)
    return old != new


def _first_difference(then: dict[str, Any], now: dict[str, Any], ignored: Collection[str] = ()) -> str | None:
    """A key that either lacks is no difference: the two may come from different versions of fnets."""
    for key, old in then.items():
        if key in now and key not in ignored and _differ(key, old, now[key]):
            if key in _UNSHOWN:
                return f"{_UNSHOWN[key]} differs"
            group, _, name = key.partition(".")
            thing = name or key if group != "module" else f"the model's {name}" if name else "the model"
            return f"{thing} was {old!r}, and is now {now[key]!r}"
    return None


def check_processes_agree(identity: dict[str, Any]) -> None:
    difference = _first_difference(json.loads(from_process(0, json.dumps(identity).encode())), identity)
    if in_any_process(difference is not None):
        found = f"Against process 0, {difference}" if difference else "Another process differs from process 0"
        raise ValueError(f"{found}. Give every process the same data, model and settings.")


def _lock(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Hold the folder. The system frees its own lock however the process ends.

    Where a file system has no locks, a file names the owner. It is taken over if that process has died on this machine.
    """
    import filelock  # Most runs do without it.

    is_held = f"Another run is using the checkpoints in '{folder}'. Wait for it, or choose another folder."
    try:
        return filelock.FileLock(folder / "lock", blocking=False, fallback_to_soft=False).acquire()
    except filelock.Timeout:
        raise OSError(is_held) from None
    except OSError:
        marker = filelock.SoftFileLock(folder / "owner", blocking=False)
    try:
        return marker.acquire()
    except filelock.Timeout:
        raise OSError(f"{is_held} If that run has died on another machine, delete '{marker.lock_file}'.") from None


def _groups(carry: Carry, best: Any) -> dict[str, Any]:
    optimizer = {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(carry.optimizer))}
    return {"params": carry.params, "optimizer": optimizer, "best": best}


class Checkpoints:
    """The folder of one run, which no other run can use while this is open in a `with` block.

    `Trainer.train` opens one for a path. Open your own to keep more than the trainer's state with each checkpoint. Of
    several processes, the first alone reads and writes the folder, and tells the others.

    Args:
        seconds: the time between checkpoints within an epoch.

    Attributes:
        identity: what defines the run that is being resumed; empty if there is none.
        files: bytes by name, which each checkpoint keeps. At first, those of the run that is being resumed.
    """

    def __init__(self, folder: PathLike, *, seconds: float = 60.0) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise ValueError(f"checkpoint_seconds must be a number of at least 0, but got {seconds!r}.")
        self.folder, self._seconds, self._stack = Path(folder), seconds, contextlib.ExitStack()
        self.identity: dict[str, Any] = {}
        self.files: dict[str, bytes] = {}
        self._found: Contents | None = None
        self._last_good: Path | None = None
        self._depth, self._saved_at = 0, time.monotonic()

    def __enter__(self) -> Self:
        if not self._depth:
            with contextlib.ExitStack() as stack:
                if jax.process_index() == 0:
                    self._hold_folder(stack)
                self._read_newest()
                self._stack = stack.pop_all()
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stack.close()

    def _hold_folder(self, stack: contextlib.ExitStack) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(
                f"Cannot make the folder '{self.folder}' for checkpoints: {error.strerror}. Choose another."
            ) from None
        check_writable(self.folder / "lock")
        stack.enter_context(_lock(self.folder))
        for draft in self.folder.glob(".step-*.partial"):  # Left by a run that was killed as it wrote.
            draft.unlink()

    def _paths(self) -> list[Path]:
        steps = {path: int(match[1]) for path in self.folder.iterdir() if (match := _NAME.fullmatch(path.name))}
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _read_newest(self) -> None:
        paths = self._paths() if jax.process_index() == 0 else []
        for path, older in zip(paths, [*paths[1:], None], strict=False):
            try:
                self._found = read_checkpoint(path)
                self._last_good = path
                break
            except DamagedFile:
                if older is None:
                    raise ValueError(
                        f"Every checkpoint in '{self.folder}' is damaged. Empty it to start again."
                    ) from None
                warnings.warn(f"The checkpoint '{path}' is damaged. Falling back on '{older.name}'.", stacklevel=4)
        if jax.process_count() > 1:
            data = from_process(0, self._last_good.read_bytes() if self._last_good else b"")
            self._found = read_checkpoint(data) if data else None
        if self._found:
            manifest, parts, _ = self._found
            self.identity = manifest["identity"]
            self.files |= {name: data for name, data in parts.items() if not name.endswith(".safetensors")}

    def _has_best_epoch(self) -> bool:
        return self._found is not None and bool(self._found.manifest["position"]["best_epoch"])

    def _stored_params(self) -> Any:
        """Those of the run that is being resumed, in plain containers, or None."""
        if self._found is None:
            return None
        return rebuild(self._found.manifest["params_tree"], unpack_arrays(self._found.parts["params.safetensors"]))

    def _refuse(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoints in '{self.folder}' are of another run: {difference}. Repeat that run's settings to "
            "resume it, or choose another folder."
        )

    def _check(self, identity: dict[str, Any]) -> None:
        """Refuse the checkpoints if they are of a run with another identity."""
        if self._found is None:
            return
        may_differ = _REMEDIES if self._found.manifest["halted"] else ()
        if difference := _first_difference(self.identity, identity, may_differ):
            raise self._refuse(difference)

    def _restore(self, identity: dict[str, Any], like: Carry) -> tuple[Carry, Any, Position] | None:
        """Say which run this is. Gives the newest state, the best parameters and the position, if there are any."""
        self._check(identity)
        self.identity = identity
        if self._found is None:
            return None
        manifest, parts, _ = self._found
        self._found = None
        position, trees = from_known_keys(Position, manifest["position"]), {}
        for group, tree in _groups(like, like.params if position.best_epoch else None).items():
            wanted, arrays = Weights(tree), unpack_arrays(parts[f"{group}.safetensors"])
            for name in sorted(set(arrays) | set(wanted.arrays)):
                then, now = (list(side[name].shape) if name in side else "absent" for side in (arrays, wanted.arrays))
                if then != now:
                    raise self._refuse(f"the array '{name}' of its {group} was {then}, and is now {now}")
            trees[group] = wanted.tree_of(arrays[name] for name in wanted.arrays)
        leaves = (trees["optimizer"][str(number)] for number in range(len(trees["optimizer"])))
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)
        return (
            like._replace(params=trees["params"], optimizer=optimizer, step=np.int32(manifest["step"])),
            trees["best"],
            position,
        )

    def _is_due(self) -> bool:
        return jax.process_index() == 0 and time.monotonic() - self._saved_at >= self._seconds

    def _save(self, carry: Carry, best: Any, position: Position, *, halted: bool) -> None:
        """Write a checkpoint, and only then remove all but it and the one before."""
        if jax.process_index() != 0:
            return
        path = self.folder / f"step-{int(carry.step):09}.checkpoint"
        manifest = {
            "step": int(carry.step),
            "halted": halted,
            "identity": self.identity,
            "position": dataclasses.asdict(position),
            "params_tree": Nesting(carry.params, "params").outline,
        }
        parts = {
            f"{group}.safetensors": pack_arrays(Weights(tree).arrays) for group, tree in _groups(carry, best).items()
        }
        try:
            write_archive(path, "checkpoint", CHECKPOINT_VERSION, manifest, self.files | parts)
        except OSError as error:
            if self._last_good is None:
                raise
            raise OSError(f"{error} '{self._last_good.name}' is whole, and the same command resumes from it.") from None
        if path != self._last_good:
            for stale in set(self._paths()) - {path, self._last_good}:
                stale.unlink()
        self._last_good, self._saved_at = path, time.monotonic()
