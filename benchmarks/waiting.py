"""What a user waits for, in new processes with no compilation cache.

    python benchmarks/waiting.py [--compare CHECKOUT]

With another checkout of fnets, such as the last release, its times are the peer's where the rows have no other.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus import DATA
from pages import publish
from race import ALLOCATOR

SCORE = "import fnets; fnets.evaluate(fnets.fit(fnets.models.Ngram(), '{0}/train.csv.gz'), '{0}/test.csv.gz')"
SCORE_WITH_SKLEARN = """
import csv, gzip
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

def read(name):
    rows = list(csv.DictReader(gzip.open(f"{0}/{{name}}.csv.gz", "rt", encoding="utf-8", newline="")))
    return [row["text"] for row in rows], [row["label"] for row in rows]

pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
pipeline.fit(*read("train")).score(*read("test"))
"""
# Prints the compiler's seconds for the last statement. Tracing is not among them.
COMPILING = """
import jax, fnets
{0}
seconds = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, taken, **_: event.endswith("backend_compile_duration") and seconds.append(taken)
)
{1}
print(sum(seconds))
"""
TAGGER = COMPILING.format(
    f"data = fnets.read('{DATA}/conll2000/train.txt.gz')[:1235]", "fnets.fit(fnets.models.Tagger(), data, epochs=1)"
)
FOLDS = f"data = fnets.read('{DATA}/trec/train.csv.gz'); fit = lambda part: fnets.fit(fnets.models.Ngram(), part)"
SECOND_FIT = COMPILING.format(f"{FOLDS}; fit(data[1090:])", "fit(data[:-1090])")


def encoder(depth, texts):
    name = f"sentence-transformers/all-MiniLM-L{depth}-v2"
    return COMPILING.format(f"model = fnets.pretrained('{name}')", f"model.embed(['Who wrote it?'] * {texts})")


def seconds(arguments, folder, checkout=None):
    """What the program prints last if that is a number, or else how long it takes. Python may keep its bytecode."""
    settings = os.environ | ALLOCATOR | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "XDG_CACHE_HOME": folder}
    settings |= {
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
    }
    settings |= {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
    arguments, start = ["-c", arguments] if isinstance(arguments, str) else arguments, time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=settings, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return float(done.stdout) if done.stdout[:1].isdigit() else time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3, help="for the rows that take a few seconds")
    options = parser.parse_args()
    predict, other = ["-m", "fnets", "predict", "trec.fnets", "one.txt"], options.compare
    cases = [
        (
            "TREC, from CSV to score",
            SCORE.format(DATA / "trec"),
            "scikit-learn",
            SCORE_WITH_SKLEARN.format(DATA / "trec"),
        ),
        (
            "IMDB, from CSV to score",
            SCORE.format(DATA / "imdb"),
            "scikit-learn",
            SCORE_WITH_SKLEARN.format(DATA / "imdb"),
        ),
        ("`fnets predict`, one text, a second time", predict, "`import jax.numpy`", "import jax.numpy"),
        ("compiling: a second fold of TREC", SECOND_FIT, None, SECOND_FIT),
        ("compiling: the tagger, on 1,235 sentences", TAGGER, None, TAGGER),
        ("compiling: MiniLM, one question", encoder(6, 1), None, encoder(6, 1)),
        ("compiling: MiniLM, 100 questions", encoder(6, 100), None, encoder(6, 100)),
        ("compiling: 12 layers, one question", encoder(12, 1), "6 layers", encoder(6, 1)),
        ("compiling: 12 layers, 100 questions", encoder(12, 100), "6 layers", encoder(6, 100)),
    ]
    rows = [["seconds", "fnets", "peer", "its seconds", "ratio"]]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.txt").write_text("Who wrote it?\n")
        seconds(["-m", "fnets", "train", DATA / "trec/train.csv.gz", "-o", "trec.fnets"], folder)
        for warming in (predict, "import sklearn.svm, sklearn.feature_extraction.text, sklearn.pipeline"):
            seconds(warming, folder)
        for title, ours, peer, theirs in cases:
            if peer or other:
                rounds = range(options.rounds if title.startswith(("TREC", "`")) else 1)
                times = [(seconds(ours, folder), seconds(theirs, folder, None if peer else other)) for _ in rounds]
                mine, its = map(statistics.median, zip(*times, strict=True))
                rows.append([title, f"{mine:.1f}", peer or other.name, f"{its:.1f}", f"**{mine / its:.2f}**"])
                print(rows[-1], flush=True)
    publish("waiting", rows)


if __name__ == "__main__":
    main()
