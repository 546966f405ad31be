"""What a transformer block computes, as functions of its parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fnets import ops
from fnets._core import (
    LORA_DOWN,
    LORA_SCALE,
    LORA_UP,
    Ragged,
    common_dtype,
    is_dictionary,
    jit_stored,
    keep_rows,
    map_rows,
    once,
    per_column,
    widen,
)
from fnets.layers._basic import add_promoted
from fnets.layers._chunks import in_chunks
from fnets.ops import KeyValueCache, ScoreMod, Tuning, activate

KEYS = 5  # Dropout keys: one for each place where a block with a memory drops out.
PROJECTED = "projected"  # What a policy of `jax.checkpoint` calls the results of a block's projections.


def rms_norm(x: Any, w: jax.Array, *, epsilon: float) -> Any:
    """`x / sqrt(mean(x ** 2) + epsilon) * w`, over the last axis of a Ragged or an array."""

    def normalise(rows: jax.Array) -> jax.Array:
        wide = widen(rows)
        out = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
        return (out * per_column(widen(w), out)).astype(common_dtype(rows, w))

    return map_rows(x, normalise)


def _named(x: Any) -> Any:
    if isinstance(x, Ragged):
        return x
    return checkpoint_name(x, PROJECTED)


def linear(x: Any, params: Mapping[str, jax.Array]) -> Any:
    """`x @ w`, plus any bias `b`, plus the low-rank product of any adapter."""
    out = ops.fc(x, params["w"], params.get("b"))
    if LORA_DOWN in params:
        out += ops.fc(_named(ops.fc(x, params[LORA_DOWN])), params[LORA_UP] * LORA_SCALE)
    return _named(out)


@dataclasses.dataclass(frozen=True)
class Block:
    """What a block computes: `project`, attention, and `finish`. A caller may put its own attention between those.

    `keys` are for dropout, in this order: on self-attention's weights, on its output, on the feed-forward net's output,
    on the weights of the attention over the memory, and on that attention's output.
    """

    heads: int
    activation: Callable[[jax.Array], jax.Array]
    causal: bool
    norm_first: bool
    dropout: float
    attention_dropout: float
    epsilon: float
    gated: bool
    window: int | None = None
    rotary_base: float | None = None
    fused_length: int | None = None
    score_mod: ScoreMod | None = None
    only_first: bool = False
    norm: Callable[..., Any] = ops.layer_norm

    def __call__(self, params: Any, keys: list[Any], x: Any, bias: Any, is_chunked: bool) -> Any:
        if is_chunked and not is_dictionary(x):
            projected = in_chunks(self.project, params, x)
        else:
            projected = self.project(params, x)
        attended = self._attend(
            projected,
            keys[0],
            causal=self.causal,
            window=self.window,
            position_bias=bias,
            rotary_base=self.rotary_base,
            score_mod=self.score_mod,
            fused_length=self.fused_length,
        )
        if self.only_first:
            return self._finish_first(params, x, attended, keys)
        if is_chunked:
            return in_chunks(lambda *arguments: [self.finish(*arguments, keys=keys)], params, x, attended)[0]
        return self.finish(params, x, attended, keys=keys)

    def _finish_first(self, params: Any, x: Ragged, attended: Ragged, keys: list[Any]) -> jax.Array:
        """`finish` of each sequence's first token. An empty sequence gives zeros."""
        firsts = [ops.sequence_pool(part, "first") for part in (x, attended)]
        return keep_rows(x.lengths > 0, self.finish(params, *firsts, keys=keys))

    def _before(self, norm: Any, x: Any) -> Any:
        if self.norm_first and norm:
            return self.norm(x, **norm, epsilon=self.epsilon)
        return x

    def _after(self, norm: Any, x: Any, half: Any, key: Any) -> Any:
        x = once(add_promoted(x, ops.dropout(half, self.dropout, key)))
        if self.norm_first or not norm:
            return x
        return self.norm(x, **norm, epsilon=self.epsilon)

    def project(self, params: Any, x: Any) -> list[Any]:
        """The queries, the keys and the values."""
        x = self._before(params["norm1"], x)
        return [linear(x, params["attention"][name]) for name in ("query", "key", "value")]

    def finish(self, params: Any, x: Any, attended: Any, *, keys: list[Any], to_memory: Any = None) -> Any:
        """All after self-attention. `to_memory(queries)` is the attention over a memory, from an array to an array."""
        if isinstance(x, Ragged):  # Padding is then replaced once, and not around every operator.
            return x.map(functools.partial(self.finish, params, keys=keys, to_memory=to_memory), attended)
        x = self._after(params["norm1"], x, linear(attended, params["attention"]["output"]), keys[1])
        if to_memory is not None:
            norm = params["cross_norm"]
            cross = params["cross_attention"]
            attended = to_memory(linear(self._before(norm, x), cross["query"]))
            x = self._after(norm, x, linear(attended, cross["output"]), keys[4])
        wide = linear(self._before(params["norm2"], x), params["fc1"])
        if self.gated:
            gate, wide = jnp.split(wide, 2, axis=-1)
            wide = activate(gate, self.activation, "the feed-forward net") * wide
        else:
            wide = activate(wide, self.activation, "the feed-forward net")
        return self._after(params["norm2"], x, linear(wide, params["fc2"]), keys[2])

    def _attend(self, projected: Sequence[Any], key: Any, **options: Any) -> Any:
        return ops.scaled_dot_product_attention(
            *projected, heads=self.heads, dropout=self.attention_dropout, dropout_key=key, **options
        )

    def with_memory(self, params: Any, keys: list[Any], x: Any, memory: Any, weigh: bool) -> tuple[Any, Any]:
        """The block's result and, with `weigh`, the weights of its attention over the memory."""
        weights = None

        def to_memory(rows: jax.Array) -> jax.Array:
            nonlocal weights
            queries = Ragged(rows, x.offsets) if isinstance(x, Ragged) else rows
            found = self._attend([queries, *keys_and_values(params, memory)], keys[3], return_weights=weigh)
            if weigh:
                found, weights = found
            if isinstance(x, Ragged):
                return found.values
            return found

        attended = self._attend(self.project(params, x), keys[0], causal=self.causal)
        out = self.finish(params, x, attended, keys=keys, to_memory=to_memory)
        return out, weights

    def step(self, params: Any, cache: KeyValueCache, x: Any, memory: Any) -> tuple[KeyValueCache, jax.Array]:
        queries, *added = self.project(params, x)
        cache = cache.append(*added)
        attended = cache.attend(queries, heads=self.heads)
        to_memory = None
        if memory is not None:
            memory_keys, memory_values = memory
            to_memory = functools.partial(memory_keys.attend, values=memory_values, heads=self.heads)
        return cache, self.finish(params, x, attended, keys=[None] * KEYS, to_memory=to_memory)


def keys_and_values(params: Any, memory: Any) -> tuple[Any, Any]:
    return linear(memory, params["cross_attention"]["key"]), linear(memory, params["cross_attention"]["value"])


@functools.partial(jit_stored, static_argnames=("block", "tuning"))
def shared_trace(params: Any, keys: list[Any], x: Any, bias: Any, memory: Any, block: Block, tuning: Tuning) -> Any:
    """Under `jit`, so that the equal blocks of a stack are traced once. The kernels are tuned for the platform."""
    if memory is not None:
        return block.with_memory(params, keys, x, memory, weigh=False)[0]
    is_chunked = tuning.is_cpu and isinstance(x, Ragged) and not block.dropout
    return block(params, keys, x, bias, is_chunked)
