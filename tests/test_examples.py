"""The programs of examples/ run, use no private name, and print what they should."""

import operator
import re
import runpy
import sys
from pathlib import Path

import jax
import pytest

import fnets
from fnets.runtime.migrate import read_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name):
        assert not re.search(r"\._[a-z]|import _", (EXAMPLES / name).read_text())
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_bag_of_words(run, tmp_path):
    assert run("bag_of_words.py")[-1] == "['pos', 'neg']"
    models = [fnets.load(tmp_path / f"pass-{number}.fnets") for number in (0, 2)]
    first, last = (fnets.evaluate(model, fnets.data.sample("test")) for model in models)
    assert last.accuracy > 0.8 and last.loss != first.loss


@pytest.mark.slow
def test_self_attention(run):
    *_, scores, padding = run("self_attention.py")
    assert float(re.search(r"AUC (\S+)", scores)[1]) > 0.85 and padding.endswith(": 0.0")


@pytest.mark.slow
def test_named_gradient(run):
    norm, *differences = (float(line.split()[-1]) for line in run("named_gradient.py"))
    assert norm > 0.1 and len(differences) == 2 and max(differences) < 1e-6


def test_gradient_dtypes(run):
    assert run("gradient_dtypes.py") == [
        "scale@GRAD float16",
        "table@GRAD bfloat16",
        "w@GRAD float32",
        "weight@GRAD float16",
    ]


def test_routines(run):
    assert run("routines.py") == ["on the host: 30.0", "under jit: 30.0", "its derivative: 20.0"]


def test_pipeline(run):
    first, second = (line.split() for line in run("pipeline.py"))
    assert first[1] != second[1] and max(float(first[-1]), float(second[-1])) < 1e-4


@pytest.mark.slow
def test_recommender(run):
    assert float(re.match(r"rmse ([\d.]+)", run("recommender.py")[-1])[1]) < 0.4


@pytest.mark.slow
def test_semantic_roles(run):
    assert run("semantic_roles.py")[-1] == "right: True"


@pytest.mark.slow
def test_word2vec(run):
    assert run("word2vec.py") == ["nearest to cat: dog fox hen"]


@pytest.mark.slow
def test_translation(run):
    assert run("translation.py")[-1] == "the red cat sees the dog"


@pytest.mark.slow
def test_ctc(run):
    *_, read, scores = run("ctc.py")
    assert read == "read: 4 4 1" and float(scores.split()[-1]) < 0.05


@pytest.mark.slow
def test_language_model(run):
    *text, _, loss = run("language_model.py")
    assert float(loss.split()[-1]) < 0.3 and {"the cat eats", "the dog sleeps"} <= set(text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba.py", "dependency_parser.py", "graph_net.py"])
def test_a_layer_of_ones_own_learns_without_a_mask(run, name):
    assert not re.search(r"mask|padd?ed|\.values\b(?!\()|offsets", (EXAMPLES / name).read_text())
    assert float(run(name)[-1].split()[-1]) > 0.85


@pytest.mark.slow
def test_sasrec(run):
    popular, learned = (float(line.split()[-1]) for line in run("sasrec.py")[-2:])
    assert learned > 0.6 and popular < 0.2


class Crash(Exception):
    pass


def crash(_):
    raise Crash


def resumes_to_the_same_bits(name, finished, folder, crash_step):
    train = runpy.run_path(str(EXAMPLES / name))["train"]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        with pytest.raises(Crash):
            train(folder, hooks=[fnets.training.Hook(crash, steps=crash_step)])
        resumed = train(folder)
    assert 0 < resumed.resumed_from < crash_step
    newest = (read_checkpoint(max(one.glob("*.checkpoint"))).parts for one in (finished, folder))
    return operator.eq(*newest)


@pytest.mark.slow
def test_vae(run, tmp_path):
    last, average = (float(line.split()[-1]) for line in run("vae.py"))
    assert last < 0.2 and average < 0.2 and average != last
    assert resumes_to_the_same_bits("vae.py", tmp_path / "vae", tmp_path / "again", crash_step=100)


@pytest.mark.slow
def test_gan(run, tmp_path):
    mean, spread = (list(map(float, line.split()[-2:])) for line in run("gan.py"))
    assert mean == pytest.approx([2, -1], abs=0.25) and spread == pytest.approx([0.5, 0.25], abs=0.2)
    assert resumes_to_the_same_bits("gan.py", tmp_path / "gan", tmp_path / "again", crash_step=2000)
