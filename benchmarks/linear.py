"""The default model against scikit-learn and fastText, from CSV files to a saved model and a test score.

    python benchmarks/linear.py [--data FOLDER] [--valid] [--sets NAME ...]

The first run installs the peers under benchmarks/.peers/, and needs a C++ compiler for fastText. Each tool runs as a
fresh process, and fnets with an empty compilation cache.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus import DATA
from linear_sets import SETS, Files
from pages import publish
from race import ALLOCATOR, HERE, environment

PEERS = ("scikit-learn", "fasttext==0.9.3")
TOOLS = {"fnets": "fnets", "both": "SVM, words and characters", "words": "SVM, words", "fasttext": "fastText"}
MEASURES = {"accuracy": "", "rare": " (average precision)", "several": " (mean average precision)"}


def write(examples, path):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *examples])
    return path


def score_in(report, measure):
    """From the JSON of `fnets train`."""
    if measure == "rare":
        return report["average_precision_by_label"]["pos"]
    return report["average_precision" if measure == "several" else "accuracy"]


def run(tool, measure, train, test):
    """The score in percent, the seconds, and the model's megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        if tool == "fnets":
            command = [sys.executable, "-m", "fnets", "train", train, "--test", test, "-o", model, "--json"]
            command += ["--label-separator=|"] if measure == "several" else []
        else:
            python = environment("linear", sys.executable, *PEERS)
            command = [python, HERE / "linear_peers.py", tool, measure, train, test, model]
        settings = os.environ | ALLOCATOR | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "compiled"))}
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=settings)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        printed = json.loads(done.stdout)
        score = score_in(printed["test"], measure) if tool == "fnets" else printed
        return 100 * score, seconds, model.stat().st_size / 1e6


def compare(name, files):
    with tempfile.TemporaryDirectory() as folder:
        paths = list(map(write, SETS[name].make(files), (Path(folder, "train.csv"), Path(folder, "test.csv"))))
        results = {tool: run(tool, SETS[name].measure, *paths) for tool in TOOLS}
    print(name, results, file=sys.stderr, flush=True)
    return results


def table(results):
    rows = [["data", *TOOLS.values(), "fnets' file, MB"]]
    for name, by_tool in results.items():
        cells = [f"{score:.1f} ({seconds:.0f} s)" for score, seconds, _ in by_tool.values()]
        rows.append([name + MEASURES[SETS[name].measure], *cells, f"{by_tool['fnets'][2]:.1f}"])
    means = (statistics.mean(by_tool[tool][0] for by_tool in results.values()) for tool in TOOLS)
    return [*rows, ["mean", *(f"**{mean:.1f}**" for mean in means), ""]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of data sets")
    parser.add_argument("--valid", action="store_true", help="test on a part of each training file; only print")
    parser.add_argument("--sets", nargs="+", choices=SETS, metavar="NAME", help="these sets alone; only print")
    options = parser.parse_args()
    if not Path(options.data, "imdb").is_dir():
        parser.error(f"there are no data sets in {options.data}")
    rows = table({name: compare(name, Files(Path(options.data), options.valid)) for name in options.sets or SETS})
    if options.valid or options.sets:
        print(*map(" | ".join, rows), sep="\n")
    else:
        publish("linear", rows)


if __name__ == "__main__":
    main()
