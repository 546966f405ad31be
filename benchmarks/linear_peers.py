"""The peers of linear.py, which runs this in their own environment: TOOL MEASURE TRAIN TEST MODEL.

Each is a function from the training examples and the test texts to its labels and a score `[texts, labels]`.
"""

import csv
import functools
import os
import pickle
import string
import sys

import numpy as np

MOST_SVM_CLASSES = 1000  # Above it, an SVM's dense weights take gigabytes, and the nearest centroid stands in.
SPACED_MARKS = str.maketrans({"\n": " ", **{mark: f" {mark} " for mark in string.punctuation}})


def read(path, several):
    """The texts, and the list of labels of each."""
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"].split("|") if several else [row["label"]] for row in rows]


def svm(texts, labels, test, several, path, characters):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_union
    from sklearn.preprocessing import MultiLabelBinarizer, normalize
    from sklearn.svm import LinearSVC

    parts = [TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)]
    parts += [TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)] if characters else []
    features, flags, model = make_union(*parts), MultiLabelBinarizer(), LinearSVC(C=0.5 if characters else 1.0)
    x, y, new = features.fit_transform(texts), flags.fit_transform(labels), features.transform(test)
    if y.shape[1] > MOST_SVM_CLASSES:
        model = normalize(x.T @ type(x)(y), axis=0)
        scores = (new @ model).toarray()
    else:
        model = OneVsRestClassifier(model).fit(x, y) if several else model.fit(x, y.argmax(1))
        scores = model.decision_function(new)
    with open(path, "wb") as file:
        pickle.dump((features, model), file)  # How scikit-learn's users save a model. Nothing loads it.
    return list(flags.classes_), np.stack([-scores, scores], 1) if scores.ndim == 1 else scores


def fasttext(texts, labels, test, several, path):
    """Word bigrams, with more epochs for small sets and more dimensions for many labels."""
    from fasttext import train_supervised

    def spaced(text):
        return text.lower().replace("<br />", " ").translate(SPACED_MARKS)

    names = sorted(set().union(*labels))
    numbers = {name: number for number, name in enumerate(names)}
    with open(f"{path}.train", "w", encoding="utf-8") as file:
        for at in np.random.default_rng(0).permutation(len(texts)):  # It learns in the file's order.
            print(*(f"__label__{numbers[name]}" for name in labels[at]), spaced(texts[at]), file=file)
    options = {"epoch": 25 if len(texts) > 2000 else 100, "dim": 10 if len(names) <= 10 else 100, "wordNgrams": 2}
    options |= {"loss": "ova", "lr": 0.1} if several else {"lr": 0.5}
    model = train_supervised(f"{path}.train", **options, thread=os.cpu_count(), verbose=0)
    model.save_model(path)
    scores = np.zeros((len(test), len(names)))
    for row, found, probabilities in zip(scores, *model.predict(list(map(spaced, test)), k=-1), strict=True):
        row[[int(label.removeprefix("__label__")) for label in found]] = probabilities
    return names, scores


def score(measure, names, scores, expected):
    if measure == "accuracy":
        return np.mean([[names[best]] == own for best, own in zip(scores.argmax(1), expected, strict=True)])
    from sklearn.metrics import average_precision_score

    judged = ["pos"] if measure == "rare" else sorted(set().union(*expected))
    return np.mean([average_precision_score([x in own for own in expected], scores[:, names.index(x)]) for x in judged])


TOOLS = {
    "both": functools.partial(svm, characters=True),
    "words": functools.partial(svm, characters=False),
    "fasttext": fasttext,
}

if __name__ == "__main__":
    tool, measure, train, test, path = sys.argv[1:]
    several = measure == "several"
    texts, expected = read(test, several)
    print(score(measure, *TOOLS[tool](*read(train, several), texts, several, path), expected))
