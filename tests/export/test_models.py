import dataclasses
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import fnets
from fnets import _cli, layers, models, ops
from fnets._cli import commands
from fnets.inference._built_in import build_module, describe_module
from tests.export.specimens import LABELS, MODULES, answers, assert_same_answers, built_in, texts, untrained

FRESH_PROCESS = """
import json, sys, fnets
from fnets._core import COMPILE_QUICKLY
from fnets._engine import Replicas
compile = Replicas.compile
Replicas.compile = lambda self, function, _, **options: compile(self, function, COMPILE_QUICKLY, **options)
for path, batches in json.load(sys.stdin).items():
    model = fnets.load(path)
    answer = {
        "tag": model.predict,
        "generate": lambda texts: [[text for text, _ in found] for found in model.n_best(texts)],
    }.get(model.task, lambda texts: model.probabilities(texts).tolist())
    print(json.dumps(list(map(answer, batches))))
assert not any(name.startswith(("tests", "fnets.training")) for name in sys.modules)
"""


class Own(nn.Module):
    """A user's module. `middle` is whatever it does to the vectors."""

    middle: object = None
    vocab_size: int | None = 30

    @nn.compact
    def __call__(self, words, train=False):
        x = layers.Dropout(0.5)(layers.Embedding(self.vocab_size, 4, name="table")(words), train=train)
        return layers.Dense(3)(ops.sequence_pool(self.middle(x) if self.middle else x, "mean"))


@pytest.mark.parametrize("names", [["CNN"], pytest.param(sorted(set(MODULES) - {"CNN"}), marks=pytest.mark.slow)])
def test_in_a_fresh_process_every_kind_of_model_gives_what_it_gave_in_memory(names, tmp_path):
    """Each text is also moved among other batch mates, which changes the padding too."""
    assert {*MODULES, "LanguageModel"} == set(models.__all__)  # tests/language ships that one.
    kinds = {name: built_in(name) for name in names} | {"own": untrained(Own(), "multilabel")}
    rng, jobs, expected = np.random.default_rng(0), {}, []
    for seed, (name, model) in enumerate(kinds.items()):
        given = texts([0, 1, 130, *rng.integers(0, 40, 16), 0], seed)
        orders = [rng.permutation(len(given))[:count] for count in (20, 19, 18, 17)]
        fnets.save(model, tmp_path / name, platforms=["cpu"])
        assert fnets.load(tmp_path / name).module == MODULES.get(name)
        jobs[name], known = [[given[number] for number in order] for order in orders], answers(model, given)
        expected.append([known[number] for order in orders for number in order])
    command = [sys.executable, "-c", FRESH_PROCESS]
    lines = subprocess.check_output(command, input=json.dumps(jobs), text=True, cwd=tmp_path).splitlines()
    for line, wanted in zip(lines, expected, strict=True):
        assert_same_answers([row for batch in json.loads(line) for row in batch], wanted)


def test_a_loaded_model_has_all_that_was_saved(bow, saved):
    loaded = fnets.load(saved.read_bytes())
    assert (loaded.labels, loaded.task, loaded.tokenizer, loaded.module) == (
        LABELS,
        "classify",
        bow.tokenizer,
        bow.module,
    )
    assert loaded.temperature == pytest.approx(0.7)
    jax.tree.map(np.testing.assert_array_equal, loaded.params, bow.params)
    assert loaded.predict([]) == [] and loaded.probabilities([]).shape == (0, 3)
    assert loaded.probabilities([""]).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="takes 1 level"):
        loaded.predict(fnets.Ragged.from_sequences([[[1], [2]]]))
    assert answers(loaded, [["w1", "w2"], [], "w3"]) == answers(loaded, ["w1 w2", "", "w3"])


def test_a_loaded_model_can_be_changed_and_saved_again(bow, saved, tmp_path):
    loaded = fnets.load(saved)
    loaded.temperature = 2.0
    fnets.save(loaded, tmp_path / "again.fnets")
    given = texts([3, 0, 9])
    expected = dataclasses.replace(bow, temperature=2.0).probabilities(given)
    assert np.abs(expected - bow.probabilities(given)).max() > 0.01
    assert_same_answers(answers(fnets.load(tmp_path / "again.fnets"), given), expected)


@pytest.mark.slow
def test_a_save_within_training_is_in_evaluation_mode_and_can_be_trained_further(tmp_path):
    data = list(zip(texts([4] * 8), "ab" * 4, strict=True))
    options = {"epochs": 2, "batch_size": 8, "valid_fraction": 0, "progress": False, "devices": 2}
    module, seen = MODULES["BOW"].clone(vocab_size=None, classes=None, dropout=0.5), []

    def save_first(model):
        if not seen:
            fnets.save(model, tmp_path / "early.fnets", platforms=["cpu"])
            seen.append(model.probabilities(texts([4, 4])))

    fnets.fit(module, data, on_epoch=save_first, **options)
    early = fnets.load(tmp_path / "early.fnets")
    for _ in range(2):
        assert_same_answers(answers(early, texts([4, 4])), seen[0])
    assert len(early.history) == 1 and early.settings["batch_size"] == 8
    further = fnets.fit(early.module, data, start_from=early, **options | {"learning_rate": 1e-4, "devices": 1})
    change = np.abs(further.params["fc1"]["w"] - early.params["fc1"]["w"]).max()
    assert 0 < change < 1e-3


@pytest.mark.parametrize("bad", [30, -1])
def test_a_bad_id_names_itself_its_sequence_and_the_table(saved, bad):
    ids = fnets.Ragged.from_sequences([[1, 2]] * 300 + [[], [4, bad]])
    with pytest.raises(ValueError, match=f"word id {bad} in sequence 301 is outside the table 'emb' of 30 rows"):
        fnets.load(saved).predict(ids)


