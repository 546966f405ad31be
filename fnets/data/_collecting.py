"""The last step of reading: the task parses each label, each input its cell, and all is packed into a Dataset."""

import array
import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fnets._examples import Dataset, Store, check_target_counts
from fnets.data._labels import settle_soft_labels, tidy_labels, with_one_form, with_open_labels
from fnets.data._numbers import numbers_of_cells
from fnets.data._packers import Packers
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import BadCell, Columns, count_of, is_blank, show


def _means_no_labels(reading: Reading) -> bool:
    """Whether an empty label cell says that none of the labels applies."""
    return reading.label_separator is not None and reading.form not in ("numbers", "tokens")


def is_unlabelled(example: RawExample, reading: Reading) -> bool:
    """Whether `collect` skips this example."""
    if reading.wanted.pairs or reading.has_no_targets or _means_no_labels(reading):
        return False
    with contextlib.suppress(BadCell):  # `collect` says what is wrong with it.
        return reading.parse_label(example.label) is None
    return False


def _label_of(example: RawExample, reading: Reading) -> Any:
    try:
        label = reading.parse_label(example.label)
    except BadCell as error:
        raise ValueError(f"The label in {reading.place(example.position)} {error}.") from None
    if label is None and _means_no_labels(reading):
        reading.notices.count("Read {rows} with an empty label cell as having none of the labels", example.position)
        return []
    if label == "":
        reading.notices.count("Read {rows} with an empty label cell as having a target of no tokens", example.position)
    return label


def _refuse_several_texts(cell: Any, position: int, reading: Reading) -> None:
    """A list of strings is about to be joined. It may be a pair of texts, and not the words of one."""
    if type(cell) not in (list, tuple) or len(cell) < 2 or not all(isinstance(part, str) for part in cell):
        return
    if (isinstance(cell, tuple) and len(cell) == 2) or any(" " in part.strip() for part in cell):
        raise ValueError(
            f"The input in {reading.place(position)} is several texts, {show(cell)}. To keep them apart, name each, "
            "as in inputs=['first', 'second']. To read them as one, join them beforehand."
        )


def _interned(label: Any) -> Any:
    """So that all rows share one string for each label."""
    if type(label) is str:
        return sys.intern(label)
    if isinstance(label, list):
        return list(map(_interned, label))
    return label


def collect(examples: Iterable[RawExample], reading: Reading) -> Dataset:
    packers = Packers(reading)
    positions = array.array("q")
    labels: list[Any] = []
    shares: dict[int, list[float]] = {}
    judged: dict[int, Collection[str]] = {}
    weights: list[Any] = []
    unlabelled = 0
    form = reading.form
    with contextlib.closing(packers):
        for example in examples:
            label = _label_of(example, reading)
            if reading.has_no_targets and is_blank(example.input):
                reading.notices.count("Skipped {rows} with no text", example.position)
                continue
            if label is None and not (reading.wanted.pairs or reading.has_no_targets):
                reading.notices.count("Skipped {rows} with no label", example.position)
                unlabelled += 1
                continue
            may_be_tags = isinstance(label, list) and form in (None, "per word") and not example.shares
            cells = packers.cells_of(example)
            if not may_be_tags and not reading.kinds:
                for cell in cells:
                    _refuse_several_texts(cell, example.position, reading)
            packers.add(cells, example.position, keeps_words=may_be_tags)
            if example.shares:
                shares[len(labels)] = example.shares
            if example.judged is not None:
                judged[len(labels)] = example.judged
            if reading.wanted.weight is not None:
                weights.append(example.weight)
            positions.append(example.position)
            if reading.has_named_labels:
                label = _interned(label)
            labels.append(label)
        stores = packers.finish(positions)
    if not labels:
        cause = "it is empty, or only a header"
        if unlabelled:
            cause = f"none of its {count_of(unlabelled, 'row')} has a label"
        raise ValueError(f"There are no examples in {reading.table.name}: {cause}.")
    columns = _columns_of(reading, stores, packers)
    origin = _origins(reading.table.place, positions)
    if reading.has_numbers:
        labels = _as_numbers(labels, origin, reading)
    written = labels
    soft_labels: dict[int, dict[str, float]] = {}
    if form == "numbers":
        check_target_counts(labels, origin)
    elif reading.has_named_labels:
        labels = tidy_labels(labels, origin, reading)
    if shares:
        labels, soft_labels = settle_soft_labels(labels, shares, reading.expected_form, origin)
    form, labels = with_one_form(labels, stores, reading, origin)
    if judged and form == "several":
        soft_labels = with_open_labels(labels, soft_labels, judged, origin)
    changed = {row: label for row, label in enumerate(written) if label != labels[row] and row not in shares}
    rows = np.arange(len(labels))
    return Dataset(
        stores, labels, form, origin, rows, columns, changed, soft_labels, _as_weights(weights, origin, reading)
    )


def _as_numbers(labels: list[list[Any] | None], origin: Callable[[int], str], reading: Reading) -> list[Any]:
    """A float or a list of them for each row of cells. The cells of one target are a column, with one notation."""
    rows = [row for row, cells in enumerate(labels) if cells is not None]
    filled = list(filter(None, labels))
    check_target_counts(filled, lambda number: origin(rows[number]))
    columns = [
        numbers_of_cells(cells, reading.notation, lambda number: f"The label in {origin(rows[number])}").tolist()
        for cells in zip(*filled, strict=True)
    ]
    numbers: list[Any] = [None] * len(labels)
    for row, *targets in zip(rows, *columns, strict=True):
        numbers[row] = targets if len(targets) > 1 else targets[0]
    return numbers


def _as_weights(cells: list[Any], origin: Callable[[int], str], reading: Reading) -> np.ndarray | None:
    if not cells:
        return None
    weights = numbers_of_cells(cells, reading.notation, lambda row: f"The weight in {origin(row)}")
    bad = np.flatnonzero(~(weights >= 0)).tolist()
    if bad:
        raise ValueError(
            f"The weight in {origin(bad[0])} is {show(cells[bad[0]])}. Give each example a number of at least 0."
        )
    return weights


def _origins(place: Callable[[int], str], positions: Sequence[int]) -> Callable[[int], str]:
    """A function of its own, so that a Dataset does not keep its source alive."""
    return lambda row: place(positions[row])


def _columns_of(reading: Reading, stores: dict[str, Store], packers: Packers) -> Columns:
    choice = reading.choice
    labels = reading.names_of(choice.labels)
    text = reading.names_of(choice.inputs)
    series: str | bool | None = None
    if choice.is_wide:
        text = ()
        series = True
    elif choice.series is not None:
        text = tuple(str(reading.table.columns[column]) for column in choice.inputs)
        series = str(reading.table.columns[choice.series])
    elif packers.are_named and not (reading.wanted.pairs and text):  # A column of lists gives several texts.
        text = tuple(stores)
    label: str | tuple[str, ...] | None = labels or None
    if len(labels) == 1:
        label = labels[0]
    kinds: tuple[str, ...] = ()
    if packers.are_named or reading.kinds:
        kinds = tuple(store.kind or "text" for store in stores.values())
    task = None if reading.task is None else reading.task.name
    return Columns(
        text=text,
        label=label,
        kinds=kinds,
        task=task,
        series=series,
        notations=tuple(packer.notation for packer in packers.by_name.values()),
    )
