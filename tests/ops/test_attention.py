"""Tiled attention against a twin that scores every pair of tokens, in values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets import Ragged, ops
from fnets.ops._kernels import attention as kernel
from fnets.ops._kernels import attention_tiles, fused, tuned_for
from tests.support import (
    Padded,
    assert_close,
    offsets_of,
    random_like,
    random_params,
    real_entries,
    stored,
    with_gradients,
)

HEADS, WORDS, REACH = 2, 13, 5
VARIABLES = random_like({"q": (WORDS, 4), "k": (WORDS, 4), "v": (WORDS, 6), "score": (HEADS, 2)}, scale=1.5)
IDENTITIES = {name: {"w": np.eye(n, dtype=np.float32)} for name, n in (("query", 4), ("key", 4), ("value", 6))}


def layouts(tile):
    """Sequences that share a tile, fill one exactly and overrun one, with padding and with none."""
    rng, capacity = np.random.default_rng(0), tile + 80
    for lengths in ([0, 3, 5, tile + 9, 0, 1, 40], [tile, 1, 0, 30, 30, 19, 0], [0, 0, capacity, 0, 0, 0, 0], [0] * 7):
        yield rng.integers(WORDS, size=capacity, dtype=np.int32), offsets_of(lengths)


def turned(x, offsets, base):
    """`x[heads, tokens, size]` as complex numbers, each multiplied by one of length 1."""
    token, half = jnp.arange(x.shape[1]), x.shape[2] // 2
    position = token - jnp.asarray(offsets)[jnp.searchsorted(offsets, token, "right") - 1]
    angles = jnp.outer(position.astype(x.dtype), np.float32(base ** -(np.arange(half) / half)))[None]
    z = jax.lax.complex(x[..., :half], x[..., half:]) * jnp.exp(jax.lax.complex(0 * angles, angles))
    return jnp.concatenate([z.real, z.imag], 2)


def plain_weights(
    q, k, query_offsets, key_offsets, score=None, causal=False, window=None, position_bias=None, rotary_base=None
):
    """`[heads, queries, keys]`"""
    q, k = (x.reshape(len(x), HEADS, -1).swapaxes(0, 1) for x in (q, k))
    if rotary_base:
        q, k = turned(q, query_offsets, rotary_base), turned(k, key_offsets, rotary_base)
    if score is None:
        scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
    else:
        scores = jnp.einsum("hqkd,hd->hqk", jnp.tanh(q[:, :, None] + k[:, None]), score)
    query, key = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])[None]
    owners = [jnp.searchsorted(*pair, "right") for pair in ((query_offsets, query), (key_offsets, key))]
    allowed = (owners[0] == owners[1]) & (query < query_offsets[-1]) & ((key <= query) | (not causal))
    if window is not None:
        allowed &= jnp.abs(key - query) <= window
    if position_bias is not None:
        scores += jnp.asarray(position_bias)[:, jnp.clip(key - query, -REACH, REACH) + REACH]
    return jnp.where(allowed[None], jax.nn.softmax(jnp.where(allowed[None], scores, -1e9)), 0)


def weighted(weights, v):
    return jnp.einsum("hqk,khd->qhd", weights, v.reshape(len(v), HEADS, -1)).reshape(weights.shape[1], -1)


@pytest.mark.twin
@pytest.mark.thinned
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

    cases = list(layouts(tuning.tiles[1] // (4 if additive else 1)))
    pairs = [(0, 0), (0, 1), (1, 0), (2, 0), (0, 3), (3, 0)] if "cross" in kind else [(n, n) for n in range(4)]
    for queries, keys in pairs:
        assert_close(fast(VARIABLES, cases[queries], cases[keys]), twin(VARIABLES, cases[queries], cases[keys]), 2e-4)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("tuning", "form", "options"),
    [
        ("cpu", "dictionary", {"window": 7}),
        ("cpu", "dictionary", {"position_bias": True}),
        ("cpu", "dictionary", {"rotary_base": 100.0}),
        ("cpu", "plain", {"window": 0}),
        ("cpu", "plain", {"window": 70, "position_bias": True, "rotary_base": 1e4, "causal": True}),
        ("gpu", "plain", {"window": 7, "position_bias": True}),
    ],
    indirect=["tuning"],
    ids=str,
)
def test_attention_by_position_equals_its_twin(tuning, form, options):
    variables = random_like({"q": (WORDS, 8), "k": (WORDS, 8), "v": (WORDS, 6), "bias": (HEADS, 2 * REACH + 1)})

    def chosen(v):
        return options | ({"position_bias": v["bias"]} if "position_bias" in options else {})

    @with_gradients
    def fast(v, index, offsets):
        inputs = (stored(form, v[name], index, offsets) for name in "qkv")
        return ops.scaled_dot_product_attention(*inputs, heads=HEADS, **chosen(v)).values

    @with_gradients
    def twin(v, index, offsets):
        return weighted(plain_weights(v["q"][index], v["k"][index], offsets, offsets, **chosen(v)), v["v"][index])

    for case in layouts(tuning.tiles[1]):
        assert_close(fast(variables, *case), twin(variables, *case), 2e-4)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("capacity", "lengths"),
    [(40, [0, 3, 30, 1]), (40, [0, 0]), (200, [3, 0, 50, 9, *[0] * 12]), (200, [150, 0, 41, *[0] * 13])],
    ids=["one tile", "one tile of padding", "short tiles", "long tiles"],
)
def test_each_choice_of_tiles_equals_the_twin(capacity, lengths):
    index, offsets = np.random.default_rng(0).integers(WORDS, size=capacity, dtype=np.int32), offsets_of(lengths)
    bias = random_like((HEADS, 2 * REACH + 1))

    def fast(v, index, offsets):
        inputs = (stored("plain", v[name], index, offsets) for name in "qkv")
        return ops.scaled_dot_product_attention(*inputs, heads=HEADS, position_bias=bias).values

    @with_gradients
    def twin(v, index, offsets):
        weights = plain_weights(v["q"][index], v["k"][index], offsets, offsets, position_bias=bias)
        return weighted(weights, v["v"][index])

    assert_close(with_gradients(fast)(VARIABLES, index, offsets), twin(VARIABLES, index, offsets), 2e-4)


@pytest.mark.twin
@pytest.mark.parametrize("causal", [False, True])
def test_the_layout_for_the_fused_kernel_gives_what_tiles_give(monkeypatch, standard_promotion, causal):
    """cuDNN needs a GPU, so JAX's own implementation of the same call stands in for it."""
    monkeypatch.setattr(fused, "_IMPLEMENTATION", "xla")
    index, offsets = np.arange(40, dtype=np.int32) % WORDS, offsets_of([0, 3, 21, 1, 0])

    def run(fused_length):
        def attend(v, index, offsets):
            x = stored("plain", v.astype(jnp.bfloat16), index, offsets)
            with tuned_for("gpu"):
                out = ops.scaled_dot_product_attention(x, x, x, heads=HEADS, causal=causal, fused_length=fused_length)
            return out.values.astype(jnp.float32)

        return with_gradients(attend)(random_like((WORDS, 8 * HEADS), scale=1.5), index, offsets)

    assert_close(run(21), run(None), 0.06)


