"""The programs that run a language model on a prompt, and for a step.

Each is a function of some weights and of arrays, and most serve one block. The host calls them for block after block,
so the compiler's time does not grow with the depth, and no weight is copied. docs/format.md lists their arguments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import take_rows
from fnets.models._language.architecture import Architecture
from fnets.models._language.stack import (
    NO_KEYS,
    Layout,
    Memory,
    Sequences,
    block_of,
    distance_bias,
    final_states,
    normalised,
    project,
    query_gain,
    read_block,
    with_positions,
)

Array = jax.Array


def _embed(net: Architecture, weights: Any, ids: Array, positions: Array) -> Array:
    return with_positions(weights, take_rows(weights["words"]["w"], ids), positions)


def _read(
    net: Architecture,
    weights: Any,
    x: Array,
    positions: Array,
    offsets: Array,
    key_offsets: Array,
    key_index: Array,
    *memory: Array,
) -> tuple[Array, Array, Array]:
    layout = Layout(positions, Sequences(offsets), Sequences(key_offsets, key_index))
    remembered = Memory(memory[0], Sequences(*memory[1:])) if memory else None
    bias = distance_bias(net, weights, causal=True)
    return read_block(net, block_of(net, causal=True), weights["block"], bias, x, layout, remembered)


def _store(net: Architecture, _: Any, key_pages: Array, value_pages: Array, *written: Array) -> tuple[Array, ...]:
    return tuple(ops.write_pages(ops.Pages(key_pages, value_pages), *written))


def _over_pages(net: Architecture, queries: Array, pages: ops.Pages, owners: Array, is_seen: Array, bias: Any) -> Array:
    beam = is_seen.shape[1]
    heads = queries.reshape(queries.shape[0] // beam, beam, net.heads, net.head_size) / math.sqrt(net.head_size)
    return ops.paged_attention(heads, pages, owners, is_seen, bias).reshape(queries.shape)


def _attend(
    net: Architecture,
    weights: Any,
    key_pages: Array,
    value_pages: Array,
    x: Array,
    positions: Array,
    slots: Array,
    owners: Array,
    distances: Array,
) -> tuple[Array, ...]:
    queries, keys, values = project(net, weights["block"], x, jnp.repeat(positions, distances.shape[1]))
    pages = ops.write_pages(ops.Pages(key_pages, value_pages), keys, values, slots)
    is_seen = distances >= 0
    if net.window is not None:
        is_seen &= distances <= net.window
    bias = distance_bias(net, weights, causal=True)
    if bias is not None:
        bias = take_rows(bias.T, net.farthest - jnp.clip(distances, 0, net.farthest))
    return *pages, _over_pages(net, queries, pages, owners, is_seen, bias)


def _finish(net: Architecture, weights: Any, x: Array, attended: Array, *memory: Array) -> Array:
    def over_memory(queries: Array) -> Array:
        _, key_pages, value_pages, owners, distances = memory  # The positions only tell the number of lanes.
        pages = ops.Pages(key_pages, value_pages)
        return _over_pages(net, queries * query_gain(net), pages, owners, distances >= 0, None)

    to_memory = over_memory if memory else None
    return block_of(net, causal=True).finish(weights["block"], x, attended, keys=list(NO_KEYS), to_memory=to_memory)


def _head(net: Architecture, weights: Any, x: Array, tokens: Array) -> tuple[Array, Array, Array]:
    states = final_states(net, weights["norm"], x)
    table = weights["table"]
    keep = jax.lax.optimization_barrier
    # XLA rearranges the right side of a product in each call, which for few rows costs as much as the arithmetic.
    logits = ops.by_tokens(x.shape[0], lambda: keep(table @ keep(states.T)).T, lambda: states @ table.T)
    normalisers = jax.nn.logsumexp(logits, 1)
    return logits, normalisers, jnp.take_along_axis(logits, tokens[:, None], 1)[:, 0] - normalisers


def _encode(net: Architecture, weights: Any, x: Array, positions: Array, offsets: Array) -> Array:
    layout = Layout(positions, Sequences(offsets), Sequences(offsets))
    bias = distance_bias(net, weights, causal=False)
    return read_block(net, block_of(net, causal=False), weights["block"], bias, x, layout)[0]


def _remember(net: Architecture, weights: Any, states: Array) -> tuple[Array, Array]:
    return layers.keys_and_values(weights["block"], states)


def block_programs(net: Architecture) -> dict[str, Callable[..., Any]]:
    """Each program by its name."""
    programs: dict[str, Callable[..., Any]] = {
        "embed": _embed,
        "read": _read,
        "store": _store,
        "attend": _attend,
        "finish": _finish,
        "head": _head,
    }
    if net.encoder_depth:
        programs |= {"encode": _encode, "normalise": normalised, "remember": _remember}
    return {name: functools.partial(program, net) for name, program in programs.items()}
