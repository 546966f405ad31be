"""Named gradients on one device: what is averaged, names, inputs, frozen parameters, tables by rows, and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, ops
from tests.support import assert_close, random_like

PARAMS = random_like({"emb": {"w": (9, 3)}, "fc1": {"w": (3, 2), "b": (2,)}, "unused": {"w": (2,)}})
SGD = optax.sgd(1.0)
LISTS = [[4, 7, 4], [], [0, 8, 1, 4]]
BATCH = {"words": Ragged.from_sequences(LISTS), "shift": random_like((3, 3))}


def loss(params, batch):
    embedded = ops.named(ops.embedding(batch["words"], params["emb"]["w"]), "embedded")
    pooled = ops.named(ops.sequence_pool(embedded, "sum") + batch["shift"], "pooled")
    return jnp.square(ops.fc(pooled, **params["fc1"]))


def plain_loss(params, shift, embedded):
    tokens = params["emb"]["w"][np.concatenate(LISTS).astype(int)] + embedded
    pooled = np.repeat(np.eye(3, dtype=np.float32), [3, 0, 4], 1) @ tokens + shift
    return jnp.square(pooled @ params["fc1"]["w"] + params["fc1"]["b"][None]).mean()


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.value_and_grad(plain_loss, (0, 1, 2)))(PARAMS, BATCH["shift"], np.zeros((7, 3), np.float32))


def test_gradients_of_parameters_inputs_and_named_values(expected):
    mean, (params, shift, embedded) = expected
    result = fnets.backward(loss, wrt=["shift", "pooled", "embedded"])(PARAMS, BATCH)
    assert_close((result.loss, result.grads, result["fc1.w@GRAD"]), (mean, params, params["fc1"]["w"]))
    assert_close([result[f"{name}@GRAD"] for name in ("shift", "pooled", "embedded")], [shift, shift, embedded])
    assert result["embedded@GRAD"].lengths.tolist() == [3, 0, 4]
    names = "emb.w", "fc1.b", "fc1.w", "unused.w", "shift", "pooled", "embedded"
    assert sorted(result) == sorted(f"{name}@GRAD" for name in names)
    assert "fc1.w@GRAD" in result and "fc1.w" not in result
    with pytest.raises(KeyError, match="ends in @GRAD. Did you mean 'fc1.w@GRAD'"):
        result["fc1.w"]


def test_backward_runs_inside_a_jit_of_the_user_s(expected):
    assert_close(jax.jit(lambda *arguments: fnets.backward(loss)(*arguments).grads)(PARAMS, BATCH), expected[1][0])


@pytest.mark.usefixtures("standard_promotion")
def test_frozen_parameters_get_no_gradient_and_no_step(expected):
    result = fnets.backward(lambda p, batch: loss(p["params"], batch), frozen=["emb", "*.b"])({"params": PARAMS}, BATCH)
    assert sorted(result) == ["fc1.w@GRAD", "unused.w@GRAD"]
    assert_close(result["fc1.w@GRAD"], expected[1][0]["fc1"]["w"])
    assert not np.any(result.grads["params"]["emb"]["w"])
    with pytest.raises(KeyError, match="'emb.w' is frozen"):
        result["emb.w@GRAD"]
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    moved, _ = result.apply(optimizer, {"params": PARAMS}, jax.jit(optimizer.init)({"params": PARAMS}))
    changed = jax.tree.map(lambda a, b: bool(np.any(np.asarray(a) != b)), moved["params"], PARAMS)
    assert changed == {"emb": {"w": False}, "fc1": {"w": True, "b": False}, "unused": {"w": True}}


def pooled(words, table, **options):
    return ops.sequence_pool(ops.embedding(words, table, **options).map(jnp.tanh), "sum")


TABLE_USES = {
    "once, with padding": lambda table, batch: pooled(batch["words"], table, padding_idx=0),
    "for two members": lambda table, batch: pooled(batch["words"], table) * ops.embedding(batch["ids"], table)[:, 0],
    "on changed ids": lambda table, batch: pooled(ops.sequence_enumerate(batch["words"], 2), table),
    "also as a matrix": lambda table, batch: pooled(batch["words"], table) @ table.T,
    "also inside a jit": lambda table, batch: pooled(batch["words"], table) * jax.jit(pooled)(batch["words"], table),
    "after a change": lambda table, batch: pooled(batch["words"], table * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", TABLE_USES)
def test_a_table_s_gradient_by_rows_equals_the_dense_one(use):
    table, batch = PARAMS["emb"]["w"], {"words": BATCH["words"], "ids": np.array([[4, 2], [2, 2], [5, 0]], np.int32)}
    dense = jax.jit(jax.grad(lambda table: jnp.sin(TABLE_USES[use](table, batch)).mean()))(table)
    result = fnets.backward(lambda table, batch: jnp.sin(TABLE_USES[use](table, batch)))(table, batch)
    assert_close(result.grads, dense)
    assert_close(result.apply(SGD, table, SGD.init(table))[0], table - np.asarray(dense))


def test_a_gradient_has_the_dtype_of_its_variable_in_a_mixed_tree():
    dtypes = ["float16", "bfloat16", "float32", "float64"]

    def loss(params, batch):
        terms = (params[name].astype("float64") * batch[name].astype("float64") for name in dtypes)
        return sum(terms) * params["count"].astype("float64")

    params = {name: np.array(3, jnp.dtype(name)) for name in dtypes} | {"count": np.int32(2)}
    batch = {name: np.array([1, 2], jnp.dtype(name)) for name in dtypes}
    batch["float64"] += 2.0**-40
    with jax.enable_x64(True):
        result = fnets.backward(lambda p, b: loss(p["p"], b), wrt=dtypes)({"p": params}, batch)
        grads = jax.device_get(result.grads["p"])
    for name in dtypes:
        assert grads[name].dtype == result[f"{name}@GRAD"].dtype == jnp.dtype(name)
        assert float(grads[name]) == 3 + 2.0**-39 * (name == "float64")
        assert result[f"{name}@GRAD"].tolist() == [3, 3]
    assert grads["count"] is None
    with pytest.raises(KeyError, match="holds int32"):
        result["p.count@GRAD"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gradient_of_a_sum_over_5000_equal_ids(dtype):
    table, words = jnp.ones((3, 2), dtype), Ragged.from_sequences([[1] * 5000])

    def total(table, words):
        return ops.sequence_pool(ops.embedding(words, table), "sum")[:, 0]

    by_engine = fnets.backward(total)(table, words).grads
    for gradient in (by_engine, jax.jit(jax.grad(lambda table, words: total(table, words)[0]))(table, words)):
        assert gradient.dtype == dtype
        assert_close(gradient, np.array([[0, 0], [5000, 0], [0, 0]]), 0.005)


def test_a_bias_s_gradient_over_5000_tokens_in_bfloat16():
    params = {"w": jnp.ones((1, 1), "bfloat16"), "b": jnp.ones(1, "bfloat16")}
    x = Ragged.from_sequences([np.ones((5000, 1), jnp.bfloat16)])
    result = fnets.backward(lambda params, x: ops.sequence_pool(ops.fc(x, **params), "sum"))(params, x)
    assert_close(result.grads, {"w": np.array([[5000]]), "b": np.array([5000])}, 0.005)


def test_float64_without_x64_is_refused():
    x = np.ones(2, np.float32)
    with pytest.raises(TypeError, match="'w' is float64.*jax_enable_x64"):
        fnets.backward(lambda p, x: p["w"] * x)({"w": np.ones(1)}, x)
    with pytest.raises(TypeError, match="'x' is float64.*jax_enable_x64"):
        fnets.backward(lambda w, batch: w * batch["x"], wrt="x")(x[:1], {"x": np.ones(2)})


def test_a_loss_over_no_tokens_is_zero():
    def loss(table, words):
        return ops.embedding(words, table).map(lambda rows: 1 / jnp.linalg.norm(rows, axis=1))

    result = fnets.backward(loss)(PARAMS["emb"]["w"], Ragged.from_sequences([[], []]))
    assert_close((result.loss, result.grads), (0, np.zeros((9, 3))))


def test_batches_of_varying_length_share_a_few_compilations(compilations):
    rng, gradients = np.random.default_rng(0), fnets.backward(lambda table, words: pooled(words, table))
    for _ in range(40):
        lengths = rng.lognormal(4, 0.7, 32).astype(int)
        gradients(PARAMS["emb"]["w"], Ragged.from_sequences([rng.integers(9, size=n) for n in lengths]))
    assert 1 <= len(compilations) <= 3


@pytest.mark.thinned
@pytest.mark.parametrize("devices", [None, 2])
def test_an_embedded_ragged_is_its_values_and_offsets_to_jax(devices):
    rng = np.random.default_rng(0)
    shapes = {"table": (5, 4), "w": (2, 4, 4), "conv": (12, 4)}
    params = {name: rng.normal(size=shape).astype(np.float32) / 2 for name, shape in shapes.items()}
    words = Ragged.from_sequences([[1, 1, 4], [], [2], [0, 3]])

    def loss(params, words):
        h = ops.embedding(words, params["table"])
        h, _ = jax.lax.scan(lambda h, w: (h + ops.fc(h, w), None), h, params["w"])
        h = jax.lax.fori_loop(0, 2, lambda n, h: h + ops.fc(h, params["w"][n]), h)
        h = h + ops.sequence_conv(ops.embedding(words, params["table"]), params["conv"])
        h = jax.lax.cond(params["w"].sum() > 0, lambda h: h, jax.checkpoint(lambda h: h * 2.0), h)
        h = jax.tree.map(lambda x: jnp.square(x) if x.dtype == jnp.float32 else x, h)
        return ops.sequence_pool(h, "sum").sum(1)

    gradients = fnets.parallel_do(loss, jax.devices()[:devices]) if devices else fnets.backward(loss)
    result = gradients(params, words)
    assert_close((result.loss, result.grads), jax.jit(jax.value_and_grad(lambda p: loss(p, words).mean()))(params))


def test_batches_that_fill_a_token_budget_share_a_few_compilations(compilations):
    rng = np.random.default_rng(0)
    words = Ragged.from_sequences([rng.integers(0, 50, n) for n in rng.lognormal(2.5, 0.8, 3000).astype(int)])
    gradients = fnets.backward(lambda table, words: ops.sequence_pool(ops.embedding(words, table), "sum")[:, 0])
    batches = fnets.training.Batches(words, batch_tokens=900).plan(0)
    for which in batches:
        gradients(np.ones((50, 1), np.float32), words[which])
    assert len(set(map(len, batches))) > 15 and len(compilations) <= 5
