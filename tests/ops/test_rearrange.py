"""The operators that move tokens about, against the same work on Python lists, at one to three levels."""

import jax
import numpy as np
import pytest

from fnets import Ragged, ops

BATCHES = {
    1: [[], [4, 7, 2], [1], [], [3, 8, 8, 5, 6, 2], []],
    2: [[[4, 7, 2], []], [], [[], [1], [3, 8, 8, 5]], [[]]],
    3: [[[[4, 7], []], [], [[1]]], [], [[[3, 8, 8]], [[], [2]]]],
}

TWINS = {
    "reverse": (ops.sequence_reverse, lambda s: s[::-1]),
    "shift": (ops.sequence_shift, lambda s: [0, *s][:-1]),
    "shift back": (lambda x: ops.sequence_shift(x, -2, pad_value=-1), lambda s: [*s, -1, -1][2:]),
    "positions": (ops.sequence_positions, lambda s: list(range(len(s)))),
    "erase": (lambda x: ops.sequence_erase(x, [8, 1]), lambda s: [n for n in s if n not in (8, 1)]),
    "erase nothing": (lambda x: ops.sequence_erase(x, []), lambda s: s),
    "concat": (
        lambda x: ops.sequence_concat([x, ops.sequence_erase(x, [7]), x * 0]),
        lambda s: s + [n for n in s if n != 7] + [0] * len(s),
    ),
    "enumerate": (
        lambda x: ops.sequence_enumerate(x, 2, pad_value=-1),
        lambda s: [[*s, -1][at : at + 2] for at in range(len(s))],
    ),
    "expand_as": (lambda x: ops.sequence_expand_as(ops.sequence_pool(x, "last"), x), lambda s: s[-1:] * len(s)),
    "slice": (lambda x: ops.sequence_slice(x, 0, 0), lambda s: []),
}


def innermost(function, lists, levels):
    return [function(one) if levels == 1 else innermost(function, one, levels - 1) for one in lists]


@pytest.mark.parametrize("levels", BATCHES)
def test_operators_equal_their_twins_on_lists(levels):
    lists = BATCHES[levels]
    found = jax.jit(lambda x: {name: pair[0](x) for name, pair in TWINS.items()})(Ragged.from_sequences(lists))
    for name, (_, twin) in TWINS.items():
        assert jax.device_get(found[name]).to_list() == innermost(twin, lists, levels), name


@pytest.mark.parametrize("levels", [2, 3])
def test_flatten_joins_the_innermost_level(levels):
    expected = innermost(lambda group: [n for s in group for n in s], BATCHES[levels], levels - 1)
    assert jax.jit(ops.sequence_flatten)(Ragged.from_sequences(BATCHES[levels])).to_list() == expected


def test_a_shift_moves_matrices_and_infinities_unchanged():
    first = [[-np.inf, 1.0], [2.0, np.inf]]
    x = Ragged.from_sequences([np.float32([first, np.ones((2, 2))])])
    assert ops.sequence_shift(x).to_list() == [[[[0, 0], [0, 0]], first]]


def test_under_jit_a_slice_that_overruns_stays_in_its_sequence():
    x = Ragged.from_sequences([[1, 2, 3], [], [4], [5, 6]])
    no_id = np.iinfo(np.int32).min
    assert jax.jit(lambda x: ops.sequence_slice(x, 1, 2))(x).to_list() == [[2, 3], [no_id], [no_id], [no_id]]


def test_expand_groups_the_copies_of_each_item():
    x, y = Ragged.from_sequences([[1, 2], [], [3], [4]]), Ragged.from_sequences([[0, 0], [0], [], [0]])
    assert jax.jit(lambda x, y: ops.sequence_expand(x, y, max_tokens=5))(x, y).to_list() == [
        [[1, 2], [1, 2]],
        [[]],
        [],
        [[4]],
    ]
    assert jax.jit(ops.sequence_expand)(np.arange(4), y).to_list() == [[0, 0], [1], [], [3]]


def test_erasing_an_id_that_narrow_ids_cannot_hold_erases_nothing():
    x = Ragged.from_sequences([[0, 1, 255]], dtype=np.uint8)
    assert jax.jit(lambda x: ops.sequence_erase(x, [256, -1, 1]))(x).to_list() == [[0, 255]]


def test_a_reshape_keeps_each_sequences_numbers_in_order():
    x = Ragged.from_offsets(np.arange(18).reshape(9, 2), [0, 2, 3], [0, 3, 3, 9])
    assert ops.sequence_reshape(x, 3).to_list() == [
        [[[0, 1, 2], [3, 4, 5]], []],
        [np.arange(6, 18).reshape(4, 3).tolist()],
    ]
    with pytest.raises(ValueError, match="sequence 0 has 3 tokens of 2 numbers, which do not fill vectors of 4"):
        ops.sequence_reshape(x, 4)
    assert jax.jit(lambda x: ops.sequence_reshape(x, 4))(x).to_list()[1][0][0] == [6, 7, 8, 9]


def test_new_offsets_must_cover_the_tokens():
    nested = Ragged.from_sequences([[[0], [0, 0]], []])
    assert ops.lod_reset(np.array([5, 6, 7]), nested).to_list() == [[[5], [6, 7]], []]
    padded = Ragged.from_sequences([[1, 2], [3]])
    assert ops.lod_reset(padded.values, padded).to_list() == padded.to_list()
    for offsets, message in [
        ([0, 2], "must rise from 0 to the 3 tokens"),
        ([1, 3], "must start at 0"),
        ([], "must start at 0"),
        ([0, 4, 3], "fall from 4 to 3 at position 2"),
    ]:
        with pytest.raises(ValueError, match=f"lod_reset: the offsets {message}"):
            ops.lod_reset(nested, offsets)


def test_a_mask_needs_its_length_under_jit():
    assert ops.sequence_mask([3, 1], 2).tolist() == [[True, True], [True, False]]
    with pytest.raises(TypeError, match="Pass max_length"):
        jax.jit(ops.sequence_mask)(np.array([1]))
    with pytest.raises(ValueError, match="sequence 1 has the length -1"):
        ops.sequence_mask([1, -1])
    for max_length in (2.5, -1):
        with pytest.raises(ValueError, match="'max_length' must be a whole number"):
            ops.sequence_mask([2, 1], max_length)
