"""A wrong call says where, what was expected, what came and what to do, before any of JAX's internals are reached."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fnets
from fnets import Ragged, layers, ops


def ones(*shape):
    return np.ones(shape, np.float32)


WORDS = Ragged.from_sequences([[1, 2], [0]])
X, Y = (Ragged.from_offsets(ones(3, 4), offsets) for offsets in ([0, 2, 3], [0, 1, 3]))
NESTED = Ragged.from_offsets(ones(3, 4), [0, 2], [0, 2, 3])
Tensor = type("Tensor", (), {"__module__": "torch"})  # fnets knows another framework's objects by their module.
attend = ops.scaled_dot_product_attention


def inside(make, *inputs, params=None, **options):
    """Trace a layer named 'here' within a net."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self):
            return make(name="here")(*inputs, **options)

    if params is None:
        return jax.eval_shape(Net().init, jax.random.key(0))
    return jax.eval_shape(Net().apply, {"params": {"here": params}})


def layer(kind, *fields, **keywords):
    return lambda name: kind(*fields, name=name, **keywords)


def differentiate(loss, batch, params=None, **options):
    return fnets.backward(loss, **options)({"w": ones(1)} if params is None else params, batch)


def scaled(params, batch):
    return params["w"] * batch


MISTAKES = [
    # A dense array or a list where a Ragged belongs, and the reverse.
    (lambda: ops.sequence_pool(ones(2, 3, 4), "max"), r"sequence_pool: 'x' must be a Ragged.*\(2, 3, 4\).*from_padded"),
    (lambda: ops.sequence_pool([[1], [2, 3]], "max"), "must be a Ragged, but got a list.*from_sequences"),
    (lambda: inside(layer(layers.LSTM, 2), ones(2, 3, 4)), "LSTM 'here': the input must be a Ragged.*from_padded"),
    (lambda: inside(layer(layers.Conv, 2), [[1.0]]), "Conv 'here': the input must be a Ragged, but got a list"),
    (lambda: inside(layer(layers.Dense, 2), [[1.0]]), "Dense 'here': the input must be a Ragged or an array"),
    (lambda: inside(layer(layers.Embedding, 3, 2), [[1]]), "'here': 'ids' must be a Ragged or an array.*got a list"),
    (lambda: inside(layer(layers.GRU, 4), X, X), "GRU 'here': 'initial' must be a dense array.*sequence_pool"),
    (lambda: ops.cross_entropy(ones(2, 3), WORDS), "'labels' must be a dense array, but got a Ragged"),
    (lambda: ops.cross_entropy(X, np.zeros(3, int)), "'labels' must be a Ragged"),
    (lambda: np.asarray(X), "A Ragged is not a dense array.*map"),
    (lambda: jnp.asarray(X), "A Ragged is not a dense array.*map"),
    (lambda: nn.relu(X), r"got a Ragged.*x.map\(nn.relu\).*sequence_pool.(?! Embed)"),
    (lambda: jnp.concatenate([X, X], axis=1), "Ragged.* not a dense array"),
    (lambda: inside(layer(nn.Embed, 3, 2), WORDS), "Embed ids with fnets.layers.Embedding"),
    (lambda: X[:, 0], "takes one index.*sequence_slice"),
    (lambda: fnets.save("m.fnets", None), "Swap them"),
    (lambda: X.mean(), "no attribute 'mean'. A Ragged is not a dense array.*sequence_pool"),
    (lambda: X @ ones(4, 2), "A Ragged is not a dense array.*ops.fc"),
    (lambda: X + ones(2, 4), "sequence_expand_as"),
    (lambda: ops.fc([X, ones(2, 4)], [ones(4, 2)] * 2), "mix Raggeds and arrays"),
    (lambda: inside(layer(layers.Dense, 2), [X, Y]), "Dense 'here': input 2 .* in sequence 0 has 1 tokens against 2"),
    (lambda: X.map(jnp.sum), "one row for each.*sequence_pool"),
    (lambda: X.map(lambda rows: jnp.split(rows, 2, 1)), "must return one array.*once for each part"),
    (lambda: jax.jit(list)(X), "unpacking it or looping over it.*returned one Ragged"),
    (lambda: ops.sequence_shift(X, 1.5), "'shift' must be a Python integer.*got 1.5"),
    # Columns [N, 1], as Fluid has them.
    (lambda: ops.cross_entropy(ones(2, 3), np.zeros((2, 1), int)), r"has \[2, 1\]. Drop its last axis"),
    (lambda: ops.cross_entropy(ones(2, 1, 3), np.zeros(2, int)), "a column .*drop their last axis"),
    (lambda: inside(layer(layers.LSTM, 2), X.map(lambda rows: rows[:, None])), "a column .*drop their last axis"),
    # Ids.
    (lambda: inside(layer(layers.Embedding, 3, 2), X), "'here': 'ids' must be integers, but got float32. Cast"),
    (lambda: inside(layer(layers.Dense, 2), WORDS), "Dense 'here': the input must hold vectors of floats.*Embedding"),
    (lambda: inside(layer(layers.Embedding, None, 2), WORDS), "Embedding 'here': 'vocab_size'.*got None"),
    (
        lambda: inside(layer(layers.Embedding, 3, 2, padding_idx=4), WORDS),
        "padding_idx=4 is outside the table 'here' of 3 rows",
    ),
    (lambda: ops.embedding(np.array([2**32 + 1]), ones(3, 2)), "holds 4294967297, which does not fit"),
    (lambda: ops.cross_entropy(ones(3, 2), np.array([0, 1, 2])), "label 2 of example 2 is outside the 2 classes"),
    (lambda: ops.cross_entropy(ones(1, 2), np.array([2**32 + 1])), "label 4294967297 of example 0"),
    (lambda: ops.linear_chain_crf(X, Ragged.from_sequences([[0, 1], [4]]), ones(6, 4)), "label 4 of example 1"),
    # Building a Ragged.
    (lambda: Ragged.from_offsets([1, 2, 3], [0, 2, 1, 3]), "fall from 2 to 1 at position 2"),
    (lambda: Ragged.from_offsets([1, 2, 3], [0, 2]), "end at 2, but there are 3 rows"),
    (lambda: Ragged.from_offsets([1, 2, 3], [2, 1]), r"must start at 0.*Lengths \[2, 3\] are"),
    (lambda: Ragged.from_offsets([1, 2, 3], [0, 3], [0, 2, 3]), "level 0 end at 3, but there are 2 sequences"),
    (lambda: Ragged.from_offsets([1, 2, 3], [0.0, 3.0]), "flat list of integers"),
    (lambda: Ragged.from_padded(ones(2, 3), [1, 4]), "sequence 1 has length 4"),
    (lambda: Ragged.from_padded(ones(2, 3), [1]), "one sequence for each of the 1 lengths"),
    (lambda: Ragged.from_sequences(["a film"]), "sequence 0 is a str.*Tokenizer"),
    (lambda: Ragged.from_sequences([["a", "film"]]), "must hold numbers.*Tokenizer"),
    (lambda: Ragged.from_sequences([4, 7]), "sequence 0 is an int"),
    (lambda: Ragged.from_sequences([ones(1, 2), ones(1, 3)]), r"sequence 1 have shape \(3,\)"),
    (lambda: Ragged.from_sequences([[1]], levels=0), "'levels' must be at least 1"),
    (lambda: Ragged([[1, 2], [3]]), "Ragged.from_sequences"),
    (lambda: WORDS.to_padded(1), "sequence 0 has 2 tokens, more than the length 1"),
    (lambda: jax.eval_shape(Ragged.to_padded, X), "unknown under jit"),
    (lambda: NESTED.to_padded(), "must have 1 level of nesting, but has 2.*sequence_flatten"),
    # Attention.
    (lambda: attend(X, X, X, heads=3), "4 wide, which 3 heads cannot share.*multi_head_attention"),
    (lambda: attend(X, X, Y), "'values'.*'keys'.*in sequence 0 has 1 tokens against 2"),
    (lambda: attend(ones(2, 3, 4), ones(2, 3, 4), ones(2, 5, 4)), "one value for each key"),
    (lambda: attend(X, ones(2, 3, 2), ones(2, 3, 4)), "queries are 4 wide, but the keys 2"),
    (lambda: attend(X, X[:1], X[:1]), "queries have 2 sequences.*keys have 1"),
    (lambda: attend(X, Y, Y, causal=True), "sequence 0 has 1 keys and 2 queries"),
    (lambda: attend(X, X, X, dropout=0.1), "needs a random key"),
    (lambda: ops.multi_head_attention(X, X, X, {}, heads=2), "'query', 'key' and 'value'"),
    (
        lambda: ops.multi_head_attention(X, X, X, dict.fromkeys(["query", "key", "value"], ones(4, 4)), heads=2),
        "a dict with 'w'",
    ),
    (lambda: inside(layer(layers.MultiHeadAttention, 2, 2), X, X, Y), "MultiHeadAttention 'here': 'values'.*1 tokens"),
    # Other operators and layers.
    (lambda: ops.sequence_pool(X, "median"), "unknown kind 'median'. Choose one of sum"),
    (lambda: ops.sequence_slice(X, 1, 1), "1 tokens from position 1 do not lie within sequence 1"),
    (lambda: ops.sequence_concat([X, WORDS]), r"part 1 holds int32\[\], but part 0 holds float32\[4\]"),
    (lambda: ops.sequence_conv(X, ones(6, 2)), r"window \* 4 rows"),
    (lambda: ops.sequence_expand(X, X, max_tokens=4), "5 tokens, more than max_tokens=4"),
    (lambda: ops.dynamic_gru(X, ones(1, 3)), "3 times as wide as the state.*Project it"),
    (lambda: ops.sequence_scan(lambda s, x: (x, x), ones(2, 3), X), r"float32\[3\], but returned float32\[4\]"),
    (
        lambda: inside(layer(layers.Positions, max_length=1), X),
        "Positions 'here': sequence 0 has 2 tokens, more than max_length",
    ),
    (lambda: ops.embedding(WORDS, np.ones((3, 2), int)), "'w' must hold floats"),
    (lambda: ops.sequence_scan(lambda s, x: (s, x), jax.random.split(jax.random.key(0)), X), "key_data"),
    (lambda: ops.layer_norm(X, ones(4), epsilon=0), "'epsilon' must be above 0"),
    (lambda: ops.dropout(X, 0.5, None), "dropout: 'key' must be a random key"),
    (lambda: inside(layer(layers.LSTM, 2), X, ones(2, 2)), r"LSTM 'here': 'initial' must be a pair \(h, c\)"),
    (
        lambda: inside(layer(layers.GRU, 2, bidirectional=True), X, ones(2, 2)),
        r"GRU 'here': 'initial' must have shape \[sequences, 4",
    ),
    (lambda: inside(layer(layers.GRU, 2, bidirectional=True, reverse=True), X), "GRU 'here'.*Leave out reverse"),
    (lambda: inside(layer(layers.Dense, 2, "tanh"), X), "Dense 'here': 'activation' must be a function"),
    (lambda: inside(layer(layers.Dense, 2), X, params={"w": ones(5, 2)}), r"'here'.*\[4, 2\].*hold \[5, 2\]"),
    (lambda: inside(layer(layers.Dropout, 0.5), X, params={}, train=True), "Dropout 'here'.*rngs="),
    # Gradients.
    (
        lambda: differentiate(lambda p, x: scaled(p, x).mean(), ones(2)),
        "The loss.*is a scalar. Leave out the final mean",
    ),
    (lambda: differentiate(lambda p, x: (scaled(p, x), x.sum()), ones(2), has_aux=True), "aux.*is a scalar"),
    (lambda: differentiate(lambda p, x: (scaled(p, x), x), ones(2)), "Pass has_aux=True"),
    (lambda: differentiate(lambda p, x: x.values * p["w"][0], X), "one entry for each example, 2 here.*Ragged"),
    (lambda: differentiate(scaled, {"x": X, "label": ones(3)}), "'label' has 3, 'x' has 2"),
    (lambda: differentiate(scaled, {"label": [0, 1]}), "'label.*np.asarray"),
    (lambda: differentiate(scaled, ones(0)), "no examples"),
    (lambda: differentiate(scaled, ones(2), frozen="v"), "frozen names 'v'.*The names are: w"),
    (lambda: differentiate(scaled, ones(2), wrt="x"), "wrt names 'x'.*The names are: batch"),
    (lambda: differentiate(lambda p, b: p["w"] * b["x"], {"x": ones(2), "ids": WORDS}, wrt="ids"), "holds int32"),
    (lambda: fnets.parallel_do(scaled, 2), "list of devices.*get_places"),
    # Another framework's object.
    (lambda: Ragged.from_sequences([Tensor()]), r"a PyTorch Tensor.*\.detach\(\)"),
    (lambda: ops.sequence_pool(Tensor(), "max"), "sequence_pool: 'x' is a PyTorch Tensor"),
    (lambda: inside(layer(layers.Dense, 2), Tensor()), "Dense 'here': the input is a PyTorch Tensor"),
    (lambda: X * Tensor(), "a PyTorch Tensor"),
    (lambda: differentiate(scaled, {"x": pd.Series([1.0])}), r"member 'x' is a pandas Series.*to_numpy\(\)"),
    (lambda: differentiate(scaled, ones(2), {"w": Tensor()}), "parameter 'w' is a PyTorch Tensor"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message[:50] for _, message in MISTAKES])
