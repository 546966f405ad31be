"""Checking a source's records one by one, and packing them into a Dataset."""

import array
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnets._core import as_names, count_of, show, show_all
from fnets.data._dataset import IGNORED_TAG, Columns, Dataset, LabelForm, Store
from fnets.data._reading.cells import ColumnPacker, parse_number
from fnets.data._reading.pairs import form_of_scores, side_names
from fnets.data._reading.source import BadCell, Kind, Request, Source, labels_of, plain
from fnets.data._reading.spelling import tidy_labels

_KEEP_APART = "To keep them apart, name each, as in inputs=['first', 'second']; to join them, do that beforehand."


class _Packers:
    """A packer for each input. The first record tells how many there are, if the request does not."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request, self.by_name = source, request, dict[str, ColumnPacker]()

    def _start(self, cell: Any) -> None:
        request, place = self._request, self._source.place
        keys = tuple(cell) if isinstance(cell, Mapping) else ()
        names: Sequence[Any] = request.names or request.text[: len(request.kinds)] or keys
        kinds = request.kinds if request.text or not names else ()
        if request.pairs and isinstance(cell, tuple | list):
            known = (request.found.columns.text, request.text, request.trained.text, side_names(len(cell)))
            names = next((own for own in known if len(own) == len(cell)), known[-1])
            kinds = (request.kinds * len(cell))[: len(cell)]
        named = itertools.zip_longest(map(str, names), kinds[: len(names)])
        self.by_name = {name: ColumnPacker(name, kind or Kind(), place) for name, kind in named}
        self.is_named = bool(self.by_name)
        self.by_name = self.by_name or {"text": ColumnPacker(None, next(iter(kinds), Kind()), place)}

    def split(self, cell: Any, position: int) -> Iterable[tuple[ColumnPacker, Any]]:
        if not self.by_name:
            self._start(cell)
        if self.is_named and isinstance(cell, Mapping):
            cell = tuple(cell[name] for name in self.by_name if name in cell)
        elif len(self.by_name) == 1:
            cell = (cell,)
        if not isinstance(cell, tuple | list) or len(cell) != len(self.by_name):
            raise ValueError(
                f"Expected the inputs {show_all(list(self.by_name))} in {self._source.place(position)}. Give a dict "
                "with those keys, or a tuple in that order."
            )
        return zip(self.by_name.values(), cell, strict=True)


def _targets_of(cell: Any, separator: str | None) -> float | list[float] | None:
    """None if a number is missing."""
    value = cell if isinstance(cell, int | float) else plain(cell)
    value = value.split(separator) if separator and isinstance(value, str) else value
    numbers = list(map(parse_number, value if isinstance(value, list) else [value]))
    return None if not numbers or any(map(math.isnan, numbers)) else numbers if len(numbers) > 1 else numbers[0]


def _tokens_of(cell: Any, separator: str | None) -> str | None:
    """None if the cell is missing. An empty one is a target with no tokens."""
    value = plain(cell)
    value = value.split(separator) if separator and isinstance(value, str) else value
    if isinstance(value, list):
        tokens = list(map(plain, value))
        if not all(isinstance(token, str) and len(token.split()) <= 1 for token in tokens):
            raise BadCell(f"is {show(value)}, but a token is a string with no space in it. Write one as '_'")
        value = " ".join(tokens)
    if value is not None and re.search("[\ud800-\udfff]", value):
        raise BadCell("is not valid Unicode. Check how it was decoded")
    return value


_LABEL_READERS = {"numbers": _targets_of, "tokens": _tokens_of}


def _in_form(data: Dataset, form: LabelForm) -> Dataset:
    """The examples with their labels read again, from what the source had."""
    labels = data._labels.copy()
    for number, row in enumerate(data._rows.data):
        try:
            if (label := _LABEL_READERS[form](data._as_written.get(row, data._labels[row]), None)) is None:
                raise BadCell("is missing. Fill it in, or remove the example")
        except BadCell as error:
            raise ValueError(f"The label in {data.origin(number)} {error}.") from None
        labels[row] = label
    return dataclasses.replace(data, _labels=labels, _label_form=form, _as_written={})


def with_tokens(data: Dataset) -> Dataset:
    """The examples with a string of tokens for each label, however they were read."""
    return data if data.label_form == "tokens" else _in_form(data, "tokens")


def _check_targets(labels: list[Any], place: Callable[[int], str]) -> None:
    counts = [len(label) if isinstance(label, list) else 1 for label in labels]
    if (odd := next((row for row, count in enumerate(counts) if count != counts[0]), None)) is not None:
        raise ValueError(
            f"There {'is 1 target' if counts[odd] == 1 else f'are {counts[odd]} targets'} in {place(odd)}, but "
            f"{counts[0]} in {place(0)}. Give each example the same number."
        )


def with_numbers(data: Dataset) -> Dataset:
    """The examples with numbers for labels, however they were read."""
    if data.label_form != "numbers":
        data = _in_form(data, "numbers")
        _check_targets(list(data.labels), data.origin)
    return data


def _looks_like_several_texts(cell: Any) -> bool:
    """Whether a list of strings, which is about to be joined, is more likely a pair of texts than one text's words."""
    if type(cell) not in (list, tuple) or len(cell) < 2 or not all(isinstance(part, str) for part in cell):
        return False
    return (isinstance(cell, tuple) and len(cell) == 2) or any(" " in part.strip() for part in cell)


