"""Labelled examples, with their inputs packed into one buffer."""

import collections
import dataclasses
import hashlib
import itertools
import json
import mmap
import operator
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from fnets._core import as_names, count_of, show, show_all
from fnets._views import block, html_table, shortened

LabelForm = Literal["one", "several", "per word", "numbers", "tokens", "none"]
Form = Literal["text", "words", "ids", "number", "vectors"]

IGNORED_TAG = "-100"  # Of a word that counts in neither the loss nor the scores, as for Hugging Face.
_LABELS_SHOWN = 12
USUAL_TASK: dict[LabelForm, str] = {
    "one": "classify",
    "several": "multilabel",
    "per word": "tag",
    "numbers": "regress",
    "tokens": "generate",
    "none": "match",
}
_COUNT_HEADINGS = {"per word": ["label", "words"], "tokens": ["token", "times"]}
_DECODERS: dict[Form, Callable[[Any], Any]] = {
    "text": lambda data: data.decode(),
    "words": lambda data: json.loads(data) if data else [],
    "ids": lambda data: np.frombuffer(data, "<i4").tolist(),
    "number": lambda data: np.frombuffer(data, "<f8").item(),
    "vectors": lambda data: np.frombuffer(data[:-1], "<f8") if len(data) % 2 else np.frombuffer(data, "<f4"),
}


def pack_frames(frames: np.ndarray) -> bytes:
    """As float32 if that holds them exactly. Otherwise as float64, which one more byte marks."""
    with np.errstate(over="ignore"):
        narrow = frames.astype("<f4", copy=False)
    return narrow.tobytes() if np.array_equal(narrow, frames) else frames.astype("<f8").tobytes() + b"\0"


class Columns(NamedTuple):
    """The names of the columns that examples came from, if they had names, and how they were read."""

    text: tuple[str, ...] = ()
    label: str | tuple[str, ...] | None = None
    kinds: tuple[str | None, ...] = ()  # Of inputs that are kept apart. Without any, the columns are joined.
    task: str | None = None
    model_task: str | None = None  # With its labels, of a model that was or will be trained on these columns.
    model_labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        found = f"texts from {' + '.join(map(show, self.text))}"
        if self.kinds:
            found = "inputs " + ", ".join(
                f"{show(name)} ({kind})" for name, kind in zip(self.text, self.kinds, strict=False)
            )
        labels = [f"labels from {show_all(as_names(self.label))}"] if self.label else []
        return ", ".join([found, *labels] if self.text else labels)


UNNAMED = Columns()


class Store:
    """One input's values end to end: texts as UTF-8, lists of words as JSON, and numbers in little-endian order.

    Attributes:
        kind: the name of the kind of input that it is for, if that was given or follows from its form.
        is_category: whether its texts are the names of categories.
    """

    def __init__(
        self,
        form: Form,
        buffer: bytearray | mmap.mmap,
        offsets: np.ndarray,
        kind: str | None = None,
        width: int = 0,
        is_category: bool = False,
    ) -> None:
        self.form, self.kind, self.width = form, kind or (None if form in ("text", "words") else form), width
        self.is_category, self._buffer = is_category, buffer
        self._offsets = offsets.data  # Indexing a memoryview is several times as fast as indexing an array.
        self._decode = _DECODERS[form]

    def raw(self, row: int) -> bytes | bytearray:
        return self._buffer[self._offsets[row] : self._offsets[row + 1]]

    def __getitem__(self, row: int) -> Any:
        value = self._decode(self.raw(row))
        return value.reshape(-1, self.width) if self.width else value

    def arguments_for(self, rows: np.ndarray) -> tuple[Any, ...]:
        """Those of a store that holds these rows alone."""
        parts = list(map(self.raw, rows.data))
        offsets = np.cumsum([0, *map(len, parts)])
        return self.form, bytearray().join(parts), offsets, self.kind, self.width, self.is_category


class _SideBySide:
    def __init__(self, stores: dict[str, Store]) -> None:
        self.stores = stores

    def __getitem__(self, row: Any) -> Any:
        return {name: store[row] for name, store in self.stores.items()}


