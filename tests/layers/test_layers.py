"""What layers add to the operators: names, stacks and directions, states, positions and dropout."""

import inspect
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import fnets
from fnets import Ragged, layers, ops
from fnets._core.tracing import equations
from fnets._core.trees import named_leaves
from fnets.ops._kernels.tuning import tuned_for
from tests.support import (
    assert_close,
    random_like,
    random_params,
    real_entries,
    stored,
    with_gradients,
)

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

    assert_close(jax.jit(lambda x: apply(stack, params, x, initial, return_state=True))(X), jax.jit(by_hand)(X))


def test_a_bidirectional_recurrence_is_the_same_alone_and_beside_a_longer_sequence():
    module, table = layers.GRU(2, bidirectional=True), random_like((10, 4))
    params = random_params(module, X)
    run = jax.jit(lambda words: apply(module, params, ops.embedding(words, table), return_state=True))
    alone, beside = (jax.device_get(run(Ragged.from_sequences(s))) for s in ([[4, 7]], [[1, 2, 3, 5, 6], [4, 7]]))
    assert_close((beside[0][1], beside[1][1]), (alone[0][0], alone[1][0]))


def test_an_empty_word_gets_the_initial_state_of_a_character_lstm():
    sentence = Ragged.from_offsets(random_like((2, 4)), [0, 2], [0, 2, 2])
    h, c = (Ragged.from_offsets(part, [0, 2]) for part in random_like([(2, 3), (2, 3)]))
    module = layers.LSTM(3)
    _, final = jax.jit(lambda *inputs: apply(module, random_params(module, X), *inputs, return_state=True))(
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


@pytest.mark.twin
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

    assert_close(jax.jit(lambda x: apply(block, params, x))(x), jax.jit(twin)(x))


class BlockOfLayers(layers.TransformerBlock):
    """The plain twin: the public layers, one after the other, on all rows."""

    @nn.compact
    def __call__(self, x, *, train=False):
        def residual(x, half, name):
            norm = layers.LayerNorm(epsilon=self.epsilon, name=name)
            out = x + layers.Dropout(self.dropout)(half(norm(x) if self.norm_first else x), train=train)
            return out if self.norm_first else norm(out)

        options = {"features": x.row_shape[0], "causal": self.causal, "dropout": self.dropout, "name": "attention"}
        attention = layers.SelfAttention(self.heads, self.head_size, **options)
        widen, narrow = layers.Dense(self.hidden, self.activation, name="fc1"), layers.Dense(x.row_shape[0], name="fc2")
        return residual(residual(x, lambda x: attention(x, train=train), "norm1"), lambda x: narrow(widen(x)), "norm2")


def block_and_twin(**options):
    return [kind(2, 3, hidden=5, **options) for kind in (layers.TransformerBlock, BlockOfLayers)]


def test_a_transformer_block_starts_with_the_parameters_of_its_twin():
    assert_close(*jax.jit(lambda key: [block.init(key, X) for block in block_and_twin()])(jax.random.key(0)), 0)


@pytest.mark.twin
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("plain", {"norm_first": False, "epsilon": 0.1}),
        pytest.param("dictionary", {"causal": True}, marks=pytest.mark.slow),
        pytest.param("plain", {"dropout": 0.3}, marks=pytest.mark.slow),
    ],
)
def test_a_transformer_block_equals_its_twin_over_several_chunks(form, options):
    """A large chunk has 200 of the 600 rows, and a small one 50. The tokens end at and beside the edges of both."""
    blocks, index = block_and_twin(**options), np.arange(600, dtype=np.int32) % 7
    variables = random_params(blocks[1], X), random_like((7, 4), scale=1)

    def compiled(block):
        def run(variables, offsets):
            x = stored(form, variables[1], index, offsets)
            return apply(block, variables[0], x, train=True, rngs={"dropout": jax.random.key(0)}).values

        return jax.jit(run), with_gradients(run)

    (values, gradients), twin = compiled(blocks[0]), compiled(blocks[1])[1]
    for tokens in (0, 1, 149, 150, 200, 201, 256, 549, 590, 600):
        offsets = np.array([0, tokens // 3, tokens // 3, tokens], np.int32)
        expected = twin(variables, offsets)
        assert_close(values(variables, offsets), expected[0], 1e-4)
        assert_close(gradients(variables, offsets), expected, 1e-3)


@pytest.mark.parametrize(
    ("platform", "form", "train", "rows"),
    [
        ("cpu", "plain", False, {50, 200}),
        ("cpu", "dictionary", False, {7, 50, 200}),
        ("cpu", "plain", True, {600}),
        ("gpu", "plain", False, {600}),
    ],
)
def test_a_stack_is_traced_once_and_multiplies_as_few_rows_as_it_can(platform, form, train, rows):
    block = layers.TransformerBlock(2, 3, hidden=5, dropout=0.1)

    def stack(params):
        x = stored(form, random_like((7, 4)), np.zeros(600, np.int32), np.array([0, 300], np.int32))
        return [apply(block, params, x, train=train, rngs={"dropout": jax.random.key(0)}) for _ in range(2)]

    with tuned_for(platform):
        program = jax.make_jaxpr(stack)(random_params(block, X)).jaxpr
    products = [e.outvars[0].aval.shape for e in equations(program) if e.primitive.name == "dot_general"]
    assert {shape[0] for shape in products if len(shape) == 2} == rows
    first, second = (e.params["jaxpr"] for e in program.eqns if e.params.get("name") == "shared_trace")
    assert first is second


@pytest.mark.slow
def test_a_transformer_block_loops_under_shard_map_and_with_symbolic_sizes():
    block, mesh, split = layers.TransformerBlock(2, 3), Mesh(jax.devices()[:2], "devices"), PartitionSpec("devices")
    params = random_params(block, X)

    def run(params, values, offsets):
        return apply(block, params, Ragged(values, (offsets,))).values

    sharded = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), split, split), out_specs=split)
    values, offsets = random_like((1200, 4)), np.array([0, 9, 590, 0, 0, 3], np.int32)
    exported = jax.export.export(jax.jit(run))(
        params, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32), offsets[:3]
    )
    alone = [
        jax.jit(exported.call)(params, *own) for own in zip(np.split(values, 2), np.split(offsets, 2), strict=True)
    ]
    assert_close(jax.jit(sharded)(params, values, offsets), np.concatenate(alone))
    jax.eval_shape(jax.grad(lambda params: sharded(params, values, offsets).sum()), params)


