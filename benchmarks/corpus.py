"""The public data sets as ids, prepared as Fluid prepared IMDB."""

import collections
import dataclasses
import functools
import string
from pathlib import Path

import numpy as np

import fnets

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@dataclasses.dataclass
class Corpus:
    path: Path
    texts: list
    sequences: list
    labels: np.ndarray
    vocab_size: int

    def sample(self, count):
        which = np.random.default_rng(0).permutation(len(self.labels))[:count]
        return Corpus(
            self.path,
            *([items[i] for i in which] for items in (self.texts, self.sequences)),
            self.labels[which],
            self.vocab_size,
        )


@functools.cache
def prepared(folder, more_than):
    """The training and test sets, without punctuation and in lower case, keeping words seen more than so many times."""
    paths = [Path(folder, f"{split}.csv.gz") for split in ("train", "test")]
    sets, strip = [fnets.read(path) for path in paths], str.maketrans("", "", string.punctuation)
    words = [[text.translate(strip).lower().split() for text in data.texts] for data in sets]
    counts = collections.Counter(word for split in words for text in split for word in text)
    ids = {word: id for id, (word, count) in enumerate(counts.most_common()) if count > more_than}
    return [
        Corpus(
            path,
            list(data.texts),
            [np.array([ids.get(word, len(ids)) for word in text], np.int32) for text in split],
            np.unique(list(data.labels), return_inverse=True)[1].astype(np.int32),
            len(ids) + 1,
        )
        for path, data, split in zip(paths, sets, words, strict=True)
    ]
