"""No test of concurrency can hang, or leave a routine behind."""

import threading
import time

import pytest

from fnets._concurrency.waiting import SLEEPERS


@pytest.fixture(autouse=True)
def no_routine_is_left():
    before = set(threading.enumerate())
    yield
    deadline = time.monotonic() + 10
    # Not `join`: after an interrupted `go`, the thread may be listed before it has started.
    while left := [thread.name for thread in set(threading.enumerate()) - before if thread.name.startswith("fnets")]:
        assert time.monotonic() < deadline, f"{left} outlived their test"
        time.sleep(0.001)


@pytest.fixture
def until_asleep():
    """A function that returns once so many routines are waiting; the test's time limit bounds it."""

    def wait(count):
        while len(SLEEPERS) < count:
            time.sleep(0.001)

    return wait
