"""The attention operators. They check and arrange their arguments; a kernel does the work."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Batch,
    Ragged,
    RaggedOrArray,
    align,
    aligned,
    as_pooled,
    capacity,
    common_dtype,
    distinct_rows,
    either,
    expect_array,
    expect_rate,
    grouped_like,
    iota,
    is_dictionary,
    keep_rows,
    map_rows,
    one_per_sequence,
    refuse,
    resize,
    sequence_at,
    sequence_width,
    spoil,
    spoil_sequences,
    store_of,
    sum_dtype,
    widen,
    width_of,
)
from fnets.ops._attention_weights import all_weights, attention_pool, query_scale
from fnets.ops._dense import fc
from fnets.ops._kernels import Closure, Side, current_tuning, fused_attention, suits_cudnn, tiled_attention
from fnets.ops._order import Order, ScoreMod, checked_order, query_positions, rotated, trace_score_mod
from fnets.ops._rearrange import sequence_expand_as, sequence_positions
from fnets.ops._tokens import at_least_one_row
from fnets.runtime import describe, expect_count, offsets_of


def _as_ragged(x: Any, who: str, argument: str) -> Ragged:
    width_of(x, who, argument)
    if isinstance(x, Ragged):
        sequence_width(x, who, argument)
        return x
    count, time, width = expect_array(x, who, argument, ("batch", "time", "width")).shape
    flat = jnp.reshape(x, (count * time, width))
    return Ragged(at_least_one_row(flat), (iota(count + 1) * time,))


def _indexed_alike(*parts: Ragged) -> bool:
    """Whether all have their tokens written out, or all are dictionaries with the very same index."""
    if not all(map(is_dictionary, parts)):
        return not any(map(is_dictionary, parts))
    first, *others = (store_of(x).indices[0] for x in parts)
    return all(index is first for index in others)


def _table_and_index(x: Ragged) -> tuple[jax.Array, jax.Array]:
    """`distinct_rows`, without a pass to clear the padding, which the kernel keeps out of every result."""
    if is_dictionary(x):
        return distinct_rows(x)
    return jnp.asarray(x.values), iota(capacity(x))


def _map_linearly(x: Any, function: Callable[[jax.Array], jax.Array]) -> Any:
    """`map_rows`, for a function such as a reshape, through which no padding can reach a gradient."""
    if isinstance(x, Ragged) and not is_dictionary(x):
        return Ragged(function(jnp.asarray(x.values)), x.offsets)
    return map_rows(x, function)


def _tiled(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    w: Any,
    order: Order,
    score_mod: Closure | None,
    dropout: float,
    key: Any,
    product_dtype: Any,
    who: str,
) -> tuple[Ragged, Any, jax.Array | None]:
    """The result, the offsets of each sequence's keys, and the sequences that the caller must spoil."""
    query_lengths = jnp.diff(q.offsets[-1])
    key_lengths = one_per_sequence(as_pooled(jnp.diff(k.offsets[-1]), k), q, who, "'keys'")
    alike = q.offsets[-1] is k.offsets[-1]
    key_offsets = q.offsets[-1] if alike else offsets_of(jnp.asarray(key_lengths))
    bad = None
    if order.name and not alike:
        if order.causal:
            needed = "at least as many"
            is_wrong = key_lengths < query_lengths
        else:
            needed = "as many"
            is_wrong = key_lengths != query_lengths
        bad = refuse(
            is_wrong,
            f"{who}: {order.name} needs {needed} keys as queries, "
            "but sequence {sequence} has {keys} keys and {queries} queries. Use it for self-attention only.",
            lambda at: {
                "sequence": sequence_at(q.offsets[:-1], at),
                "keys": key_lengths[at],
                "queries": query_lengths[at],
            },
        )
    if query_lengths.shape[0] == 0:
        return Ragged(jnp.zeros((capacity(q), *v.row_shape), v.dtype), q.offsets), key_offsets, bad
    kernel_offsets = key_offsets
    # The kernel compares the numbers of rows, which one wrong length shifts for all later keys.
    if bad is not None and not order.causal:
        k = aligned(k, q, who, "'keys'")
        v = aligned(v, q, who, "'values'")
        kernel_offsets = q.offsets[-1]
    tables, indices = zip(*map(_table_and_index, (q, k, v)), strict=True)
    queries = Side(q.offsets[-1], indices[:1])
    shared = alike and capacity(q) == capacity(k) and _indexed_alike(q, k, v)
    keys = None if shared else Side(kernel_offsets, indices[1:])
    out = tiled_attention(
        tables,
        queries,
        keys,
        w,
        order.position_bias,
        score_mod,
        key,
        scale=query_scale(q.row_shape[1], w),
        repeats=(is_dictionary(q), is_dictionary(k) and is_dictionary(v)),
        causal=order.causal,
        earlier_keys=order.causal and not alike,
        window=order.window,
        dropout=dropout,
        product_dtype=product_dtype,
        tuning=current_tuning(),
    )
    return Ragged(out, q.offsets), key_offsets, bad