class Column(Sequence[Any]):
    """Some rows of the inputs or the labels. It behaves as a list that cannot change, and copies nothing."""

    def __init__(self, items: Store | _SideBySide | list[Any], rows: np.ndarray) -> None:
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
        return len(self) == len(other) and all(map(_equal, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        shown = [show(item) for item in self[:3]]
        if len(self) > len(shown):
            shown.append(f"... {len(self) - len(shown):,} more")
        return f"[{', '.join(shown)}]"


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else bool(a == b)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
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

    _stores: dict[str, Store]
    _labels: list[Any]
    _label_form: LabelForm
    _origin: Callable[[int], str]
    _rows: np.ndarray
    _columns: Columns
    # By row, the labels that were respelled or made sets. As tokens or numbers, they need their case and repeats.
    _as_written: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def texts(self) -> Sequence[Any]:
        """Each input: a string, a list of words or ids, floats `[time, width]`, a number, or a dict of several."""
        store, *others = self._stores.values()
        return Column(_SideBySide(self._stores) if others else store, self._rows)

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
    def label_form(self) -> LabelForm:
        """Whether an example has "one" label, "several", one "per word" or frame, "numbers", "tokens" or "none"."""
        return self._label_form

    @property
    def task(self) -> str:
        """The task that `read` was given, or else the usual one for `label_form`.

        In the order of the forms, those are "classify", "multilabel", "tag", "regress", "generate" and "match".
        """
        return self._columns.task or USUAL_TASK[self._label_form]

    @property
    def has_ids(self) -> bool:
        """Whether the inputs are ids already, and so need no tokenizer."""
        return forms_of(self) == ["ids"]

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
        return (
            (self.texts[index], self._labels[rows]) if isinstance(rows, int) else dataclasses.replace(self, _rows=rows)
        )

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.texts, self.labels, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds these examples alone, and not the storage that they share."""
        stores = {name: store.arguments_for(self._rows) for name, store in self._stores.items()}
        origins = list(map(self._origin, self._rows.data))
        written = {at: self._as_written[row] for at, row in enumerate(self._rows.data) if row in self._as_written}
        return _restore, (stores, list(self.labels), self._label_form, origins, self._columns, written)

    def __repr__(self) -> str:
        return f"Dataset({count_of(len(self), 'example')}, {describe_labels(self)}, task={self.task!r})"

    def _repr_html_(self) -> str:
        columns = [*self.inputs.values(), self.labels]
        first = ([shortened(column[row]) for column in columns] for row in range(min(len(self), 5)))
        heading = [*(self._stores if self._columns.kinds else ["first texts"]), "label"]
        return block(repr(self), self._labels_table(), html_table(heading, first, left=range(len(heading))))

    def _labels_table(self) -> str:
        if self._label_form == "numbers" and len(self):
            targets = np.array(list(self.labels)).reshape(len(self), -1).T
            rows = ([f"{x:.4g}" for x in (own.min(), own.mean(), own.max(), own.std())] for own in targets)
            return html_table(["least target", "mean", "greatest", "standard deviation"], rows, left=())
        counts = label_counts(self).most_common()
        by_label = [[shortened(label), f"{count:,}"] for label, count in counts[:_LABELS_SHOWN]]
        if len(counts) > _LABELS_SHOWN:
            by_label.append([f"… {len(counts) - _LABELS_SHOWN:,} more", ""])
        return html_table(_COUNT_HEADINGS.get(self._label_form, ["label", "examples"]), by_label)


def _restore(
    stores: Any, labels: list[Any], form: LabelForm, origins: list[str], columns: Columns, written: dict[int, Any]
) -> Dataset:
    stores = {name: Store(*arguments) for name, arguments in stores.items()}
    return Dataset(stores, labels, form, origins.__getitem__, np.arange(len(labels)), columns, written)


def forms_of(examples: Dataset) -> list[Form]:
    return [store.form for store in examples._stores.values()]


def one_input(examples: Dataset, name: str) -> Dataset:
    """The examples without their other inputs."""
    return dataclasses.replace(examples, _stores={name: examples._stores[name]})


def stacked(examples: Dataset) -> Dataset:
    """The values of all inputs as those of one, with no labels: the first example's, then the second's, and so on."""
    stores = list(examples._stores.values())
    parts = [store.raw(row) for row in examples._rows.data for store in stores]
    return _unlabelled(examples, parts, lambda row: examples.origin(row // len(stores)))


def _unlabelled(like: Dataset, parts: list[Any], origin: Callable[[int], str]) -> Dataset:
    """Examples with these packed values, in the form of the first input of `like`."""
    first = next(iter(like._stores.values()))
    store = Store(first.form, bytearray().join(parts), np.cumsum([0, *map(len, parts)]), first.kind, first.width)
    columns = Columns(task=like._columns.task)
    return Dataset({"text": store}, [None] * len(parts), "none", origin, np.arange(len(parts)), columns)


def by_example(examples: Dataset) -> Dataset:
    """As `stacked`, for counting examples: the texts of each are joined, and a category that it repeats comes once."""
    stores = list(examples._stores.values())
    first = stores[0]
    rows = [[store.raw(row) for store in stores] for row in examples._rows.data]
    if first.is_category:
        parts = [value for row in rows for value in dict.fromkeys(map(bytes, row))]
    elif first.form == "text":
        parts = [b" ".join(row) for row in rows]
    elif first.form == "words":
        parts = [json.dumps([word for value in row for word in _DECODERS["words"](value)]).encode() for row in rows]
    else:
        return stacked(examples)
    return _unlabelled(examples, parts, lambda _: "the training examples")


def checksums(examples: Dataset) -> np.ndarray:
    """int32 `[examples, inputs]`: a number for each value, which equal values share in any process."""
    stores = examples._stores.values()
    found = [[zlib.crc32(store.raw(row)) for store in stores] for row in examples._rows.data]
    return np.array(found, np.uint32).reshape(len(examples), len(stores)).view(np.int32)


def describe_labels(examples: Dataset, noun: str = "label") -> str:
    if examples.label_form == "none":
        return "no labels"
    if examples.label_form == "numbers":
        return count_of(np.size(examples._labels[0]), "numeric target")
    return count_of(len(label_counts(examples)), "different target token" if examples.label_form == "tokens" else noun)


def input_hashes(examples: Dataset) -> np.ndarray | None:
    """A hash of each example's inputs, for this process. None if they are too plain for a repeat to mean anything."""
    stores = examples._stores.values()
    if all(store.form == "number" or store.is_category for store in stores):
        return None
    rows = zip(*(map(bytes, map(store.raw, examples._rows.data)) for store in stores), strict=True)
    return np.fromiter(map(hash, rows), np.int64, len(examples))


def label_counts(examples: Dataset) -> collections.Counter[str]:
    labels: Iterable[Any] = () if examples.label_form in ("numbers", "none") else examples.labels
    labels = map(str.split, labels) if examples.label_form == "tokens" else labels
    counts = collections.Counter(labels if examples.label_form == "one" else itertools.chain.from_iterable(labels))
    if examples.label_form == "per word":
        del counts[IGNORED_TAG]
    return counts


def first_with_label(examples: Dataset, labels: Collection[str]) -> tuple[str, str]:
    """The first of these labels to occur, and its example's origin."""
    found = ((label, number) for number, own in enumerate(examples.labels) for label in as_names(own))
    label, number = next(pair for pair in found if pair[0] in labels)
    return label, examples.origin(number)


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
    return digest.hexdigest()


def respelled(examples: Dataset, spelling: dict[str, str]) -> Dataset:
    """The same examples, with other names for these labels."""
    return dataclasses.replace(examples, _labels=respell(examples._labels, spelling))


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


def warn_of_overlap(trained_on: np.ndarray | None, data: Dataset, what: str) -> None:
    hashes = None if trained_on is None else input_hashes(data)
    if trained_on is not None and hashes is not None and len(seen := np.flatnonzero(np.isin(hashes, trained_on))):
        warnings.warn(
            f"{len(seen):,} of the {len(data):,} {what} texts also occur in the training data, first at "
            f"{data.origin(int(seen[0]))}. They make the score look better than it will be on new texts.",
            stacklevel=3,
        )
