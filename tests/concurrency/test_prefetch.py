import itertools
import subprocess
import sys
import threading
import time

import pytest

from fnets._concurrency import Channel, prefetched

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize("ahead", [1, 3])
def test_items_come_in_order_and_only_so_many_are_made_ahead(ahead, until_asleep):
    made, before = [], set(threading.enumerate())
    with prefetched((made.append(n) or n for n in itertools.count()), ahead=ahead) as items:
        assert [next(items) for _ in range(5)] == [0, 1, 2, 3, 4]
        until_asleep(1)
    assert len(made) == 5 + ahead
    assert set(threading.enumerate()) <= before


def test_nothing_ahead_is_refused():
    with pytest.raises(ValueError, match="ahead is 0"), prefetched([], ahead=0):
        pass


def test_each_pause_gives_none():
    source = Channel(1)
    with prefetched(source, pause=0.01) as items:
        assert [next(items) for _ in range(3)] == [None] * 3
        source.send("late")
        source.close()
        assert [item for item in items if item is not None] == ["late"]


@pytest.mark.parametrize("kind", [KeyError, TimeoutError, SystemExit])
def test_the_producers_exception_follows_its_items(kind):
    def failing():
        yield 1
        raise kind("from the producer")

    with prefetched(failing(), pause=30) as items:
        assert next(items) == 1
        with pytest.raises(kind, match="from the producer"):
            next(items)


def test_a_stuck_producer_is_left_behind_and_ends_silently(monkeypatch):
    reports, data, before = [], threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", reports.append)

    def stuck():
        yield 1
        data.wait()
        raise KeyError

    with prefetched(stuck()) as items:
        next(items)
        start = time.monotonic()
    assert time.monotonic() - start < 3
    (producer,) = set(threading.enumerate()) - before
    data.set()
    producer.join()
    assert reports == []


@pytest.mark.thinned
@pytest.mark.parametrize("stream", ["sys.stdin", "sys.stdin.buffer"])
def test_an_input_with_no_data_does_not_keep_the_process_from_ending(stream):
    program = f"""
import signal, sys
from fnets._concurrency import prefetched
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
with prefetched({stream}, pause=0.05) as lines:
    for line in lines:
        signal.raise_signal(signal.SIGTERM)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert (process.wait(30), process.stderr.read()) == (3, b"")
