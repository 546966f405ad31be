"""The peers of linear.py, which runs this in their own environment: TRAIN TEST MODEL TOOL [OPTIONS]."""

import csv
import gzip
import json
import os
import pickle
import random
import string
import sys


def read(path):
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def sklearn(train, test, path):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    model.fit(*zip(*train, strict=True))
    with open(path, "wb") as file:
        pickle.dump(model, file)  # How scikit-learn's users save a model. Nothing loads it.
    return model.score(*zip(*test, strict=True))


def fasttext(train, test, path, epochs, dimensions):
    from fasttext import train_supervised

    def write(examples, name):
        """fastText splits only at spaces, and learns in the file's order."""
        random.Random(0).shuffle(examples)
        with open(name, "w", encoding="utf-8") as file:
            for text, label in examples:
                text = text.lower().replace("<br />", " ").replace("\n", " ")
                for mark in string.punctuation:
                    text = text.replace(mark, f" {mark} ")
                file.write(f"__label__{label} {text}\n")
        return name

    options = {"wordNgrams": 2, "lr": 0.5, "epoch": int(epochs), "dim": int(dimensions)}
    model = train_supervised(write(train, f"{path}.train"), **options, thread=os.cpu_count(), verbose=0)
    model.save_model(path)
    return model.test(write(test, f"{path}.test"))[1]


if __name__ == "__main__":
    train, test, path, tool, *options = sys.argv[1:]
    accuracy = {"sklearn": sklearn, "fasttext": fasttext}[tool](read(train), read(test), path, *options)
    print(json.dumps({"test": {"accuracy": accuracy}}))
