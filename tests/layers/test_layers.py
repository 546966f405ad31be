"""What layers add to the operators: names, stacks and directions, states, positions and dropout."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from fnets._core.trees import named_leaves
from tests.support import assert_close, jit, random_like, random_params, real_entries, stored

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = Ragged.from_offsets(random_like((8, 4), scale=1), [0, 3, 3, 8])


def apply(module, params, *inputs, **options):
    return module.apply({"params": params}, *inputs, **options)


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (layers.Dense(3), {"w": (4, 3), "b": (3,)}),
        (layers.Dense(3, use_bias=False), {"w": (4, 3)}),
        (layers.Conv(3, 5), {"w": (20, 3), "b": (3,)}),
        (layers.CRF(), {"w": (6, 4)}),
        (layers.LSTM(2, peepholes=True), {"input.w": (4, 8), "w": (2, 8), "b": (8,), "peepholes": (3, 2)}),
        (
            layers.GRU(2, depth=2, bidirectional=True),
            {
                f"layer{number}.{way}.{name}": shape
                for number in (0, 1)
                for way in ("forward", "backward")
                for name, shape in {"input.w": (4, 6), "w": (2, 6), "b": (6,)}.items()
            },
        ),
        (
            layers.SelfAttention(2, 3, value_size=5, features=7, additive=True),
            {"query.w": (4, 6), "query.b": (6,), "key.w": (4, 6), "key.b": (6,), "value.w": (4, 10), "value.b": (10,)}
            | {"score.w": (2, 3), "output.w": (10, 7), "output.b": (7,)},
        ),
    ],
)
def test_parameters_have_their_documented_names(module, shapes):
    assert {name: x.shape for name, x in named_leaves(random_params(module, X)).items()} == shapes


def test_a_bidirectional_stack_is_its_parts_in_turn():
    stack = layers.LSTM(2, depth=2, bidirectional=True)
    params, initial = random_params(stack, X), [tuple(random_like([(3, 4), (3, 4)], seed)) for seed in (1, 2)]

    def by_hand(x):
        finals = []
        for number, (h, c) in enumerate(initial):
            own, one_way = params[f"layer{number}"], layers.LSTM(2)
            ahead, end = apply(one_way, own["forward"], x, (h[:, :2], c[:, :2]), return_state=True)
            flipped = ops.sequence_reverse(x)
            back, start = apply(one_way, own["backward"], flipped, (h[:, 2:], c[:, 2:]), return_state=True)
            x = ahead.map(lambda a, b: jnp.concatenate([a, b], 1), ops.sequence_reverse(back))
            finals.append(tuple(jnp.concatenate(pair, 1) for pair in zip(end, start, strict=True)))
        return x, finals

    assert_close(jit(lambda x: apply(stack, params, x, initial, return_state=True))(X), jit(by_hand)(X))


def test_a_bidirectional_recurrence_is_the_same_alone_and_beside_a_longer_sequence():
    module, table = layers.GRU(2, bidirectional=True), random_like((10, 4))
    params = random_params(module, X)
    run = jit(lambda words: apply(module, params, ops.embedding(words, table), return_state=True))
    alone, beside = (jax.device_get(run(Ragged.from_sequences(s))) for s in ([[4, 7]], [[1, 2, 3, 5, 6], [4, 7]]))
    assert_close((beside[0][1], beside[1][1]), (alone[0][0], alone[1][0]))


def test_an_empty_word_gets_the_initial_state_of_a_character_lstm():
    sentence = Ragged.from_offsets(random_like((2, 4)), [0, 2], [0, 2, 2])
    h, c = (Ragged.from_offsets(part, [0, 2]) for part in random_like([(2, 3), (2, 3)]))
    module = layers.LSTM(3)
    _, final = jit(lambda *inputs: apply(module, random_params(module, X), *inputs, return_state=True))(
        sentence, (h, c)
    )
    for found, initial in zip(final, (h, c), strict=True):
        assert found.to_list()[0][1] == initial.to_list()[0][1]
        assert found.to_list()[0][0] != initial.to_list()[0][0]


def test_a_training_step_of_attention_over_an_empty_sequence():
    module, x = layers.SelfAttention(2, 2), Ragged.from_offsets(random_like((3, 4)), [0, 3, 3])

    def loss(params, x):
        pooled = ops.sequence_pool(apply(module, params, x), "average")
        return ops.cross_entropy(pooled, jnp.zeros(len(x), jnp.int32)), pooled

    result = fnets.backward(loss, has_aux=True)(random_params(module, x), x)
    assert result.aux[0].all() and not result.aux[1].any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result.loss, result.grads)))


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_transformer_block_equals_one_made_of_flax_layers(norm_first):
    block, x = (
        layers.TransformerBlock(2, 3, hidden=5, causal=True, norm_first=norm_first),
        random_like((2, 3, 4), scale=1),
    )
    params = random_params(block, x)

    def dense(p, x):
        return x @ p["w"] + p["b"][None, None]

    def attention(x):
        q, k, v = (dense(params["attention"][name], x).reshape(2, 3, 2, 3) for name in ("query", "key", "value"))
        out = nn.dot_product_attention(q, k, v, mask=np.tri(3, dtype=bool)[None, None])
        return dense(params["attention"]["output"], out.reshape(2, 3, 6))

    def twin(x):
        halves = attention, lambda x: dense(params["fc2"], jax.nn.gelu(dense(params["fc1"], x)))
        for half, p in zip(halves, (params["norm1"], params["norm2"]), strict=True):
            norm = nn.LayerNorm(1e-5).bind({"params": {"scale": p["w"], "bias": p["b"]}})
            x = x + half(norm(x)) if norm_first else norm(x + half(x))
        return x

    assert_close(jit(lambda x: apply(block, params, x))(x), jit(twin)(x))


@pytest.mark.parametrize("module", [layers.Positions(), layers.Positions(max_length=3), layers.AttentionPool(2, 2)])
def test_dense_input_gives_what_ragged_input_gives(module):
    x = random_like((2, 3, 5))
    run = jit(lambda x: apply(module, random_params(module, x), x))
    ragged = real_entries(run(Ragged.from_padded(x, [3, 3])))
    assert_close(np.reshape(run(x), ragged.shape), ragged)


def test_positions_are_sines_and_cosines_from_each_sequence_s_start():
    at = np.array([0, 1, 2, 0, 1, 2, 3, 4])
    waves = np.stack([np.sin(at), np.cos(at), np.sin(at / 100), np.cos(at / 100)], 1)
    assert_close(jit(lambda x: apply(layers.Positions(), {}, x))(X), real_entries(X) + waves)


@pytest.mark.parametrize("whole_tokens", [False, True])
@pytest.mark.parametrize("form", ["plain", "dictionary"])
def test_dropout_draws_anew_for_each_token_of_one_word(form, whole_tokens):
    def run(key, train):
        x = stored(form, jnp.ones((1, 4)), np.zeros(4000, np.int32), np.array([0, 4000], np.int32))
        return apply(layers.Dropout(0.2, whole_tokens=whole_tokens), {}, x, train=train, rngs={"dropout": key}).values

    dropped, untouched = jax.device_get(jit(lambda key: (run(key, True), run(key, False)))(jax.random.key(0)))
    assert np.unique(dropped).tolist() == [0, 1.25] and (untouched == 1).all()
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert (dropped == dropped[:, :1]).all() == whole_tokens


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.usefixtures("standard_promotion")
def test_the_padding_vector_stays_zero_under_adamw(sparse):
    module, words = layers.Embedding(5, 3, padding_idx=1), Ragged.from_sequences([[1] * 1000 + [0, 2], [4, 1, 3]])
    start, optimizer = jit(module.init)(jax.random.key(0), words)["params"], optax.adamw(0.1, weight_decay=0.1)
    gradients = fnets.backward(lambda params, words: (apply(module, params, words) - 1).map(jnp.square))
    params, state = start, optimizer.init(start)
    for _ in range(3):
        params, state = gradients(params, words).apply(optimizer, params, state, sparse=sparse)
    assert not params["w"][1].any()
    assert (np.asarray(params["w"]) != np.asarray(start["w"])).all(1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("package", [layers, fnets.models])
def test_options_are_keyword_only(package):
    sizes = (
        {"vocab_size", "features", "heads", "head_size", "rate", "window", "activation"} if package is layers else ()
    )
    for kind in (getattr(package, name) for name in package.__all__):
        fields = (f for f in inspect.signature(kind).parameters.values() if f.name not in ("parent", "name"))
        assert all(field.kind is field.KEYWORD_ONLY or field.name in sizes for field in fields), kind
        train = inspect.signature(kind.__call__).parameters.get("train")
        assert train is None or train.kind is train.KEYWORD_ONLY, kind


@pytest.mark.usefixtures("standard_promotion")
def test_an_optimizer_that_needs_the_whole_table_gets_it():
    table, words, optimizer = random_like((5, 3)), Ragged.from_sequences([[0, 2], [4]]), optax.lamb(0.1)
    result = fnets.backward(lambda table, words: fnets.ops.embedding(words, table).map(lambda x: x[:, 0]))(table, words)
    state = optimizer.init(table)
    assert_close(result.apply(optimizer, table, state)[0], table + optimizer.update(result.grads, state, table)[0])
    with pytest.raises(ValueError, match="cannot be updated row by row"):
        result.apply(optimizer, table, state, sparse=True)
