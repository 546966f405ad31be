"""Data that has rows and columns already: data frames, Hugging Face datasets, dicts and lists."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from fnets._core import peek, show, show_all
from fnets.data._dataset import UNNAMED
from fnets.data._reading.columns import find_columns, key_of
from fnets.data._reading.label_studio import data_of, is_task, rows_of_tasks
from fnets.data._reading.pairs import have_scores, split_score
from fnets.data._reading.prodigy import accepted, key_of_labels
from fnets.data._reading.source import Item, Record, Request, Source, rows_of, text_getter

BATCH = 1024
_ITEMS_SEEN = 100  # Before their keys are judged, since the first few may lack the label.


def read_object(data: Any, request: Request) -> Source:
    is_of_hugging_face = any(cls.__module__.startswith("datasets.") for cls in type(data).__mro__)
    place = rows_of(None)
    if is_of_hugging_face and isinstance(data, Mapping):
        raise ValueError(
            f"This Hugging Face dataset has the splits {show_all(list(data))}. Pass one, as in data['train']."
        )
    if is_of_hugging_face and getattr(data, "features", None):
        records = _hugging_face(data, request)
    elif (of_a_frame := _frame_records(data, request)) is not None:
        records = of_a_frame
    elif isinstance(data, Mapping):
        records = _columnar(list(data), list(data.values()).__getitem__, request)
    elif _is_pair_of_columns(data) and request.pairs:
        rows = _side_by_side([cells_of(column, number) for number, column in enumerate(data)])
        records = item_records(enumerate(rows), request, "the data", place)
    elif _is_pair_of_columns(data):
        records = _pair_of_columns(data, request)
    elif isinstance(data, Iterable) and not isinstance(data, bytes | bytearray):
        records = item_records(numbered(data), request, "the data", place)
    else:
        raise TypeError(
            f"Cannot read examples from a value of type {type(data).__name__}. "
            "Pass a path, a data frame, (text, label) pairs, or a tuple (texts, labels)."
        )
    return Source("the data", records, place)


def _frame_records(data: Any, request: Request) -> Iterator[Record] | None:
    """The records of any library's data frame, which is computed if it is lazy. None for what is no data frame."""
    if isinstance(data, list | tuple | Mapping):  # These are spared the import.
        return None
    import narwhals

    # In pandas and in Arrow, columns may share a name. Narwhals refuses those, and takes no RecordBatch.
    if narwhals.dependencies.is_pyarrow_table(data) or type(data).__name__ == "RecordBatch":
        return _columnar(data.column_names, data.column, request, data.schema)
    if narwhals.dependencies.is_pandas_like_dataframe(data):
        return _columnar(list(data.columns), lambda number: data.iloc[:, number].array, request)
    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        return None
    return _columnar(frame.columns, lambda number: frame[:, number].to_native(), request)


def _own_copy(value: Any) -> Any:
    """With new arrays, lists and dicts. Texts and numbers cannot change, and are shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {key: _own_copy(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(entry if isinstance(entry, str | int | float) else _own_copy(entry) for entry in value)
    return value


def numbered(items: Iterable[Any]) -> Iterator[Item]:
    """The items are read ahead, so those of a stream are copied: it may overwrite an array that it has given."""
    return enumerate(items if isinstance(items, list | tuple) else map(_own_copy, items))


def arrow_class_names(schema: Any, column: str) -> tuple[str, ...]:
    """Those of a `ClassLabel`, or of a list of them, in the Arrow schema that `datasets` wrote."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"]))
    except (ValueError, TypeError, LookupError, AttributeError):
        return ()


class Table(NamedTuple):
    """Columns that are read a batch at a time, and may know the names of their classes."""

    names: list[str]
    rows: Callable[[list[int]], Iterator[tuple[Any, ...]]]  # Of these columns.
    class_names: Callable[[str], tuple[str, ...]]


