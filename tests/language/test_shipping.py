"""A language model in an artifact, behind the server, and written for Transformers."""

import concurrent.futures
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fnets
from fnets._core import Weights
from fnets._export import ArraySpec, shards
from fnets.export import to_transformers
from tests.export.specimens import assert_same_records
from tests.language import cases
from tests.language.test_generating import prompts_of
from tests.language.test_recordings import RECORDED
from tests.serving.client import serving
from tests.support import assert_close

PROMPTS = [*cases.PROMPTS, "", cases.CHAT]
OPTIONS = [{}, {"beam": 3}, {"temperature": 2, "seed": 0, "stop": "film"}]
FRESH_PROCESS = """
import json, sys, fnets
model = fnets.load(sys.argv[1])
prompts, options = json.load(sys.stdin)
print(json.dumps([[model.records(prompts, **own) for own in options], model.log_likelihood(prompts, [" a"] * 6)]))
assert "flax" not in sys.modules
"""
TRANSFORMERS = os.environ.get("FNETS_TRANSFORMERS_PYTHON")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_in_a_fresh_process_an_artifact_gives_what_the_model_gave(model_of, tmp_path, kind):
    model = model_of(kind).with_generation(max_tokens=8)
    fnets.save(model, tmp_path / "m.fnets")
    command = [sys.executable, "-c", FRESH_PROCESS, tmp_path / "m.fnets"]
    records, sums = json.loads(subprocess.check_output(command, input=json.dumps([PROMPTS, OPTIONS]), text=True))
    assert_same_records(records, [model.records(PROMPTS, **own) for own in OPTIONS], 1e-4)
    assert_close(sums, model.log_likelihood(PROMPTS, [" a"] * 6), 1e-4)


@pytest.mark.slow
def test_a_loaded_model_can_be_saved_again_and_pickled_but_not_bundled(model_of, tmp_path):
    model = model_of("gpt2").with_generation(max_tokens=8)
    fnets.save(model, tmp_path / "a.fnets", platforms=["cpu"])
    fnets.save(fnets.load(tmp_path / "a.fnets"), tmp_path / "b.fnets")
    for copy in (fnets.load(tmp_path / "b.fnets"), pickle.loads(pickle.dumps(model))):
        assert copy.generate(["a film"]) == model.generate(["a film"])
    command = [sys.executable, "-m", "fnets", "bundle", tmp_path / "a.fnets", "-o", tmp_path / "bundle"]
    assert "Run it with fnets serve" in subprocess.run(command, capture_output=True, text=True).stderr


def test_weights_are_stored_in_their_own_dtype_and_read_with_little_more_memory(monkeypatch):
    monkeypatch.setattr(shards, "_LEAST_VALUES", 10_000)
    exact = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32)
    tree = {"exact": exact, "short": exact.astype(ml_dtypes.bfloat16).astype(np.float32), "empty": exact[:0]}
    description, parts = shards.pack_shards(Weights(tree))
    assert sum(map(len, parts.values())) == pytest.approx(exact.size * (4 + 2), rel=0.01)
    specs = [ArraySpec(name, "float32", array.shape) for name, array in tree.items()]
    tracemalloc.start()
    found = shards.take_shards(description, specs, parts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * 2 * exact.nbytes
    assert not parts
    assert_close(found, tree, 0)


@pytest.mark.slow
def test_each_client_gets_its_own_options(model_of):
    model = model_of("gpt2").with_generation(max_tokens=8)
    asked = [(PROMPTS[n % 6 :], OPTIONS[n % 3] | {"max_tokens": 1 + n}) for n in range(9)]
    with serving(model) as client, concurrent.futures.ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda own: client.outputs(own[0], **own[1]), asked))
        assert client.refusal("/predict", inputs=["a"], special_tokens=True)[0] == 400
        status, message = client.refusal("/predict", inputs=["a"], top_p=7)
        assert (status, message.startswith("top_p must be")) == (400, True)
        status, message = client.refusal("/predict", inputs=["a", "a " * 300])
        assert (status, "Prompt 1 (from 0)" in message) == (413, True)
    assert_same_records(responses, [model.records(prompts, **options) for prompts, options in asked], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_once_it_is_warm_no_request_within_the_limits_compiles(folder_of, compilations, kind):
    model = fnets.pretrained(folder_of(kind)).with_generation(max_tokens=8)
    model.warm_up(4, 30)
    compilations.clear()
    for lengths in ([0], [28] * 4, [1, 20], [28]):
        assert len(model.generate(prompts_of(lengths))) == len(lengths)
    assert compilations == []


@pytest.mark.parametrize("kind", cases.KINDS)
def test_what_is_written_for_transformers_reads_back_the_same(model_of, tmp_path, kind):
    model = model_of(kind).with_generation(max_tokens=8, top_k=5, stop="film")
    to_transformers(model, tmp_path / "out")
    again = fnets.pretrained(tmp_path / "out")
    assert_close(again.params, model.params, 0)
    assert again.module.clone(source=None) == model.module.clone(source=None)
    assert again.task_spec.generation == model.task_spec.generation
    assert again.encode(PROMPTS)[0].to_list() == model.encode(PROMPTS)[0].to_list()


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS, reason="Set FNETS_TRANSFORMERS_PYTHON to a Python with Transformers.")
def test_transformers_gives_for_what_was_written_what_it_gave_for_the_original(model_of, tmp_path):
    for kind in cases.KINDS:
        to_transformers(model_of(kind), tmp_path / kind)
    command = [TRANSFORMERS, "-m", "tests.language.record", *(tmp_path / kind for kind in cases.KINDS)]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for kind, found in zip(cases.KINDS, results, strict=True):
        for name in ("ids", "chat"):
            assert found[name] == RECORDED[f"{kind} {name}"]
        assert found["written"] == RECORDED[f"{kind} greedy"]
        np.testing.assert_allclose(found["logits"], RECORDED[f"{kind} logits"], atol=1e-4)


def test_a_client_cannot_ask_for_more_tokens_than_the_limit(folder_of):
    with serving(fnets.pretrained(folder_of("t5"), max_length=1000)) as client:
        status, message = client.refusal("/predict", inputs=["a"], beam=64, max_tokens=257)
    assert (status, message) == (413, "beam times max_tokens may be 16,384 at most. Lower one of them.")
