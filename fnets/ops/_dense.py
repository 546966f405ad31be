"""Operators that treat each token, or each row of a dense array, on its own: embeddings, products and losses."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Array,
    Batch,
    Ragged,
    RaggedOrArray,
    align,
    as_int32,
    as_numbers,
    capacity,
    common_dtype,
    dictionary,
    distinct_rows,
    expect_array,
    expect_batch,
    expect_integers,
    expect_rate,
    iota,
    is_array,
    is_dictionary,
    is_float,
    is_real,
    keep_rows,
    lookup,
    map_rows,
    name_value,
    once,
    per_column,
    per_row,
    refuse,
    resize,
    row_shape,
    sequence_at,
    spoil_sequences,
    store_of,
    sum_dtype,
    take_rows,
    widen,
    width_of,
    zero_unused_rows,
)
from fnets.ops._integers import widen_integers
from fnets.ops._kernels import survivors
from fnets.ops._rearrange import any_in_sequence
from fnets.runtime import describe


def activate(x: Any, activation: Callable[[jax.Array], jax.Array] | None, who: str) -> Any:
    if activation is None:
        return x
    if not callable(activation):
        raise TypeError(f"{who}: 'activation' must be a function, but got {activation!r}. Pass jnp.tanh, for example.")
    if isinstance(x, Ragged):
        return x.map(activation)
    return activation(x)


@jax.custom_jvp
def _bfloat16_product(rows: jax.Array, w: jax.Array) -> jax.Array:
    """In float32, but with a derivative in bfloat16, so that the backward pass also multiplies in 16 bits."""
    return jnp.matmul(rows, w, preferred_element_type=jnp.float32)


_bfloat16_product.defjvps(
    lambda d_rows, _out, _rows, w: widen(d_rows @ w), lambda d_w, _out, rows, _w: widen(rows @ d_w)
)


def affine(rows: jax.Array, w: jax.Array, b: jax.Array | None = None) -> jax.Array:
    """`rows @ w + b` in the operands' common dtype, summed in at least float32."""
    dtype = common_dtype(rows, w, b)
    if dtype == jnp.bfloat16:
        out = _bfloat16_product(rows.astype(dtype), w.astype(dtype))
    else:
        out = jnp.matmul(rows.astype(dtype), w.astype(dtype), preferred_element_type=sum_dtype(dtype))
    if b is not None:
        out = out + per_column(b.astype(out.dtype), out)
    return out.astype(dtype)


def fc(x: RaggedOrArray | Sequence[RaggedOrArray], w: Array | Sequence[Array], b: Array | None = None) -> RaggedOrArray:
    """`x @ w + b` over the last axis of a Ragged or an array.

    Args:
        x: vectors `[..., in]`, or a list of such inputs, whose products are added.
        w: `[in, out]`, or a list with one for each input.
        b: `[out]`.
    """
    inputs: Any = x
    weights: Any = w
    if not isinstance(w, list | tuple):
        inputs = [x]
        weights = [w]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(weights) or not weights:
        raise ValueError(f"fc: a list of {len(weights)} weights needs a list of as many inputs. Give one for each.")
    if len({isinstance(one, Ragged) for one in inputs}) > 1:
        raise TypeError("fc: the inputs mix Raggeds and arrays. Repeat the arrays with ops.sequence_expand_as.")
    matrices = []
    features: int | str = "out"
    for one, matrix in zip(inputs, weights, strict=True):
        matrices.append(expect_array(matrix, "fc", "'w'", (width_of(one, "fc", "'x'"), features)))
        features = matrices[0].shape[1]
    bias = None if b is None else expect_array(b, "fc", "'b'", (features,))
    dtype = common_dtype(*inputs, *matrices, bias)
    total = map_rows(inputs[0], functools.partial(affine, w=matrices[0].astype(dtype), b=bias))
    for one, matrix in zip(inputs[1:], matrices[1:], strict=True):
        total = total + map_rows(one, functools.partial(affine, w=matrix.astype(dtype)))
    return total


