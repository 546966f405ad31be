"""Runs the routines of one traced function one at a time, in an order that is the same at every trace.

Each routine is a thread that has been handed the function's trace. Only the one whose turn it is runs, so JAX sees
one sequential program, and values cross channels as tracers. The function itself goes last: nothing tells us when it
is about to return, so whenever it runs, the others have already gone as far as they can.
"""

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
from jax.extend.core import find_top_trace

from fnets._channels._waiting import (
    CANCELLED,
    HERE,
    LOCK,
    WATCH_SECONDS,
    Cancelled,
    Routine,
    Waitable,
    Waiter,
    deadlock_error,
)

_PATIENCE = 1000  # Turns that the function lets pass, in case its routines keep each other busy until it stops them.
_TICK = 1e-3  # The least that a timed wait lasts, so that a polling loop cannot hold the clock still.

with jax.core.eval_context():
    _EAGER = find_top_trace(())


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
        self.routines: dict[Routine, None] = {}
        self.failures: list[tuple[Routine, BaseException]] = []
        self.host_uses: dict[tuple[Waitable, bool], set[Routine]] = {}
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

    def enlist(self, routine: Routine) -> None:
        """Add a routine. The first one makes us find the call in JAX that owns the trace, so as to notice its end."""
        self.routines[routine] = None
        if self._tracing_call is None:
            trace = self.trace()
            for frame in _stack(self._thread):
                if _is_jax_call_holding(frame, trace):
                    self._tracing_call = (id(frame), frame.f_code)  # The frame itself would keep the trace alive.

    def _has_returned(self) -> bool:
        if self._tracing_call is None or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + WATCH_SECONDS / 2
        return all((id(frame), frame.f_code) != self._tracing_call for frame in _stack(self._thread))

    def make_ready(self, waiter: Waiter) -> None:
        self._deadlines.pop(waiter, None)
        if self.ended:
            waiter.gate.release()
        elif waiter.routine is self.root:
            self._ready_root, self._root_passed_over = waiter, 0
        else:
            self._ready.append(waiter)

    def pass_on(self) -> None:
        """Give the turn to the next routine. The caller holds LOCK and the turn."""
        if self.ended:
            return
        if not self._ready and self._ready_root is None:
            self._break_stall()
        self._root_passed_over += 1
        if self._ready_root is not None and (not self._ready or self._root_passed_over > _PATIENCE):
            waiter, self._ready_root = self._ready_root, None
        else:
            waiter = self._ready.popleft()
        waiter.gate.release()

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
        with LOCK:
            if waiter.asleep and waiter.timeout is not None:
                self._deadlines[waiter] = self._clock + max(waiter.timeout, _TICK)
            self.pass_on()
        self.await_turn(waiter)

    def await_turn(self, waiter: Waiter) -> None:
        try:
            while not waiter.gate.acquire(timeout=WATCH_SECONDS):
                if self._has_returned():
                    self.end()
        except BaseException:
            self.end()
            raise
        if self.ended and not waiter.shielded:
            raise Cancelled(CANCELLED)

    def settle(self) -> None:
        """In the traced function itself, let the routines that are ready run first."""
        if self._ready and HERE.routine is self.root:
            with LOCK:
                waiter = Waiter((), None, self, shielded=True)
                waiter.wake()
            waiter.sleep()

    def end(self) -> None:
        """Unwind the routines that are left when the function has returned or was interrupted."""
        with LOCK:
            self.ended = True
            self.failures.clear()
            for routine in self.routines:
                routine.cancel(self)
            while self._ready:
                self._ready.popleft().gate.release()


_TURNS: weakref.WeakKeyDictionary[Any, Turns] = weakref.WeakKeyDictionary()


def current_turns() -> Turns | None:
    """The scheduler of the innermost function being traced in this thread, or None on the host."""
    trace = find_top_trace(())
    if trace is _EAGER or trace is None:
        return None
    with LOCK:
        if trace not in _TURNS:
            _TURNS[trace] = Turns(trace)
        return _TURNS[trace]


def check_place(thing: Waitable, turns: Turns | None) -> None:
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
