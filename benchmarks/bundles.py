"""A bundle of MiniLM in its own environment, beside ONNX Runtime in its own: python benchmarks/bundles.py

It needs `pip install onnxruntime`. Each first answer is from a new process, which reads its files from the page cache.
"""

import argparse
import functools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = "sentence-transformers/all-MiniLM-L6-v2"


def timed(side, folder, question):
    """In the side's own environment: the milliseconds for this question."""
    if side == "bundle":
        sys.path.insert(0, folder)
        from fnets.runtime import load_bundle

        call = functools.partial(load_bundle(folder).embed, [question])
    else:
        from contenders.onnx_alone import embedder

        call = functools.partial(embedder(folder), question)
    times = []
    for _ in range(300):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def first_answer(command, question):
    """The milliseconds to a new process's answer, and that answer."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write(question + "\n")
        process.stdin.close()
        line = process.stdout.readline()
        return 1e3 * (time.perf_counter() - start), json.loads(line)["embedding"]


def install(folder, *packages):
    """A new environment's Python, and the megabytes of its packages with their bytecode."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    python = folder / "bin/python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *packages], check=True)
    return python, sum(file.stat().st_size for file in (folder / "lib").rglob("*") if file.is_file()) / 1e6


def row(title, pairs):
    ratios = [theirs / ours for ours, theirs in pairs]
    medians = (f"{statistics.median(times):,.1f}" for times in zip(*pairs, strict=True))
    return [title, *medians, f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}–{max(ratios):.2f})"]


def main(rounds):
    import numpy as np
    from contenders import onnx_alone
    from corpus import DATA
    from pages import publish

    import fnets

    question = fnets.read(DATA / "trec/train.csv.gz").texts[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx_alone.prepare(folder)
        fnets.save(fnets.pretrained(SOURCE), folder / "model.fnets")
        start = time.perf_counter()
        fnets.export.write_bundle(folder / "model.fnets", folder / "bundle")
        print(f"Writing the bundle took {time.perf_counter() - start:.0f} s.")
        ours, our_size = install(folder / "ours", "--requirement", folder / "bundle/requirements.txt")
        theirs, their_size = install(folder / "theirs", "onnxruntime", "tokenizers")
        starts = [[ours, folder / "bundle", "predict", "--json"], [theirs, HERE / "contenders/onnx_alone.py", folder]]
        timers = [[ours, __file__, "--side", "bundle", folder / "bundle"], [theirs, __file__, "--side", "onnx", folder]]
        firsts = []
        latencies = []
        for _ in range(rounds):
            times, vectors = zip(*(first_answer(command, question) for command in starts), strict=True)
            np.testing.assert_allclose(*vectors, atol=1e-4)
            firsts.append(times)
            latencies.append([float(subprocess.check_output([*command, question])) for command in timers])
    rows = [["", "a bundle", "ONNX Runtime", "times as fast"]]
    rows += [row("the first answer, ms", firsts), row("one question, ms", latencies)]
    rows.append(["the environment, MB", f"{our_size:.0f}", f"{their_size:.0f}", ""])
    publish("bundle", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(timed(*options.side))
    else:
        main(options.rounds)
