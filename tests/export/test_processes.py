"""How services and pipelines hold a model: forked after loading, pickled, and copied."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import fnets
from tests.export.specimens import answers, assert_same_answers, texts, untrained
from tests.training.tiny import Net

TEXTS = texts([3, 0, 9])
WORKERS = """
import json, multiprocessing, sys, warnings
import fnets

def answer(given, texts=json.loads(sys.argv[2])):
    return (given or model).probabilities(texts).tolist()

def in_a_worker(method, given):
    with multiprocessing.get_context(method).Pool(1) as pool:
        try:
            print(json.dumps(pool.apply_async(answer, [given]).get(100)))
        except RuntimeError as error:
            print(json.dumps(str(error)))

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "os.fork")
    model = fnets.load(sys.argv[1])
    model.tokenizer.encode(["w1 w2"] * 5000)
    in_a_worker("fork", None)
    in_a_worker("fork", model)
    answer(model)
    in_a_worker("fork", None)
    in_a_worker("spawn", model)
"""


@pytest.mark.slow
def test_a_worker_answers_unless_it_was_forked_after_its_parent_computed(bow, saved, tmp_path):
    (tmp_path / "serve.py").write_text(WORKERS)
    lines = subprocess.check_output([sys.executable, tmp_path / "serve.py", saved, json.dumps(TEXTS)], timeout=240)
    inherited, sent, late, spawned = map(json.loads, lines.splitlines())
    for found in (inherited, sent, spawned):
        assert_same_answers(found, answers(bow, TEXTS))
    assert "forked after JAX had started" in late and "spawn" in late


def through_pickle(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("again", [through_pickle, copy.deepcopy, copy.copy])
def test_models_come_back_whole(again, saved):
    changed = fnets.load(saved)
    changed.temperature, changed.history = 3.0, [{"loss": 0.5}]
    for model in (changed, untrained(Net(30, 3), "multilabel")):
        other = again(model)
        assert (other.labels, other.history, other.tokenizer) == (model.labels, model.history, model.tokenizer)
        assert_same_answers(answers(other, TEXTS), answers(model, TEXTS))


def test_a_deep_copy_changes_alone(bow):
    before, other = answers(bow, TEXTS), copy.deepcopy(bow)
    other.params["fc2"]["b"] = np.float32([9, 0, 0])
    assert answers(other, TEXTS) != before == answers(bow, TEXTS)


@pytest.mark.parametrize("again", [through_pickle, copy.deepcopy])
def test_data_sets_functions_and_results_come_back_whole(again, bow, tmp_path):
    (tmp_path / "a.csv").write_text("body,kind\nw1 w2,01\nw3,=1+1\n")
    for data in (fnets.read(tmp_path / "a.csv"), fnets.read(tmp_path / "a.csv")[1:], fnets.read([([1, 2], "a")])):
        other = again(data)
        assert (list(other), other.origin(0), other.task) == (list(data), data.origin(0), data.task)
    report = fnets.evaluate(bow, tmp_path / "a.csv")
    assert again(report).to_dict() == report.to_dict()
    assert again(bow.tokenizer).encode(TEXTS).to_list() == again(bow.tokenizer.encode(TEXTS)).to_list()
    fnets.export.save_function(lambda w, x: w * x, 2.0, tmp_path / "f", inputs={"x": np.ones(1, np.float32)})
    assert again(fnets.export.load_function(tmp_path / "f"))(x=[1.0, 4.0]).tolist() == [2, 8]
