"""Fetching the IMDB reviews from their authors' site."""

import csv
import gzip
import hashlib
import io
import re
import tarfile
import tempfile
import time
import zlib
from pathlib import Path
from typing import IO

from fnets._files import PathLike, cache_folder, write_atomically
from fnets._messages import show, show_path
from fnets.data._dataset import Dataset
from fnets.data._read import read

_URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
_REVIEW = re.compile(r"(?:\./)?aclImdb/(train|test)/(neg|pos)/([0-9]{1,9})_[0-9]+\.txt")
_MAX_DOWNLOAD = 500_000_000  # The archive has 84 MB.
_MAX_UNPACKED = 1_000_000_000
_MAX_REVIEW = 1_000_000
_PATIENCE = 30.0  # Seconds to wait for the next bytes.


def fetch_imdb(
    *, cache: PathLike | None = None, url: str = _URL, timeout: float = 900.0, progress: bool = True
) -> tuple[Dataset, Dataset]:
    """The 25,000 training and 25,000 test reviews of IMDB (Maas et al., ACL 2011), labelled "neg" or "pos".

    The first call downloads 84 MB and keeps the reviews as two CSV files; later calls need no network.

    Args:
        cache: The folder to keep them in. By default `fnets` in $XDG_CACHE_HOME, or else in ~/.cache.
        url: Where aclImdb_v1.tar.gz is, such as a mirror, or a `file:` address for a copy that you have.
        timeout: The most seconds that the download may take.
        progress: Whether to show a progress bar on standard error.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {show(timeout)}.")
    root = cache_folder() if cache is None else Path(cache)
    folder = root / ("imdb" if url == _URL else f"imdb-{hashlib.sha256(url.encode()).hexdigest()[:12]}")
    paths = {split: folder / f"{split}.csv.gz" for split in ("train", "test")}
    if not all(path.is_file() for path in paths.values()):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            archive = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise type(error)(f"Cannot write in {show_path(folder)}: {error.strerror}. Pass another cache=.") from None
        with archive:
            _download(url, archive, timeout, progress)
            archive.seek(0)
            reviews = _unpack(archive, url)
        for split, path in paths.items():
            with (
                write_atomically(path) as file,
                io.TextIOWrapper(gzip.GzipFile("", "wb", 1, file, mtime=0), "utf-8", newline="") as text,
            ):
                csv.writer(text).writerows([("text", "label"), *((t, label) for label, _, t in sorted(reviews[split]))])
    return read(paths["train"]), read(paths["test"])


def _download(url: str, file: IO[bytes], timeout: float, progress: bool) -> None:
    import http.client
    import urllib.error
    import urllib.request

    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    deadline = time.monotonic() + timeout
    bar = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True), disable=not progress
    )
    try:
        with urllib.request.urlopen(url, timeout=min(timeout, _PATIENCE)) as response, bar:
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdecimal() else None
            task = bar.add_task("Downloading IMDB", total=total)
            while data := response.read1(1 << 16):
                file.write(data)
                bar.advance(task, len(data))
                if time.monotonic() > deadline:
                    raise TimeoutError
                if max(file.tell(), total or 0) > _MAX_DOWNLOAD:
                    raise OSError("it is far larger than the IMDB archive")
            if file.tell() < (total or 0):
                raise OSError(f"the connection closed after {file.tell():,} of {total:,} bytes")
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        elif isinstance(getattr(error, "reason", error), TimeoutError):
            raise TimeoutError(
                f"The download of {show(url, 200)} stalled, or took more than {timeout:g} seconds. "
                "Try again, or pass a larger timeout=."
            ) from None
        raise OSError(
            f"Cannot download {show(url, 200)}: {show(str(error), 200)}. Check the connection, or pass the url= of a "
            "copy. fnets.data.sample() needs no network."
        ) from None


def _unpack(archive: IO[bytes], url: str) -> dict[str, list[tuple[str, int, str]]]:
    """Each split's labels, numbers and texts. Nothing is written under a name that comes from the archive."""
    reviews: dict[str, list[tuple[str, int, str]]] = {"train": [], "test": []}
    try:
        with gzip.open(archive) as unzipped, tarfile.open(fileobj=unzipped, mode="r|") as tar:
            for member in tar:
                match = _REVIEW.fullmatch(member.name)
                if member.offset_data + member.size > _MAX_UNPACKED or (match and member.size > _MAX_REVIEW):
                    raise ValueError("it unpacks to far too much")
                if match and member.isfile() and (file := tar.extractfile(member)):
                    reviews[match[1]].append((match[2], int(match[3]), file.read().decode()))
            unzipped.read(1 << 20)  # Reaching the end checks the checksum.
        if not all(reviews.values()):
            raise ValueError("it has no reviews in aclImdb/train and aclImdb/test")
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise ValueError(
            f"{show(url, 200)} is not the IMDB archive: {show(str(error), 200)}. Check the address."
        ) from None
    return reviews
