"""Downloading IMDB's reviews, and keeping them."""

import csv
import gzip
import hashlib
import io
import re
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fnets._examples import Dataset
from fnets.data._reading import read
from fnets.runtime import PathLike, cache_folder, show, show_path, write_atomically

_URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
_SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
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
        url: Where aclImdb_v1.tar.gz is, such as a mirror, or a `file:` address for a copy that you have. Only
            the download from the default address is held to a checksum, since a copy may have been packed again.
        timeout: The most seconds that the download may take.
        progress: Whether to show a progress bar on standard error.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {show(timeout)}.")
    root = cache_folder() if cache is None else Path(cache)
    folder = root / _folder_name(url)
    paths = {split: folder / f"{split}.csv.gz" for split in ("train", "test")}
    if not all(path.is_file() for path in paths.values()):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=folder)
        except OSError as error:
            raise type(error)(f"Cannot write in {show_path(folder)}: {error.strerror}. Pass another cache=.") from None
        with scratch as scratch_folder:
            reviews = _unpack(_archive_at(url, Path(scratch_folder), timeout, progress), url)
        for split, path in paths.items():
            _write_reviews(path, reviews[split])
    return read(paths["train"]), read(paths["test"])


class _Review(NamedTuple):
    label: str
    number: int
    text: str


def _folder_name(url: str) -> str:
    if url == _URL:
        return "imdb"
    digest = hashlib.sha256(url.encode()).hexdigest()
    return f"imdb-{digest[:12]}"


def _write_reviews(path: Path, reviews: list[_Review]) -> None:
    with (
        write_atomically(path) as file,
        io.TextIOWrapper(gzip.GzipFile("", "wb", 1, file, mtime=0), "utf-8", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(["text", "label"])
        writer.writerows((review.text, review.label) for review in sorted(reviews))


class _Watch:
    """Pooch's progress bar, which also ends a download that is too slow or too large."""

    def __init__(self, show_bytes: Callable[[int, int], Any], deadline: float) -> None:
        self.total = 0  # Pooch sets it.
        self._done = 0
        self._show_bytes = show_bytes
        self._deadline = deadline

    def update(self, count: int) -> None:
        self._done += count
        self._show_bytes(self._done, self.total)
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if max(self._done, self.total) > _MAX_DOWNLOAD:
            raise OSError("it is far larger than the IMDB archive")

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass


def _archive_at(url: str, folder: Path, timeout: float, progress: bool) -> Path:
    """A copy on this machine, or else a download into the folder."""
    import urllib.request

    import pooch
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    address = urllib.parse.urlsplit(url)
    if address.scheme == "file":
        return Path(urllib.request.url2pathname(address.path))
    path = folder / "aclImdb_v1.tar.gz"
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("Downloading IMDB", total=None)

        def show_bytes(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total or None)

        watch = _Watch(show_bytes, deadline=time.monotonic() + timeout)
        download = pooch.HTTPDownloader(progressbar=watch, chunk_size=1 << 14, timeout=min(timeout, _PATIENCE))
        try:
            download(url, path, None)
        except OSError as error:
            raise _failure(error, url, timeout) from None
    if url == _URL and pooch.file_hash(path) != _SHA256:
        raise ValueError(f"{show(url, 200)} does not match IMDB's checksum. Try again, or pass the url= of a copy.")
    return path


def _failure(error: OSError, url: str, timeout: float) -> OSError:
    if isinstance(error, TimeoutError) or "timed out" in str(error):
        return TimeoutError(
            f"The download of {show(url, 200)} stalled, or took more than {timeout:g} seconds. "
            "Try again, or pass a larger timeout=."
        )
    return OSError(
        f"Cannot download {show(url, 200)}: {show(str(error), 200)}. Check the connection, or pass the url= of a "
        "copy. fnets.data.sample() needs no network."
    )


def _unpack(archive: Path, url: str) -> dict[str, list[_Review]]:
    """Each split's reviews. Nothing is written under a name that comes from the archive."""
    reviews: dict[str, list[_Review]] = {"train": [], "test": []}
    try:
        with gzip.open(archive) as unzipped, tarfile.open(fileobj=unzipped, mode="r|") as tar:
            for member in tar:
                match = _REVIEW.fullmatch(member.name)
                if member.offset_data + member.size > _MAX_UNPACKED or (match and member.size > _MAX_REVIEW):
                    raise ValueError("it unpacks to far too much")
                if match and member.isfile():
                    split, label, number = match.groups()
                    file = tar.extractfile(member)
                    assert file is not None
                    reviews[split].append(_Review(label, int(number), file.read().decode()))
            unzipped.read(1 << 20)  # Reaching the end checks the checksum.
        if not all(reviews.values()):
            raise ValueError("it has no reviews in aclImdb/train and aclImdb/test")
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise ValueError(
            f"{show(url, 200)} is not the IMDB archive: {show(str(error), 200)}. Check the address."
        ) from None
    return reviews
