import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from fnets.export import load_function, read_params, save_function
from tests.support import random_params

Pair = collections.namedtuple("Pair", ["z", "a"])


def round_trip(function, params, path, **options):
    save_function(function, params, path, **{"platforms": ["cpu"]} | options)
    return load_function(path)


class Net(nn.Module):
    @nn.compact
    def __call__(self, words, train=False):
        x = layers.Dropout(0.5)(layers.Embedding(10, 4, name="embed")(words), train=train)
        return layers.Dense(2, name="fc")(ops.sequence_pool(x, "sum"))


@pytest.mark.slow
def test_a_prediction_that_the_loss_does_not_use_is_trained_in_parallel_saved_and_loaded_after_each_pass(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 23).astype(np.int32)
    words = Ragged.from_sequences([rng.integers(0, 5, rng.integers(1, 6)) + 5 * label for label in labels])

    def predict(params, words):
        return jax.nn.softmax(Net().apply({"params": params}, words))

    def net(params, batch):
        logits = Net().apply({"params": params}, batch["words"])
        right = logits.argmax(1).astype(jnp.int32) == batch["label"]
        return ops.cross_entropy(logits, batch["label"]), (right, predict(params, batch["words"]))

    def fetch_all(params, batch):
        cost, others = net(params, batch)
        return cost, (cost, *others)

    step = fnets.parallel_do(fetch_all, fnets.parallel.get_places(2), has_aux=True)
    params, batch, costs = random_params(Net(), words), {"words": words, "label": labels}, []
    for _ in range(3):
        for _ in range(10):
            params = optax.apply_updates(params, jax.tree.map(lambda g: -0.3 * g, step(params, batch).grads))
        cost, right, prediction = step(params, batch).aux
        loaded = round_trip(predict, params, tmp_path / "inference.fnets", inputs={"words": words[:2]})
        np.testing.assert_allclose(loaded(words=words), prediction, atol=1e-6)
        np.testing.assert_array_equal(prediction.argmax(1) == labels, right)
        costs.append(cost.mean())
    assert costs[2] < costs[1] < costs[0] and right.all()


def mixed(params, documents, weights, grid, scale):
    words = ops.embedding(documents, params["table"], name="table")
    sentences = ops.sequence_pool(words.map(lambda x, w: x * w[:, None], weights), "sum")
    return {"sentences": sentences, "both": (ops.sequence_pool(sentences, "mean") * scale, [grid.sum(0), grid.mean()])}


def random_inputs(seed):
    rng = np.random.default_rng(seed)
    shape = [[0, 2], [], *(rng.integers(0, 9, rng.integers(0, 4)) for _ in range(3 * (seed % 2)))]
    return {
        "documents": [[rng.integers(0, 6, length).tolist() for length in lengths] for lengths in shape],
        "weights": [[rng.random(length).tolist() for length in lengths] for lengths in shape],
        "grid": rng.random((3 + seed % 2, 2)),
        "scale": rng.random(),
    }


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    inputs = random_inputs(0)
    inputs |= {name: Ragged.from_sequences(inputs[name], levels=2) for name in ("documents", "weights")}
    params, path = {"table": np.arange(12, dtype=np.float32).reshape(6, 2)}, tmp_path_factory.mktemp("f") / "f.fnets"
    save_function(mixed, params, path, inputs=inputs | {"scale": np.float32(2)}, axes={"grid": ("rows",)})
    return load_function(path)


@pytest.mark.parametrize("seed", range(1, 9))
def test_dense_and_nested_inputs_of_any_size_give_several_outputs(many, seed):
    inputs, table = random_inputs(seed), many.params["table"]
    result = many(**inputs)
    pairs = (zip(*pair, strict=True) for pair in zip(inputs["documents"], inputs["weights"], strict=True))
    sentences = [np.reshape([np.dot(w, table[ids]) for ids, w in pair], (-1, 2)) for pair in pairs]
    means, (columns, mean) = result["both"]
    assert result["sentences"].lengths.tolist() == list(map(len, sentences))
    np.testing.assert_allclose(np.concatenate(list(result["sentences"])), np.concatenate(sentences), rtol=1e-5)
    np.testing.assert_allclose(means, [s.sum(0) / max(len(s), 1) * inputs["scale"] for s in sentences], rtol=1e-5)
    np.testing.assert_allclose([*columns, mean], [*inputs["grid"].sum(0), inputs["grid"].mean()], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"extra": 1}, TypeError, r"Call it as f\(documents=..., weights=..., grid=..., scale=...\)"),
        ({"grid": np.ones((3, 5))}, ValueError, r"'grid' must be float32\[rows, 2\], but has the sizes \[3, 5\]"),
        ({"grid": np.ones((0, 2))}, ValueError, "rows = 0"),
        ({"grid": [["a", "b"]]}, TypeError, "'grid' must hold float32"),
        ({"weights": [[[1.0]]]}, ValueError, "'weights' has batch = 1, but 'documents' has batch = 2"),
        ({"documents": [[[], [0.5, 1]], []]}, TypeError, "'documents' must hold int32"),
        ({"documents": Ragged.from_sequences([[1], []])}, ValueError, "has 1 level"),
        (
            {"documents": [[[], [1, 6]], []]},
            ValueError,
            "word id 6 in sequence 0 is outside the table 'table' of 6 rows",
        ),
        ({"documents": [[[], [1, -1]], []]}, ValueError, "word id -1 in sequence 0"),
        ({"documents": [[[1], [1]], []]}, ValueError, "same lengths as its partner"),
    ],
)
def test_a_bad_input_is_named(many, change, kind, message):
    with pytest.raises(kind, match=message):
        many(**random_inputs(0) | change)


