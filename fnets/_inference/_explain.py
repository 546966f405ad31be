"""Which words drove a prediction, found by leaving each out. It needs no gradients, so it serves artifacts too."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from fnets._markup import BLUE, ORANGE, Markup, block, shade, tag
from fnets.data import word_offsets

_MOST_PIECES = 256  # A longer text is left out a few words at a time, so the cost stays linear in its length.


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `Model.explain` returns. A notebook shows it as the text in colours.

    Attributes:
        spans: the character offsets of each word.
        weights: how far the log-odds of `label` fall without that word. A negative weight speaks against the label.
    """

    text: str
    label: str
    probability: float
    spans: list[tuple[int, int]]
    weights: list[float]

    def __repr__(self) -> str:
        strongest = sorted(zip(self.weights, self.spans, strict=True), key=lambda pair: -abs(pair[0]))[:5]
        words = "".join(f", {self.text[start:end]!r} {weight:+.2f}" for weight, (start, end) in strongest)
        return f"Explanation({self.label!r} {self.probability:.0%}{words})"

    def _repr_html_(self) -> str:
        parts, done, scale = [], 0, max(map(abs, self.weights), default=0) or 1
        for (start, end), weight in zip(self.spans, self.weights, strict=True):
            style = "border-radius:3px;padding:1px;" + shade(BLUE if weight > 0 else ORANGE, abs(weight) / scale)
            parts += [self.text[done:start], tag("span", self.text[start:end], style=style, title=f"{weight:+.2f}")]
            done = end
        # Each line takes its own direction, or a Latin word in an Arabic line would be torn apart.
        lines = (tag("div", *line, dir="auto", style="text-align:left") for line in _lines([*parts, self.text[done:]]))
        colours = (tag("span", word, style=shade(ink, 1)) for word, ink in (("for", BLUE), ("against", ORANGE)))
        key = tag("small", "Words that speak ", next(colours), " and ", next(colours), " this label:")
        text = tag("div", *lines, style="white-space:pre-wrap;line-height:1.7;margin:0 0 1em 0")
        return block(f"{self.label} ({self.probability:.0%})", key, text)


def _lines(parts: list[str]) -> list[list[str]]:
    lines: list[list[str]] = [[]]
    for part in parts:
        first, *rest = [part] if isinstance(part, Markup) else part.split("\n")
        lines[-1].append(first)
        lines += ([text] for text in rest)
    return [line if any(line) else [" "] for line in lines]


def explain(
    score: Callable[[list[str]], np.ndarray], labels: list[str], text: str, label: str | None, exclusive: bool
) -> Explanation:
    if label is not None and label not in labels:
        raise ValueError(f"{label!r} is not one of the model's labels. Choose from model.labels, or leave it out.")
    words = word_offsets(text)
    cuts = np.linspace(0, len(words), min(len(words), _MOST_PIECES) + 1).astype(int).tolist()
    spans = [(words[first][0], words[last - 1][1]) for first, last in itertools.pairwise(cuts)]
    scores = score([text, *(f"{text[:start]} {text[end:]}" for start, end in spans)]).astype(np.float64)
    column = int(scores[0].argmax()) if label is None else labels.index(label)
    others = np.delete(scores, column, 1).sum(1) if exclusive else np.maximum(1 - scores[:, column], 1e-8)
    odds = np.log(scores[:, column] + 1e-37) - np.log(others + 1e-37)
    return Explanation(text, labels[column], float(scores[0, column]), spans, (odds[0] - odds[1:]).tolist())
