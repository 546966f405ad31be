"""Fluid's published run: bow on IMDB as Fluid prepared it, with Adagrad at 0.002 and batches of 128.

python benchmarks/fluid_run.py [--data FOLDER]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from corpus import DATA, prepared
from pages import print_table

import fnets

SEEDS = 5


def accuracies(vocab_size, train, test, seed):
    module, optimizer = fnets.models.BOW(vocab_size=vocab_size, dropout=0), fnets.optimizers.adagrad(0.002)
    model = fnets.fit(module, train, optimizer=optimizer, batch_size=128, epochs=2, valid_fraction=0, seed=seed)
    return [*(record["accuracy"] for record in model.history), fnets.evaluate(model, test).accuracy]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds imdb/{train,test}.csv.gz")
    splits = prepared(parser.parse_args().data / "imdb", 150)
    train, test = (fnets.read((split.sequences, split.labels)) for split in splits)
    warnings.filterwarnings("ignore", message=".*also occur in the training data")  # IMDB's own split has some.
    runs = np.array([accuracies(splits[0].vocab_size, train, test, seed) for seed in range(SEEDS)])
    ours = (f"{np.median(column):.3f} ({column.min():.3f}–{column.max():.3f})" for column in runs.T)
    head = [f"{splits[0].vocab_size:,} ids", "training, first pass", "training, second pass", "test"]
    rows = [["Fluid, as published", 0.85, 0.91, 0.88], [f"fnets, median and range of {SEEDS} seeds", *ours]]
    print_table([head, *rows])
