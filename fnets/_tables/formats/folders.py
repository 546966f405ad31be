"""A file for each text: in a folder for each class or, if no labels are wanted, all in one folder."""

import bisect
import contextlib
import os
from collections.abc import Iterator

from fnets._tables.formats.base import Format
from fnets._tables.options import Query
from fnets._tables.table import Choice, Row, Table, picker
from fnets.runtime import MAX_LENGTH, NotText, PathLike, open_lines, show_all, show_path, suffix_of, too_long

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}
_SPLITS = {"train", "training", "dev", "val", "valid", "validation", "eval", "test", "testing"}
_UNLABELLED = "unsup"  # As in IMDB's download.


@contextlib.contextmanager
def read_folders(root: PathLike, query: Query) -> Iterator[Table]:
    classes = _class_folders(root, query)
    starts = [0]
    listings: list[bytes] = []  # One string for each class, as a string for each file would outweigh the rest.

    def place(position: int) -> str:
        index = bisect.bisect_right(starts, position) - 1
        file = os.fsdecode(listings[index].split(b"\0")[position - starts[index]])
        return f"the file {show_path(os.path.join(root, classes[index], file))}"

    def rows() -> Iterator[Row]:
        for label in classes:
            folder = os.path.join(root, label)
            files = _entries(folder) if label else _files_in(root)
            listings.append(os.fsencode("\0".join(files)))
            if not files:
                query.notices.add(f"The folder {show_path(folder)} is empty, so its class has no examples.")
            for position, file in enumerate(files, starts[-1]):
                text = _text_of(os.path.join(folder, file), query.options.encoding)
                yield position, (os.path.join(label, file), text, label)
            starts.append(starts[-1] + len(files))

    yield Table(
        show_path(root),
        ["file", "text", "label"],
        picker(rows()),
        place,
        choice=Choice([1], [2]),
        has_used_options=True,
    )


def _files_in(folder: PathLike) -> list[str]:
    return [name for name in _entries(folder) if os.path.isfile(os.path.join(folder, name))]


def _class_folders(root: PathLike, query: Query) -> list[str]:
    """The classes' names. An empty name stands for the root itself, if it holds the texts and no labels are wanted."""
    wanted = query.wanted
    classes = [name for name in _entries(root) if name != _UNLABELLED and os.path.isdir(os.path.join(root, name))]
    _refuse_tables(root, classes, query.options.format)
    if query.options.format not in (None, "folder") or wanted.labels or wanted.inputs not in ((), ("text",)):
        raise ValueError(
            f"{show_path(root)} is a folder, with a text in each file, so the options format, text and label cannot "
            "apply. Leave them out or, to read a table, give its file."
        )
    beside = [] if wanted.labelled else _files_in(root)
    if beside and not classes:
        return [""]
    if beside:
        query.notices.add(
            f"Read the folders in {show_path(root)}, but not the files beside them: {show_all(beside, 3)}."
        )
    if not classes:
        raise ValueError(
            f"The folder {show_path(root)} has no folder for each class; it holds "
            f"{show_all(_entries(root), 5) or 'nothing'}. Give the name of a file, or put each class's texts in a "
            "folder named after it."
        )
    for label in classes:
        inner = _folders_in(os.path.join(root, label))
        if inner:
            likely_name = "train" if "train" in classes else label
            likely = os.path.join(root, likely_name)
            raise ValueError(
                f"{show_path(os.path.join(root, label, inner[0]))} is a folder, where a class's texts should be. Give "
                f"the folder that holds a folder for each class, perhaps {show_path(likely)}."
            )
    return classes


def _folders_in(folder: PathLike, *, follow_links: bool = True) -> list[str]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=follow_links)]
    return sorted(filter(_is_visible, names))


def _refuse_tables(root: PathLike, classes: list[str], format: str | None) -> None:
    folder = os.fspath(root)
    are_splits = bool(classes) and _SPLITS.issuperset(map(str.lower, classes))
    while classes:  # Down to the first files.
        folder = os.path.join(folder, classes[0])
        classes = _folders_in(folder, follow_links=False)
    suffixes = {suffix_of(name) for name in _entries(folder)[:20] if not name.startswith("_")}
    if format == "parquet" or suffixes == {".parquet"}:
        raise ValueError(
            f"{show_path(root)} is a folder of Parquet files. Give one file, or in Python pass "
            "fnets.read(pyarrow.parquet.read_table(path))."
        )
    has_tables = bool(suffixes & _TABLES) and (are_splits or folder == os.fspath(root) or suffixes <= _TABLES)
    if has_tables and format is None:
        raise ValueError(
            f"The folder {show_path(folder)} holds tables: {show_all(_entries(folder), 5)}. Give one file or, if each "
            "file is one text, the format 'folder' (--format folder)."
        )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _entries(folder: PathLike) -> list[str]:
    return sorted(filter(_is_visible, os.listdir(folder)))


def _text_of(path: str, encoding: str | None) -> str:
    parts = []
    size = 0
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


FORMATS = [Format("folder", read_path=read_folders, has_path=os.path.isdir)]