def check_fused_length(x: Batch, longest: int, who: str) -> jax.Array:
    """Refuse sequences of more than `longest` tokens. Their tokens' flags are returned, since a trace cannot raise."""
    x = _as_ragged(x, who, "the input")
    lengths = jnp.diff(x.offsets[-1])
    too_long = lengths > expect_count(longest, who, "'fused_length'")
    refuse(
        too_long,
        f"{who}: sequence {{sequence}} has {{tokens}} tokens, but fused_length is {longest}. Give a greater one.",
        lambda at: {"sequence": sequence_at(x.offsets[:-1], at), "tokens": lengths[at]},
    )
    return jnp.asarray(sequence_expand_as(as_pooled(too_long, x), x).values)


def _fused(q: Ragged, k: Ragged, v: Ragged, causal: bool, longest: int, dtype: Any) -> Ragged:
    rows = [jnp.asarray(x.values).astype(dtype) for x in (q, k, v)]
    return Ragged(fused_attention(rows, jnp.asarray(q.offsets[-1]), longest=longest, causal=causal), q.offsets)


def _for_each_head(x: Any, heads: int, kv_heads: int, who: str, argument: str) -> Any:
    """Keys or values in which each head is repeated for all the queries' heads that share it."""
    width = width_of(x, who, argument)
    if heads % expect_count(kv_heads, who, "'kv_heads'") or width % kv_heads:
        raise ValueError(
            f"{who}: kv_heads={kv_heads} must divide both the {heads} heads and the width of {argument}, which is "
            f"{width}. Choose another number."
        )

    def repeat(rows: jax.Array) -> jax.Array:
        outer = rows.shape[:-1]
        split = jnp.reshape(rows, (*outer, kv_heads, 1, width // kv_heads))
        repeated = jnp.broadcast_to(widen(split), (*outer, kv_heads, heads // kv_heads, width // kv_heads))
        return repeated.reshape(*outer, width // kv_heads * heads).astype(split.dtype)

    return _map_linearly(x, repeat)


def _checked_widths(queries: Any, keys: Any, values: Any, heads: int, who: str) -> tuple[int, int]:
    """The width that the queries and the keys share, and the width of the values."""
    query_width = width_of(queries, who, "'queries'")
    key_width = width_of(keys, who, "'keys'")
    value_width = width_of(values, who, "'values'")
    if query_width != key_width:
        raise ValueError(
            f"{who}: the queries are {query_width} wide, but the keys {key_width}. Project them to one width."
        )
    for width, name in ((key_width, "queries and keys"), (value_width, "values")):
        if width % heads:
            raise ValueError(
                f"{who}: the {name} are {width} wide, which {heads} heads cannot share equally. Choose a number of "
                f"heads that divides {width}, or use multi_head_attention, which projects any width."
            )
    if not isinstance(keys, Ragged) and not isinstance(values, Ragged) and keys.shape[:2] != values.shape[:2]:
        raise ValueError(
            f"{who}: 'keys' and 'values' must have the same batch size and length, but have shapes {keys.shape} and "
            f"{values.shape}. Give one value for each key."
        )
    return key_width, value_width


def _has_single_queries(queries: Any, keys: Ragged) -> bool:
    """Whether there is one query for each sequence, and not a sequence of them."""
    if isinstance(queries, Ragged):
        return queries.levels < keys.levels
    return queries.ndim == 2


def _paired(q: Ragged, k: Ragged, v: Ragged, bad: jax.Array | None, who: str) -> tuple[Ragged, Ragged, Any]:
    """Keys and values that are grouped as the queries are, and `bad` for the queries' innermost sequences."""
    if q.levels != k.levels or q.offsets[0].shape != k.offsets[0].shape:
        raise ValueError(
            f"{who}: the queries have {q.offsets[0].shape[0] - 1} sequences in {q.levels} level(s), but the keys have "
            f"{k.offsets[0].shape[0] - 1} in {k.levels}. Take both from one batch."
        )
    if bad is not None:
        bad = one_per_sequence(as_pooled(bad, k), q, who, "'keys'")
    grouped, differs = grouped_like(k, q, f"{who}: 'keys'")
    if differs is None:
        return k, v, bad
    values = grouped_like(v, q, f"{who}: 'values'")[0].values
    return grouped, Ragged(values, grouped.offsets), either(bad, differs)


def _attention(
    who: str,
    queries: Any,
    keys: Any,
    values: Any,
    w: Any,
    heads: int,
    order: Order,
    dropout: float,
    key: Any,
    weigh: bool,
    fused_length: int | None = None,
) -> Any:
    expect_count(heads, who, "'heads'")
    expect_rate(dropout, who)
    if dropout and key is None:
        raise ValueError(f"{who}: dropout={dropout} needs a random key. Pass dropout_key=jax.random.key(seed).")
    key_width, value_width = _checked_widths(queries, keys, values, heads, who)
    size = key_width // heads
    k = _as_ragged(keys, who, "'keys'")
    v, bad = align(_as_ragged(values, who, "'values'"), k, who, "'values', whose partner is 'keys',")
    if w is not None:
        w = expect_array(w, who, "the score's 'w'", (heads, size))
    dtype = common_dtype(queries, k, v, w)
    wide = sum_dtype(dtype)
    if w is not None:
        w = w.astype(wide)
    order = checked_order(order, heads, size, wide, who)

    def split(x: Any) -> Any:
        return _map_linearly(x, lambda rows: rows.astype(wide).reshape(rows.shape[0], heads, rows.shape[1] // heads))

    def join(x: Any) -> Any:
        return _map_linearly(x, lambda rows: rows.reshape(rows.shape[0], value_width).astype(dtype))

    def narrow(weights: Ragged) -> Ragged:
        return Ragged(weights.values.astype(dtype), weights.offsets)

    k = split(k)
    v = split(v)
    if _has_single_queries(queries, k):
        if order.name:
            raise ValueError(
                f"{who}: a single query for each sequence has no position, so it cannot be {order.name}. Leave that "
                "option out."
            )
        if order.score_mod is not None:
            raise ValueError(
                f"{who}: a single query for each sequence has no position to give to 'score_mod'. Make each query a "
                "sequence of one token."
            )
        single = as_pooled(one_per_sequence(queries, k, who, "'queries'"), k)
        out, weights = attention_pool(split(single), k, v, w, dropout, key)
        if isinstance(out, Ragged):
            out = Ragged(spoil(out.values, bad), out.offsets)
        else:
            out = spoil(out, bad)
        if weigh:
            return (join(out), narrow(weights))
        return join(out)

    q = split(_as_ragged(queries, who, "'queries'"))
    k, v, bad = _paired(q, k, v, bad, who)
    if order.rotary_base is not None:
        q = rotated(q, query_positions(q, k), order.rotary_base)
        k = rotated(k, sequence_positions(k), order.rotary_base)
    product_dtype = dtype if dtype == jnp.bfloat16 else wide  # Small weights and gradients would vanish in float16.
    used_key = key if dropout else None
    operands = ([(store_of(x), x.offsets[-1]) for x in (q, k, v)], w, order.position_bias, used_key)
    score_mod = trace_score_mod(order.score_mod, heads, wide, operands, who)
    is_plain = not (dropout or weigh) and order.window is None and order.position_bias is None and score_mod is None
    is_self_attention = q.offsets[-1] is k.offsets[-1] and capacity(q) == capacity(k) and key_width == value_width
    if fused_length and is_plain and is_self_attention and current_tuning().has_cudnn and suits_cudnn(size, dtype):
        out = _fused(q, k, v, order.causal, fused_length, dtype)
        key_offsets = None
    else:
        out, key_offsets, differs = _tiled(q, k, v, w, order, score_mod, dropout, key, product_dtype, who)
        bad = either(bad, differs)
    out = spoil_sequences(join(out), bad)
    if fused_length is not None:
        out = Ragged(keep_rows(~check_fused_length(out, fused_length, who), out.values, jnp.nan), out.offsets)
    if not isinstance(queries, Ragged):
        out = resize(out.values, queries.shape[0] * queries.shape[1]).reshape(*queries.shape[:2], value_width)
    if weigh:
        return (out, narrow(all_weights(q, k, key_offsets, w, order, score_mod, bad)))
    return out


def scaled_dot_product_attention(
    queries: RaggedOrArray,
    keys: Batch,
    values: Batch,
    *,
    heads: int = 1,
    kv_heads: int | None = None,
    causal: bool = False,
    window: int | None = None,
    position_bias: Array | None = None,
    rotary_base: float | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_weights: bool = False,
    fused_length: int | None = None,
) -> RaggedOrArray | tuple[RaggedOrArray, Ragged]:
    """`softmax(q kᵀ / sqrt(size)) v` within each sequence, for each head. Attention over no keys gives zeros.

    Args:
        queries: a Ragged of vectors, a dense `[batch, time, width]`, or one query for each sequence, `[batch, width]`.
        keys: a Ragged or a dense `[batch, time, width]`, as wide as the queries.
        values: one for each key, of any width.
        heads: the heads are consecutive blocks of columns, and their results are joined again.
        kv_heads: the keys and the values have only so many heads, and are that much narrower. Each serves
            `heads // kv_heads` consecutive heads of the queries, as in grouped-query attention.
        causal: a query sees only the keys up to its own position. A sequence may have fewer queries than keys, and
            they are then at its last positions, as after a prompt. Without `causal`, the next three options need as
            many keys as queries in each sequence.
        window: a query sees only the keys at most so many positions away, so the time grows with the length and not
            with its square.
        position_bias: `[heads, 2R + 1]`, which is added to the scores. Column `R + d` is for a key d positions after
            the query, and the first and last columns also serve all greater distances.
        rotary_base: turn queries and keys by their positions (RoPE), pairing each feature of a head's first half with
            one of its second. 10000 is usual.
        score_mod: `score_mod(score, query_position, key_position)` gives the score that enters the softmax. It sees
            one query and one key: their scaled scores `[heads]` with any `position_bias`, and their int32 positions in
            their sequences. It may close over parameters, which get gradients. Minus infinity hides the key, and a
            query that sees no key gets zeros. Hidden keys still take time, which `causal` and `window` save.
        dropout: the share of weights to drop, drawn from the random `dropout_key`.
        return_weights: also return the weights before dropout: a Ragged of vectors `[heads]`, nested by sequence,
            query and key (by sequence and key for single queries). It is meant for plots: under `jit` it reserves
            room for every query of the batch times every key.
        fused_length: the most tokens in a sequence. Given this, self-attention in 16 bits on an NVIDIA GPU runs in
            cuDNN's fused kernel, unless it has a window, a bias, a `score_mod`, dropout, weights to return, or a head
            size that is over 128 or no multiple of 8. That kernel has only a first gradient, and an artifact holds the
            usual kernel. On every device, a longer sequence is an error, and gives NaN under a `jit` of your own.

    Returns:
        A vector as wide as the values for each query, in the form of the queries.
    """
    who = "scaled_dot_product_attention"
    order = Order(causal, window, position_bias, rotary_base, score_mod)
    if fused_length is not None:
        expect_count(fused_length, who, "'fused_length'")
    if kv_heads is not None and kv_heads != expect_count(heads, who, "'heads'"):
        key_width = width_of(keys, who, "'keys'")
        keys = _for_each_head(keys, heads, kv_heads, who, "'keys'")
        values = _for_each_head(values, heads, kv_heads, who, "'values'")
        query_width = width_of(queries, who, "'queries'")
        if query_width * kv_heads != key_width * heads:
            raise ValueError(
                f"{who}: {heads} heads of the queries are {query_width} wide, but {kv_heads} heads of the keys "
                f"{key_width}. Give a head one size in both."
            )
    return _attention(
        who, queries, keys, values, None, heads, order, dropout, dropout_key, return_weights, fused_length
    )


def multi_head_attention(
    queries: RaggedOrArray,
    keys: Batch,
    values: Batch,
    params: Mapping[str, Mapping[str, Array]],
    *,
    heads: int,
    causal: bool = False,
    window: int | None = None,
    position_bias: Array | None = None,
    rotary_base: float | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_weights: bool = False,
) -> RaggedOrArray | tuple[RaggedOrArray, Ragged]:
    """Project inputs of any width to the heads, and attend. See `scaled_dot_product_attention` for the options.

    Args:
        params: a `w` and, if wanted, a `b` under each of "query" and "key" (`[in, heads * key size]`) and "value"
            (`[in, heads * value size]`). An "output" projects the joined heads. A "score" with `w[heads, key size]`
            makes the attention additive: a query and a key then score `w · tanh(q + k)`.
    """
    order = Order(causal, window, position_bias, rotary_base, score_mod)
    return attend(
        "multi_head_attention", queries, keys, values, params, heads, order, dropout, dropout_key, return_weights
    )


def _weight(params: Mapping[str, Any], name: str, who: str) -> Any:
    if not isinstance(params[name], Mapping) or "w" not in params[name]:
        raise TypeError(f"{who}: params['{name}'] must be a dict with 'w', but got {describe(params[name])}.")
    return params[name]["w"]


def attend(
    who: str,
    queries: Any,
    keys: Any,
    values: Any,
    params: Any,
    heads: int,
    order: Order,
    dropout: float,
    key: Any,
    return_weights: bool,
) -> Any:
    """`multi_head_attention`, under the name that errors should give."""
    if not isinstance(params, Mapping) or not {"query", "key", "value"} <= set(params):
        if isinstance(params, Mapping):
            found = f"the keys {sorted(params)}"
        else:
            found = describe(params)
        raise TypeError(
            f"{who}: 'params' must be a dict with 'query', 'key' and 'value', but got {found}. "
            "layers.MultiHeadAttention creates them."
        )

    def project(x: Any, name: str) -> Any:
        w = _weight(params, name, who)
        expect_array(w, who, f"the {name}'s 'w'", (width_of(x, who, f"the {name} input"), "out"))
        return fc(x, w, params[name].get("b"))

    projected = (project(queries, "query"), project(keys, "key"), project(values, "value"))
    w = _weight(params, "score", who) if "score" in params else None
    result = _attention(who, *projected, w, heads, order, dropout, key, return_weights)
    if "output" not in params:
        return result
    if return_weights:
        return (project(result[0], "output"), result[1])
    return project(result, "output")
