"""A fair lock that knows its holder."""

from collections import deque

from fnets._channels._turns import check_place, current_turns
from fnets._channels._waiting import HERE, LOCK, Offer, Routine, Waitable, Waiter, check_timeout, label, refuse_cycle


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
        self._holder: Routine | None = None
        self._queue: deque[Offer] = deque()

    def lock(self, *, timeout: float | None = None) -> None:
        """Take the mutex, or raise TimeoutError after `timeout` seconds."""
        check_timeout(timeout)
        check_place(self, current_turns())
        with LOCK:
            if self._holder is None:
                self._holder = HERE.routine
                return
            waiter = Waiter([Offer("lock", self, self._queue)], timeout, self._turns)
            refuse_cycle(waiter)
        try:
            waiter.sleep()
        except BaseException:
            if waiter.outcome:  # Interrupted just as the mutex was handed over.
                self.unlock()
            raise

    def unlock(self) -> None:
        """Hand the mutex to the routine that has waited longest. Raises RuntimeError unless the caller holds it."""
        with LOCK:
            if self._holder is not HERE.routine:
                holder = "nobody" if self._holder is None else self._holder.name
                raise RuntimeError(f"Cannot unlock {self._name}: {holder} holds it. Unlock it where it was locked.")
            self._holder = None
            if self._queue:
                waiter = self._queue[0].waiter
                self._holder = waiter.routine
                waiter.wake(True)
        if self._turns is not None:
            self._turns.settle()

    def __enter__(self) -> None:
        self.lock()

    def __exit__(self, *exception: object) -> None:
        self.unlock()

    def _blockers(self) -> list[Routine]:
        return [] if self._holder is None else [self._holder]
