"""Labelled examples, with their inputs packed into one buffer."""

import collections
import hashlib
import itertools
import json
import mmap
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from fnets._core import as_names, count_of, show
from fnets._views import block, html_table, shortened

LabelForm = Literal["one", "several", "per word"]
Kind = Literal["text", "words", "ids"]

_LABELS_SHOWN = 12
_USUAL_TASK = {"one": "classify", "several": "multilabel", "per word": "tag"}
_DECODERS: dict[Kind, Callable[[Any], Any]] = {
    "text": lambda data: data.decode(),
    "words": lambda data: json.loads(data) if data else [],
    "ids": lambda data: np.frombuffer(data, "<i4").tolist(),
}


class Columns(NamedTuple):
    """The names of the columns that examples came from, if they had names."""

    text: tuple[str, ...] = ()
    label: str | None = None

    def __str__(self) -> str:
        texts = [f"texts from {' + '.join(map(show, self.text))}"] if self.text else []
        return ", ".join(texts + [f"labels from {show(self.label)}"] * bool(self.label))


UNNAMED = Columns()


class Inputs:
    """Inputs end to end: texts as UTF-8, lists of words as JSON, ids as little-endian int32."""

    def __init__(self, kind: Kind, buffer: bytearray | mmap.mmap, offsets: np.ndarray) -> None:
        self.kind = kind
        self._buffer = buffer
        self._offsets = offsets.data  # Indexing a memoryview is several times as fast as indexing an array.
        self._decode = _DECODERS[kind]

    def raw(self, row: int) -> bytes | bytearray:
        return self._buffer[self._offsets[row] : self._offsets[row + 1]]

    def __getitem__(self, row: int) -> Any:
        return self._decode(self.raw(row))


class Column(Sequence[Any]):
    """Some rows of the inputs or the labels. It behaves as a list that cannot change, and copies nothing."""

    def __init__(self, items: Inputs | list[Any], rows: np.ndarray) -> None:
        self._items = items
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = _select(self._rows, index)
        return self._items[rows] if isinstance(rows, int) else Column(self._items, rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self._items.__getitem__, self._rows.data)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Column | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        shown = [show(item) for item in self[:3]]
        return "[" + ", ".join(shown + [f"... {len(self) - 3:,} more"] * (len(self) > 3)) + "]"


