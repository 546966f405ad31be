"""From the records of any format to plain ones, in which a label is a name, a number or a list of those."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from fnets._core import peek, peek_until
from fnets.data._reading.cats import are_cats, with_cats
from fnets.data._reading.label_columns import with_label_columns
from fnets.data._reading.label_lists import with_lists, with_names, with_printed_words
from fnets.data._reading.source import Record, Request, Source
from fnets.data._reading.spans import are_spans, with_spans
from fnets.data._reading.structure import annotation_in, is_blank, structure_in
from fnets.data._reading.word_rows import with_sentences

_ROWS_SEEN = 100


def as_examples(source: Source, request: Request) -> Source:
    """Readers learn of their columns with the first record, so nothing is decided until then."""

    def records() -> Iterator[Record]:
        staged = source
        if request.sentence is not None:
            staged = dataclasses.replace(staged, records=with_sentences(staged, request))
        if request.more_labels:
            staged = dataclasses.replace(staged, records=with_label_columns(staged, request))
        if request.labelled and not request.pairs and request.has_named_labels:
            for stage in (_with_one_part, _with_annotations, with_lists, with_names):
                staged = dataclasses.replace(staged, records=stage(staged, request))
        if not request.labelled and request.expected_form == "per word" and request.found.format != "lines":
            staged = dataclasses.replace(staged, records=with_printed_words(staged, request))
        yield from staged.records

    return dataclasses.replace(source, records=records())


def _with_one_part(source: Source, request: Request) -> Iterator[Record]:
    """spaCy's dict may have both spans and `cats`. Without a task, the spans count if the first rows have any."""
    head, records = peek(source.records, _ROWS_SEEN)
    dicts = [label for record in head if isinstance(label := structure_in(record[2]), Mapping)]
    if not any({"entities", "cats"} <= set(label) for label in dicts):
        yield from records
        return
    form = request.expected_form
    wants_spans = form == "per word" if form else any(not is_blank(label.get("entities")) for label in dicts)
    kept, other, task = ("entities", "cats", "multilabel") if wants_spans else ("cats", "entities", "tag")
    for position, cell, label in records:
        if isinstance(parts := structure_in(label), Mapping) and (kept in parts or other in parts):
            label = parts.get(kept)
            if not (form or is_blank(parts.get(other))):
                request.notices.count(
                    f"Left out the {other!r} of {{rows}}", position, f"For those, give task={task!r}."
                )
        yield position, cell, label


def _with_annotations(source: Source, request: Request) -> Iterator[Record]:
    """The first label that is not empty tells whether the column holds spans, or spaCy's `cats`."""
    head, records = peek_until(source.records, lambda record: not is_blank(record[2]))
    first: Any = annotation_in(head[-1][2]) if head else None
    source = dataclasses.replace(source, records=records)
    if are_spans(first):
        return with_spans(source, request)
    return with_cats(source, request) if are_cats(first) else records
