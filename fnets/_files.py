"""Writing files so that they appear whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where fnets keeps what it could fetch or compute again. Raises RuntimeError if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fnets").expanduser()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def check_writable(path: PathLike) -> None:
    """Raise OSError now if `write_atomically(path)` would fail later for want of a folder or a permission."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write '{path}': it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write '{path}': there is no folder '{path.parent}'. Create it first.")
    draft = _draft_of(path)
    try:
        draft.touch()
        draft.unlink()
    except OSError as error:
        raise type(error)(f"Cannot write '{path}': {error.strerror}. Choose another place.") from None


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Give a binary file that takes the place of `path` once the block has ended without an error."""
    check_writable(path)
    draft = _draft_of(Path(path))
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
