"""Saving a run's whole state in a folder, and finding it again. docs/format.md specifies the files."""

import contextlib
import dataclasses
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from fnets._artifacts._archive import (
    CHECKPOINT_VERSION,
    DamagedFile,
    from_known_keys,
    pack_arrays,
    read_archive,
    unpack_arrays,
    write_archive,
)
from fnets._artifacts._trees import Layout
from fnets._engine import _cluster
from fnets._files import PathLike, check_writable
from fnets._names import named_leaves, structure
from fnets.data import Tokenizer
from fnets.training._identity import REMEDIES, first_difference
from fnets.training._step import State

_NAME = re.compile(r"step-(\d+)\.checkpoint")


@dataclasses.dataclass
class Totals:
    """Sums over the epoch's steps so far: of the loss and its entries, and of the right answers and all answers."""

    loss: float = 0.0
    entries: float = 0.0
    hits: float = 0.0
    answers: float = 0.0
    seconds: float = 0.0


@dataclasses.dataclass
class Position:
    """How far a run has come, apart from its arrays."""

    epoch: int = 0
    batch: int = 0
    totals: Totals = dataclasses.field(default_factory=Totals)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # The latest of equals.
    best_merit: list[float] | None = None
    improved_epoch: int = 0  # The earliest of equals, from which patience counts.
    temperature: float = 1.0
    shapes: Any = None  # The same shapes add numbers up in the same order, so a resumed run matches to the bit.


def _lock(file: BinaryIO) -> None:
    """The system frees this lock when the process ends, however it ends."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _groups(state: State, best: Any) -> dict[str, dict[str, Any]]:
    optimizer = {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(state.optimizer))}
    return {"params": named_leaves(state.params), "optimizer": optimizer, "best": named_leaves(best)}


class Checkpoints:
    """The folder of one run. Of several processes, the first alone reads and writes it, and tells the others."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self._seconds, self._leads = folder, seconds, jax.process_index() == 0
        self._last_good: Path | None = None
        self._saved_at = time.monotonic()
        self._identity: dict[str, Any] = {}
        self._tokenizer: dict[str, bytes] = {}
        self._found = self._newest() if self._leads else None
        if jax.process_count() > 1:
            data = _cluster.from_first(self._last_good.read_bytes() if self._last_good else b"")
            self._found = read_archive(data, "checkpoint", CHECKPOINT_VERSION) if data else None

    def _files(self) -> list[Path]:
        steps = {path: int(match[1]) for path in self.folder.iterdir() if (match := _NAME.fullmatch(path.name))}
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _newest(self) -> tuple[dict[str, Any], dict[str, bytes]] | None:
        files = self._files()
        for path, older in zip(files, [*files[1:], None], strict=False):
            try:
                found = read_archive(path, "checkpoint", CHECKPOINT_VERSION)
            except DamagedFile:
                if older is None:
                    raise ValueError(
                        f"Every checkpoint in '{self.folder}' is damaged. Empty it to start again."
                    ) from None
                warnings.warn(f"The checkpoint '{path}' is damaged. Falling back on '{older.name}'.", stacklevel=2)
            else:
                self._last_good = path
                return found
        return None

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The vocabulary of the run that is being resumed."""
        text = self._found and self._found[1].get("tokenizer.json")
        return Tokenizer.from_json(text.decode()) if text else None

    def _refuse(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoints in '{self.folder}' are of another run: {difference}. Repeat that run's settings to "
            "resume it, or choose another folder."
        )

    def identify(self, identity: dict[str, Any], tokenizer: Tokenizer | None) -> None:
        """Say which run this is, and refuse the checkpoints of any other."""
        self._identity = identity
        self._tokenizer = {} if tokenizer is None else {"tokenizer.json": tokenizer.to_json().encode()}
        if self._found:
            manifest = self._found[0]
            if difference := first_difference(manifest["identity"], identity, REMEDIES if manifest["halted"] else ()):
                raise self._refuse(difference)

    def restore(self, like: State) -> tuple[State, Any, Position] | None:
        """The newest state, the best parameters so far and the position, if there is a checkpoint."""
        if self._found is None:
            return None
        (manifest, parts), self._found = self._found, None
        totals = from_known_keys(Totals, manifest["position"]["totals"])
        position, found = from_known_keys(Position, manifest["position"] | {"totals": totals}), {}
        for group, wanted in _groups(like, like.params if position.best_epoch else None).items():
            arrays = unpack_arrays(parts[f"{group}.safetensors"])
            for name in sorted(set(arrays) | set(wanted)):
                then, now = (list(side[name].shape) if name in side else "absent" for side in (arrays, wanted))
                if then != now:
                    raise self._refuse(f"the array '{name}' of its {group} was {then}, and is now {now}")
            found[group] = [arrays[name] for name in wanted]
        params = structure(like.params)
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), found["optimizer"])
        state = State(params.unflatten(found["params"]), optimizer, np.int32(manifest["step"]), np.False_)
        return state, params.unflatten(found["best"]) if position.best_epoch else None, position

    def is_due(self) -> bool:
        return self._leads and time.monotonic() - self._saved_at >= self._seconds

    def save(self, state: State, best: Any, position: Position, *, halted: bool) -> None:
        """Write a checkpoint, and only then remove all but it and the one before."""
        if not self._leads:
            return
        path = self.folder / f"step-{int(state.step):09}.checkpoint"
        manifest = {
            "step": int(state.step),
            "halted": halted,
            "identity": self._identity,
            "position": dataclasses.asdict(position),
            "params_tree": Layout(state.params, "params").outline,
        }
        parts = {f"{group}.safetensors": pack_arrays(arrays) for group, arrays in _groups(state, best).items()}
        try:
            write_archive(path, "checkpoint", CHECKPOINT_VERSION, manifest, parts | self._tokenizer)
        except OSError as error:
            kept = (
                f" '{self._last_good.name}' is whole, and the same command resumes from it." if self._last_good else ""
            )
            raise OSError(
                f"Cannot write the checkpoint '{path}': {error.strerror or error}. Make room there.{kept}"
            ) from None
        if path != self._last_good:
            for stale in set(self._files()) - {path, self._last_good}:
                stale.unlink()
        self._last_good, self._saved_at = path, time.monotonic()


@contextlib.contextmanager
def open_checkpoints(folder: PathLike | None, seconds: float) -> Iterator[Checkpoints | None]:
    """Hold the folder, which no other run can then use."""
    if folder is None:
        yield None
        return
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be a number of at least 0, but got {seconds!r}.")
    folder = Path(folder)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise OSError(
                    f"Cannot make the folder '{folder}' for checkpoints: {error.strerror}. Choose another."
                ) from None
            check_writable(folder / "lock")
            file = stack.enter_context(open(folder / "lock", "ab"))
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                raise OSError(
                    f"Another run is using the checkpoints in '{folder}'. Wait for it, or choose another folder."
                ) from None
            for draft in folder.glob(".step-*.partial"):  # Left by a run that was killed as it wrote.
                draft.unlink()
        yield Checkpoints(folder, seconds)
