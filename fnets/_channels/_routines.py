"""Starting routines, waiting for them, and making sure that somebody sees their exceptions."""

import atexit
import contextlib
import contextvars
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import jax
from jax.extend.core import set_current_trace

from fnets._channels._turns import Turns, check_place, current_turns
from fnets._channels._waiting import (
    CANCELLED,
    EXITING,
    HERE,
    LOCK,
    SLEEPERS,
    UNSEEN,
    Cancelled,
    Offer,
    Routine,
    Waitable,
    Waiter,
    check_timeout,
    is_native,
    refuse_cycle,
    report,
)

if TYPE_CHECKING:
    from fnets._channels._group import Group

T = TypeVar("T")

GRACE_SECONDS = 1.0  # How long Ctrl-C and the interpreter's exit wait for routines that are busy.
_SETTINGS = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "debug_nans",
    "debug_infs",
    "disable_jit",
)
_NUMBERS = itertools.count(1)


class Started(Routine, Waitable):
    """A routine that `go` started. It does not refer to its Task, whose end shows that nobody can join it any more."""

    def __init__(self, call: Callable[[], Any], name: str, turns: Turns | None, group: "Group | None") -> None:
        super().__init__(f"routine {next(_NUMBERS)} ({name})", turns)
        self._name, self._turns = self.name, turns
        self.group = group
        self.joiners: deque[Offer] = deque()
        self.done = self.orphaned = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main, call, _inherit(turns)),
            name=f"fnets {self.name}",
            daemon=True,
        )
        self.enlisted = threading.Event()

    def _blockers(self) -> list[Routine]:
        return [self]

    def _main(self, call: Callable[[], Any], surroundings: contextlib.AbstractContextManager[None]) -> None:
        HERE.routine = self
        try:
            if self.turns is not None:
                with LOCK:
                    first_turn = Waiter((), None, self.turns, shielded=True)
                    first_turn.wake()
                self.enlisted.set()
                self.turns.await_turn(first_turn)
                if self.turns.ended:
                    raise Cancelled(CANCELLED)
            with surroundings:
                self.result = call()
        except BaseException as error:
            self.error = Cancelled(CANCELLED) if self.stopped_by and is_cancellation(error) else error
        self.finish()

    def finish(self) -> None:
        failure = None if isinstance(self.error, Cancelled) else self.error
        if failure is not None and self.group is None:
            UNSEEN[self] = failure
            if self.orphaned:
                report(self)
        with LOCK:
            self.done = True
            del _RUNNING[self]
            if self.group is not None:
                self.group._retire(self, failure)
            while self.joiners:
                self.joiners[0].waiter.wake()
            if self.turns is not None:
                del self.turns.routines[self]
                if failure is not None and self.group is None:
                    self.turns.failures.append((self, failure))
                if self.enlisted.is_set():
                    self.turns.pass_on()


_RUNNING: dict[Started, None] = {}


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` is Cancelled, or what JAX makes of it when it leaves a compiled program."""
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return f"Cancelled: {CANCELLED}" in str(error)
    return isinstance(error, Cancelled)


def _inherit(turns: Turns | None) -> contextlib.AbstractContextManager[None]:
    """Capture what JAX keeps for each thread, to be entered in another."""
    settings = {name: getattr(jax.config, f"jax_{name}") for name in _SETTINGS}
    mesh = jax.sharding.get_abstract_mesh()
    trace = None if turns is None else turns.trace()
    if trace is not None and getattr(jax.config, "check_vma", False):
        raise RuntimeError(
            "Cannot start a routine under this shard_map: its check of varying axes cannot be handed to another "
            "thread, and gradients would be wrong. Pass check_vma=False to shard_map, or use jax.pmap."
        )

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                if getattr(jax.config, f"jax_{name}") != value:
                    stack.enter_context(getattr(jax, name)(value))
            if trace is not None:
                if not mesh.empty:
                    stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
                stack.enter_context(set_current_trace(trace))
            yield

    return enter()


class Task(Generic[T]):
    """A routine that is running or has ended, as `go` and `Group.go` return it."""

    def __init__(self, run: Started) -> None:
        self._run = run

    def join(self, *, timeout: float | None = None) -> T:
        """Wait for the routine's end, and return its result or raise its exception, as often as asked.

        After `timeout` seconds this raises TimeoutError, and the routine goes on.
        """
        check_timeout(timeout)
        run, waiter = self._run, None
        with LOCK:
            if not run.done:
                if run.turns is not None:
                    check_place(run, current_turns())
                waiter = Waiter([Offer("join", run, run.joiners)], timeout, run.turns)
                refuse_cycle(waiter)
        if waiter is not None:
            waiter.sleep()
        run.thread.join()
        UNSEEN.pop(run, None)
        if isinstance(run.error, Cancelled):
            if HERE.routine.stopped_by:
                raise Cancelled(CANCELLED)
            raise RuntimeError(f"There is no result from {run.name}: it was cancelled before its end.")
        if run.error is not None:
            raise run.error
        return run.result

    def __repr__(self) -> str:
        return f"<Task: {self._run.name}, {'ended' if self._run.done else 'running'}>"

    def __del__(self) -> None:
        self._run.orphaned = True
        if UNSEEN:
            report(self._run)


def start(function: Callable[..., T], args: Any, kwargs: Any, group: "Group | None") -> Task[T]:
    if not callable(function):
        raise TypeError(f"go needs a function, not {function!r}. Write go(f, a, b) rather than go(f(a, b)).")
    turns = current_turns()
    name = getattr(function, "__name__", type(function).__name__)
    run = Started(lambda: function(*args, **kwargs), name, turns, group)
    with LOCK:
        if group is not None:
            check_place(group, turns)
            group._admit(run)
        _RUNNING[run] = None
        if turns is not None:
            turns.enlist(run)
    task: Task[T] = Task(run)
    try:
        run.thread.start()
    except RuntimeError:  # The system has no more threads to give.
        run.finish()
        raise
    if turns is not None:
        run.enlisted.wait()
        turns.settle()
    return task


def go(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Task[T]:
    """Start `function(*args, **kwargs)` as a routine, and return the Task to join it by.

    On the host a routine is a thread, with the caller's JAX settings, that does not keep the interpreter alive. In a
    traced function the routines take turns, and become part of its program. An exception that no `join` collects
    goes to `threading.excepthook` once the Task is dropped, or at exit.

    >>> go(pow, 2, 10).join()
    1024
    """
    return start(function, args, kwargs, None)


@atexit.register
def _stop_at_exit() -> None:
    """Unwind what still runs: a thread left inside compiled code would abort the exit, or block JAX's own handler."""
    deadline = time.monotonic() + GRACE_SECONDS
    with LOCK:
        runs = list(_RUNNING)
        for turns in {run.turns for run in runs if run.turns is not None}:
            turns.end()
        EXITING.set()
        callbacks = [waiter.routine for waiter in SLEEPERS.values() if is_native(waiter.routine.thread)]
        for routine in (*runs, *callbacks):
            routine.cancel(atexit)
    for run in runs:
        if run.thread.is_alive():
            run.thread.join(max(0.0, deadline - time.monotonic()))
    for routine in list(UNSEEN):
        report(routine)
