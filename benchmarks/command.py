"""`fnets train` as a user runs it: test accuracy and memory with default settings; start-up; and more data.

python benchmarks/command.py [PART ...] [--data FOLDER]
"""

import argparse
import contextlib
import csv
import gzip
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from corpus import DATA
from pages import print_table, publish

NETS = ("bow", "cnn", "lstm", "gru", "attention")
# The command itself, with a note of when the data has been read, when the first step ends, and each compilation.
WATCHED = """
import json, os, sys, time
import jax
from fnets import _cli
from fnets._cli import training
from fnets.training import _loop

seen, read, count = {"compilations": 0}, training.read_like, _loop.TrainingRun._count

def reading(*arguments, **options):
    data = read(*arguments, **options)
    seen["read"] = time.perf_counter()
    return data

def counting(run, step):
    outcome = count(run, step)
    seen.setdefault("first_step", time.perf_counter() - seen["read"])
    if "FIRST_STEP_ONLY" in os.environ:
        print(json.dumps(seen), flush=True)
        os._exit(0)
    return outcome

def compiled(event, seconds, fun_name="", **_):
    seen["compilations"] += event.endswith("backend_compile_duration") and fun_name in ("jit(train_step)", "jit(_fun)")

training.read_like, _loop.TrainingRun._count = reading, counting
jax.monitoring.register_event_duration_secs_listener(compiled)
status = _cli.main()
print(json.dumps(seen))
sys.exit(status)
"""


def train(file, folder, *options, settings=None, cores=None):
    """What the command printed, with its seconds and the peak of its own memory, which leaves out mapped files."""
    command = [sys.executable, "-c", WATCHED, "train", file, "-o", Path(folder, "model.fnets"), "--json", *options]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "compiled"))} | (settings or {})
    pinned = [] if cores is None else ["taskset", "-c", cores]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([*pinned, *map(str, command)], stdout=subprocess.PIPE, env=environment) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                peak = max(peak, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]))
            time.sleep(0.05)
        if process.returncode:
            raise SystemExit(f"fnets train ended with status {process.returncode}.")
        found = {name: value for line in process.stdout for name, value in json.loads(line).items()}
    return found | {"seconds": time.perf_counter() - start, "megabytes": peak / 1024}


def accuracy(options, folder):
    rows = [["model", "epochs", "validation", "test", "memory, MB"]]
    for net in options.nets:
        run = train(options.train, folder, "--model", net, "--test", options.data / "imdb/test.csv.gz")
        best = max(record["valid_accuracy"] for record in run["epochs"])
        scores = (f"{best:.1%}", f"**{run['test']['accuracy']:.1%}**")
        rows.append([f"`{net}`", len(run["epochs"]), *scores, f"{run['megabytes']:.0f}"])
        print(rows[-1], file=sys.stderr)
    publish("accuracy", rows)


def start(options, folder):
    rows = [["net", "first run, s", "second run, s"]]
    for net in options.nets:
        with tempfile.TemporaryDirectory() as fresh:
            flags = ("--model", net, "--batch-size", 128, "--dropout", 0)
            runs = [train(options.train, fresh, *flags, settings={"FIRST_STEP_ONLY": "1"}) for _ in range(2)]
        rows.append([net, *(f"{run['first_step']:.1f}" for run in runs)])
    print_table(rows)
    flags = ("--model", "bow", "--batch-size", 128, "--epochs", 1, "--valid-fraction", 0, "--devices")
    counts = [train(options.train, folder, *flags, devices)["compilations"] for devices in (1, 2)]
    print_table([["", "one device", "two devices"], ["compilations in an IMDB epoch", *counts]])


def rewritten(options, path, times=1, step=1):
    """IMDB's training file so many times over, taking every `step`th review."""
    with gzip.open(options.train, "rt", encoding="utf-8", newline="") as source:
        head, *reviews = csv.reader(source)
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([head, *reviews[::step] * times])
    return path


def large(options, folder):
    rows, runs = [["reviews", "reading, an epoch and saving, s", "own memory, MB"]], []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as fresh:
            runs.append(
                train(rewritten(options, Path(fresh, "train.csv"), times), fresh, "--model", "bow", "--epochs", 1)
            )
        rows.append([f"{25000 * times:,}", f"{runs[-1]['seconds']:.0f}", f"{runs[-1]['megabytes']:.0f}"])
    rows.append(["ratio", *(f"{runs[1][name] / runs[0][name]:.1f}" for name in ("seconds", "megabytes"))])
    publish("large", rows)


def scaling(options, folder):
    """Each device has a core to itself, so one device gets one core."""
    rows = [["net", "one device, ms", "two devices", "two processes"]]
    for net, steps in (("cnn", 24), ("lstm", 8)):
        file = rewritten(options, Path(folder, "part.csv"), step=25000 // (128 * steps))
        flags = ("--model", net, "--batch-size", 128, "--epochs", 3, "--valid-fraction", 0)
        runs = [train(file, folder, *flags, "--devices", n, cores=cores) for n, cores in ((1, "0"), (2, "0,1"))]
        with socket.create_server(("127.0.0.1", 0)) as server:
            cluster = ("--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", 2, "--process-id")
        second = threading.Thread(target=train, args=(file, folder, *flags, *cluster, 1), kwargs={"cores": "1"})
        second.start()
        runs.append(train(file, folder, *flags, *cluster, 0, cores="0"))
        second.join()
        count = -(-len(range(0, 25000, 25000 // (128 * steps))) // 128)
        one, *more = (1e3 * min(record["seconds"] for record in run["epochs"]) / count for run in runs)
        rows.append([net, f"{one:.0f}", *(f"{ms:.0f} ({one / ms:.2f} times as fast)" for ms in more)])
    publish("scaling", rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, start, large, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--data", type=Path, default=DATA, help="holds imdb/{train,test}.csv.gz")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=NETS)
    options = parser.parse_args()
    options.train = options.data / "imdb/train.csv.gz"
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, folder)
