"""The two parts of an `Encoder`: the stack of transformer blocks, and the head."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fnets import layers
from fnets._core import Ragged, capacity, is_real, keep_rows, map_rows, owners, row_shape, take_rows
from fnets.models._pretrained.repeats import run_blocks
from fnets.models._pretrained.windows import Windows, lay_out
from fnets.runtime import offsets_of

_DISTANCE_BUCKETS = 32
_FARTHEST = 128  # All greater distances share its bucket.


def _gelu(x: jax.Array) -> jax.Array:
    """The exact one. `jax.nn.gelu` computes it from erfc, which costs several times as much."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def distance_buckets(buckets: int, farthest: int, *, causal: bool) -> np.ndarray:
    """T5's bucket for each distance from a query to a key, from `-farthest` to `farthest`.

    Each near distance has its own bucket, and far distances share buckets on a log scale. Unless attention is
    `causal`, half of the buckets are for later keys.
    """
    distances = np.arange(-farthest, farthest + 1)
    each_way = buckets if causal else buckets // 2
    sizes = np.abs(distances)
    near = each_way // 2
    far = near + np.log2(np.maximum(sizes, near) / near) / math.log2(farthest / near) * (each_way - near)
    found = np.where(sizes < near, sizes, np.minimum(far, each_way - 1))
    if not causal:
        found += each_way * (distances > 0)
    return found.astype(np.int32)


def _with_positions(x: Ragged, table: jax.Array, is_counted: jax.Array) -> Ragged:
    """Each token that is counted gets the row for the number of such tokens before it in its sequence."""
    is_counted &= is_real(x)
    counted_before = offsets_of(is_counted.astype(jnp.int32))
    starts = take_rows(x.offsets[0], owners(x.offsets[0], capacity(x)))
    positions = counted_before[:-1] - take_rows(counted_before, starts)
    rows = take_rows(table, jnp.where(is_counted, positions, 0))
    return x + Ragged(keep_rows(is_counted, rows).astype(x.dtype), x.offsets)


class _Table(nn.Module):
    shape: tuple[int, int]

    @nn.compact
    def __call__(self) -> jax.Array:
        return jnp.asarray(self.param("w", nn.initializers.zeros, self.shape))


class Stack(nn.Module):
    """From the ids of texts or pairs to the state of each token. Each of `blocks` makes a block, given its name."""

    vocab_size: int
    width: int
    positions: int | None
    blocks: Sequence[Callable[..., layers.TransformerBlock]]
    distance_heads: int | None
    token_types: bool
    last_norm: bool
    epsilon: float
    dropout: float
    padding_id: int | None = None

    @nn.compact
    def __call__(
        self,
        texts: Sequence[Ragged],
        special: Sequence[Sequence[int]],
        parts: Sequence[Windows],
        train: bool,
        only_first: bool = False,
    ) -> Any:
        """A Ragged of states or, with `only_first`, each window's first state.

        `special` has the ids before the first text, and those after each.
        """
        embed = layers.Embedding(self.vocab_size, self.width, name="words")
        vectors = list(map(embed, texts))
        special_vectors = embed(np.concatenate(special, dtype=np.int32))
        added = jnp.split(special_vectors, np.cumsum([len(ids) for ids in special[:-1]]))
        if self.token_types:
            second = _Table((1, self.width), name="second_text")()
            vectors[-1] = map_rows(vectors[-1], lambda rows: rows + second)
            added[-1] = added[-1] + second
        x = lay_out(vectors, added, parts)
        if self.positions is not None and self.padding_id is not None:
            ids = lay_out(texts, [np.array(own, np.int32) for own in special], parts)
            table = _Table((self.positions, self.width), name="positions")()
            x = _with_positions(x, table, is_counted=jnp.asarray(ids.values) != self.padding_id)
        elif self.positions is not None:
            x = layers.Positions(max_length=self.positions, name="positions")(x)
        x = layers.Dropout(self.dropout)(layers.LayerNorm(epsilon=self.epsilon, name="norm")(x), train=train)
        bias = None
        if self.distance_heads is not None:
            buckets = distance_buckets(_DISTANCE_BUCKETS, _FARTHEST, causal=False)
            bias = _Table((_DISTANCE_BUCKETS, self.distance_heads), name="distances")()[buckets].T
        names = [f"layer{number}" for number in range(len(self.blocks))]
        whole_blocks = self.blocks[:-1] if only_first else self.blocks
        if train or self.is_initializing():
            for name, block in zip(names, whole_blocks, strict=False):
                x = block(name=name)(x, train=train, position_bias=bias)
        else:
            params = [self.variables["params"][name] for name in names[: len(whole_blocks)]]
            x = run_blocks([block(parent=None) for block in whole_blocks], params, x, bias)
        if only_first:
            return self._normalised(self.blocks[-1](name=names[-1]).first(x, train=train, position_bias=bias))
        x = self._normalised(x)
        return Ragged(keep_rows(is_real(x), x.values), x.offsets)

    @nn.nowrap
    def _normalised(self, x: Any) -> Any:
        if self.last_norm:
            return layers.LayerNorm(epsilon=self.epsilon, name="last_norm")(x)
        return x


class Head(nn.Module):
    """From the features of texts, or a Ragged with those of words, to logits."""

    classes: int | None
    pooler: str | None
    norm_epsilon: float | None
    crf: bool
    dropout: float

    @nn.compact
    def __call__(self, x: Any, train: bool) -> Any:
        if self.pooler is not None:
            x = layers.Dense(row_shape(x)[-1], ACTIVATIONS[self.pooler], name="pooler")(x)
        if self.norm_epsilon is not None:
            x = layers.LayerNorm(epsilon=self.norm_epsilon, name="norm")(x)
        logits = layers.Dense(self.classes, name="fc")(layers.Dropout(self.dropout)(x, train=train))
        if self.crf and isinstance(x, Ragged):
            return layers.CRF(name="crf")(logits)
        return logits