class Dataset:
    """Examples, each an input and its label. `fnets.read` makes one.

    >>> from fnets.data import read
    >>> reviews = read([("A fine film.", "pos"), ("Dull.", "neg"), ("Superb.", "pos")])
    >>> reviews[1]
    ('Dull.', 'neg')
    >>> reviews[[2, 0]].texts
    ['Superb.', 'A fine film.']

    An integer gives one example. A slice, an array of indices or a mask gives a Dataset that shares this one's storage.
    """

    def __init__(
        self,
        inputs: Inputs,
        labels: list[Any],
        label_form: LabelForm,
        origin: Callable[[int], str],
        rows: np.ndarray,
        columns: Columns,
    ) -> None:
        self._inputs = inputs
        self._labels = labels
        self._label_form = label_form
        self._origin = origin
        self._columns = columns
        self._rows = rows

    @property
    def texts(self) -> Sequence[Any]:
        """The inputs: each a string, a list of words to tag or, if `has_ids`, a list of integers."""
        return Column(self._inputs, self._rows)

    @property
    def labels(self) -> Sequence[Any]:
        """The labels: a string each to classify, otherwise a list of strings each."""
        return Column(self._labels, self._rows)

    @property
    def label_form(self) -> LabelForm:
        """Whether an example has "one" label, "several", or one "per word"."""
        return self._label_form

    @property
    def task(self) -> str:
        """The task that `fit` takes for labels of this form: "classify", "multilabel" or "tag"."""
        return _USUAL_TASK[self._label_form]

    @property
    def has_ids(self) -> bool:
        """Whether the inputs are ids already, and so need no tokenizer."""
        return self._inputs.kind == "ids"

    def origin(self, index: int) -> str:
        """Where an example came from, such as "line 12 of 'train.csv'" or "row 3"."""
        return self._origin(_select(self._rows, operator.index(index)))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int | np.integer) -> tuple[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> Any:
        rows = _select(self._rows, index)
        if isinstance(rows, int):
            return self._inputs[rows], self._labels[rows]
        return Dataset(self._inputs, self._labels, self._label_form, self._origin, rows, self._columns)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.texts, self.labels, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds these examples alone, and not the storage that they share."""
        texts = [self._inputs.raw(row) for row in self._rows.data]
        inputs = (self._inputs.kind, bytearray().join(texts), np.cumsum([0, *map(len, texts)]))
        return _restore, (
            inputs,
            list(self.labels),
            self._label_form,
            list(map(self._origin, self._rows.data)),
            self._columns,
        )

    def __repr__(self) -> str:
        labels = count_of(len(label_counts(self)), "label")
        return f"Dataset({count_of(len(self), 'example')}, {labels}, task={self.task!r})"

    def _repr_html_(self) -> str:
        counts = label_counts(self).most_common()
        by_label = [[shortened(label), f"{count:,}"] for label, count in counts[:_LABELS_SHOWN]]
        by_label += [[f"… {len(counts) - _LABELS_SHOWN:,} more", ""]] * (len(counts) > _LABELS_SHOWN)
        first = ([shortened(text), shortened(label)] for text, label in self[:5])
        counted = html_table(["label", "words" if self._label_form == "per word" else "examples"], by_label)
        return block(repr(self), counted, html_table(["first texts", "label"], first, left=(0, 1)))


def _restore(inputs: Any, labels: list[Any], form: LabelForm, origins: list[str], columns: Columns) -> Dataset:
    return Dataset(Inputs(*inputs), labels, form, origins.__getitem__, np.arange(len(labels)), columns)


def label_counts(examples: Dataset) -> collections.Counter[str]:
    labels = examples.labels
    return collections.Counter(labels if examples.label_form == "one" else itertools.chain.from_iterable(labels))


def first_with_label(examples: Dataset, labels: Collection[str]) -> tuple[str, str]:
    """The first of these labels to occur, and its example's origin."""
    found = ((label, number) for number, own in enumerate(examples.labels) for label in as_names(own))
    label, number = next(pair for pair in found if pair[0] in labels)
    return label, examples.origin(number)


def columns_of(examples: Dataset) -> Columns:
    return examples._columns


def fingerprint(examples: Dataset) -> str:
    """A SHA-256 digest, in hex, of the examples in their order. The format that they came in plays no part."""
    digest = hashlib.sha256(f"{examples.task} {examples._inputs.kind}".encode())
    for row in examples._rows.data:
        data = examples._inputs.raw(row)
        digest.update(f"\n{examples._labels[row]!a} {len(data)} ".encode())
        digest.update(data)
    return digest.hexdigest()


def respelled(examples: Dataset, spelling: dict[str, str]) -> Dataset:
    """The same examples, with other names for these labels."""
    labels = respell(examples._labels, spelling)
    return Dataset(examples._inputs, labels, examples.label_form, examples._origin, examples._rows, examples._columns)


def _select(rows: np.ndarray, index: Any) -> Any:
    """The row for an integer; an array of rows for a slice, indices or a mask."""
    if isinstance(index, slice):
        return rows[index]
    if type(index) is int and -len(rows) <= index < len(rows):
        return rows.item(index)
    chosen = np.asarray(index)
    if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in ("iub" if chosen.ndim else "iu")):
        raise TypeError(
            f"Choose examples with an integer, a slice, or a list of integers, not with {show(index)}. "
            "The columns are .texts and .labels."
        )
    try:
        return int(rows[chosen]) if chosen.ndim == 0 else rows[chosen] if chosen.size else rows[:0]
    except IndexError:
        raise IndexError(f"The index {show(index)} does not fit {count_of(len(rows), 'example')}.") from None


def respell(labels: list[Any], spelling: dict[str, str]) -> list[Any]:
    return [spelling.get(x, x) if isinstance(x, str) else [spelling.get(name, name) for name in x] for x in labels]
