"""Start-up, latency and installed size of an artifact under JAX and under IREE: python benchmarks/serving.py

The models have their default sizes and a vocabulary of 30,000 synthetic words. Each runtime gets a new environment.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOKENS, CAPACITY = 200, 256


def median_seconds(*calls):
    """They take turns, so that all meet the same noise."""
    times, end = [[] for _ in calls], time.perf_counter() + 2
    while time.perf_counter() < end or len(times[0]) < 20:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def under_jax(path, text):
    import jax

    import fnets

    model = fnets.load(path)
    yield model.probabilities([text])
    predictor = model.backend.predictor()
    runner = predictor._first
    (compiled,) = (program.function for program in runner._programs.values())
    _, packed = next(predictor.buckets.split(model.encode([text]), runner.replicas)).pack()
    weights = model.backend.weights.on(runner.replicas)
    yield median_seconds(lambda: model.probabilities([text]), lambda: jax.block_until_ready(compiled(weights, packed)))


def under_iree(path, text):
    sys.path.append(str(ROOT / "examples"))
    from predict_with_iree import load

    model = load(path)
    yield model.probabilities([text])
    yield median_seconds(lambda: model.probabilities([text]))


def measure(python, runtime, path, text):
    """Seconds from a new process to the first answer, at best of three; then the latencies."""
    command, starts = [python, __file__, "--child", runtime, path, text], []
    for _ in range(3):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            child.stdout.readline()
            starts.append(time.perf_counter() - start)
            latencies = json.loads(child.stdout.readline())
    return min(starts), *latencies


def install(folder, *packages):
    """The environment's Python, and the megabytes that it then holds."""
    uv, python = shutil.which("uv", path=Path(sys.executable).parent) or "uv", folder / "bin/python"
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *packages], check=True)
    return python, sum(file.stat().st_size for file in (folder / "lib").rglob("*") if file.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["Ngram", "BOW", "CNN", "LSTM", "GRU", "Attention"])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        steps = {"jax": under_jax, "iree": under_iree}[options.child[0]](*options.child[1:])
        print(len(next(steps)), flush=True)
        print(json.dumps(next(steps)))
        return

    import numpy as np
    from pages import publish

    import fnets

    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{int(rank)}" for rank in 60_000 ** rng.random(TOKENS)) for _ in range(1000)]
    data = list(zip(texts, "ab" * 500, strict=True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jax_python, jax_size = install(folder / "jax", ROOT)
        install(folder / "iree", "--no-deps", ROOT)
        iree_python, runtime_size = install(folder / "iree", "iree-base-runtime", "safetensors", "tokenizers")
        _, whole_size = install(folder / "iree", "iree-base-compiler")
        rows = [
            ["Model", "Save", "Start-up, JAX", "Start-up, IREE", "A text, JAX", "of which compiled", "A text, IREE"]
        ]
        for kind in options.models:
            settings = {"epochs": 1, "valid_fraction": 0, "vocab_size": 30_000, "min_count": 1, "progress": False}
            model, start = fnets.fit(getattr(fnets.models, kind)(), data, **settings), time.perf_counter()
            fnets.save(model, folder / "model.fnets")
            saving = time.perf_counter() - start
            fnets.export.write_stablehlo(folder / "model.fnets", folder / kind, capacity=CAPACITY)
            jax_start, *jax_times = measure(jax_python, "jax", folder / "model.fnets", texts[0])
            iree_start, iree_time = measure(iree_python, "iree", folder / kind, texts[0])
            seconds = (f"{value:.2f} s" for value in (saving, jax_start, iree_start))
            latencies = (f"{1000 * value:.2f} ms" for value in (*jax_times, iree_time))
            rows.append([kind, *seconds, *latencies])
    publish("serving", rows)
    print(
        f"\nInstalled with all dependencies: fnets and JAX {jax_size:.0f} MB; fnets alone, IREE's runtime and NumPy "
        f"{runtime_size:.0f} MB, or {whole_size:.0f} MB with IREE's compiler."
    )


if __name__ == "__main__":
    main()
