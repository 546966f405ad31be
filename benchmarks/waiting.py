"""What a user waits for, in new processes with no compilation cache.

    python benchmarks/waiting.py [--compare CHECKOUT]

It records how long fnets and scikit-learn take from CSV files to a model. CHECKOUT is another checkout of fnets, such
as the last release. With it, the script prints how the two checkouts compare instead.
"""

import argparse
import functools
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from corpus import DATA
from pages import print_table, publish
from race import ALLOCATOR, HERE, environment

SAVE = "import fnets; fnets.save(fnets.pretrained('sentence-transformers/all-MiniLM-L6-v2'), '{}')"
FIRST_ANSWER = "import os, fnets; fnets.load('{}').embed(['Who wrote it?']); os._exit(0)"
WARM_UP = """
import time, fnets
model = fnets.load('{}')
start = time.perf_counter()
model.warm_up({})
print("@", time.perf_counter() - start)
"""


def seconds(folder, arguments, *, checkout=HERE.parent, python=sys.executable):
    """What the program prints after "@", or else how long it takes. Python may keep its bytecode."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | ALLOCATOR | {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONPATH": str(checkout.resolve())}
        settings |= {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        done = subprocess.run([python, *arguments], env=settings, cwd=folder, capture_output=True, text=True)
        taken = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    if done.stdout.startswith("@"):
        return float(done.stdout[1:])
    return taken


def compared(title, ours, peers, rounds):
    """A row for each peer by name. All take turns."""
    own, *others = np.transpose([[call() for call in (ours, *peers.values())] for _ in range(rounds)])
    for name, theirs in zip(peers, others, strict=True):
        ratios = theirs / own
        ratio = f"**{np.median(ratios):.2f}** ({ratios.min():.2f}–{ratios.max():.2f})"
        row = [title, f"{np.median(own):.1f}", name, f"{np.median(theirs):.1f}", ratio]
        print(row, flush=True)
        yield row


def small_job(folder, name, other, rounds):
    """From plain CSV files to a saved model and its score. The peer is the other checkout, or else scikit-learn."""
    files = [f"{name}.{split}.csv" for split in ("train", "test")]
    for file, split in zip(files, ("train", "test"), strict=True):
        Path(folder, file).write_bytes(gzip.decompress((DATA / name / f"{split}.csv.gz").read_bytes()))
    train = ["-m", "fnets", "train", files[0], "--test", files[1], "-o", "model.fnets"]
    ours = functools.partial(seconds, folder, train)
    if other is None:
        python = environment("linear", sys.executable, "scikit-learn")
        svm = [HERE / "linear_peers.py", "words", "accuracy", *files, "model.pickle"]
        peers = {"scikit-learn": functools.partial(seconds, folder, svm, python=python)}
    else:
        peers = {other.name: functools.partial(seconds, folder, train, checkout=other)}
    if name == "trec":
        for call in (ours, *peers.values()):  # Each writes its bytecode.
            call()
    yield from compared(f"{name.upper()}, from CSV to a saved model and its score", ours, peers, rounds)


def saved_minilm(folder, other, rounds):
    """Each checkout runs the artifact that it saved."""

    def ours(program, *arguments):
        return functools.partial(seconds, folder, ["-c", program.format("ours.fnets", *arguments)])

    def theirs(program, *arguments):
        return functools.partial(seconds, folder, ["-c", program.format("theirs.fnets", *arguments)], checkout=other)

    ours(SAVE)()
    theirs(SAVE)()
    yield from compared("MiniLM's first answer", ours(FIRST_ANSWER), {other.name: theirs(FIRST_ANSWER)}, rounds)
    everything = {f"{other.name}, `warm_up()`": theirs(WARM_UP, "")}
    yield from compared("MiniLM's `warm_up(1, tokens=28)`", ours(WARM_UP, "1, tokens=28"), everything, 1)
    yield from compared("MiniLM's `warm_up()`", ours(WARM_UP, ""), everything, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=5, help="for the rows that take a few seconds")
    options = parser.parse_args()
    rows = [["seconds", "fnets", "peer", "its seconds", "times as fast"]]
    with tempfile.TemporaryDirectory() as folder:
        rows += small_job(folder, "trec", options.compare, options.rounds)
        if options.compare is None:
            rows += small_job(folder, "imdb", None, max(options.rounds // 2, 1))
            publish("waiting", rows)
        else:
            rows += saved_minilm(folder, options.compare, options.rounds)
            print_table(rows)


if __name__ == "__main__":
    main()
