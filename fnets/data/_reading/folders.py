"""A file for each text: in a folder for each class or, if no labels are wanted, all in one folder."""

import bisect
import os
from collections.abc import Iterator

from fnets._core import PathLike, show_all, show_path
from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.lines import NotText, open_lines, suffix_of
from fnets.data._reading.source import Record, Request, Source

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}
_SPLITS = {"train", "training", "dev", "val", "valid", "validation", "eval", "test", "testing"}
_UNLABELLED = "unsup"  # As in IMDB's download.


def read_folders(root: PathLike, request: Request) -> Source:
    classes = [name for name in _entries(root) if name != _UNLABELLED and os.path.isdir(os.path.join(root, name))]
    _refuse_tables(root, classes, request)
    if ignored := [name for name in ("format", "text", "label") if getattr(request, name) not in (None, ())]:
        request.notices.add(
            f"Left out the option {show_all(ignored)}, since {show_path(root)} is a folder, with a text in each file. "
            "To read a table, give its file."
        )
    request.found.header = ["file", "text"]
    beside = [] if request.labelled else [name for name in _entries(root) if os.path.isfile(os.path.join(root, name))]
    if beside and classes:
        request.notices.add(
            f"Read the folders in {show_path(root)}, but not the files beside them: {show_all(beside, 3)}."
        )
    elif beside:
        classes = [""]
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
            files = _entries(folder) if label else beside
            listings.append(os.fsencode("\0".join(files)))
            if not files:
                request.notices.add(f"The folder {show_path(folder)} is empty, so its class has no examples.")
            for position, file in enumerate(files, starts[-1]):
                text = _text_of(os.path.join(folder, file), request.encoding)
                yield position, text, label if request.labelled else [os.path.join(label, file), text]
            starts.append(starts[-1] + len(files))

    for label in filter(None, classes):
        with os.scandir(os.path.join(root, label)) as entries:
            inner = next((entry.path for entry in entries if entry.is_dir() and _counts(entry.name)), None)
        if inner:
            raise ValueError(
                f"{show_path(inner)} is a folder, where a class's texts should be. Give the folder that holds a folder "
                f"for each class, perhaps {show_path(os.path.join(root, 'train' if 'train' in classes else label))}."
            )
    return Source(show_path(root), records(), place)


def _refuse_tables(root: PathLike, classes: list[str], request: Request) -> None:
    folder, are_splits = os.fspath(root), _SPLITS.issuperset(map(str.lower, classes))
    while classes:  # Down to the first files.
        folder = os.path.join(folder, classes[0])
        with os.scandir(folder) as entries:
            classes = sorted(e.name for e in entries if e.is_dir(follow_symlinks=False) and _counts(e.name))
    suffixes = {suffix_of(name) for name in _entries(folder)[:20] if not name.startswith("_")}
    if request.format == "parquet" or suffixes == {".parquet"}:
        raise ValueError(
            f"{show_path(root)} is a folder of Parquet files. Give one file, or in Python pass "
            "fnets.read(pyarrow.parquet.read_table(path))."
        )
    tables = f"The folder {show_path(folder)} holds tables: {show_all(_entries(folder), 5)}."
    if are_splits and suffixes & _TABLES:
        raise ValueError(f"{tables} Give one file.")
    if suffixes and suffixes <= _TABLES:
        request.notices.add(f"{tables} Read each as one text. If their rows are the examples, give one file.")


def _counts(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _entries(folder: PathLike) -> list[str]:
    return sorted(filter(_counts, os.listdir(folder)))


def _text_of(path: str, encoding: str | None) -> str:
    parts, size = [], 0
    try:
        with open_lines(path, encoding) as lines:
            for line in lines:
                size += len(line)
                if size > MAX_LENGTH + 2:
                    raise too_long(f"The text in {lines.name}")
                parts.append(line)
    except NotText:
        raise ValueError(
            f"{show_path(path)} is not a text file. Move it out of the folder, or put its plain text in its place."
        ) from None
    return "".join(parts).rstrip("\r\n")
