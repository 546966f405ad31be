"""Finding out, by trying, whether an example's result depends on the other examples in its batch.

A trial puts the same whole examples into other slots, so whatever is valid in the real batch is valid in the trial. It
runs the compiled program on the same shapes and with the same key, so an example that stays in its place keeps its
dropout masks. Only a program that seems to use the batch's size is compiled once more, for a batch of twice that size.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnets._core import COARSE_TOLERANCE, TOLERANCE, Jaxpr, Ragged, has_nan, is_float, real_arrays
from fnets._engine.packing import PaddedSize, Piece, Shards, count_examples, count_tokens, take
from fnets._engine.processes import in_any_process
from fnets._engine.runner import Running
from fnets._engine.traits import Traits, traits_of
from fnets.runtime import select_sequences

# The calls of a function that are tried. At the first, a last layer of zeros can hide a dependence.
_TRIED_CALLS = (0, 32)
# An example in another place is rounded differently. These are for float32, and for coarser arithmetic.
_MOVED_TOLERANCE = 3e-3
_MOVED_COARSE_TOLERANCE = 0.25
_UNUSUAL_SIZES = (11, 13)

_ON_MATES = (
    "An example's result changes with the other examples in its batch, or with its place among them, so it depends on "
    "how batches are formed and on the number of devices. If a function in Ragged.map mixes tokens, as "
    "flax.linen.Conv, attention and recurrent layers do, use fnets.layers.Conv, SelfAttention or LSTM in its place. "
    "Other causes are shapes such as [N, 1] and [N] that broadcast to [N, N], and statistics over the batch. For "
    "in-batch negatives, use fnets.parallel.whole_batch, and leave out the rows that are not real."
)
_ON_SIZE = (
    "An example's result changes with the size of its batch, so it depends on padding and on the number of devices. Do "
    "not divide a loss by len(batch) or by a number of tokens: fnets takes the mean itself. Give each example a result "
    "that needs no other example."
)
_OPTION = "If you mean it, pass check_independence=False."

Arrangement = Callable[[np.ndarray, int, Sequence[PaddedSize]], np.ndarray]
"""From a shard's `_sizes`, its number of real examples and its padded sizes, to the example for each slot."""


class _Trial(NamedTuple):
    before: Shards
    after: Shards
    sources: dict[int, np.ndarray]  # For each shard of this process, the slot in `before` of each slot in `after`.


def _sizes(pieces: Sequence[Piece]) -> np.ndarray:
    """`[slots, sizes]`: each example's entries on each level of each Ragged."""
    if pieces[0].offsets:
        slots = len(pieces[0].offsets[0]) - 1
    else:
        slots = len(pieces[0].values)
    columns = [np.zeros(slots, np.int64)]
    for piece in pieces:
        starts = np.arange(slots + 1)
        for offsets in piece.offsets:
            starts = offsets[starts]
            columns.append(np.diff(starts))
    return np.stack(columns, 1)


def _fits(sizes: np.ndarray, padded_sizes: Sequence[PaddedSize]) -> bool:
    limits = []
    for padded_size in padded_sizes:
        if padded_size.sequences:
            limits += [*padded_size.sequences[1:], padded_size.rows]
    return bool((sizes.sum(0)[1:] <= limits).all())


def _swap_neighbours(sizes: np.ndarray, examples: int, padded_sizes: Sequence[PaddedSize]) -> np.ndarray:
    """Every third example stays in its place, and the two after it change places."""
    sources = np.arange(len(sizes))
    left = np.arange(1, examples - 1, 3)
    sources[left] += 1
    sources[left + 1] -= 1
    return sources


def _reverse(sizes: np.ndarray, examples: int, padded_sizes: Sequence[PaddedSize]) -> np.ndarray:
    sources = np.arange(len(sizes))
    sources[:examples] = np.arange(examples)[::-1]
    return sources


def _first_half(examples: int) -> int:
    return (examples + 1) // 2


