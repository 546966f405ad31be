"""The public data sets as ids, prepared as Fluid prepared IMDB or as fnets does."""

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
    sequences: list
    labels: np.ndarray
    vocab_size: int

    def sample(self, count):
        which = np.random.default_rng(0).permutation(len(self.labels))[:count]
        return Corpus([self.sequences[i] for i in which], self.labels[which], self.vocab_size)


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
            [np.array([ids.get(word, len(ids)) for word in text], np.int32) for text in split],
            np.unique(list(data.labels), return_inverse=True)[1].astype(np.int32),
            len(ids) + 1,
        )
        for data, split in zip(sets, words, strict=True)
    ]


@functools.cache
def tokenized(folder):
    """The training set as `fnets train` tokenizes it for the five small nets."""
    data = fnets.read(Path(folder, "train.csv.gz"))
    recipe = fnets.recipes.recipe_for(fnets.models.CNN())
    tokenizer = recipe.tokenizer(data, recipe.defaults(data, None)["vocab_size"], min_count=1)
    ids = tokenizer.encode(data.texts)
    sequences = np.split(np.asarray(ids.values), ids.offsets[0][1:])[:-1]
    return Corpus(sequences, prepared(folder, 150)[0].labels, tokenizer.vocab_size)


def series(folder, split):
    """Float frames, from an .npz of `values`, `lengths` and `label`."""
    with np.load(Path(folder, f"{split}.npz")) as file:
        sequences = np.split(file["values"].astype(np.float32), np.cumsum(file["lengths"])[:-1])
        return Corpus(sequences, file["label"], 0)
