"""Checking a source's records one by one, and packing them into a Dataset."""

import array
import collections
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fnets._core import count_of, show, show_all
from fnets.data._dataset import Dataset, Inputs, Kind, LabelForm, respell
from fnets.data._limits import MAX_LENGTH, Spool, not_unicode, too_long
from fnets.data._reading.source import BadCell, Notices, Request, Source, ids_of, labels_of, plain

_KINDS = {"text": "one string", "words": "a list of words", "ids": "a list of ids"}


def collect(source: Source, request: Request, label_separator: str | None) -> Dataset:
    notices = request.notices
    kind: Kind | None = None
    labels: list[Any] = []
    names: dict[str, str] = {}  # So that all rows share one string for each label.
    offsets, positions = array.array("q", [0]), array.array("q")
    unlabelled = 0
    with Spool() as spool:
        for position, cell, label_cell in source.records:
            try:
                label = labels_of(label_cell, label_separator)
            except BadCell as error:
                raise ValueError(f"The label in {source.place(position)} {error}.") from None
            if label is None and label_separator is not None:
                notices.count("Read {rows} with an empty label cell as having none of the labels", position)
                label = []
            elif label is None:
                notices.count("Skipped {rows} with no label", position)
                unlabelled += 1
                continue
            found, data = _pack(_input_of(cell, position, source, notices), label, position, source)
            kind = kind or found
            if kind and found and found != kind:
                raise ValueError(
                    f"The text in {source.place(position)} is {_KINDS[found]}, but the first one is {_KINDS[kind]}. "
                    "Give them all in one form."
                )
            spool.write(data)
            offsets.append(offsets[-1] + len(data))
            positions.append(position)
            labels.append(
                names.setdefault(label, label) if isinstance(label, str) else [names.setdefault(n, n) for n in label]
            )
        inputs = Inputs(kind or "text", spool.contents(), np.array(offsets))
    if not labels:
        cause = (
            f"none of its {count_of(unlabelled, 'row')} has a label" if unlabelled else "it is empty, or only a header"
        )
        raise ValueError(f"There are no examples in {source.name}: {cause}.")

    place_at = source.place  # The Dataset must not keep the source alive.

    def place(row: int) -> str:
        return place_at(positions[row])

    labels = tidy_labels(labels, place, notices)
    form = _form_of(inputs, labels)
    if form == "per word":
        _check_tags(inputs, labels, place)
    if form == "several":
        labels = _as_sets(labels, set(names), place)
    dataset = Dataset(inputs, labels, form, place, np.arange(len(labels)), request.found.columns)
    if doubt := _doubt_about(dataset, source.name):
        notices.add(doubt)
    return dataset


def _doubt_about(data: Dataset, name: str) -> str | None:
    """A warning for examples that are well formed, but are probably something else."""
    text, label = data[-1]
    if len(data) > 1 and not any(data.texts):
        return f"Every text in {name} is empty. Check that the right column is the text."
    if data.label_form == "per word" and len(data) == 1 and not data.has_ids and any(" " in word for word in text):
        return f"Read {name} as one sentence with tags. If those are texts and their labels, give each its own line."
    if isinstance(text, str) and text.strip(" :").lower() in ("total", "sum") and data.labels.count(label) == 1:
        return f"Read {data.origin(-1)} as an example, but it looks like a row of totals. If it is, remove it."
    return None


def inputs_of(source: Source, notices: Notices) -> Iterator[tuple[Any, Any]]:
    """Each record's input, checked as `collect` would check it, and any whole row."""
    for position, cell, row in source.records:
        value = _input_of(cell, position, source, notices)
        _pack(value, [], position, source)
        yield "" if value is None else value, row


def _input_of(cell: Any, position: int, source: Source, notices: Notices) -> Any:
    try:
        value = cell if type(cell) is str else plain(cell)
    except BadCell as error:
        raise ValueError(f"The text in {source.place(position)} {error}.") from None
    if value is None:
        notices.count("Read {rows} whose text is missing as an empty text", position)
    return value


def _pack(value: Any, label: str | list[str], position: int, source: Source) -> tuple[Kind | None, bytes]:
    """The input's kind, unless it could be of any, and its bytes."""
    try:
        if isinstance(value, str):
            if len(value) > MAX_LENGTH:
                raise too_long(f"The text in {source.place(position)}")
            return "text", value.encode()
        if not value:
            return None, b""
        if (ids := ids_of(value)) is not None:
            return "ids", ids.tobytes()
        if isinstance(label, str):  # One label for all the words: a text that was split beforehand.
            return _pack(" ".join(value), label, position, source)
        if sum(map(len, value)) + len(value) - 1 > MAX_LENGTH:
            raise too_long(f"The text in {source.place(position)}")
        return "words", json.dumps(value, ensure_ascii=False).encode()
    except BadCell as error:
        raise ValueError(f"The text in {source.place(position)} {error}.") from None
    except UnicodeEncodeError:
        raise not_unicode(f"The text in {source.place(position)}") from None


