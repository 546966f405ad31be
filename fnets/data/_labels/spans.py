"""Spans by their offsets in characters, as doccano, Label Studio, Prodigy, spaCy and `fnets predict` write them."""

import bisect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fnets._tables import SomeSpans
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import (
    IGNORED_TAG,
    MAX_LENGTH,
    BadCell,
    annotation_in,
    is_blank,
    plain,
    show,
    text_and_offsets,
    too_long,
)

_STARTS = ("start", "start_offset")
_ENDS = ("end", "end_offset")
_TYPES = ("label", "labels", "type")
_FORMS = "Give each as [start, end, type], or as an object with 'start', 'end' and 'label'"


class _Annotation(NamedTuple):
    start: int
    end: int
    type: str
    text: str | None = None


def _first_of(item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _is_span(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _first_of(item, _STARTS) is not None
    return isinstance(item, list | tuple) and len(item) >= 3 and isinstance(item[0], numbers.Integral)


def are_spans(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and _is_span(value[0])


def _parse(item: Any) -> list[_Annotation]:
    """Label Studio lets one stretch of text have several types."""
    if not _is_span(item):
        raise BadCell(f"has {show(item, 60)} among its spans. {_FORMS}")
    if isinstance(item, Mapping):
        start = _first_of(item, _STARTS)
        end = _first_of(item, _ENDS)
        types = _first_of(item, _TYPES)
        text = item.get("text")
    else:
        start, end, types = item[:3]
        text = None
    if not isinstance(text, str):
        text = None
    types = plain(types)
    types = list(map(plain, types)) if isinstance(types, list) else [types]
    are_offsets = all(isinstance(x, numbers.Integral) for x in (start, end)) and 0 <= start <= end
    if not (are_offsets and types and all(isinstance(name, str) and name.strip() for name in types)):
        raise BadCell(f"has the span {show(item, 80)}, which lacks a type, or a start and then an end. {_FORMS}")
    return [_Annotation(int(start), int(end), name, text) for name in types]


def _placed(span: _Annotation, text: str, count: Callable[[str], None]) -> _Annotation:
    """Tools in a browser count an emoji twice. A span that brings its text can still be found."""
    if span.text and text[span.start : span.end].strip() != span.text.strip().replace("\\n", "\n"):
        before = text.rfind(span.text, 0, span.start + len(span.text))
        after = text.find(span.text, span.start)
        starts = [start for start in (before, after) if start >= 0]
        if not starts:
            raise BadCell(f"has the span {show(span.text)}, which its text does not hold. Is that the right column?")
        nearest = min(starts, key=lambda start: abs(start - span.start))
        moved = span._replace(start=nearest, end=nearest + len(span.text))
        if moved != span:
            count("Moved spans whose offsets miss their text to the nearest place that has it, in {rows}")
        span = moved
    if span.end > len(text):
        raise BadCell(
            f"has a span from {span.start} to {span.end}, but the text has {len(text):,} characters. Offsets count "
            "characters from 0, and the end is not included"
        )
    own = text[span.start : span.end]
    return span._replace(start=span.end - len(own.lstrip()), end=span.start + len(own.rstrip()))


def _in_characters(spans: list[_Annotation], text: str) -> list[_Annotation] | None:
    """From offsets in UTF-16, in which an emoji is two units. None if any lies inside a character, or past the end."""
    units = itertools.accumulate((1 + (character > "\uffff") for character in text), initial=0)
    characters = {unit: character for character, unit in enumerate(units)}
    if not all(span.start in characters and span.end in characters for span in spans):
        return None
    return [span._replace(start=characters[span.start], end=characters[span.end]) for span in spans]


def _with_offsets_in_characters(
    spans: list[_Annotation], text: str, words: Sequence[tuple[int, int]], reading: Reading
) -> list[_Annotation]:
    """doccano counts in UTF-16, unless the spans were imported or a setting says otherwise, which its files omit."""
    if max(text, default="") <= "\uffff" or reading.offsets == "characters":
        return spans
    if reading.offsets is None and all(span.text for span in spans):
        return spans
    converted = _in_characters(spans, text)
    starts = {start for start, _ in words}
    ends = {end for _, end in words}

    def are_whole_words(spans: list[_Annotation] | None) -> bool:
        return spans is not None and all(span.start in starts and span.end in ends for span in spans)

    other: list[_Annotation] | None
    if reading.is_of_doccano or reading.offsets == "utf-16":
        usual = converted
        other = spans
        other_unit = "characters"
    else:
        usual = spans
        other = converted
        other_unit = "utf-16"
    only_other_fits = reading.offsets is None and are_whole_words(other) and not are_whole_words(usual)
    if usual is None or only_other_fits:
        raise BadCell(
            f"has an emoji or the like, and its spans fit only if their offsets count {other_unit}. Say what they "
            "count, with offsets='characters' or offsets='utf-16' (--offsets)"
        )
    return usual


def _without_overlaps(
    spans: list[_Annotation], size: int, overlaps: str | None, count: Callable[[str], None]
) -> list[_Annotation]:
    """A word has only one tag."""
    taken = bytearray(size)
    kept = []
    distinct = dict.fromkeys(span._replace(text=None) for span in spans)
    longest_first = sorted(distinct, key=lambda span: span.end - span.start, reverse=True)
    for span in longest_first:
        if taken.find(1, span.start, max(span.start, span.end)) >= 0:
            if overlaps is None:
                raise BadCell(
                    f"has a span of {show(span.type)} from {span.start} to {span.end} that overlaps another, but a "
                    "word has one tag. To keep the longest, give overlaps='longest' (--overlaps longest)"
                )
            count("Left out spans that overlap a longer one, in {rows}")
        else:
            taken[span.start : span.end] = b"\1" * (span.end - span.start)
            kept.append(span)
    return kept


def _split_at_spans(words: Sequence[tuple[int, int]], spans: list[_Annotation]) -> list[tuple[int, int]]:
    """The offsets of the words, each cut wherever a span starts or ends inside it."""
    cuts = sorted({span.start for span in spans} | {span.end for span in spans})
    pieces: list[tuple[int, int]] = []
    for start, end in words:
        inner = cuts[bisect.bisect_right(cuts, start) : bisect.bisect_left(cuts, end)]
        pieces += itertools.pairwise([start, *inner, end])
    return pieces


def _tagged(value: Any, items: Any, reading: Reading, count: Callable[[str], None]) -> tuple[list[str], list[str]]:
    if not isinstance(items, list | tuple):
        raise BadCell(f"is {show(items, 60)}, but the rows above have lists of spans. {_FORMS}")
    accepted = [x for x in items if not isinstance(x, Mapping) or x.get("answer") in (None, "accept")]
    if len(accepted) < len(items):
        count("Left out spans that were not accepted, in {rows}")
    text, places = text_and_offsets(value or "")
    spans = [span for item in accepted for span in _parse(item)]
    if isinstance(value, list) and not all(span.text for span in spans):
        raise BadCell("has offsets that may count words or characters. Name the column of whole texts as the text")
    spans = _with_offsets_in_characters(spans, text, places, reading)
    spans = [_placed(span, text, count) for span in spans]
    spans = _without_overlaps(spans, len(text), reading.overlaps, count)
    pieces = _split_at_spans(places, spans)
    if len(pieces) > len(places):
        count("Split words in which a span starts or ends, in {rows}")
    starts = [start for start, _ in pieces]
    outside = IGNORED_TAG if isinstance(items, SomeSpans) else "O"
    tags = [outside] * len(pieces)
    for span in spans:
        first = bisect.bisect_left(starts, span.start)
        after = bisect.bisect_left(starts, span.end)
        if first >= after:
            count("Left out spans that hold no word, in {rows}")
        else:
            tags[first:after] = [f"I-{span.type}"] * (after - first)
            tags[first] = f"B-{span.type}"
    return [text[start:end] for start, end in pieces], tags


def with_spans(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """Words, and their tags in IOB2. Tools write no cell for a text that has no spans."""
    for example in examples:
        changes: list[str] = []
        spans = [] if is_blank(example.label) else annotation_in(example.label)
        try:
            text = plain(example.input)
            if isinstance(text, str) and len(text) > MAX_LENGTH:
                raise too_long(f"The text in {reading.place(example.position)}")
            example.input, example.label = _tagged(text, spans, reading, changes.append)
        except BadCell as error:
            raise ValueError(f"The example in {reading.place(example.position)} {error}.") from None
        for kind in dict.fromkeys(changes):
            reading.notices.count(kind, example.position)
        yield example