def test_a_module_that_counts_its_sequences_in_python_is_saved_for_a_fixed_number(tmp_path):
    model = untrained(Own(lambda x: x * float(len(x) > 0)), tokenizer=False)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert fnets.export.inspect(tmp_path / "m")["inputs"] == {"ids": "Ragged[16] of int32"}
    ids = [[number % 30] * (number % 3) for number in range(40)]
    assert_same_answers(answers(fnets.load(tmp_path / "m"), ids), answers(model, ids))


def test_a_module_that_counts_its_tokens_in_python_needs_a_capacity(tmp_path):
    model = untrained(Own(lambda x: x * float(len(x.values) > 0)))
    with pytest.raises(ValueError, match="Cannot save the model.*capacity=N"):
        fnets.save(model, tmp_path / "m")
    fnets.save(model, tmp_path / "m", capacity=100, platforms=["cpu"])
    loaded, given = fnets.load(tmp_path / "m"), texts([100, 0, 60, 60])
    assert_same_answers(answers(loaded, given), answers(model, given))
    with pytest.raises(ValueError, match="Sequence 1 has 101 tokens.*capacity of 100"):
        loaded.predict(texts([1, 101]))


def test_an_export_that_differs_from_memory_leaves_the_old_file(tmp_path):
    (tmp_path / "m").write_text("old")
    model = untrained(Own(lambda x: x * (2.0 if isinstance(x.values.shape[0], int) else 1.0)))
    with pytest.raises(ValueError, match="was not written, because it gives other answers"):
        fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_mistakes_are_named_before_any_work(bow, tmp_path):
    for arguments, options, kind, message in [
        ((tmp_path / "m", bow), {}, TypeError, "the model first and the path second"),
        ((bow.params, tmp_path / "m"), {}, TypeError, "what fit or load returns"),
        ((bow, tmp_path / "no" / "m"), {}, FileNotFoundError, "there is no folder"),
        ((bow, tmp_path / "m"), {"platforms": "cpu"}, ValueError, "platforms must be"),
        ((bow, tmp_path / "m"), {"capacity": 0}, ValueError, "capacity must be"),
    ]:
        with pytest.raises(kind, match=message):
            fnets.save(*arguments, **options)


def test_the_file_holds_a_program_for_each_platform_and_no_path(tmp_path):
    model = untrained(MODULES["CNN"])
    model.settings = {"vectors": tmp_path / "glove.txt", "folder": str(tmp_path / "runs"), "rate": float("nan")}
    fnets.save(model, tmp_path / "m")
    with zipfile.ZipFile(tmp_path / "m") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for text in (tmp_path.name, str(Path(fnets.__file__).parent), sys.prefix, ".py"):
        assert not any(text.encode() in data for name, data in members.items() if "safetensors" not in name)
    assert fnets.load(tmp_path / "m").settings == {"vectors": "glove.txt", "folder": "runs", "rate": None}
    fnets.export.write_stablehlo(tmp_path / "m", tmp_path / "cpu")
    fnets.export.write_stablehlo(tmp_path / "m", tmp_path / "cuda", platform="gpu")
    assert "tensor<16x?xi32>" not in (tmp_path / "cpu" / "model.mlir").read_text()  # The pool's block on a GPU.
    assert "tensor<16x?xi32>" in (tmp_path / "cuda" / "model.mlir").read_text()


def test_a_recipe_holds_scalars_and_no_code():
    module = models.BOW(embedding=np.int32(3), dropout=0.25)
    fields = {"vocab_size": None, "classes": None, "embedding": 3, "dense": 96, "dropout": 0.25, "hidden": 128}
    assert json.loads(json.dumps(describe_module(module))) == {"class": "BOW", "fields": fields}
    assert build_module(describe_module(module)) == module
    for other in (None, Own(), models.BOW(hidden=lambda: 1), type("BOW", (models.BOW,), {})()):
        assert describe_module(other) is None


def test_answers_follow_the_parameters_however_they_are_changed(saved):
    model = fnets.load(saved)
    model.probabilities(["w1"])
    model.params["fc2"]["w"], model.params["fc2"]["b"] = np.zeros((4, 3), np.float32), np.zeros(3, np.float32)
    np.testing.assert_allclose(model.probabilities(["w1"]), [[1 / 3] * 3], rtol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        model.params["fc2"]["b"][0] = 9


def test_inspect_shows_the_signature_labels_sizes_scores_and_versions(bow, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(commands, "own_the_process", lambda: None)
    model = dataclasses.replace(bow, history=[{"loss": 0.5, "valid_accuracy": np.float32(0.875)}])
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert _cli.main(["inspect", str(tmp_path / "m")]) == 0
    shown, weights = capsys.readouterr().out, 1 + sum(leaf.size for leaf in jax.tree.leaves(bow.params))
    for text in ("BOW", "Ragged[batch] of int32", "float32[batch, 3]", ", ".join(LABELS), "87.50%", jax.__version__):
        assert text in shown
    assert _cli.main(["inspect", str(tmp_path / "m"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["labels"], facts["weights"], facts["versions"]["format"]) == (LABELS, weights, 3)
    assert (
        _cli.main(
            ["stablehlo", str(tmp_path / "m"), "-o", str(tmp_path / "d"), "--capacity", "80", "--batch-size", "3"]
        )
        == 0
    )
    assert json.loads((tmp_path / "d" / "signature.json").read_text())["outputs"][0]["arrays"][0]["shape"] == [3, 3]
