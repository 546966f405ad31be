"""Ctrl-C at any moment leaves every wait able to end, no value duplicated, no offer queued and no mutex held."""

import contextlib
import gc
import inspect
import itertools
import random
import signal
import sys
import threading
import time

import jax
import pytest

from fnets._concurrency.waiting import HERE, SLEEPERS
from fnets.concurrency import Channel, ChannelClosed, Group, Mutex, go, select

pytestmark = pytest.mark.timeout(120, method="thread")  # The other method needs the timer that these tests use.
LONG = 5  # Seconds after which a wait counts as stuck.


def until_asleep(count):
    deadline = time.monotonic() + LONG
    while len(SLEEPERS) < count:
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def close(channel):
    with contextlib.suppress(ChannelClosed):
        channel.close()


# A scenario prepares, yields the action to interrupt, and then checks what is left.


def sending(send, capacity):
    channel = Channel(capacity)
    receivers = [go(list, channel) for _ in range(2)]
    until_asleep(2)
    yield lambda: [send(channel, n) for n in range(4)]
    channel.close()
    received = sorted(n for task in receivers for n in task.join(timeout=LONG))
    assert received == list(range(len(received)))


def receiving(receive, capacity):
    channel, received = Channel(capacity), []
    sender = go(lambda: ([channel.send(n) for n in range(5)], channel.close()))
    until_asleep(1)
    yield lambda: [received.append(receive(channel)) for _ in range(3)]
    received += go(list, channel).join(timeout=LONG)
    sender.join(timeout=LONG)
    assert received == sorted(set(received)) and len(received) >= 4


def timing_out():
    first, second = Channel(), Channel()

    def wait():
        with contextlib.suppress(TimeoutError):
            select(first, (second, 1), timeout=0)

    yield wait
    assert select((first, 1), second, default=True)[0] == -1


def closing():
    channel = Channel()
    receivers = [go(channel.recv) for _ in range(3)]
    until_asleep(3)
    yield channel.close
    close(channel)
    assert [task.join(timeout=LONG) for task in receivers] == [(None, False)] * 3


def locking(rivals):
    mutex, stop = Mutex(), []

    def hold():
        with mutex:
            time.sleep(0.0002)

    def compete():
        while not stop:
            hold()

    tasks = [go(compete) for _ in range(rivals)]
    yield hold
    stop.append(True)
    for task in (*tasks, go(hold)):
        task.join(timeout=LONG)


def unlocking():
    mutex = Mutex()
    mutex.lock()
    rivals = [go(lambda: (mutex.lock(), mutex.unlock())) for _ in range(2)]
    until_asleep(2)
    yield mutex.unlock
    with contextlib.suppress(RuntimeError):  # A call that is interrupted on entry has not begun.
        mutex.unlock()
    for task in rivals:
        task.join(timeout=LONG)


def joining():
    task = go(lambda: time.sleep(0.001) or "result")
    yield task.join
    assert task.join(timeout=LONG) == "result"


def starting():
    tasks = []
    with Group() as group:
        yield lambda: tasks.append(group.go(int))


def grouping():
    channel, group, tasks = Channel(), Group(), []

    def block():
        with group:
            tasks.append(group.go(channel.recv))
            tasks.append(group.go(channel.send, 1))

    yield block
    with pytest.raises(RuntimeError, match="not open"):
        group.go(int)


SCENARIOS = {
    "send": lambda: sending(Channel.send, 0),
    "try_send": lambda: sending(Channel.try_send, 1),
    "select to send": lambda: sending(lambda channel, n: select(Channel(), (channel, n)), 0),
    "recv": lambda: receiving(lambda channel: channel.recv()[0], 0),
    "buffered recv": lambda: receiving(lambda channel: channel.recv()[0], 2),
    "select to receive": lambda: receiving(lambda channel: select(Channel(), channel)[1], 0),
    "timeout": timing_out,
    "close": closing,
    "free mutex": lambda: locking(0),
    "busy mutex": lambda: locking(2),
    "unlock": unlocking,
    "join": joining,
    "go": starting,
    "group": grouping,
}


def survives(scenario, run_interrupted):
    """Play the scenario, check the state of the process, and return whether the interrupt came."""
    before = set(threading.enumerate())
    steps = scenario()
    interruption = run_interrupted(next(steps))  # It is kept, with its frames, as a notebook keeps it.
    next(steps, None)
    deadline = time.monotonic() + LONG
    while set(threading.enumerate()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.0002)
    assert not SLEEPERS and not HERE.routine.open_groups and not HERE.routine.stopped_by
    return interruption is not None


def at_step(number, within=""):
    """Interrupt at the given one of the entries to functions and returns from built-ins, where signals are handled."""

    def run(action):
        steps = itertools.count()

        def watch(frame, event, _):
            if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Dropping one counts as a call, yet handles no signal.
                return
            if event in ("call", "c_return") and within in frame.f_code.co_filename and next(steps) == number:
                raise KeyboardInterrupt

        try:
            sys.setprofile(watch)
            action()
            sys.setprofile(None)
        except KeyboardInterrupt as interruption:
            return interruption
        finally:
            sys.setprofile(None)
        assert next(steps) <= number, "the interrupt was swallowed"
        return None

    return run


def after(seconds):
    def run(action):
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            action()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt as interruption:
            return interruption
        finally:
            signal.signal(signal.SIGALRM, previous)
        return None

    return run


@pytest.fixture
def no_finalizers():
    """Python discards an exception in a finalizer, so keep those of earlier garbage out of the way."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_interrupt_at_every_step(name, no_finalizers):
    number = 0
    while survives(SCENARIOS[name], at_step(number)):
        number += 1
    assert number > 5


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("name", SCENARIOS)
def test_real_signals(name, no_finalizers):
    rng = random.Random(0)
    interrupted = [survives(SCENARIOS[name], after(10 ** rng.uniform(-6, -3.3))) for _ in range(60)]
    assert any(interrupted)


def test_an_interrupt_in_a_traced_function_ends_its_routines(no_finalizers, monkeypatch):
    monkeypatch.setattr("fnets._concurrency.tracing.WATCH_SECONDS", 0.002)
    kept = []

    def relay(x):
        kept.append(channel := Channel())
        with Group() as group:
            kept.append(group.go(channel.send, x))
            return channel.recv()[0]

    def tracing():
        yield lambda: jax.make_jaxpr(lambda x: relay(x))(1.0)

    number = 0
    while survives(tracing, at_step(number, within="_concurrency")):
        number += 1
    assert number > 50


def test_only_a_with_statement_releases_a_mutex():
    mutex = Mutex()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mutex)
        assert hasattr(mutex, "__exit__")
        with pytest.raises(RuntimeError, match="deadlock"), mutex:
            pass
        with pytest.raises(TimeoutError):
            go(mutex.lock, timeout=0.01).join()
    go(mutex.lock, timeout=LONG).join()
