"""Parquet files, with the names of the classes that Hugging Face keeps in their metadata."""

from collections.abc import Iterator
from typing import Any

from fnets._core import PathLike, import_extra, show, show_path
from fnets.data._reading.source import Record, Request, Source, rows_of
from fnets.data._reading.tables import BATCH, Table, arrow_class_names, table_records


def read_parquet(path: PathLike, request: Request) -> Source:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    name = show_path(path)

    def listed(column: Any) -> list[Any]:
        return (
            column.cast("string") if request.whole_rows and arrow.types.is_temporal(column.type) else column
        ).to_pylist()

    def records() -> Iterator[Record]:
        try:
            with parquet.ParquetFile(path) as file:
                schema = file.schema_arrow

                def rows(columns: list[int]) -> Iterator[tuple[Any, ...]]:
                    names = [schema.names[number] for number in columns]
                    for batch in file.iter_batches(BATCH, columns=names, use_threads=False):
                        yield from zip(*(listed(batch[name]) for name in names), strict=True)

                table = Table(schema.names, rows, lambda column: arrow_class_names(schema, column))
                yield from table_records(table, request, name)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(
                f"{name} is not a whole Parquet file ({show(str(error), 120)}). Write or download it again."
            ) from None

    return Source(name, records(), rows_of(name))
