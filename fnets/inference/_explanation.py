"""Which words drove a prediction, found by leaving each out. It needs no gradients, so it serves artifacts too."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from fnets._views import BLUE, ORANGE, block, highlighted, shade, tag
from fnets.runtime import IS_CUT, NotFinite, collecting_marks, show, warn_the_caller, word_offsets
from fnets.tasks import Classify

_MOST_PIECES = 256  # A longer text is left out a few words at a time, so the cost stays linear in its length.


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `Model.explain` returns. A notebook shows it as the text in colours.

    Attributes:
        spans: the character offsets of each word. A text of more than 256 words has 256 spans of neighbouring words.
        weights: how far the log-odds of `label` fall without that span. A negative weight speaks against the label.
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
        for_it = tag("span", "for", style=shade(BLUE, 1))
        against = tag("span", "against", style=shade(ORANGE, 1))
        key = tag("small", "Words that speak ", for_it, " and ", against, " this label:")
        return block(f"{self.label} ({self.probability:.0%})", key, highlighted(self.text, self.spans, self.weights))


def _scores(score: Callable[[list[str]], np.ndarray], text: str, spans: list[tuple[int, int]]) -> np.ndarray:
    """The scores of the text, and of the text without each span. It warns only if the whole text is cut."""
    with collecting_marks() as marks:
        try:
            scores = score([text, *(f"{text[:start]} {text[end:]}" for start, end in spans)])
        except NotFinite as error:
            name = f"the text {show(text)}"
            if error.example:
                start, end = spans[error.example - 1]
                name += f" without {show(text[start:end])}"
            raise NotFinite(0, name) from None
    if any(found.name == IS_CUT and 0 in found.examples for found in marks):
        warn_the_caller("The text has more tokens than the encoder reads at once, so only a part of it is explained.")
    return scores.astype(np.float64)


def explain(score: Callable[[list[str]], np.ndarray], task: Classify, text: str, label: str | None) -> Explanation:
    """`score` gives the probabilities `[texts, labels]` of some texts. Without `label`, the likeliest is explained."""
    labels = list(task.labels)
    if label is not None and label not in labels:
        raise ValueError(f"{label!r} is not one of the model's labels. Choose from model.labels, or leave it out.")
    words = word_offsets(text)
    cuts = np.linspace(0, len(words), min(len(words), _MOST_PIECES) + 1).astype(int).tolist()
    spans = [(words[first][0], words[last - 1][1]) for first, last in itertools.pairwise(cuts)]
    scores = _scores(score, text, spans)
    if label is None:
        column = int(scores[0].argmax())
    else:
        column = labels.index(label)
    log_odds = np.log(scores[:, column] + 1e-37) - np.log(task.complement(scores, column) + 1e-37)
    weights = log_odds[0] - log_odds[1:]
    return Explanation(text, labels[column], float(scores[0, column]), spans, weights.tolist())
