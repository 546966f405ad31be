"""Starting routines, alone or in a group, waiting for them, and making sure that somebody sees their exceptions."""

import _thread
import atexit
import contextlib
import contextvars
import itertools
import queue
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import jax

from fnets._concurrency.waiting import (
    EXITING,
    HERE,
    LOCK,
    SLEEPERS,
    UNSEEN,
    Cancelled,
    ChannelClosed,
    Offer,
    ThreadState,
    Waitable,
    Waiter,
    atomically,
    check_place,
    check_timeout,
    is_native,
    label,
    report,
    watch_exit,
    watched_exit,
)
from fnets._core import unstable

if TYPE_CHECKING:
    from fnets._concurrency.tracing import Turns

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
    "threefry_partitionable",
    "softmax_custom_jvp",
    "allow_f16_reductions",
    "log_compiles",
    "explain_cache_misses",
)
_NUMBERS = itertools.count(1)
_RUNNING: dict["Started", None] = {}
_LINEN_ERRORS = re.compile("unbound module|inside 'init' or 'apply'|Name in use")
_LINEN_ADVICE = (
    "This happened in a routine, where Flax does not know the enclosing module. Construct the layer before calling go, "
    "or give it name= and parent=self. Routines that share a layer must hold a Mutex while they call it."
)

# Either name tells the host from a trace, so the host's features outlast the loss of one.
_trace_state = getattr(unstable, "find_top_trace", None) or unstable.get_opaque_trace_state
with unstable.eval_context():
    _ON_HOST = (_trace_state(()), None)


def current_turns() -> "Turns | None":
    """The scheduler of the innermost function being traced in this thread, or None on the host."""
    if _trace_state(()) in _ON_HOST:
        return None
    from fnets._concurrency.tracing import turns_of_trace

    return turns_of_trace()