def test_a_sequence_beyond_the_fused_length_is_refused_or_nan(monkeypatch, standard_promotion, tuning):
    monkeypatch.setattr(fused, "_IMPLEMENTATION", "xla")
    x = Ragged.from_offsets(jnp.ones((5, 8), jnp.bfloat16), [0, 2, 5])
    attend = jax.jit(lambda x: ops.scaled_dot_product_attention(x, x, x, fused_length=2))
    assert np.isnan(attend(x).values[:5, 0]).tolist() == [False] * 2 + [True] * 3
    with pytest.raises(ValueError, match="sequence 1 has 3 tokens, but fused_length is 2"):
        ops.check_fused_length(x, 2, "attention")


@pytest.mark.parametrize(
    ("size", "is_stored", "is_fused"), [(32, False, True), (26, False, False), (136, False, False), (32, True, False)]
)
def test_cudnn_gets_only_the_heads_that_it_takes_and_no_stored_program(monkeypatch, size, is_stored, is_fused):
    calls = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: calls.append(q) or q)
    x = Ragged.from_offsets(jnp.ones((5, size), jnp.bfloat16), [0, 2, 5])
    with tuned_for("gpu", is_stored=is_stored):
        jax.eval_shape(lambda x: ops.scaled_dot_product_attention(x, x, x, fused_length=8), x)
    assert bool(calls) == is_fused


@pytest.mark.slow
def test_fused_attention_is_saved_for_a_gpu_on_a_cpu(tmp_path):
    def attend(_, x):
        x = x.map(lambda rows: rows.astype(jnp.bfloat16))
        return ops.scaled_dot_product_attention(x, x, x, fused_length=8)

    x = Ragged.from_offsets(random_like((5, 8)), [0, 2, 5])
    fnets.export.save_function(attend, {}, tmp_path / "f.fnets", inputs={"x": x})
    assert fnets.export.inspect(tmp_path / "f.fnets")["platforms"] == ["cpu", "cuda"]


