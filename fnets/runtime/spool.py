"""Collecting more bytes than memory may hold."""

import mmap
import tempfile
from typing import IO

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