def test_a_transformer_block_trains_the_parameters_of_its_activation():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            slope = self.param("slope", nn.initializers.ones, ())
            x = layers.TransformerBlock(1, 2, activation=lambda rows: jax.nn.leaky_relu(rows, slope), name="first")(x)
            return layers.TransformerBlock(1, 2, activation=nn.PReLU(name="prelu"), name="second")(x).values.sum()

    grads = jax.jit(jax.grad(lambda params: apply(Net(), params, X)))(random_params(Net(), X))
    assert grads["slope"] != 0 and grads["prelu"]["negative_slope"] != 0


class Scanning(nn.Module):
    make: Callable
    called_before: bool

    @nn.compact
    def __call__(self, x):
        cell = self.make()
        if self.called_before:
            cell(jnp.zeros(4), jnp.zeros(x.row_shape))
        return ops.sequence_scan(cell, jnp.zeros((len(x), 4)), x)[1]


def dense_cell():
    dense = layers.Dense(4)
    return lambda state, token: (dense(state + token),) * 2


@pytest.mark.parametrize("make", [lambda: nn.GRUCell(4), dense_cell])
def test_a_layer_first_used_inside_a_scan_is_refused_and_the_remedy_works(make):
    with pytest.raises(ValueError, match="call it once before the loop"):
        jax.eval_shape(Scanning(make, False).init, jax.random.key(0), X)
    net = Scanning(make, True)
    grads = jax.jit(jax.grad(lambda params: apply(net, params, X).sum()))(random_params(net, X))
    assert all(leaf.any() for leaf in jax.tree.leaves(jax.device_get(grads)))


@pytest.mark.parametrize("module", [layers.Positions(), layers.Positions(max_length=3), layers.AttentionPool(2, 2)])
def test_dense_input_gives_what_ragged_input_gives(module):
    x = random_like((2, 3, 5))
    run = jax.jit(lambda x: apply(module, random_params(module, x), x))
    ragged = real_entries(run(Ragged.from_padded(x, [3, 3])))
    assert_close(np.reshape(run(x), ragged.shape), ragged)


