"""The data sets of linear.py: public ones, cuts of those, and a synthetic one with thousands of classes."""

import csv
import functools
import gzip
import random
import string
from collections.abc import Callable
from typing import NamedTuple


class Set(NamedTuple):
    measure: str  # "accuracy"; "rare", the average precision of the label "pos"; or "several", its mean over labels.
    make: Callable  # From `Files` to the training and the test examples, as pairs of a text and a label.


class Files(NamedTuple):
    """With `valid`, a quarter of each training file stands in for the test file, so that settings can be chosen."""

    folder: object
    valid: bool

    def rows(self, name, label):
        with gzip.open(self.folder / f"{name}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            rows = [(row["text"], row[label]) for row in csv.DictReader(file)]
        random.Random(0).shuffle(rows)
        return rows

    def split(self, name, label="label", most=None):
        train = self.rows(f"{name}/train", label)
        if self.valid:
            return train[len(train) // 4 :][:most], train[: len(train) // 4]
        return train[:most], self.rows(f"{name}/test", label)


def ten_of_each(files):
    train, test = files.rows("banking77/train_10", "label"), files.split("banking77")[1]
    return train, [row for row in test if row not in train] if files.valid else test


def rare_positives(files):
    """6,000 reviews of which 2% are positive, to train on and to test on."""

    def thinned(rows):
        negative = [row for row in rows if row[1] != "pos"][:5880]
        return negative + [row for row in rows if row[1] == "pos"][: len(negative) // 49]

    return tuple(map(thinned, files.split("imdb")))


def one_emotion(files):
    return tuple([row for row in rows if "|" not in row[1]] for rows in files.split("goemotions", "labels", 12_000))


def without_spaces(files):
    """Each letter becomes a Chinese character, so the model must find the words for itself."""
    table = {ord(letter): 0x4E00 + number for number, letter in enumerate(string.ascii_lowercase)} | {32: None}
    return tuple([(text.lower().translate(table), label) for text, label in rows] for rows in files.split("trec"))


def many_classes(files):
    """Each text has 3 of its class's 5 keywords among 20 common words."""
    generator = random.Random(files.valid)
    words = sorted(
        {"".join(generator.choices(string.ascii_lowercase, k=generator.randint(4, 9))) for _ in range(13_000)}
    )
    generator.shuffle(words)
    common, weights = words[10_000:], [1 / rank for rank in range(1, len(words) - 9_999)]

    def example(label):
        own = generator.sample(words[5 * label : 5 * label + 5], 3) + generator.choices(common, weights, k=20)
        return " ".join(generator.sample(own, len(own))), f"c{label}"

    return tuple([example(label) for label in range(2000) for _ in range(count)] for count in (8, 2))


def _plain(name, label="label", most=None):
    return functools.partial(Files.split, name=name, label=label, most=most)


SETS = {
    "imdb": Set("accuracy", _plain("imdb")),
    "imdb, 1,000 reviews": Set("accuracy", _plain("imdb", most=1000)),
    "imdb, 2% positive": Set("rare", rare_positives),
    "trec": Set("accuracy", _plain("trec")),
    "trec, 300 questions": Set("accuracy", _plain("trec", most=300)),
    "trec, without spaces": Set("accuracy", without_spaces),
    "banking77": Set("accuracy", _plain("banking77")),
    "banking77, ten of each": Set("accuracy", ten_of_each),
    "germeval": Set("accuracy", _plain("germeval")),
    "germeval, four labels": Set("accuracy", _plain("germeval", "fine")),
    "goemotions": Set("several", _plain("goemotions", "labels")),
    "goemotions, 10,000 with one label": Set("accuracy", one_emotion),
    "2,000 synthetic classes": Set("accuracy", many_classes),
}