def layer_norm(x: RaggedOrArray, w: Array, b: Array | None = None, *, epsilon: float = 1e-5) -> RaggedOrArray:
    """`(x - mean) / sqrt(variance + epsilon) * w + b`, over as many last axes as the scale `w` has."""
    width_of(x, "layer_norm", "'x'")
    if not epsilon > 0:
        raise ValueError(f"layer_norm: 'epsilon' must be above 0, or a constant row gives NaN, but got {epsilon}.")
    shape = x.row_shape if isinstance(x, Ragged) else x.shape
    rank = max(expect_array(w, "layer_norm", "'w'").ndim, 1)
    scale = expect_array(w, "layer_norm", "'w'", shape[-rank:])
    if b is None:
        shift = jnp.zeros_like(scale)
    else:
        shift = expect_array(b, "layer_norm", "'b'", scale.shape)
    axes = tuple(range(-rank, 0))
    dtype = common_dtype(x, scale, shift)

    def normalise(rows: jax.Array) -> jax.Array:
        rows = rows.astype(sum_dtype(dtype))
        centred = rows - rows.mean(axes, keepdims=True)
        out = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)
        out = out * per_column(scale.astype(out.dtype), out) + per_column(shift.astype(out.dtype), out)
        return out.astype(dtype)

    return map_rows(x, normalise)


def dropout(x: RaggedOrArray, rate: float, key: jax.Array, *, whole_tokens: bool = False) -> RaggedOrArray:
    """Zero each entry of a Ragged or an array with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    With `whole_tokens`, each row is kept or zeroed whole. That leaves an embedded batch on its distinct words, so it
    costs next to nothing, whereas a mask for each entry makes every later layer work on every token.
    """
    expect_rate(rate, "dropout")
    if not is_float(expect_batch(x, "dropout", "'x'")):
        raise TypeError(f"dropout: 'x' must hold floats, but holds {x.dtype}. Apply it after the Embedding.")
    if rate == 0:
        return x
    if not is_array(key):
        raise TypeError(f"dropout: 'key' must be a random key, but got {describe(key)}. Pass jax.random.key(seed).")
    if whole_tokens and isinstance(x, Ragged) and is_dictionary(x):
        rows, index = distinct_rows(x)
        index = jnp.where(survivors(key, rate, index.shape), index, rows.shape[0])
        rows = resize(rows / (1 - rate), rows.shape[0] + 1)  # A dropped token looks up the added row of zeros.
        return zero_unused_rows(Ragged(dictionary(rows, index), x.offsets))

    def drop(rows: jax.Array) -> jax.Array:
        shape = rows.shape[: max(rows.ndim - 1, 1)] if whole_tokens else rows.shape
        return keep_rows(survivors(key, rate, shape), rows / (1 - rate))

    if isinstance(x, Ragged):
        return x.map(drop)
    return drop(jnp.asarray(x))


