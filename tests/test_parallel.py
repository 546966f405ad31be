"""The second promise: N devices give what one device gives, for any batch."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from fnets.parallel import get_places, parallel_apply
from tests.support import assert_close, random_like, random_params


def cpus(count):
    return get_places(count, platform="cpu")


class OneLayer(nn.Module):
    @nn.compact
    def __call__(self, image):
        return layers.Dense(200, name="fc1")(image)


def outputs(params, batch):
    return OneLayer().apply({"params": params}, batch["image"])


def check_dense_program(gradients, rows, tolerance=1e-6):
    image = random_like((rows, 784), seed=rows) + 0.6
    result = gradients(random_params(OneLayer(), image), {"image": image})
    assert_close(result["fc1.w@GRAD"] * 200, np.tile(image.mean(0, dtype=np.float64)[:, None], (1, 200)), tolerance)


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_a_dense_layer_s_gradient_on_any_number_of_devices(devices):
    gradients = fnets.backward(outputs) if devices == 1 else fnets.parallel_do(outputs, cpus(devices))
    for rows in (128, 127, 1):
        check_dense_program(gradients, rows, 1e-6 if devices > 1 or jax.default_backend() == "cpu" else 1e-3)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="no GPU")
def test_gpus_agree_with_the_cpu_singly_and_in_parallel():
    gpus = get_places(platform="gpu")
    with jax.default_matmul_precision("highest"):
        for places in (cpus(1), *(gpus[:count] for count in range(1, len(gpus) + 1))):
            for rows in (128, 127, 1):
                check_dense_program(fnets.parallel_do(outputs, places), rows, 1e-5)


PARAMS = random_like({"emb": (20, 3), "w": (3, 3)})


def rich_loss(by_token, params, batch):
    """Nested ids, vectors and arrays, with a normalisation that a spare slot of zeros would turn into NaN."""
    words = ops.sequence_pool(ops.embedding(batch["letters"], params["emb"]), "max")
    scale = batch["scale"] / jnp.linalg.norm(batch["scale"], axis=1, keepdims=True)
    tokens = ops.fc(words + batch["vectors"], params["w"]) * ops.sequence_expand_as(scale @ params["w"], words)
    aux = {"tokens": tokens, "letters": ops.sequence_reverse(batch["letters"]), "scale": scale}
    return tokens.map(jnp.sin) if by_token else jnp.cos(ops.sequence_pool(tokens, "sum")), aux


def rich_batch(rng, size):
    counts = rng.choice([0, 1, 2, 6], size)
    counts[rng.integers(size)] = 3
    letters = [[rng.integers(20, size=rng.integers(3)).tolist() for _ in range(n)] for n in counts]
    vectors = [rng.normal(size=(n, 3)).astype(np.float32) for n in counts]
    return {
        "letters": Ragged.from_sequences(letters, levels=2),
        "vectors": Ragged.from_sequences(vectors),
        "scale": rng.normal(size=(size, 3)).astype(np.float32),
    }


@pytest.mark.newest
@pytest.mark.thinned
@pytest.mark.parametrize(("devices", "by_token", "sizes"), [(4, True, [1, 2, 3, 4]), (3, False, [7, 8, 9])])
def test_any_batch_gives_what_plain_jax_gives(devices, by_token, sizes):
    loss, rng = functools.partial(rich_loss, by_token), np.random.default_rng(devices)
    parallel = fnets.parallel_do(loss, cpus(devices), has_aux=True, wrt=["vectors", "scale"])

    def mean(params, floats, letters):
        losses, aux = loss(params, floats | {"letters": letters})
        return losses.values.sum() / (3 * letters.offsets[0][-1]).astype(float) if by_token else losses.mean(), aux

    def roomy(x):
        """The same shapes for each batch of a size."""
        values = np.pad(x.values, [(0, 128 - len(x.values))] + [(0, 0)] * len(x.row_shape))
        return Ragged(values, (x.offsets[0], *(np.pad(o, (0, 129 - len(o)), "edge") for o in x.offsets[1:])))

    plain = jax.jit(jax.value_and_grad(mean, (0, 1), has_aux=True, allow_int=True))
    for size in sizes * 5:
        batch = rich_batch(rng, size)
        floats = {"vectors": roomy(batch["vectors"]), "scale": batch["scale"]}
        (expected, aux), (grads, inputs) = plain(PARAMS, floats, roomy(batch["letters"]))
        result = parallel(PARAMS, batch)
        assert_close((result.loss, result.grads, result.aux), (expected, grads, aux))
        assert_close(result["scale@GRAD"], inputs["scale"])
        assert_close(result["vectors@GRAD"], Ragged(inputs["vectors"].values, batch["vectors"].offsets))
        assert result.aux["letters"].to_list() == [[w[::-1] for w in s] for s in batch["letters"].to_list()]


def test_one_long_text_among_short_ones_keeps_its_place_and_weight():
    lengths = np.array([2] * 5 + [3000] + [100] * 24)
    words = Ragged.from_sequences([np.full(n, number % 20) for number, n in enumerate(lengths)])

    def loss(table, words):
        return ops.sequence_pool(ops.embedding(words, table), "sum")[:, 0], words

    result = fnets.parallel_do(loss, cpus(2), has_aux=True)(PARAMS["emb"], words)
    assert result.aux.to_list() == words.to_list()
    assert_close(result.grads[:, 0], np.bincount(np.arange(30) % 20, lengths) / 30, 1e-4)


def test_a_token_s_loss_weighs_the_same_on_every_device():
    result = fnets.parallel_do(lambda w, x: x * w, cpus(2))(np.float32(1), Ragged.from_sequences([[4.0], [0.0] * 3]))
    assert (float(result.loss), float(result.grads)) == (1, 1)


def test_nine_examples_in_batches_of_eight_train_alike_on_four_devices():
    rng, optimizer = np.random.default_rng(0), optax.adagrad(0.5)
    words = Ragged.from_sequences([rng.integers(20, size=n) for n in [3, 0, 5, 1, 2, 2, 7, 4, 3]])

    def loss(params, words):
        return jnp.cos(ops.sequence_pool(ops.embedding(words, params["emb"]), "sum") @ params["w"])

    def train(gradients):
        params, state = PARAMS, jax.jit(optimizer.init)(PARAMS)
        for batch in (words[:8], words[8:]):
            params, state = gradients(params, batch).apply(optimizer, params, state)
            yield params

    assert_close(list(train(fnets.parallel_do(loss, cpus(4)))), list(train(fnets.backward(loss))))


def test_dropout_differs_between_devices_and_steps_and_repeats_from_a_seed():
    def loss(w, x, key):
        return (ops.dropout(x * w, 0.5, key),) * 2

    gradients, x = fnets.parallel_do(loss, cpus(2), has_aux=True), np.ones((2, 64), np.float32)
    first, second, again = (gradients(np.float32(1), x, jax.random.key(seed)).aux for seed in (0, 1, 0))
    assert len({mask.tobytes() for mask in (*first, *second)}) == 4
    assert (first == again).all()


def test_half_precision_is_reduced_in_float32():
    x = np.array([256, 1, 1, 0], jnp.bfloat16)
    result = fnets.parallel_do(lambda w, x: w * x, cpus(4))(jnp.ones((), "bfloat16"), x)
    assert (result.grads.dtype, float(result.grads), float(result.loss)) == (jnp.bfloat16, 64.5, 64.5)


def test_the_forward_pass_alone_comes_back_in_order():
    words = Ragged.from_sequences([[n] * (n % 4) for n in range(10)])
    doubled, totals = parallel_apply(lambda k, x: (x * k, ops.sequence_pool(x, "sum")), cpus(4))(np.int32(2), words)
    assert doubled.to_list() == [[2 * n] * (n % 4) for n in range(10)]
    assert totals.tolist() == [n * (n % 4) for n in range(10)]


def test_a_loop_keeps_its_table_on_the_devices_and_in_place():
    def loss(table, words):
        return (ops.sequence_pool(ops.embedding(words, table), "sum")[:, 0] - 1) ** 2

    optimizer, words = optax.sgd(0.1), Ragged.from_sequences([[1, 2], [], [2]])
    tables = []
    for gradients in (fnets.backward(loss), fnets.parallel_do(loss, jax.devices()[:2])):
        table, addresses = jnp.zeros((100_000, 2)), []
        state = optimizer.init(table)
        for _ in range(3):
            table, state = gradients(table, words).apply(optimizer, table, state, donate=True)
            addresses.append(table.unsafe_buffer_pointer())
        assert len(set(addresses)) == 1
        tables.append(table)
    assert_close(*tables)
