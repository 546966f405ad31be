"""A training step of each net beside PyTorch with cuDNN, on synthetic texts as long as IMDB's: make gpu

With a GPU it writes its table into docs/results.md. Without one it runs small, on the CPU, and only prints.
"""

import os

import jax
import numpy as np
from corpus import Corpus
from pages import publish, table_of
from race import race
from speed import NETS, spread

WORDS = 20_000


def synthetic(count):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.2, 0.7, count).astype(int).clip(10, 2500)
    return Corpus([(WORDS ** rng.random(n)).astype(np.int32) - 1 for n in lengths], rng.integers(2, size=count), WORDS)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Three processes share the GPU.
    device = jax.devices()[0]
    batch_size, steps = (128, 16) if device.platform == "gpu" else (8, 2)
    corpus, rows = synthetic(batch_size * steps), [[f"net, on {device.device_kind}", "fnets", "PyTorch", "ratio"]]
    for net in NETS:
        entries = {"fnets": ("fnets", corpus, batch_size, {"devices": 1}), "torch": ("torch", corpus, batch_size, {})}
        ours, theirs = race(net, entries, rounds=3).values()
        rows.append([net, spread(ours), spread(theirs), f"**{theirs['ms'] / ours['ms']:.1f}**"])
    if device.platform == "gpu":
        publish("gpu", rows)
    else:
        print(table_of(rows))
