"""The task of giving each word a tag, and the schemes by which tags mark spans."""

import collections
import copy
import functools
import itertools
import json
import operator
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import Ragged, count_of, describe, is_array, is_ragged, offsets_of, show, show_all, widen
from fnets.data import IGNORED_TAG, Dataset, first_with_label, forms_of, label_counts, text_and_offsets
from fnets.inputs import Words
from fnets.metrics import OUTSIDE, PREFIXED, SUFFIXED, ParsedTag, parse_tag
from fnets.tasks._base import LabelTask
from fnets.tasks._finite import refuse_logits_not_finite
from fnets.tasks._report import Report, scores_of_counts

_FORBIDDEN = -1e9  # Finite, so that Viterbi's differences are never NaN.


class Span(NamedTuple):
    """Words that belong together. `text` is `whole_text[start:end]`, counted in characters."""

    type: str
    start: int
    end: int
    text: str


class ScoredSpan(NamedTuple):
    """A `Span`, and how sure the model is of its least certain word or boundary, from 0 to 1."""

    type: str
    start: int
    end: int
    text: str
    confidence: float


def _joined(a: ParsedTag, b: ParsedTag) -> bool:
    return a.kind == b.kind and a.role in "BI" and b.role in "IE"


def _same_kind(a: ParsedTag, b: ParsedTag) -> bool:
    return a.kind == b.kind


# Whether tag b may follow tag a.
_RULES: dict[str, Callable[[ParsedTag, ParsedTag], bool]] = {
    "IOB2": lambda a, b: b.role != "I" or _joined(a, b),
    "IOB1": lambda a, b: b.role != "B" or _same_kind(a, b),
    "IOE2": lambda a, b: a.role != "I" or _joined(a, b),
    "IOE1": lambda a, b: a.role != "E" or _same_kind(a, b),
    "IOBES": lambda a, b: (a.role not in "BI" and b.role not in "IE") or _joined(a, b),
    "prefixed": lambda a, b: True,
    "IO": lambda a, b: True,
    "words": lambda a, b: True,
}
_SCHEMES = tuple(_RULES)


@functools.lru_cache(maxsize=4096)
def _parse(name: str, scheme: str) -> ParsedTag:
    if scheme == "words":
        return ParsedTag("S", name)
    return ParsedTag("I", name) if scheme == "IO" and name != "O" else parse_tag(name)


def _candidates(counts: collections.Counter[str]) -> tuple[str, ...]:
    """The schemes that use tags like these, the commonest first. A few stray tags do not decide."""
    roles: collections.Counter[str] = collections.Counter()
    has_suffixes = any(name.endswith(("-B", "_B")) for name in counts)  # Or "SIZE_S" would be a span of one word.
    for name, count in counts.items():
        if PREFIXED.fullmatch(name) or (has_suffixes and SUFFIXED.fullmatch(name)):
            roles[parse_tag(name).role] += count
    if 2 * roles.total() <= counts.total() - counts["O"]:
        return ("IO",) if 2 * counts["O"] > counts.total() else ("words",)
    if 2 * roles["E"] > roles["B"]:
        return ("IOBES",) if 2 * roles["B"] > roles["E"] else ("IOE2", "IOE1")
    return ("IOB2", "IOB1") if roles["B"] else ("IOB1",)


def _scheme_of_names(names: Sequence[str]) -> str:
    """The scheme of tags whose sentences are not at hand. Where the names fit two, it forbids nothing."""
    found = _candidates(collections.Counter(names))
    return "prefixed" if len(found) > 1 else "IO" if found == ("words",) and "O" in names else found[0]


def _breaches(sentences: Iterable[Sequence[str]], scheme: str) -> list[int]:
    """The number of each sentence that breaks the scheme, once for each time that it does."""
    rule, verdicts, found = _RULES[scheme], {}, []
    for number, tags in enumerate(sentences):
        for pair in itertools.pairwise(["O", *(tag for tag in tags if tag != IGNORED_TAG), "O"]):
            if pair not in verdicts:
                verdicts[pair] = rule(_parse(pair[0], scheme), _parse(pair[1], scheme))
            if not verdicts[pair]:
                found.append(number)
    return found


