"""Pools and convolutions against plain twins on padded arrays, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from tests.support import Padded, assert_close, offsets_of, random_like, stored, with_gradients

KINDS = ("sum", "average", "sqrt", "max", "first", "last")


def batches(block):
    """Lengths around the edges of a block, with padding and with none, as an index and offsets of one shape."""
    rng, capacity = np.random.default_rng(0), 8 * block
    for lengths in (
        [0, block - 1, block, block + 1, 0, 1, 3 * block + 2, 0],
        [0, 0, 0, capacity, 0, 0, 0, 0],
        [block + 1] * 7 + [block - 7],
        [0] * 8,
    ):
        yield rng.integers(9, size=capacity, dtype=np.int32), offsets_of(lengths)


def plain_pool(x, layout, kind):
    n = jnp.maximum(layout.lengths, 1)[:, None]
    if kind in ("sum", "average", "sqrt"):
        return x.sum(1) / n.astype(x.dtype) ** {"sum": 0, "average": 1, "sqrt": 0.5}[kind]
    earliest_maximum = jnp.where(layout.mask[..., None], x, -jnp.inf).argmax(1)
    at = {"max": earliest_maximum, "first": 0 * n, "last": n - 1}[kind]
    return jnp.take_along_axis(x, at[:, None], 1)[:, 0]


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize("form", ["plain", "dictionary"])
def test_pools_and_softmax_equal_their_twins(tuning, form):
    table = np.round(random_like((9, 5), scale=2))  # Different words tie, so it matters which takes the gradient.

    def fast(table, index, offsets):
        x = stored(form, table, index, offsets)
        return [ops.sequence_pool(x, kind) for kind in KINDS], Padded(offsets, len(index))(
            ops.sequence_softmax(x).values
        )

    def twin(table, index, offsets):
        layout = Padded(offsets, len(index))
        x = layout(table[index])
        return [plain_pool(x, layout, kind) for kind in KINDS], jax.nn.softmax(x, 1, layout.mask[..., None])

    fast, twin = with_gradients(fast), with_gradients(twin)
    for batch in batches(tuning.pool_block):
        assert_close(fast(table, *batch), twin(table, *batch), 2e-5)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("tuning", "form", "window", "start", "activation"),
    [
        ("cpu", "dictionary", 3, None, jnp.tanh),
        ("gpu", "dictionary", 3, None, jnp.tanh),
        ("cpu", "dictionary", 4, -3, jax.nn.gelu),  # It falls before it rises, so it cannot wait for the pool.
        ("cpu", "plain", 2, 1, jax.nn.relu),
        ("cpu", "dictionary", 1, None, jnp.cos),
    ],
    indirect=["tuning"],
)
def test_convolution_and_max_pool_equal_their_twin(tuning, form, window, start, activation):
    variables = random_like({"table": (9, 3), "w": (window * 3, 5), "b": (5,)}, scale=1)
    variables["b"] -= 1

    def fast(v, index, offsets):
        x = ops.sequence_conv(stored(form, v["table"], index, offsets), v["w"], v["b"], padding_start=start)
        x = x.map(activation)
        return ops.sequence_pool(x, "max"), ops.sequence_pool(x, "last"), Padded(offsets, len(index))(x.values)

    def twin(v, index, offsets):
        layout, first = Padded(offsets, len(index)), -(window // 2) if start is None else start
        x = jnp.pad(layout(v["table"][index]), [(0, 0), (4, 4), (0, 0)])
        x = jnp.concatenate([x[:, 4 + shift :][:, : len(index)] for shift in range(first, first + window)], 2)
        x = jnp.where(layout.mask[..., None], activation(x @ v["w"] + v["b"][None, None]), 0)
        return plain_pool(x, layout, "max"), plain_pool(x, layout, "last"), x

    fast, twin = with_gradients(fast), with_gradients(twin)
    for batch in batches(tuning.pool_block):
        assert_close(fast(variables, *batch), twin(variables, *batch), 1e-4)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("bias", "activation"), [(True, jnp.tanh), (False, jax.nn.gelu)])
def test_gradient_that_skips_the_convolutions_tables_equals_the_dense_one(bias, activation):
    """To the second order, on a number of sequences that is no multiple of a block."""
    variables = random_like({"table": (200, 3), "w": (9, 5)} | ({"b": (5,)} if bias else {}), scale=1)
    index = np.random.default_rng(0).integers(0, 200, 90, np.int32) // 8 * 8
    offsets = offsets_of([0, 1, 2, 30, 0, 9, 8, 7, 3, 20, 0])

    def total(v, written):
        x = ops.sequence_conv(stored("dictionary", v["table"], index, offsets), v["w"], v.get("b")).map(activation)
        return jnp.sin(ops.sequence_pool(Ragged(x.values, x.offsets) if written else x, "max")).sum()

    def gradients(written):
        return with_gradients(lambda v: jax.grad(total)(v, written))(variables)

    assert "_from_factors" in str(jax.make_jaxpr(lambda v: total(v, False))(variables))
    assert_close(gradients(False), gradients(True), 1e-4)


def test_max_pool_of_negative_values_and_an_empty_sequence():
    x = Ragged.from_offsets([-3.0, -1.0, 5.0], [0, 2, 2, 3])
    assert ops.sequence_pool(x, "max").tolist() == [-1, 0, 5]


@pytest.mark.twin
def test_max_pool_keeps_nan_and_infinities(tuning):
    long = [1.0] * 40
    x = Ragged.from_sequences([[*long, np.nan, *long], [-np.inf] * 20, [*long, np.inf], [np.nan, 2.0], [3.0]])
    np.testing.assert_array_equal(ops.sequence_pool(x, "max"), [np.nan, -np.inf, np.inf, np.nan, 3])


def test_the_mean_ignores_padding_eagerly_under_jit_and_exported():
    values, offsets = np.array([2, 4, np.nan, 99], np.float32), np.array([0, 2], np.int32)

    def mean(values, offsets):
        return ops.sequence_pool(Ragged(values, (offsets,)), "mean")

    for function in (mean, jax.jit(mean), jax.export.export(jax.jit(mean))(values, offsets).call):
        assert function(values, offsets).tolist() == [3]


def test_a_window_of_three_stays_within_its_sequence():
    x = Ragged.from_sequences([[[1.0]], [[2.0], [3.0], [4.0], [5.0]]])
    out = jax.jit(ops.sequence_conv)(x, np.array([[100], [10], [1]], np.float32))
    assert out.to_list() == [[[10]], [[23], [234], [345], [450]]]


@pytest.mark.twin
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", ["plain", "dictionary"])
def test_sums_accumulate_in_float32(dtype, form):
    @jax.jit
    def pools(table):
        x = stored(form, table, np.zeros(5000, np.int32), np.array([0, 5000], np.int32))
        return ops.sequence_pool(x, "sum"), ops.sequence_pool(x, "average"), ops.sequence_softmax(x).values[:1] * 5000

    assert_close(np.concatenate(pools(jnp.ones((1, 1), dtype))), np.array([[5000], [1], [1]]), 0.01)


def test_pools_of_narrow_integers_and_flags_do_not_overflow():
    @jax.jit
    def pools(x):
        flags = x.map(lambda values: values > 0)
        return [ops.sequence_pool(*pair) for pair in ((x, "sum"), (x, "mean"), (flags, "sum"), (flags, "max"))]

    found = pools(Ragged.from_sequences([[100, 100, 100], [], [-3]], dtype=np.int8))
    assert [pool.tolist() for pool in found] == [[300, 0, -3], [100, 0, -3], [3, 0, 0], [True, False, False]]


def test_three_levels_pool_one_at_a_time():
    x = Ragged.from_sequences([[[[1, 2], []], [], [[3]]], [], [[[4], [5, 6]]]])
    once = ops.sequence_pool(x, "sum", pad_value=-1)
    twice = ops.sequence_pool(once, "max")
    assert once.to_list() == [[[3, -1], [], [3]], [], [[4, 11]]]
    assert twice.to_list() == [[3, 0, 3], [], [11]]
    assert ops.sequence_pool(twice, "sum").tolist() == [6, 0, 11]


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("window", "start", "dilation"), [(3, None, 2), (2, -1, 1), (4, 1, 3), (3, None, 64)])
def test_the_product_of_windows_gives_what_the_sum_of_lookups_gives(window, start, dilation):
    """In values, gradients, derivatives forwards and second derivatives. The last dilation is beyond every row."""
    index, offsets = np.arange(24, dtype=np.int32) % 11, offsets_of([0, 9, 1, 0, 12])
    variables = random_like({"table": (11, 3), "w": (window * 3, 2), "b": (2,)})

    def derivatives(form):
        def total(v):
            x = stored(form, v["table"], index, offsets)
            return jnp.sin(ops.sequence_conv(x, v["w"], v["b"], padding_start=start, dilation=dilation).values).sum()

        return jax.jvp(jax.value_and_grad(total), (variables,), (random_like(variables, seed=1),))

    assert_close(*jax.jit(lambda: (derivatives("plain"), derivatives("dictionary")))(), 1e-4)
