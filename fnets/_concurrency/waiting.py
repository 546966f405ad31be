"""How a routine goes to sleep, is woken and is cancelled, and how a deadlock among sleepers is recognised.

One lock guards every channel, mutex and group. A `select` can then join several queues in one step, and a waker
removes the sleeper from all of them in one step: no queue ever holds a stale offer. Under the interpreter's own lock,
finer locks would gain nothing.

Ctrl-C can raise in the main thread whenever a function is entered, a built-in returns or a loop repeats. So a change
of several steps is written to be repeatable, and is repeated if it is interrupted, before the lock is let go.
"""

import dataclasses
import functools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

LOCK = threading.RLock()  # Reentrant, because a signal handler or a finalizer may close a channel.
WATCH_SECONDS = 0.1


class Cancelled(BaseException):
    """Unwinds a routine that has to stop. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __str__(self) -> str:
        return "the routine was cancelled"


class ChannelClosed(Exception):
    """Raised by a send on a closed channel, and by a second close."""


class Scheduler(Protocol):
    """Decides when the routines of a traced function run. On the host there is none."""

    def make_ready(self, waiter: "Waiter") -> None: ...
    def sleep(self, waiter: "Waiter") -> None: ...
    def settle(self) -> None: ...


class ThreadState:
    """What is known about one thread, whether or not `go` started it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.waiter: Waiter | None = None
        self.stopped_by: set[object] = set()
        self.open_groups: set[Waitable] = set()
        self.thread = threading.current_thread()

    def cancel(self, cause: object) -> None:
        """Make the present wait and all later ones raise Cancelled. The caller holds LOCK."""
        self.stopped_by.add(cause)
        if self.waiter is not None and not self.waiter.shielded:
            self.waiter.wake(error=Cancelled())


class _Here(threading.local):
    def __init__(self) -> None:
        self.routine = ThreadState(threading.current_thread().name)
        self.last_exit: Callable[[], functools.partial[object] | None] = lambda: None


HERE = _Here()
EXITING = threading.Event()
SLEEPERS: dict[int, "Waiter"] = {}
UNSEEN: dict[ThreadState, BaseException] = {}  # Failures that nobody has been given yet.


class Waitable:
    """Something to wait for: a channel, a mutex, a routine or a group."""

    _name: str
    _turns: Scheduler | None
    _in_program = False  # Whether compiled code, which runs outside Python's threads, may use it.

    def _blockers(self) -> Sequence[ThreadState]:
        """The routines that must each go on before a wait for this can end."""
        return ()


@dataclasses.dataclass(slots=True, eq=False)
class Offer:
    """A sleeper's place in one queue."""

    verb: str
    target: Waitable
    queue: "deque[Offer]"
    index: int = 0
    value: Any = None
    waiter: "Waiter" = dataclasses.field(init=False)


