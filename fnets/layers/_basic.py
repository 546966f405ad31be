"""What all layers share, and the layers that work on each token or on a window of them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ScopeParamShapeError

from fnets import ops
from fnets._core import (
    Ragged,
    RaggedOrArray,
    aligned,
    common_dtype,
    expect_array,
    expect_rate,
    iota,
    refuse,
    sequence_at,
    sequence_width,
    spoil,
    spoil_sequences,
    width_of,
)
from fnets.ops import activate, padding_row
from fnets.runtime import expect_count

Initializer = Callable[..., jax.Array]
_MOST_DRAWN_AT_ONCE = 1 << 25
_DRAWN_IN_A_BLOCK = 1 << 21
glorot: Initializer = nn.initializers.glorot_uniform()


def add_promoted(x: Any, y: Any) -> Any:
    """`x + y` for two Raggeds or two arrays, in their common dtype."""
    dtype = common_dtype(x, y)

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.asarray(a, dtype) + jnp.asarray(b, dtype)

    if isinstance(x, Ragged):
        return x.map(add, y)
    return add(x, y)


class Layer(nn.Module):
    """Matrices start uniform in ±sqrt(6 / (rows + columns)) and biases at zero, as in Fluid. All are float32."""

    @property
    def _label(self) -> str:
        return ".".join(self.path) or type(self).__name__

    @property
    def _who(self) -> str:
        return f"{type(self).__name__} '{self._label}'"

    @nn.nowrap
    def _parameter(self, name: str, init: Initializer, *shape: int) -> Any:
        try:
            return self.param(name, init, shape, jnp.float32)
        except ScopeParamShapeError:
            stored = jnp.shape(self.get_variable("params", name))
            raise ValueError(
                f"{self._who}: this input needs '{name}' of shape {list(shape)}, but the parameters hold "
                f"{list(stored)}. Give it input as wide as at init, or run init again."
            ) from None

    @nn.nowrap
    def _matrix(self, name: str, rows: int, columns: int) -> Any:
        return self._parameter(name, glorot, rows, columns)

    @nn.nowrap
    def _zeros(self, name: str, *shape: int) -> Any:
        return self._parameter(name, nn.initializers.zeros, *shape)

    @nn.nowrap
    def dropout_key(self) -> jax.Array:
        if not self.has_rng("dropout") and not self.is_initializing():
            raise ValueError(f"{self._who}: train=True needs a random key. Pass rngs={{'dropout': key}} to apply.")
        return self.make_rng("dropout")


def _glorot_in_blocks(key: jax.Array, shape: tuple[int, int], dtype: Any = jnp.float32) -> jax.Array:
    """Drawing a whole table at once takes four times its memory."""
    rows, width = shape
    limit = math.sqrt(6 / sum(shape))
    size = min(max(_DRAWN_IN_A_BLOCK // width, 1), rows)

    def fill(number: jax.Array, table: jax.Array) -> jax.Array:
        block = jax.random.uniform(jax.random.fold_in(key, number), (size, width), dtype, -limit, limit)
        return jax.lax.dynamic_update_slice_in_dim(table, block, number * size, 0)  # The last may overlap.

    return jax.lax.fori_loop(0, math.ceil(rows / size), fill, jnp.zeros(shape, dtype))


class Embedding(Layer):
    """A vector `[features]` for each id of a Ragged or an array, from the table `w[vocab_size, features]`.

    Attributes:
        padding_idx: an id that gives zeros and is never trained. It may be `vocab_size`, one past the table.
        w_init: how the table starts, as a Flax initializer.
    """

    vocab_size: int | None
    features: int
    _: KW_ONLY
    padding_idx: int | None = None
    w_init: Initializer = glorot

    @nn.compact
    def __call__(self, ids: RaggedOrArray) -> RaggedOrArray:
        rows = expect_count(self.vocab_size, self._who, "'vocab_size' (fit fills in a model's field of that name)")
        padding = padding_row(self.padding_idx, rows, self._label)

        def init(*arguments: Any) -> jax.Array:
            is_huge = self.w_init is glorot and rows * self.features > _MOST_DRAWN_AT_ONCE
            draw: Initializer = _glorot_in_blocks if is_huge else self.w_init
            table = jnp.asarray(draw(*arguments))
            if padding is None:
                return table
            return table.at[padding].set(0, mode="drop")

        table = self._parameter("w", init, rows, expect_count(self.features, self._who, "'features'"))
        return ops.embedding(ids, table, padding_idx=padding, name=self._label)


class Dense(Layer):
    """`activation(x @ w + b)` over the last axis of a Ragged or an array.

    Given a list of inputs, it adds their products with `w`, `w2`, `w3` and so on.
    """

    features: int | None
    activation: Callable[[jax.Array], jax.Array] | None = None
    _: KW_ONLY
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: RaggedOrArray | Sequence[RaggedOrArray]) -> RaggedOrArray:
        features = expect_count(self.features, self._who, "'features' (fit fills in a model's field 'classes')")
        several = isinstance(x, list | tuple) and bool(x) and all(hasattr(one, "dtype") for one in x)
        inputs: Any = list(x) if several else [x]
        if isinstance(inputs[0], Ragged):
            inputs[1:] = [aligned(one, inputs[0], self._who, f"input {n}") for n, one in enumerate(inputs[1:], 2)]
        weights = []
        for number, one in enumerate(inputs, 1):
            name = "w" if number == 1 else f"w{number}"
            weights.append(self._matrix(name, width_of(one, self._who, "the input"), features))
        b = self._zeros("b", features) if self.use_bias else None
        return activate(ops.fc(inputs, weights, b), self.activation, self._who)


class Conv(Layer):
    """A convolution over time, with `w[window * width, features]`. See `ops.sequence_conv`."""

    features: int
    window: int = 3
    activation: Callable[[jax.Array], jax.Array] | None = None
    _: KW_ONLY
    padding_start: int | None = None
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Ragged) -> Ragged:
        rows = expect_count(self.window, self._who, "'window'") * sequence_width(x, self._who, "the input")
        w = self._matrix("w", rows, expect_count(self.features, self._who, "'features'"))
        out = ops.sequence_conv(
            x, w, self._zeros("b", self.features), padding_start=self.padding_start, dilation=self.dilation
        )
        return activate(out, self.activation, self._who)


class LayerNorm(Layer):
    """Normalise the last axis of a Ragged or an array, then scale by `w` and shift by `b`."""

    _: KW_ONLY
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: RaggedOrArray) -> RaggedOrArray:
        width = width_of(x, self._who, "the input")
        scale = self._parameter("w", nn.initializers.ones, width)
        return ops.layer_norm(x, scale, self._zeros("b", width), epsilon=self.epsilon)


class Dropout(Layer):
    """Dropout on a Ragged or an array when `train` is true, from the random stream "dropout". See `ops.dropout`."""

    rate: float
    _: KW_ONLY
    whole_tokens: bool = False

    def __call__(self, x: RaggedOrArray, *, train: bool = False) -> RaggedOrArray:
        expect_rate(self.rate, self._who)
        if not train or self.rate == 0:
            return x
        return ops.dropout(x, self.rate, self.dropout_key(), whole_tokens=self.whole_tokens)


class Positions(Layer):
    """Add each token's position to a Ragged of vectors, or to a dense `[batch, time, width]`.

    Attributes:
        max_length: learn a table of so many positions. By default they are sines and cosines, with no limit.
    """

    _: KW_ONLY
    max_length: int | None = None

    @nn.nowrap
    def _refuse_longer(self, x: Any, limit: int) -> jax.Array | None:
        if isinstance(x, Ragged):
            offsets = x.offsets
        else:
            offsets = (iota(x.shape[0] + 1) * x.shape[1],)
        lengths = offsets[-1][1:] - offsets[-1][:-1]
        return refuse(
            lengths > limit,
            f"{self._who}: sequence {{sequence}} has {{tokens}} tokens, more than max_length={limit}. Raise it, cut "
            "the sequence with ops.sequence_slice, or leave max_length out for positions with no limit.",
            lambda at: {"sequence": sequence_at(offsets[:-1], at), "tokens": jnp.asarray(lengths)[at]},
        )

    @nn.nowrap
    def _added(self, x: Any, positions: Any) -> Any:
        width = width_of(x, self._who, "the input")
        if self.max_length is not None:
            table = self._matrix("w", expect_count(self.max_length, self._who, "'max_length'"), width)
            return add_promoted(x, ops.embedding(positions, table, name=self._label))

        def waves(position: jax.Array) -> jax.Array:
            rates = (1e4 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
            angles = jnp.outer(position.astype(jnp.float32), jnp.asarray(rates))
            in_turns = jnp.stack([jnp.sin(angles), jnp.cos(angles)], 2).reshape(angles.shape[0], 2 * len(rates))
            return in_turns[:, :width].reshape(*position.shape, width).astype(x.dtype)

        if isinstance(x, Ragged):
            return x + positions.map(waves)
        return x + waves(positions)

    @nn.compact
    def __call__(self, x: RaggedOrArray) -> RaggedOrArray:
        width_of(x, self._who, "the input")
        if isinstance(x, Ragged):
            positions: Any = ops.sequence_positions(x)
        else:
            shape = expect_array(x, self._who, "the input", ("batch", "time", "width")).shape
            positions = jnp.broadcast_to(iota(shape[1])[None], shape[:2])
        if self.max_length is None:
            return self._added(x, positions)
        bad = self._refuse_longer(x, expect_count(self.max_length, self._who, "'max_length'"))
        out = self._added(x, positions)
        if isinstance(x, Ragged):
            return spoil_sequences(out, bad)
        return spoil(out, bad)

    @nn.compact
    def step(self, positions: jax.Array, x: jax.Array) -> jax.Array:
        """For a decoder: add the positions `[rows]` to one token of each sequence, `x[rows, width]`."""
        x = expect_array(x, self._who, "the input of a step")
        return self._added(x, expect_array(positions, self._who, "'positions'", x.shape[:-1]))


class CRF(Layer):
    """The transitions `w[tags + 2, tags]` of a conditional random field.

    Called on emissions, a Ragged of scores `[tags]`, it returns them with `w`. That pair is what `fit` takes from a
    tagger, and what `ops.linear_chain_crf` and `ops.crf_decoding` need.
    """

    @nn.compact
    def __call__(self, emissions: Ragged) -> tuple[Ragged, jax.Array]:
        tags = sequence_width(emissions, self._who, "the emissions")
        return emissions, self._matrix("w", tags + 2, tags)


@contextlib.contextmanager
def noting_dropout() -> Iterator[dict[str, bool]]:
    """For each dropout layer with a rate that is called in the block, fnets' or Flax's: whether it dropped anything."""
    drops: dict[str, bool] = {}

    def note(call: Callable[..., Any], arguments: Any, named: Any, context: Any) -> Any:
        result = call(*arguments, **named)
        layer = context.module
        is_dropout = isinstance(layer, Dropout | nn.Dropout) and context.method_name == "__call__"
        if is_dropout and arguments and isinstance(layer.rate, float) and layer.rate > 0:
            name = ".".join(layer.path)
            drops[name] = drops.get(name, False) or result is not arguments[0]
        return result

    with nn.intercept_methods(note):
        yield drops
