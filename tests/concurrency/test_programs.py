"""Go's classic programs, eagerly and compiled, and a stress test."""

import random
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

from fnets.concurrency import Channel, ChannelClosed, Group, Mutex, go, select

pytestmark = pytest.mark.timeout(60)
both_ways = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@both_ways
def test_the_basic_program(run):
    def main():
        channel = Channel(dtype=jnp.int32)
        go(channel.send, jnp.int32(10))
        value, ok = channel.recv()
        channel.close()
        return value, ok

    assert run(main)() == (10, True)


@both_ways
def test_fibonacci_with_a_quit_channel(run):
    def main(x, y):
        numbers, stop = Channel(), Channel()

        def take_ten():
            taken = [numbers.recv()[0] for _ in range(10)]
            stop.send(None)
            return taken

        task = go(take_ten)
        while select((numbers, x), stop)[0] == 0:
            x, y = y, x + y
        return task.join()

    assert run(main)(0, 1) == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


@both_ways
def test_a_daisy_chain_of_100(run):
    def main(x):
        leftmost = left = Channel()
        for _ in range(100):
            right = Channel()
            go(lambda left, right: left.send(right.recv()[0] + 1), left, right)
            left = right
        go(left.send, x)
        return leftmost.recv()[0]

    assert run(main)(1) == 101


@both_ways
def test_a_worker_pool(run):
    def main(x):
        jobs, mutex, results = Channel(2), Mutex(), {}

        def work():
            for number, value in jobs:
                with mutex:
                    results[number] = value * value

        with Group() as group:
            for _ in range(3):
                group.go(work)
            for number in range(9):
                jobs.send((number, x + number))
            jobs.close()
        return [results[number] for number in range(9)]

    assert run(main)(1) == [n * n for n in range(1, 10)]


@pytest.mark.parametrize("seed", range(5))
def test_no_value_is_lost_or_repeated_under_stress(seed):
    channels = [Channel(capacity) for capacity in (0, 0, 1, 5)]
    plan = random.Random(seed)
    closings = dict(zip(plan.sample(range(100, 400), 3), plan.sample(channels, 3), strict=True))
    (last,) = set(channels) - set(closings.values())

    def patience(rng):
        return rng.choice([0, 1e-5, 1e-4, 1e-3])

    def send(who):
        rng, sent = random.Random(f"{seed} sender {who}"), []
        for count in range(400):
            if who == 0 and count in closings:
                closings[count].close()
            one, other = rng.sample(channels, 2)
            try:
                match rng.randrange(4):
                    case 0:
                        one.send((who, count), timeout=patience(rng))
                        used = one
                    case 1:
                        used = one if one.try_send((who, count)) else None
                    case 2:
                        used = (one, other)[select((one, (who, count)), (other, (who, count)))[0]]
                    case 3:
                        used = (one, None)[select((one, (who, count)), default=True)[0]]
            except (TimeoutError, ChannelClosed):
                continue
            if used is not None:
                sent.append((used, who, count))
        return sent

    def receive(who):
        rng, live, received = random.Random(f"{seed} receiver {who}"), list(channels), []
        while live:
            try:
                if rng.random() < 0.5:
                    index = rng.randrange(len(live))
                    value, ok = live[index].recv(timeout=patience(rng))
                else:
                    index, value, ok = select(*live, timeout=rng.choice([None, patience(rng)]))
            except TimeoutError:
                continue
            if ok:
                received.append((live[index], *value))
            else:
                del live[index]
        return received

    with Group() as group:
        receivers = [group.go(receive, who) for who in range(6)]
        senders = [group.go(send, who) for who in range(8)]
        sent = [item for task in senders for item in task.join()]
        last.close()
    assert len(sent) > 100
    assert Counter(item for task in receivers for item in task.join()) == Counter(sent)
    for task in receivers:
        latest = {}
        for channel, who, count in task.join():
            assert count > latest.get((channel, who), -1)
            latest[channel, who] = count