def test_inputs_that_float32_would_change_are_refused_as_in_memory(tmp_path):
    def elapsed(params, times, ends):
        return ops.sequence_pool(times, "max") - ends[:, 0]

    times = np.arange(10.0)
    inputs = {"times": Ragged.from_sequences([times]), "ends": np.array([[1.0, 2.0]])}
    loaded = round_trip(elapsed, {}, tmp_path / "f", inputs=inputs)
    assert loaded(**inputs).tolist() == [8]
    assert loaded(**inputs | {"ends": [[3, 4]]}).tolist() == [6]
    stamps = inputs | {"times": Ragged.from_sequences([1.7e9 + times])}
    with pytest.raises(ValueError, match="'times' holds numbers from 1700000000.0 to 1700000009.0"):
        loaded(**stamps)
    with pytest.raises(ValueError, match="'ends' holds numbers from"):
        loaded(**inputs | {"ends": [[1.7e9, 1.7e9 + 9]]})
    with pytest.raises(ValueError, match="'ends' holds 1700000009, which does not fit float32"):
        loaded(**inputs | {"ends": [[0, 1_700_000_009]]})
    with pytest.raises(ValueError, match="'times' holds numbers from"):
        save_function(elapsed, {}, tmp_path / "g", inputs=stamps, platforms=["cpu"])


def test_the_mean_of_2_and_4_with_padding_is_3_and_a_jitted_function_will_do(tmp_path):
    mean = jax.jit(lambda _, x: ops.sequence_pool(x, "mean"))
    loaded = round_trip(mean, None, tmp_path / "f", inputs={"x": Ragged.from_sequences([[1.0]])})
    assert loaded(x=[[2.0, 4.0]]).tolist() == [3] and loaded(x=[[]]).tolist() == [0]
    assert repr(loaded) == "Function(x: Ragged[batch] of float32) -> result: float32[batch]"
    with pytest.raises(ValueError, match="holds a function, not a model"):
        fnets.load(tmp_path / "f")


def test_weights_of_any_dtype_and_nesting_survive(tmp_path):
    odd = [np.array([1, 2]).astype(jnp.dtype(name)) for name in ("bfloat16", "float8_e5m2", "int4", "uint8", "float64")]
    params = {
        "a.b": (odd, None, {}, {2: True, 10: np.complex64(1j)}),
        "a": {"b": [Pair(z=3.0, a=jnp.int32(4))]},
        "key": jax.random.key(5),
    }

    def function(params, x):
        numbers = [leaf.astype(jnp.float32).sum() for leaf in params["a.b"][0]]
        pair = params["a"]["b"][0]
        return x + sum(numbers), pair.z, pair.a, params["a.b"][3], jax.random.key_data(params["key"])

    loaded = round_trip(function, params, tmp_path / "f", inputs={"x": np.zeros(1, np.float32)})
    total, z, a, others, key = loaded(x=[1, 2])
    assert (total.tolist(), z, a, others, key.tolist()) == ([16, 17], 3, 4, {2: True, 10: 1j}, [0, 5])
    stored = read_params(tmp_path / "f")
    assert stored["a"] == {"b": [{"z": 3, "a": 4}]} and stored["key"] == params["key"]
    assert jax.tree.structure(stored["a.b"]) == jax.tree.structure(params["a.b"])
    for found, expected in zip(stored["a.b"][0], odd, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_module_is_saved_in_evaluation_mode_and_dropout_is_refused(tmp_path):
    words = Ragged.from_sequences([[1, 2, 3], []])
    params = random_params(Net(), words)
    loaded = round_trip(Net(), params, tmp_path / "f", inputs={"words": words})
    expected = np.stack([params["embed"]["w"][1:4].sum(0), np.zeros(4)]) @ params["fc"]["w"] + params["fc"]["b"]
    np.testing.assert_allclose(loaded(words=words), expected, atol=1e-6)

    def training(params, words):
        return Net().apply({"params": params}, words, train=True, rngs={"dropout": jax.random.key(0)})

    with pytest.raises(ValueError, match="evaluation mode.*train=False"):
        save_function(training, params, tmp_path / "g", inputs={"words": words})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x.values.mean(), "was not written.*padding"),
        (lambda _, x: x.lengths * (2 if x.lengths.shape[0] == 2 else 1), "was not written.*symbolic size"),
        (lambda _, x: jnp.ones(len(x)), r"Cannot save the function.*Use x.lengths.shape\[0\]"),
        (lambda _, x: jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), "int32"), x.lengths[0]), "cannot export"),
    ],
)
def test_a_function_that_would_not_survive_is_not_written(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        round_trip(function, {}, tmp_path / "f", inputs={"x": Ragged.from_sequences([[1.0], [2.0, 3.0]])})
    assert not list(tmp_path.iterdir())


def test_fixed_sizes_let_python_count(tmp_path):
    def function(_, x):
        return jnp.ones(len(x)), jax.lax.associative_scan(jnp.add, x.values)[-1]

    inputs = {"x": Ragged.from_sequences([[1.0], [2.0, 3.0]])}
    loaded = round_trip(function, {}, tmp_path / "f", inputs=inputs, axes={"x": ()}, capacity=64)
    assert loaded(x=[[1.0] * 64, []])[1] == 64
    with pytest.raises(ValueError, match="65 tokens.*capacity of 64"):
        loaded(x=[[1.0] * 65, []])


def test_64_bits_are_kept_or_refused_but_never_lost(tmp_path):
    with jax.enable_x64(True):
        loaded = round_trip(lambda p, x: x + p, np.int64(2**40), tmp_path / "f", inputs={"x": np.arange(2)})
        assert loaded(x=[1]).tolist() == [2**40 + 1]
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        load_function(tmp_path / "f")
