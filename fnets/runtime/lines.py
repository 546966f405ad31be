"""From a file or a stream, compressed or not, to lines of text."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fnets.runtime.files import PathLike
from fnets.runtime.limits import MAX_LENGTH, too_long
from fnets.runtime.messages import show, show_path

_MAX_LINE = 6 * MAX_LENGTH + 1_000_000  # JSON may spend six characters on one.
_HEAD_LINES = 300
_HEAD_CHARACTERS = 100_000

_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh[1-9]1AY&SY": bz2, rb"\xfd7zXZ\x00": lzma}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # What `json.detect_encoding` calls those with a byte-order mark.
_SPREADSHEET = "a spreadsheet. Give it to fnets.read under its own suffix, such as .xlsx, or with the format 'workbook'"
_NOT_TEXT = {
    rb"PK\x03\x04.*?(\[Content_Types\]|_rels/|docProps/|xl/|opendocument\.spreadsheet)": _SPREADSHEET,
    rb"\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"PK\x03\x04": "a zip archive. Unpack it first",
    rb".{257}ustar(  )?\x00": "a tar archive. Unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first, with: zstd -d",
    rb"ARROW1\x00": "an Arrow file. Pass fnets.read(pyarrow.feather.read_table(path))",
    rb"PAR1\x15": "Parquet, which cannot be read compressed again, or through a pipe. Give the plain file's name",
    rb"%PDF-\d|\x89PNG|SQLite format 3\x00|\x93NUMPY|\x80[\x02-\x05]": "not a text file. Export its data as CSV",
}


class NotText(ValueError):
    """A file of a known kind that holds no lines."""


class Lines:
    """The lines of a text, with their ends. Iterate once; `head` gives the first ones beforehand."""

    def __init__(self, name: str, lines: Iterator[str]) -> None:
        self.name = name
        self._rest = lines
        self._head: list[str] = []

    def head(self) -> list[str]:
        if not self._head:
            size = 0
            for line in self._rest:
                self._head.append(line)
                size += len(line)
                if len(self._head) >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(self._head) >= 10):
                    break
        return self._head

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._head, self._rest)


class _Borrowed(io.RawIOBase):
    """The caller's stream, read without waiting for a full buffer, and left open."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._read = getattr(stream, "read1", stream.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        if isinstance(data, str):
            raise TypeError("The stream gives text, but must give bytes. Open it with 'rb', or pass sys.stdin.buffer.")
        buffer[: len(data)] = data
        return len(data)


def open_file(path: PathLike) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        if "://" in str(path):
            remedy = "Download it first"
        else:
            remedy = "Check the name and the current folder"
        raise FileNotFoundError(f"There is no file {show_path(path)}. {remedy}.") from None
    except OSError as error:
        raise type(error)(f"Cannot read {show_path(path)}: {error.strerror}.") from None


@contextlib.contextmanager
def open_lines(source: PathLike | IO[bytes], encoding: str | None = None) -> Iterator[Lines]:
    """Open a path or a binary stream. A byte-order mark decides the encoding; without one, `encoding` or UTF-8 does."""
    with contextlib.ExitStack() as stack:
        stream: Any
        if hasattr(source, "read"):
            if getattr(source, "name", None) == "<stdin>":
                name = "standard input"
            else:
                name = "the stream"
            stream = io.BufferedReader(_Borrowed(source), 1 << 16)  # type: ignore[arg-type]
        else:
            name = show_path(source)
            stream = stack.enter_context(open_file(source))
        with _intact(name):
            for magic, module in _COMPRESSED.items():
                if re.match(magic, stream.peek(16)):
                    stream = stack.enter_context(io.BufferedReader(module.open(stream), 1 << 18))
            start = stream.peek(1024)[:1024]
        _refuse_other_files(start, name)
        detected = json.detect_encoding(start)
        if detected in _MARKED or encoding is None:
            encoding = detected
        try:
            text = stack.enter_context(io.TextIOWrapper(stream, encoding, newline=""))
        except LookupError:
            raise ValueError(f"{show(encoding)} is not an encoding. Try 'utf-8', 'cp1252' or 'utf-16-le'.") from None
        yield Lines(name, _decode(text, name))


def suffix_of(path: PathLike) -> str:
    """The extension in lower case, less that of the compression: ".csv" for "Train.CSV.gz"."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", Path(path).name.lower())).suffix


def _refuse_other_files(start: bytes, name: str) -> None:
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, start, re.DOTALL):
            raise NotText(f"{name} is {what}.")


@contextlib.contextmanager
def _intact(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{name} is damaged or cut short, and cannot be unpacked. Copy or download it again."
        ) from None


def _decode(text: io.TextIOWrapper, name: str) -> Iterator[str]:
    number = 1
    is_ascii = True
    try:
        with _intact(name):
            while line := text.readline(_MAX_LINE):
                if len(line) == _MAX_LINE:
                    raise too_long(f"Line {number} of {name}")
                yield line
                number += 1
                is_ascii = is_ascii and line.isascii()
    except UnicodeDecodeError as error:  # It holds the block that follows the last whole line.
        encoding = text.encoding if error.encoding == "charmap" else error.encoding
        before = error.object[: error.start].decode(encoding, "ignore")
        *whole, last = re.split(r"\r\n?|\n", before)
        if is_ascii and before.isascii():
            remedy = (
                "Save the file as UTF-8, or give --encoding (encoding= in Python), such as 'cp1252' for Windows in "
                "Western languages"
            )
        else:
            remedy = "The text before it is sound, so correct or remove that byte"
        place = f"after {show(last[-20:])}" if last else "at its start"
        raise ValueError(
            f"Line {number + len(whole)} of {name} is not {text.encoding.upper().removesuffix('-SIG')} text: it has "
            f"the byte 0x{error.object[error.start]:02X} {place}. {remedy}."
        ) from None
    except UnicodeError:
        raise ValueError(f"{name} has no byte-order mark. Give the order too, as in 'utf-16-le'.") from None
