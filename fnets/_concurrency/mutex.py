"""A fair lock that knows its holder."""

from collections import deque

from fnets._concurrency.routines import current_turns
from fnets._concurrency.waiting import (
    HERE,
    LOCK,
    Offer,
    ThreadState,
    Waitable,
    Waiter,
    atomically,
    check_place,
    check_timeout,
    label,
    watch_exit,
    watched_exit,
)


class Mutex(Waitable):
    """A lock that routines get in the order in which they asked, usually through `with mutex:`.

    Only the holder may unlock it, and it is not reentrant. A wait that closes a ring of locks and joins raises
    RuntimeError instead of hanging. `name` is what errors call it.

    >>> mutex, seen = Mutex(), []
    >>> with mutex:
    ...     seen.append(1)
    """

    def __init__(self, *, name: str | None = None) -> None:
        self._name = label("mutex", name)
        self._turns = current_turns()
        self._holder: ThreadState | None = None
        self._queue: deque[Offer] = deque()
        self._watch: object = None

    def lock(self, *, timeout: float | None = None) -> None:
        """Take the mutex, or raise TimeoutError after `timeout` seconds."""
        check_timeout(timeout)
        check_place(self, current_turns())
        held_before = self._holder is HERE.routine
        try:
            Waiter([Offer("lock", self, self._queue)], timeout, self._turns).wait(self._take)
        except BaseException:
            if not held_before:  # Ctrl-C may have come just after the mutex did.
                self._release()
            raise

    def unlock(self) -> None:
        """Hand the mutex to the routine that has waited longest. Raises RuntimeError unless the caller holds it."""
        holder = self._holder
        if holder is not HERE.routine:
            name = "nobody" if holder is None else holder.name
            raise RuntimeError(f"Cannot unlock {self._name}: {name} holds it. Unlock it where it was locked.")
        try:
            self._release()
        except BaseException:
            self._release()
            raise
        if self._turns is not None:
            self._turns.settle()

    def __enter__(self) -> None:
        watch = watch_exit(self, self._rescue)
        self.lock()
        self._watch = watch

    @watched_exit
    def __exit__(self, *exception: object) -> None:
        self.unlock()

    def _rescue(self, watch: object) -> None:
        if watch is self._watch:
            self._release()

    def _take(self) -> bool:
        if self._holder is not None:
            return False
        self._holder = HERE.routine
        return True

    def _release(self) -> None:
        with LOCK:
            if self._holder is HERE.routine:
                atomically(self._hand_over, self._queue[0].waiter if self._queue else None)

    def _hand_over(self, waiter: Waiter | None) -> None:
        self._holder = self._watch = None
        if waiter is not None:
            self._holder = waiter.routine
            waiter.wake(True)

    def _blockers(self) -> list[ThreadState]:
        if self._holder is None:
            return []
        return [self._holder]
