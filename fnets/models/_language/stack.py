"""What training and the stored programs both compute, as functions of the parameters and of rows of tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import Ragged, dictionary, take_rows, widen
from fnets.models._language.architecture import NORMS, Architecture, rotary_rates
from fnets.models._pretrained import ACTIVATIONS, distance_buckets

NO_KEYS = (None,) * layers.KEYS


class Sequences(NamedTuple):
    """How rows make sequences. With the `token_rows` of their tokens, several sequences may share a row."""

    offsets: jax.Array
    token_rows: jax.Array | None = None

    def of(self, rows: jax.Array) -> Ragged:
        if self.token_rows is None:
            return Ragged(rows, (self.offsets,))
        return Ragged(dictionary(rows, self.token_rows), (self.offsets,))


class Layout(NamedTuple):
    """The rows that a block reads: their positions, their sequences, and the keys that each sequence sees."""

    positions: jax.Array
    queries: Sequences
    keys: Sequences


class Memory(NamedTuple):
    """An encoder's states `[rows, width]`, and those of them that each of the decoder's sequences sees."""

    states: jax.Array
    keys: Sequences


def block_of(net: Architecture, *, causal: bool, train: bool = False) -> layers.Block:
    attention_dropout = net.dropout if net.attention_dropout is None else net.attention_dropout
    return layers.Block(
        heads=net.heads,
        activation=ACTIVATIONS[net.activation],
        causal=causal,
        norm_first=True,
        dropout=net.dropout if train else 0.0,
        attention_dropout=attention_dropout if train else 0.0,
        epsilon=net.epsilon,
        gated=net.gated,
        window=net.window,
        norm=NORMS[net.norm],
    )


def normalised(net: Architecture, params: Any, x: jax.Array) -> jax.Array:
    return NORMS[net.norm](x, **params, epsilon=net.epsilon)  # type: ignore[operator]


def with_positions(params: Any, vectors: jax.Array, positions: jax.Array) -> jax.Array:
    """The vectors of tokens, plus those of their positions if the model has a table of them."""
    if "positions" not in params:
        return vectors
    table = params["positions"]["w"]
    return vectors + take_rows(table, jnp.minimum(positions, table.shape[0] - 1))


def distance_bias(net: Architecture, stack: Any, *, causal: bool) -> jax.Array | None:
    """The `position_bias` of attention, if this stack of blocks has one."""
    if net.distance_buckets is None:
        return None
    return take_rows(stack["distances"]["w"], distance_buckets(net.distance_buckets, net.farthest, causal=causal)).T


def query_gain(net: Architecture) -> float:
    """It undoes attention's division by the root of the head's size, which T5 lacks."""
    if net.scales_scores:
        return 1.0
    return math.sqrt(net.head_size)


def project(net: Architecture, params: Any, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """The queries, the keys and the values of one block for `x[rows, width]`, ready for the scaled dot product."""
    queries, keys, values = block_of(net, causal=True).project(params, x)

    def by_position(rows: jax.Array, norm: str) -> jax.Array:
        heads = rows.reshape(rows.shape[0], rows.shape[1] // net.head_size, net.head_size)
        if net.head_norm:
            heads = normalised(net, params[norm], heads)
        if net.rotary_base is not None:
            heads = ops.rotate(widen(heads), positions, rotary_rates(net))
        return heads.reshape(rows.shape).astype(rows.dtype)

    return [by_position(queries, "query_norm") * query_gain(net), by_position(keys, "key_norm"), values]


def read_block(
    net: Architecture,
    block: layers.Block,
    params: Any,
    bias: jax.Array | None,
    x: jax.Array,
    layout: Layout,
    memory: Memory | None = None,
    dropout_keys: Sequence[Any] = NO_KEYS,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One block on whole sequences: its result for `x[rows, width]`, and its keys and values."""

    def attend(queries: jax.Array, seen: Sequences, keys: Any, values: Any, key: Any, **order: Any) -> jax.Array:
        attended: Any = ops.scaled_dot_product_attention(
            layout.queries.of(queries),
            seen.of(keys),
            seen.of(values),
            heads=net.heads,
            kv_heads=net.kv_heads,
            dropout=block.attention_dropout,
            dropout_key=key,
            **order,
        )
        return attended.values

    def over_memory(queries: jax.Array) -> jax.Array:
        assert memory is not None
        keys, values = layers.keys_and_values(params, memory.states)
        return attend(queries * query_gain(net), memory.keys, keys, values, dropout_keys[3])

    queries, keys, values = project(net, params, x, layout.positions)
    order = {"causal": block.causal, "window": block.window, "position_bias": bias}
    attended = attend(queries, layout.keys, keys, values, dropout_keys[0], **order)
    to_memory: Callable[[jax.Array], jax.Array] | None = None if memory is None else over_memory
    return block.finish(params, x, attended, keys=list(dropout_keys), to_memory=to_memory), keys, values


def final_states(net: Architecture, norm: Any, x: jax.Array) -> jax.Array:
    """What the output's table multiplies."""
    x = normalised(net, norm, x)
    if net.scales_output:
        return x * net.width**-0.5
    return x


def output_table(params: Any) -> jax.Array:
    """`[vocab_size, width]`."""
    return params.get("output", params["words"])["w"]
