"""The kernels that language models add, each against a plain twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from fnets.ops._kernels.pages import Pages, paged_attention, write_pages
from fnets.ops._kernels.vocabulary import token_log_probabilities
from tests.support import assert_close, offsets_of, random_like, with_gradients

pytestmark = pytest.mark.twin

HEADS, KV_HEADS, SIZE = 4, 2, 2


def plain_attention(q, k, v):
    """For one sequence, whose queries are at its last positions."""
    q = q.reshape(len(q), HEADS, SIZE)
    k, v = (jnp.repeat(x.reshape(len(x), KV_HEADS, SIZE), HEADS // KV_HEADS, 1) for x in (k, v))
    is_seen = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)[None]
    scores = jnp.where(is_seen, jnp.einsum("qhd,khd->hqk", q, k) / SIZE**0.5, -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(len(q), HEADS * SIZE)


def test_causal_attention_with_shared_heads_and_fewer_queries_equals_its_twin():
    queries, keys = offsets_of([1, 0, 70, 3, 0]), offsets_of([90, 4, 150, 3, 0])
    narrow = (keys[-1].item(), KV_HEADS * SIZE)
    variables = random_like({"q": (queries[-1].item(), HEADS * SIZE), "k": narrow, "v": narrow}, scale=1.5)

    def fast(x, queries, keys):
        q, k, v = Ragged(x["q"], (queries,)), Ragged(x["k"], (keys,)), Ragged(x["v"], (keys,))
        return ops.scaled_dot_product_attention(q, k, v, heads=HEADS, kv_heads=KV_HEADS, causal=True).values

    def twin(x):
        spans = [(slice(*queries[n : n + 2]), slice(*keys[n : n + 2])) for n in (0, 2, 3)]
        return jnp.concatenate([plain_attention(x["q"][a], x["k"][b], x["v"][b]) for a, b in spans])

    assert_close(with_gradients(fast)(variables, queries, keys), with_gradients(twin)(variables), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("weigh", [False, True])
def test_the_last_queries_alone_get_what_they_get_among_all(weigh):
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=(length, 8)).astype(np.float32) for length in (80, 0, 5, 30)]
    counts = [70, 0, 1, 0]
    options = {"heads": 2, "causal": True, "window": 9, "rotary_base": 50.0, "position_bias": random_like((2, 7))}
    keys = Ragged.from_sequences(rows)
    last = Ragged.from_sequences([own[len(own) - count :] for own, count in zip(rows, counts, strict=True)])
    whole = ops.scaled_dot_product_attention(keys, keys, keys, **options)
    found = ops.scaled_dot_product_attention(last, keys, keys, **options, return_weights=weigh)
    found = found[0] if weigh else found
    assert_close(found.values[:71], np.asarray(whole.values)[[*range(10, 80), 84]])


def test_heads_that_do_not_fit_and_too_few_keys_are_errors():
    x = Ragged.from_sequences([np.ones((3, 8), np.float32)])
    with pytest.raises(ValueError, match="kv_heads=3 must divide both the 4 heads"):
        ops.scaled_dot_product_attention(x, x, x, heads=4, kv_heads=3)
    with pytest.raises(ValueError, match="4 heads of the queries are 8 wide, but 2 heads of the keys 8"):
        ops.scaled_dot_product_attention(x, x, x, heads=4, kv_heads=2)
    few = Ragged.from_sequences([np.ones((2, 8), np.float32)])
    with pytest.raises(ValueError, match="at least as many keys as queries, but sequence 0 has 2 keys and 3"):
        ops.scaled_dot_product_attention(x, few, few, causal=True)


def test_paged_attention_equals_its_twin():
    """Two lanes own pages in no order, a third owns none, and one page is free."""
    slots, beam = 4, 2
    owners = np.int32([1, 0, 0, 1, 0])
    rows = (len(owners) * slots, KV_HEADS * SIZE)
    x = random_like({"q": (3, beam, HEADS, SIZE), "k": rows, "v": rows}, scale=1.5)
    is_seen = np.random.default_rng(0).random((len(owners), beam, slots)) < 0.7
    is_seen[2] = False

    @jax.jit
    def fast(x):
        empty = Pages(jnp.zeros((5, KV_HEADS, SIZE, slots)), jnp.zeros((5, KV_HEADS, slots, SIZE)))
        pages = write_pages(empty, x["k"], x["v"], jnp.arange(rows[0], dtype=jnp.int32))
        return paged_attention(x["q"] / SIZE**0.5, pages, owners, is_seen)

    found = np.asarray(fast(x))
    assert not found[2].any()
    for lane, hypothesis in np.ndindex(2, beam):
        own = ((owners == lane)[:, None] & is_seen[:, hypothesis]).reshape(-1)
        expected = plain_attention(x["q"][lane, hypothesis].reshape(1, -1), x["k"][own], x["v"][own])
        assert_close(found[lane, hypothesis].reshape(1, -1), expected)


def test_log_probabilities_in_chunks_equal_their_twin():
    variables = random_like({"x": (11, 3), "table": (7, 3)}, scale=2)
    tokens = np.random.default_rng(0).integers(7, size=11, dtype=np.int32)

    @with_gradients
    def fast(v, count):
        padded_with_nan = jnp.where((jnp.arange(11) < count)[:, None], v["x"], jnp.nan)
        return token_log_probabilities(padded_with_nan, v["table"], tokens, count, 4)

    @with_gradients
    def twin(v, count):
        return jnp.where(jnp.arange(11) < count, jax.nn.log_softmax(v["x"] @ v["table"].T)[np.arange(11), tokens], 0)

    for count in np.int32([0, 1, 4, 9, 11]):
        assert_close(fast(variables, count), twin(variables, count))
