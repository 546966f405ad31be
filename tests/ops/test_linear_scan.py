"""`linear_scan` against a twin that scans padded sequences, in values and gradients."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from tests.support import Padded, assert_close, offsets_of, random_like, with_gradients

CAPACITY = 600
LAYOUTS = [[0, 3, 1, 0, 290, 40], [0, 600, 0, 0, 0, 0], [100] * 6, [0] * 6]


def plain_scan(a, b, reverse):
    """On `[sequences, time, ...]`. The state stays at zero in the padding."""

    def step(state, token):
        state = token[0] * state + token[1]
        return state, state

    b = jnp.broadcast_to(b, jnp.broadcast_shapes(a.shape, b.shape))
    _, states = jax.lax.scan(step, jnp.zeros_like(b[:, 0]), (a.swapaxes(0, 1), b.swapaxes(0, 1)), reverse=reverse)
    return states.swapaxes(0, 1)


@pytest.mark.twin
@pytest.mark.thinned("cpu")
@pytest.mark.parametrize(
    ("tuning", "of_a", "of_b", "reverse"),
    [
        ("cpu", (), (), False),
        ("cpu", (3, 1), (1, 2), True),
        ("cpu", (300,), (300,), False),
        ("cpu", (1,), (300,), True),
        ("gpu", (2,), (2,), False),
        ("gpu", (2,), (2,), True),
    ],
    indirect=["tuning"],
    ids=str,
)
def test_the_scan_equals_its_twin(tuning, of_a, of_b, reverse):
    a, b = random_like([(CAPACITY, *of_a), (CAPACITY, *of_b)])
    variables = (1 - np.abs(a) / 8, b / 4)

    @with_gradients
    def fast(variables, offsets):
        a, b = (Ragged(x, (offsets,)) for x in variables)
        return ops.linear_scan(a, b, reverse=reverse).to_padded(CAPACITY)

    @with_gradients
    def twin(variables, offsets):
        padded = Padded(offsets, CAPACITY)
        return plain_scan(*map(padded, variables), reverse)

    for offsets in map(offsets_of, LAYOUTS):
        assert_close(fast(variables, offsets), twin(variables, offsets), 2e-4)


def test_complex_factors_turn_the_state_and_have_gradients():
    def last(angle):
        states = ops.linear_scan(jnp.exp(jax.lax.complex(0.0, angle))[None], Ragged.from_sequences([[[1.0]] * 3]))
        return ops.sequence_pool(states.map(jnp.real), "last").sum()

    expected = (1 + np.cos(0.3) + np.cos(0.6), -np.sin(0.3) - 2 * np.sin(0.6))
    assert_close(jax.jit(jax.value_and_grad(last))(0.3), expected)


def test_sums_keep_their_digits():
    ones = Ragged.from_sequences([np.ones(1024, jnp.bfloat16)])
    assert ops.linear_scan(1, ones).to_list()[0][-1] == 1024
    assert ops.linear_scan(1, ones > 0).to_list()[0][-1] == 1024
    assert ops.linear_scan(1, Ragged.from_sequences([[2**24, 1]])).to_list() == [[2**24, 2**24 + 1]]
    assert ops.linear_scan(0.5, Ragged.from_sequences([[1, 1]])).to_list() == [[1, 1.5]]


def test_factors_whose_product_overflows_leave_a_state_of_zero_alone():
    late = Ragged.from_sequences([[0.0] * 999 + [1.0]])
    assert ops.linear_scan(2.0, late).to_list() == late.to_list()


@pytest.mark.twin
@pytest.mark.parametrize("width", [1, 300])
def test_no_step_copies_the_whole_batch(width):
    """XLA would do so without a word if a step read the rows that it overwrites, and the time would be quadratic."""

    def loss(a, offsets):
        return jnp.sin(ops.linear_scan(Ragged(a, offsets), Ragged(a * a, offsets)).values).sum()

    program = jax.jit(jax.grad(loss)).lower(np.ones((4096, width), np.float32), (offsets_of([4000]),)).compile()
    loops = program.as_text().partition("ENTRY")[0]
    shapes = re.findall(r"\n +%copy[.\d]* = f32\[([\d,]+)\]\S* copy\(%get-tuple", loops)
    assert "dynamic-update-slice" in loops
    assert all(math.prod(map(int, shape.split(","))) < 4096 for shape in shapes)


def test_a_mistake_is_named():
    b = Ragged.from_sequences([np.ones((2, 3), np.float32), np.ones((1, 3), np.float32)])
    with pytest.raises(ValueError, match=r"shape \[2\] for each token and 'b' has \[3\].*sequence_expand_as"):
        ops.linear_scan(np.ones(2, np.float32), b)
    with pytest.raises(ValueError, match="For a factor for each sequence"):
        ops.linear_scan(np.float32([0.5, 0.9]), Ragged.from_sequences([[1.0, 2.0], [3.0]]))
    with pytest.raises(ValueError, match="in sequence 1 has 2 tokens against 1"):
        ops.linear_scan(Ragged.from_sequences([[1, 1], [1, 1]]), b)
    with pytest.raises(TypeError, match="'b' must be a Ragged"):
        ops.linear_scan(b, 1.0)
