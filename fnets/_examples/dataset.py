"""Labelled examples, with their inputs packed into one buffer."""

import collections
import dataclasses
import hashlib
import itertools
import json
import operator
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from fnets._examples.labels import USUAL_TASK, check_target_counts, parse_targets, parse_tokens, respell
from fnets._examples.stores import DECODERS, Column, SideBySide, Store, StoredForm, end_to_end, select_rows
from fnets._views import block, html_table, shortened
from fnets.runtime import IGNORED_TAG, BadCell, Columns, Date, LabelForm, as_names, count_of, warn_the_caller

_LABELS_SHOWN = 12
_COUNT_HEADINGS = {"per word": ["label", "words"], "tokens": ["token", "times"]}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples, each an input and its label. `fnets.read` returns a Dataset.

    >>> from fnets.data import read
    >>> reviews = read([("A fine film.", "pos"), ("Dull.", "neg"), ("Superb.", "pos")])
    >>> reviews[1]
    ('Dull.', 'neg')
    >>> reviews[[2, 0]].texts
    ['Superb.', 'A fine film.']

    An integer gives one example. A slice, an array of indices or a mask gives a Dataset that shares the same storage.
    """

    _stores: dict[str, Store]
    _labels: list[Any]
    _label_form: LabelForm
    _origin: Callable[[int], str]
    _rows: np.ndarray
    _columns: Columns
    # By row, the labels that were respelled or made sets. As tokens or numbers, they need their case and repeats.
    _as_written: dict[int, Any] = dataclasses.field(default_factory=dict)
    _shares: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)  # By row, for soft labels.
    _weights: np.ndarray | None = None

    @property
    def texts(self) -> Sequence[Any]:
        """Each input: a string, a list of words or ids, floats `[time, width]`, a number, or a dict of several."""
        store, *others = self._stores.values()
        if others:
            return Column(SideBySide(self._stores), self._rows)
        return Column(store, self._rows)

    @property
    def inputs(self) -> dict[str, Sequence[Any]]:
        """The values of each input, by name."""
        return {name: Column(store, self._rows) for name, store in self._stores.items()}

    @property
    def kinds(self) -> dict[str, str | None]:
        """The name of each input's kind, such as "number". It is None for texts, whose kind the task chooses."""
        return {name: store.kind for name, store in self._stores.items()}

    @property
    def labels(self) -> Sequence[Any]:
        """The labels: for each example a string or a float, a list of them, or None for a pair without a score."""
        return Column(self._labels, self._rows)

    @property
    def soft_labels(self) -> list[dict[str, float]] | None:
        """For each example a dict from each label to its probability. None if no label was given as such a dict.

        A label that spaCy's `cats` leave open has NaN.
        """
        if not self._shares:
            return None
        rows = self._rows.data
        return [self._shares.get(row) or dict.fromkeys(as_names(self._labels[row]), 1.0) for row in rows]

    @property
    def weights(self) -> np.ndarray | None:
        """`[examples]`: how much each example counts in training. None if no column of weights was read."""
        if self._weights is None:
            return None
        return self._weights[self._rows]

    @property
    def label_form(self) -> LabelForm:
        """The form of each example's label: "one", "several", "per word" (or frame), "numbers", "tokens" or "none"."""
        return self._label_form

    @property
    def task(self) -> str:
        """The name of the task that `read` was given, or else of the usual task for `label_form`.

        In the order of the forms, the usual tasks are "classify", "multilabel", "tag", "regress", "generate" and
        "match".
        """
        return self._columns.task or USUAL_TASK[self._label_form]

    @property
    def has_ids(self) -> bool:
        """Whether the inputs are ids already, and so need no tokenizer."""
        return forms_of(self) == ["ids"]

    def origin(self, index: int) -> str:
        """Where an example came from, such as "line 12 of 'train.csv'" or "row 3"."""
        return self._origin(select_rows(self._rows, operator.index(index)))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int | np.integer) -> tuple[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> Any:
        rows = select_rows(self._rows, index)
        if isinstance(rows, int):
            return (self.texts[index], self._labels[rows])
        return dataclasses.replace(self, _rows=rows)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.texts, self.labels, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds these examples alone, and not the storage that they share."""
        stores = {name: store.arguments_for(self._rows) for name, store in self._stores.items()}
        origins = list(map(self._origin, self._rows.data))
        written = {at: self._as_written[row] for at, row in enumerate(self._rows.data) if row in self._as_written}
        shares = {at: self._shares[row] for at, row in enumerate(self._rows.data) if row in self._shares}
        labels = list(self.labels)
        return _restore, (stores, labels, self._label_form, origins, self._columns, written, shares, self.weights)

    def __repr__(self) -> str:
        return f"Dataset({count_of(len(self), 'example')}, {describe_labels(self)}, task={self.task!r})"

    def _repr_html_(self) -> str:
        columns = [*self.inputs.values(), self.labels]
        first = ([shortened(column[row]) for column in columns] for row in range(min(len(self), 5)))
        heading = ["first texts", "label"]
        if self._columns.kinds:
            heading = [*self._stores, "label"]
        return block(repr(self), self._labels_table(), html_table(heading, first, left=range(len(heading))))

    def _labels_table(self) -> str:
        if self._label_form == "numbers" and len(self):
            targets = np.array(list(self.labels)).reshape(len(self), -1).T
            rows = []
            for target in targets:
                statistics = (target.min(), target.mean(), target.max(), target.std())
                rows.append([f"{x:.4g}" for x in statistics])
            return html_table(["least target", "mean", "greatest", "standard deviation"], rows, left=())
        counts = label_counts(self).most_common()
        by_label = [[shortened(label), f"{count:,}"] for label, count in counts[:_LABELS_SHOWN]]
        if len(counts) > _LABELS_SHOWN:
            by_label.append([f"… {len(counts) - _LABELS_SHOWN:,} more", ""])
        return html_table(_COUNT_HEADINGS.get(self._label_form, ["label", "examples"]), by_label)


def _restore(stores: Any, labels: list[Any], form: LabelForm, origins: list[str], *others: Any) -> Dataset:
    stores = {name: Store(*arguments) for name, arguments in stores.items()}
    return Dataset(stores, labels, form, origins.__getitem__, np.arange(len(labels)), *others)


def forms_of(examples: Dataset) -> list[StoredForm]:
    return [store.form for store in examples._stores.values()]


def one_input(examples: Dataset, name: str) -> Dataset:
    """The examples without their other inputs."""
    return dataclasses.replace(examples, _stores={name: examples._stores[name]})


def without_guessed_kinds(examples: Dataset) -> Dataset:
    """The examples in which each column that the reader took for categories or dates is a text."""
    if not any(store.is_guessed for store in examples._stores.values()):
        return examples
    guessed = {name: store.with_kind(None) for name, store in examples._stores.items() if store.is_guessed}
    stores = examples._stores | guessed
    columns = examples._columns._replace(kinds=tuple(store.kind or "text" for store in stores.values()))
    return dataclasses.replace(examples, _stores=stores, _columns=columns)


def with_labels(examples: Dataset, labels: Iterable[Any]) -> Dataset:
    """The examples with these labels, which are of the same form."""
    changed = examples._labels.copy()
    for row, label in zip(examples._rows.data, labels, strict=True):
        changed[row] = label
    return dataclasses.replace(examples, _labels=changed)


def stacked(examples: Dataset) -> Dataset:
    """An unlabelled example for each value of each input: the first example's values, then the second's, and so on."""
    stores = list(examples._stores.values())
    parts = [store.raw(row) for row in examples._rows.data for store in stores]
    return _unlabelled(examples, parts, lambda row: examples.origin(row // len(stores)))


def _unlabelled(like: Dataset, parts: list[Any], origin: Callable[[int], str]) -> Dataset:
    """Examples with these packed values, in the form of the first input of `like`."""
    first = next(iter(like._stores.values()))
    buffer, offsets = end_to_end(parts)
    store = Store(first.form, buffer, offsets, first.kind, first.width)
    columns = Columns(task=like._columns.task)
    return Dataset({"text": store}, [None] * len(parts), "none", origin, np.arange(len(parts)), columns)


def by_example(examples: Dataset) -> Dataset:
    """Like `stacked`, for counting by example: an example's texts are joined, and its categories come once each."""
    stores = list(examples._stores.values())
    first = stores[0]
    rows = [[store.raw(row) for store in stores] for row in examples._rows.data]
    if first.is_category:
        parts = [value for row in rows for value in dict.fromkeys(map(bytes, row))]
    elif first.form == "text":
        parts = [b" ".join(row) for row in rows]
    elif first.form == "words":
        parts = [_joined_words(row) for row in rows]
    else:
        return stacked(examples)
    return _unlabelled(examples, parts, lambda _: "the training examples")


def _joined_words(packed_lists: list[bytes | bytearray]) -> bytes:
    words = []
    for packed in packed_lists:
        words += DECODERS["words"](packed)
    return json.dumps(words).encode()


def checksums(examples: Dataset) -> np.ndarray:
    """int32 `[examples, inputs]`: a number for each value, which equal values share in any process."""
    stores = examples._stores.values()
    found = [[zlib.crc32(store.raw(row)) for store in stores] for row in examples._rows.data]
    return np.array(found, np.uint32).reshape(len(examples), len(stores)).view(np.int32)


def input_digests(examples: Dataset) -> Iterator[bytes]:
    """For each example, bytes that only examples with the same inputs share."""
    for row in examples._rows.data:
        yield b"".join(hashlib.sha256(store.raw(row)).digest() for store in examples._stores.values())


def describe_labels(examples: Dataset, noun: str = "label") -> str:
    if examples.label_form == "none":
        return "no labels"
    if examples.label_form == "numbers":
        return count_of(np.size(examples._labels[0]), "numeric target")
    if examples.label_form == "tokens":
        noun = "different target token"
    return count_of(len(label_counts(examples)), noun)


def input_hashes(examples: Dataset) -> np.ndarray | None:
    """A hash of each example's inputs, for this process. None if they are too plain for a repeat to mean anything."""
    stores = examples._stores.values()
    if all(store.form == "number" or store.is_category or store.kind == Date.name for store in stores):
        return None
    columns = [map(bytes, map(store.raw, examples._rows.data)) for store in stores]
    rows = zip(*columns, strict=True)
    return np.fromiter(map(hash, rows), np.int64, len(examples))


def label_counts(examples: Dataset) -> collections.Counter[str]:
    labels: Iterable[Any] = examples.labels
    if examples.label_form in ("numbers", "none"):
        labels = ()
    if examples.label_form == "tokens":
        labels = map(str.split, labels)
    if examples.label_form != "one":
        labels = itertools.chain.from_iterable(labels)
    counts = collections.Counter(labels)
    if examples.label_form == "per word":
        del counts[IGNORED_TAG]
    for shares in examples.soft_labels or ():  # A label that is never the likeliest is still a label.
        counts.update(dict.fromkeys(shares, 0))
    return counts


def first_with_label(examples: Dataset, labels: Collection[str]) -> tuple[str, str]:
    """The first of these labels to occur, and its example's origin."""
    for number, own in enumerate(examples.soft_labels or examples.labels):
        for label in as_names(own):
            if label in labels:
                return label, examples.origin(number)
    raise LookupError("No example has any of these labels.")


def columns_of(examples: Dataset) -> Columns:
    return examples._columns


def fingerprint(examples: Dataset) -> str:
    """A SHA-256 digest, in hex, of the examples in their order. The format that they came in plays no part."""
    digest = hashlib.sha256(f"{USUAL_TASK[examples.label_form]} {' '.join(forms_of(examples))}".encode())
    for row, store in itertools.product(examples._rows.data, examples._stores.values()):
        data = store.raw(row)
        if store.form == "vectors":  # Stored checkpoints know frames by their float32.
            data = store[row].astype("<f4").tobytes()
        digest.update(f"\n{examples._labels[row]!a} {len(data)} ".encode())
        digest.update(data)
    if examples.soft_labels is not None:
        digest.update(json.dumps(examples.soft_labels, sort_keys=True).encode())
    if examples.weights is not None:
        digest.update(examples.weights.astype("<f8").tobytes())
    return digest.hexdigest()


def respelled(examples: Dataset, spelling: dict[str, str]) -> Dataset:
    """The same examples, with other names for these labels."""
    shares = {}
    for row, own in examples._shares.items():
        shares[row] = {spelling.get(name, name): share for name, share in own.items()}
    return dataclasses.replace(examples, _labels=respell(examples._labels, spelling), _shares=shares)


def repeats_a_label(examples: Dataset) -> bool:
    """Whether some example's list had a label twice, before it became a set."""
    return any(isinstance(x, list) and len(set(x)) < len(x) for x in examples._as_written.values())


def _in_form(examples: Dataset, form: LabelForm, parse: Callable[[Any, None], Any]) -> Dataset:
    """The examples with their labels read again, from what the source had."""
    labels = examples._labels.copy()
    for number, row in enumerate(examples._rows.data):
        try:
            labels[row] = parse(examples._as_written.get(row, labels[row]), None)
            if labels[row] is None:
                raise BadCell("is missing. Fill it in, or remove the example")
        except BadCell as error:
            raise ValueError(f"The label in {examples.origin(number)} {error}.") from None
    return dataclasses.replace(examples, _labels=labels, _label_form=form, _as_written={}, _shares={})


def with_tokens(examples: Dataset) -> Dataset:
    """The examples with a string of tokens for each label, however they were read."""
    if examples.label_form == "tokens":
        return examples
    return _in_form(examples, "tokens", parse_tokens)


def with_numbers(examples: Dataset) -> Dataset:
    """The examples with numbers for labels, however they were read."""
    if examples.label_form != "numbers":
        examples = _in_form(examples, "numbers", parse_targets)
        check_target_counts(list(examples.labels), examples.origin)
    return examples


def warn_of_overlap(trained_on: np.ndarray | None, data: Dataset, what: str) -> None:
    """Warn of examples that also occur in the training data, whose `input_hashes` are `trained_on`."""
    if trained_on is None:
        return
    hashes = input_hashes(data)
    if hashes is None:
        return
    seen = np.flatnonzero(np.isin(hashes, trained_on))
    if len(seen):
        warn_the_caller(
            f"{len(seen):,} of the {len(data):,} {what} texts also occur in the training data, first at "
            f"{data.origin(int(seen[0]))}. They make the score look better than it will be on new texts."
        )


def with_hard_labels(examples: Dataset) -> Dataset:
    """The examples with the likeliest labels in place of any soft labels."""
    return dataclasses.replace(examples, _shares={})
