"""A Linen layer that a routine uses first either works or says what to do."""

import jax
import numpy as np
import pytest
from flax import errors
from flax import linen as nn

from fnets.concurrency import Channel, Group, Mutex, go

pytestmark = [pytest.mark.timeout(60), pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])]
X = np.arange(6, dtype=np.float32).reshape(2, 3)
KEY = jax.random.key(0)


class WithSetup(nn.Module):
    def setup(self):
        self.dense = nn.Dense(2)

    def __call__(self, x):
        return self.dense(x)


def model(body):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(self, x)

    return Net()


@pytest.mark.thinned
@pytest.mark.parametrize("layer", [lambda **options: nn.Dense(2, **options), WithSetup], ids=["compact", "setup"])
@pytest.mark.parametrize(
    "body",
    [
        lambda layer, self, x: go(layer(name="inner"), x).join(),
        lambda layer, self, x: go(lambda: layer(name="inner", parent=self)(x)).join(),
    ],
    ids=["constructed before", "given its parent"],
)
def test_a_layer_with_a_parent_is_as_without_routines(run, layer, body):
    plain, routed = model(lambda _, x: layer(name="inner")(x)), model(lambda self, x: body(layer, self, x))
    variables = run(routed.init)(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, variables, run(plain.init)(KEY, X))
    np.testing.assert_allclose(run(routed.apply)(variables, X), plain.apply(variables, X), atol=1e-5)


def test_routines_share_a_layer_under_a_mutex(run):
    def body(_, x):
        layer, mutex = nn.Dense(2, name="shared"), Mutex()

        def call():
            with mutex:
                return layer(x)

        with Group() as group:
            tasks = [group.go(call) for _ in range(3)]
        return sum(task.join() for task in tasks)

    variables = run(model(body).init)(KEY, X)
    expected = 3 * X @ variables["params"]["shared"]["kernel"]
    np.testing.assert_allclose(run(model(body).apply)(variables, X), expected, atol=1e-4)


@pytest.mark.parametrize("layer", [lambda: nn.Dense(2), WithSetup], ids=["compact", "setup"])
def test_a_layer_constructed_in_a_routine_says_what_to_do(run, layer):
    net = model(lambda _, x: go(lambda: go(lambda: layer()(x)).join()).join())
    for call, first in ((net.init, KEY), (net.apply, {})):
        with pytest.raises(Exception, match="Construct the layer before calling go") as raised:
            run(call)(first, X)
        assert str(raised.value).count("parent=self") == 1


def test_routines_inside_one_layer_at_once_are_told_to_use_a_mutex(run):
    class Meeting(nn.Module):
        @nn.compact
        def __call__(self, meet):
            self.param("scale", nn.initializers.ones, ())
            meet()

    def body(_, x):
        layer, channel = Meeting(), Channel()
        with Group() as group:
            group.go(layer, lambda: (channel.send(1), channel.recv()))
            channel.recv()
            group.go(layer, channel.close)

    with pytest.raises(errors.NameInUseError, match="must hold a Mutex"):
        run(model(body).init)(KEY, X)
