"""Routines and channels that belong to a traced function."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from fnets import Ragged
from fnets.concurrency import Channel, Group, Mutex, go, select

pytestmark = pytest.mark.timeout(60)
W = np.linspace(-1, 1, 27, dtype=np.float32).reshape(3, 3, 3)
X = np.linspace(-2, 1, 12, dtype=np.float32).reshape(4, 3)


def feed(channel, values):
    for value in values:
        channel.send(value)
    channel.close()


def pipeline(w, xs):
    links = [Channel(capacity) for capacity in (0, 1, 0, 2)]
    with Group() as group:
        group.go(feed, links[0], xs)
        for n in range(3):
            group.go(lambda n: feed(links[n + 1], (jnp.tanh(x @ w[n]) for x in links[n])), n)
        return sum(y.sum() for y in links[3])


def fan_out(w, xs):
    jobs = Channel()
    go(feed, jobs, xs)
    workers = [go(lambda: sum(chain(w, x) for x in jobs)) for _ in range(3)]
    return sum(worker.join() for worker in workers)


def fan_in(w, xs):
    sources, total = [Channel(1), Channel(1)], 0.0
    for source, half in zip(sources, (xs[:2], xs[2:]), strict=True):
        go(feed, source, ({"loss": chain(w, x)} for x in half))
    while any(sources):
        index, message, ok = select(*sources)
        if ok:
            total += message["loss"]
        else:
            sources[index] = None
    return total


def chain(w, x):
    return jnp.tanh(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]).sum()


def exported(f):
    artifact = jax.export.export(jax.jit(f))(W, X).serialize(vjp_order=1)
    return jax.export.deserialize(artifact).call


def in_scan(f):
    return lambda w, xs: jax.lax.scan(lambda _, x: (f(w, x), None), jnp.float32(0), xs[None])[0]


def in_vmap(f):
    return lambda w, xs: jax.vmap(f, (None, 0))(w, xs[None])[0]


def assert_as_sequential(value_and_grads):
    expected = jax.value_and_grad(chain, (0, 1))(W, X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), value_and_grads, expected)


@pytest.mark.newest
@pytest.mark.thinned
@pytest.mark.parametrize("program", [pipeline, fan_out, fan_in])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, exported], ids=["eager", "jit", "export"])
def test_results_and_gradients_equal_the_sequential_ones(program, transform):
    assert_as_sequential(jax.value_and_grad(transform(program), (0, 1))(W, jnp.asarray(X)))


@pytest.mark.parametrize("transform", [jax.checkpoint, in_scan, in_vmap])
def test_a_pipeline_composes_with_other_transformations(transform):
    assert_as_sequential(jax.jit(jax.value_and_grad(transform(pipeline), (0, 1)))(W, X))


def test_a_pipeline_runs_under_pmap():
    def summed(w, xs):
        return jax.lax.psum(jax.value_and_grad(pipeline)(w, xs), "devices")

    value, grads = jax.pmap(summed, "devices", in_axes=(None, 0))(W, X.reshape(2, 2, 3))
    np.testing.assert_allclose(value[0], chain(W, X), atol=1e-5)
    np.testing.assert_allclose(grads[0], jax.grad(chain)(W, X), atol=1e-5)


def test_shard_map_needs_its_check_of_varying_axes_off():
    def gradient(check_vma):
        mesh, split = jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P("i")
        mapped = jax.shard_map(
            lambda x: go(jnp.multiply, x, 3).join(), mesh=mesh, in_specs=split, out_specs=split, check_vma=check_vma
        )
        return jax.jit(jax.grad(lambda x: mapped(x).sum()))(np.ones(2, np.float32))

    assert gradient(False).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="check_vma=False"):
        gradient(True)


def test_a_finished_routine_leaks_no_tracer():
    with jax.checking_leaks():
        assert jax.jit(lambda x: go(jnp.negative, x).join())(1) == -1


def test_every_trace_gives_the_same_program():
    assert len({str(jax.make_jaxpr(lambda w, xs: fan_in(w, xs))(W, X)) for _ in range(5)}) == 1


def test_a_routine_may_transform_a_function_that_has_routines():
    grads = jax.jit(lambda w: go(jax.grad(pipeline), w, jnp.asarray(X)).join())(W)
    np.testing.assert_allclose(grads, jax.grad(chain)(W, X), atol=1e-5)


def test_routines_may_call_layers():
    class Towers(nn.Module):
        @nn.compact
        def __call__(self, x):
            with Group() as group:
                tasks = [group.go(nn.Dense(2, name=name), x) for name in ("left", "right")]
            return tasks[0].join() * tasks[1].join()

    variables = jax.jit(Towers().init)(jax.random.key(0), X)
    left, right = (X @ variables["params"][name]["kernel"] for name in ("left", "right"))
    np.testing.assert_allclose(jax.jit(Towers().apply)(variables, X), left * right, atol=1e-5)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_ragged_is_checked_by_its_tokens(run):
    def relay(words, shape):
        channel = Channel(1, dtype=jnp.int32, shape=shape)
        channel.send(words)
        return go(channel.recv).join()[0]

    words = Ragged.from_sequences([[1, 2], []])
    assert run(lambda words: relay(words, ()))(words).to_list() == [[1, 2], []]
    with pytest.raises(ValueError, match=r"tokens of shape \(\)"):
        run(lambda words: relay(words, (3,)))(words)


def test_a_deadlock_is_an_error_at_trace_time():
    def main(x):
        a, b = Channel(name="a"), Channel(name="b")
        with Group() as group:
            group.go(lambda: b.send(a.recv()))
            group.go(lambda: a.send(b.recv()))

    with pytest.raises(RuntimeError, match=r"(?s)deadlock.*receive from the channel 'a'.*receive from the channel 'b'"):
        jax.eval_shape(main, 1.0)
    with pytest.raises(RuntimeError, match=r"(?s)deadlock.*waits to send on"):
        jax.grad(lambda x: Channel().send(x))(1.0)


def test_a_failure_reaches_the_caller_of_the_traced_function():
    def in_group(x):
        with Group() as group:
            group.go(Channel().recv)
            group.go(lambda: x @ x)

    def unjoined(x):
        channel = Channel()
        task = go(lambda: channel.send(x @ x))
        try:
            channel.recv()
        finally:
            with pytest.raises(TypeError):
                task.join()

    with pytest.raises(TypeError, match="contracting dimensions"):
        jax.jit(in_group)(X)
    with pytest.raises(RuntimeError, match="has failed with TypeError") as raised:
        jax.jit(unjoined)(X)
    assert isinstance(raised.value.__cause__, TypeError)


def test_time_passes_in_a_trace_only_when_nothing_can_run():
    def main(x):
        never, late = Channel(), Channel()

        def wait_an_hour():
            with pytest.raises(TimeoutError):
                never.recv(timeout=3600)
            late.send(x)

        go(wait_an_hour)
        with pytest.raises(TimeoutError):
            late.recv(timeout=3599.99)
        while (polled := select(late, default=True))[0] == -1:
            pass
        return polled[1]

    assert jax.jit(main)(7) == 7


def test_busy_routines_do_not_starve_the_function():
    def main(x):
        ball = Channel()

        def forever(play, *args):
            while True:
                play(*args)

        with Group() as group:
            group.go(forever, ball.send, x)
            group.go(forever, ball.recv)
            group.cancel()
        return x

    assert jax.jit(main)(7) == 7


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(jnp.full(1, x))[0]])
def test_routines_left_waiting_end_after_the_trace(transform):
    unwound = threading.Event()

    def main(x):
        numbers = Channel()

        def generate():
            try:
                with Group() as group:
                    group.go(Channel().recv)
                    while True:
                        numbers.send(x)
            finally:
                unwound.set()

        go(generate)
        return numbers.recv()[0]

    assert transform(main)(1.0) == 1
    assert unwound.wait(20)


def test_what_a_trace_made_stays_in_it():
    escaped = []

    def main(x):
        channel = Channel(9)
        escaped.append(channel)
        jax.lax.scan(lambda _, y: (channel.send(y), None), None, x)

    with pytest.raises(RuntimeError, match="another traced function.*Python loop"):
        jax.jit(main)(X)
    with pytest.raises(RuntimeError, match="exists only while"):
        escaped[0].recv()


def test_a_mutex_or_group_of_the_host_is_refused_in_a_trace():
    with pytest.raises(RuntimeError, match="belongs to the host"):
        jax.jit(Mutex().lock)()
    with pytest.raises(RuntimeError, match="belongs to the host"), Group() as group:
        jax.jit(lambda: group.go(print))()
