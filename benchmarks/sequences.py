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


def wrong_answers(model, test):
    return f"{1 - fnets.evaluate(model, test).accuracy:.1%}"


def error_rate(model, test):
    return f"{fnets.evaluate(model, test).error_rate:.2%}"


def bleu_of_tokens(model, test):
    """The set is tokenized already, and published results count those tokens."""
    return f"{fnets.metrics.BLEU('none').update(model.predict(test.texts), test.labels).read():.1f}"


SETS = {
    "g2p-dutch": (spelling, "wrong words", wrong_answers),
    "fsdd": (
        digit_strings,
        "errors for each digit",
        error_rate,
    ),
    "multi30k": (translations, "BLEU", bleu_of_tokens),
}


def with_defaults(folder, kept):
    read, measure, score = SETS[folder.name]
    fnets.save(fnets.fit(None, read(folder, "train")), path := kept / f"{folder.name}.fnets")
    model = fnets.load(path)
    test = read(folder, "test")
    print(fnets.evaluate(model, test))
    net = ", ".join(filter(None, (type(model.module).__name__, getattr(model.module, "architecture", None))))
    return [net, measure, f"**{score(model, test)}**"]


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
