"""The order in which the stages rewrite examples, until each label is a name, a number or a list of those."""

from collections.abc import Iterator, Mapping
from typing import Any

from fnets.data._labels.columns import with_label_columns
from fnets.data._labels.lists import with_lists, with_names, with_printed_words
from fnets.data._labels.shares import with_shares
from fnets.data._labels.spans import are_spans, with_spans
from fnets.data._labels.word_rows import with_sentences
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import annotation_in, is_blank, peek, peek_until, structure_in

_ROWS_SEEN = 100


def with_plain_labels(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    wanted = reading.wanted
    if wanted.sentence is not None:
        examples = with_sentences(examples, reading)
    if len(wanted.labels) > 1 and wanted.labelled and reading.has_named_labels:
        examples = with_label_columns(examples, reading)
    if wanted.labelled and not wanted.pairs and reading.has_named_labels:
        for stage in (_with_one_part, _with_annotations, with_lists, with_names):
            examples = stage(examples, reading)
    if not wanted.labelled and wanted.words and reading.table.format != "lines":
        examples = with_printed_words(examples, reading)
    return examples


def _with_one_part(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """spaCy's dict may have both spans and `cats`. The task chooses, unless one of the two is always empty."""
    head, examples = peek(examples, _ROWS_SEEN)
    labels = [structure_in(example.label) for example in head]
    dicts = [label for label in labels if isinstance(label, Mapping)]
    if not any("cats" in label for label in dicts):
        yield from examples
        return
    if reading.expected_form and any("entities" in label for label in dicts):
        wants_spans = reading.expected_form == "per word"
    else:
        wants_spans = any(not is_blank(label.get("entities")) for label in dicts)
    kept = "entities" if wants_spans else "cats"
    other = "cats" if wants_spans else "entities"
    for example in examples:
        parts = structure_in(example.label)
        if isinstance(parts, Mapping) and (kept in parts or other in parts):
            example.label = parts.get(kept)
            example.judged = None if wants_spans else ()
            if not (reading.expected_form or is_blank(parts.get(other))):
                raise ValueError(
                    f"The annotations have both 'entities' and 'cats', as in {reading.place(example.position)}. Choose "
                    "with task='tag', 'classify' or 'multilabel' (--task)."
                )
        yield example


def _with_annotations(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """The first label that is not empty tells whether the column holds spans, or a share for each label."""
    head, examples = peek_until(examples, lambda example: not is_blank(example.label))
    first: Any = annotation_in(head[-1].label) if head else None
    if are_spans(first):
        return with_spans(examples, reading)
    if isinstance(first, Mapping):
        return with_shares(examples, reading)
    return examples
