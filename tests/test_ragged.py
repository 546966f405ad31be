"""Building a Ragged, reading it back, and computing with it."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

from fnets import Ragged, ops
from fnets.data import Tokenizer
from tests.support import assert_close, random_like, real_entries, stored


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
    assert jax.jit(lambda x: x.to_padded(4))(x).tolist() == [[4, 7, 0, 0], [0] * 4, [9, 1, 1, 0]]
    for build in (Ragged.from_padded, jax.jit(Ragged.from_padded)):
        assert build(padded, x.lengths).to_list() == x.to_list()
        assert build(np.zeros((2, 0), np.int32), np.zeros(2, np.int32)).to_list() == [[], []]


def test_under_jit_a_length_beyond_the_padding_takes_nothing_from_other_sequences():
    found = jax.jit(Ragged.from_padded)(np.array([[1, 2], [3, 4], [5, 6]], np.int32), np.array([3, -1, 1], np.int32))
    assert found.to_list() == [[np.iinfo(np.int32).min] * 2] * 2 + [[5]]


def test_sizes_share_few_shapes_with_little_padding():
    sizes = {n: len(Ragged.from_offsets(np.zeros(n, np.int32), [0, n]).values) for n in range(1025, 2049)}
    assert len(set(sizes.values())) == 4
    assert all(n <= capacity < 1.25 * n for n, capacity in sizes.items())


def test_arithmetic_works_from_either_side():
    x, row = Ragged.from_sequences([[[1.0, 2.0]], [], [[4.0, 8.0]]]), np.array([1, 2], np.float32)

    def formula(x, row):
        return (1 - x) * 2 + row * x - (-x) / row + 8 / x + x * x

    flat = np.array([[1, 2], [4, 8]], np.float32)
    assert_close(formula(x, row), formula(flat, row[None]))
    assert_close(jax.jit(formula)(x, row), formula(flat, row[None]))


def test_batches_of_different_capacities_combine():
    small = Ragged.from_sequences([[1, 2], [3]])
    large = ops.sequence_erase(Ragged.from_sequences([[0] * 20 + [10, 20], [30]]), [0])
    assert (small + large).to_list() == (large + small).to_list() == [[11, 22], [33]]


def test_gradients_come_back_as_a_ragged_with_zeros_for_padding():
    x = Ragged.from_sequences([[1.0, 4.0], []])
    gradient = jax.jit(jax.grad(lambda x: ops.sequence_pool(x.map(jnp.sqrt), "sum").sum(), allow_int=True))(x)
    assert gradient.values.tolist() == [0.5, 0.25] + [0] * 6


def test_repr_shows_small_batches_whole():
    assert repr(Ragged.from_sequences([[4, 7], []])) == "Ragged([[4, 7], []], int32)"
    vectors = Ragged.from_sequences([np.ones((30, 2), np.float32)])
    assert repr(vectors) == "Ragged(1 sequences, 30 tokens of float32[2], lengths [30])"


OPERATIONS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
OPERATIONS += ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.usefixtures("standard_promotion")
def test_each_operator_equals_numpy_s_on_either_side_of_each_kind_of_operand(name):
    operation, flat = getattr(operator, name), np.array([[1, 2], [3, 5], [2, 4]], np.int32)
    x, row = Ragged.from_offsets(flat, [0, 1, 1, 3]), np.array([3, 2], np.int32)
    dense = [2, np.int32(2), np.array(2, np.int32), jnp.int32(2), row, jnp.asarray(row)]
    pairs = [(other, np.asarray(other)) for other in dense]
    for tokens in (flat[::-1], flat[::-1, 0]):
        pairs.append((Ragged.from_offsets(tokens, [0, 1, 1, 3]), tokens.reshape(3, -1)))
    for other, twin in pairs:
        for found, expected in (
            (operation(x, other), operation(flat, twin)),
            (operation(other, x), operation(twin, flat)),
        ):
            assert found.lengths.tolist() == [1, 0, 2] and found.dtype.kind == expected.dtype.kind
            assert_close(found, expected)


def test_powers_and_unary_operators():
    x = Ragged.from_sequences([[-2.0, 0.0], [], [3.0]])
    assert (x**2).to_list() == jax.jit(lambda x: x**2)(x).to_list() == [[4, 0], [], [9]]
    assert (abs(x).to_list(), (+x).to_list()) == ([[2, 0], [], [3]], x.to_list())
    assert (~(x < 0) & (x != 3)).to_list() == [[False, True], [], [False]]
    gradient = jax.jit(jax.grad(lambda x: ops.sequence_pool(x**2, "sum").sum(), allow_int=True))(x)
    assert gradient.values.tolist() == [-4, 0, 6] + [0] * 5


@pytest.mark.parametrize("form", ["plain", "dictionary"])
@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.usefixtures("standard_promotion")
def test_flags_mask_whole_vectors_also_when_the_width_is_the_capacity(width, form):
    ids, table = Ragged.from_sequences([[4, 0], [], [0, 1, 2]]), random_like((5, width))
    assert len(ids.values) == 8

    def masked(ids):
        x = stored(form, table, ids.values, *ids.offsets)
        return x * (ids != 0), (ids != 0) * x, x - x * (ids == 0)

    expected = table[[4, 0, 0, 1, 2]] * np.array([[1], [0], [0], [1], [1]])
    assert_close((masked(ids), jax.jit(masked)(ids)), ((expected,) * 3,) * 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + np.ones(8), "sequence_expand_as"),
        (lambda x: x == [[4, 7], [9]], "to_list"),
        (lambda x: x + Ragged.from_sequences([[4], [7, 9]]), "same lengths"),
        (lambda x: bool(x == x), "no single truth"),
        (lambda x: 4 in x, "token or for a sequence"),
        (lambda x: x @ np.ones(2), "ops.fc"),
        (lambda x: np.ones(2) @ x, "ops.fc"),
        (lambda x: x.sum(), "sequence_pool"),
        (jnp.tanh, "Ragged"),
        *((ufunc, "'Ragged' does not support ufuncs") for ufunc in (np.tanh, np.add.reduce, np.ones(1).__iadd__)),
        *((function, r"\.map") for function in (np.asarray, np.sum, np.mean, np.shape)),
        (lambda x: np.array_equal(x, x), r"\.map"),
        (lambda x: np.concatenate([x, x]), r"\.map"),
        (lambda x: np.where(x == 4, 1, 0), r"\.map"),
    ],
)
def test_using_a_ragged_as_an_array_is_an_error(mistake, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        mistake(Ragged.from_sequences([[4, 7], [9]]))


def test_a_ragged_is_unequal_to_other_things_and_can_be_a_key():
    x = Ragged.from_sequences([[4, 7], [9]])
    assert (operator.eq(x, None), x != "text", {x: 1}[x]) == (False, True, 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "uint8", "bool"])
@pytest.mark.parametrize("use", [lambda x: ops.sequence_pool(x, "sum"), Ragged.to_list, lambda x: x.lengths, abs])
def test_offsets_that_a_tree_map_has_cast_are_refused(dtype, use):
    x = jax.tree.map(lambda leaf: leaf.astype(dtype), Ragged.from_sequences([np.ones(257), np.ones(3)]))
    with pytest.raises(TypeError, match=f"offsets are {dtype}.*x.map"):
        use(x)


def test_encoded_texts_have_the_shapes_that_from_sequences_gives():
    tokenizer = Tokenizer.learn(["a b", "a b"])
    for texts in ([""], ["", ""], *(["a " * n] for n in (33, 34, 35))):
        x = tokenizer.encode(texts)
        assert x.values.shape == Ragged.from_sequences(x.to_list()).values.shape
    x = ops.sequence_conv(ops.embedding(tokenizer.encode([""]), random_like((5, 2))), random_like((6, 3)))
    assert ops.sequence_pool(x, "max").tolist() == [[0, 0, 0]]


LISTS = [[4, 7], [], [9, 1, 1], [5]]
NESTED = [[[1, 2], []], [], [[3], [4, 5]]]
VECTORS = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]
PAIRS = pa.list_(pa.list_(pa.float32(), 2))


@pytest.mark.parametrize(
    ("column", "levels", "row_shape", "dtype"),
    [
        (pa.array(LISTS), 1, (), "int32"),
        (pa.array(LISTS)[2:], 1, (), "int32"),
        (pa.array(LISTS)[1:2], 1, (), "int32"),
        (pa.array(LISTS)[:0], 1, (), "int32"),
        (pa.array([[], []]), 1, (), "int32"),
        (pa.chunked_array([LISTS[:1], LISTS[1:]])[1:], 1, (), "int32"),
        (pa.chunked_array([], pa.list_(pa.int32())), 1, (), "int32"),
        (pa.array(LISTS, pa.large_list(pa.int64()))[1:], 1, (), "int32"),
        (pa.array(LISTS, pa.list_view(pa.int32())).take([2, 0]), 1, (), "int32"),
        (pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32(), 2))[1:], 1, (), "int32"),
        (pa.array([[True], [False, True]]), 1, (), "bool"),
        (pa.array([[0.5], [1.5, 2.0]]), 1, (), "float64"),
        (pa.array(NESTED)[1:], 2, (), "int32"),
        (pa.array(VECTORS), 2, (), "float64"),
        (pa.array(VECTORS, PAIRS)[1:], 1, (2,), "float32"),
        (pa.array(VECTORS, PAIRS)[1:2], 1, (2,), "float32"),
        (pa.array([[[[1, 2, 3], [4, 5, 6]]], []], pa.list_(pa.list_(pa.list_(pa.int32(), 3), 2))), 1, (2, 3), "int32"),
    ],
)
def test_arrow_lists_go_in_and_come_out(column, levels, row_shape, dtype):
    x = Ragged.from_sequences(column)
    assert (x.to_list(), x.levels, x.row_shape, x.dtype) == (column.to_pylist(), levels, row_shape, dtype)
    out = x.to_arrow()
    out.validate(full=True)
    again = Ragged.from_sequences(out)
    assert (out.to_pylist(), again.levels, again.row_shape, again.dtype) == (x.to_list(), levels, row_shape, dtype)


def test_arrow_takes_levels_and_dtype_and_what_operators_give():
    assert Ragged.from_sequences(pa.array(VECTORS), levels=1, dtype=np.float32).to_arrow().type == PAIRS
    assert Ragged.from_sequences(pa.array(VECTORS, PAIRS), levels=2).levels == 2
    x = ops.sequence_slice(stored("dictionary", random_like((3, 2)), np.arange(8) % 3, np.array([0, 2, 5])), 1, 1)
    assert x.to_arrow().type == PAIRS
    assert_close(Ragged.from_sequences(x.to_arrow()), real_entries(x))
    assert Ragged.from_sequences(VECTORS, dtype=jnp.bfloat16).to_arrow().to_pylist() == VECTORS


@pytest.mark.parametrize(
    ("column", "levels", "message"),
    [
        (pa.array([[1], None]), None, "null at depth 0, entry 1"),
        (pa.array([[1], [2, None]]), None, "null at depth 1, entry 2"),
        (pa.array([1, 2]), None, "must hold lists"),
        (pa.table({"ids": LISTS}), None, "one column"),
        (pa.array(LISTS), 2, "nested 2 deep"),
        (pa.array(LISTS), 0, "at least 1"),
        (pa.array(NESTED), 1, "differ in size"),
        (pa.array([["a"]]), None, "Tokenizer"),
        (pa.array([[2**40]]), None, "does not fit int32"),
    ],
)
def test_arrow_data_that_is_no_batch_is_refused(column, levels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ragged.from_sequences(column, levels=levels)
