"""Turning Ctrl-C and SIGTERM into a request that the training loop answers between two steps."""

import signal
import threading
from typing import Any, NoReturn


class Interruption:
    """Within the block, the first signal sets `requested`, and a second acts as it would have without."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return self._received is not None

    def _note(self, number: int, _: Any) -> None:
        self._received = number
        self._restore()

    def _restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def leave(self) -> NoReturn:
        """Raise what the signal stands for. A process that learned of it from another leaves as for SIGTERM."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def __enter__(self) -> "Interruption":
        if self._enabled:
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._restore()
        if kind is None and self.requested:
            self.leave()
