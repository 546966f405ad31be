"""Writing files and folders so that they appear whole or not at all; their checksums, and the cache's folder."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from fnets.runtime.messages import show_path

PathLike = str | os.PathLike[str]

_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def cache_folder() -> Path:
    """Where fnets keeps what it could fetch or compute again. Raises RuntimeError if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fnets").expanduser()


def file_checksum(path: Path) -> str:
    """The file's SHA-256, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _target_of(path: PathLike) -> Path:
    if os.path.islink(path):
        return Path(os.path.realpath(path))
    return Path(path)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def check_writable(path: PathLike) -> None:
    """Raise OSError now if `write_atomically(path)` would fail later for want of a folder or a permission."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write '{path}': it is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():  # Renaming a file into its place would destroy it.
        raise OSError(f"Cannot write '{path}': it is a device, a pipe or a socket. Give the name of a file.")
    target = _target_of(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write '{path}': there is no folder '{target.parent}'. Create it first.")
    draft = _draft_of(target)
    try:
        draft.touch()
        draft.unlink()
    except OSError as error:
        raise type(error)(f"Cannot write '{path}': {error.strerror}. Choose another place.") from None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _removed_on_sigterm(path: Path) -> Iterator[None]:
    """By default SIGTERM ends the process at once, and no `finally` runs. In this block it first removes the path."""

    def remove_and_end(number: int, _: object) -> None:
        _remove(path)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    applies = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if applies:
        signal.signal(signal.SIGTERM, remove_and_end)
    try:
        yield
    finally:
        if applies:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _drafting(draft: Path, path: PathLike) -> Iterator[None]:
    """A block that writes the draft of `path`. However it ends, no draft is left."""
    with _removed_on_sigterm(draft):
        try:
            yield
        except OSError as error:
            if error.errno not in _OF_THE_DISK:
                raise
            raise OSError(error.errno, f"Cannot write {show_path(path)}: {error.strerror}. Make room there.") from None
        finally:
            _remove(draft)


def _create_like(draft: Path, target: Path) -> BinaryIO:
    """Create the draft. If the target exists, only users who may open the target may open the draft."""
    if not target.exists():
        return open(draft, "xb")
    status = target.stat()
    mode = stat.S_IMODE(status.st_mode)
    file = open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.chown(draft, status.st_uid, -1)
        with contextlib.suppress(OSError):
            os.chown(draft, -1, status.st_gid)
    if draft.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # Those rights were for another group.
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        draft.chmod(mode)
    return file


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Give a binary file that takes the place of `path` (or of what it links to) if the block ends well.

    A file that is replaced keeps its mode and, as far as the user may set them, its owner and its group.
    """
    check_writable(path)
    target = _target_of(path)
    draft = _draft_of(target)
    with _drafting(draft, path):
        with _create_like(draft, target) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)


def check_folder(path: PathLike, is_ours: Callable[[Path], bool], what: str) -> None:
    """Raise OSError now if `write_folder_atomically` would refuse this place."""
    target = Path(os.path.realpath(path))
    shown = show_path(path)
    if not target.exists():
        return
    if not target.is_dir():
        raise NotADirectoryError(f"Cannot write the folder {shown}: a file has that name. Choose another.")
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise OSError(
            f"Cannot write {shown}: it would be replaced as a whole, but it is the current folder or a mount point. "
            "Name a new folder inside it."
        )
    if any(target.iterdir()) and not is_ours(target):
        raise FileExistsError(
            f"Cannot write {shown}: it holds files that are no part of {what}, and they would be lost. Name a new or "
            "an empty folder."
        )


def _flush_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "ab") as file:
            os.fsync(file.fileno())


def _replace_folder(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
        return
    earlier = _draft_of(target)
    target.rename(earlier)
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise
    _remove(earlier)


@contextlib.contextmanager
def write_folder_atomically(path: PathLike, is_ours: Callable[[Path], bool], what: str) -> Iterator[Path]:
    """Give an empty folder that takes the place of `path` (or of what it links to) if the block ends well.

    A folder that is replaced keeps its mode.

    Args:
        is_ours: whether a folder holds only what an earlier call wrote. Any other folder with files in it is refused.
        what: what such a folder is, for that message: "a bundle".
    """
    check_folder(path, is_ours, what)
    target = Path(os.path.realpath(path))
    draft = _draft_of(target)
    with _drafting(draft, path):
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise type(error)(f"Cannot write {show_path(path)}: {error.strerror}. Choose another place.") from None
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        _flush_files(draft)
        check_folder(path, is_ours, what)  # The user may have added a file in the meantime.
        _replace_folder(draft, target)
