"""What reading and tokenizing both keep to: the limit on a text's length, and bounded memory."""

import mmap
import tempfile
from typing import IO

MAX_LENGTH = 10_000_000
"""The most characters in a cell or a text, and the most ids in a sequence."""


class TooManyTokens(ValueError):
    """A sequence is longer than a backend has room for."""


def too_long(thing: str) -> ValueError:
    return ValueError(f"{thing} is longer than the limit of {MAX_LENGTH:,} characters. Cut it, or split it into parts.")


def not_unicode(thing: str) -> ValueError:
    return ValueError(
        f"{thing} holds a lone surrogate, which is half of a character or a byte that was not decoded. "
        "Decode the source with its right encoding, or clean the text with text.encode(errors='replace').decode()."
    )


_IN_MEMORY = 4 << 20


class Spool:
    """Bytes that grow at the end. Past a few megabytes they move to a temporary file that has no name."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._file: IO[bytes] | None = None

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def write(self, data: bytes | memoryview) -> None:
        self._pending += data
        if len(self._pending) > _IN_MEMORY:
            self._spill()

    def write_zeros(self, count: int) -> None:
        for done in range(0, count, _IN_MEMORY):
            self.write(bytes(min(count - done, _IN_MEMORY)))

    def contents(self) -> bytearray | mmap.mmap:
        """Everything written. It stays valid after the spool is closed, and its file goes when it does."""
        if self._file is None:
            return self._pending
        self._spill()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _spill(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fnets-", buffering=0)  # noqa: SIM115
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
        except OSError as error:
            raise OSError(
                f"Cannot keep the data in the temporary folder: {error.strerror}. "
                "Free some space, or set TMPDIR to a folder that has enough."
            ) from None


def check_text(text: str, index: int | None = None) -> None:
    if len(text) > MAX_LENGTH:
        raise too_long(_name(index))
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise not_unicode(_name(index)) from None


def _name(index: int | None) -> str:
    if index is None:
        return "The text"
    return f"Text {index}"
