"""MiniLM behind `fnets serve`, beside ONNX Runtime behind the same web stack: python benchmarks/serving.py

It needs `pip install onnxruntime`. 32 clients on loopback each send single questions of TREC, the next as soon as the
last is answered. The servers take turns, and share the machine with the clients. Every answer is checked.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import msgspec
import numpy as np
from contenders import onnx_alone
from corpus import DATA
from pages import print_table, publish

import fnets

CLIENTS = 32
SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
# What `fnets serve` sets for itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


@contextlib.contextmanager
def started(command, environment):
    """The port of a server that is warm, and the seconds that this took."""
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            log = server.stderr.readline() + server.stderr.readline()
            found = re.search(r":(\d+)\n.*warm", log)
            if not found:
                sys.exit(log)
            yield int(found[1]), time.perf_counter() - start
        finally:
            server.terminate()


async def client(port, jobs, latencies):
    """Each job is a request's bytes, with the first entries of the vector that it must get."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for request, expected in jobs:
        start = time.perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        latencies.append(time.perf_counter() - start)
        found = body.partition(b'"embedding":[')[2].split(b",", len(expected))
        if not all(abs(float(text) - number) < 1e-4 for text, number in zip(found, expected, strict=False)):
            raise ValueError(f"A wrong answer: {head + body[:200]}")
    writer.close()


def load(port, jobs, count):
    """Requests a second, and the median and the 99th percentile of their milliseconds."""
    shared = itertools.islice(itertools.cycle(jobs), count)
    latencies = []

    async def run():
        await asyncio.gather(*(client(port, shared, latencies) for _ in range(CLIENTS)))

    start = time.perf_counter()
    asyncio.run(run())
    assert len(latencies) == count
    return count / (time.perf_counter() - start), *1e3 * np.percentile(latencies, [50, 99])


def job(question, vector):
    body = msgspec.json.encode({"inputs": [question]})
    head = f"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body, vector[:3].tolist()


def megabytes(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
        return float(re.search(rb"\nprocess_resident_memory_bytes (\S+)", response.read())[1]) / 1e6


def race(servers, jobs, rounds):
    """The rows of the table. Each ratio is to the faster of the peers, in the same round."""
    results = {name: [] for name in servers}
    for _ in range(rounds):
        for name, (port, _) in servers.items():
            time.sleep(0.5)
            results[name].append(load(port, jobs, len(jobs)))
    peers = [np.array(own)[:, 0] for name, own in results.items() if name.startswith("ONNX")]
    best = max(peers, key=np.median)
    rows = [["server", "seconds until warm", "answers a second", "median ms", "99th percentile", "times as many"]]
    for name, own in results.items():
        ratios = np.array(own)[:, 0] / best
        ratio = f"**{np.median(ratios):.2f}** ({ratios.min():.2f}–{ratios.max():.2f})"
        rows.append([name, f"{servers[name][1]:.1f}", *(f"{x:.0f}" for x in np.median(own, 0)), ratio])
    return rows


def soak(port, jobs, count):
    rows = [["requests answered rightly", "resident MB"]]
    for part in range(1, 6):
        load(port, jobs, count // 5)
        rows.append([f"{part * count // 5:,}", f"{megabytes(port):.0f}"])
    return list(zip(*rows, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--soak", type=int, default=100_000, help="requests to `fnets serve` after the race")
    options = parser.parse_args()
    questions = list(fnets.read(DATA / "trec/train.csv.gz").texts[:2000])
    model = fnets.pretrained(SOURCE)
    jobs = list(map(job, questions, model.embed(questions)))
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        onnx_alone.prepare(folder)
        fnets.save(model, folder / "model.fnets")
        fnets.export.write_bundle(folder / "model.fnets", folder / "bundle")
        peer = [sys.executable, Path(__file__).parent / "contenders/onnx_server.py", folder]
        commands = {
            "`fnets serve`": [sys.executable, "-m", "fnets", "serve", folder / "model.fnets", "--port", "0"],
            "a bundle": [sys.executable, folder / "bundle", "serve", "--port", "0"],
            "ONNX Runtime, a call on all cores": [*peer, "1"],
            "ONNX Runtime, a call on each core": [*peer, str(os.cpu_count())],
        }
        servers = {}
        for title, command in commands.items():
            environment = ALLOCATOR if title.startswith("ONNX") else {"XDG_CACHE_HOME": name}
            servers[title] = stack.enter_context(started(command, environment))
        publish("server", race(servers, jobs, options.rounds))
        if options.soak:
            print_table(soak(servers["`fnets serve`"][0], jobs, options.soak))


if __name__ == "__main__":
    main()