def table_records(table: Table, request: Request, name: str) -> Iterator[Record]:
    texts, label = find_columns(table.names, request, name)
    if label is not None and not request.more_labels:
        request.found.class_names = table.class_names(table.names[label])
    if request.whole_rows:
        text, rows = text_getter(texts), table.rows(list(range(len(table.names))))
        return ((number, text(row), row) for number, row in enumerate(rows))
    text, rows = text_getter(range(len(texts))), table.rows(texts if label is None else [*texts, label])
    return ((number, text(row), None if label is None else row[-1]) for number, row in enumerate(rows))


def _from_tools(items: Iterable[Item], request: Request, name: str) -> tuple[Iterable[Item], Request]:
    """An annotation tool's tasks as plain rows, with the request for the column that has their labels."""
    head, items = peek(items, _ITEMS_SEEN if request.labelled else 1)
    label: str | int | None
    if head and is_task(head[0][1]):
        if not request.labelled:
            return data_of(items), request
        rows, label = rows_of_tasks(items, request, name)
        return rows, dataclasses.replace(request, label=label)
    if head and request.labelled and (label := key_of_labels([item for _, item in head], request)) is not None:
        request.found.is_filtered = True
        return accepted(items, label, request), dataclasses.replace(request, label=label)
    return items, request


def item_records(items: Iterable[Item], request: Request, name: str, place: Callable[[int], str]) -> Iterator[Record]:
    """Records from dicts, whose first one names the columns, or from (text, label) pairs."""
    items, request = _from_tools(items, request, name)
    head, items = peek(items, _ITEMS_SEEN if request.labelled else 1)
    keys: list[Any] = []
    is_scored = request.pairs and have_scores(item for _, item in head)
    for position, item in items:
        if isinstance(item, Mapping):
            if not keys:
                dicts = [other for _, other in head if isinstance(other, Mapping)] or [item]
                names = _names_in(dicts)
                texts, label = find_columns(names, request, name)
                keys, text_of, known = (
                    [names[i] for i in texts],
                    text_getter(range(len(texts))),
                    set(map(key_of, names)),
                )
                label_key = _ABSENT if label is None else names[label]
            cells = [_lookup(item, key, names, _ABSENT) for key in keys]
            for key, cell in zip(keys, cells, strict=True):
                if cell is _ABSENT:
                    raise ValueError(
                        f"There is no {show(key)} in {place(position)}, whose keys are: {show_all(list(item))}."
                    )
            if request.whole_rows:
                if not known.issuperset(map(key_of, item)):
                    request.notices.count("Left out keys that the first row lacks, in {rows}", position)
                yield position, text_of(cells), [_lookup(item, key, names) for key in names]
            else:
                yield position, text_of(cells), None if label_key is _ABSENT else _lookup(item, label_key, names)
        elif request.further_columns:
            raise ValueError(f"Expected a dict with the named columns in {place(position)}, but found {show(item)}.")
        elif request.pairs:
            yield position, *split_score(item, place(position), is_scored)
        elif not request.labelled:
            yield position, item[0] if is_annotated(item) else item, None
        elif (
            isinstance(item, Sized)
            and isinstance(item, Iterable)
            and not isinstance(item, str | bytes | set)
            and len(item) == 2
        ):
            text, label = item
            yield position, text, label
        else:
            raise ValueError(
                f"Expected a text with its label in {place(position)}, but found {show(item)}. "
                "Give (text, label) pairs or dicts; two lists go in a tuple, (texts, labels)."
            )


_ABSENT = object()


def is_annotated(item: Any) -> bool:
    """Whether it is one of spaCy's pairs, of a text and a dict."""
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping)


def _names_in(rows: list[Mapping[Any, Any]]) -> list[Any]:
    """The keys of all. Two spellings are one column, under the earlier, unless a row has both."""
    names: list[Any] = []
    for row in reversed(rows):
        absent = {key_of(name): at for at, name in enumerate(names) if name not in row}
        known = set(names)
        for key in (key for key in row if key not in known):
            if (at := absent.pop(key_of(key), None)) is None or any(key in x and names[at] in x for x in rows):
                names.append(key)
            else:
                names[at] = key
    return names


