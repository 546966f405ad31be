"""What a user waits for, in new processes with no compilation cache.

    python benchmarks/waiting.py --compare CHECKOUT

CHECKOUT is another checkout of fnets, such as the last release. It is the peer where a row has no other.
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
from pages import publish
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


def small_jobs(folder, other, rounds):
    """From plain CSV files to a saved model and its score on the test set."""
    python = environment("linear", sys.executable, "scikit-learn")
    for name, own_rounds in (("trec", rounds), ("imdb", max(rounds // 2, 1))):
        files = [f"{name}.{split}.csv" for split in ("train", "test")]
        for file, split in zip(files, ("train", "test"), strict=True):
            Path(folder, file).write_bytes(gzip.decompress((DATA / name / f"{split}.csv.gz").read_bytes()))
        train = ["-m", "fnets", "train", files[0], "--test", files[1], "-o", "model.fnets"]
        svm = [HERE / "linear_peers.py", "words", "accuracy", *files, "model.pickle"]
        ours = functools.partial(seconds, folder, train)
        peers = {"scikit-learn": functools.partial(seconds, folder, svm, python=python)}
        if name == "trec":
            peers[other.name] = functools.partial(seconds, folder, train, checkout=other)
            for call in (ours, *peers.values()):  # Each writes its bytecode.
                call()
        yield from compared(f"{name.upper()}, from CSV to a saved model and its score", ours, peers, own_rounds)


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
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT", required=True)
    parser.add_argument("--rounds", type=int, default=5, help="for the rows that take a few seconds")
    options = parser.parse_args()
    rows = [["seconds", "fnets", "peer", "its seconds", "times as fast"]]
    with tempfile.TemporaryDirectory() as folder:
        for part in (small_jobs, saved_minilm):
            rows += part(folder, options.compare, options.rounds)
    publish("waiting", rows)


if __name__ == "__main__":
    main()