def _allowed_moves(names: Sequence[str], scheme: str) -> np.ndarray:
    """bool `[tags + 2, tags]`, laid out as a CRF's weights are: first tags, last tags, and then moves."""
    rule, tags = _RULES[scheme], [_parse(name, scheme) for name in names]
    ends = [[rule(OUTSIDE, tag) for tag in tags], [rule(tag, OUTSIDE) for tag in tags]]
    return np.array([*ends, *([rule(a, b) for b in tags] for a in tags)])


def _spans_of(names: Sequence[str], scheme: str) -> Iterator[tuple[str, int, int]]:
    """The type, first word and last word of each span of a sentence."""
    first = 0
    for at, (tag, following) in enumerate(itertools.pairwise([*(_parse(name, scheme) for name in names), OUTSIDE])):
        if not _joined(tag, following):
            if tag.kind is not None:
                yield tag.kind, first, at
            first = at + 1


def _is_text(value: Any) -> bool:
    if isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return False
    return all(isinstance(word, str) for word in itertools.islice(value, 1))


def _character_offsets(text: str) -> list[tuple[int, int]]:
    """For each character of a text's NFC form, the letter with its marks that it comes from."""
    composed, starts = functools.partial(unicodedata.normalize, "NFC"), [0]
    for at in range(1, len(text)):
        before, own = text[starts[-1] : at], text[at]
        is_mark = unicodedata.combining(unicodedata.normalize("NFD", own)[0])
        if not is_mark and composed(before + own) == composed(before) + composed(own):
            starts.append(at)
    return [(start, end) for start, end in itertools.pairwise([*starts, len(text)]) for _ in composed(text[start:end])]


def _tagged_places(value: Any, tags: int) -> tuple[str, list[tuple[int, int]]]:
    """A text, and where each of its tags lies: on a word, or on a character. If the counts agree, so do the places."""
    text, places = text_and_offsets(value)
    if len(places) != tags and len(places := _character_offsets(text)) != tags:
        raise ValueError(
            f"The text {show(text)} has {count_of(tags, 'tag')}, which is not one for each word or for each character, "
            "so they have no places. Give the tagger Words or Characters as input, and texts that it reads whole."
        )
    return text, places


def _tagged_pieces(value: Any, tags: int) -> list[str]:
    text, places = _tagged_places(value, tags)
    return [text[start:end] for start, end in places]


def _has_ignored(data: Dataset) -> bool:
    return any(IGNORED_TAG in tags for tags in data.labels)