def test_a_window_visits_only_the_tiles_that_it_touches(monkeypatch):
    visits, scores = [], attention_tiles.Options.scores

    def counting(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return scores(*arguments)

    monkeypatch.setattr(attention_tiles.Options, "scores", counting)
    x = Ragged.from_offsets(random_like((64 * 20, 2)), [0, 64 * 20])
    jax.block_until_ready(ops.scaled_dot_product_attention(x, x, x, window=32))
    jax.effects_barrier()
    kernel.tiled_attention.clear_cache()
    assert len(visits) == 2 * 20  # Without the window there are 20 for each tile of queries.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": -1}, "'window' must be a whole number from 0 up"),
        ({"position_bias": np.zeros((1, 4), np.float32)}, "has 4 columns, but needs an odd number"),
        ({"position_bias": np.zeros((2, 3), np.float32)}, "'position_bias'"),
        ({"rotary_base": 0}, "'rotary_base' must be a number above 0"),
        ({"rotary_base": 100, "heads": 4}, "a head has 1. Make that even"),
        ({"window": 1}, "attention with a window needs as many keys as queries, but sequence 0 has 2 keys"),
    ],
)
def test_options_of_position_are_checked(options, message):
    q, k = (Ragged.from_offsets(VARIABLES["q"][:3], offsets) for offsets in ([0, 1, 3], [0, 2, 3]))
    with pytest.raises(ValueError, match=message):
        ops.scaled_dot_product_attention(q, k, k, **options)


@pytest.mark.slow
def test_keys_that_repeat_with_other_values_stay_apart():
    index, offsets = next(layouts(64))

    def attend(form):
        def run(v):
            inputs = (stored(form, v[n], i, offsets) for n, i in (("q", index), ("k", index % 3), ("v", index // 3)))
            return ops.scaled_dot_product_attention(*inputs, heads=HEADS).values

        return with_gradients(run)(VARIABLES)

    assert_close(attend("dictionary"), attend("plain"), 2e-4)


@pytest.mark.twin
def test_dropout_equals_a_twin_with_the_same_mask(tuning):
    index, offsets = next(layouts(min(tuning.tiles[1], 128)))  # Larger masks are slow to draw.
    attend = functools.partial(ops.scaled_dot_product_attention, heads=HEADS, dropout=0.25)

    def inputs(v):
        return [stored("dictionary", v[name], index, offsets) for name in "qkv"]

    @jax.jit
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

    allowed = np.asarray(jax.jit(full_weights)(VARIABLES)) > 0
    assert kept[allowed].mean() == pytest.approx(0.75, abs=0.02)
    independent = pytest.approx(0.75**2 + 0.25**2, abs=0.03)
    assert (kept == other)[allowed].mean() == independent
    assert (kept[0] == kept[1])[allowed[0]].mean() == independent


@pytest.mark.parametrize(
    "order",
    [{}, {"causal": True}, {"window": 1, "position_bias": random_like((HEADS, 2 * REACH + 1)), "rotary_base": 10}],
)
def test_weights_are_nested_by_sequence_query_and_key(order):
    queries, keys = offsets_of([2, 0, 3, 1]), offsets_of([2, 0, 3, 1] if order else [4, 2, 0, 1])
    q, k = VARIABLES["q"][: queries[-1]], VARIABLES["k"][: keys[-1]]

    @jax.jit
    def both(q, k):
        q_, k_ = Ragged.from_offsets(q, queries), Ragged.from_offsets(k, keys)
        _, weights = ops.scaled_dot_product_attention(q_, k_, k_, heads=HEADS, **order, return_weights=True)
        return weights, plain_weights(q, k, queries, keys, **order)

    weights, expected = jax.device_get(both(q, k))
    for number, sequence in enumerate(weights.to_list()):
        block = expected[:, queries[number] : queries[number + 1], keys[number] : keys[number + 1]].transpose(1, 2, 0)
        assert [len(row) for row in sequence] == [block.shape[1]] * block.shape[0]
        assert_close(np.reshape(sequence, block.shape), block)


@pytest.mark.twin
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

    @jax.jit
    def results():
        dense_q, dense_k = q.reshape(2, 3, 4), k.reshape(2, 4, 4)
        ragged_q, ragged_k = Ragged.from_offsets(q, [0, 3, 6]), Ragged.from_offsets(k, [0, 4, 8])
        attend = functools.partial(ops.scaled_dot_product_attention, heads=HEADS)
        twin = weighted(plain_weights(q, k, np.array([0, 3, 6]), np.array([0, 4, 8])), k)
        return attend(dense_q, ragged_k, ragged_k), attend(ragged_q, dense_k, dense_k), twin

    dense, ragged, expected = results()
    assert_close((dense, real_entries(ragged)), (np.reshape(expected, (2, 3, 4)), expected))


@pytest.mark.twin
def test_huge_scores_do_not_overflow():
    x = Ragged.from_sequences([[[300.0], [-300.0]], [[-300.0]]])
    assert jax.jit(ops.scaled_dot_product_attention)(-x, x, x).to_list() == [[[-300], [300]], [[-300]]]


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


def plain_modified_attention(q, k, v, query_offsets, key_offsets, score_mod, causal):
    """On `[sequences, time, ...]`, with a function that is written for whole arrays `[..., heads]`."""
    queries, keys = Padded(query_offsets, 100), Padded(key_offsets, 100)
    q, k, v = (x.reshape(*x.shape[:2], HEADS, -1) for x in (queries(q), keys(k), keys(v)))
    i, j = jnp.arange(100)[None, :, None, None], jnp.arange(100)[None, None, :, None]
    if causal:
        i = i + (keys.lengths - queries.lengths)[:, None, None, None]
    scores = score_mod(jnp.einsum("sqhd,skhd->sqkh", q, k) / q.shape[-1] ** 0.5, i, j)
    seen = queries.mask[:, :, None, None] & keys.mask[:, None, :, None] & ((j <= i) | (not causal))
    seen &= scores > -jnp.inf
    weights = jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, -1e30), 2), 0)
    return jnp.einsum("sqkh,skhd->sqhd", weights, v).reshape(len(q), 100, -1)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("tuning", "causal"), [("cpu", False), ("cpu", True), ("gpu", True)], indirect=["tuning"])
