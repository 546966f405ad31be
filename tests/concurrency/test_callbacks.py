"""Compiled programs that use channels of the host."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged
from fnets.concurrency import Channel, Group, go, select

pytestmark = pytest.mark.timeout(60)


def scalars(capacity=0, **options):
    return Channel(capacity, dtype=jnp.float32, shape=(), **options)


@contextlib.contextmanager
def program_fails(match):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match):
        yield
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def test_a_program_sends_and_receives_each_time_it_runs():
    inbox, outbox = scalars(2), scalars(2)

    @jax.jit
    def double():
        value, ok = inbox.recv()
        return ok, outbox.try_send(2 * value)

    for value in (1, 2):
        inbox.send(value)
        assert double() == (True, True)
    inbox.close()
    outbox.close()
    statuses = double()
    assert statuses == (False, False) and all(isinstance(status, jax.Array) for status in statuses)
    assert list(outbox) == [2, 4]


def test_two_scans_meet_on_a_channel():
    channel = Channel(dtype=jnp.float32, shape=(64,))

    @jax.jit
    def produce(x):
        jax.lax.scan(lambda x, _: (x + 1, channel.send(x)), x, length=3)
        channel.close()

    with Group() as group:
        group.go(produce, np.ones(64, np.float32))
        values, oks = jax.jit(lambda: jax.lax.scan(lambda *_: (None, channel.recv()), None, length=5)[1])()
        assert values[:, 0].tolist() == [1, 2, 3, 0, 0]
    assert oks.tolist() == [True] * 3 + [False] * 2


def test_values_sent_from_a_loop_are_copies():
    channel = Channel(4)
    jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: (channel.send(("x", x)), x + 1)[1], x))(jnp.zeros(4096))
    assert [(name, x[0]) for name, x in (channel.recv()[0] for _ in range(4))] == [("x", n) for n in range(4)]


def test_a_pytree_with_a_ragged_makes_the_round_trip():
    inbox, outbox = Channel(1), Channel(1)
    batch = {"words": Ragged.from_sequences([[1, 2], []]), "label": np.arange(2)}
    inbox.send(batch)
    jax.jit(lambda: outbox.send(inbox.recv(like=batch)[0]))()
    echo, _ = outbox.recv()
    assert (echo["words"].to_list(), echo["label"].tolist()) == ([[1, 2], []], [0, 1])


def test_a_program_selects_as_it_runs():
    first, second, out = scalars(1), scalars(1), scalars(1)
    poll = jax.jit(lambda x: select(first, second, (out, x), default=True))
    assert poll(5.0) == (2, 0, True)
    assert poll(6.0) == (-1, 0, False)
    second.send(7.0)
    assert poll(6.0) == (1, 7, True)
    assert out.recv() == (5, True)


def test_failures_of_a_running_program_carry_their_reason():
    closed, wrong = scalars(name="closed"), Channel(1)
    closed.close()
    wrong.send(np.ones(3, np.float32))
    with program_fails("Cannot send on the channel 'closed'"):
        jax.jit(lambda x: (closed.send(x), x)[1])(1.0).block_until_ready()
    with program_fails(r"expects float32\[2\] .* received float32\[3\]"):
        jax.jit(lambda: wrong.recv(like=jnp.ones(2))[0])().block_until_ready()
    with program_fails("Waited 0.01 s"):
        jax.jit(lambda: wrong.recv(like=0.0, timeout=0.01)[0])().block_until_ready()


@pytest.mark.parametrize(
    ("value", "like", "message"),
    [
        (None, 0, "received None"),
        (np.int64(2**32 + 5), 0, "4294967301, which does not fit int32"),
        (2**32 + 5, 0, "4294967301, which does not fit int32"),
        (2**24 + 1, 0.0, "16777217, which does not fit float32"),
        (1.7e9 + np.arange(2.0), np.zeros(2), "float32 would move"),
        (Ragged.from_sequences([1.7e9 + np.arange(2.0)]), Ragged.from_sequences([[0.0, 0.0]]), "float32 would move"),
    ],
)
def test_a_value_that_would_change_on_its_way_into_a_program_is_refused(value, like, message):
    channel = Channel(1)
    channel.send(value)
    with program_fails(message):
        jax.block_until_ready(jax.jit(lambda: channel.recv(like=like)[0])())


def test_a_value_that_would_change_on_its_way_out_of_a_program_is_refused():
    channel = Channel(1)
    with pytest.raises(ValueError, match="1099511627776, which does not fit int32"):
        jax.make_jaxpr(lambda: channel.send(np.int64(2**40)))()


def test_ordinary_numbers_of_64_bits_reach_a_program():
    channel = Channel(1)
    value = {"x": np.linspace(0, 1, 3), "n": np.int64(5)}
    channel.send(value)
    found = jax.jit(lambda: channel.recv(like=value)[0])()
    assert found["x"].tolist() == [0, 0.5, 1] and found["n"] == 5


def test_a_failure_wakes_a_routine_inside_a_program(until_asleep):
    channel = scalars()
    with pytest.raises(KeyError) as raised, Group() as group:
        group.go(jax.jit(channel.recv))
        until_asleep(1)
        raise KeyError
    assert not hasattr(raised.value, "__notes__")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_gradient_is_never_silently_zero(wrap):
    log = scalars(1, name="log")
    with pytest.raises(TypeError, match="sent on the channel 'log'.*stop_gradient"):
        jax.grad(wrap(lambda x: (log.send(x), x)[1]))(1.0)

    def scaled(x):
        log.send(jax.lax.stop_gradient(3 * x))
        return x * log.recv()[0]

    assert jax.grad(wrap(scaled))(2.0) == 6


def three_times(f):
    return lambda w: jax.lax.scan(lambda *_: (None, f(w)), None, length=3)[1].sum()


def loss_on_channels():
    """A loss that receives 1, 2, 3, 4 in turn and sends each back, and a function that closes and lists both ends."""
    inbox, outbox = scalars(4), Channel(8)
    for value in (1.0, 2.0, 3.0, 4.0):
        inbox.send(value)

    def loss(w):
        value = inbox.recv(timeout=20)[0]
        outbox.send(value)
        return w * value

    def left_and_sent():
        jax.effects_barrier()
        inbox.close()
        outbox.close()
        return list(inbox), list(outbox)

    return loss, left_and_sent


def test_a_loop_may_hold_a_gradient():
    loss, left_and_sent = loss_on_channels()
    assert jax.jit(three_times(jax.grad(loss)))(1.0) == 6
    assert left_and_sent() == ([4], [1, 2, 3])


def test_the_gradient_of_a_scan_is_exact_or_refused_where_jax_would_move_the_calls():
    loss, left_and_sent = loss_on_channels()
    if jax.__version_info__ < (0, 11):
        with pytest.raises(TypeError, match="loop that is differentiated"):
            jax.grad(three_times(loss))(1.0)
        assert left_and_sent() == ([1, 2, 3, 4], [])
    else:
        assert jax.grad(three_times(loss))(1.0) == 6
        assert left_and_sent() == ([4], [1, 2, 3])


def test_the_gradient_of_a_while_loop_is_refused():
    loss, _ = loss_on_channels()
    with pytest.raises(TypeError, match="loop that is differentiated"):
        jax.grad(lambda w: jax.lax.while_loop(lambda w: w < 5, loss, w))(1.0)


def test_what_cannot_reach_the_host_is_refused():
    channel, untyped, whole = scalars(1), Channel(1), Channel(dtype=jnp.int32, shape=())
    with pytest.raises(TypeError, match="Cannot export .* lives on the host"):
        jax.export.export(jax.jit(channel.recv))()
    with pytest.raises(TypeError, match="under vmap"):
        jax.vmap(channel.send)(jnp.ones(2))
    with pytest.raises(TypeError, match="like="):
        jax.jit(untyped.recv)()
    with pytest.raises(TypeError, match="while_loop"):
        jax.jit(lambda: list(channel))()
    with pytest.raises(TypeError, match="has dtype int32"):
        jax.jit(channel.send)(1)
    with pytest.raises(TypeError, match="Cannot send a SimpleNamespace"):
        jax.jit(lambda x: untyped.send(types.SimpleNamespace(x=x)))(1.0)
    with pytest.raises(RuntimeError, match="one select for each kind"):
        jax.jit(lambda: select(channel, Channel()))()
    with pytest.raises(TypeError, match="must have one type"):
        jax.jit(lambda: select(channel, whole))()


def test_a_tracer_is_refused_on_the_host():
    escaped = []
    jax.jit(escaped.append)(1.0)
    with pytest.raises(TypeError, match="Cannot send a tracer"):
        Channel(1).send({"x": escaped})


def test_routines_of_one_program_cannot_meet_on_the_host():
    channel = scalars()
    with pytest.raises(RuntimeError, match="deadlock.*inside the function"):
        jax.jit(lambda x: (go(channel.send, x), channel.recv())[1])(1.0)
