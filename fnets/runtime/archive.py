"""The container of artifacts and checkpoints: a ZIP file whose first member, `manifest.json`, vouches for the others.

docs/format.md specifies it. Nothing is unpacked to disk, and no size is believed before it has met the limits below.
"""

import hashlib
import io
import json
import os
import zipfile
import zlib
from typing import Any, BinaryIO

from fnets.runtime.files import PathLike, write_atomically
from fnets.runtime.messages import first_line

MOST_PARTS = 256
MOST_MANIFEST_BYTES = 64 << 20
MOST_INFLATED_BYTES = 1 << 30  # Over all compressed parts. The others can be no larger than the file.
MISFITS = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)
"""What code raises when it interprets contents that do not fit the format."""

_MANIFEST = "manifest.json"


class DamagedFile(ValueError):
    """The file is cut off, altered, or was never an archive."""


class OtherKind(ValueError):
    """The file is a sound archive, but not of the kind that was asked for."""


def name_of(source: PathLike | bytes) -> str:
    """What messages call the file."""
    if isinstance(source, bytes):
        return "The data given"
    return f"'{os.fspath(source)}'"


def damaged(source: PathLike | bytes, kind: str, reason: object) -> DamagedFile:
    """The reason may quote the file, so it is cut short and its characters are escaped."""
    quoted = ascii(str(reason)[:300].rstrip("."))
    escaped = quoted[1:-1].replace("\\'", "'")
    return DamagedFile(f"{name_of(source)} is damaged, or is not an fnets {kind}: {escaped}. Copy or save it again.")


def misfit(error: Exception) -> str:
    """The reason why a file is damaged, from an error among the `MISFITS`."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return first_line(error)


def _shrinks(data: bytes) -> bool:
    """Whether deflating is worth its time, judged from 16 samples. Zeros and text shrink enough.

    Trained weights do not. Weights in 16 bits lose a fifth, but would load several times more slowly.
    """
    stride = max(len(data) // 16, 4096)
    sample = b"".join(data[at : at + 4096] for at in range(0, len(data), stride))
    return len(zlib.compress(sample, 1)) < 0.7 * len(sample)


def stream_archive(file: BinaryIO, kind: str, version: int, manifest: dict[str, Any], parts: dict[str, bytes]) -> None:
    """Write an archive to an open file. Equal arguments give equal bytes."""
    listing = {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in parts.items()}
    head = json.dumps({"format": f"fnets {kind}", "version": version, "parts": listing, "content": manifest}).encode()
    if len(head) > MOST_MANIFEST_BYTES or len(parts) > MOST_PARTS or _MANIFEST in parts:
        raise ValueError(
            f"An fnets {kind} holds up to {MOST_PARTS} parts beside '{_MANIFEST}', which may have "
            f"{MOST_MANIFEST_BYTES:,} bytes, but this one has {len(parts)} and {len(head):,}. Put bulk in a part."
        )
    room = MOST_INFLATED_BYTES
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: head, **parts}.items():
            compression = zipfile.ZIP_STORED
            if len(data) <= room and _shrinks(data):
                compression = zipfile.ZIP_DEFLATED
                room -= len(data)
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, data, compression, compresslevel=1)


def write_archive(path: PathLike, kind: str, version: int, manifest: dict[str, Any], parts: dict[str, bytes]) -> None:
    """Write `manifest`, which JSON must be able to hold, and `parts` to a file that appears whole or not at all."""
    with write_atomically(path) as file:
        stream_archive(file, kind, version, manifest, parts)


def _check_sizes(members: list[zipfile.ZipInfo], file_size: int) -> None:
    if len(members) > MOST_PARTS + 1:
        raise ValueError(f"it has {len(members):,} members, and the limit is {MOST_PARTS + 1}")
    stored = [member for member in members if member.compress_type == zipfile.ZIP_STORED]
    deflated = [member for member in members if member.compress_type == zipfile.ZIP_DEFLATED]
    if len(stored) + len(deflated) < len(members):
        raise ValueError("a member is neither stored nor deflated")
    declared = sum(member.compress_size for member in members)
    if declared > file_size or any(member.file_size != member.compress_size for member in stored):
        raise ValueError("its members declare more bytes than it has")
    inflated = sum(member.file_size for member in deflated)
    if inflated > MOST_INFLATED_BYTES:
        raise ValueError(f"its compressed members declare {inflated:,} bytes, and the limit is {MOST_INFLATED_BYTES:,}")


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if name not in archive.namelist():
        raise ValueError(f"it has no '{name}'")
    size = archive.getinfo(name).file_size
    if size > limit:
        raise ValueError(f"'{name}' declares {size:,} bytes, and the limit is {limit:,}")
    with archive.open(name) as member:
        return member.read(size + 1)  # With a size, inflating stops there whatever the stream holds.


def _read(file: BinaryIO, kind: str, newest_version: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The head, and the parts if they are of a kind and version that we know."""
    size = file.seek(0, os.SEEK_END)
    if not zipfile.is_zipfile(file):
        file.seek(0)
        if not size:
            raise ValueError("it is empty")
        if file.read(2) == b"PK":
            raise ValueError("its end is missing")
        raise ValueError("it is no ZIP file")
    with zipfile.ZipFile(file) as archive:
        _check_sizes(archive.infolist(), size)
        head = json.loads(_member(archive, _MANIFEST, MOST_MANIFEST_BYTES))
        if not (isinstance(head, dict) and str(head.get("format")).startswith("fnets ")):
            raise ValueError(f"its '{_MANIFEST}' is another program's")
        if type(head.get("version")) is not int or head["version"] < 1:
            raise ValueError("it states no version")
        if head["format"] != f"fnets {kind}" or head["version"] > newest_version:
            return head, {}
        if not isinstance(head.get("content"), dict):
            raise ValueError(f"its '{_MANIFEST}' has no content")
        parts = {}
        for name, promised in head["parts"].items():
            parts[name] = _member(archive, name, promised["bytes"])
            if hashlib.sha256(parts[name]).hexdigest() != promised["sha256"]:
                raise ValueError(f"'{name}' does not match its checksum")
    return head, parts


def read_archive(source: PathLike | bytes, kind: str, newest_version: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, with the file's version under "format_version", and the parts.

    Raises DamagedFile for damage, OtherKind, a plain ValueError for a newer version, and OSError for no file.
    """
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else open(os.fspath(source), "rb")  # noqa: SIM115
    except OSError as error:
        raise type(error)(f"Cannot read the {kind} {name_of(source)}: {error.strerror}. Check the path.") from None
    with file:
        try:
            seekable = file if file.seekable() else io.BytesIO(file.read())
            head, parts = _read(seekable, kind, newest_version)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib and json raise a dozen types between them.
            raise damaged(source, kind, str(error) or type(error).__name__) from None
    if head["format"] != f"fnets {kind}":
        raise OtherKind(f"{name_of(source)} is an {head['format'][:40]!r} file, not an fnets {kind}. Check the path.")
    if head["version"] > newest_version:
        raise ValueError(
            f"{name_of(source)} is an fnets {kind} of format version {head['version']}, but this fnets reads up to "
            f"version {newest_version}. Upgrade fnets."
        )
    return head["content"] | {"format_version": head["version"]}, parts
