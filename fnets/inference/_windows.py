"""Tagging long texts in windows, and putting the windows' tags together again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fnets._core import Ragged, is_ragged
from fnets.inputs import Input, Window, Words, window_ids
from fnets.tasks import Tag, Task

Run = Callable[[tuple[Any, ...]], Any]


def run_in_windows(run: Run, inputs: Mapping[str, Input], task: Task, encoded: tuple[Any, ...]) -> Any:
    """`run(encoded)`, in which a tagger gets each text that is too long for it as several."""
    words, *others = inputs.values()
    if others or not isinstance(words, Words) or not isinstance(task, Tag):
        return run(encoded)
    (ids,) = encoded
    windows = words._windows(ids)
    if windows is None:
        return run(encoded)
    divided = window_ids(ids, windows)
    try:
        scores = run((divided,))
    except ValueError as error:  # It counts windows. The whole texts most likely fail too, and are then counted.
        run(encoded)
        error.args = (f"Counting the windows into which long texts were divided: {error}",)
        raise
    rows = _kept_rows(windows, scores["tags"] if task.confidence else scores)
    return jax.tree.map(lambda x: Ragged.from_offsets(x.values[rows], ids.offsets[0]), scores, is_leaf=is_ragged)


def _kept_rows(windows: Sequence[Window], tags: Ragged) -> np.ndarray:
    """For each word, its row among those of all windows.

    Where two windows overlap, the second takes over near the middle, so that each word has context on both sides. It
    does so at a word to which both give one tag, if there is one, so that the tags stay valid in their scheme.
    """
    values = np.asarray(tags.values)
    offsets = np.asarray(tags.offsets[0])
    starts = offsets[:-1].copy()
    ends = offsets[1:].copy()
    for number, (earlier, later) in enumerate(itertools.pairwise(windows), 1):
        overlap = earlier.end - later.start
        if earlier.text != later.text or overlap <= 0:
            continue
        boundary = offsets[number]
        # The earlier window may itself have taken over inside this overlap.
        places = np.arange(max(starts[number - 1] - (boundary - overlap), 0), overlap)
        agreeing = places[values[boundary - overlap + places] == values[boundary + places]]
        if len(agreeing):
            places = agreeing
        place = places[np.abs(places - overlap // 2).argmin()]
        ends[number - 1] = boundary - overlap + place
        starts[number] = boundary + place
    return np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
