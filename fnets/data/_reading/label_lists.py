"""Labels that an option decodes: lists in a cell of text, by the task, and numbers, by their names."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fnets._core import count_of, show
from fnets.data._dataset import IGNORED_TAG
from fnets.data._reading.label_columns import flag_of
from fnets.data._reading.source import BadCell, Record, Request, Source, peek, plain
from fnets.data._reading.structure import annotation_in, is_printed_list, printed_list

_ROWS_SEEN = 100


def _converted(source: Source, convert: Callable[[Any, Any], tuple[Any, Any]]) -> Iterator[Record]:
    for position, cell, label in source.records:
        try:
            cell, label = convert(cell, label)
        except BadCell as error:
            raise ValueError(f"A cell in {source.place(position)} {error}.") from None
        yield position, cell, label


def with_lists(source: Source, request: Request) -> Iterator[Record]:
    form, separator = request.expected_form, request.label_separator

    def convert(cell: Any, label: Any) -> tuple[Any, Any]:
        if type(label) is not str or label.startswith("{"):
            label = choices if isinstance(choices := annotation_in(label), list) else label  # Label Studio's.
        if form == "per word" and isinstance(label, str) and label.strip():
            is_printed = is_printed_list(label)
            label = printed_list(label) if is_printed else label.split(separator)
            if isinstance(cell, str) and not request.kinds:
                cell = printed_list(cell) if is_printed and is_printed_list(cell) else cell.split()
        elif is_printed_list(label) and (form == "several" or request.label_names):
            label = printed_list(label)
        if form == "one" and not isinstance(label, str) and isinstance(items := plain(label), list) and len(items) < 2:
            label = items[0] if items else None
        return cell, label

    return _converted(source, convert)


def _are_flags(records: list[Record], names: Sequence[str], request: Request) -> bool:
    """Whether each label is a row with a 0 or a 1 for each name, and not a list of numbers."""
    if request.expected_form == "per word" or not all(isinstance(cell, str | tuple) for _, cell, _ in records):
        return False
    rows = [label.tolist() if hasattr(label, "tolist") else label for _, _, label in records]
    return all(isinstance(x, list | tuple) and len(x) == len(names) and None not in map(flag_of, x) for x in rows)


def with_names(source: Source, request: Request) -> Iterator[Record]:
    """A negative number is no label, or a tag to ignore, as it is for Hugging Face."""
    head, records = peek(source.records, _ROWS_SEEN if request.label_names else 1)
    names, known = request.label_names or request.found.class_names, request.trained.model_labels
    if not names or (known and not request.label_names and all(map(str.isdigit, known))):  # It learned the numbers.
        return records
    are_flags = bool(request.label_names) and _are_flags(head, names, request)

    def name_of(item: Any) -> str | None:
        if not (value := plain(item)):
            return None
        if not isinstance(value, str) or not re.fullmatch(r"\s*-?\d{1,9}\s*", value) or int(value) >= len(names):
            raise BadCell(f"has the label {show(value)}, but the names are for the numbers 0 to {len(names) - 1}")
        return names[int(value)] if int(value) >= 0 else None

    def convert(cell: Any, label: Any) -> tuple[Any, Any]:
        value = plain(label)
        if isinstance(value, str) and request.label_separator:
            value = [part for part in value.split(request.label_separator) if part.strip()]
        if not isinstance(value, list):
            return cell, name_of(value)
        if not are_flags:
            return cell, [name_of(item) or IGNORED_TAG for item in value]
        if len(value) != len(names) or None in map(flag_of, value):
            raise BadCell(f"is {show(value)}, but the rows above have {count_of(len(names), 'flag')} of 0 or 1")
        own = [name for name, flag in zip(names, value, strict=True) if flag_of(flag)]
        return cell, own[0] if len(own) == 1 and request.expected_form == "one" else own

    return _converted(Source(source.name, records, source.place), convert)
