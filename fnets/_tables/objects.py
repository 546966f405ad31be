"""Tables from what is in memory: data frames, Hugging Face's datasets, dicts of columns, and lists."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnets._tables.items import table_of_items
from fnets._tables.options import Query
from fnets._tables.table import Choice, Declared, Item, Row, Table, labelled_texts, rows_of
from fnets.runtime import ROWS_AT_ONCE, cells_of, count_of, show, show_all

_NAME = "the data"


class _End:
    """What follows a column's last cell."""


_END = _End()


def table_of_object(data: Any, query: Query) -> Table:
    is_of_hugging_face = any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)
    if is_of_hugging_face and isinstance(data, Mapping):
        raise ValueError(
            f"This Hugging Face dataset has the splits {show_all(list(data))}. Pass one, as in data['train']."
        )
    if is_of_hugging_face and getattr(data, "features", None):
        return _hugging_face_table(data)
    if isinstance(data, Mapping):
        return _table_of_columns(list(data), list(data.values()).__getitem__)
    if _is_pair_of_columns(data):
        table = _table_of_columns(["text", "label"], data.__getitem__)
        if query.wanted.pairs:
            return table_of_items(table.rows([0, 1]), query, _NAME, table.place)
        return dataclasses.replace(table, choice=Choice([0], [1]))
    if not isinstance(data, list | tuple):
        frame = _table_of_frame(data)
        if frame is not None:
            return frame
    if isinstance(data, Iterable) and not isinstance(data, bytes | bytearray):
        return table_of_items(numbered(data), query, _NAME, rows_of(None))
    raise TypeError(
        f"Cannot read examples from a value of type {type(data).__name__}. "
        "Pass a path, a data frame, (text, label) pairs, or a tuple (texts, labels)."
    )


def _table_of_frame(data: Any) -> Table | None:
    """The table of any library's data frame, which is computed if it is lazy. None for any other object."""
    import narwhals

    # In pandas and in Arrow, columns may share a name. Narwhals refuses those, and takes no RecordBatch.
    if narwhals.dependencies.is_pyarrow_table(data) or type(data).__name__ == "RecordBatch":
        table = _table_of_columns(data.column_names, data.column)
        class_names = arrow_class_names(data.schema)
        return dataclasses.replace(table, class_names=class_names, declared=arrow_declared(data.schema))
    if narwhals.dependencies.is_pandas_like_dataframe(data):
        return _table_of_columns(list(data.columns), [column.array for _, column in data.items()].__getitem__)
    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        return None
    return _table_of_columns(frame.columns, [column.to_native() for column in frame.iter_columns()].__getitem__)


def _table_of_columns(names: list[Any], column: Callable[[int], Any]) -> Table:
    if not names:
        return labelled_texts(_NAME, (), rows_of(None))

    def rows(columns: Sequence[int]) -> Iterator[Row]:
        cells = [cells_of(column(number), names[number]) for number in columns]
        for position, row in enumerate(itertools.zip_longest(*cells, fillvalue=_END)):
            if _End in map(type, row):
                short = next(names[number] for number, cell in zip(columns, row, strict=True) if cell is _END)
                long = next(names[number] for number, cell in zip(columns, row, strict=True) if cell is not _END)
                raise ValueError(
                    f"The column {show(short)} ends after {count_of(position, 'row')}, but {show(long)} goes on. Give "
                    "each column an entry for each example."
                )
            yield position, row

    def declared(number: int) -> Declared | None:
        own = column(number)
        return _declared_by(getattr(own, "dtype", getattr(own, "type", None)))

    return Table(_NAME, names, rows, rows_of(None), declared=declared)


def _declared_by(dtype: Any) -> Declared | None:
    """pandas, Polars and Arrow each have their own classes for types, but print them alike."""
    name = str(dtype).lower()
    if name.startswith(("categor", "enum", "dictionary")):
        return "category"
    if name.startswith(("str", "large_string")) and not name.startswith("struct"):
        return "string"
    return None


def arrow_declared(schema: Any) -> Callable[[int], Declared | None]:
    """`Table.declared`. Parquet gives a category of numbers back as numbers, but pandas has left a note of it."""
    noted = (schema.pandas_metadata or {}).get("columns", ())
    categories = {column.get("field_name") for column in noted if column.get("pandas_type") == "categorical"}
    fields = list(schema)

    def declared(column: int) -> Declared | None:
        if fields[column].name in categories:
            return "category"
        return _declared_by(fields[column].type)

    return declared


def _hugging_face_table(data: Any) -> Table:
    names = list(data.features)

    def rows(columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        chosen = [names[number] for number in columns]
        for batch in data.with_format(None).select_columns(list(dict.fromkeys(chosen))).iter(ROWS_AT_ONCE):
            yield from zip(*(batch[name] for name in chosen), strict=True)

    def class_names(column: int) -> tuple[str, ...]:
        feature = data.features[names[column]]
        feature = getattr(feature, "feature", feature)  # A list has the feature of its items.
        return tuple(getattr(feature, "names", None) or ())

    return Table(_NAME, names, lambda columns: enumerate(rows(columns)), rows_of(None), class_names=class_names)


def arrow_class_names(schema: Any) -> Callable[[int], tuple[str, ...]]:
    """`Table.class_names`, for a `ClassLabel` or a list of them in the Arrow schema that `datasets` wrote."""
    names = schema.names
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (ValueError, TypeError, LookupError):
        features = {}

    def class_names(column: int) -> tuple[str, ...]:
        try:
            feature = features[names[column]]
            if isinstance(feature, list):
                feature = feature[0]
            else:
                feature = feature.get("feature", feature)
            return tuple(map(str, feature["names"]))
        except (TypeError, LookupError, AttributeError):
            return ()

    return class_names


def _is_pair_of_columns(data: Any) -> bool:
    """Whether this is (texts, labels), and not a tuple of two examples."""
    return (
        isinstance(data, tuple)
        and len(data) == 2
        and not isinstance(data[0], Mapping)
        and not all(isinstance(part, tuple) and len(part) == 2 for part in data)
    )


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
    """Each item with its position. A stream's items are copied, as they are read ahead and it may reuse an array."""
    if isinstance(items, list | tuple):
        return enumerate(items)
    return enumerate(map(_own_copy, items))