def _form_of(inputs: Inputs, labels: list[Any]) -> LabelForm:
    if inputs.kind == "words":
        return "per word"
    if all(isinstance(label, str) for label in labels):
        return "one"
    if inputs.kind == "ids":  # A few rows with too few tags are mistakes in tags, not sets of labels.
        fitting = sum(
            isinstance(label, list) and 4 * len(label) == len(inputs.raw(row)) for row, label in enumerate(labels)
        )
        if fitting > 0.75 * len(labels):
            return "per word"
    return "several"


def _check_tags(inputs: Inputs, labels: list[Any], place: Callable[[int], str]) -> None:
    for row, tags in enumerate(labels):
        words = len(inputs[row])
        if isinstance(tags, str) or len(tags) != words:
            found = "one label" if isinstance(tags, str) else count_of(len(tags), "tag")
            raise ValueError(
                f"The sentence in {place(row)} has {count_of(words, 'word')} but {found}. Give one tag for each word. "
                "For several labels of the whole text, give the text as one string."
            )


def _as_sets(labels: list[Any], names: set[str], place: Callable[[int], str]) -> list[list[str]]:
    sets = [[label] if isinstance(label, str) else list(dict.fromkeys(label)) for label in labels]
    lengths = {1 if isinstance(label, str) else len(label) for label in labels}
    if len(lengths) == 1 and min(lengths) > 1 and (names <= {"0", "1"} or names <= {"False", "True"}):
        raise ValueError(
            f"The labels, from {place(0)} on, are rows of yes-or-no flags. List the names of the labels that apply."
        )
    return sets


def tidy_labels(labels: list[Any], place: Callable[[int], str], notices: Notices) -> list[Any]:
    """Give labels that differ only in case or spacing their commonest spelling, and report them."""
    counts = collections.Counter(_flat(labels))

    def first_place(names: list[str]) -> str:
        wanted = set(names)
        return place(next(row for row, label in enumerate(labels) if not wanted.isdisjoint(_flat([label]))))

    def report(names: list[str], what: str, remedy: str) -> None:
        if names:
            times = count_of(sum(counts[name] for name in names), "place")
            notices.add(f"{what}, in {times}; the first is {first_place(names)}. {remedy}.")

    groups: dict[str, list[str]] = {}
    for name, _ in counts.most_common():
        if re.search("[\ud800-\udfff]", name):
            raise not_unicode(f"The label in {first_place([name])}")
        groups.setdefault(_key(name), []).append(name)
    spelling = {name: _trimmed(group[0]) for group in groups.values() for name in group}
    names = set(spelling.values())

    odd = [name for group in groups.values() for name in group if len(group) > 1 and name != spelling[name]]
    changes = ", ".join(f"{show(name)} as {show(spelling[name])}" for name in odd[:5]) + ", ..." * (len(odd) > 5)
    report(
        odd, f"Some labels differ only in case or spacing. Read {changes}", "If they are different classes, rename them"
    )

    near = [
        name for name in counts if (bare := re.sub(r"\.0*$", "", spelling[name])) != spelling[name] and bare in names
    ]
    report(
        near,
        f"Kept {show_all(near, 5)} apart from the same label without that ending",
        "If they are one class, spell them alike",
    )

    if mostly_distinct(len(names), counts.total()) and sum(len(name.split()) for name in names) > 4 * len(names):
        notices.add(
            "The labels look like texts: most are long and occur once. "
            "Check that the text and label columns are not swapped."
        )
    else:
        broken = [name for name in counts if re.search(r"[\t\r\n]", name.strip())]
        found = f"Found a tab or a line break inside the label {show_all(broken, 3)}"
        report(broken, found, "Look for a stray quotation mark")

        listed = [name for name in counts if re.fullmatch(r"""\[['"].*['"]\]""", name)]
        found = f"Read the printed list {show_all(listed, 3)} as one label"
        report(listed, found, "JSON Lines and Parquet can hold lists")

        for mark in ",;|":
            joined = [n for n in counts if mark in n and any(part.strip() in names for part in n.split(mark))]
            found = f"Read {show_all(joined, 3)} as one label each"
            report(joined, found, f"If they are several, give the label separator {mark!r}")

    if all(name == spelled for name, spelled in spelling.items()):
        return labels
    return respell(labels, spelling)


def mostly_distinct(labels: int, examples: int) -> bool:
    """Whether there are too many labels for them to be classes."""
    return examples >= 20 and 2 * labels > examples


def known_spellings(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """For each name that is not known, the one known label that differs from it only in case or spacing, if any."""
    strangers, groups = sorted(set(names).difference(known)), collections.defaultdict(list)
    for label in known if strangers else ():
        groups[_key(label)].append(label)
    return {name: group[0] for name in strangers if len(group := groups[_key(name)]) == 1}


def _flat(labels: list[Any]) -> Iterator[str]:
    for label in labels:
        if isinstance(label, str):
            yield label
        else:
            yield from label


def _key(name: str) -> str:
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def _trimmed(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).strip("\ufeff\u200b") or name
