"""Work on rows that stops at the last real token.

Batches come in a few shapes, so many of their rows are padding, and a transformer's time goes into products over rows.
On a CPU, all that treats rows alone therefore runs a chunk at a time, in a loop that ends with the last real token. The
feed-forward net's wide values then also stay in the cache. Such a loop has no derivative, so that is taken from the
same function on all rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Ragged, Size, ceil_div, iota, keep_rows, unstable, vary
from fnets.ops import by_tokens

_CHUNK_ROWS = 512  # XLA rearranges the weights for each product, so fewer would be slower.
_LEAST_CHUNKS = 3  # A request may fill only a quarter of its shape.
_SMALL_CHUNKS = 4  # So many small chunks equal a large chunk. They take the rows that the large chunks leave.


def in_chunks(function: Callable[..., list[Any]], params: Any, *inputs: Ragged) -> list[Ragged]:
    """`function(params, *inputs)`, for a function of single rows that takes and gives either arrays or Raggeds."""
    offsets = inputs[0].offsets
    rows = _real_rows(function, offsets[-1][-1], params, [jnp.asarray(x.values) for x in inputs])
    return [Ragged(values, offsets) for values in rows]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _real_rows(function: Callable[..., Any], tokens: jax.Array, params: Any, inputs: list[jax.Array]) -> Any:
    """The arrays `function(params, *inputs)` in the first `tokens` rows, and zeros in the others."""
    rows = inputs[0].shape[0]

    def at_once() -> list[jax.Array]:
        return [keep_rows(iota(rows) < tokens, part) for part in function(params, *inputs)]

    def run(outputs: list[jax.Array], first: jax.Array, chunks: jax.Array, size: Size) -> list[jax.Array]:
        def step(number: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
            start = jnp.minimum(first + number * size, rows - size)
            parts = function(params, *(jax.lax.dynamic_slice_in_dim(x, start, size) for x in inputs))
            parts = [keep_rows(start + iota(size) < tokens, part) for part in parts]
            return [jax.lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(outputs, parts, strict=True)]

        return jax.lax.fori_loop(jnp.int32(0), chunks, step, outputs)

    def in_loops() -> list[jax.Array]:
        zeros = [jnp.zeros(like.shape, like.dtype) for like in jax.eval_shape(function, params, *inputs)]
        large = unstable.min_dim(ceil_div(rows, _LEAST_CHUNKS), _CHUNK_ROWS)
        small = ceil_div(large, _SMALL_CHUNKS)
        large_chunks = (tokens + small) // large  # The last may be a little short of full.
        outputs = run(vary(zeros, tokens, params, inputs), jnp.int32(0), large_chunks, large)
        done = large_chunks * large
        return run(outputs, done, ceil_div(tokens - done, small), small)

    return by_tokens(rows, at_once, in_loops)


@_real_rows.defjvp
def _derivative(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    def on_all_rows(params: Any, inputs: list[jax.Array]) -> list[jax.Array]:
        offsets = (jnp.pad(primals[0][None], (1, 0)),)
        return [out.values for out in function(params, *(Ragged(rows, offsets) for rows in inputs))]

    return jax.jvp(on_all_rows, primals[1:], tangents[1:])