def _replace_second_half(sizes: np.ndarray, examples: int, padded_sizes: Sequence[PaddedSize]) -> np.ndarray:
    """All slots after the first half of the examples get copies of a short example."""
    slots = np.arange(len(sizes))
    for short in np.argsort(sizes[:examples].sum(1), kind="stable")[:2]:
        sources = np.where(slots < _first_half(examples), slots, short)
        if (sources != slots)[:examples].any() and _fits(sizes[sources], padded_sizes):
            return sources
    return slots


def _repeat(sizes: np.ndarray, examples: int, padded_sizes: Sequence[PaddedSize]) -> np.ndarray:
    real, padding = np.split(np.arange(len(sizes)), [examples])
    return np.concatenate([real, real, padding, padding])


def _rearranged(piece: Piece, sources: np.ndarray) -> Piece:
    """The distinct ids stay as they are, since a dropout mask may belong to a place among them."""
    if not piece.offsets:
        return Piece(piece.values[sources])
    values, offsets = select_sequences(Ragged(piece.values, tuple(piece.offsets)), sources)
    return Piece(values, piece.distinct, offsets)


def _trial(before: Shards, real: Shards, arrange: Arrangement) -> _Trial:
    sources = {}
    pieces = {}
    for number, own in real.pieces.items():
        sources[number] = arrange(_sizes(own), len(real.positions[number]), real.padded_sizes)
        pieces[number] = [_rearranged(piece, sources[number]) for piece in own]
    return _Trial(before, dataclasses.replace(before, pieces=pieces), sources)


def _trials_of_mates(shards: Shards, traits: Traits) -> Iterator[_Trial]:
    """Every process makes the same number of trials. In a random function, an example that moves gets other draws.

    An example that stays must have the same examples before it, since they decide its place in the function's arrays.
    """
    if not (traits.is_random and traits.sees_whole_batch):
        yield _trial(shards, shards, _swap_neighbours)
    if not traits.is_random:
        yield _trial(shards, shards, _reverse)
    before = shards
    if traits.sees_whole_batch:  # The result may depend on real examples, so the replaced half becomes padding.
        before = dataclasses.replace(shards, positions=[own[: _first_half(len(own))] for own in shards.positions])
    yield _trial(before, shards, _replace_second_half)


def _trial_of_size(shards: Shards, traits: Traits) -> _Trial:
    trial = _trial(shards, shards, _repeat)
    padded_sizes = [
        PaddedSize(2 * padded_size.rows, padded_size.distinct, tuple(2 * count for count in padded_size.sequences))
        for padded_size in shards.padded_sizes
    ]
    if traits.sees_whole_batch:
        positions = shards.positions
    else:
        positions = [np.tile(own, 2) for own in shards.positions]
    return trial._replace(after=dataclasses.replace(trial.after, padded_sizes=padded_sizes, positions=positions))


def _differ(expected: Any, found: Any, tolerance: float, *, integers: bool) -> bool:
    """Rounding can tip a whole number, such as an argmax, so `integers` count only where there are no floats.

    Small results are held to the tolerance of 1, since a loss near 0 is often the difference of two large numbers.
    """
    expected = real_arrays(expected)
    found = real_arrays(found)
    floats = [name for name in expected if is_float(expected[name])]
    if not floats:
        return integers and not all(np.array_equal(expected[name], found[name]) for name in expected)
    for name in floats:
        wanted = expected[name].astype(np.float64)
        got = found[name].astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=0, atol=tolerance * scale):
            return True
    return False


