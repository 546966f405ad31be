"""Choosing the shapes of batches, so that few are compiled and little of them is filler."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from fnets._engine._shards import Shards
from fnets._shapes import round_up


class Capacities:
    """Gives a shape that is known if one fits, or else a new one with room to spare."""

    _PATIENCE = 8  # Batches that run in a shape far too large before they get one of their own.

    _OPERATIONS_IN_A_COMPILATION = 2e12  # What a CPU does in the time that a large model takes to compile.

    def __init__(self, token_cost: int = 0) -> None:
        """`token_cost` is the arithmetic that a row of filler causes, where that is known."""
        self._token_cost = token_cost
        self.restore(((), ()))

    def restore(self, state: Any) -> None:
        self._known = [tuple(shape) for shape in state[0]]
        self._oversized = collections.Counter({tuple(key): count for key, count in state[1]})

    def _tightened(self, shape: tuple[int, ...], tokens: int, slots: int) -> tuple[int, ...]:
        """A shape with less filler, once batches of this size have spent on filler what compiling it costs."""
        snug = round_up(tokens)
        if shape[0] > 1.1 * snug:
            self._oversized[slots, snug, "operations"] += (shape[0] - snug) * self._token_cost
            if self._oversized[slots, snug, "operations"] > self._OPERATIONS_IN_A_COMPILATION:
                shape = (snug, *shape[1:])
                self._known.append((slots, *shape))
        return shape

    def state(self) -> Any:
        """What a resumed run needs to choose the same shapes, as JSON."""
        return self._known, list(self._oversized.items())

    def reserve(self, sizes: Sequence[int], shards: Shards) -> None:
        """Start with a shape for the batch that has the most tokens. Its other sizes may not be the greatest."""
        shape = (_round(size * (1.06 if number else 1)) for number, size in enumerate(sizes))
        self._known.append((shards.examples.shape[1], *shape))

    def choose(self, sizes: Sequence[int], shards: Shards) -> tuple[int, ...]:
        slots = shards.examples.shape[1]
        known = [shape[1:] for shape in self._known if shape[0] == slots and len(shape) == len(sizes) + 1]
        fitting = [shape for shape in known if all(room >= size for room, size in zip(shape, sizes, strict=True))]
        if fitting:
            best, key = min(fitting, key=sum), (slots, sum(sizes).bit_length())
            if sum(best) <= 2.5 * sum(sizes) + 2048:
                return self._tightened(best, sizes[0], slots) if sizes else best
            self._oversized[key] += 1
            if self._oversized[key] <= self._PATIENCE and sum(best) <= 16 * sum(sizes) + 65536:
                return best
        # Totals over more examples vary less, and the first size, the tokens, varies most.
        spread = min(1.7 / math.sqrt(shards.examples.size), 0.6)
        shape = tuple(_round(size * (1 + spread / (2 if number else 1))) for number, size in enumerate(sizes))
        for other in known:  # Grow past near neighbours, or sizes that peak in turn would each cost a compilation.
            if sum(other) <= 1.25 * sum(shape):
                shape = tuple(map(max, shape, other))
        self._known.append((slots, *shape))
        return shape


def _round(size: float) -> int:
    step = 1 << max(int(size).bit_length() - 5, 5)
    return (int(size) // step + 1) * step
