import threading
import time

import jax
import jax.numpy as jnp
import pytest

from fnets.concurrency import Channel, Group, Mutex, go

pytestmark = pytest.mark.timeout(60)


def fail(error):
    raise error


def test_join_gives_the_result_or_the_exception_every_time():
    good, bad = go(int, "11", base=2), go(fail, KeyError("lost"))
    for _ in range(2):
        assert good.join() == 3
        with pytest.raises(KeyError, match="lost"):
            bad.join()


def test_a_routine_outlives_a_join_that_times_out():
    channel = Channel()
    task = go(channel.recv)
    with pytest.raises(TimeoutError, match=r"to join routine \d+ \(recv\)"):
        task.join(timeout=0.01)
    channel.send(1)
    assert task.join() == (1, True)


@pytest.mark.parametrize("dropped_first", [True, False])
def test_an_exception_that_nobody_joins_is_reported(monkeypatch, dropped_first):
    reports, start = Channel(2), Channel()
    monkeypatch.setattr(threading, "excepthook", lambda report: reports.send(report.exc_value))
    error = KeyError("unjoined")
    task = go(lambda: (start.recv(), fail(error)))
    if not dropped_first:
        start.close()
        while "running" in repr(task):
            time.sleep(0.001)
    del task
    if dropped_first:
        start.close()
    assert reports.recv(timeout=20) == (error, True)


def test_a_routine_has_the_settings_of_its_starter():
    device = jax.devices()[2]
    with jax.enable_x64(True), jax.default_device(device):
        made = go(jnp.ones, 2).join()
    assert (made.dtype, made.devices()) == (jnp.float64, {device})
    assert go(jnp.ones, 2).join().dtype == jnp.float32


def test_a_routine_has_the_mesh_and_the_random_numbers_of_its_starter():
    def settings():
        return jax.sharding.get_mesh(), jax.config.jax_threefry_partitionable

    with jax.set_mesh(jax.make_mesh((1,), ("x",))), jax.threefry_partitionable(False):
        assert go(settings).join() == settings()


def test_a_group_waits_for_routines_that_its_routines_start():
    seen = []

    def count_down(n):
        seen.append(n)
        if n:
            group.go(count_down, n - 1)

    before = set(threading.enumerate())
    with Group() as group:
        group.go(count_down, 5)
    assert seen == [5, 4, 3, 2, 1, 0]
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="not open"):
        group.go(print)
    with pytest.raises(RuntimeError, match="second time"), group:
        pass


def test_one_failure_wakes_the_block_and_every_kind_of_waiter(until_asleep):
    silent, full, mutex, unwound = Channel(), Channel(), Mutex(), []

    def guarded(wait, *args):
        try:
            wait(*args)
        except Exception:
            unwound.append("caught")
        finally:
            unwound.append("unwound")

    def nested():
        with Group() as inner:
            inner.go(guarded, silent.recv)

    with pytest.raises(KeyError, match="first") as raised, mutex, Group() as group:
        receiver = group.go(guarded, silent.recv)
        group.go(guarded, full.send, 1)
        group.go(guarded, mutex.lock)
        group.go(nested)
        group.go(lambda: (until_asleep(6), fail(KeyError("first"))))
        silent.recv()
    assert unwound == ["unwound"] * 4
    assert not hasattr(raised.value, "__notes__")
    with pytest.raises(RuntimeError, match="cancelled"):
        receiver.join()
    assert Channel(1).try_send("the block's thread is no longer cancelled")


def test_a_failure_of_the_block_stops_a_routine_that_never_waits():
    def spin():
        channel = Channel(1)
        while True:
            channel.send(1)
            channel.recv()

    with pytest.raises(KeyError), Group() as group:
        group.go(spin)
        raise KeyError


def test_further_failures_become_notes():
    with pytest.raises(LookupError) as raised, Group() as group:
        group.go(fail, KeyError("one"))
        group.go(fail, IndexError("two"))
    text = repr(raised.value) + "".join(raised.value.__notes__)
    assert "one" in text and "two" in text


def test_the_cause_is_raised_rather_than_the_closed_channel():
    channel = Channel()

    def consume():
        channel.close()
        while "running" in repr(producer):
            time.sleep(0.001)
        raise KeyError("cause")

    with pytest.raises(KeyError, match="cause"), Group() as group:
        producer = group.go(channel.send, 1)
        group.go(consume)


def test_cancel_ends_a_group_quietly():
    channel = Channel()
    with Group() as group:
        group.go(lambda: [channel.send(n) for n in range(1000)])
        first = channel.recv()
        group.cancel()
        channel.recv()
        first = "not reached"
    assert first == (0, True)


def test_a_generator_that_is_dropped_stops_its_group():
    def numbers():
        channel = Channel(2)
        with Group() as group:
            group.go(lambda: [channel.send(n) for n in range(1000)])
            yield from channel

    before = set(threading.enumerate())
    stream = numbers()
    assert next(stream) == 0
    stream.close()
    assert set(threading.enumerate()) <= before


def test_a_mutex_excludes():
    mutex, total = Mutex(), [0]

    def add():
        for _ in range(50):
            with mutex:
                seen = total[0]
                time.sleep(0)
                total[0] = seen + 1

    with Group() as group:
        for _ in range(4):
            group.go(add)
    assert total == [200]


def test_a_mutex_belongs_to_its_holder():
    mutex = Mutex(name="table")
    with pytest.raises(RuntimeError, match="nobody holds it"):
        mutex.unlock()
    with mutex:
        with pytest.raises(RuntimeError, match="Cannot unlock the mutex 'table'"):
            go(mutex.unlock).join()
        with pytest.raises(TimeoutError):
            go(mutex.lock, timeout=0.01).join()
        with pytest.raises(RuntimeError, match="deadlock"):
            mutex.lock()


def test_a_ring_of_locks_is_named():
    a, b, meeting = Mutex(name="a"), Mutex(name="b"), threading.Barrier(2, timeout=20)

    def cross(first, second):
        with first:
            meeting.wait()
            with second:
                pass

    with pytest.raises(RuntimeError, match="deadlock") as raised, Group() as group:
        group.go(cross, a, b)
        group.go(cross, b, a)
    for name in "ab":
        assert f"(cross) waits to lock the mutex '{name}', which needs routine" in str(raised.value)


def test_waiting_for_a_plain_thread_is_no_deadlock():
    channel = Channel()
    threading.Timer(0.3, channel.send, [1]).start()
    with Group() as group:
        task = group.go(channel.recv)
    assert task.join() == (1, True)
