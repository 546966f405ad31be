"""Tagging long texts in windows, and putting the windows' tags together again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.inputs import Input, Window, Words, window_ids
from fnets.runtime.outputs import Output, TagOutput
from fnets.runtime.ragged import Ragged, map_scores

Run = Callable[[tuple[Any, ...]], Any]


def run_in_windows(run: Run, inputs: Mapping[str, Input], output: Output, encoded: tuple[Any, ...]) -> Any:
    """`run(encoded)`, but a text that is too long for a tagger runs as several windows."""
    words, *others = inputs.values()
    if others or not isinstance(words, Words) or not isinstance(output, TagOutput):
        return run(encoded)
    (ids,) = encoded
    windows = words.windows(ids)
    if windows is None:
        return run(encoded)
    divided = window_ids(ids, windows)
    try:
        scores = run((divided,))
    except ValueError as error:
        run(encoded)  # The error numbers windows. This most likely fails too, with an error that numbers the texts.
        error.args = (f"Counting the windows into which long texts were divided: {error}",)
        raise
    tags = scores["tags"] if output.confidence else scores
    rows = _kept_rows(windows, tags)
    return map_scores(lambda x: Ragged.from_offsets(x.values[rows], ids.offsets[0]), scores)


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
