"""From the records of any format to plain ones, in which a label is a name, a number or a list of those."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from fnets.data._reading.cats import are_cats, with_cats
from fnets.data._reading.label_columns import with_label_columns
from fnets.data._reading.label_lists import with_lists, with_names
from fnets.data._reading.source import Record, Request, Source, peek_until
from fnets.data._reading.spans import are_spans, with_spans
from fnets.data._reading.structure import annotation_in, is_blank
from fnets.data._reading.word_rows import with_sentences


def as_examples(source: Source, request: Request) -> Source:
    """Readers learn of their columns with the first record, so nothing is decided until then."""

    def records() -> Iterator[Record]:
        staged = source
        if request.sentence is not None:
            staged = dataclasses.replace(staged, records=with_sentences(staged, request))
        if request.more_labels:
            staged = dataclasses.replace(staged, records=with_label_columns(staged, request))
        if request.labelled and not request.pairs and request.has_named_labels:
            for stage in (_with_annotations, with_lists, with_names):
                staged = dataclasses.replace(staged, records=stage(staged, request))
        yield from staged.records

    return dataclasses.replace(source, records=records())


def _with_annotations(source: Source, request: Request) -> Iterator[Record]:
    """The first label that is not empty tells whether the column holds spans, or spaCy's `cats`."""
    head, records = peek_until(source.records, lambda record: not is_blank(record[2]))
    first: Any = annotation_in(head[-1][2]) if head else None
    source = dataclasses.replace(source, records=records)
    if are_spans(first):
        return with_spans(source, request)
    return with_cats(source, request) if are_cats(first) else records
