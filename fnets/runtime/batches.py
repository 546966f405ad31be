"""Measuring, cutting and joining batches on the host. A batch has arrays and Raggeds that share their first axis."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.runtime.ragged import HostRagged, container_like, is_ragged, offsets_of


def check_nesting(name: str, x: Any, levels: int) -> None:
    """Refuse an input of a program unless it has so many levels. An array has none."""
    given = x.levels if is_ragged(x) else 0
    if given != levels:
        raise ValueError(
            f"The input '{name}' takes {levels} level(s) of nesting, but got {given}. Give it in the form that the "
            "model was trained on."
        )


def starts_by_level(x: HostRagged) -> list[np.ndarray]:
    """For each level, where each example's entries begin, and where the last example's end."""
    return list(itertools.accumulate(x.offsets, lambda outer, inner: inner[outer]))


def example_sizes(members: Sequence[Any]) -> np.ndarray:
    """`[examples]`: each example's greatest number of tokens, or of inner sequences, in any one Ragged."""
    sizes = np.zeros(len(members[0]), np.int32)
    for x in filter(is_ragged, members):
        for starts in starts_by_level(x):
            sizes = np.maximum(sizes, starts[1:] - starts[:-1])
    return sizes


def running_totals(sizes: np.ndarray) -> np.ndarray:
    """int64 `[examples + 1]`, from 0. `offsets_of` counts in int32, which a whole call may exceed."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def cut_into_chunks(ends: np.ndarray, tokens: int, slots: int) -> list[range]:
    """Runs of up to `slots` examples with up to so many `tokens` in all. A larger example is a run by itself.

    `ends` holds the `running_totals` of the examples' sizes.
    """
    chunks = []
    start = 0
    while start < len(ends) - 1:
        fitting = int(ends.searchsorted(ends[start] + tokens, side="right")) - 1
        stop = min(max(fitting, start + 1), start + slots)
        chunks.append(range(start, stop))
        start = stop
    return chunks


def slice_sequences(x: HostRagged, which: range) -> tuple[np.ndarray, list[np.ndarray]]:
    """The values and offsets of these neighbouring sequences, without padding."""
    start = which.start
    stop = which.stop
    levels = []
    for offsets in x.offsets:
        own = offsets[start : stop + 1]
        start = int(own[0])
        stop = int(own[-1])
        if start:
            own = own - start
        levels.append(own)
    return np.asarray(x.values[start:stop]), levels


def slice_examples(x: Any, which: range) -> Any:
    """The examples in this range, of an array or a Ragged."""
    if not is_ragged(x):
        return x[which.start : which.stop]
    values, levels = slice_sequences(x, which)
    return HostRagged.from_offsets(values, *levels)


def join_examples(parts: Sequence[Any], counts: Sequence[int]) -> Any:
    """The first `counts[i]` examples of each array, or of each Ragged, end to end."""
    if not is_ragged(parts[0]):
        return np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
    sliced = [slice_sequences(part, range(count)) for part, count in zip(parts, counts, strict=True)]
    values, levels = zip(*sliced, strict=True)
    offsets = []
    for level in zip(*levels, strict=True):
        lengths = np.concatenate([own[1:] - own[:-1] for own in level])
        offsets.append(offsets_of(lengths))
    return HostRagged.from_offsets(np.concatenate(values), *offsets)


def join_scores(parts: Sequence[Any], counts: Sequence[int]) -> Any:
    """`join_examples` of each array and Ragged in parts that have the same dicts, lists and tuples."""
    first = parts[0]
    if isinstance(first, dict):
        return {name: join_scores([part[name] for part in parts], counts) for name in first}
    if not isinstance(first, list | tuple):
        return join_examples(parts, counts)
    return container_like(first, [join_scores(own, counts) for own in zip(*parts, strict=True)])
