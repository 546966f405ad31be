"""Running the equal blocks of a stack in a loop, so that the time to compile it does not grow with its depth.

This is for prediction. In training, a loop is a tenth slower, and the optimizer's update of each array takes most of
the compiler's time.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import Ragged, capacity, iota, vary

_LONGEST_PERIOD = 3  # ModernBERT has two blocks with a window, and then one without.


def _repeats(blocks: Sequence[layers.TransformerBlock]) -> tuple[int, int]:
    """The number of the block from which the rest repeat, and after how many blocks they do."""
    for start in range(len(blocks)):
        rest = blocks[start:]
        for period in range(1, min(len(rest) // 2, _LONGEST_PERIOD) + 1):
            if len(rest) % period == 0 and rest[period:] == rest[:-period]:
                return start, period
    return len(blocks), 1


def run_blocks(blocks: Sequence[layers.TransformerBlock], params: Sequence[Any], x: Ragged, bias: Any) -> Ragged:
    """Each unbound block in turn, with its parameters, in evaluation mode."""

    def run(blocks: Sequence[Any], params: Sequence[Any], x: Ragged) -> jax.Array:
        for block, own in zip(blocks, params, strict=True):
            x = block.apply({"params": own}, x, position_bias=bias)
        return jnp.asarray(x.values)

    start, period = _repeats(blocks)
    groups = (params[first : first + period] for first in range(start, len(blocks), period))
    turns = [lambda group=group: list(group) for group in groups]

    def turn(rows: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        # A switch copies each weight once, and a stack would copy it twice.
        return run(blocks[start : start + period], jax.lax.switch(number, turns), Ragged(rows, x.offsets)), None

    def in_a_loop() -> jax.Array:
        rows = run(blocks[:start], params[:start], x)
        if turns:
            return jax.lax.scan(turn, vary(rows, params, x.offsets), iota(len(turns)))[0]
        return rows

    # A small request would spend a fifth of its time on the copies of weights that a loop makes.
    return Ragged(ops.by_tokens(capacity(x), lambda: run(blocks, params, x), in_a_loop), x.offsets)
