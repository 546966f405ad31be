"""The last step of reading: the task parses each label, each input its cell, and all is packed into a Dataset."""

import array
import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fnets._examples import Columns, Dataset, Store, check_target_counts
from fnets.data._labels import settle_soft_labels, tidy_labels, with_one_form
from fnets.data._packing import Packers
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import BadCell, count_of, number_or_infinity, show

MISSING_TEXT = "Read {rows} whose text is missing as an empty text"


def _means_no_labels(reading: Reading) -> bool:
    """Whether an empty label cell says that none of the labels applies."""
    return reading.label_separator is not None and reading.form not in ("numbers", "tokens")


def is_unlabelled(example: RawExample, reading: Reading) -> bool:
    """Whether `collect` skips this example."""
    if reading.wanted.pairs or _means_no_labels(reading):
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


def _weight_of(example: RawExample, reading: Reading) -> float:
    weight = number_or_infinity(example.weight)
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"The weight in {reading.place(example.position)} is {show(example.weight)}. Give each example a number "
            "of at least 0."
        )
    return weight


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
    weights = array.array("d")
    unlabelled = 0
    form = reading.form
    with contextlib.closing(packers):
        for example in examples:
            label = _label_of(example, reading)
            if label is None and not reading.wanted.pairs:
                reading.notices.count("Skipped {rows} with no label", example.position)
                unlabelled += 1
                continue
            may_be_tags = isinstance(label, list) and form in (None, "per word") and not example.shares
            for packer, cell in packers.split(example):
                if not (may_be_tags or reading.kinds):
                    _refuse_several_texts(cell, example.position, reading)
                if not packer.add(cell, example.position, keeps_words=may_be_tags) and not packers.are_named:
                    reading.notices.count(MISSING_TEXT, example.position)
            if example.shares:
                shares[len(labels)] = example.shares
            if reading.wanted.weight is not None:
                weights.append(_weight_of(example, reading))
            positions.append(example.position)
            labels.append(label if form == "tokens" else _interned(label))
        stores = {name: packer.finish(positions) for name, packer in packers.by_name.items()}
    if not labels:
        cause = "it is empty, or only a header"
        if unlabelled:
            cause = f"none of its {count_of(unlabelled, 'row')} has a label"
        raise ValueError(f"There are no examples in {reading.table.name}: {cause}.")
    columns = _columns_of(reading, stores, packers.are_named)
    origin = _origins(reading.table.place, positions)
    written = labels
    soft_labels: dict[int, dict[str, float]] = {}
    if form == "numbers":
        check_target_counts(labels, origin)
    elif reading.has_named_labels:
        labels = tidy_labels(labels, origin, reading)
    if shares:
        labels, soft_labels = settle_soft_labels(labels, shares, reading.expected_form, origin)
    form, labels = with_one_form(labels, stores, reading, origin)
    changed = {row: label for row, label in enumerate(written) if label != labels[row] and row not in shares}
    rows = np.arange(len(labels))
    return Dataset(
        stores, labels, form, origin, rows, columns, changed, soft_labels, np.array(weights) if weights else None
    )


def _origins(place: Callable[[int], str], positions: Sequence[int]) -> Callable[[int], str]:
    """A function of its own, so that a Dataset does not keep its source alive."""
    return lambda row: place(positions[row])


def _columns_of(reading: Reading, stores: dict[str, Store], are_named: bool) -> Columns:
    labels = reading.names_of(reading.choice.labels)
    kinds = tuple(store.kind or "text" for store in stores.values())
    return Columns(
        text=tuple(stores) if are_named else reading.names_of(reading.choice.inputs),
        label=labels if len(labels) > 1 else next(iter(labels), None),
        kinds=kinds if are_named or reading.kinds else (),
        task=None if reading.task is None else reading.task.name,
    )
