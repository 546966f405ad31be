"""Parquet files, with the names of the classes that Hugging Face keeps in their metadata."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from fnets._tables.formats.base import Format
from fnets._tables.objects import arrow_class_names, arrow_declared
from fnets._tables.options import Query
from fnets._tables.table import Table, rows_of
from fnets.runtime import ROWS_AT_ONCE, PathLike, import_extra, open_file, show, show_path


@contextlib.contextmanager
def read_parquet(path: PathLike, query: Query) -> Iterator[Table]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    name = show_path(path)

    @contextlib.contextmanager
    def refusing_damage() -> Iterator[None]:
        try:
            yield
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(
                f"{name} is not a whole Parquet file ({show(str(error), 120)}). Write or download it again."
            ) from None

    def listed(column: Any) -> list[Any]:
        if arrow.types.is_temporal(column.type) and getattr(column.type, "unit", None) == "ns":
            column = column.cast("string")  # Python has no type for nanoseconds.
        return column.to_pylist()

    def rows(columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        names = [all_names[column] for column in columns]
        with refusing_damage():
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=list(dict.fromkeys(names)), use_threads=False):
                cells = dict(zip(batch.schema.names, map(listed, batch.columns), strict=True))
                yield from zip(*(cells[name] for name in names), strict=True)

    with open_file(path) as stream:
        with refusing_damage():
            file = parquet.ParquetFile(stream)
            schema = file.schema_arrow
        all_names = schema.names
        class_names = arrow_class_names(schema)
        yield Table(
            name,
            all_names,
            lambda columns: enumerate(rows(columns)),
            rows_of(name),
            class_names=class_names,
            declared=arrow_declared(schema),
        )


def _starts_like_parquet(path: PathLike) -> bool:
    if not os.path.isfile(path):  # Looking into a pipe would use up its first bytes.
        return False
    with open_file(path) as file:
        return file.read(5) == b"PAR1\x15"


FORMATS = [Format("parquet", read_path=read_parquet, suffixes=(".parquet",), options=(), has_path=_starts_like_parquet)]
