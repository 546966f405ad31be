"""Where nothing can raise, a mistake gives NaN in its own sequence, and leaves the others as they would have been.

In each case sequence 1 has the mistake.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import fnets
from fnets import Ragged, layers, ops
from tests.support import is_ragged, random_like, stored

NO_ID = np.iinfo(np.int32).min
W = random_like((4, 2))


def vectors(*lengths):
    """Sequence i has the same tokens, whatever the lengths of the others."""
    return Ragged.from_sequences([random_like((n, 2), seed) for seed, n in enumerate(lengths)])


def ids(*lengths):
    return Ragged.from_sequences([(np.arange(n) + seed) % 2 for seed, n in enumerate(lengths)])


def nested(*groups):
    return Ragged.from_sequences(
        [[random_like((n, 2), seed + n) for n in group] for seed, group in enumerate(groups)], levels=2
    )


def flags(*lengths):
    return Ragged.from_sequences([np.arange(n) % 2 == 1 for n in lengths])


def numbers(*values):
    return np.array(values, np.int32)


def positions(middle):
    return Ragged.from_sequences([[1, 0], middle, [0, 0]])


def best(f, x, y):
    return ops.pair_reduce(f, x, y, "max", return_positions=True)


def attend(queries, keys, values, **options):
    return ops.scaled_dot_product_attention(queries, keys, values, **options)


def search(state, **options):
    def step(state, tokens):
        return state, state + ops.embedding(tokens, W)

    found = ops.greedy_search(step, state, **({"start": 0, "end": None, "max_length": 2} | options))
    return found.tokens, found.scores


def scan_with(static):
    def cell(state, token, source):
        return state + source.attend(token), state

    return ops.sequence_scan(cell, ops.sequence_pool(NESTED, "sum"), NESTED, static=static)


def spoiled(x, sequence):
    values = np.array(x.values)
    values[x.offsets[0][sequence]] = np.nan
    return Ragged(values, x.offsets)


X = vectors(2, 3, 2)
STATE = random_like((3, 2))
NESTED = nested([1, 2], [2, 1], [3])
MISALIGNED = (X, vectors(2, 1, 2))
REGROUPED = (NESTED, nested([1, 2], [2], [3]))
POSITIONS = layers.Positions(max_length=3)

# A function, and its argument without and with the mistake.
MISTAKES = {
    "arithmetic": (lambda y: X + y, *MISALIGNED),
    "a map that ignores NaN": (lambda y: X.map(jnp.fmax, y), *MISALIGNED),
    "a map to integers": (lambda y: X.map(lambda a, b: (a > b).astype(jnp.int32), y), *MISALIGNED),
    "nested arithmetic": (lambda y: NESTED * y, *REGROUPED),
    "nested lengths": (lambda y: NESTED * y, NESTED, nested([1, 2], [1, 3], [3])),
    "fc": (lambda y: ops.fc([X, y], [W[:2], W[2:]]), *MISALIGNED),
    "tags": (lambda y: ops.cross_entropy(X, y), ids(2, 3, 2), ids(2, 4, 2)),
    "soft labels": (lambda y: ops.cross_entropy(X, abs(y)), *MISALIGNED),
    "crf": (lambda y: ops.linear_chain_crf(X, y, W), ids(2, 3, 2), ids(2, 0, 2)),
    "crf with no emissions": (lambda x: ops.linear_chain_crf(x, ids(2, 3, 2), W), X, vectors(2, 0, 2)),
    "crf_decoding": (lambda x: ops.crf_decoding(x, W), X, spoiled(X, 1)),
    "ctc_decoding": (ops.ctc_decoding, X, spoiled(X, 1)),
    "ctc_loss": (
        lambda y: ops.ctc_loss(X, y, skip_impossible=True),
        Ragged.from_sequences([[1], [1], [1]]),
        Ragged.from_sequences([[1], [7, 7, 7], [1]]),
    ),
    "select": (lambda keep: ops.sequence_select(X, keep), flags(2, 3, 2), flags(2, 1, 2)),
    "slice": (lambda n: ops.sequence_slice(X, 1, n), numbers(1, 2, 1), numbers(1, 3, 1)),
    "slice of ids": (lambda n: ops.sequence_slice(ids(2, 3, 2), 1, n), numbers(1, 2, 1), numbers(1, 2**31 - 1, 1)),
    "slice past the end": (lambda n: ops.sequence_slice(X, n, 1), numbers(1, 2, 0), numbers(1, 3, 0)),
    "slice of a dictionary": (
        lambda n: ops.sequence_slice(stored("dictionary", W, ids(2, 3, 2).values, *X.offsets), n, 1),
        numbers(1, 2, 0),
        numbers(1, 3, 0),
    ),
    "reshape": (lambda x: ops.sequence_reshape(x, 4), vectors(2, 2, 2), X),
    "reshape to nothing": (lambda x: ops.sequence_reshape(x, 4), vectors(2, 2, 2), vectors(2, 1, 2)),
    "concat": (lambda y: ops.sequence_concat([NESTED, y]), *REGROUPED),
    "expand_as": (lambda y: ops.sequence_expand_as(ops.sequence_pool(y, "sum"), NESTED), *REGROUPED),
    "to_padded": (lambda x: x.to_padded(3), X, vectors(2, 4, 2)),
    "from_padded": (lambda n: Ragged.from_padded(X.to_padded(3), n), numbers(2, 3, 2), numbers(2, 4, 2)),
    "a negative length": (lambda n: Ragged.from_padded(X.to_padded(3), n), numbers(2, 3, 2), numbers(2, -1, 2)),
    "linear_scan": (lambda a: ops.linear_scan(a, X), *MISALIGNED),
    "the members of a pair": (lambda y: best(lambda a, b: a * b[1], X, (X, y)), *MISALIGNED),
    "nested pairs": (lambda y: best(jnp.multiply, NESTED, y), *REGROUPED),
    "take": (lambda index: ops.sequence_take(X, index), positions([2, 2]), positions([2, 3])),
    "take from nothing": (lambda x: ops.sequence_take(x, positions([0])), X, vectors(2, 0, 2)),
    "take one each": (lambda index: ops.sequence_take(X, index), numbers(1, 2, 0), numbers(1, -1, 0)),
    "take from a nested batch": (lambda y: ops.sequence_take(y, ops.sequence_positions(NESTED) * 0), *REGROUPED),
    "segment_sum": (
        lambda index: ops.sequence_segment_sum(X, index, X),
        positions([2, 2, 0]),
        positions([2, 3, 0]),
    ),
    "the lengths of segments": (lambda index: ops.sequence_segment_sum(X, index, X), ids(2, 3, 2), ids(2, 1, 2)),
    "values": (lambda y: attend(X, X, y), *MISALIGNED),
    "no keys": (lambda y: (attend(X, y, X), attend(STATE, y, X)), X, vectors(2, 0, 2)),
    "causal": (lambda y: attend(X, y, y, causal=True, return_weights=True), *MISALIGNED),
    "nested keys": (lambda y: attend(NESTED, y, y), *REGROUPED),
    "scan": (lambda y: ops.sequence_scan(lambda s, t: (s + t[0], s), STATE, (X, y)), *MISALIGNED),
    "static": (scan_with, *REGROUPED),
    "a cell": (
        lambda y: ops.sequence_scan(lambda s, t: (s + ops.embedding(t, W),) * 2, STATE, y),
        ids(2, 3, 2),
        Ragged.from_sequences([[0, 1], [9, 0, 1], [0, 1]]),
    ),
    "positions": (lambda x: POSITIONS.apply({"params": {"w": W[:3]}}, x), X, vectors(2, 4, 2)),
    "a search's limit": (lambda n: search(STATE, max_lengths=n), numbers(2, 2, 1), numbers(2, -1, 1)),
    "a search's start": (lambda n: search(STATE, start=n), numbers(2, 2, 1), numbers(2, 9, 1)),
}


def of_sequence(out, number):
    if not is_ragged(out):
        return np.asarray(out)[number]
    start, end = number, number + 1
    for offsets in out.offsets:
        start, end = offsets[start], offsets[end]
    return np.asarray(out.values)[start:end]


def is_spoiled(entries):
    return entries.size > 0 and (entries == NO_ID if entries.dtype.kind == "i" else np.isnan(entries)).all()


@pytest.mark.thinned
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_spoils_its_own_sequence_alone(name):
    function, *arguments = MISTAKES[name]
    compiled = jax.jit(function)
    right, wrong = (jax.tree.leaves(jax.device_get(compiled(x)), is_leaf=is_ragged) for x in arguments)
    for expected, found in zip(right, wrong, strict=True):
        assert is_spoiled(of_sequence(found, 1))
        assert not is_spoiled(of_sequence(expected, 1))
        for number in (0, 2):
            np.testing.assert_allclose(of_sequence(found, number), of_sequence(expected, number), 1e-6, equal_nan=False)


@pytest.mark.parametrize("name", ["arithmetic", "tags", "slice past the end", "concat"])
def test_a_mistake_can_be_traced_under_shard_map(name):
    function, _, wrong = MISTAKES[name]
    split = PartitionSpec("devices")
    sharded = jax.shard_map(function, mesh=Mesh(jax.devices()[:1], "devices"), in_specs=split, out_specs=split)
    assert is_spoiled(of_sequence(jax.device_get(jax.jit(sharded)(wrong)), 1))


def test_the_gradient_of_a_mistake_is_nan_too():
    def loss(values, tags):
        return ops.cross_entropy(Ragged(values, X.offsets), tags).values.sum()

    right, wrong = (jax.jit(jax.grad(loss))(X.values, tags) for tags in (ids(2, 3, 2), ids(2, 4, 2)))
    assert np.isnan(wrong).all(1).tolist() == [False] * 2 + [True] * 3 + [False] * 3
    np.testing.assert_allclose(wrong[5:], right[5:])


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (12, [[[1, 2], [1, 2]], [[3, 4, 5], [3, 4, 5]], [], [[6], [6]]]),
        (11, [[[1, 2], [1, 2]], [[3, 4, 5], [3, 4, 5]], [], [[NO_ID], []]]),
        (9, [[[1, 2], [1, 2]], [[NO_ID], [NO_ID]], [], [[NO_ID], [NO_ID]]]),
        (4, [[[NO_ID], []], [[NO_ID], []], [], [[NO_ID], []]]),
    ],
)
def test_every_sequence_that_max_tokens_cuts_shows_it(room, expected):
    expand = jax.jit(lambda x, y: ops.sequence_expand(x, y, max_tokens=room))
    assert expand(Ragged.from_sequences([[1, 2], [3, 4, 5], [7], [6]]), ids(2, 2, 0, 2)).to_list() == expected


@pytest.mark.parametrize("function", [Ragged.from_offsets, ops.lod_reset])
def test_wrong_offsets_spoil_every_sequence(function):
    compiled = jax.jit(function)
    assert compiled(np.ones(3, np.float32), numbers(0, 1, 3)).to_list() == [[1], [1, 1]]
    assert np.isnan(compiled(np.ones(3, np.float32), numbers(0, 1, 4)).values).all()


def test_a_bad_temperature_spoils_every_sequence():
    def scores(temperature):
        options = {"start": 0, "end": None, "max_length": 2, "temperature": temperature}
        return ops.sampling_search(lambda state, _: (state, state), STATE, jax.random.key(0), **options).scores

    assert np.isnan(jax.jit(scores)(-1.0)).all()


def test_a_label_of_64_bits_does_not_wrap_round():
    with jax.enable_x64(True):
        losses = jax.jit(ops.cross_entropy)(STATE, np.array([1, 2**32 + 1, 0]))
    assert np.isnan(losses).tolist() == [False, True, False]


def test_a_function_that_the_engine_traced_first_still_gives_nan():
    add = jax.jit(lambda a, b: a + b)
    gradients = fnets.backward(lambda w, batch: ops.sequence_pool(add(*batch), "sum") @ w)
    with pytest.raises(ValueError, match="in sequence 1 has 1 tokens against 3"):
        gradients(W[0], MISALIGNED)
    assert is_spoiled(of_sequence(add(*MISALIGNED), 1))


def test_a_trace_whose_checks_are_raised_does_no_work_to_spoil():
    def primitives(function):
        return {equation.primitive.name for equation in function.eqns}

    def gathered(a, b):
        assert "cond" not in primitives(fnets._core.run_checked(lambda: a + b)[2])

    jax.eval_shape(gathered, *MISALIGNED)
    assert "cond" in primitives(jax.make_jaxpr(lambda a, b: a + b)(*MISALIGNED))
