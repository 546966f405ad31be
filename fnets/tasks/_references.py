"""Scoring generated or transcribed texts against the targets, of which a source may have several."""

from collections.abc import Callable

import numpy as np

from fnets._core import plain_json
from fnets._examples import Dataset, input_digests
from fnets.metrics import BLEU, ChrF, EditDistance
from fnets.runtime import is_mostly_unspaced
from fnets.tasks._report import MISTAKES_KEPT, Mistake, Report


def _segments(data: Dataset) -> list[tuple[int, list[str]]]:
    """The examples to score, each with its references. Examples with one source and different targets count once."""
    by_source: dict[bytes, list[int]] = {}
    for example, digest in enumerate(input_digests(data)):
        by_source.setdefault(digest, []).append(example)
    targets = list(data.labels)
    segments = []
    for examples in by_source.values():
        references = list(dict.fromkeys(targets[example] for example in examples))
        scored = examples if len(references) == 1 else examples[:1]
        segments += [(example, references) for example in scored]
    return sorted(segments)


def _characters(text: str) -> list[str]:
    return list("".join(text.split()))


def sequence_report(answers: list[str], data: Dataset) -> Report:
    """Edits count against the nearest reference, in words or, for a script without spaces, in characters."""
    segments = _segments(data)
    examples = [example for example, _ in segments]
    references = [own for _, own in segments]
    predicted = [answers[example] for example in examples]
    split: Callable[[str], list[str]] = _characters if is_mostly_unspaced(data.labels) else str.split
    counts = np.zeros((len(segments), 2), np.int64)
    nearest = []
    for row, answer, own in zip(counts, predicted, references, strict=True):
        edits = EditDistance().count([split(answer)] * len(own), list(map(split, own)))
        best = int(edits[:, 0].argmin())
        row[:] = edits[best]
        nearest.append(own[best])
    errors = counts[:, 0]
    worst_first = np.argsort(-errors, kind="stable")
    kept = min(MISTAKES_KEPT, np.count_nonzero(errors))
    mistakes = [
        Mistake(data.texts[examples[n]], nearest[n], predicted[n], None, data.origin(examples[n]))
        for n in worst_first[:kept].tolist()
    ]
    metrics = {
        "error_rate": EditDistance().add(counts).read(),
        "bleu": BLEU().update(predicted, references).read(),
        "chrf": ChrF().update(predicted, references).read(),
    }
    return Report(
        len(segments),
        accuracy=float(np.mean(errors == 0)),
        mistakes=mistakes,
        other_metrics=plain_json(metrics),
    )
