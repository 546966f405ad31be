"""Default settings on four public sets, scored through the artifact.

python benchmarks/any_input.py [--data FOLDER] [--seeds N]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from corpus import DATA, series
from pages import publish

import fnets

TABLES = {
    "movielens": ({"user": "category", "movie": "category"}, "rating", "rmse"),
    "mlqe": ({"text_a": "text", "text_b": "text", "model_score": "number"}, "score", "pearson"),
}


def load(folder, split):
    if folder.name not in TABLES:
        corpus = series(folder, split)
        return fnets.read((corpus.sequences, corpus.labels)), "accuracy"
    inputs, label, measure = TABLES[folder.name]
    return fnets.read(folder / f"{split}.csv.gz", inputs=inputs, label=label, task="regress"), measure


def run(folder, seeds):
    (train, measure), (test, _), scores = load(folder, "train"), load(folder, "test"), []
    start = time.perf_counter()
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            fnets.save(model := fnets.fit(None, train, seed=seed, progress=False), Path(scratch, "model.fnets"))
            scores.append(fnets.evaluate(fnets.load(Path(scratch, "model.fnets")), test).to_dict()[measure])
    print(f"{folder.name}: {(time.perf_counter() - start) / seeds:.0f} s for each seed.")
    style = ".1%" if measure == "accuracy" else ".3f"
    each = f" ({', '.join(f'{score:{style}}' for score in scores)})" if seeds > 1 else ""
    return [f"`{folder.name}`", type(model.module).__name__, measure, f"**{np.mean(scores):{style}}**{each}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--seeds", type=int, default=3, help="for plaid, whose test set is small")
    options, rows = parser.parse_args(), [["data", "net", "measure", "test"]]
    fnets.parallel.keep_memory()
    warnings.simplefilter("ignore")
    for name in ("plaid", "fsdd", *TABLES):
        rows.append(run(options.data / name, options.seeds if name == "plaid" else 1))
        print(rows[-1], flush=True)
    publish("any input", rows)
