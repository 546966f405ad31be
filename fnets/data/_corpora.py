"""Data sets that fnets supplies: IMDB's download, and a synthetic sample."""

import csv
import gzip
import hashlib
import io
import random
import re
import tarfile
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal

from fnets._core import PathLike, cache_folder, show, show_path, write_atomically
from fnets.data._dataset import Dataset
from fnets.data._reading import read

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


_SIZES = {"train": 2000, "test": 400}

# Words and phrases of blame, then of praise.
_ADJECTIVES = (
    ["bad", "dull", "awful", "boring", "terrible", "weak", "clumsy", "tedious", "flat", "lifeless", "silly", "bland"],
    [
        "good",
        "fine",
        "great",
        "wonderful",
        "superb",
        "moving",
        "clever",
        "charming",
        "funny",
        "gripping",
        "fresh",
        "warm",
    ],
)
_VERBS = (["hated", "disliked", "regretted", "resented"], ["loved", "enjoyed", "liked", "admired"])
_VERDICTS = (
    ["A waste of time.", "Avoid it.", "I nearly fell asleep.", "What a mess!", "Save your money.", "I left early."],
    ["Highly recommended.", "Go and see it.", "I would watch it again.", "What a delight!", "A real gem.", "Bravo!"],
)
_WHOLE = ["film", "movie", "story", "comedy", "drama", "thriller"]
_PARTS = ["acting", "plot", "script", "ending", "music", "cast", "dialogue", "direction", "photography", "pace"]
_DEGREES = ["", "", "really ", "very ", "quite ", "rather ", "truly "]
_COMPANY = ["my sister", "a friend", "my parents", "the children", "two colleagues", "my neighbour"]
_TIMES = ["last night", "on Sunday", "at a festival", "on a plane", "years ago", "during the holidays"]
_PEOPLE = ["a teacher", "two brothers", "a retired spy", "a young pianist", "a farmer", "an old detective"]
_PLACES = ["Lisbon", "a small town", "the far north", "Tokyo", "a fishing village", "the desert"]


def sample(split: Literal["train", "test"] = "train") -> Dataset:
    """A synthetic sample of film reviews labelled "neg" or "pos": 2,000 to train on, or 400 others to test on.

    >>> sample("test")
    Dataset(400 examples, 2 labels, task='classify')

    A seeded grammar writes them, with negation, mixed opinions and a few wrong labels. They need no download and show
    that things work, but a score on them says nothing about real text.
    """
    if split not in _SIZES:
        raise ValueError(f"The sample has the splits 'train' and 'test', not {show(split)}.")
    grammar = _Grammar()
    reviews: dict[str, str] = {}  # Distinct texts, so that no test text is also a training text.
    while len(reviews) < sum(_SIZES.values()):
        praise = grammar.chance(0.5)
        reviews.setdefault(grammar.review(praise), "pos" if praise != grammar.chance(0.03) else "neg")
    examples = list(reviews.items())
    return read(examples[: _SIZES["train"]] if split == "train" else examples[_SIZES["train"] :])


class _Grammar:
    def __init__(self) -> None:
        self._random = random.Random(0).random  # The one method whose results Python keeps from version to version.

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def pick(self, options: Sequence[str]) -> str:
        return options[int(self._random() ** 1.3 * len(options))]

    def review(self, praise: bool) -> str:
        agreeing = 1 + int(self._random() ** 2 * 6)
        sentences = [self.opinion(praise) for _ in range(agreeing)]
        sentences += [self.opinion(not praise) for _ in range(agreeing // 3) if self.chance(0.5)]
        sentences += [self.aside() for _ in range(int(self._random() ** 2 * 4))]
        return " ".join(sorted(sentences, key=lambda _: self._random()))

    def opinion(self, praise: bool) -> str:
        thing = self.pick(_PARTS if self.chance(0.6) else _WHOLE)
        form = self._random()
        if form < 0.08:
            return f"The {thing} {self.pick(['is not', 'was not', 'was never'])} {self.pick(_ADJECTIVES[not praise])}."
        if form < 0.5:
            return f"The {thing} {self.pick(['is', 'was'])} {self.pick(_DEGREES)}{self.pick(_ADJECTIVES[praise])}."
        if form < 0.7:
            quality = self.pick(_DEGREES) + self.pick(_ADJECTIVES[praise])
            return f"{'An' if quality[0] in 'aeiou' else 'A'} {quality} {self.pick(_WHOLE)}."
        if form < 0.85:
            return f"{self.pick(['I', 'We', 'Everyone'])} {self.pick(_VERBS[praise])} the {thing}."
        return self.pick(_VERDICTS[praise])

    def aside(self) -> str:
        if self.chance(0.5):
            return f"I saw it {self.pick(_TIMES)} with {self.pick(_COMPANY)}."
        return f"The {self.pick(_WHOLE)} is about {self.pick(_PEOPLE)} in {self.pick(_PLACES)}."