def check_labels(labels: Any, classes: int, who: str) -> None:
    """Refuse labels, in a Ragged or an array, that are not among the classes."""
    expect_integers(labels, who, "the labels")
    ragged = isinstance(labels, Ragged)
    values = labels.values if ragged else labels
    flat = widen_integers(values.reshape(-1))
    bad = (flat < 0) | (flat >= classes)
    if ragged:
        bad = bad & is_real(labels)

    def offender(at: Any) -> dict[str, Any]:
        label = flat[at] if isinstance(at, int) else jnp.asarray(flat)[at]
        if ragged:
            return {"label": label, "sequence": sequence_at(labels.offsets, at)}
        return {"label": label, "sequence": at // math.prod(labels.shape[1:])}

    refuse(
        bad,
        f"{who}: label {{label}} of example {{sequence}} is outside the {classes} classes, 0 to {classes - 1}. "
        "Correct the label, or give the model more classes.",
        offender,
    )


def refuse_nan(scores: Ragged, what: str) -> jax.Array | None:
    """Refuse NaN in scores `[classes]` from which integers are chosen. The result is `refuse`'s, for each sequence."""
    bad = refuse(
        is_real(scores) & jnp.isnan(scores.values).any(1),
        what + " of sequence {sequence} hold NaN. Check the parameters and the input.",
        lambda at: {"sequence": sequence_at(scores.offsets, at)},
    )
    if bad is None:
        return None
    return any_in_sequence(bad, scores.offsets[-1])


def cross_entropy(logits: RaggedOrArray, labels: Batch, *, label_smoothing: float = 0.0) -> RaggedOrArray:
    """The softmax cross-entropy of each row of `logits[..., classes]`, an array or a Ragged.

    `labels` are integers `[...]`, or distributions `[..., classes]`. A label out of range is an error, and NaN under
    a `jit` of your own. `label_smoothing` is the share of each label that is spread evenly over all classes.
    """
    classes = width_of(logits, "cross_entropy", "'logits'")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: 'label_smoothing' must be from 0 to 1, but got {label_smoothing}.")
    if isinstance(logits, Ragged):
        if isinstance(labels, jax.Array | np.ndarray) and labels.shape[:1] == (logits.offsets[0].shape[0] - 1,):
            raise TypeError(
                "cross_entropy: 'logits' is a Ragged with a row for each token, but 'labels' has an entry for each "
                "sequence. To classify sequences, pool their tokens first, with ops.sequence_pool. To tag tokens, give "
                "the labels as a Ragged."
            )
        labels, bad = align(labels, logits, "cross_entropy", "'labels'")
        given = labels.values
        shape = (capacity(logits), *row_shape(logits))
    else:
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":  # So a label beyond int32 is named too.
            check_labels(labels, classes, "cross_entropy")
        given = expect_batch(labels, "cross_entropy", "'labels'")
        shape = logits.shape
    soft = is_float(labels)
    if soft:
        expect_array(given, "cross_entropy", "'labels'", shape)
    else:
        expect_array(given, "cross_entropy", "'labels'", shape[:-1])
        check_labels(labels, classes, "cross_entropy")

    def loss(scores: jax.Array, target: jax.Array) -> jax.Array:
        scores = widen(scores.astype(common_dtype(scores, target)))
        if not soft:
            return _negative_log_likelihood(scores, as_int32(target), label_smoothing)
        target = (1 - label_smoothing) * target.astype(scores.dtype) + label_smoothing / classes
        return -jnp.where(target <= 0, 0, target * jax.nn.log_softmax(scores)).sum(-1)

    if isinstance(logits, Ragged) and isinstance(labels, Ragged):
        real = is_real(logits)
        scores = spoil_sequences(logits, bad)
        losses = loss(keep_rows(real, scores.values), keep_rows(real, labels.values))
        return Ragged(keep_rows(real, losses), logits.offsets)
    return loss(jnp.asarray(logits), jnp.asarray(labels))


def _negative_log_likelihood(scores: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    """With many classes, the time goes into passes over the scores. This never writes the log-probabilities out."""
    classes = scores.shape[-1]
    top = jax.lax.stop_gradient(scores.max(-1))
    is_label = jax.nn.one_hot(labels, classes, dtype=bool)
    if smoothing:
        target = jnp.where(is_label, 1 - smoothing + smoothing / classes, smoothing / classes)
        expected = (scores * target.astype(scores.dtype)).sum(-1)
    else:
        expected = jnp.where(is_label, scores, 0).sum(-1)
    losses = jnp.log(jnp.exp(scores - top[..., None]).sum(-1)) + (top - expected)
    return jnp.where((labels >= 0) & (labels < classes), losses, jnp.nan)


def named(x: RaggedOrArray, name: str) -> RaggedOrArray:
    """`x`, a Ragged or an array, under a name by which `backward(loss, wrt=[name])` gives its gradient."""
    return name_value(expect_batch(x, "named", "'x'"), name)


def padding_row(padding_idx: int | None, rows: int, name: str) -> int | None:
    """`padding_idx`, counted from the start of a table of so many rows. `name` is the table's, for errors."""
    if padding_idx is None:
        return None
    if not -rows <= padding_idx <= rows:
        raise ValueError(
            f"padding_idx={padding_idx} is outside the table '{name}' of {rows} rows. Give a row, or {rows} for an id "
            "one past the table."
        )
    if padding_idx < 0:
        return padding_idx + rows
    return padding_idx


def embedding(ids: RaggedOrArray, w: Array, *, padding_idx: int | None = None, name: str = "w") -> RaggedOrArray:
    """The row of `w[vocabulary, width]` for each id of a Ragged or an array.

    An id outside the table is an error, and gives NaN under a `jit` of your own.

    Args:
        padding_idx: an id that gives zeros and no gradient. It may be one past the table; a negative one counts from
            the end.
        name: what error messages call the table.
    """
    who = f"embedding '{name}'"
    expect_integers(expect_batch(ids, who, "'ids'"), who, "'ids'")
    table = expect_array(w, who, "'w'", ("vocabulary", "width"))
    if not is_float(table):
        raise TypeError(f"{who}: 'w' must hold floats, but holds {table.dtype}. Cast it to float32.")
    return _look_up(ids, table, padding_row(padding_idx, table.shape[0], name), name)


def _outside_messages(name: str, size: int, padding: int | None) -> tuple[str, str]:
    """The errors for an id past the table's end, and for a negative id."""
    fault = f"word id {{id}} in sequence {{sequence}} is outside the table '{name}' of {size} rows. Ids run from 0"
    too_large = f"{fault} to {size - 1}: correct the id or make the table larger"
    if padding != size:
        too_large += f", or pass padding_idx={size} for id {size}"
    return f"{too_large}.", f"{fault}: correct it. If it is padding, leave it out, as Ragged.from_padded does."


def _look_up(ids: Any, table: jax.Array, padding: int | None, name: str) -> Any:
    who = f"embedding '{name}'"
    size = table.shape[0]
    ragged = isinstance(ids, Ragged)
    coded = ragged and is_dictionary(ids)
    if coded:
        words = jnp.asarray(store_of(ids).tables[0])
        index = store_of(ids).indices[0]
        # A dictionary of ids is padded with copies of its first.
        in_use = ((words != words[0]) | (iota(words.shape[0]) == 0)) & (ids.offsets[-1][-1] > 0)
    elif ragged:
        words = jnp.asarray(as_numbers(ids.values, f"{who}: 'ids'"))
        in_use = per_row(is_real(ids), words)
    else:
        words = jnp.asarray(as_numbers(ids, f"{who}: 'ids'"))
        in_use = jnp.ones(words.shape, bool)
    words = widen_integers(words)
    wanted = jnp.ones(words.shape, bool) if padding is None else words != padding
    inside = (words >= 0) & (words < size)

    def offender(at: Any) -> dict[str, Any]:
        token = at // math.prod(words.shape[1:])
        if coded:
            word = words[jnp.asarray(index)[at]]
        else:
            word = words.reshape(-1)[at]
        sequence = sequence_at(ids.offsets, token) if ragged else token
        return {"id": word, "sequence": sequence}

    bad = wanted & ~inside
    if coded:
        bad = take_rows(bad, index) & is_real(ids)
    else:
        bad = (bad & in_use).reshape(-1)
    too_large, negative = _outside_messages(name, size, padding)
    refuse(bad, too_large, offender, special=[(lambda found: found["id"] < 0, negative)])

    touched = jnp.where(wanted & inside & in_use, words, jnp.asarray(-1).astype(words.dtype)).astype(jnp.int32)
    rows = lookup(table, touched.reshape(-1), distinct=coded).reshape(*words.shape, table.shape[1])
    if coded:  # An artifact's caller may point at a copy of the first id, and the lookup gives each copy that id's row.
        wanted &= ids.offsets[-1][-1] > 0
    else:
        wanted &= in_use
    # 1 keeps a row, and NaN or 0 replaces it. Worked out for each entry instead, that makes the gather half as fast.
    verdict = once(jnp.where(wanted, jnp.where(inside, 1, jnp.nan), 0).astype(rows.dtype))
    rows = keep_rows(verdict == 1, rows, verdict[..., None])
    if coded:
        return Ragged(dictionary(rows, index), ids.offsets)
    if ragged:
        return Ragged(rows, ids.offsets)
    return rows
