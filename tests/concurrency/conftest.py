"""No test of concurrency can hang, or leave a routine behind."""

import threading
import time

import pytest

from fnets._concurrency.waiting import SLEEPERS


@pytest.fixture(autouse=True)
def no_routine_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("fnets"):
            thread.join(10)
            assert not thread.is_alive(), f"{thread.name} outlived its test"


@pytest.fixture
def until_asleep():
    """A function that returns once so many routines are waiting; the test's time limit bounds it."""

    def wait(count):
        while len(SLEEPERS) < count:
            time.sleep(0.001)

    return wait
