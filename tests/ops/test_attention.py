"""Tiled attention against a twin that scores every pair of tokens, in values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, ops
from tests.support import assert_close, jit, offsets_of, random_like, real_entries, stored, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")

HEADS, WORDS = 2, 13
VARIABLES = random_like({"q": (WORDS, 4), "k": (WORDS, 4), "v": (WORDS, 6), "score": (HEADS, 2)}, scale=1.5)
IDENTITIES = {name: {"w": np.eye(n, dtype=np.float32)} for name, n in (("query", 4), ("key", 4), ("value", 6))}


def layouts(tile):
    """Sequences that share a tile, fill one exactly and overrun one, with filler and with none."""
    rng, capacity = np.random.default_rng(0), tile + 80
    for lengths in ([0, 3, 5, tile + 9, 0, 1, 40], [tile, 1, 0, 30, 30, 19, 0], [0, 0, capacity, 0, 0, 0, 0], [0] * 7):
        yield rng.integers(WORDS, size=capacity, dtype=np.int32), offsets_of(lengths)


def plain_weights(q, k, query_offsets, key_offsets, score=None, causal=False):
    """`[heads, queries, keys]`"""
    q, k = (x.reshape(len(x), HEADS, -1).swapaxes(0, 1) for x in (q, k))
    if score is None:
        scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
    else:
        scores = jnp.einsum("hqkd,hd->hqk", jnp.tanh(q[:, :, None] + k[:, None]), score)
    query, key = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])[None]
    owners = [jnp.searchsorted(*pair, "right") for pair in ((query_offsets, query), (key_offsets, key))]
    allowed = (owners[0] == owners[1]) & (query < query_offsets[-1]) & ((key <= query) | (not causal))
    return jnp.where(allowed[None], jax.nn.softmax(jnp.where(allowed[None], scores, -1e9)), 0)


def weighted(weights, v):
    return jnp.einsum("hqk,khd->qhd", weights, v.reshape(len(v), HEADS, -1)).reshape(weights.shape[1], -1)


@pytest.mark.parametrize(
    ("tuning", "form", "kind"),
    [
        ("cpu", "dictionary", "self"),
        ("cpu", "plain", "causal"),
        ("cpu", "plain", "cross"),
        ("cpu", "dictionary", "additive cross"),
        ("gpu", "dictionary", "causal"),
        ("gpu", "plain", "additive cross"),
    ],
    indirect=["tuning"],
)
def test_attention_equals_its_twin(tuning, form, kind):
    additive, causal = "additive" in kind, kind == "causal"

    @with_gradients
    def fast(v, queries, keys):
        inputs = stored(form, v["q"], *queries), stored(form, v["k"], *keys), stored(form, v["v"], *keys)
        params = IDENTITIES | ({"score": {"w": v["score"]}} if additive else {})
        return ops.multi_head_attention(*inputs, params, heads=HEADS, causal=causal).values

    @with_gradients
    def twin(v, queries, keys):
        score = v["score"] if additive else None
        weights = plain_weights(v["q"][queries[0]], v["k"][keys[0]], queries[1], keys[1], score, causal)
        return weighted(weights, v["v"][keys[0]])

    cases = list(layouts(tuning.tile // (4 if additive else 1)))
    pairs = [(0, 0), (0, 1), (1, 0), (2, 0), (0, 3), (3, 0)] if "cross" in kind else [(n, n) for n in range(4)]
    for queries, keys in pairs:
        assert_close(fast(VARIABLES, cases[queries], cases[keys]), twin(VARIABLES, cases[queries], cases[keys]), 2e-4)


def test_keys_that_repeat_with_other_values_stay_apart():
    index, offsets = next(layouts(64))

    def attend(form):
        def run(v):
            inputs = (stored(form, v[n], i, offsets) for n, i in (("q", index), ("k", index % 3), ("v", index // 3)))
            return ops.scaled_dot_product_attention(*inputs, heads=HEADS).values

        return with_gradients(run)(VARIABLES)

    assert_close(attend("dictionary"), attend("plain"), 2e-4)


def test_dropout_equals_a_twin_with_the_same_mask(tuning):
    index, offsets = next(layouts(min(tuning.tile, 128)))  # Larger masks are slow to draw.
    attend = functools.partial(ops.scaled_dot_product_attention, heads=HEADS, dropout=0.25)

    def inputs(v):
        return [stored("dictionary", v[name], index, offsets) for name in "qkv"]

    @jit
    def dropped_weights(key):
        """With one-hot values, each head returns its weights."""
        one_hot = Ragged(jnp.tile(jnp.eye(len(index)), (1, HEADS)), (offsets,))
        return (
            attend(*inputs(VARIABLES)[:2], one_hot, dropout_key=key)
            .values.reshape(len(index), HEADS, -1)
            .swapaxes(0, 1)
        )

    def full_weights(v):
        return plain_weights(v["q"][index], v["k"][index], offsets, offsets)

    kept, other = (np.asarray(dropped_weights(jax.random.key(seed))) > 0 for seed in (0, 1))
    fast = with_gradients(lambda v: attend(*inputs(v), dropout_key=jax.random.key(0)).values)
    twin = with_gradients(lambda v, kept: weighted(jnp.where(kept, full_weights(v) / 0.75, 0), v["v"][index]))
    assert_close(fast(VARIABLES), twin(VARIABLES, kept), 2e-4)

    allowed = np.asarray(jit(full_weights)(VARIABLES)) > 0
    assert kept[allowed].mean() == pytest.approx(0.75, abs=0.02)
    independent = pytest.approx(0.75**2 + 0.25**2, abs=0.03)
    assert (kept == other)[allowed].mean() == independent
    assert (kept[0] == kept[1])[allowed[0]].mean() == independent


@pytest.mark.parametrize("causal", [False, True])
def test_weights_are_nested_by_sequence_query_and_key(causal):
    queries, keys = offsets_of([2, 0, 3, 1]), offsets_of([2, 0, 3, 1] if causal else [4, 2, 0, 1])
    q, k = VARIABLES["q"][: queries[-1]], VARIABLES["k"][: keys[-1]]

    @jit
    def both(q, k):
        q_, k_ = Ragged.from_offsets(q, queries), Ragged.from_offsets(k, keys)
        _, weights = ops.scaled_dot_product_attention(q_, k_, k_, heads=HEADS, causal=causal, return_weights=True)
        return weights, plain_weights(q, k, queries, keys, causal=causal)

    weights, expected = jax.device_get(both(q, k))
    for number, sequence in enumerate(weights.to_list()):
        block = expected[:, queries[number] : queries[number + 1], keys[number] : keys[number + 1]].transpose(1, 2, 0)
        assert [len(row) for row in sequence] == [block.shape[1]] * block.shape[0]
        assert_close(np.reshape(sequence, block.shape), block)


@pytest.mark.parametrize("additive", [False, True])
def test_a_single_query_for_each_sequence_equals_its_twin(additive):
    index, offsets = next(layouts(8))

    def fast(v):
        params = IDENTITIES | ({"score": {"w": v["score"]}} if additive else {})
        keys, values = (stored("plain", v[name], index, offsets) for name in "kv")
        return ops.multi_head_attention(v["q"][:7], keys, values, params, heads=HEADS)

    def twin(v):
        score = v["score"] if additive else None
        return weighted(plain_weights(v["q"][:7], v["k"][index], np.arange(8), offsets, score), v["v"][index])

    assert_close(with_gradients(fast)(VARIABLES), with_gradients(twin)(VARIABLES))


def test_dense_and_ragged_inputs_mix():
    q, k = VARIABLES["q"][:6], VARIABLES["k"][:8]

    @jit
    def results():
        dense_q, dense_k = q.reshape(2, 3, 4), k.reshape(2, 4, 4)
        ragged_q, ragged_k = Ragged.from_offsets(q, [0, 3, 6]), Ragged.from_offsets(k, [0, 4, 8])
        attend = functools.partial(ops.scaled_dot_product_attention, heads=HEADS)
        twin = weighted(plain_weights(q, k, np.array([0, 3, 6]), np.array([0, 4, 8])), k)
        return attend(dense_q, ragged_k, ragged_k), attend(ragged_q, dense_k, dense_k), twin

    dense, ragged, expected = results()
    assert_close((dense, real_entries(ragged)), (np.reshape(expected, (2, 3, 4)), expected))


def test_huge_scores_do_not_overflow():
    x = Ragged.from_sequences([[[300.0], [-300.0]], [[-300.0]]])
    assert jit(ops.scaled_dot_product_attention)(-x, x, x).to_list() == [[[-300], [300]], [[-300]]]


@pytest.mark.parametrize("additive", [False, True])
def test_memory_grows_linearly_forward_and_backward(additive):
    def loss(values, offsets):
        x = Ragged(values, (offsets,))
        params = dict.fromkeys(IDENTITIES, IDENTITIES["query"])
        params |= {"score": {"w": VARIABLES["score"]}} if additive else {}
        return ops.multi_head_attention(
            x, x, x, params, heads=HEADS, dropout=0.1, dropout_key=jax.random.key(0)
        ).values.sum()

    tokens = 1 << 16
    lowered = jax.jit(jax.grad(loss)).lower(np.zeros((tokens, 4), np.float32), offsets_of([tokens]))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1000 * tokens  # One row of weights is 8 * tokens.
