"""The operators on positions, against NumPy on each sequence alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from tests.support import assert_close, random_like

LENGTHS = [3, 0, 1, 40, 5]
SEQUENCES = [random_like((length, 2), seed) for seed, length in enumerate(LENGTHS)]
X = Ragged.from_sequences(SEQUENCES)
_rng = np.random.default_rng(0)
POSITIONS = [_rng.integers(max(length, 1), size=count) for length, count in zip(LENGTHS, [7, 0, 2, 9, 0], strict=True)]
INDEX = Ragged.from_sequences(POSITIONS)


def test_take_and_segment_sum_are_each_others_gradient():
    taken = [tokens[positions] for tokens, positions in zip(SEQUENCES, POSITIONS, strict=True)]
    sums = [np.zeros_like(tokens) for tokens in SEQUENCES]
    for total, positions, tokens in zip(sums, POSITIONS, taken, strict=True):
        np.add.at(total, positions, tokens)
    taken, sums = Ragged.from_sequences(taken), Ragged.from_sequences(sums)

    @jax.jit
    def results(x, index, taken):
        read, pull_read = jax.vjp(lambda v: ops.sequence_take(Ragged(v, x.offsets), index).values, x.values)
        added, pull_added = jax.vjp(lambda v: ops.sequence_segment_sum(Ragged(v, index.offsets), index, x).values, read)
        return read, *pull_added(x.values), added, *pull_read(taken.values)

    assert_close(results(X, INDEX, taken), (taken.values, taken.values, sums.values, sums.values))


def test_an_index_has_any_form():
    x = Ragged.from_sequences([[10, 20, 30], [40, 50]])
    edges = Ragged.from_sequences([np.array([[0, 2]]), np.array([[1, 1], [1, 0]])])
    assert ops.sequence_take(x, edges).to_list() == [[[10, 30]], [[50, 50], [50, 40]]]
    assert ops.sequence_take(x, [[0, 2], [1, 0]]).tolist() == [[10, 30], [50, 40]]
    assert ops.sequence_take(x, Ragged.from_sequences([[], []])).to_list() == [[], []]
    assert ops.sequence_take(x, 1).tolist() == [20, 50]
    assert ops.sequence_take(x, Ragged.from_sequences([[[2], [0, 1]], []])).to_list() == [[[30], [10, 20]], []]
    nested = Ragged.from_sequences([[[1, 2], [3]], [], [[4, 5, 6]]])
    assert ops.sequence_take(nested, Ragged.from_sequences([[1, 0], [], [2]])).to_list() == [[2, 3], [], [6]]
    assert ops.sequence_take(nested, Ragged.from_sequences([[[1, 1], []], [], [[0]]])).to_list() == [
        [[2, 2], []],
        [],
        [[4]],
    ]


def test_sums_keep_their_digits():
    index = Ragged.from_sequences([np.zeros(1024, np.int32)])
    like = Ragged.from_sequences([[0, 0]])
    for ones in (index == 0, index.map(lambda rows: jnp.ones(len(rows), jnp.bfloat16))):
        assert ops.sequence_segment_sum(ones, index, like).to_list() == [[1024, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, bool])
def test_the_order_is_stable_in_both_directions(dtype):
    sequences = [np.random.default_rng(length).integers(3, size=length).astype(dtype) for length in LENGTHS]

    @jax.jit
    def results(x):
        return ops.sequence_argsort(x), ops.sequence_argsort(x, descending=True), *ops.sequence_top_k(x, 4)

    rising, falling, values, positions = (out.to_list() for out in results(Ragged.from_sequences(sequences)))
    assert rising == [np.argsort(own, kind="stable").tolist() for own in sequences]
    assert falling == [np.argsort(-own.astype(int), kind="stable").tolist() for own in sequences]
    assert positions == [own[:4] for own in falling]
    assert values == [own[at].tolist() for own, at in zip(sequences, positions, strict=True)]


def test_nan_is_the_greatest_whatever_its_sign():
    x = Ragged.from_sequences([[1.0, -np.nan, np.inf, np.nan], [2.0, -np.inf]])
    assert ops.sequence_argsort(x).to_list() == [[0, 2, 1, 3], [1, 0]]
    assert ops.sequence_top_k(x, 3)[1].to_list() == [[1, 3, 2], [0, 1]]


def test_a_mistake_is_named():
    x = Ragged.from_sequences([[10, 20, 30], [40, 50]])
    with pytest.raises(ValueError, match=r"index 2 is outside sequence 1 of 'x', which has 2 tokens\. An index counts"):
        ops.sequence_take(x, Ragged.from_sequences([[2], [0, 2]]))
    with pytest.raises(
        ValueError, match=r"index -1 is outside sequence 0 of 'like'.* drop it with ops\.sequence_select"
    ):
        ops.sequence_segment_sum(x, x // 10 - 2, x)
    with pytest.raises(TypeError, match="use sequence_select"):
        ops.sequence_take(x, x > 20)
    with pytest.raises(TypeError, match="'index' must be integers"):
        ops.sequence_take(x, [0.0, 1.0])
    with pytest.raises(ValueError, match="must have the same sequences"):
        ops.sequence_take(x, x[:1])
    with pytest.raises(ValueError, match="in sequence 0 has 1 tokens against 3"):
        ops.sequence_segment_sum(x, Ragged.from_sequences([[0], [0, 0]]), x)
    with pytest.raises(ValueError, match="one real number for each token"):
        ops.sequence_argsort(X)
    with pytest.raises(ValueError, match="'k'"):
        ops.sequence_top_k(x, 0)


def test_an_index_of_64_bits_does_not_wrap_round():
    with jax.enable_x64(True), pytest.raises(ValueError, match="is outside sequence 0"):
        ops.sequence_take(Ragged.from_sequences([[1.0, 2.0]]), Ragged.from_sequences([[2**32 + 1]]))