def collect(source: Source, request: Request) -> Dataset:
    notices, packers, form = request.notices, _Packers(source, request), request.form
    label_separator = request.label_separator
    labels: list[Any] = []
    names: dict[str, str] = {}  # So that all rows share one string for each label.
    positions, unlabelled, read_label = array.array("q"), 0, _LABEL_READERS.get(form or "", labels_of)
    try:
        for position, cell, label_cell in source.records:
            try:
                label: Any = read_label(label_cell, label_separator)
            except BadCell as error:
                raise ValueError(f"The label in {source.place(position)} {error}.") from None
            if label is None and label_separator is not None and form not in _LABEL_READERS:
                notices.count("Read {rows} with an empty label cell as having none of the labels", position)
                label = []
            elif label is None and not request.pairs:
                notices.count("Skipped {rows} with no label", position)
                unlabelled += 1
                continue
            elif label == "":
                notices.count("Read {rows} with an empty label cell as having a target of no tokens", position)
            may_be_tags = isinstance(label, list) and form in (None, "per word")
            for packer, own in packers.split(cell, position):
                if not (may_be_tags or request.kinds) and _looks_like_several_texts(own):
                    notices.count("Joined the several texts of {rows} into one", position, _KEEP_APART)
                if not packer.add(own, position, keeps_words=may_be_tags) and not packers.is_named:
                    notices.count("Read {rows} whose text is missing as an empty text", position)
            positions.append(position)
            if form not in _LABEL_READERS:
                label = (
                    names.setdefault(label, label)
                    if isinstance(label, str)
                    else [names.setdefault(n, n) for n in label]
                )
            labels.append(label)
        stores = {name: packer.finish(positions) for name, packer in packers.by_name.items()}
    finally:
        for packer in packers.by_name.values():
            packer.spool.close()
    if not labels:
        cause = (
            f"none of its {count_of(unlabelled, 'row')} has a label" if unlabelled else "it is empty, or only a header"
        )
        raise ValueError(f"There are no examples in {source.name}: {cause}.")

    place_at = source.place  # The Dataset must not keep the source alive.

    def place(row: int) -> str:
        return place_at(positions[row])

    form, written = form_of_scores(labels, place) if request.pairs else form, labels
    if form == "numbers":
        _check_targets(labels, place)
    elif request.has_named_labels:
        labels = tidy_labels(labels, place, request)
    form, labels = _shaped(form, stores, labels, place, keeps_order=bool(request.task))
    if form == "several" and (request.label_names or request.found.class_names):  # It stands for a negative number.
        labels = [[name for name in label if name != IGNORED_TAG] for label in labels]
    changed = {row: label for row, label in enumerate(written) if label != labels[row]}
    columns = _columns(request, stores, packers.is_named)
    return Dataset(stores, labels, form, place, np.arange(len(labels)), columns, changed)


def _columns(request: Request, stores: dict[str, Store], is_named: bool) -> Columns:
    text, label = request.found.columns[:2]
    kinds = tuple(store.kind or "text" for store in stores.values())
    return Columns(tuple(stores) if is_named else text, label, kinds if is_named or request.kinds else (), request.task)


