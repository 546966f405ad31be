"""The scheduler of a traced function's routines. It needs JAX's unstable names, and so is imported only under a trace.

The routines of one traced function run one at a time, in an order that is the same at every trace. Each is a thread
that has been handed the function's trace. Only the one whose turn it is runs, so JAX sees one sequential program, and
values cross channels as tracers. The function itself goes last: nothing tells us when it is about to return, so
whenever it runs, the others have already gone as far as they can.
"""

import contextlib
import inspect
import random
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

from fnets._concurrency.waiting import (
    HERE,
    LOCK,
    WATCH_SECONDS,
    Cancelled,
    ThreadState,
    Waitable,
    Waiter,
    deadlock_error,
)
from fnets._core import unstable

_PATIENCE = 1000  # Turns that the function lets pass, in case its routines keep each other busy until it stops them.
_TICK = 1e-3  # The least that a timed wait lasts, so that a polling loop cannot hold the clock still.


def _stack(thread: int) -> Iterator[FrameType]:
    frame = sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_jax_call_holding(frame: FrameType, trace: Any) -> bool:
    if not (frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_globals.get("__name__", "").startswith("jax.")):
        return False
    variables = frame.f_locals
    holds = any(value is trace for value in variables.values())
    if isinstance(variables, dict):  # Before Python 3.13 the frame keeps this copy, which JAX would report as a leak.
        variables.clear()
    return holds


class Turns:
    """The scheduler of one trace. Its clock is imaginary: time passes only when no routine can run."""

    def __init__(self, trace: Any) -> None:
        self.trace = weakref.ref(trace)
        self.root = HERE.routine
        self.routines: dict[ThreadState, Waiter] = {}  # Each with its wait for a first turn.
        self.failures: list[tuple[ThreadState, BaseException]] = []
        self.host_uses: dict[tuple[Waitable, bool], set[ThreadState]] = {}
        self.random = random.Random(0)
        self.ended = False
        self._ready: deque[Waiter] = deque()
        self._ready_root: Waiter | None = None
        self._root_passed_over = 0
        self._clock = 0.0
        self._deadlines: dict[Waiter, float] = {}
        self._thread = threading.get_ident()
        self._tracing_call: tuple[int, object] | None = None
        self._next_look = 0.0

    def enlist(self, routine: ThreadState) -> None:
        """Add a routine. The first one makes us find the call in JAX that owns the trace, so as to notice its end."""
        first_turn = self.routines[routine] = Waiter((), None, self)
        first_turn.routine = routine
        self.make_ready(first_turn)
        if self._tracing_call is None:
            trace = self.trace()
            for frame in _stack(self._thread):
                if _is_jax_call_holding(frame, trace):
                    self._tracing_call = (id(frame), frame.f_code)  # The frame itself would keep the trace alive.

    def surroundings(self) -> contextlib.AbstractContextManager[None]:
        """Capture the trace for a new routine, whose thread enters it when its first turn comes."""
        if getattr(jax.config, "check_vma", False):
            raise RuntimeError(
                "Cannot start a routine under this shard_map: its check of varying axes cannot be handed to another "
                "thread, and gradients would be wrong. Pass check_vma=False to shard_map, or use jax.pmap."
            )
        return self._enter(self.trace(), jax.sharding.get_abstract_mesh())

    @contextlib.contextmanager
    def _enter(self, trace: Any, mesh: jax.sharding.AbstractMesh) -> Iterator[None]:
        self._await_turn(self.routines[HERE.routine])
        with jax.sharding.use_abstract_mesh(mesh), unstable.set_current_trace(trace):
            yield

    def _has_returned(self) -> bool:
        if self._tracing_call is None or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + WATCH_SECONDS / 2
        return all((id(frame), frame.f_code) != self._tracing_call for frame in _stack(self._thread))

    def make_ready(self, waiter: Waiter) -> None:
        self._deadlines.pop(waiter, None)
        if self.ended:
            waiter.open_gate()
        elif waiter.routine is self.root:
            self._ready_root = waiter
            self._root_passed_over = 0
        elif waiter not in self._ready:
            self._ready.append(waiter)

    def pass_on(self) -> None:
        """Give the turn to the next routine. The caller holds LOCK and the turn."""
        if self.ended:
            return
        if not self._ready and self._ready_root is None:
            self._break_stall()
        self._root_passed_over += 1
        if self._ready_root is not None and (not self._ready or self._root_passed_over > _PATIENCE):
            self._ready_root.open_gate()
            self._ready_root = None
        else:
            self._ready[0].open_gate()
            self._ready.popleft()

    def _break_stall(self) -> None:
        if self._deadlines:
            first = min(self._deadlines, key=self._deadlines.__getitem__)
            self._clock = self._deadlines[first]
            first.time_out()
            return
        waiters = [routine.waiter for routine in (self.root, *self.routines) if routine.waiter is not None]
        waiters[0].wake(error=deadlock_error(waiters, self.failures))
        for routine in self.routines:
            routine.cancel(self)

    def sleep(self, waiter: Waiter) -> None:
        try:
            with LOCK:
                if not waiter.asleep:
                    self.make_ready(waiter)
                elif waiter.timeout is not None:
                    self._deadlines[waiter] = self._clock + max(waiter.timeout, _TICK)
                self.pass_on()
            self._await_turn(waiter)
        except BaseException:
            self.end()
            raise

    def _await_turn(self, waiter: Waiter) -> None:
        while not waiter.gate.acquire(timeout=WATCH_SECONDS):
            if self._has_returned():
                self.end()
        if self.ended and not waiter.shielded:
            raise Cancelled

    def settle(self) -> None:
        """In the traced function itself, let the routines that are ready run first."""
        if self._ready and HERE.routine is self.root:
            self.sleep(Waiter((), None, self, shielded=True))

    def end(self) -> None:
        """Unwind the routines that are left when the function has returned or was interrupted."""
        with LOCK:
            self.ended = True
            self.failures.clear()
            for routine in self.routines:
                routine.cancel(self)
            while self._ready:
                self._ready.popleft().open_gate()


_TURNS: weakref.WeakKeyDictionary[Any, Turns] = weakref.WeakKeyDictionary()


def turns_of_trace() -> Turns:
    trace = unstable.find_top_trace(())
    with LOCK:
        if trace not in _TURNS:
            _TURNS[trace] = Turns(trace)
        return _TURNS[trace]
