"""Real processes, on loopback: killed ones, and several that train together."""

import contextlib
import csv
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import fnets
from tests.training.tiny import assert_same_weights, examples

pytestmark = pytest.mark.slow


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with open(folder / "train.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *examples(90)])
    settings = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | settings, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def train(start, folder, *more):
    options = ["--model", "bow", "--epochs", 8, "--batch-size", 7, "--dropout", 0, "--learning-rate", 1e-4, "--json"]
    saving = ["-o", folder / "model.fnets", "--checkpoints", folder / "run", "--checkpoint-seconds", 0]
    return start("-m", "fnets", "train", "train.csv", *options, *saving, *more)


def together(start, folder):
    address = free_address()
    return [train(start, folder, "--coordinator", address, "--processes", 2, "--process-id", n) for n in (0, 1)]


def output_of(process):
    out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return out


def newest_step(folder):
    return max((int(path.stem[5:]) for path in folder.glob("run/step-*.checkpoint")), default=0)


def kill_after(process, folder, step):
    while newest_step(folder) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.kill()


@pytest.fixture(scope="module")
def alone(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert json.loads(output_of(train(start, folder)))["resumed_from"] is None
    return fnets.load(folder / "model.fnets")


def test_a_killed_run_ends_with_the_same_weights(start, alone, tmp_path):
    """It saves after every step, so it is nearly always writing when it is killed."""
    for step in (5, 30):
        process = train(start, tmp_path)
        kill_after(process, tmp_path, step)
        process.wait()
    assert 30 <= json.loads(output_of(train(start, tmp_path)))["resumed_from"] < 96
    assert_same_weights(fnets.load(tmp_path / "model.fnets"), alone)


def test_processes_outlive_neither_peer_and_resume_to_one_processs_result(start, alone, tmp_path):
    for victim, step in ((1, 5), (0, 30)):
        processes = together(start, tmp_path)
        kill_after(processes[victim], tmp_path, step)
        errors = processes[1 - victim].communicate(timeout=90)[1]
        assert processes[1 - victim].returncode == 2 and "Lost contact with another process" in errors, errors
    first, second = map(output_of, together(start, tmp_path))
    assert json.loads(first)["resumed_from"] >= 30 and second == ""
    assert_same_weights(fnets.load(tmp_path / "model.fnets"), alone, 1e-4)


PROGRAM = """
import json, sys
import jax, numpy as np
import fnets

address, number = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address)

def loss(table, words):
    sums = fnets.ops.sequence_pool(fnets.ops.embedding(words, table), "sum")[:, 0]
    return sums**2, sums

words = fnets.Ragged.from_sequences([[1, 2], [], [2] * 70])
result = fnets.parallel_do(loss, fnets.parallel.get_places(), has_aux=True)(np.float32([[0], [1], [2]]), words)
print("@", json.dumps([result.aux.tolist(), result.grads.ravel().tolist()]))
"""


def test_parallel_do_spans_the_processes_that_a_user_joined(start):
    address = free_address()
    for out in map(output_of, [start("-c", PROGRAM, address, number) for number in (0, 1)]):
        aux, grads = json.loads(out.split("@")[1])
        assert aux == [3, 0, 140]
        np.testing.assert_allclose(grads, [0, 2, (6 + 280 * 70) / 3], rtol=1e-6)


SHARES = """
import json, sys
import jax
import fnets
from fnets.fitting._sharing import encode_in_shares

address, number = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address)
tokenizer = fnets.data.Tokenizer.learn(["a b c"])
columns = [["a b", "", "c", "b b d", ""], [["a"], [], ["b", "c"], [], ["a b"]], [""] * 5]
asked = []

def encode(share):
    asked.append([share.start, share.stop])
    return tuple(tokenizer.encode(column[share.start : share.stop]) for column in columns)

found = [x.to_list() for x in encode_in_shares(encode, 5)]
assert found == [tokenizer.encode(column).to_list() for column in columns], found
columns[0][4] = None
try:
    encode_in_shares(encode, 5)
except TypeError as error:
    print("@", json.dumps([asked[0], str(error)]))
"""


def test_each_process_tokenizes_its_share_and_all_name_a_bad_text_alike(start):
    address = free_address()
    outputs = map(output_of, [start("-c", SHARES, address, number) for number in (0, 1)])
    shares, errors = zip(*(json.loads(out.split("@")[1]) for out in outputs), strict=True)
    assert shares == ([0, 2], [2, 5])
    assert errors[0] == errors[1] and errors[0].startswith("Text 4 is None")
