"""Letting a run save itself before Ctrl-C or SIGTERM ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self


class Interrupted(BaseException):
    """A signal has ended a block of `Interruption.at_once`."""


class Interruption:
    """Within the block, the first signal only sets `requested`. A second signal has its usual effect."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._raises = False

    @property
    def requested(self) -> bool:
        return self._received is not None

    def _note(self, number: int, _: Any) -> None:
        self._received = number
        self._restore()
        if self._raises:
            raise Interrupted

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that changes nothing and may take any time: a signal, even an earlier one, raises `Interrupted`."""
        try:
            self._raises = True
            if self.requested:
                raise Interrupted
            yield
        finally:
            self._raises = False

    def _restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            if handler is None:  # It was not installed from Python.
                handler = signal.SIG_DFL
            signal.signal(number, handler)

    def leave(self) -> NoReturn:
        """Raise what the signal stands for. A process that learned of it from another leaves as for SIGTERM."""
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def __enter__(self) -> Self:
        if self._enabled:
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._restore()
        if kind is None and self.requested:
            self.leave()
