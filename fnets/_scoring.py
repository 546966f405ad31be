"""Running a forward function over any number of sequences of any length, in a fixed ladder of shapes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._replicas import Replicas
from fnets._shapes import offsets_of
from fnets._sharded import Forward
from fnets._shards import Shards, split, token_counts

_CHUNK_TOKENS = 32768  # For each device, and so is the next.
_CHUNK_SEQUENCES = 1024
_TOKENS_WORTH_SEVERAL_DEVICES = 4 * _CHUNK_TOKENS


def _rung(size: int, least: int, doubling_from: int) -> int:
    rung = least
    while rung < size:
        rung *= 4 if rung < doubling_from else 2
    return rung


class _Ladder:
    """Shapes that depend on the input alone, so that equal inputs give equal bits."""

    def choose(self, sizes: Sequence[int], shards: Shards) -> tuple[int, ...]:
        tokens = _rung(sizes[0], 64, 4096)
        return tokens, *(_rung(size, max(tokens // 4, min(tokens, 1024)), 0) for size in sizes[1:])


def _chunks(tokens: np.ndarray, devices: int) -> Iterator[np.ndarray]:
    ends, start = np.cumsum(tokens), 0
    budget = _CHUNK_TOKENS * devices * (1 if devices == 1 else 0.97)  # Shards are never quite even.
    while start < len(tokens):
        stop = int(np.searchsorted(ends, ends[start] - tokens[start] + budget, side="right"))
        stop = min(max(stop, start + 1), start + _CHUNK_SEQUENCES * devices)
        yield np.arange(start, stop)
        start = stop


def _concatenate(parts: list[Any]) -> Any:
    if len(parts) == 1 or not is_ragged(parts[0]):
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    values, levels = zip(*(select_sequences(part, np.arange(len(part))) for part in parts), strict=True)
    offsets = (offsets_of(np.concatenate([np.diff(o) for o in level])) for level in zip(*levels, strict=True))
    return Ragged.from_offsets(np.concatenate(values), *offsets)


class Scorer:
    """`forward(weights, ids)`, compiled for these devices. It returns one array or one Ragged."""

    def __init__(self, forward: Callable[[Any, Ragged], Any], places: Sequence[Any]) -> None:
        self.forward, self.places = forward, list(places)

    @functools.cached_property
    def _engines(self) -> list[Forward]:
        """One for a single device, and one for all if they are more."""
        everywhere = Replicas(self.places)
        alone = [] if everywhere.count == 1 else [Replicas([self.places[everywhere.mine[0]]])]
        return [Forward(self.forward, replicas, _Ladder()) for replicas in (*alone, everywhere)]

    def __call__(self, weights: Any, ids: Ragged, copies: dict[int, Any]) -> Any:
        """The results for at least one sequence. `copies` keeps the weights on the devices between calls."""
        tokens = token_counts(ids, np.arange(len(ids)))
        engine = self._engines[-1 if tokens.sum() >= _TOKENS_WORTH_SEVERAL_DEVICES else 0]
        replicas = engine.replicas
        if replicas.count not in copies:
            copies[replicas.count] = replicas.replicate(weights)
        results, running = [], None
        for which in _chunks(tokens, replicas.count):
            slots = _rung(-(-len(which) // replicas.count), 1, 64)
            shards = split(ids, which, replicas.count, replicas.mine, slots, copies=False)
            previous, running = running, (engine(copies[replicas.count], shards), shards)
            if previous is not None:  # The device works on one chunk while the host cuts the next.
                results.append(engine.collect(*previous))
        assert running is not None
        return _concatenate([*results, engine.collect(*running)])
