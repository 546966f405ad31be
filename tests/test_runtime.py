"""`fnets.runtime` turns raw values into arrays and scores into answers, in a process that cannot import JAX."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import fnets
from fnets import Ragged, inputs, tasks
from fnets.runtime import INPUTS, HostModel, HostRagged, map_scores

R = Ragged.from_sequences
TEXTS = ["Ann sang, loudly.", "", "Bo met Ann"]
TOKENIZER = fnets.data.Tokenizer.learn(TEXTS)
PROBABILITIES = np.float32([[0.2, 0.8], [0.6, 0.4], [0.95, 0.05]])
VECTORS = np.float32([[1, 0], [0, 1], [0.6, 0.8]])
HYPOTHESES = {"tokens": R([[[1, 2]], [[]], [[2], [1]]]), "scores": R([[-1.0], [-2.0], [-1.0, -3.0]])}
# Every built-in input and task: the input, its raw values, the task, and scores that a net might give.
CASES = [
    (inputs.Text(TOKENIZER), TEXTS, tasks.Classify("ab", thresholds={"b": 0.3}), PROBABILITIES),
    (inputs.Words(TOKENIZER), TEXTS, tasks.Tag(["O", "B-PER"]), R([[1, 0, 0, 0, 0], [], [1, 0, 1]])),
    (inputs.Characters.learn(TEXTS), TEXTS, tasks.Multilabel("ab", min_confidence=0.7), PROBABILITIES),
    (inputs.Ids(9), [[1, 8], [], [0]], tasks.Embed(2), VECTORS),
    (inputs.Text(TOKENIZER), TEXTS, tasks.Match(), VECTORS),
    (inputs.Number.learn([1.0, 3.0]), [2.5, 0, 7], tasks.Regress(1.7e9, 2.0), np.float32([0.5, 1, -1])),
    (
        inputs.Date.learn(["2020-01-05", "2023-06-01"]),
        ["3 May 2021", None, "9.8.2022 1:45"],
        tasks.Embed(2),
        VECTORS,
    ),
    (inputs.Category.learn(["x", "y"]), ["y", "x", "x"], tasks.Transcribe(["p", "q"]), R([[1, 2], [], [2]])),
    (
        inputs.Vectors.learn([np.eye(2)]),
        [[[1.0, 2.0]], [], [[0.0, 1.0]] * 2],
        tasks.Generate(["p", "q"]),
        HYPOTHESES | {"is_cut": R([[True], [False], [False, False]])},
    ),
]
WITHOUT_JAX = """
import json, pickle, sys, warnings
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "optax", "ml_dtypes"]))
from fnets.runtime import HostModel, HostRagged, stored_inputs, stored_output
warnings.simplefilter("ignore")

def scores_of(x):
    if isinstance(x, dict):
        return {name: scores_of(part) for name, part in x.items()}
    return HostRagged(*x) if isinstance(x, tuple) else x

for entry, files, values, output, scores in pickle.load(sys.stdin.buffer):
    model = HostModel(stored_inputs([entry], [files]), lambda encoded: scores_of(scores), stored_output(*output))
    (encoded,) = model.encode(values)
    arrays = encoded.to_list() if isinstance(encoded, HostRagged) else encoded.tolist()
    print(json.dumps([arrays, model.records(values)]))
assert {name.split(".")[1] for name in sys.modules if name.startswith("fnets.")} == {"runtime", "_version"}
"""


def test_the_cases_cover_every_built_in_input_and_task():
    for known, position in ((INPUTS, 0), (tasks.TASKS, 2)):
        built_in = {name for name, kind in known.items() if kind.__module__.startswith("fnets.")}
        assert {case[position].name for case in CASES} == built_in - {"prompt"}  # A language model needs JAX.


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_jax_it_gives_the_same_arrays_and_answers():
    stored, expected = [], []
    for one, values, task, scores in CASES:
        plain = map_scores(lambda x: (x.values, x.offsets) if isinstance(x, HostRagged) else x, scores)
        entry = {"name": "x", "kind": one.name, "options": one.options}
        stored.append((entry, one.files, values, (task.name, task.labels, task.options), plain))
        model = HostModel({"x": one}, lambda encoded, scores=scores: scores, task)
        (encoded,) = model.encode(values)
        expected.append([encoded.to_list() if isinstance(encoded, Ragged) else encoded.tolist(), model.records(values)])
    child = subprocess.run([sys.executable, "-c", WITHOUT_JAX], input=pickle.dumps(stored), stdout=subprocess.PIPE)
    assert child.returncode == 0
    assert list(map(json.loads, child.stdout.splitlines())) == json.loads(json.dumps(expected))
    assert [record["label"] for record in expected[0][1]] == ["b", "b", "a"]


@pytest.mark.slow
def test_a_prediction_imports_neither_the_reader_nor_training_nor_flax(tmp_path):
    from tests.training.tiny import fit

    fnets.save(fit(epochs=1), tmp_path / "model.fnets", platforms=["cpu"])
    program = """
import sys, fnets
fnets.load(sys.argv[1]).predict(["superb"])
assert not {"fnets._tables", "fnets.data", "fnets.training", "fnets.fitting", "flax", "optax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.fnets"], check=True)