def _shaped(
    form: LabelForm | None,
    stores: dict[str, Store],
    labels: list[Any],
    place: Callable[[int], str],
    *,
    keeps_order: bool,
) -> tuple[LabelForm, list[Any]]:
    """The labels' form, which they tell if the task does not, and the labels in that form."""
    sequences = [store for store in stores.values() if store.form in ("words", "ids", "vectors")]
    if (found := form or _form_of(sequences, labels)) == "per word":
        tagged = max(sequences, key=lambda store: _rows_with_a_tag_each(store, labels), default=None)
        _check_tags(tagged or next(iter(stores.values())), labels, place)  # Other inputs may have any length.
    elif found == "several" and (form or not keeps_order):
        labels = _as_sets(labels, {name for label in labels for name in as_names(label)}, place)
    elif found == "one" and (row := next((n for n, x in enumerate(labels) if isinstance(x, list)), None)) is not None:
        raise ValueError(f"There is a list of labels in {place(row)}. Give one, or the task 'multilabel' or 'tag'.")
    return found, labels


def is_unlabelled(cell: Any, request: Request) -> bool:
    """Whether `collect` skips a row with this label."""
    if request.pairs or (request.label_separator is not None and request.form not in _LABEL_READERS):
        return False
    with contextlib.suppress(BadCell):  # `collect` says what is wrong with it.
        return _LABEL_READERS.get(request.form or "", labels_of)(cell, request.label_separator) is None
    return False


def inputs_of(source: Source, request: Request) -> Iterator[tuple[Any, Any]]:
    """Each record's input or dict of inputs, checked as `collect` would check it, and any whole row."""
    packers = _Packers(source, request)
    for position, cell, row in source.records:
        values = [packer.check(own, position, keeps_words=True)[0] for packer, own in packers.split(cell, position)]
        if values[0] is None and not packers.is_named:
            request.notices.count("Read {rows} whose text is missing as an empty text", position)
        values = ["" if value is None else value for value in values]
        yield values[0] if len(values) == 1 else dict(zip(packers.by_name, values, strict=True)), row


def _form_of(sequences: list[Store], labels: list[Any]) -> LabelForm:
    if any(store.form == "words" for store in sequences):
        return "per word"
    if all(isinstance(label, str) for label in labels):
        return "one"
    # A few rows with too few tags are mistakes in tags, not sets of labels.
    is_tagged = any(_rows_with_a_tag_each(store, labels) > 0.75 * len(labels) for store in sequences)
    return "per word" if is_tagged else "several"


def _rows_with_a_tag_each(inputs: Store, labels: list[Any]) -> int:
    return sum(isinstance(label, list) and len(label) == len(inputs[row]) for row, label in enumerate(labels))


def _check_tags(inputs: Store, labels: list[Any], place: Callable[[int], str]) -> None:
    if inputs.form in ("text", "number") and any(map(inputs.raw, range(len(labels)))):
        raise ValueError(
            f"Tags need a list of words, ids or frames, from {place(0)} on. Name the kind 'words' to split a text."
        )
    sentence, word = ("sequence", "frame") if inputs.form == "vectors" else ("sentence", "word")
    for row, tags in enumerate(labels):
        words = len(inputs[row])
        if isinstance(tags, str) or len(tags) != words:
            found = "one label" if isinstance(tags, str) else count_of(len(tags), "tag")
            raise ValueError(
                f"The {sentence} in {place(row)} has {count_of(words, word)} but {found}. Give one tag for each "
                f"{word}. For several labels of the whole text, give the text as one string."
            )


def _as_sets(labels: list[Any], names: set[str], place: Callable[[int], str]) -> list[list[str]]:
    sets = [[label] if isinstance(label, str) else list(dict.fromkeys(label)) for label in labels]
    lengths = {1 if isinstance(label, str) else len(label) for label in labels}
    if (
        len(lengths) == 1
        and min(lengths) > 1
        and (names <= {"0", "1"} or names <= {"0.0", "1.0"} or names <= {"False", "True"})
    ):
        raise ValueError(
            f"The labels, from {place(0)} on, are rows of yes-or-no flags. Name their places with label_names= "
            "(--label-names), or list the names of the labels that apply."
        )
    return sets
