"""Building a Ragged, reading it back, and computing with it."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from tests.support import assert_close, jit

pytestmark = pytest.mark.usefixtures("quick_compiles")


def random_lists(rng, levels):
    if levels == 0:
        return int(rng.integers(100))
    return [random_lists(rng, levels - 1) for _ in range(rng.integers(4))]


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_lists_come_back_whole_sliced_and_one_by_one(levels):
    rng = np.random.default_rng(levels)
    for _ in range(50):
        lists = random_lists(rng, levels + 1)
        x = Ragged.from_sequences(lists, levels=levels)
        assert (x.to_list(), len(x), x.levels) == (lists, len(lists), levels)
        assert x.lengths.tolist() == [len(sequence) for sequence in lists]
        assert x[::-1].to_list() == lists[::-1]
        assert x[1:].to_list() == lists[1:]
        assert [one.to_list() if levels > 1 else one.tolist() for one in x] == lists
        assert pickle.loads(pickle.dumps(x)).to_list() == copy.deepcopy(x).to_list() == lists


@pytest.mark.parametrize(
    ("sequences", "levels", "row_shape", "dtype"),
    [
        ([[4, 7], []], 1, (), "int32"),
        ([[], []], 1, (), "int32"),
        ([], 1, (), "int32"),
        ([[1], [2.5]], 1, (), "float32"),
        ([[True], []], 1, (), "bool"),
        ([[[1, 2], [3, 4]]], 2, (), "int32"),
        ([[[1, 2], []]], 2, (), "int32"),
        ([[[1.0, 2.0], [3.0, 4.0]], []], 1, (2,), "float32"),
        ([[[1.0], [3.0, 4.0]]], 2, (), "float32"),
        ([np.zeros((0, 3), np.float16)], 1, (3,), "float16"),
        ([np.ones((2, 3), np.int64), np.ones((1, 3), np.int64)], 1, (3,), "int32"),
        ([[np.ones((2, 3), np.float32), np.ones((1, 3), np.float32)]], 2, (3,), "float32"),
        ([[np.ones((2, 3), np.float32), np.ones((2, 3), np.float32)]], 2, (3,), "float32"),
        ([[np.ones(3, np.float32), np.ones(3, np.float32)]], 1, (3,), "float32"),
        ([np.ones((2, 3), jnp.bfloat16), []], 1, (3,), "bfloat16"),
        ([range(3), (1,)], 1, (), "int32"),
    ],
)
def test_nesting_and_dtype_are_inferred(sequences, levels, row_shape, dtype):
    x = Ragged.from_sequences(sequences)
    assert (x.levels, x.row_shape, x.dtype) == (levels, row_shape, jnp.dtype(dtype))


def test_padding_goes_there_and_back_eagerly_and_under_jit():
    x = Ragged.from_sequences([[4, 7], [], [9, 1, 1]])
    padded = x.to_padded(pad_value=-1)
    assert padded.tolist() == [[4, 7, -1], [-1, -1, -1], [9, 1, 1]]
    assert jit(lambda x: x.to_padded(4))(x).tolist() == [[4, 7, 0, 0], [0] * 4, [9, 1, 1, 0]]
    for build in (Ragged.from_padded, jit(Ragged.from_padded)):
        assert build(padded, x.lengths).to_list() == x.to_list()
        assert build(np.zeros((2, 0), np.int32), np.zeros(2, np.int32)).to_list() == [[], []]


def test_under_jit_a_length_beyond_the_padding_takes_nothing_from_other_sequences():
    found = jit(Ragged.from_padded)(np.array([[1, 2], [3, 4], [5, 6]], np.int32), np.array([3, -1, 1], np.int32))
    assert found.to_list() == [[1, 2], [], [5]]


def test_sizes_share_few_shapes_with_little_filler():
    sizes = {n: len(Ragged.from_offsets(np.zeros(n, np.int32), [0, n]).values) for n in range(1025, 2049)}
    assert len(set(sizes.values())) == 4
    assert all(n <= capacity < 1.25 * n for n, capacity in sizes.items())


def test_arithmetic_works_from_either_side():
    x, row = Ragged.from_sequences([[[1.0, 2.0]], [], [[4.0, 8.0]]]), np.array([1, 2], np.float32)

    def formula(x, row):
        return (1 - x) * 2 + row * x - (-x) / row + 8 / x + x * x

    flat = np.array([[1, 2], [4, 8]], np.float32)
    assert_close(formula(x, row), formula(flat, row[None]))
    assert_close(jit(formula)(x, row), formula(flat, row[None]))


def test_batches_of_different_capacities_combine():
    small = Ragged.from_sequences([[1, 2], [3]])
    large = ops.sequence_erase(Ragged.from_sequences([[0] * 20 + [10, 20], [30]]), [0])
    assert (small + large).to_list() == (large + small).to_list() == [[11, 22], [33]]


def test_gradients_come_back_as_a_ragged_with_zeros_for_filler():
    x = Ragged.from_sequences([[1.0, 4.0], []])
    gradient = jit(jax.grad(lambda x: ops.sequence_pool(x.map(jnp.sqrt), "sum").sum(), allow_int=True))(x)
    assert gradient.values.tolist() == [0.5, 0.25] + [0] * 6


def test_repr_shows_small_batches_whole():
    assert repr(Ragged.from_sequences([[4, 7], []])) == "Ragged([[4, 7], []], int32)"
    vectors = Ragged.from_sequences([np.ones((30, 2), np.float32)])
    assert repr(vectors) == "Ragged(1 sequences, 30 tokens of float32[2], lengths [30])"
