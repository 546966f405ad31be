"""The task of giving each word a tag."""

import collections
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._inference import _schemes
from fnets._inference._report import Report, scores_of_counts
from fnets._inference._tasks import Task
from fnets._inputs import describe, is_array
from fnets._messages import count_of, show, show_all
from fnets._ragged import Ragged, is_ragged
from fnets._shapes import offsets_of, widen
from fnets.data import Dataset, word_offsets
from fnets.metrics import ChunkF1

_FORBIDDEN = -1e9  # Finite, so that Viterbi's differences are never NaN.


class Span(NamedTuple):
    """Words that belong together. `text` is `whole_text[start:end]`, counted in characters."""

    type: str
    start: int
    end: int
    text: str


def words_of(text: Any) -> Any:
    return [text[start:end] for start, end in word_offsets(text)] if isinstance(text, str) else text


def _ragged(sentences: Sequence[Sequence[str]], numbers: dict[str, int]) -> Ragged:
    values = np.fromiter((numbers[tag] for tags in sentences for tag in tags), np.int32)
    return Ragged.from_offsets(values, offsets_of(np.fromiter(map(len, sentences), np.int32)))


class Tagging(Task):
    """A module returns a Ragged of logits for each word, or those and the transitions of a CRF. Scores are tags."""

    name = "tag"

    def __init__(self, labels: Sequence[str], scheme: str | None = None) -> None:
        super().__init__(labels)
        self.scheme = scheme or _schemes.scheme_of_names(labels)
        if self.scheme not in _schemes.SCHEMES:
            raise ValueError(f"{show(scheme)} is not a tag scheme. Choose from {show_all(_schemes.SCHEMES)}.")

    @property
    def options(self) -> dict[str, Any]:
        return {"scheme": self.scheme}

    @classmethod
    def count_labels(cls, data: Dataset) -> collections.Counter[str]:
        return collections.Counter(itertools.chain.from_iterable(data.labels))

    @classmethod
    def learn(cls, data: Dataset) -> "Tagging":
        labels = super().learn(data).labels
        found = {name: _schemes.breaches(data.labels, name) for name in _schemes.candidates(cls.count_labels(data))}
        scheme = min(found, key=lambda name: len(found[name]))
        if broken := found[scheme]:
            warnings.warn(
                f"The tags follow the scheme {scheme}, except in {count_of(len(set(broken)), 'sentence')}, first at "
                f"{data.origin(broken[0])}. Those are trained on as they are, but every prediction keeps to {scheme}.",
                stacklevel=4,
            )
        return cls(labels, scheme)

    def inputs(self, texts: Iterable[Any]) -> Iterable[Any]:
        return map(words_of, texts)

    def _strangers(self, data: Dataset) -> list[tuple[int, str]]:
        return [(n, tag) for n, tags in enumerate(data.labels) for tag in tags if tag not in self._numbers]

    def targets(self, data: Dataset) -> Ragged:
        for example, tag in self._strangers(data):
            self.number(tag, data, example)
        return _ragged(data.labels, self._numbers)

    def expected(self, data: Dataset) -> None:
        """The report reads the tags' names, as some may have no number."""
        if strangers := self._strangers(data):
            warnings.warn(
                f"The training data never had {show_all(sorted({tag for _, tag in strangers}), 5)}, the tag of "
                f"{count_of(len(strangers), 'word')} here, first in the sentence at {data.origin(strangers[0][0])}. "
                "Each counts as a miss.",
                stacklevel=4,
            )

    def strata(self, targets: Ragged) -> np.ndarray:
        """Each sentence's rarest tag, by rank."""
        offsets = targets.offsets[0]
        tags = np.asarray(targets.values)[: offsets[-1]]
        ranks = np.argsort(np.argsort(np.bincount(tags), kind="stable"))[tags]
        strata = np.full(len(targets), len(self.labels))
        np.minimum.at(strata, np.repeat(np.arange(len(targets)), np.diff(offsets)), ranks)
        return strata

    def check(self, outputs: Any, examples: int) -> None:
        tags = len(self.labels)
        logits, w = outputs if isinstance(outputs, tuple) and len(outputs) == 2 else (outputs, None)
        suits = is_ragged(logits) and (logits.levels, len(logits), logits.row_shape) == (1, examples, (tags,))
        if not suits or not (w is None or (is_array(w) and w.shape == (tags + 2, tags))):
            found = f"{logits.levels} level(s) of {list(logits.row_shape)}" if is_ragged(logits) else describe(logits)
            raise ValueError(
                f"These examples have a tag for each word, so the model must return a Ragged of one level with "
                f"{tags} logits for each word, or what layers.CRF makes of that, but returned {found}. Use the model "
                "Tagger, or pool each word's ids with ops.sequence_pool and end with Dense(self.classes)."
            )

    def loss(self, outputs: Any, targets: Ragged, weights: np.ndarray | None) -> Any:
        if is_ragged(outputs):
            loss = ops.cross_entropy(outputs, targets)
            return loss if weights is None else loss.map(lambda x, tag: x * jnp.asarray(weights, x.dtype)[tag], targets)
        if weights is not None:
            raise ValueError("class_weights cannot apply to a CRF, whose loss is for whole sentences. Leave it out.")
        return ops.linear_chain_crf(outputs[0], targets, outputs[1])

    def hits(self, outputs: Any, targets: Ragged) -> Ragged:
        return self.finish(outputs, jnp.float32(1)).map(jnp.equal, targets)

    def finish(self, outputs: Any, temperature: jax.Array) -> Ragged:
        allowed = _schemes.allowed_moves(self.labels, self.scheme)
        if is_ragged(outputs) and allowed.all():
            return outputs.map(lambda logits: logits.argmax(1).astype(jnp.int32))
        logits, w = (outputs, np.zeros(allowed.shape, np.float32)) if is_ragged(outputs) else outputs
        return ops.crf_decoding(logits, jnp.where(allowed, widen(w), _FORBIDDEN))

    def no_scores(self) -> Ragged:
        return _ragged([], {})

    def decode(self, scores: Ragged) -> list[list[str]]:
        return [[self.labels[number] for number in tags] for tags in scores.to_list()]

    def spans(self, text: Any, tags: Sequence[str]) -> list[Span]:
        """A list of words counts as one text, with a space between each two."""
        if isinstance(text, str):
            places = word_offsets(text)
        else:
            words = list(map(str, text))
            starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
            text, places = " ".join(words), [(start, after - 1) for start, after in itertools.pairwise(starts)]
        bounds = (
            (kind, places[first][0], places[last][1]) for kind, first, last in _schemes.spans_of(tags, self.scheme)
        )
        return [Span(kind, start, end, text[start:end]) for kind, start, end in bounds]

    def report(self, scores: Ragged, targets: Any, data: Dataset) -> Report:
        names = list(dict.fromkeys([*self.labels, *self.count_labels(data)]))
        expected = _ragged(data.labels, {name: number for number, name in enumerate(names)})
        tags = (_schemes.parse(name, self.scheme) for name in names)
        metric = ChunkF1.from_tags(["O" if kind is None else f"{role}-{kind}" for role, kind in tags])
        for start in range(0, len(data), 1024):  # The metric's working memory is words times types.
            metric.update(scores[start : start + 1024], expected[start : start + 1024])
        words = int(expected.offsets[0][-1])
        right = np.count_nonzero(np.asarray(scores.values)[:words] == np.asarray(expected.values)[:words])
        counts = {kind: (n.correct, n.predicted, n.expected) for kind, n in metric.by_type().items() if any(n)}
        total = metric.read()
        return Report(
            len(data),
            float(right / max(words, 1)),
            total.precision,
            total.recall,
            total.f1,
            by_label={kind: scores_of_counts(*row) for kind, row in counts.items()},
        )
