"""Several label columns: a yes or a no for each label, or several numbers to regress on."""

from collections.abc import Iterator
from typing import Any

from fnets._core import as_names, show
from fnets.data._reading.source import BadCell, Parts, Record, Request, Source, plain

_FLAGS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "0.0", "false", "no", "n", ""], False)


def flag_of(cell: Any) -> bool | None:
    """None if it is neither a yes nor a no. An empty cell is a no."""
    try:
        value = plain(cell) or ""
    except BadCell:
        return None
    return _FLAGS.get(value.strip().lower()) if isinstance(value, str) else None


def with_label_columns(source: Source, request: Request) -> Iterator[Record]:
    """Readers hand over the further label columns after the inputs."""
    more = len(request.more_labels)
    for position, cells, label in source.records:
        inputs, labels = cells[0] if len(cells) == more + 1 else Parts(cells[:-more]), [label, *cells[-more:]]
        if not request.has_named_labels:
            yield position, inputs, labels
            continue
        names = as_names(request.found.columns.label or list(map(str, (request.label, *request.more_labels))))
        if None in (flags := list(map(flag_of, labels))):
            raise ValueError(
                f"The column {show(names[flags.index(None)])} has {show(labels[flags.index(None)])} in "
                f"{source.place(position)}. With a column for each label, write 1 or 0. If the columns are numbers to "
                "predict, give task='regress' (--task regress)."
            )
        if request.label_names:
            yield position, inputs, list(map(int, map(bool, flags)))
        else:
            yield position, inputs, [name for name, flag in zip(names, flags, strict=True) if flag]