def test_attention_with_a_score_mod_equals_its_twin(tuning, causal):
    """It learns a slope for each head, and a table. Query 2 sees no key, and query 3 has all masked by a number."""
    variables = VARIABLES | random_like({"slopes": (HEADS,), "table": (7,)})
    index = np.random.default_rng(0).integers(WORDS, size=160, dtype=np.int32)

    def score_mod(v, scores, i, j):
        slopes = v["slopes"].reshape((1,) * (scores.ndim - 1) + (HEADS,))
        scores = 3 * jnp.tanh(scores) - slopes * jnp.abs(i - j).astype(jnp.float32) / 40 + v["table"][(i + 2 * j) % 7]
        return jnp.where((i == 2) | (j == 1), -jnp.inf, jnp.where(i == 3, -1e9, scores))

    @with_gradients
    def fast(v, query_offsets, key_offsets):
        keys = [stored("dictionary", v[name], index, key_offsets) for name in "kv"]
        options = {"heads": HEADS, "causal": causal, "score_mod": functools.partial(score_mod, v)}
        queries = stored("dictionary", v["q"], index, query_offsets)
        return ops.scaled_dot_product_attention(queries, *keys, **options).to_padded(100)

    @with_gradients
    def twin(v, *offsets):
        tokens = (v[name][index] for name in "qkv")
        return plain_modified_attention(*tokens, *offsets, functools.partial(score_mod, v), causal)

    keys = offsets_of([4, 0, 100, 9, 30])
    for queries in (keys, offsets_of([2, 0 if causal else 5, 70, 9, 0])):
        assert_close(fast(variables, queries, keys), twin(variables, queries, keys), 2e-4)


def test_a_score_mod_reaches_the_weights_and_the_layers():
    x = Ragged.from_offsets(random_like((5, 4)), [0, 2, 5])

    def only_earlier(scores, query, key):
        return jnp.where(key < query, 0.0, -jnp.inf)

    def causal(scores, query, key):
        return jnp.where(key <= query, scores, -jnp.inf)

    _, weights = jax.jit(
        lambda: ops.scaled_dot_product_attention(x, x, x, score_mod=only_earlier, return_weights=True)
    )()
    assert weights.map(lambda heads: heads[:, 0]).to_list()[1] == [[0, 0, 0], [1, 0, 0], [0.5, 0.5, 0]]

    @jax.jit
    def both(params):
        block = fnets.layers.TransformerBlock(2, 2)
        attention = fnets.layers.SelfAttention(2, 2, features=4)
        pairs = [(block, {"params": params}), (attention, {"params": params["attention"]})]
        modified = [layer.apply(own, x, score_mod=causal) for layer, own in pairs]
        return modified, [layer.clone(causal=True).apply(own, x) for layer, own in pairs]

    assert_close(*both(random_params(fnets.layers.TransformerBlock(2, 2), x)))


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        ("alibi", "'score_mod' must be a function"),
        (lambda score, batch, head, query, key: score, "a function of three arguments"),
        (lambda scores, query, key: key < query, r"To hide a key, return jnp.where"),
        (lambda scores, query, key: scores[None], r"\[1\] with one for each head"),
        (lambda scores, query, key: ops.dropout(scores, 0.5, jax.random.key(0)), "draws random numbers"),
    ],
)
def test_a_wrong_score_mod_is_refused(score_mod, message):
    x = Ragged.from_offsets(random_like((5, 4)), [0, 2, 5])
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: ops.scaled_dot_product_attention(x, x, x, score_mod=score_mod))
    with pytest.raises(ValueError, match="no position to give to 'score_mod'"):
        jax.eval_shape(lambda: ops.scaled_dot_product_attention(x.values[:2], x, x, score_mod=score_mod))
