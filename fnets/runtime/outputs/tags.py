"""From the number of each word's tag to its name, and to the spans that the tags mark in a text."""

import functools
import itertools
import json
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime.messages import count_of, show, show_all
from fnets.runtime.outputs.base import LabelOutput
from fnets.runtime.ragged import Ragged
from fnets.runtime.tag_schemes import SCHEMES, continues_span, parse_in_scheme, scheme_of_names, spans_of_tags
from fnets.runtime.words import text_and_offsets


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


def _is_text(value: Any) -> bool:
    if isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return False
    return all(isinstance(word, str) for word in itertools.islice(value, 1))


def _character_offsets(text: str) -> list[tuple[int, int]]:
    """For each character of a text's NFC form, the letter with its marks that it comes from."""
    composed = functools.partial(unicodedata.normalize, "NFC")
    starts = [0]
    for at in range(1, len(text)):
        before = text[starts[-1] : at]
        own = text[at]
        is_mark = unicodedata.combining(unicodedata.normalize("NFD", own)[0])
        if not is_mark and composed(before + own) == composed(before) + composed(own):
            starts.append(at)
    offsets = []
    for start, end in itertools.pairwise([*starts, len(text)]):
        offsets += [(start, end)] * len(composed(text[start:end]))
    return offsets


def _tagged_places(value: Any, tags: int) -> tuple[str, list[tuple[int, int]]]:
    """A text, and where each of its tags lies: on a word, or on a character. If the counts agree, so do the places."""
    text, places = text_and_offsets(value)
    if len(places) != tags:
        places = _character_offsets(text)
    if len(places) != tags:
        raise ValueError(
            f"The text {show(text)} has {count_of(tags, 'tag')}, which is not one for each word or for each character, "
            "so they have no places. Give the tagger Words or Characters as input, and texts that it reads whole."
        )
    return text, places


def _tagged_pieces(value: Any, tags: int) -> list[str]:
    text, places = _tagged_places(value, tags)
    return [text[start:end] for start, end in places]


class TagOutput(LabelOutput):
    """A tag for each word or frame, from a Ragged of their numbers. `fnets.tasks.Tag` has the arguments."""

    name = "tag"
    label_form = "per word"
    methods = ("predict", "spans", "with_span_confidence")
    per_token = True

    def __init__(self, labels: Sequence[str], scheme: str | None = None, confidence: bool = False) -> None:
        super().__init__(labels)
        self.scheme = scheme or scheme_of_names(self.labels)
        self.confidence = confidence
        if self.scheme not in SCHEMES:
            raise ValueError(f"{show(scheme)} is not a tag scheme. Choose from {show_all(SCHEMES)}.")

    @property
    def options(self) -> dict[str, Any]:
        if self.confidence:
            return {"scheme": self.scheme, "confidence": True}
        return {"scheme": self.scheme}

    def decode(self, scores: Any) -> list[list[str]]:
        tags = scores["tags"] if self.confidence else scores
        return [[self.labels[number] for number in numbers] for numbers in tags.to_list()]

    def scored_spans(self, texts: Sequence[Any], scores: dict[str, Ragged]) -> list[list[ScoredSpan]]:
        """A span is no likelier than any of its words' tags, nor than that its neighbours stay out of it."""
        parsed = [parse_in_scheme(name, self.scheme) for name in self.labels]
        joins = np.array([[continues_span(a, b) for b in parsed] for a in parsed])
        probabilities = np.asarray(scores["probabilities"].values)
        found = []
        for text, names, start in zip(texts, self.decode(scores), scores["probabilities"].offsets[0], strict=False):
            tags = [self.label_numbers[name] for name in names]
            own = probabilities[start : start + len(names)]
            spans = []
            for span, (_, first, last) in zip(self.spans(text, names), spans_of_tags(names, self.scheme), strict=True):
                before = own[:first][-1:, joins[:, tags[first]]]
                after = own[last + 1 :][:1, joins[tags[last]]]
                inside = own[range(first, last + 1), tags[first : last + 1]]
                least = min(inside.min(), 1 - before.sum(), 1 - after.sum())
                spans.append(ScoredSpan(*span, float(np.clip(least, 0, 1))))
            found.append(spans)
        return found

    @property
    def _are_numbers(self) -> bool:
        """Tags that are numbers do not say which words are outside any span, or where a span ends."""
        return all(name.lstrip("-").isdigit() for name in self.labels)

    def spans(self, text: Any, tags: Sequence[str]) -> list[Span]:
        """The spans that these tags mark in a text, with their offsets in characters.

        A list of words counts as one text, with a space between each two. Spans of frames or ids count those.
        """
        if not _is_text(text):
            return [Span(kind, first, last + 1, "") for kind, first, last in spans_of_tags(tags, self.scheme)]
        if self._are_numbers:
            raise ValueError(
                "This model's tags are numbers, which do not say where a span lies. Call predict for the tags, or "
                "train with their names, given as label_names= (--label-names)."
            )
        text, places = _tagged_places(text, len(tags))
        bounds = ((kind, places[first][0], places[last][1]) for kind, first, last in spans_of_tags(tags, self.scheme))
        return [Span(kind, start, end, text[start:end]) for kind, start, end in bounds]

    def records(self, values: Sequence[Any], scores: Any) -> list[dict[str, Any]]:
        """`spans` is None for texts whose tags are numbers."""
        decoded = self.decode(scores)
        spans: Sequence[Any]
        if self._are_numbers and any(map(_is_text, values)):
            spans = [None] * len(values)
        elif self.confidence:
            spans = self.scored_spans(values, scores)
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