def test_positions_are_sines_and_cosines_from_each_sequence_s_start():
    at = np.array([0, 1, 2, 0, 1, 2, 3, 4])
    waves = np.stack([np.sin(at), np.cos(at), np.sin(at / 100), np.cos(at / 100)], 1)
    assert_close(jax.jit(lambda x: apply(layers.Positions(), {}, x))(X), real_entries(X) + waves)


@pytest.mark.parametrize("whole_tokens", [False, True])
@pytest.mark.parametrize("form", ["plain", "dictionary"])
def test_dropout_draws_anew_for_each_token_of_one_word(form, whole_tokens):
    def run(key, train):
        x = stored(form, jnp.ones((1, 4)), np.zeros(4000, np.int32), np.array([0, 4000], np.int32))
        return apply(layers.Dropout(0.2, whole_tokens=whole_tokens), {}, x, train=train, rngs={"dropout": key}).values

    dropped, untouched = jax.device_get(jax.jit(lambda key: (run(key, True), run(key, False)))(jax.random.key(0)))
    assert np.unique(dropped).tolist() == [0, 1.25] and (untouched == 1).all()
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert (dropped == dropped[:, :1]).all() == whole_tokens


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.usefixtures("standard_promotion")
def test_the_padding_vector_stays_zero_under_adamw(sparse):
    module, words = layers.Embedding(5, 3, padding_idx=1), Ragged.from_sequences([[1] * 1000 + [0, 2], [4, 1, 3]])
    start, optimizer = jax.jit(module.init)(jax.random.key(0), words)["params"], optax.adamw(0.1, weight_decay=0.1)
    gradients = fnets.backward(lambda params, words: (apply(module, params, words) - 1).map(jnp.square))
    params, state = start, optimizer.init(start)
    for _ in range(3):
        params, state = gradients(params, words).apply(optimizer, params, state, sparse=sparse)
    assert not params["w"][1].any()
    assert (np.asarray(params["w"]) != np.asarray(start["w"])).all(1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("name", ["layers", "models"])
def test_options_are_keyword_only(name):
    package = getattr(fnets, name)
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


@pytest.mark.parametrize(
    ("block", "memory", "message"),
    [
        (layers.TransformerBlock(2, 3, rotary_base=100), (), "rotary positions turn pairs"),
        (layers.TransformerBlock(2, 2, hidden=-1), (), "'hidden' must be a whole number"),
        (layers.DecoderBlock(2, 2), (np.ones((1, 2, 4), np.float32),), "the queries have 2 sequences"),
        (layers.DecoderBlock(2, 2, activation="relu"), (), "the feed-forward net: 'activation' must be a function"),
    ],
)
def test_an_error_within_a_block_names_the_block(block, memory, message):
    with pytest.raises((TypeError, ValueError), match=f"^{type(block).__name__} '\\w+': {message}"):
        jax.eval_shape(block.init, jax.random.key(0), np.ones((2, 3, 4), np.float32), *memory)


def test_a_block_refuses_a_sequence_beyond_its_fused_length():
    block, x = (
        layers.TransformerBlock(2, 2, fused_length=2),
        Ragged.from_offsets(np.ones((5, 4), np.float32), [0, 2, 5]),
    )
    with pytest.raises(ValueError, match="TransformerBlock.*sequence 1 has 3 tokens, but fused_length is 2"):
        apply(block, random_params(block, x), x)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("rows", "options"), [(16, {}), (200, {"norm_first": False}), (200, {"window": 2, "rotary_base": 100.0})]
)
def test_a_block_s_first_tokens_are_those_of_its_whole_result(rows, options):
    block = layers.TransformerBlock(2, 2, hidden=5, **options)
    index, offsets = np.arange(rows, dtype=np.int32) % 7, np.array([0, 0, 5, 6, 6, rows - 3], np.int32)
    variables = random_params(block, X), random_like((7, 4), scale=1)

    def only_first(variables):
        return block.apply({"params": variables[0]}, stored("plain", variables[1], index, offsets), method="first")

    def pooled(variables):
        return ops.sequence_pool(apply(block, variables[0], stored("plain", variables[1], index, offsets)), "first")

    assert_close(with_gradients(only_first)(variables), with_gradients(pooled)(variables), 1e-4)
