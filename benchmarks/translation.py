"""Seq2Seq on Multi30k beside the same net in PyTorch and CTranslate2.

python benchmarks/translation.py MODEL [--data FOLDER] [--rounds N] [--only train|search]

MODEL is an artifact that was trained on the data, as benchmarks/sequences.py leaves one. All sides have its weights.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from corpus import DATA
from pages import publish
from race import ALLOCATOR, HERE, torch_python

import fnets
from fnets import Ragged, ops
from fnets._core import fields_of, named_leaves

BATCHES_IN_A_ROUND = 16


def start_peer(model, folder, *packages):
    """A function that calls one of the peer's by name, and returns its seconds and its result."""
    np.savez(weights := Path(folder, "weights.npz"), **named_leaves(model.params))
    python = torch_python(*packages)
    command = [python, HERE / "contenders/with_torch_seq2seq.py", weights, json.dumps(fields_of(model.module))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, text=True, env=os.environ | ALLOCATOR)

    def call(function, *arguments):
        print(json.dumps([function, arguments]), file=process.stdin, flush=True)
        return json.loads(next(line for line in process.stdout if line.startswith("@"))[1:])

    return call


def spread(ratios):
    return f"**{np.median(ratios):.2f}** ({min(ratios):.2f}–{max(ratios):.2f})"


def training(model, data, peer, rounds):
    """The peer gets batches cut from the whole set in order of length, and fnets the same sentences shuffled."""
    (sources,), targets, size = model.encode(data.texts), model.task_spec.targets(data), model.settings["batch_size"]
    order = np.lexsort((targets.lengths, sources.lengths))
    starts = np.linspace(0, len(order) // size, 2 * BATCHES_IN_A_ROUND + 1, dtype=int)[1::2] * size
    chosen = [order[start : start + size] for start in starts]
    batches, times = [[sources[which].to_list(), targets[which].to_list()] for which in chosen], []

    def take_turn(trained):
        times.append([trained.history[-1]["seconds"], peer("train", batches)[0]])

    options = {"epochs": rounds + 1, "batch_size": size, "valid_fraction": 0, "learning_rate": 1e-4, "progress": False}
    fnets.fit(model.module, data[np.concatenate(chosen)], start_from=model, on_epoch=take_turn, **options)
    ours, theirs = 1e3 * np.array(times[1:]).T / BATCHES_IN_A_ROUND
    print(f"The first epoch, with its compilation: {times[0][0]:.0f} s.")
    return [
        [
            f"a training step, {size} pairs",
            "PyTorch",
            f"{np.median(ours):.0f} ms",
            f"{np.median(theirs):.0f} ms",
            spread(theirs / ours),
            "",
        ]
    ]


def searching(model, data, peer, rounds, peers=("PyTorch", "CTranslate2")):
    (sources,), rows = model.encode(data.texts), []
    given, start = sources.to_list(), time.perf_counter()
    found = [best for best, *_ in model.run((sources,))["tokens"].to_list()]
    print(f"The first search, with its compilation: {time.perf_counter() - start:.0f} s.")
    settings = {
        "PyTorch": [("search", given, size) for size in (32, 64, 128)],
        "CTranslate2": [("search_with_ctranslate2", given, size, workers) for size in (16, 64) for workers in (1, 2)],
    }
    for name in peers:
        fastest, times = min(settings[name], key=lambda call: peer(*call)[0]), []
        for _ in range(rounds):
            start = time.perf_counter()
            model.predict(data.texts)
            times.append([time.perf_counter() - start, (answer := peer(*fastest))[0]])
        (ours, theirs), same = np.array(times).T, sum(a == b for a, b in zip(found, answer[1], strict=True))
        print(f"{name}: fastest with {fastest[2:]}.")
        what = f"beam search, {len(data):,} sentences"
        rows.append(
            [what, name, f"{np.median(ours):.1f} s", f"{np.median(theirs):.1f} s", spread(theirs / ours), f"{same:,}"]
        )
    return rows


def temporaries_of_a_scan(sequences=64, length=50, width=512):
    """In megabytes, for the gradient of a cell that attends to its source."""
    offsets = np.arange(sequences + 1, dtype=np.int32) * length

    def loss(w, targets, encoded, offsets):
        def cell(h, token, source):
            return (jnp.tanh((h + token + source.attend(h)) @ w),) * 2

        x, static = Ragged(targets, (offsets,)), Ragged(encoded, (offsets,))
        return jnp.square(ops.sequence_scan(cell, jnp.zeros((sequences, width)), x, static=static)[0].values).sum()

    arrays = (jax.ShapeDtypeStruct((rows, width), jnp.float32) for rows in (width, offsets[-1], offsets[-1]))
    return (
        jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arrays, offsets).compile().memory_analysis().temp_size_in_bytes / 1e6
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("train", "search"), help="print that part, and leave the manual alone")
    options, rows = parser.parse_args(), [["work", "peer", "fnets", "the peer", "times as fast", "equal answers"]]
    fnets.parallel.keep_memory()
    warnings.simplefilter("ignore")
    model = fnets.load(options.model)
    with tempfile.TemporaryDirectory() as folder:
        peer = start_peer(model, folder, "ctranslate2")
        for part, split, measure in (("train", "train", training), ("search", "test", searching)):
            if options.only in (None, part):
                data = fnets.read(options.data / f"multi30k/{split}.csv.gz", text="de", label="en", task="generate")
                rows += measure(model, data, peer, options.rounds)
                print(*rows, sep="\n", flush=True)
    print(f"The gradient of a scan that attends needs {temporaries_of_a_scan():.0f} MB of temporaries.")
    if options.only is None:
        publish("translation", rows)
