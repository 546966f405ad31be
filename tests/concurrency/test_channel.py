import gc
import weakref
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

from fnets.concurrency import Channel, ChannelClosed, Group, go, select

pytestmark = pytest.mark.timeout(60)


def test_a_routine_sends_ten():
    channel = Channel()
    task = go(channel.send, 10)
    assert channel.recv() == (10, True)
    channel.close()
    assert task.join() is None


def test_close_wakes_two_receivers(until_asleep):
    channel = Channel()
    tasks = [go(channel.recv) for _ in range(2)]
    until_asleep(2)
    channel.close()
    assert [task.join() for task in tasks] == [(None, False)] * 2


def test_buffered_values_survive_a_close():
    channel = Channel(capacity=2)
    channel.send(5)
    channel.close()
    assert channel.recv() == (5, True)
    assert channel.recv() == (None, False)
    with pytest.raises(ChannelClosed, match="made at test_channel.py:.*try_send"):
        channel.send(6)
    assert channel.try_send(6) is False
    with pytest.raises(ChannelClosed, match="again"):
        channel.close()


def test_close_refuses_waiting_senders(until_asleep):
    channel = Channel(capacity=1)
    channel.send("kept")
    raising, trying, selecting = go(channel.send, 1), go(channel.try_send, 2), go(select, (channel, 3))
    until_asleep(3)
    channel.close()
    for task in (raising, selecting):
        with pytest.raises(ChannelClosed):
            task.join()
    assert trying.join() is False
    assert list(channel) == ["kept"]


@pytest.mark.parametrize("capacity", [0, 2])
def test_waiting_senders_are_served_in_order(capacity, until_asleep):
    channel = Channel(capacity)
    for value in range(capacity):
        channel.send(value)
    with Group() as group:
        for count in range(5):
            group.go(channel.send, capacity + count)
            until_asleep(count + 1)
        assert [channel.recv()[0] for _ in range(capacity + 5)] == list(range(capacity + 5))


def test_waiting_receivers_are_served_in_order(until_asleep):
    channel, tasks = Channel(), []
    for count in range(5):
        tasks.append(go(channel.recv))
        until_asleep(count + 1)
    for value in range(5):
        channel.send(value)
    assert [task.join()[0] for task in tasks] == list(range(5))


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_wait_that_times_out_leaves_no_trace(timeout):
    channel = Channel(name="jobs")
    with pytest.raises(TimeoutError, match="to send on the channel 'jobs'"):
        channel.send(1, timeout=timeout)
    with pytest.raises(TimeoutError, match="to receive from the channel 'jobs'"):
        channel.recv(timeout=timeout)
    with pytest.raises(TimeoutError, match="receive from .* or to send on"):
        select(channel, (channel, 2), timeout=timeout)
    assert select(channel, (channel, 3), default=True) == (-1, None, False)


def test_any_value_arrives_as_it_is():
    values = [None, False, jnp.arange(3), {"x": np.ones(2)}, {1: "a", "b": 2}, object()]
    channel = Channel(len(values))
    for value in values:
        channel.send(value)
    channel.close()
    assert [id(value) for value in channel] == [id(value) for value in values]


def test_a_received_value_is_freed_without_the_collector(until_asleep):
    channel, references = Channel(), []

    def produce():
        batch = np.ones(3)
        references.append(weakref.ref(batch))
        channel.send(batch)

    gc.disable()
    try:
        task = go(produce)
        until_asleep(1)
        channel.recv()
        task.join()
        assert references[0]() is None
    finally:
        gc.enable()


def test_dtype_and_shape_are_checked_in_every_leaf():
    channel = Channel(4, dtype=jnp.float32, shape=(None, 2))
    good = np.ones((5, 2), np.float32)
    channel.send({"a": good, "b": jnp.ones((0, 2))})
    with pytest.raises(TypeError, match=r"value\['b'\] .* has dtype int32, but the channel carries float32"):
        channel.send({"a": good, "b": good.astype(np.int32)})
    with pytest.raises(ValueError, match=r"shape \(2, 5\), but the channel carries \(None, 2\)"):
        channel.try_send(good.T)
    with pytest.raises(TypeError, match="is a str"):
        select((channel, "text"))
    channel.close()
    assert len(list(channel)) == 1


def test_python_numbers_fit_as_they_do_in_jax():
    whole, real = Channel(1, dtype=int, shape=()), Channel(1, dtype=jnp.bfloat16)
    assert whole.try_send(10) and real.try_send(10)
    with pytest.raises(TypeError, match="Python float"):
        whole.send(1.5)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: Channel(-1), ValueError, "capacity is -1"),
        (lambda: Channel("int32"), TypeError, "dtype="),
        (lambda: Channel(shape=3), ValueError, "tuple of sizes"),
        (lambda: Channel().recv(timeout=-1), ValueError, "timeout is -1"),
        (lambda: Channel().send(1, timeout=float("nan")), ValueError, "timeout is nan"),
        (lambda: select(None), ValueError, "for ever"),
        (lambda: select([Channel()]), TypeError, "Case 0 of select is a list"),
        (lambda: select(Channel(), default=True, timeout=1), ValueError, "one of them"),
        (lambda: go(3), TypeError, r"go\(f, a, b\)"),
    ],
)
def test_mistakes_are_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_select_performs_one_case_and_is_fair():
    sources, sink, closed = [Channel(3000), Channel(3000)], Channel(3000), Channel()
    closed.close()
    for value in range(3000):
        for source in sources:
            source.send(value)
    counts = Counter(select(*sources, None, (sink, 0), closed, Channel())[0] for _ in range(3000))
    assert set(counts) == {0, 1, 3, 4}
    assert all(550 < count < 950 for count in counts.values())  # Eight standard deviations.
    sink.close()
    assert len(list(sink)) == counts[3]
    assert [source.recv()[0] for source in sources] == [counts[0], counts[1]]


def test_two_selects_meet():
    left, right = Channel(), Channel()
    task = go(select, (left, "a"), right)
    mine = select(left, (right, "b"))
    assert (mine, task.join()) in [((0, "a", True), (0, None, True)), ((1, None, True), (1, "b", True))]
