"""Default settings on the public sets whose answers are sequences.

python benchmarks/sequences.py [--data FOLDER] [--keep FOLDER] [--only NAME ...]

The processor's minutes, summed over its cores, run from the files to the test score through the artifact.
"""

import argparse
import csv
import gzip
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from corpus import DATA, series
from pages import publish
from race import HERE

import fnets


def processor_minutes():
    """Of this process and its children."""
    return sum(os.times()[:4]) / 60


def spelling(folder, split):
    return fnets.read(folder / f"{split}.csv.gz", inputs={"source": "characters"}, label="target", task="generate")


def digit_strings(folder, split):
    digits = series(folder, split).sequences
    with gzip.open(folder / f"{split}_strings.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    joined = [(np.concatenate([digits[int(n)] for n in row["rows"].split()]), row["digits"]) for row in rows]
    return fnets.read(joined, task="transcribe")


def translations(folder, split):
    return fnets.read(folder / f"{split}.csv.gz", text="de", label="en", task="generate")


SETS = {
    "g2p-dutch": (spelling, "wrong words", lambda report: f"{1 - report.accuracy:.1%}"),
    "fsdd": (digit_strings, "errors for each digit", lambda report: f"{report.error_rate:.2%}"),
    "multi30k": (translations, "BLEU", lambda report: f"{report.bleu:.1f}"),
}


def with_defaults(folder, kept):
    read, measure, score = SETS[folder.name]
    fnets.save(fnets.fit(None, read(folder, "train")), path := kept / f"{folder.name}.fnets")
    print(report := fnets.evaluate(model := fnets.load(path), read(folder, "test")))
    net = ", ".join(filter(None, (type(model.module).__name__, getattr(model.module, "architecture", None))))
    return [net, measure, f"**{score(report)}**"]


def language_model(folder, kept):
    command = [sys.executable, HERE.parent / "examples/language_model.py", kept, *sorted(folder.glob("*.txt.gz"))]
    print(output := subprocess.check_output(command, text=True))
    return ["`examples/language_model.py`", "nats a character on `valid`", f"**{output.split()[-1]}**"]


if __name__ == "__main__":
    runs = dict.fromkeys(SETS, with_defaults) | {"shakespeare": language_model}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--keep", type=Path, help="a folder to leave the artifacts in")
    parser.add_argument("--only", nargs="+", choices=runs, help="print those rows, and leave the manual alone")
    options, rows = parser.parse_args(), [["data", "net", "measure", "result", "processor minutes"]]
    fnets.parallel.keep_memory()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only or runs:
            start, cells = processor_minutes(), runs[name](options.data / name, options.keep or Path(scratch))
            rows.append([f"`{name}`", *cells, f"{processor_minutes() - start:.0f}"])
            print(rows[-1], flush=True)
    if options.only is None:
        publish("sequences", rows)
