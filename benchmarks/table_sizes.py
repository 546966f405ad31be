"""What ten or a hundred times the rows or the columns cost.

python benchmarks/table_sizes.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from pages import print_table

import fnets

RNG = np.random.default_rng(0)


def mixed_table(rows, columns):
    """Plain numbers, categories, prices and dates, in turn."""
    days = pd.date_range("2020-01-01", periods=1000).strftime("%d.%m.%Y")
    makers = [
        lambda: RNG.normal(size=rows),
        lambda: RNG.choice(["north", "south", "far west"], rows),
        lambda: [f"${price:,.2f}" for price in RNG.uniform(1, 9999, rows)],
        lambda: RNG.choice(days, rows),
    ]
    table = pd.DataFrame({f"column {n}": makers[n % len(makers)]() for n in range(columns)})
    return table.assign(label=RNG.choice(["a", "b"], rows))


def reading_seconds(path, rows, columns):
    mixed_table(rows, columns).to_csv(path, index=False)
    return min(timeit.repeat(lambda: fnets.read(path, inputs="all"), number=1, repeat=5))


def training_cost(path, columns):
    """The seconds and the peak megabytes of the command, with nothing compiled yet."""
    values = RNG.normal(size=(500, columns))
    pd.DataFrame(values).add_prefix("x").assign(label=values[:, 0] + values[:, 1]).to_csv(path, index=False)
    command = [sys.executable, "-m", "fnets", "train", path, "--task", "regress", "--input", "all"]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": scratch}
        start = time.perf_counter()
        process = subprocess.Popen([*command, "-o", Path(scratch, "m")], env=environment, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(f"Training on {columns} columns failed.")
    return seconds, usage.ru_maxrss / 1024


def row(work, small, large, unit):
    return [work, f"{small:.3g} {unit}", f"{large:.3g} {unit}", f"**{large / small:.1f}**"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        seconds, megabytes = zip(training_cost(path, 10), training_cost(path, 1000), strict=True)
        by_rows = [reading_seconds(path, rows, 8) for rows in (5_000, 50_000)]
        by_columns = [reading_seconds(path, 100, columns) for columns in (200, 2_000)]
    print_table(
        [
            ["work", "small", "large", "ratio"],
            row("`fnets train` on 500 rows of 10 and of 1,000 numbers", *seconds, "s"),
            row("its peak memory", *megabytes, "MB"),
            row("reading 5,000 and 50,000 rows of 8 columns", *by_rows, "s"),
            row("reading 100 rows of 200 and of 2,000 columns", *by_columns, "s"),
        ],
    )