class Waiter:
    """One wait of the calling routine."""

    def __init__(
        self, offers: Sequence[Offer], timeout: float | None, turns: Scheduler | None, *, shielded: bool = False
    ) -> None:
        self.routine = HERE.routine
        self.offers = offers
        self.timeout = timeout
        self.turns = turns
        self.shielded = shielded
        self.asleep = False
        self.outcome: Any = None
        self.error: BaseException | None = None
        self.thread = threading.get_ident()
        self.gate = threading.Lock()
        self.gate.acquire()

    def __str__(self) -> str:
        return " or ".join(f"to {offer.verb} {offer.target._name}" for offer in self.offers) or "on no channel"

    def wait(self, attempt: Callable[[], object]) -> Any:
        """Return what `attempt` gives under LOCK. If that is false, join the queues and sleep until woken."""
        try:
            with LOCK:
                outcome = attempt()
                if not outcome:
                    self._join_queues()
            if outcome:
                if self.turns is not None:
                    self.turns.settle()
                return outcome
            if self.turns is None:
                self._sleep_on_host()
            else:
                self.turns.sleep(self)
        except BaseException:
            atomically(self._withdraw)
            raise
        if self.error is not None:
            raise self.error
        return self.outcome

    def _join_queues(self) -> None:
        if (self.routine.stopped_by and not self.shielded) or (EXITING.is_set() and is_native(self.routine.thread)):
            raise Cancelled
        if not self.shielded and self.offers and self.offers[0].target._blockers():
            _refuse_cycle(self)
        self.asleep = True
        self.routine.waiter = SLEEPERS[self.thread] = self
        for offer in self.offers:
            offer.waiter = self
            offer.queue.append(offer)

    def _withdraw(self) -> None:
        self.asleep = False
        if self.routine.waiter is self:
            self.routine.waiter = None
            del SLEEPERS[self.thread]
        for offer in self.offers:
            if offer in offer.queue:
                offer.queue.remove(offer)
        self.offers = ()  # Breaks the cycle, so that a value sent is freed with its last user.

    def wake(self, outcome: object = None, error: BaseException | None = None) -> None:
        """End the sleep, which returns `outcome` or raises `error`. The caller holds LOCK."""
        atomically(self._wake, outcome, error)

    def _wake(self, outcome: object, error: BaseException | None) -> None:
        self.outcome = outcome
        self.error = error
        self._withdraw()
        if self.turns is None:
            self.open_gate()
        else:
            self.turns.make_ready(self)

    def open_gate(self) -> None:
        if self.gate.locked():
            self.gate.release()

    def time_out(self) -> None:
        self.wake(error=TimeoutError(f"Waited {self.timeout:g} s {self}."))

    def _sleep_on_host(self) -> None:
        if self.timeout is None and not self.routine.open_groups and self.thread != threading.main_thread().ident:
            self.gate.acquire()
            return
        # Short naps let the main thread see a signal that another thread took, and let a group watch for deadlock.
        timeout = float("inf") if self.timeout is None else self.timeout
        deadline = time.monotonic() + timeout
        while not self.gate.acquire(timeout=max(0.0, min(WATCH_SECONDS, deadline - time.monotonic()))):
            with LOCK:
                if self.shielded:
                    _cancel_stranded_callbacks()
                stuck = self.asleep and not self.shielded and _everyone_is_stuck()
                if self.asleep and time.monotonic() >= deadline:
                    self.time_out()
                elif stuck and self.routine.open_groups:
                    self.wake(error=deadlock_error(SLEEPERS.values(), list(UNSEEN.items())))
                    stuck = False
            if stuck:
                for routine in list(UNSEEN):
                    report(routine)


def atomically(step: Callable[..., None], *args: object) -> None:
    """Do all of a repeatable step under LOCK, or none of it, even if a signal handler raises."""
    with LOCK:
        try:
            step(*args)
        except BaseException:
            step(*args)
            raise


class _WatchedExit(staticmethod):
    """Gives each `with` statement an `__exit__` of its own. On the class, as ExitStack finds it, it is the function."""

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        if instance is None:
            return self.__func__
        call = functools.partial(self.__func__, instance)
        HERE.last_exit = weakref.ref(call)
        return call


def watched_exit(method: F) -> F:
    """Decorate an `__exit__` for `watch_exit`."""
    return cast(F, _WatchedExit(method))


def watch_exit(instance: object, rescue: Callable[[object], None]) -> object:
    """In `__enter__`, return a watch. If it still exists when the `with` statement has ended, `rescue` gets it.

    Ctrl-C can land on the very entry of `__exit__`, where no `try` is open yet. But the statement has looked up its
    `__exit__` before it calls `__enter__`, and drops it however it ends, which a weak reference sees.
    """
    call = HERE.last_exit()
    if call is not None and call.args[0] is instance:
        return weakref.ref(call, rescue)
    return None


def is_native(thread: threading.Thread) -> bool:
    """Whether Python did not start the thread, as with those on which JAX runs callbacks."""
    return thread.name.startswith("Dummy-")


