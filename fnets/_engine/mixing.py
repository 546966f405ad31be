"""Finding out, by trying, whether an example's result depends on the other examples in its batch.

The same compiled program runs on the same shapes, with some examples kept where they are and the others changed. So a
trial costs no compilation, and the kept examples get the same dropout masks.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fnets._core import COARSE_TOLERANCE, TOLERANCE, first_difference, is_float, per_row, real_arrays
from fnets._engine.packing import Piece, Shards, take
from fnets._engine.runner import Running

MIXES_EXAMPLES = (
    "An example's result changes with the other examples in its batch, so it depends on how batches are formed and on "
    "the number of devices. If a function in Ragged.map mixes tokens, as flax.linen.Conv, attention and recurrent "
    "layers do, use fnets.layers.Conv, SelfAttention or LSTM in its place. Other causes are shapes such as [N, 1] and "
    "[N] that broadcast to [N, N], and statistics over the batch. For in-batch negatives, use "
    "fnets.parallel.whole_batch."
)


def _with_other_odd_examples(piece: Piece) -> Piece:
    """All lengths stay, and the second example, the fourth and so on get entries from elsewhere in the piece."""
    if not piece.offsets:
        return Piece(piece.values[np.arange(len(piece.values)) // 2 * 2])
    starts = functools.reduce(lambda outer, inner: inner[outer], piece.offsets)
    is_odd = np.repeat(np.arange(len(starts) - 1) % 2 == 1, np.diff(starts))
    return piece._replace(values=np.where(per_row(is_odd, piece.values), piece.values[::-1], piece.values))


def _with_the_first_alone(piece: Piece) -> Piece:
    """Every later example has empty sequences, and the first one's rows."""
    if not piece.offsets:
        return Piece(piece.values[np.zeros(len(piece.values), np.intp)])
    end, levels = 1, []
    for offsets in piece.offsets:
        end = offsets[min(end, len(offsets) - 1)]
        levels.append(np.minimum(offsets, end))
    return piece._replace(values=piece.values[:end], offsets=levels)


_TRIALS = ((_with_other_odd_examples, slice(None, None, 2)), (_with_the_first_alone, slice(1)))


def has_batch_mates(shards: Shards) -> bool:
    """Whether a trial could tell anything."""
    return max(map(len, shards.positions)) > 1


def trials(shards: Shards) -> Iterator[Shards]:
    for change, _ in _TRIALS:
        yield dataclasses.replace(shards, pieces={n: list(map(change, own)) for n, own in shards.pieces.items()})


def mixes_examples(real: Running, tried: Sequence[Running]) -> bool:
    """Whether the kept examples' results in the `trials` of some shards differ from those in the real ones."""
    tolerance = COARSE_TOLERANCE if real.program.rounds_coarsely else TOLERANCE
    for trial, (_, kept) in zip(tried, _TRIALS, strict=True):
        for (positions, ours), (_, theirs) in zip(real.by_shard(), trial.by_shard(), strict=True):
            expected, found = (real_arrays(take(x, np.arange(len(positions))[kept])) for x in (ours, theirs))
            # Rounding can tip a whole number, such as an argmax, so those count only where there is nothing else.
            names = [name for name in expected if is_float(expected[name])] or list(expected)
            # An example that was made up can give NaN, which a product with zero then passes on.
            names = [name for name in names if np.isfinite(found[name].astype(np.complex128)).all()]
            if first_difference({name: expected[name] for name in names}, found, tolerance):
                return True
    return False
