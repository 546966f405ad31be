"""The default model against scikit-learn and fastText, from CSV files to a saved model and a test score.

    python benchmarks/linear.py DATA

DATA holds imdb/ and trec/, each with train.csv.gz and test.csv.gz of the columns `text,label`. The first run installs
the peers under benchmarks/.peers/, and needs a C++ compiler for fastText. Each tool runs as a fresh process, and fnets
with an empty compilation cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pages import publish
from race import ALLOCATOR, HERE, environment

PEERS = ("scikit-learn", "fasttext==0.9.3")
REFERENCE = "scikit-learn, TF-IDF of 1- and 2-grams, linear SVM"
TOOLS = {
    "fnets, no options": None,
    REFERENCE: ["sklearn"],
    "fastText, bigrams, 10 epochs, 100 dimensions": ["fasttext", "10", "100"],
    "fastText, bigrams, 25 epochs, 10 dimensions": ["fasttext", "25", "10"],
    "fastText, bigrams, 5 epochs, 10 dimensions": ["fasttext", "5", "10"],
}


def run(peer, data):
    """The accuracy, the seconds and the model's bytes."""
    train, test = data / "train.csv.gz", data / "test.csv.gz"
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        if peer is None:
            command = [sys.executable, "-m", "fnets", "train", train, "--test", test, "-o", model, "--json"]
        else:
            python = environment("linear", sys.executable, *PEERS)
            command = [python, HERE / "linear_peers.py", train, test, model, *peer]
        settings = os.environ | ALLOCATOR | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "compiled"))}
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=settings)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        return json.loads(done.stdout)["test"]["accuracy"], seconds, model.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", default=["imdb", "trec"], help="its folders to use")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each tool, in turns; the median is shown")
    options = parser.parse_args()
    for file in (options.data / name / f"{split}.csv.gz" for name in options.sets for split in ("train", "test")):
        if not file.is_file():
            parser.error(f"there is no file {file}")

    rows = [["data", "tool", "accuracy", "seconds", "speed against scikit-learn", "file, MB"]]
    for name in options.sets:
        rounds = [{tool: run(peer, options.data / name) for tool, peer in TOOLS.items()} for _ in range(options.rounds)]
        medians = {tool: [statistics.median(r[tool][n] for r in rounds) for n in range(3)] for tool in TOOLS}
        for tool, (accuracy, seconds, size) in medians.items():
            ratio = medians[REFERENCE][1] / seconds
            rows.append([name, tool, f"{accuracy:.1%}", f"{seconds:.1f}", f"{ratio:.2f}", f"{size / 1e6:.1f}"])
    publish("ngram.md", "linear", rows)


if __name__ == "__main__":
    main()