def _host_surroundings() -> contextlib.AbstractContextManager[None]:
    """Capture the caller's mesh, for a new routine to enter."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return contextlib.nullcontext()
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # Code that is evaluated in the midst of a trace has the abstract mesh alone.
        mesh = None
    return _in_mesh(mesh, abstract)


@contextlib.contextmanager
def _in_mesh(mesh: jax.sharding.Mesh | None, abstract: jax.sharding.AbstractMesh) -> Iterator[None]:
    with jax.set_mesh(mesh), jax.sharding.use_abstract_mesh(abstract):
        yield


class Started(ThreadState, Waitable):
    """A routine that `go` started. It does not refer to its Routine, whose end shows that none can join it."""

    _turns: "Turns | None"

    def __init__(self, call: Callable[[], Any], name: str, turns: "Turns | None", group: "Group | None") -> None:
        super().__init__(f"routine {next(_NUMBERS)} ({name})")
        self._name = self.name
        self._turns = turns
        self.group = group
        self.joiners: deque[Offer] = deque()
        self.begun = False
        self.done = False
        self.orphaned = False
        self.result: Any = None
        self.error: BaseException | None = None
        settings = {
            name: getattr(jax.config, f"jax_{name}") for name in _SETTINGS if hasattr(jax.config, f"jax_{name}")
        }
        surroundings = _host_surroundings() if turns is None else turns.surroundings()
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main, call, settings, surroundings),
            name=f"fnets {self.name}",
            daemon=True,
        )

    def _blockers(self) -> list[ThreadState]:
        return [self]

    def _main(
        self, call: Callable[[], Any], settings: dict[str, object], trace: contextlib.AbstractContextManager[None]
    ) -> None:
        HERE.routine = self
        with LOCK:
            if self.done:
                return
            self.begun = True
        try:
            with trace, contextlib.ExitStack() as stack:
                for name, value in settings.items():
                    if getattr(jax.config, f"jax_{name}") != value:
                        stack.enter_context(getattr(jax, name)(value))
                self.result = call()
        except BaseException as error:
            if self.stopped_by and _is_cancellation(error):
                self.error = Cancelled()
            else:
                self.error = error
            _advise_on_linen(error)
        self._finish()

    def abandon(self) -> None:
        """Undo a start that failed or was interrupted, however far it got."""
        with LOCK:
            if self._turns is not None and self in self._turns.routines:
                self._turns.end()
            self.cancel(self)
            if not self.begun:
                self._finish()

    def _finish(self) -> None:
        failure = None if isinstance(self.error, Cancelled) else self.error
        if failure is not None and self.group is None:
            UNSEEN[self] = failure
            if self.orphaned:
                report(self)
        with LOCK:
            self.done = True
            _RUNNING.pop(self, None)
            if self.group is not None:
                self.group._retire(self, failure)
            while self.joiners:
                self.joiners[0].waiter.wake()
            if self._turns is not None and self in self._turns.routines:
                del self._turns.routines[self]
                if failure is not None and self.group is None:
                    self._turns.failures.append((self, failure))
                self._turns.pass_on()


def _advise_on_linen(error: BaseException) -> None:
    """Flax is not told the enclosing module, since it would name layers, and so match weights, as the threads race."""
    message = error.args[0] if error.args else None
    if isinstance(message, str) and _LINEN_ERRORS.search(message) and _LINEN_ADVICE not in message:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.startswith("flax.") for module in modules):
            error.args = (f"{message}\n{_LINEN_ADVICE}", *error.args[1:])


def _is_cancellation(error: BaseException) -> bool:
    """Whether `error` is Cancelled, or what JAX makes of it when it leaves a compiled program."""
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return f"Cancelled: {Cancelled()}" in str(error)
    return isinstance(error, Cancelled)


class Routine(Generic[T]):
    """A routine that is running or has ended, as `go` and `Group.go` return it."""

    def __init__(self, run: Started) -> None:
        self._run = run

    def join(self, *, timeout: float | None = None) -> T:
        """Wait for the routine's end, and return its result or raise its exception, as often as asked.

        After `timeout` seconds this raises TimeoutError, and the routine goes on.
        """
        check_timeout(timeout)
        run = self._run
        if not run.done:
            if run._turns is not None:
                check_place(run, current_turns())
            Waiter([Offer("join", run, run.joiners)], timeout, run._turns).wait(lambda: run.done)
        run.thread.join()
        UNSEEN.pop(run, None)
        if isinstance(run.error, Cancelled):
            if HERE.routine.stopped_by:
                raise Cancelled
            raise RuntimeError(f"There is no result from {run.name}: it was cancelled before its end.")
        if run.error is not None:
            raise run.error
        return run.result

    def __repr__(self) -> str:
        state = "ended" if self._run.done else "running"
        return f"<Routine: {self._run.name}, {state}>"

    def __del__(self) -> None:
        if hasattr(self, "_run"):  # Ctrl-C may have stopped the constructor.
            self._run.orphaned = True
            report(self._run)


def _start(
    function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], group: "Group | None"
) -> Routine[T]:
    if not callable(function):
        raise TypeError(f"go needs a function, not {function!r}. Write go(f, a, b) rather than go(f(a, b)).")
    turns = current_turns()
    name = getattr(function, "__name__", type(function).__name__)
    run = Started(lambda: function(*args, **kwargs), name, turns, group)
    routine: Routine[T] = Routine(run)
    try:
        with LOCK:
            if group is not None:
                check_place(group, turns)
                group._admit(run)
            _RUNNING[run] = None
            if turns is not None:
                turns.enlist(run)
        _start_thread(run.thread)
    except BaseException:
        run.abandon()
        raise
    if turns is not None:
        turns.settle()
    return routine


def stop(routine: Routine[Any], cause: object) -> None:
    """Cancel the routine, and wait a moment for its end."""
    atomically(routine._run.cancel, cause)
    routine._run.thread.join(GRACE_SECONDS)


def _start_thread(thread: threading.Thread) -> None:
    """Start it from a thread that gets no signals: Ctrl-C inside `Thread.start` can leave the new one stuck."""
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def start() -> None:
        try:
            thread.start()
            outcome.put(None)
        except Exception as error:  # The system has no more threads to give.
            outcome.put(error)

    _thread.start_new_thread(start, ())
    error = outcome.get()
    if error is not None:
        raise error


def go(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Routine[T]:
    """Start `function(*args, **kwargs)` as a routine, and return the Routine to join it by.

    On the host a routine is a thread, with the caller's JAX settings, that does not keep the interpreter alive. In a
    traced function the routines take turns, and become part of its program. An exception that no `join` collects
    goes to `threading.excepthook` once the Routine is dropped, or at exit.

    >>> go(pow, 2, 10).join()
    1024
    """
    return _start(function, args, kwargs, None)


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
        self._turns: Turns | None = current_turns()
        self._owner: ThreadState | None = None
        self._members: dict[Started, None] = {}
        self._ending: list[threading.Thread] = []
        self._failures: list[tuple[str, BaseException]] = []
        self._queue: deque[Offer] = deque()
        self._open = False
        self._cancelled = False
        self._watch: object = None

    def go(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Routine[T]:
        """Start `function(*args, **kwargs)` as a routine of this group. Its routines may call this too."""
        return _start(function, args, kwargs, self)

    def cancel(self) -> None:
        """Stop the routines and the block, without an error, at their present or next send, receive or wait.

        They unwind through their `finally` clauses. One that is computing is not interrupted.
        """
        atomically(self._cancel)

    def _cancel(self) -> None:
        self._cancelled = True
        for run in self._members:
            run.cancel(self)
        if self._open and self._owner is not None:
            self._owner.cancel(self)

    def __enter__(self) -> Self:
        check_place(self, current_turns())
        if self._owner is not None:
            raise RuntimeError(f"Cannot enter {self._name} a second time. Make a new Group.")
        self._watch = watch_exit(self, lambda _: atomically(self._leave))
        with LOCK:
            self._owner = HERE.routine
            self._open = True
            self._owner.open_groups.add(self)
            if self._cancelled:
                self.cancel()
        return self

    @watched_exit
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
                timeout = GRACE_SECONDS if isinstance(error, KeyboardInterrupt) else None
                with contextlib.suppress(TimeoutError):
                    self._wait(timeout, shielded=True)
        finally:
            atomically(self._leave)
        if error is not None and not _is_cancellation(error):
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
        if timeout is None or self._turns is None or not self._turns.ended:
            Waiter([Offer("leave", self, self._queue)], timeout, self._turns, shielded=shielded).wait(self._close)
            for thread in self._ending:
                thread.join()

    def _close(self) -> bool:
        """Admit no more routines if none is left, and return whether that is so."""
        if not self._members:
            self._open = False
        return not self._members

    def _leave(self) -> None:
        self._open = False
        if self._members:
            self._cancel()
        if self._owner is not None:
            self._owner.open_groups.discard(self)
            self._owner.stopped_by.discard(self)
        self._watch = None

    def _chief_failure(self) -> BaseException:
        """Ctrl-C, or else the first failure that is not a mere echo of another, with the others as its notes."""

        def rank(failure: tuple[str, BaseException]) -> tuple[bool, bool]:
            _, error = failure
            is_echo = isinstance(error, ChannelClosed | GeneratorExit)
            return not isinstance(error, KeyboardInterrupt), is_echo

        distinct = {id(error): (name, error) for name, error in self._failures}
        self._failures = []
        (_, chief), *others = sorted(distinct.values(), key=rank)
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
        self._members.pop(run, None)
        self._ending = [thread for thread in (*self._ending, run.thread) if thread.is_alive()]
        if failure is not None and self._open:
            self._failures.append((run.name, failure))
            self.cancel()
        elif failure is not None:  # Ctrl-C left it behind.
            UNSEEN[run] = failure
        if self._queue and self._close():
            self._queue[0].waiter.wake()

    def _blockers(self) -> list[ThreadState]:
        return list(self._members)


@atexit.register
def _stop_at_exit() -> None:
    """Unwind what still runs: a thread left inside compiled code would abort the exit, or block JAX's own handler."""
    deadline = time.monotonic() + GRACE_SECONDS
    with LOCK:
        runs = list(_RUNNING)
        for turns in {run._turns for run in runs if run._turns is not None}:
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
