"""Default settings of pretrained encoders on public sets.

python benchmarks/encoder_tasks.py [--data FOLDER] [--only NAME ...] [--seed N]

Each row runs in a process of its own. The processor's seconds, summed over its cores, run from the files to the test
score, with all compilation.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from corpus import DATA
from pages import publish

import fnets

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PAIRS = {"inputs": ["text_a", "text_b"], "label": "score"}
MEASURES = {"accuracy": "accuracy", "macro_f1": "macro F1", "spearman": "Spearman"}


class Run(NamedTuple):
    title: str
    train: str
    measure: str | None
    task: str | None = None
    head_only: bool = False
    model: str = MINILM


RUNS = {
    "embedding": Run("no training: embedding those texts and the test set", "banking77/train_10", None),
    "head": Run("head only", "banking77/train_10", "accuracy", head_only=True),
    "few": Run("fine-tuned", "banking77/train_10", "accuracy"),
    "all": Run("fine-tuned", "banking77/train", "accuracy"),
    "pairs": Run("fine-tuned on pairs", "stsb/train", "spearman", "regress"),
    "match": Run("fine-tuned by `match`", "stsb/train", "spearman", "match"),
    "german": Run("multilingual, head only", "germeval/train", "macro_f1", None, True, MULTILINGUAL),
}


def row(run, data, seed):
    fnets.pretrained(run.model)  # So that no download or import is timed.
    start, path = time.process_time(), data / f"{run.train}.csv.gz"
    reading = PAIRS | {"task": run.task} if run.task else {}
    train, test = (fnets.read(file, **reading) for file in (path, path.with_name("test.csv.gz")))
    if run.measure is None:
        model, result = fnets.pretrained(run.model), ""
        model.embed(train.texts), model.embed(test.texts)
    else:
        valid = fnets.read(file, **reading) if (file := path.with_name("valid.csv.gz")).exists() else None
        encoder = fnets.models.Encoder.from_pretrained(run.model, head_only=run.head_only)
        model = fnets.fit(encoder, train, valid=valid, seed=seed)
        result = f"{MEASURES[run.measure]} **{100 * getattr(fnets.evaluate(model, test), run.measure):.1f}**"
    return [f"`{run.train}`", run.title, result, f"{time.process_time() - start:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--only", nargs="+", choices=RUNS, help="print those rows, and leave the manual alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--here", choices=RUNS, help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), [["training data", "method", "on the test set", "processor seconds"]]
    if options.here:
        fnets.parallel.keep_memory()
        warnings.simplefilter("ignore")
        sys.exit(print(json.dumps(row(RUNS[options.here], options.data, options.seed))))
    for name in options.only or RUNS:
        command = [sys.executable, __file__, f"--data={options.data}", f"--seed={options.seed}", f"--here={name}"]
        rows.append(json.loads(subprocess.check_output(command)))
        print(rows[-1], flush=True)
    if options.only is None:
        publish("encoder tasks", rows)
