"""One call of every operator and layer, for the sweeps. A name holds the public names that it covers.

A case is a function of parameters, vectors `x` of width 4, and `ids` with the same lengths. It returns arrays with a
row for each sequence, and Raggeds.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fnets import Ragged, layers, ops
from tests.support import random_like, random_params

WIDTH, VOCABULARY = 4, 12

SHARED_PARAMS = random_like(
    {
        "table": (VOCABULARY, 4),
        "w": (4, 4),
        "w2": (4, 4),
        "b": (4,),
        "taps": (12, 4),
        "lstm": (1, 4),
        "peepholes": (3, 1),
        "to_gru": (4, 6),
        "gru": (2, 6),
        "moves": (6, 4),
        "score": (2, 2),
    }
)


@dataclasses.dataclass(frozen=True)
class Case:
    function: Callable
    nests: bool = True
    params: Callable = lambda: SHARED_PARAMS


def first(x):
    return ops.sequence_pool(x, "first")


def each(rows, function, *others):
    """A function of pooled rows, which are a Ragged if the input was nested."""
    return rows.map(function, *others) if isinstance(rows, Ragged) else function(rows, *others)


def lengths(ids):
    return ops.sequence_pool(ids.map(jnp.ones_like), "sum")


def evens(ids):
    return ids.map(lambda ids: ids % 2 == 0)


def unit(rows):
    """NaN at zero, in value and in gradient."""
    return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)


def undone(x, dropped):
    """Dropout draws by position, so only what it keeps can be compared."""
    return x.map(lambda x, dropped: jnp.where(dropped == 0, x, dropped / 2), dropped)


def pools(x):
    return [ops.sequence_pool(x, kind) for kind in ("sum", "average", "sqrt", "max", "first", "last")]


def scan(p, x, ids):
    def cell(state, token):
        state = unit(jnp.tanh(state @ p["w"] + token[0]))
        return state, (state * token[1].astype(state.dtype), token[1] + 1)

    return ops.sequence_scan(cell, first(x), (x, ids), reverse=True)


def evens_of(x, ids):
    return ops.sequence_select(x, evens(ids))


def attention_params(p):
    projection = {"w": p["w"], "b": p["b"]}
    return {"query": projection, "key": {"w": p["w2"]}, "value": projection, "score": {"w": p["score"]}}


def padded(p, x, ids):
    dense = x.to_padded(12, pad_value=2)
    return dense, Ragged.from_padded(dense * 3, x.lengths)


def scan_with_static(p, x, ids):
    def cell(state, token, source):
        seen = source.attend(state + token, heads=2, w=p["score"]) + source.token(1) + source.to_padded(3).sum(0)
        return jnp.tanh(seen), seen

    return ops.sequence_scan(cell, first(x), x, static=evens_of(x, ids))


def units(p, x, ids):
    def both(rows):
        h, c = ops.lstm_unit(rows, (rows[:, :1], None), p["lstm"], p["b"], peepholes=p["peepholes"])
        return h + c + ops.gru_unit(ops.fc(rows, p["to_gru"]), rows[:, :2], p["gru"], gate_activation=jnp.cos)

    return x.map(both)


def beam_search(p, x, ids):
    def step(cache, tokens, source):
        cache = cache.append(*[ops.embedding(tokens, p["table"])] * 2)
        return cache, 3 * ops.fc(source.attend(cache.attend(ops.embedding(tokens, p["table"]))), p["to_gru"])

    cache, limits = ops.KeyValueCache.empty(x.lengths.shape[0], 4, WIDTH), x.lengths
    options = {"max_length": 4, "beam": 3, "n_best": 2, "lanes": 2}
    return ops.beam_search(step, cache, start=0, end=1, static=x, max_lengths=limits, **options)


def one_each(p, x, ids):
    def step(state, tokens):
        state = ops.fc([state, ops.embedding(tokens, p["table"])], [p["w"], p["w2"]]).astype(state.dtype)
        return state, ops.fc(state, p["table"].T)

    keys = jax.vmap(lambda n: jax.random.fold_in(jax.random.key(0), n))(x.lengths)
    options = {"start": 0, "end": 1, "max_length": 3, "prompt": ids}
    sampled = ops.sampling_search(step, first(x), keys, top_k=6, top_p=0.9, lanes=3, **options)
    return sampled, ops.greedy_search(step, first(x), **options)


def ctc(p, x, ids):
    labels = ops.sequence_select(ids, ops.sequence_positions(ids) % 3 == 0).map(lambda ids: ids % 2 + 1)
    return ops.ctc_loss(x, labels, blank=3), ops.ctc_decoding(x, blank=3)


def reshaped(p, x, ids):
    pairs = ops.sequence_slice(x, 0, x.lengths // 2 * 2)
    return (
        ops.sequence_reshape(pairs, 8),
        ops.lod_reset(ops.sequence_reshape(x, 2), 2 * x.offsets[0]),
        ops.sequence_mask(x.lengths, 6),
    )


def linear_scans(p, x, ids):
    return ops.linear_scan(ops.fc(x, p["w"]), x), ops.linear_scan(p["b"], x, reverse=True), ops.linear_scan(1, ids)


def pair_reductions(p, x, ids):
    def dot(a, b):
        return (a * b).sum(-1)

    def distances(a, b):
        """One for each channel, and NaN at zero."""
        return ops.fc(jnp.square(unit(a[0]) - b) * a[1][:, None].astype(b.dtype) / 10, p["w"])

    queries = ops.fc(x, p["w"])
    keys = ops.fc(evens_of(x, ids), p["w2"])
    return (
        ops.pair_reduce(dot, queries, keys, "logsumexp"),
        ops.pair_reduce(dot, queries, keys, "max"),
        ops.pair_reduce(distances, (x, ids), evens_of(x, ids), "sum"),
    )


def indices(p, x, ids):
    targets = ops.sequence_positions(evens_of(ids, ids)) // 2
    edges = targets.map(lambda positions: jnp.stack([positions, positions // 2], 1))
    return ops.sequence_take(x, edges), ops.sequence_segment_sum(evens_of(x, ids), targets, ids)


def order(p, x, ids):
    return ops.sequence_argsort(ids), ops.sequence_top_k(x.map(lambda rows: rows[:, 0]), 3)


def modified_attention(p, x, ids):
    def score_mod(scores, query, key):
        slopes = p["b"][:2].astype(scores.dtype)
        return jnp.where(key == 1, -jnp.inf, jnp.tanh(scores) * slopes + (query - key).astype(scores.dtype) / 4)

    keys = evens_of(x, ids)
    return ops.multi_head_attention(
        x, keys, keys, attention_params(p), heads=2, score_mod=score_mod, return_weights=True
    )


OPERATORS = {
    "linear_scan": Case(linear_scans),
    "multi_head_attention with a score_mod": Case(modified_attention),
    "pair_reduce": Case(pair_reductions),
    "sequence_argsort sequence_top_k": Case(order),
    "sequence_take sequence_segment_sum": Case(indices),
    "beam_search Hypotheses KeyValueCache": Case(beam_search, nests=False),
    "ctc_loss ctc_decoding": Case(ctc, nests=False),
    "greedy_search sampling_search": Case(one_each, nests=False),
    "lstm_unit gru_unit": Case(units),
    "sequence_reshape lod_reset sequence_mask": Case(reshaped, nests=False),
    "sequence_scan StaticSequence": Case(scan_with_static),
    "Ragged.map": Case(lambda p, x, ids: (x.map(unit), x.map(jnp.tanh), p["b"] / x, x * x - 1)),
    "Ragged.to_padded": Case(padded, nests=False),
    "crf_decoding": Case(lambda p, x, ids: ops.crf_decoding(x, p["moves"]), nests=False),
    "crf_marginals": Case(lambda p, x, ids: ops.crf_marginals(x, p["moves"]), nests=False),
    "cross_entropy": Case(
        lambda p, x, ids: (
            ops.cross_entropy(x, ids.map(lambda i: i % 4), label_smoothing=0.1),
            ops.cross_entropy(x, x.map(jax.nn.softmax)),
        )
    ),
    "dropout": Case(
        lambda p, x, ids: [undone(x, ops.dropout(x, 0.5, jax.random.key(0), whole_tokens=flag)) for flag in (0, 1)]
    ),
    "dynamic_gru": Case(
        lambda p, x, ids: ops.dynamic_gru(
            ops.fc(x, p["to_gru"]), p["gru"], initial=each(first(x), lambda rows: rows[:, :2] + 1), reverse=True
        )
    ),
    "dynamic_lstm": Case(lambda p, x, ids: ops.dynamic_lstm(x, p["lstm"], p["b"], peepholes=p["peepholes"])),
    "embedding": Case(lambda p, x, ids: ops.embedding(ids, p["table"], padding_idx=2)),
    "fc": Case(lambda p, x, ids: (ops.fc(x, p["w"], p["b"]), ops.fc([x, x * x], [p["w"], p["w2"]], p["b"]))),
    "layer_norm": Case(lambda p, x, ids: ops.layer_norm(x, p["b"], p["w"][0], epsilon=1e-12)),
    "linear_chain_crf": Case(
        lambda p, x, ids: ops.linear_chain_crf(x, ids.map(lambda i: i % 4), p["moves"]), nests=False
    ),
    "multi_head_attention": Case(
        lambda p, x, ids: ops.multi_head_attention(x, *[evens_of(x, ids)] * 2, attention_params(p), heads=2)
    ),
    "named": Case(lambda p, x, ids: ops.named(x, "x")),
    "scaled_dot_product_attention": Case(
        lambda p, x, ids: ops.scaled_dot_product_attention(x, x, x, heads=2, causal=True, return_weights=True)
    ),
    "scaled_dot_product_attention with earlier keys": Case(
        lambda p, x, ids: ops.scaled_dot_product_attention(
            evens_of(x, ids).map(lambda rows: jnp.tile(rows, (1, 2))),
            x,
            x,
            heads=2,
            kv_heads=1,
            causal=True,
        )
    ),
    "sequence_concat": Case(lambda p, x, ids: ops.sequence_concat([evens_of(x, ids), x])),
    "sequence_conv": Case(lambda p, x, ids: ops.sequence_conv(x, p["taps"], p["b"])),
    "sequence_conv with a dilation": Case(lambda p, x, ids: ops.sequence_conv(x, p["taps"], p["b"], dilation=2)),
    "sequence_enumerate": Case(lambda p, x, ids: ops.sequence_enumerate(ids, 3, pad_value=-1)),
    "sequence_erase": Case(lambda p, x, ids: ops.sequence_erase(ids, [0, 3])),
    "sequence_expand": Case(
        lambda p, x, ids: (ops.sequence_expand(first(x), ids), ops.sequence_expand(x, ids, max_tokens=400)), nests=False
    ),
    "sequence_expand_as": Case(lambda p, x, ids: ops.sequence_expand_as(first(x), ids)),
    "sequence_flatten": Case(lambda p, x, ids: ops.sequence_flatten(x) if x.levels > 1 else x),
    "sequence_pool": Case(lambda p, x, ids: (pools(x), ops.sequence_pool(ids, "max"), ops.sequence_pool(ids, "sum"))),
    # Written out and flat, the batch has enough rows for the max pool's own gradient of a convolution.
    "sequence_pool of a convolution": Case(
        lambda p, x, ids: ops.sequence_pool(ops.sequence_conv(x * 2, p["taps"], p["b"]), "max"), nests=False
    ),
    "sequence_positions": Case(lambda p, x, ids: ops.sequence_positions(x)),
    "sequence_reverse": Case(lambda p, x, ids: (ops.sequence_reverse(x), ops.sequence_reverse(ids))),
    "sequence_shift": Case(lambda p, x, ids: (ops.sequence_shift(x), ops.sequence_shift(ids, -2, pad_value=-1))),
    "sequence_scan": Case(scan),
    "sequence_select": Case(lambda p, x, ids: (evens_of(x, ids), evens_of(ids, ids))),
    "sequence_slice": Case(
        lambda p, x, ids: ops.sequence_slice(x, *(each(lengths(ids), lambda n, k=k: n // k) for k in (3, 2)))
    ),
    "sequence_softmax": Case(lambda p, x, ids: ops.sequence_softmax(x)),
}


def layer(module, inputs=lambda x, ids: (x,), then=lambda out: out, **options):
    x, ids = Ragged.from_sequences([np.ones((1, WIDTH), np.float32)]), Ragged.from_sequences([[0]])
    return Case(
        lambda p, x, ids: then(module.apply({"params": p}, *inputs(x, ids), **options)),
        params=functools.cache(lambda: random_params(module, *jax.eval_shape(inputs, x, ids))),
    )


def dropout_layer(p, x, ids):
    return undone(x, layers.Dropout(0.5).apply({}, x, train=True, rngs={"dropout": jax.random.key(0)}))


LAYERS = {
    "AttentionPool": layer(layers.AttentionPool(2, 3, additive=True), return_weights=True),
    "CRF": dataclasses.replace(layer(layers.CRF(), then=lambda out: ops.crf_decoding(*out)), nests=False),
    "Conv": layer(layers.Conv(3, 4, jnp.tanh), then=lambda out: (out, ops.sequence_pool(out, "max"))),
    "DecoderBlock": layer(layers.DecoderBlock(2, 2, hidden=5), lambda x, ids: (x, evens_of(x, ids))),
    "Dense": layer(layers.Dense(3, unit)),
    "Dropout": Case(dropout_layer),
    "Embedding": layer(layers.Embedding(VOCABULARY, 3), lambda x, ids: (ids,)),
    "GRU": layer(layers.GRU(2, bidirectional=True), return_state=True),
    "LSTM": layer(layers.LSTM(2, reverse=True), return_state=True),
    "LayerNorm": layer(layers.LayerNorm()),
    "MultiHeadAttention": layer(
        layers.MultiHeadAttention(2, 3, value_size=1, features=5), lambda x, ids: (evens_of(x, ids), x)
    ),
    "Positions": layer(layers.Positions()),
    "Positions learned": layer(layers.Positions(max_length=12)),
    "SelfAttention": layer(layers.SelfAttention(2, 2, additive=True, causal=True)),
    "TransformerBlock": layer(layers.TransformerBlock(2, 2, hidden=5)),
    "TransformerBlock by position": layer(
        layers.TransformerBlock(2, 2, hidden=5, gated=True, attention_norm=False, window=2, rotary_base=10.0),
        position_bias=random_like((2, 3)),
    ),
}

CASES = OPERATORS | LAYERS
