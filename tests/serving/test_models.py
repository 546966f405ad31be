"""The server on models that JAX runs, and as a process."""

import concurrent.futures
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import fnets
from fnets._serving import BATCH_EXAMPLES
from tests.export.conftest import compile_quickly  # noqa: F401
from tests.export.specimens import assert_same_records, built_in, texts
from tests.serving.client import Client, serving, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Tagger", "Seq2Seq"])
def test_many_clients_get_the_records_that_each_would_get_alone(name):
    model = built_in(name)
    if name == "Tagger":
        model = model.with_span_confidence()
    requests = [texts(np.random.default_rng(seed).integers(0, 4, 1 + seed % 2), seed) for seed in range(8)]
    with serving(model) as client, concurrent.futures.ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(client.outputs, requests))
    assert_same_records(responses, [model.records(request) for request in requests])


@pytest.mark.slow
def test_once_it_is_warm_no_request_within_the_limits_compiles(compilations):
    small = built_in("BOW")
    model = fnets.Model.from_module(small.module, small.params, inputs=small.inputs, task=small.task_spec, devices=2)
    model.warm_up(BATCH_EXAMPLES, 4096)
    compilations.clear()
    rng = np.random.default_rng(0)
    requests = [texts(rng.integers(0, 2 ** rng.integers(1, 10), 2 ** rng.integers(0, 7))) for _ in range(40)]
    requests += [texts([4096] * 20), texts([0] * 2048), texts([40] * 2048), texts([4096, 1])]
    with serving(model) as client, concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(map(len, pool.map(client.outputs, requests))) == list(map(len, requests))
    assert compilations == []


@pytest.mark.slow
def test_the_command_listens_on_loopback_and_finishes_its_requests_on_sigterm(tmp_path):
    model = built_in("BOW")
    fnets.save(model, tmp_path / "m.fnets", platforms=["cpu"])
    command = [sys.executable, "-m", "fnets", "serve", tmp_path / "m.fnets", "--port", "0", "--min-confidence", "1"]
    body = json.dumps({"inputs": texts([3])}).encode()
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        port = int(re.fullmatch(r"fnets: listening on http://127\.0\.0\.1:(\d+)\n", process.stderr.readline())[1])
        accepted = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        accepted.sendall(b"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % len(body))
        wait_until(lambda: Client(port).metric("fnets_queue_requests") == 1)
        process.send_signal(signal.SIGTERM)

        def is_closed():
            with socket.socket() as late:
                return late.connect_ex(("127.0.0.1", port)) != 0

        wait_until(is_closed)
        accepted.sendall(body)
        head, _, answer = stack.enter_context(accepted.makefile("rb")).read().partition(b"\r\n\r\n")
        log = process.stderr.read()
        assert process.wait() == 0, log
    assert head.startswith(b"HTTP/1.1 200") and str(tmp_path) not in log
    assert_same_records(json.loads(answer)["outputs"], model.with_min_confidence(1).records(texts([3])))
