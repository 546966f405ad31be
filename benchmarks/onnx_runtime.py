"""MiniLM from raw texts to vectors, beside ONNX Runtime in float32: python benchmarks/onnx_runtime.py

It needs `pip install onnxruntime`. Both run in this process, in turns, with a pause in which the other's threads rest.
"""

import functools
import statistics
import time
import warnings

import numpy as np
from contenders import with_onnx
from corpus import DATA
from pages import publish

import fnets

MAX_LENGTH, PAUSE = 256, 0.3


def milliseconds(call, repeats):
    time.sleep(PAUSE)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e3 * (time.perf_counter() - start) / repeats


if __name__ == "__main__":
    fnets.parallel.keep_memory()
    warnings.filterwarnings("ignore", ".*that the encoder reads at once")
    model = fnets.pretrained("sentence-transformers/all-MiniLM-L6-v2", max_length=MAX_LENGTH)
    questions, reviews = (list(fnets.read(DATA / name / "train.csv.gz").texts[:1000]) for name in ("trec", "imdb"))
    rows = [["milliseconds", "fnets", "ONNX Runtime", "its batch size", "ratio"]]
    for title, texts, sizes, repeats in (
        ("one question", questions[:1], [1], 30),
        ("1,000 questions", questions, [16, 64], 1),
        ("64 reviews", reviews[:64], [1, 4], 1),
    ):
        calls = [functools.partial(with_onnx.embed, texts, size, MAX_LENGTH) for size in sizes]
        np.testing.assert_allclose(model.embed(texts), calls[0](), atol=1e-4)
        calls.append(functools.partial(model.embed, texts))
        rounds = [[milliseconds(call, repeats) for call in calls] for _ in range(3)]
        *theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        best = int(np.argmin(theirs))
        rows.append([title, f"{ours:,.1f}", f"{theirs[best]:,.1f}", sizes[best], f"**{theirs[best] / ours:.2f}**"])
    publish("onnx", rows)
