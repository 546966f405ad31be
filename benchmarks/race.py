"""Running contenders in processes of their own, in turns, on the same batches."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fnets import Ragged
from fnets.training import Batches

HERE = Path(__file__).resolve().parent
# What `fnets.parallel.keep_memory` sets, so that the peers have it too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def environment(name, python, *packages):
    """The interpreter of a virtual environment with these packages, made if it is not there."""
    folder = HERE / ".peers" / name
    ready = folder / ("has " + " ".join(packages))
    if not ready.exists():
        print(f"Setting up {name}.", file=sys.stderr)
        subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--prefer-binary", *packages], check=True)
        ready.touch()
    return folder / "bin/python"


def torch_python(*packages):
    """An interpreter with PyTorch and these packages: this one if it has them, as on a GPU machine with no network."""
    if all(map(importlib.util.find_spec, ("torch", *packages))):
        return sys.executable
    return environment("torch", sys.executable, "torch==2.13.0", "numpy", *packages)


def python37():
    candidates = [*Path.home().glob(".pyenv/versions/3.7*/bin/python"), shutil.which("python3.7")]
    return next((c for c in candidates if c and subprocess.run([c, "-V"], capture_output=True).returncode == 0), None)


def _interpreter(tool):
    if tool.startswith("torch"):
        return torch_python()
    if tool == "fluid":
        return environment("fluid", python37(), "paddlepaddle==1.8.5", "protobuf<3.21")
    return sys.executable


def _write_job(path, corpus, batch_size, rounds):
    """The peers get the batches that `fit` will draw."""
    ids = Ragged.from_sequences(corpus.sequences)
    batches = Batches(ids, batch_size=batch_size)
    orders = [np.concatenate(batches.plan(epoch)) for epoch in range(rounds + 1)]
    flat = np.concatenate(corpus.sequences)
    np.savez(path, ids=flat, offsets=ids.offsets[0], labels=corpus.labels, orders=orders, vocab_size=corpus.vocab_size)


class Contender:
    """The process of contenders/with_TOOL.py, which has run its round 0."""

    def __init__(self, stack, tool, options, python=None):
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python or _interpreter(tool), HERE / "contenders" / f"with_{tool}.py", json.dumps(options)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        settings = os.environ | ALLOCATOR | ({"PYTHONPATH": options["checkout"]} if "checkout" in options else {})
        self._process = stack.enter_context(subprocess.Popen(command, **pipes, text=True, env=settings))
        self.result, self.times = self._answer(), []

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith("@"):
                return json.loads(line[1:])
        self._log.seek(0)
        raise RuntimeError(f"{self._process.args[1].name} failed:\n{self._log.read()[-3000:]}")

    def run(self):
        print(file=self._process.stdin, flush=True)
        self.result = self._answer()
        self.times.append(self.result["seconds"])


def race(net, entries, rounds, mode="train"):
    """`entries` maps a name to (tool, corpus, batch size, options). Gives each one's milliseconds a batch, and more."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contenders = {}
        for number, (name, (tool, corpus, batch_size, options)) in enumerate(entries.items()):
            path = Path(folder, f"{number}.npz")
            _write_job(path, corpus, batch_size, rounds)
            job = {"net": net, "mode": mode, "batch_size": batch_size, "file": str(path)}
            contenders[name] = Contender(stack, tool, job | options)
        for _ in range(rounds):
            for contender in contenders.values():
                contender.run()
    results = {}
    for name, (_, corpus, batch_size, _) in entries.items():
        times = 1e3 * np.array(contenders[name].times) / -(-len(corpus.labels) // batch_size)
        results[name] = contenders[name].result | {"ms": np.median(times), "low": times.min(), "high": times.max()}
        print(f"{net}, {name}: {results[name]}", file=sys.stderr, flush=True)
        results[name]["times"] = times
    return results