def _all_asleep(apart_from: Container[threading.Thread] = ()) -> bool:
    """Go's rule. Any thread that is awake, or will be, might hold any channel, so all of them must be asleep."""
    for thread in threading.enumerate():
        if not is_native(thread) and thread not in apart_from:
            waiter = SLEEPERS.get(thread.ident or 0)
            if waiter is None or waiter.timeout is not None or waiter.turns is not None:
                return False
    return True


def _everyone_is_stuck() -> bool:
    return _all_asleep() and not any(offer.target._in_program for w in SLEEPERS.values() for offer in w.offers)


def _cancel_stranded_callbacks() -> None:
    """Wake the compiled programs that cancelled routines wait for.

    JAX may run a program on a thread of its own, where nothing tells whose it is. But when only cancelled routines
    are awake, nobody is left to serve it.
    """
    offers = [offer for waiter in SLEEPERS.values() if waiter.shielded for offer in waiter.offers]
    if _all_asleep(apart_from={routine.thread for offer in offers for routine in offer.target._blockers()}):
        for waiter in list(SLEEPERS.values()):
            if is_native(waiter.routine.thread):
                waiter.wake(error=Cancelled())


def _refuse_cycle(waiter: Waiter) -> None:
    """Raise if the wait closes a ring of locks and joins, which no other thread can break. The caller holds LOCK."""
    paths = [[waiter]]
    seen = set()
    while paths:
        path = paths.pop()
        if path[-1].timeout is not None:
            continue
        for blocker in (routine for offer in path[-1].offers for routine in offer.target._blockers()):
            if blocker is waiter.routine:
                raise deadlock_error(path, [])
            if blocker.waiter is not None and blocker not in seen:
                seen.add(blocker)
                paths.append([*path, blocker.waiter])


def deadlock_error(waiters: Iterable[Waiter], failures: Sequence[tuple[ThreadState, BaseException]]) -> RuntimeError:
    lines = ["deadlock: none of these routines can go on."]
    for waiter in waiters:
        blockers = ", ".join(routine.name for offer in waiter.offers for routine in offer.target._blockers())
        line = f"  {waiter.routine.name} waits {waiter}"
        if blockers:
            line += f", which needs {blockers}"
        lines.append(line)
    lines += [f"  {routine.name} has failed with {error!r}" for routine, error in failures]
    lines.append("Match every send with a receive, close a channel after its last send, and lock in one order.")
    error = RuntimeError("\n".join(lines))
    error.__cause__ = failures[0][1] if failures else None
    return error


def report(routine: ThreadState) -> None:
    """Show the routine's failure as that of a plain thread is shown, unless somebody has had it."""
    error = UNSEEN.pop(routine, None)
    if error is not None:
        thread = threading.Thread(name=routine.name)
        threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, thread)))


def check_place(thing: Waitable, turns: Scheduler | None) -> None:
    """Raise unless `thing` was made in the place where it is now used."""
    if thing._turns is turns:
        return
    if thing._turns is None:
        raise RuntimeError(
            f"Cannot use {thing._name} in a traced function: it belongs to the host, and would act once, while the "
            "function is traced, and not when it runs. Make it inside the function."
        )
    if turns is None:
        raise RuntimeError(
            f"Cannot use {thing._name} on the host: it belongs to a traced function, and exists only while that is "
            "traced. Make it outside the function to talk to the host, and start the function's routines with go."
        )
    raise RuntimeError(
        f"Cannot use {thing._name} here: it belongs to another traced function. The body of a scan, a cond or an "
        "inner jit or grad is traced on its own, once, however often it runs. Use a Python loop, pass the values in "
        "as arguments, or make it inside the body."
    )


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout is {timeout!r}. Give a number of seconds that is 0 or more, or None for no limit.")


def label(kind: str, name: str | None) -> str:
    """What errors call the object that is being constructed: its name, or else the line that makes it."""
    if name is not None:
        return f"the {kind} '{name}'"
    frame = sys._getframe(2)
    return f"the {kind} made at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