def test_a_mistake_is_explained(call, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call()


def test_an_array_still_multiplies_a_ragged():
    assert (jnp.full(4, 2.0) * X).to_list() == (X * 2).to_list()


def embedded(table, words):
    return ops.sequence_pool(ops.embedding(words, table, name="embed"), "sum")


RUNNERS = {
    "eager": lambda: embedded,
    "backward": lambda: fnets.backward(embedded),
    "parallel_do": lambda: fnets.parallel_do(embedded, jax.devices("cpu")[:3]),
    "parallel_apply": lambda: fnets.parallel.parallel_apply(embedded, jax.devices("cpu")[:2]),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_id_out_of_range_is_named_with_its_sequence(runner):
    run = RUNNERS[runner]()
    for bad in (3, -1):
        for at in range(4):
            sequences = [[0, 1, 2], [], [1], [2, 2]]
            sequences[at].append(bad)
            with pytest.raises(ValueError, match=f"id {bad} in sequence {at} is outside the table 'embed' of 3 rows"):
                run(ones(3, 2), Ragged.from_sequences(sequences))


def test_a_label_out_of_range_is_named_with_its_row_under_parallel_do():
    gradients = fnets.parallel_do(lambda w, b: ops.cross_entropy(b[0] @ w, b[1]), jax.devices("cpu")[:2])
    with pytest.raises(ValueError, match="label 2 of example 3 is outside the 2 classes"):
        gradients(ones(1, 2), (ones(5, 1), np.array([0, 1, 1, 2, 0])))


def test_under_a_jit_of_the_user_s_a_bad_id_or_label_gives_nan_in_its_own_row():
    pooled = jax.jit(embedded)(ones(3, 1), Ragged.from_sequences([[0, 3], [1], [-1]]))
    np.testing.assert_array_equal(pooled[:, 0], [np.nan, 1, np.nan])
    losses = jax.jit(ops.cross_entropy)(ones(3, 1), np.array([1, 0, -1], np.int32))
    np.testing.assert_array_equal(losses, [np.nan, 0, np.nan])
