"""A folder of checkpoints: holding it, finding the checkpoint of a call of `train`, and writing the next one.

docs/format.md specifies the files.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from fnets._core import stored_params
from fnets._engine import from_process, start_backend
from fnets.runtime import (
    CHECKPOINT_VERSION,
    Contents,
    DamagedFile,
    PathLike,
    check_writable,
    read_checkpoint,
    warn_the_caller,
    write_archive,
)
from fnets.training._identity import identity_difference

_NAME = re.compile(r"step-(\d+)\.checkpoint")
# What may change when a run that met a NaN resumes.
_REMEDIES = ("settings.learning_rate", "settings.schedule", "settings.warmup", "settings.clip")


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


class CheckpointFolder:
    """The files of one run. Of several processes, the first alone reads and writes them, and tells the others.

    Attributes:
        newest: the contents of the newest whole checkpoint when the folder was opened, until a run takes them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.newest: Contents | None = None
        self._last_good: Path | None = None

    def hold(self, stack: contextlib.ExitStack) -> None:
        start_backend()  # Asking for the process's number would start JAX with one device.
        if jax.process_index() != 0:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(
                f"Cannot make the folder '{self.path}' for checkpoints: {error.strerror}. Choose another."
            ) from None
        check_writable(self.path / "lock")
        stack.enter_context(_lock(self.path))
        for draft in self.path.glob(".step-*.partial"):  # Left by a run that was killed as it wrote.
            draft.unlink()

    def _file(self, step: int) -> Path:
        return self.path / f"step-{step:09}.checkpoint"

    def _files(self) -> list[Path]:
        """The newest first."""
        if jax.process_index() != 0:
            return []
        files = [path for path in self.path.iterdir() if _NAME.fullmatch(path.name)]
        return sorted(files, key=lambda path: int(path.stem.removeprefix("step-")), reverse=True)

    def _shared(self, path: Path | None) -> Contents | None:
        """Process 0's file, in every process."""
        own = b""
        if path is not None and jax.process_index() == 0:
            own = path.read_bytes()
        data = from_process(0, own)
        if not data:
            return None
        return read_checkpoint(data)

    def read_newest(self) -> None:
        files = self._files()
        self.newest = None
        self._last_good = None
        for path, older in zip(files, [*files[1:], None], strict=False):
            try:
                self.newest = read_checkpoint(path)
                self._last_good = path
                break
            except DamagedFile:
                if older is None:
                    raise ValueError(
                        f"Every checkpoint in '{self.path}' is damaged. Empty it to start again."
                    ) from None
                warn_the_caller(f"The checkpoint '{path}' is damaged. Falling back on '{older.name}'.")
        if jax.process_count() > 1:
            self.newest = self._shared(self._last_good)

    def read(self, step: int) -> Contents | None:
        if jax.process_count() > 1:
            return self._shared(self._file(step))
        return read_checkpoint(self._file(step))

    def write(self, manifest: dict[str, Any], parts: dict[str, bytes]) -> None:
        """Write a checkpoint, then delete older files. The previous file stays, as does each earlier call's last."""
        path = self._file(manifest["step"])
        try:
            write_archive(path, "checkpoint", CHECKPOINT_VERSION, manifest, parts)
        except OSError as error:
            if self._last_good is None:
                raise
            raise OSError(f"{error} '{self._last_good.name}' is whole, and the same command resumes from it.") from None
        if path != self._last_good:
            kept = {path, self._last_good}
            kept.update(self._file(end) for _, end in manifest["earlier_calls"])
            for stale in set(self._files()) - kept:
                stale.unlink()
        self._last_good = path

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoints in '{self.path}' are of another run: {difference}. Repeat that run's settings to "
            "resume it, or choose another folder."
        )

    def check_identity(self, stored: Contents, identity: Mapping[str, Any]) -> None:
        may_differ = _REMEDIES if stored.manifest["halted"] else ()
        difference = identity_difference(stored.manifest["identity"], identity, may_differ)
        if difference:
            raise self.refusal(difference)


class Checkpoints:
    """The folder that holds the checkpoints of one run. Inside a `with` block, it is locked against other runs.

    Given a path, `Trainer.train` makes a `Checkpoints` itself. Make your own to store `files` with each checkpoint.

    Args:
        seconds: the time between checkpoints within an epoch.

    Attributes:
        identity: what defines the run that is being resumed; empty if there is none.
        best_epoch: the epoch, from 1, that the resumed run's validation has chosen so far, if any.
        files: bytes by name, which each checkpoint stores. At first, the files of the run that is being resumed.
    """

    def __init__(self, folder: PathLike, *, seconds: float = 60.0) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise ValueError(f"checkpoint_seconds must be a number of at least 0, but got {seconds!r}.")
        self.folder = Path(folder)
        self.seconds = seconds
        self.storage = CheckpointFolder(self.folder)
        self.identity: dict[str, Any] = {}
        self.best_epoch: int | None = None
        self.files: dict[str, bytes] = {}
        self._stack = contextlib.ExitStack()
        self._depth = 0

    def __enter__(self) -> Self:
        if not self._depth:
            with contextlib.ExitStack() as stack:
                self.storage.hold(stack)
                self.storage.read_newest()
                self._stack = stack.pop_all()
            self._take_up_newest()
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stack.close()

    def _take_up_newest(self) -> None:
        if self.storage.newest is None:
            return
        manifest, parts, _ = self.storage.newest
        self.identity = manifest["identity"]
        self.best_epoch = manifest["position"]["best_epoch"] or None
        self.files |= {name: data for name, data in parts.items() if not name.endswith(".safetensors")}

    def check(self, identity: Mapping[str, Any]) -> None:
        """Raise a ValueError if the stored run has another value for any key of `identity`. Call it before training."""
        if self.storage.newest is not None:
            self.storage.check_identity(self.storage.newest, json.loads(json.dumps(identity)))

    def read_params(self) -> Any:
        """The newest checkpoint's parameters, in dicts, lists and tuples, or None. Call it before training."""
        if self.storage.newest is None:
            return None
        return stored_params(self.storage.newest)
