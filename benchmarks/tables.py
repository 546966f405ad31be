"""fnets with no options against scikit-learn's HistGradientBoosting, on tables.

python benchmarks/tables.py [--seeds N] [--only NAME ...]

Each seed draws the synthetic tables anew, and holds out a random 30% to score on. The peer gets what a user would make
for it: categories as such, five parts of each date, a text's length, and a series' length, mean, spread and extremes.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from pages import publish
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import accuracy_score, r2_score
from table_sets import TABLES

import fnets

PEERS = {"classify": HistGradientBoostingClassifier, "regress": HistGradientBoostingRegressor}
MEASURES = {"classify": accuracy_score, "regress": r2_score}


def features_for_trees(table):
    columns = {}
    for name, column in table.drop(columns="target").items():
        if column.dtype.kind == "M":
            parts = ("day_of_year", "day", "day_of_week", "hour")
            columns |= {name: column.astype("int64"), **{part: getattr(column.dt, part) for part in parts}}
        elif column.dtype == object:
            columns |= {how.__name__: column.map(how) for how in (len, np.mean, np.std, np.min, np.max)}
        elif column.dtype == "str" and column.nunique() > 255:
            columns[name] = column.str.len()
        elif column.dtype == "str":
            columns[name] = column.astype("category")
        else:
            columns[name] = column
    return pd.DataFrame(columns)


def scores(make, task, seed):
    """Those of fnets and of the peer."""
    rng = np.random.default_rng(seed)
    table = make(rng)
    table = table.iloc[rng.permutation(len(table))]
    if task == "classify":
        table = table.astype({"target": str})
    cut = round(0.7 * len(table))
    data = fnets.read(table[:cut], inputs="all", label="target", task=task)
    ours = fnets.fit(None, data, progress=False).predict(table[cut:])
    features = features_for_trees(table)
    theirs = PEERS[task](random_state=0).fit(features[:cut], table.target[:cut]).predict(features[cut:])
    return [MEASURES[task](table.target[cut:], answers) for answers in (ours, theirs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TABLES, help="print those rows, and leave the manual alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [["table", "measure", "fnets", "boosted trees", "difference (range)"]]
    for name in options.only or TABLES:
        make, task = TABLES[name]
        ours, theirs = np.transpose([scores(make, task, seed) for seed in range(options.seeds)])
        gaps = ours - theirs
        difference = f"**{gaps.mean():+.3f}** ({gaps.min():+.3f} to {gaps.max():+.3f})"
        measure = "R²" if task == "regress" else "accuracy"
        rows.append([name, measure, f"{ours.mean():.3f}", f"{theirs.mean():.3f}", difference])
        print(rows[-1], flush=True)
    if options.only is None:
        publish("tables", rows)