def _lookup(item: Mapping[Any, Any], key: Any, names: Container[Any], default: Any = None) -> Any:
    if key in item:
        return item[key]
    return next(
        (value for other, value in item.items() if key_of(other) == key_of(key) and other not in names), default
    )


def _is_pair_of_columns(data: Any) -> bool:
    """Whether this is (texts, labels), and not a tuple of two examples."""
    return (
        isinstance(data, tuple)
        and len(data) == 2
        and not isinstance(data[0], Mapping)
        and not all(isinstance(part, tuple) and len(part) == 2 for part in data)
    )


def _pair_of_columns(data: tuple[Any, Any], request: Request) -> Iterator[Record]:
    yield from _columnar(["text", "label"], data.__getitem__, request)
    request.found.columns = UNNAMED


def _columnar(names: list[Any], column: Callable[[int], Any], request: Request, schema: Any = None) -> Iterator[Record]:
    if not names:
        return
    chosen, label = find_columns(names, request, "the data")
    parts = [cells_of(column(i), names[i]) for i in chosen]
    texts = parts[0] if len(parts) == 1 else _side_by_side(parts)
    if label is None:
        yield from ((row, text, None) for row, text in enumerate(texts))
        return
    if not request.more_labels:
        request.found.class_names = arrow_class_names(schema, names[label])
    labels = cells_of(column(label), names[label])
    for row, (text, cell) in enumerate(itertools.zip_longest(texts, labels, fillvalue=_ABSENT)):
        if text is _ABSENT or cell is _ABSENT:
            longer = row + 1 + sum(1 for _ in itertools.islice(labels if text is _ABSENT else texts, 10_000_000))
            counts = (row, longer) if text is _ABSENT else (longer, row)
            raise ValueError("There are {:,} texts but {:,} labels. Give one label for each text.".format(*counts))
        yield row, text, cell


def _side_by_side(columns: list[Iterator[Any]]) -> Iterator[Any]:
    text = text_getter(range(len(columns)))
    for row, cells in enumerate(itertools.zip_longest(*columns, fillvalue=_ABSENT)):
        if any(cell is _ABSENT for cell in cells):
            raise ValueError(f"One of the text columns ends at row {row}, before the others. Make them equally long.")
        yield text(cells)


def cells_of(column: Any, name: object) -> Iterator[Any]:
    if hasattr(column, "columns"):  # A table, which would give its names.
        names = list(getattr(column, "column_names", column.columns))
        if len(names) != 1:
            raise TypeError(
                f"Expected one column for {show(name)}, but got a table of {show_all(names, 5)}. Pass one whole table "
                "instead, and name its columns with text= or inputs=, and label=."
            )
        column = column[names[0]]
    if hasattr(column, "to_pylist"):
        slices = (column.slice(start, BATCH).to_pylist() for start in range(0, len(column), BATCH))
        return itertools.chain.from_iterable(slices)
    if not isinstance(column, Iterable) and hasattr(column, "to_list"):  # A Ragged.
        column = column.to_list()
    if isinstance(column, str | bytes | Mapping | set) or not isinstance(column, Iterable):
        raise TypeError(f"The column {show(name)} must be a list with an entry for each example, not {show(column)}.")
    return iter(column)


def _hugging_face(data: Any, request: Request) -> Iterator[Record]:
    names = list(data.features)

    def rows(columns: list[int]) -> Iterator[tuple[Any, ...]]:
        chosen = [names[number] for number in columns]
        for batch in data.with_format(None).select_columns(chosen).iter(BATCH):
            yield from zip(*(batch[name] for name in chosen), strict=True)

    def class_names(column: str) -> tuple[str, ...]:
        return tuple(getattr(getattr(data.features[column], "feature", data.features[column]), "names", None) or ())

    yield from table_records(Table(names, rows, class_names), request, "the data")
