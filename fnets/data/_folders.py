"""A folder for each class, and in it a file for each text."""

import bisect
import os
from collections.abc import Iterator

from fnets._files import PathLike
from fnets._messages import show_all, show_path
from fnets.data._lines import open_lines
from fnets.data._notices import MAX_LENGTH, too_long
from fnets.data._source import Record, Request, Source

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_UNLABELLED = "unsup"  # As in IMDB's download.


def read_folders(root: PathLike, request: Request) -> Source:
    classes = [name for name in _entries(root) if name != _UNLABELLED and os.path.isdir(os.path.join(root, name))]
    if not classes:
        held = show_all(_entries(root), 5) or "nothing"
        raise ValueError(
            f"The folder {show_path(root)} has no folder for each class; it holds {held}. "
            "Give the name of a file, or put each class's texts in a folder named after it."
        )
    starts = [0]
    listings: list[bytes] = []  # One string for each class, as a string for each file would outweigh the rest.

    def place(position: int) -> str:
        index = bisect.bisect_right(starts, position) - 1
        file = os.fsdecode(listings[index].split(b"\0")[position - starts[index]])
        return f"the file {show_path(os.path.join(root, classes[index], file))}"

    def records() -> Iterator[Record]:
        for label in classes:
            folder = os.path.join(root, label)
            files = _entries(folder)
            listings.append(os.fsencode("\0".join(files)))
            if not files:
                request.notices.add(f"The folder {show_path(folder)} is empty, so its class has no examples.")
            for position, file in enumerate(files, starts[-1]):
                yield position, _text_of(os.path.join(folder, file), request.encoding), label
            starts.append(starts[-1] + len(files))

    for label in classes:
        with os.scandir(os.path.join(root, label)) as entries:
            inner = next((entry.path for entry in entries if entry.is_dir() and _counts(entry.name)), None)
        if inner:
            raise ValueError(
                f"{show_path(inner)} is a folder, where a class's texts should be. Give the folder that holds a folder "
                f"for each class, perhaps {show_path(os.path.join(root, 'train' if 'train' in classes else label))}."
            )
    return Source(show_path(root), records(), place)


def _counts(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _entries(folder: PathLike) -> list[str]:
    return sorted(filter(_counts, os.listdir(folder)))


def _text_of(path: str, encoding: str | None) -> str:
    parts, size = [], 0
    with open_lines(path, encoding) as lines:
        for line in lines:
            size += len(line)
            if size > MAX_LENGTH + 2:
                raise too_long(f"The text in {lines.name}")
            parts.append(line)
    return "".join(parts).rstrip("\r\n")