def _changes_results(trial: _Trial, before: Running, after: Running) -> bool:
    traits = before.program.traits
    if traits.rounds_coarsely:
        stayed_tolerance = COARSE_TOLERANCE
        moved_tolerance = _MOVED_COARSE_TOLERANCE
    else:
        stayed_tolerance = TOLERANCE
        moved_tolerance = _MOVED_TOLERANCE
    is_exact = after.program is before.program and not traits.sees_whole_batch
    if not is_exact:
        stayed_tolerance = moved_tolerance
    for number, ((_, expected), (positions, found)) in enumerate(zip(before.by_shard(), after.by_shard(), strict=True)):
        if number not in trial.sources or not len(positions):
            continue
        sizes = _sizes(trial.before.pieces[number])
        slots = np.arange(len(positions))
        sources = trial.sources[number][slots]
        has_same_end = (np.cumsum(sizes[sources], 0) == np.cumsum(sizes, 0)[sources]).all(1)
        stayed = slots[(sources == slots) & has_same_end]
        if _differ(take(expected, stayed), take(found, stayed), stayed_tolerance, integers=is_exact):
            return True
        if traits.is_random:  # An example that moved got other draws.
            continue
        if _differ(take(expected, sources), take(found, slots), moved_tolerance, integers=False):
            return True
    return False


def _gave_nan(running: Running) -> bool:
    return has_nan([take(own, np.arange(len(positions))) for positions, own in running.by_shard() if len(positions)])


def stand_in(batch: Any, size: int = _UNUSUAL_SIZES[0]) -> Any:
    """So many copies of the shortest example of a batch on the host, on which to trace a function."""
    shortest = count_tokens(batch, np.arange(count_examples(batch))).argmin()
    return take(batch, np.full(size, shortest))


class Independence:
    """The check of one function, which is made at the first calls that can tell anything.

    Args:
        trace: the function's jaxpr for a batch on the host.
        batch: any examples that the function takes.
        traits: the traits of the jaxpr for `stand_in(batch)`, if the caller has them already.
    """

    def __init__(self, trace: Callable[[Any], Jaxpr], batch: Any, traits: Traits | None = None) -> None:
        self._trace = trace
        self._example = stand_in(batch, 1)
        self._constants: dict[int, frozenset[float]] = {}  # For each batch size that has been traced.
        if traits is not None:
            self._constants[_UNUSUAL_SIZES[0]] = traits.constants
        self._pending = list(_TRIED_CALLS)

    def is_due(self, calls: int, shards: Shards) -> bool:
        """Whether to check a call that has so many before it. One example alone has nothing to depend on."""
        return bool(self._pending) and calls >= self._pending[0] and sum(map(len, shards.positions)) > 1

    def _seems_to_use_the_size(self, shards: Shards, traits: Traits) -> bool:
        """Whether the program has a number that the trace of another batch size lacks."""
        slots = shards.padded_sizes[0].slots
        size = next(size for size in _UNUSUAL_SIZES if size != slots)
        if size not in self._constants:
            try:
                self._constants[size] = traits_of(self._trace(stand_in(self._example, size))).constants
            except Exception:  # It takes one size only, and may refuse another in any way.
                return False
        return not traits.constants <= self._constants[size]

    def check(self, run: Callable[[Shards], Running], shards: Shards, real: Running, *, any_size: bool = True) -> None:
        """Raise ValueError if the function mixes examples. `real` is what `run` gave for `shards`.

        `any_size` says that the function can be compiled for another size.
        """
        traits = real.program.traits
        if traits.has_side_effects:
            self._pending.clear()
            return
        if _gave_nan(real):  # That is the fault to report, and a product with zero passes it on to any other example.
            return

        def fails(trial: _Trial) -> bool:
            before = real if trial.before is shards else run(trial.before)
            is_changed = _changes_results(trial, before, run(trial.after))
            if real.is_distributed:
                return in_any_process(is_changed)
            return is_changed

        has_mates = max(map(len, shards.positions)) > 1
        if has_mates and any(map(fails, _trials_of_mates(shards, traits))):
            raise ValueError(f"{_ON_MATES} {_OPTION}")
        if any_size and self._seems_to_use_the_size(shards, traits) and fails(_trial_of_size(shards, traits)):
            raise ValueError(f"{_ON_SIZE} {_OPTION}")
        if any_size and not has_mates and not traits.is_random and fails(_trial_of_size(shards, traits)):
            raise ValueError(f"{_ON_MATES} {_OPTION}")
        del self._pending[:1]