class Tag(LabelTask):
    """A tag for each word or frame. A module returns a Ragged of logits `[labels]`, or what `layers.CRF` makes of that.

    Args:
        scheme: how the tags mark spans, such as "IOB2". By default the loosest that their names allow.
        confidence: the scores are a dict of the `tags` and of each word's `probabilities` `[labels]`.
        partial: some training words have the tag -100, and count for nothing. With a CRF, that doubles the loss's cost.
    """

    name = "tag"
    input = Words
    methods = ("predict", "spans", "with_span_confidence")
    default_model = "tagger"
    per_token = True
    forms = ("per word",)

    def __init__(
        self, labels: Sequence[str], scheme: str | None = None, confidence: bool = False, partial: bool = False
    ) -> None:
        super().__init__(labels)
        self.partial = partial
        self.scheme, self.confidence = scheme or _scheme_of_names(self.labels), confidence
        if self.scheme not in _SCHEMES:
            raise ValueError(f"{show(scheme)} is not a tag scheme. Choose from {show_all(_SCHEMES)}.")

    @property
    def options(self) -> dict[str, Any]:
        return {"scheme": self.scheme} | ({"confidence": True} if self.confidence else {})

    def with_span_confidence(self) -> Self:
        """The task whose scores hold probabilities too."""
        task = copy.copy(self)
        task.confidence = True
        return task

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        labels = cls._labels_of(data)
        found = {name: _breaches(data.labels, name) for name in _candidates(label_counts(data))}
        scheme = min(found, key=lambda name: len(found[name]))
        if broken := found[scheme]:
            warnings.warn(
                f"The tags follow the scheme {scheme}, except in {count_of(len(set(broken)), 'sentence')}, first at "
                f"{data.origin(broken[0])}. Those are trained on as they are, but every prediction keeps to {scheme}.",
                stacklevel=4,
            )
        return cls(labels, scheme, partial=_has_ignored(data))

    def grown(self, data: Dataset) -> Self:
        task = super().grown(data)
        task.partial = _has_ignored(data)
        return task

    def _forgotten(self, names: set[str]) -> list[str]:
        """The tags of the types that no span has. "B-LOC" alone is enough to keep "I-LOC"."""
        kinds = {_parse(name, self.scheme).kind for name in names}
        return [label for label in self.labels if _parse(label, self.scheme).kind not in kinds]

    def _on_unknown_labels(self, data: Dataset, unknown: set[str], training: bool) -> None:
        if training:
            return super()._on_unknown_labels(data, unknown, training)
        counts = label_counts(data)
        return warnings.warn(
            f"The training data never had {show_all(sorted(unknown), 5)}, the tag of "
            f"{count_of(sum(counts[tag] for tag in unknown), 'word')} here, first in the sentence at "
            f"{first_with_label(data, unknown)[1]}. Each counts as a miss.",
            stacklevel=4,
        )

    def targets(self, data: Dataset) -> Ragged:
        """The number of each word's tag, or -1 if it is ignored."""
        if not self.partial and IGNORED_TAG not in self._numbers and _has_ignored(data):
            raise ValueError(
                f"The sentence at {first_with_label(data, [IGNORED_TAG])[1]} has the tag {IGNORED_TAG}. To ignore such "
                "words, give the task as Tag(labels, partial=True)."
            )
        numbers = self._numbers | ({IGNORED_TAG: -1} if self.partial else {})
        values = np.fromiter((numbers[tag] for tags in data.labels for tag in tags), np.int32)
        return Ragged.from_offsets(values, offsets_of(np.fromiter(map(len, data.labels), np.int32)))

    def strata(self, targets: Ragged) -> np.ndarray:
        """Each sentence's rarest tag, by rank."""
        offsets = targets.offsets[0]
        tags = np.asarray(targets.values)[: offsets[-1]] % (len(self.labels) + 1)
        ranks = np.argsort(np.argsort(np.bincount(tags), kind="stable"))[tags]
        strata = np.full(len(targets), len(self.labels))
        np.minimum.at(strata, np.repeat(np.arange(len(targets)), np.diff(offsets)), ranks)
        return strata

    def check_outputs(self, outputs: Any, examples: int) -> None:
        tags = len(self.labels)
        logits, w = outputs if isinstance(outputs, tuple) and len(outputs) == 2 else (outputs, None)
        suits = is_ragged(logits) and (logits.levels, logits.row_shape) == (1, (tags,))
        if not suits or not (w is None or (is_array(w) and w.shape == (tags + 2, tags))):
            found = f"{logits.levels} level(s) of {list(logits.row_shape)}" if is_ragged(logits) else describe(logits)
            raise ValueError(
                f"These examples have a tag for each word, so the model must return a Ragged of one level with "
                f"{tags} logits for each word, or what layers.CRF makes of that, but returned {found}. Use the model "
                "Tagger, or pool each word's ids with ops.sequence_pool and end with Dense(self.classes)."
            )

    def loss(self, outputs: Any, targets: Ragged) -> jax.Array | Ragged:
        if not self.partial:
            return self._whole_loss(outputs, targets)
        tags = targets.map(lambda tag: jnp.maximum(tag, 0))
        loss: Any = self._whole_loss(outputs, tags)
        if is_ragged(outputs):
            return cast(Ragged, loss.map(lambda x, tag: jnp.where(tag < 0, 0, x), targets))

        def agreeing(logits: jax.Array, tag: jax.Array) -> jax.Array:
            is_open = (tag[:, None] < 0) | (tag[:, None] == np.arange(len(self.labels), dtype=np.int32)[None])
            return jnp.where(is_open, logits, _FORBIDDEN)

        # What remains is the log of the share of all paths that agree with the tags that are given.
        return cast(
            jax.Array, loss - self._whole_loss((outputs[0].map(widen).map(agreeing, targets), outputs[1]), tags)
        )

    def _whole_loss(self, outputs: Any, targets: Ragged) -> jax.Array | Ragged:
        weights = self._weights
        if is_ragged(outputs):
            loss = ops.cross_entropy(outputs, targets)
            return loss if weights is None else loss.map(lambda x, tag: x * jnp.asarray(weights, x.dtype)[tag], targets)
        if weights is not None:
            raise ValueError("class_weights cannot apply to a CRF, whose loss is for whole sentences. Leave it out.")
        return ops.linear_chain_crf(outputs[0], targets, outputs[1])

    def training_metrics(self, outputs: Any, targets: Ragged) -> dict[str, Any]:
        is_right = self._best(outputs) == targets
        if not self.partial:
            return {"accuracy": is_right}
        hits, words = (
            ops.sequence_pool(x.map(lambda flag: flag.astype(jnp.float32)), "sum") for x in (is_right, targets >= 0)
        )
        return {"accuracy": jnp.asarray(hits) / jnp.maximum(jnp.asarray(words), 1)}

    def _as_crf(self, outputs: Any) -> tuple[Ragged, jax.Array | None]:
        """The logits, and the scores of the moves, in which the scheme's rules are kept, unless all are equal."""
        allowed = _allowed_moves(self.labels, self.scheme)
        if is_ragged(outputs) and allowed.all():
            return outputs, None
        logits, w = (outputs, np.zeros(allowed.shape, np.float32)) if is_ragged(outputs) else outputs
        return logits, jnp.where(allowed, widen(w), _FORBIDDEN)

    def _best(self, outputs: Any) -> Ragged:
        logits, w = self._as_crf(outputs)
        return logits.map(lambda x: x.argmax(1).astype(jnp.int32)) if w is None else ops.crf_decoding(logits, w)

    def finish(self, outputs: Any, temperature: jax.Array) -> Ragged | dict[str, Ragged]:
        logits, w = self._as_crf(outputs)
        refuse_logits_not_finite(logits, w)
        tags = self._best(outputs)
        if not self.confidence:
            return tags
        logits = logits.map(widen)
        return {
            "tags": tags,
            "probabilities": logits.map(jax.nn.softmax) if w is None else ops.crf_marginals(logits, w),
        }

    def decode(self, scores: Any) -> list[list[str]]:
        tags = scores["tags"] if self.confidence else scores
        return [[self.labels[number] for number in numbers] for numbers in tags.to_list()]

    def _scored_spans(self, texts: Sequence[Any], scores: dict[str, Ragged]) -> list[list[ScoredSpan]]:
        """A span is no likelier than any of its words' tags, nor than that its neighbours stay out of it."""
        parsed = [_parse(name, self.scheme) for name in self.labels]
        joins = np.array([[_joined(a, b) for b in parsed] for a in parsed])
        probabilities, found = np.asarray(scores["probabilities"].values), []
        for text, names, start in zip(texts, self.decode(scores), scores["probabilities"].offsets[0], strict=False):
            tags, own = [self._numbers[name] for name in names], probabilities[start : start + len(names)]
            spans = []
            for span, (_, first, last) in zip(self.spans(text, names), _spans_of(names, self.scheme), strict=True):
                before, after = own[:first][-1:, joins[:, tags[first]]], own[last + 1 :][:1, joins[tags[last]]]
                least = min(
                    own[range(first, last + 1), tags[first : last + 1]].min(), 1 - before.sum(), 1 - after.sum()
                )
                spans.append(ScoredSpan(*span, float(np.clip(least, 0, 1))))
            found.append(spans)
        return found

    @property
    def _are_numbers(self) -> bool:
        """Tags that are numbers do not say which words are outside any span, or where a span ends."""
        return all(name.lstrip("-").isdigit() for name in self.labels)

    def spans(self, text: Any, tags: Sequence[str]) -> list[Span]:
        """A list of words counts as one text, with a space between each two. Other spans count their frames or ids."""
        if not _is_text(text):
            return [Span(kind, first, last + 1, "") for kind, first, last in _spans_of(tags, self.scheme)]
        if self._are_numbers:
            raise ValueError(
                "This model's tags are numbers, which do not say where a span lies. Call predict for the tags, or "
                "train with their names, given as label_names= (--label-names)."
            )
        text, places = _tagged_places(text, len(tags))
        bounds = ((kind, places[first][0], places[last][1]) for kind, first, last in _spans_of(tags, self.scheme))
        return [Span(kind, start, end, text[start:end]) for kind, start, end in bounds]

    def report(self, scores: Any, data: Dataset) -> Report:
        correct, predicted, expected = (collections.Counter[str]() for _ in range(3))
        right = words = 0
        for ours, theirs in zip(self.decode(scores), data.labels, strict=True):
            kept = [tag != IGNORED_TAG for tag in theirs]
            ours, theirs = (list(itertools.compress(tags, kept)) for tags in (ours, theirs))
            found, wanted = (set(_spans_of(tags, self.scheme)) for tags in (ours, theirs))
            for counts, spans in ((correct, found & wanted), (predicted, found), (expected, wanted)):
                counts.update(kind for kind, _, _ in spans)
            right, words = right + sum(map(operator.eq, ours, theirs)), words + len(theirs)
        if self._are_numbers and "vectors" not in forms_of(data):
            return Report(len(data), right / max(words, 1))
        return Report(
            len(data),
            right / max(words, 1),
            *scores_of_counts(correct.total(), predicted.total(), expected.total())[:3],
            by_label={k: scores_of_counts(correct[k], predicted[k], expected[k]) for k in sorted(predicted | expected)},
        )

    def merit(self, report: Report) -> list[float]:
        return [report.accuracy or 0.0, 0.0] if report.f1 is None else super().merit(report)

    def records(self, values: Sequence[Any], scores: Any) -> list[dict[str, Any]]:
        """`spans` is None for texts whose tags are numbers."""
        decoded = self.decode(scores)
        spans: Sequence[Any]
        if self._are_numbers and any(map(_is_text, values)):
            spans = [None] * len(values)
        elif self.confidence:
            spans = self._scored_spans(values, scores)
        else:
            spans = list(map(self.spans, values, decoded))
        records = []
        for value, tags, own in zip(values, decoded, spans, strict=True):
            record: dict[str, Any] = {}
            if isinstance(value, str):
                record["text"] = str(value)
            if _is_text(value):
                record["words"] = _tagged_pieces(value, len(tags))
            record["tags"] = tags
            record["spans"] = None if own is None else [span._asdict() for span in own]
            records.append(record)
        return records

    def fields(self, record: dict[str, Any]) -> list[str]:
        if "words" not in record:
            return record["tags"]
        return [f"{word}/{tag}" for word, tag in zip(record["words"], record["tags"], strict=True)]

    def headings(self) -> list[str]:
        return ["tags", "spans"]

    def cells(self, record: dict[str, Any]) -> list[str]:
        return [" ".join(record["tags"]), json.dumps(record["spans"], ensure_ascii=False)]
