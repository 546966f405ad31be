"""Reading a stream of examples in blocks, in any order, while each example keeps its row in the stream."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from fnets.data._cells import BadCell, labels_of
from fnets.data._collect import collect
from fnets.data._dataset import Dataset
from fnets.data._source import Record, Request, Source, rows_of
from fnets.data._tables import item_records

_NAME, _PLACE = "the stream", rows_of(None)


def _is_unlabelled(record: Record) -> bool:
    with contextlib.suppress(BadCell):  # `read_records` says what is wrong with it.
        return labels_of(record[2], None) is None
    return False


def records_of(items: Iterable[Any]) -> Iterator[Record]:
    """A record for each pair or dict that has a label, so that n records make n examples."""
    warned = False
    for record in item_records(enumerate(items), Request(), _NAME, _PLACE):
        if not _is_unlabelled(record):
            yield record
        elif not warned:
            warned = True
            warnings.warn(f"Skipping the stream's rows with no label; the first is {_PLACE(record[0])}.", stacklevel=2)


def read_records(records: list[Record]) -> Dataset:
    request = Request()
    data = collect(Source(_NAME, records, _PLACE), request, None)
    for message in request.notices.messages(_PLACE):
        warnings.warn(message, stacklevel=2)
    return data
