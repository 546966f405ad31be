"""The `.ts` files of the UCR and UEA archives, of aeon and of sktime.

Lines with `@` describe the data, and each line after `@data` is a series. Commas separate a channel's values, and
colons the channels and the label.
"""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from fnets._tables.formats.base import Format
from fnets._tables.options import Query
from fnets._tables.table import Declared, Row, Table, labelled_texts, lines_of
from fnets.runtime import Lines, show, without_closing_gaps

_STAMPED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")


def _description(lines: Iterator[tuple[int, str]], name: str) -> dict[str, list[str]]:
    """The words after each identifier, up to `@data`."""
    description: dict[str, list[str]] = {}
    for number, line in lines:
        if line.strip().lower() == "@data":
            return description
        if not line.lstrip().startswith("@"):
            raise ValueError(f"Line {number} of {name} comes before '@data', but starts with neither '@' nor '#'.")
        identifier, *words = line.lower().split()
        description[identifier] = words
    raise ValueError(f"{name} has no line '@data', after which a .ts file has its series.")


def _values(channel: str) -> np.ndarray:
    """`[time]`. A `?` is a missing value."""
    if not channel.strip():
        return np.zeros(0)
    return np.array(channel.replace("?", "nan").split(","), float)


def _frames(channels: list[str], where: str) -> np.ndarray:
    """`[time, channels]`."""
    try:
        values = [_values(channel) for channel in channels]
    except ValueError as error:
        raise ValueError(f"The series in {where} has a value that is not a number ({show(str(error), 80)}).") from None
    if len(set(map(len, values))) > 1:
        lengths = ", ".join(str(len(channel)) for channel in values)
        raise ValueError(f"The channels in {where} have different lengths: {lengths}. Give each a value for each step.")
    return without_closing_gaps(np.stack(values, 1))


def read_time_series(lines: Lines, query: Query) -> Table:
    name = lines.name
    place = lines_of(name)
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip() and not line.lstrip().startswith(("#", "%")))
    description = _description(filled, name)
    has_targets = description.get("@targetlabel", [])[:1] == ["true"]
    has_labels = has_targets or description.get("@classlabel", [])[:1] == ["true"]

    def rows() -> Iterator[Row]:
        for number, line in filled:
            channels = _STAMPED_VALUE.sub(r"\1", line.strip()).split(":")
            label = channels.pop().strip() if has_labels else None
            if not channels:
                raise ValueError(f"There is no ':' before a label in {place(number)}. Is the file cut short?")
            yield number, (_frames(channels, place(number)), label)

    declared: list[Declared | None] = ["frames", "target" if has_targets else "category"]
    return dataclasses.replace(labelled_texts(name, rows(), place), declared=declared.__getitem__)


FORMATS = [Format("ts", read_time_series, suffixes=(".ts",))]
