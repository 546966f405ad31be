"""Compile each built-in net for an H100, on any machine, and count what would make a GPU wait.

    pip install -e '.[cuda,hub]'
    python benchmarks/gpu_programs.py [NAME ...]

No GPU is needed, and nothing runs on one. Each row is a training step, or a stored program at its smallest size.
It takes about a quarter of an hour, most of it for MiniLM.

The device waits for the host at each test of a loop's end that depends on the data, and at each branch. The last
column shows whether padding piles up in one row of a scatter, where a GPU's threads would wait for each other. The
program runs once on a CPU, and the column has the most zeros that one scatter adds to one place, out of all its
additions. Real tokens can add zeros too, so this is an upper bound.
"""

import os

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

import functools
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from collisions import worst_collision
from corpus import DATA
from jax.experimental import topologies
from pages import print_table

import fnets
from fnets import models
from fnets._engine import Replicas
from fnets.ops import tuned_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STORED = "MiniLM, stored, one question"  # Its program is for a GPU alone, so a CPU cannot count its collisions.
H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 * 2**30,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 minor: 0 }",
}


class Captured(Exception):
    """Carries the first function that was about to run, and its arguments."""


@functools.cache
def h100():
    about = " ".join(f"{name}: {value}" for name, value in H100.items())
    versions = "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    config = f'gpu_device_info {{ {about} }} platform_name: "CUDA" {versions} device_description_str: "NVIDIA H100"'
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1").devices[0]


def first_program(action):
    """The first function that `action` would run, and its arguments."""

    def capturing(_replicas, function, *_, **__):
        def stop(*arguments):
            raise Captured(function, arguments)

        return stop

    try:
        with mock.patch.object(Replicas, "compile", capturing):
            action()
    except Captured as captured:
        return captured.args


def collisions(function, arguments):
    """With noise on the weights, since those that start at zero would look like padding."""
    noise, (shared, own) = np.random.default_rng(0).normal, arguments
    shared = jax.tree.map(lambda x: x + noise(0, 1e-3, x.shape).astype(x.dtype) if x.ndim == 2 else x, shared)
    with tuned_for("gpu"), mock.patch("fnets.ops._kernels.fused._IMPLEMENTATION", "xla"):
        most, additions, place = worst_collision(function, (shared, own))
    print(place, file=sys.stderr)
    jax.clear_caches()  # They hold the traces without cuDNN.
    return f"{most:,} of {additions:,}" if most else 0


def lowered_for_h100(function, arguments):
    place = jax.sharding.SingleDeviceSharding(h100())
    # JAX asks the GPU at hand whether cuDNN can run, and there is none.
    capable = mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", return_value=True)
    with tuned_for("gpu"), capable:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments)
        return jax.jit(function).lower(*shapes)


def counts(lowered):
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))
    waiting = [line for line in text.splitlines() if " while(" in line and "known_trip_count" not in line]
    inner = [
        re.findall(r'known_trip_count":\{"n":"(\d+)', bodies[re.search(r"body=%?([\w.-]+)", x)[1]]) for x in waiting
    ]
    recurrent = [
        max(map(int, trips), default=1) for line, trips in zip(waiting, inner, strict=True) if "(recur)" in line
    ]
    in_attention = sum("tiled_attention" in line for line in waiting)
    products = re.findall(r"dot_general .* : \(tensor<\S*?x?(b?f\d+)>, tensor<\S*?x?(b?f\d+)>", inlined(lowered))
    return [
        min(recurrent, default=""),
        in_attention,
        len(waiting) - len(recurrent) - in_attention,
        text.count(" conditional("),
        f"{sum(pair == ('bf16', 'bf16') for pair in products)} of {len(products)}",
        len(re.findall(r'custom_call_target="__cudnn\$fmha', text)),
    ]


def inlined(lowered):
    """The StableHLO with each function written out at each of its calls, so that those count."""
    functions = dict(re.findall(r"func\.func \w+ @([\w.]+)\((.*?)^  \}$", lowered.as_text(), re.DOTALL | re.MULTILINE))

    def expand(name):
        return re.sub(r"call @([\w.]+)\(", lambda call: expand(call[1]) + "\n", functions.get(name, ""))

    return expand("main")


def actions(folder):
    reviews = fnets.read(DATA / "imdb/train.csv.gz")[::50]

    def step(module, data=reviews, **options):
        return lambda: fnets.fit(module(), data, devices=1, valid_fraction=0, progress=False, **options)

    def encoder(**fields):
        return step(lambda: models.Encoder.from_pretrained(MINILM, linear_probe=False, **fields), mixed_precision=True)

    def stored():
        fnets.save(fnets.pretrained(MINILM), path := Path(folder, "minilm.fnets"))
        return functools.partial(fnets.load(path).embed, ["One question?"])

    frames = [(np.random.default_rng(n).random((50 + n, 3), np.float32), "ab"[n % 2]) for n in range(64)]
    nets = ("Ngram", "BOW", "CNN", "LSTM", "GRU", "Attention")
    return {name: functools.partial(step, getattr(models, name)) for name in nets} | {
        "Tagger": lambda: step(models.Tagger, fnets.read(DATA / "conll2000/train.txt.gz")[:500]),
        "TCN": lambda: step(models.TCN, frames),
        "Tabular": lambda: step(
            models.Tabular,
            {"a": range(64), "b": list("xy" * 32), "label": list("ab" * 32)},
            inputs={"a": "number", "b": "category"},
        ),
        "Seq2Seq": lambda: step(models.Seq2Seq, [(f"w{n} w{n // 2}", f"w{n % 7}") for n in range(64)], task="generate"),
        "MiniLM, mixed precision": encoder,
        "MiniLM, mixed precision, fused": lambda: encoder(fused_attention=True),
        STORED: stored,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    waits = ["time steps between waits", "loops with waits: attention", "other", "branches"]
    rows = [["program", *waits, "products in 16 bits", "cuDNN calls", "zeros added to one place"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare in actions(folder).items():
            if name in sys.argv[1:] or not sys.argv[1:]:
                action = prepare()  # It keeps the model alive, without which the program cannot be traced.
                program = first_program(action)
                piled = "" if name == STORED else collisions(*program)
                rows.append([name, *counts(lowered_for_h100(*program)), piled])
                print(rows[-1], flush=True)
    if not sys.argv[1:]:
        print_table(rows)
