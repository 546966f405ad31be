"""Fluid's published run: bow on IMDB as Fluid prepared it, with Adagrad at 0.002 and batches of 128.

python benchmarks/fluid_run.py [--data FOLDER]
"""

import argparse
import warnings
from pathlib import Path

from corpus import DATA, prepared
from pages import publish

import fnets

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds imdb/{train,test}.csv.gz")
    train, test = prepared(parser.parse_args().data / "imdb", 150)
    model = fnets.fit(
        fnets.models.BOW(vocab_size=train.vocab_size, dropout=0),
        (train.sequences, train.labels),
        optimizer=fnets.optimizers.adagrad(0.002),
        batch_size=128,
        epochs=2,
        valid_fraction=0,
    )
    warnings.filterwarnings("ignore", message=".*also occur in the training data")  # IMDB's own split has some.
    ours = [
        *(record["accuracy"] for record in model.history),
        fnets.evaluate(model, (test.sequences, test.labels)).accuracy,
    ]
    head = [f"{train.vocab_size:,} ids", "training, first pass", "training, second pass", "test"]
    publish(
        "models.md", "fluid", [head, ["Fluid, as published", 0.85, 0.91, 0.88], ["fnets", *(f"{x:.3f}" for x in ours)]]
    )
