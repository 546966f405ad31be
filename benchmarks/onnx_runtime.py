"""Saved MiniLM models from raw texts to answers, beside ONNX Runtime in float32: python benchmarks/onnx_runtime.py

It needs `pip install onnx onnxruntime`. Both run in this process, in turns, with a pause in which the other's threads
rest. ONNX Runtime gets the examples sorted by length, in batches of whichever size suits it best.
"""

import argparse
import functools
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from contenders import with_onnx
from corpus import DATA
from pages import publish

import fnets

MAX_LENGTH = 256
PAUSE = 0.3
PASSAGE_WORDS = 56  # The mean of MS MARCO's passages.


def saved(name):
    with tempfile.TemporaryDirectory() as folder:
        fnets.save(fnets.pretrained(name, max_length=MAX_LENGTH), Path(folder, "model.fnets"))
        return fnets.load(Path(folder, "model.fnets"))


def milliseconds(call, repeats):
    time.sleep(PAUSE)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times)


def compared(title, ours, theirs, batch_sizes, repeats, rounds):
    """A row of the table. `theirs` takes a batch size, and must give what `ours` gives."""
    np.testing.assert_allclose(ours(), theirs(batch_sizes[0]), atol=1e-4)
    calls = [ours, *(functools.partial(theirs, size) for size in batch_sizes)]
    own, *others = np.transpose([[milliseconds(call, repeats) for call in calls] for _ in range(rounds)])
    best = np.median(others, 1).argmin()
    ratios = others[best] / own
    ratio = f"**{np.median(ratios):.2f}** ({ratios.min():.2f}–{ratios.max():.2f})"
    return [title, f"{np.median(own):,.1f}", f"{np.median(others[best]):,.1f}", batch_sizes[best], ratio]


def passages_of(reviews):
    """The beginnings of reviews, of half to one and a half times the usual length of a passage."""
    lengths = np.random.default_rng(0).integers(PASSAGE_WORDS // 2, 3 * PASSAGE_WORDS // 2, len(reviews))
    return [" ".join(review.split()[:length]) for review, length in zip(reviews, lengths, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    fnets.parallel.keep_memory()
    warnings.filterwarnings("ignore", ".*that the encoder reads at once")
    questions, reviews = (list(fnets.read(DATA / name / "train.csv.gz").texts[:1000]) for name in ("trec", "imdb"))
    rows = [["milliseconds", "fnets", "ONNX Runtime", "its batch size", "times as fast"]]

    embedder = saved("sentence-transformers/all-MiniLM-L6-v2")
    for title, texts, batch_sizes, repeats in (
        ("one question", questions[:1], [1], 100),
        ("1,000 questions", questions, [16, 64], 1),
        ("64 reviews", reviews[:64], [1, 4], 1),
    ):
        ours = functools.partial(embedder.embed, texts)
        theirs = functools.partial(with_onnx.embed, texts, max_length=MAX_LENGTH)
        rows.append(compared(title, ours, theirs, batch_sizes, repeats, rounds))

    reranker = saved(with_onnx.RERANKER)
    passages = passages_of(reviews[:50])

    def scores():
        return [ranked.score for ranked in sorted(reranker.rank(questions[0], passages))]

    theirs = functools.partial(with_onnx.rerank, questions[0], passages, max_length=MAX_LENGTH)
    rows.append(compared("reranking 50 passages", scores, theirs, [2, 4, 10], 3, rounds))
    publish("onnx", rows)


if __name__ == "__main__":
    main()
