"""What depends on the whole process: deadlock, Ctrl-C, the exit, and a JAX that lacks a name."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, threading, time
import jax, jax.numpy as jnp
from fnets._concurrency.waiting import SLEEPERS
from fnets.concurrency import Channel, Group, go

signal.signal(signal.SIGINT, signal.default_int_handler)

def until_asleep(count):
    while len(SLEEPERS) < count:
        time.sleep(0.001)

def interrupt(count):
    until_asleep(count)
    os.kill(os.getpid(), signal.SIGINT)

def relay(source, target):
    target.send(source.recv())

def fail():
    raise KeyError("held to the end")

ping, pong = Channel(name="ping"), Channel(name="pong")
try:
    with Group(name="players") as group:
        group.go(relay, ping, pong)
        group.go(relay, pong, ping)
except RuntimeError as error:
    print(error)

try:
    go(interrupt, 1)
    ping.recv()
except KeyboardInterrupt:
    print("interrupted a receive", len(SLEEPERS))

numbers = Channel(dtype=jnp.float32, shape=())
try:
    go(interrupt, 1)
    jax.jit(lambda: numbers.recv()[0])().block_until_ready()
except (KeyboardInterrupt, jax.errors.JaxRuntimeError) as error:
    print("interrupted a program True",
        "cancelled a program", "KeyboardInterrupt" in repr(error))

# A program whose input is not ready yet runs on a thread of JAX's.
square = jax.jit(lambda x: x @ x @ x @ x)
receive = jax.jit(lambda x: x.sum() + numbers.recv()[0]).lower(jnp.ones((600, 600))).compile()
try:
    with Group() as group:
        group.go(lambda: receive(square(jnp.ones((600, 600)))).block_until_ready())
        until_asleep(1)
        raise KeyError
except KeyError:
    print("cancelled a program")

try:
    with Group() as group:
        group.go(ping.recv)
        group.go(lambda: (interrupt(2), time.sleep(1000)))
except KeyboardInterrupt:
    print("interrupted a group", len(SLEEPERS))

held = go(fail)
go(pong.recv)
go(jax.jit(numbers.recv))
until_asleep(2)
"""


@pytest.mark.slow
def test_deadlock_ctrl_c_and_exit():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    for line in [
        "deadlock",
        "MainThread waits to leave the group 'players'",
        "routine 1 (relay) waits to receive from the channel 'ping'",
        "routine 2 (relay) waits to receive from the channel 'pong'",
        "interrupted a receive 0",
        "interrupted a group 0",
        "interrupted a program True",
        "cancelled a program",
    ]:
        assert line in done.stdout
    assert done.stderr.count("KeyError: 'held to the end'") == 1


WITHOUT_A_NAME = """
import sys
import jax, jax.extend.core
del {name}
from fnets.concurrency import Channel, Group, Mutex, go, select

channel = Channel(1)
with Group() as group, Mutex():
    group.go(channel.send, jax.numpy.ones(2))
    assert select(channel)[1].sum() == 2
assert not {{"fnets._concurrency.tracing", "fnets._concurrency.callbacks", "flax"}} & set(sys.modules)

for feature in (lambda x: go(abs, x).join(), channel.send):
    try:
        jax.jit(feature)(1.0)
        print("works")
    except AttributeError as error:
        print(error.name)
"""


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "routines_and_host_channels"),
    [
        ("jax.interpreters.batching.fancy_primitive_batchers", "works fancy_primitive_batchers"),
        ("jax.extend.core.set_current_trace", "set_current_trace works"),
        ("jax.extend.core.find_top_trace", "find_top_trace find_top_trace"),
    ],
)
def test_only_traced_features_need_the_unstable_names_of_jax(name, routines_and_host_channels):
    program = WITHOUT_A_NAME.format(name=name)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == routines_and_host_channels.split(), done.stderr
