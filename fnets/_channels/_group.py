"""Routines that live and fail together, inside one block."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, Self, TypeVar

from fnets._channels._channel import ChannelClosed
from fnets._channels._routines import GRACE_SECONDS, Started, Task, is_cancellation, start
from fnets._channels._turns import check_place, current_turns
from fnets._channels._waiting import (
    HERE,
    LOCK,
    UNSEEN,
    Cancelled,
    Offer,
    Routine,
    Waitable,
    Waiter,
    label,
    refuse_cycle,
)

T = TypeVar("T")


class Group(Waitable):
    """A `with` block that ends only when all the routines started by its `go` have ended.

    If one of them or the block itself raises, the group is cancelled, and that exception is raised once all have
    ended, with any further ones as its notes. If every thread of the process is waiting, with no timeout, the group
    raises a RuntimeError that says who waits on what.

    >>> with Group() as group:
    ...     tasks = [group.go(pow, 2, n) for n in range(4)]
    >>> [task.join() for task in tasks]
    [1, 2, 4, 8]
    """

    def __init__(self, *, name: str | None = None) -> None:
        self._name = label("group", name)
        self._turns = current_turns()
        self._owner: Routine | None = None
        self._members: dict[Started, None] = {}
        self._ending: list[threading.Thread] = []
        self._failures: list[tuple[str, BaseException]] = []
        self._queue: deque[Offer] = deque()
        self._open = self._cancelled = False

    def go(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Task[T]:
        """Start `function(*args, **kwargs)` as a routine of this group. Its routines may call this too."""
        return start(function, args, kwargs, self)

    def cancel(self) -> None:
        """Stop the routines and the block, without an error, at their present or next send, receive or wait.

        They unwind through their `finally` clauses. One that is computing is not interrupted.
        """
        with LOCK:
            self._cancelled = True
            for run in self._members:
                run.cancel(self)
            if self._open and self._owner is not None:
                self._owner.cancel(self)

    def __enter__(self) -> Self:
        check_place(self, current_turns())
        if self._owner is not None:
            raise RuntimeError(f"Cannot enter {self._name} a second time. Make a new Group.")
        with LOCK:
            self._owner, self._open = HERE.routine, True
            self._owner.open_groups += 1
            if self._cancelled:
                self.cancel()
        return self

    def __exit__(self, kind: object, error: BaseException | None, where: object) -> bool:
        assert self._owner is not None
        from_block = error
        try:
            if error is None:
                try:
                    self._wait(None, shielded=False)
                except BaseException as interruption:
                    error = interruption
            if error is not None:
                self.cancel()
                self._wait(GRACE_SECONDS if isinstance(error, KeyboardInterrupt) else None, shielded=True)
        finally:
            with LOCK:
                self._open = False
                self._owner.open_groups -= 1
                self._owner.stopped_by.discard(self)
        if error is not None and not (self._cancelled and is_cancellation(error)):
            self._failures.append(("the block", error))
        if self._failures:
            error = self._chief_failure()
        elif not self._owner.stopped_by:
            return True
        if error is from_block or error is None:
            return False
        if isinstance(from_block, Cancelled):
            raise error from error.__cause__  # Keeps the block's unwinding out of the traceback.
        raise error

    def _wait(self, timeout: float | None, *, shielded: bool) -> None:
        while True:
            with LOCK:
                if not self._members:
                    self._open = False
                    break
                if timeout is not None and self._turns is not None and self._turns.ended:
                    return
                waiter = Waiter([Offer("leave", self, self._queue)], timeout, self._turns, shielded=shielded)
                if not shielded:
                    refuse_cycle(waiter)
            try:
                waiter.sleep()
            except TimeoutError:
                return
        for thread in self._ending:
            thread.join()

    def _chief_failure(self) -> BaseException:
        """Ctrl-C, or else the first failure that is not a mere echo of another, with the others as its notes."""
        failures = list({id(error): (name, error) for name, error in self._failures}.values())
        failures.sort(
            key=lambda f: (not isinstance(f[1], KeyboardInterrupt), isinstance(f[1], ChannelClosed | GeneratorExit))
        )
        self._failures = []
        (_, chief), *others = failures
        for name, error in others:
            chief.add_note(f"Also, {name} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
        return chief

    def _admit(self, run: Started) -> None:
        if not self._open:
            raise RuntimeError(
                f"Cannot start a routine in {self._name}: it is not open. Call go inside its with block."
            )
        self._members[run] = None
        if self._cancelled:
            run.cancel(self)

    def _retire(self, run: Started, failure: BaseException | None) -> None:
        del self._members[run]
        self._ending = [thread for thread in (*self._ending, run.thread) if thread.is_alive()]
        if failure is not None and self._open:
            self._failures.append((run.name, failure))
            self.cancel()
        elif failure is not None:  # Ctrl-C left it behind.
            UNSEEN[run] = failure
        if not self._members and self._queue:
            self._queue[0].waiter.wake()

    def _blockers(self) -> list[Routine]:
        return list(self._members)
