"""Artifacts whose program JAX can no longer read. `.ci/across_jax.py` tries real pairs of versions."""

from pathlib import Path

import jax
import numpy as np
import pytest

import fnets
from fnets import Ragged, models, ops
from fnets.export import load_function, read_params, save_function
from fnets.runtime.arrays import pack_arrays, unpack_arrays
from tests.export.specimens import altered, answers, assert_same_answers, built_in, texts, untrained, without
from tests.support import with_later_keys
from tests.training.tiny import Net

TEXTS = texts([7, 0, 30])


def test_the_bare_stablehlo_runs_when_jax_refuses_its_envelope(bow, saved, tmp_path):
    def change(manifest, parts):
        without(".jax")(manifest, parts)
        manifest["model"]["module"] = None

    loaded = fnets.load(altered(saved, tmp_path / "old", change))
    assert_same_answers(answers(loaded, TEXTS), answers(bow, TEXTS))


def test_a_built_in_model_is_rebuilt_when_nothing_else_runs(bow, saved, tmp_path):
    loaded = fnets.load(altered(saved, tmp_path / "old", without(".jax", ".stablehlo")))
    assert_same_answers(answers(loaded, TEXTS), answers(bow, TEXTS))


def test_a_rebuilt_model_whose_code_has_changed_is_refused(saved, tmp_path, monkeypatch):
    pool = ops.sequence_pool
    monkeypatch.setattr(ops, "sequence_pool", lambda *given, **options: 1.1 * pool(*given, **options))
    with pytest.raises(
        ValueError, match="old' was saved with JAX 0.1.0.*Nor can it be rebuilt: it gives other answers"
    ):
        fnets.load(altered(saved, tmp_path / "old", without(".jax", ".stablehlo")))


def test_the_program_runs_when_the_class_is_gone(bow, saved, tmp_path):
    loaded = fnets.load(altered(saved, tmp_path / "m", lambda m, _: m["model"]["module"].update({"class": "Future"})))
    assert loaded.module is None
    assert_same_answers(answers(loaded, TEXTS), answers(bow, TEXTS))


def test_the_remedy_for_a_users_own_model_works(bow, saved, tmp_path):
    def change(manifest, parts):
        without(".jax", ".stablehlo")(manifest, parts)
        manifest["model"]["module"] = None

    path = altered(saved, tmp_path / "old", change)
    with pytest.raises(ValueError, match=r"neither its export.*nor its StableHLO.*fnets.load\(path, module="):
        fnets.load(path)
    with pytest.raises(ValueError, match="not the one that .* was saved from"):
        fnets.load(path, module=models.CNN())
    fnets.save(fnets.load(path, module=bow.module.clone(vocab_size=None, classes=None)), path, platforms=["cpu"])
    assert_same_answers(answers(fnets.load(path), TEXTS), answers(bow, TEXTS))


def test_a_users_own_model_keeps_its_sizes_when_it_is_saved_again(tmp_path):
    model = untrained(Net(30, 3))
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    fnets.save(fnets.load(tmp_path / "m"), tmp_path / "m", platforms=["cpu"])
    assert fnets.load(tmp_path / "m", module=Net()).module == Net(30, 3)


@pytest.mark.parametrize("name", ["BOW", "Tagger"])
@pytest.mark.slow
def test_keys_that_a_later_fnets_adds_are_ignored(name, tmp_path):
    model = built_in(name)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    path = altered(tmp_path / "m", tmp_path / "later", lambda m, _: m.update(with_later_keys(m, ["random_keys"])))
    assert_same_answers(answers(fnets.load(path), TEXTS), answers(model, TEXTS))
    assert fnets.export.inspect(path)["module"] == name


def test_a_function_runs_from_its_stablehlo_or_says_how_to_export_it_again(tmp_path):
    def function(params, x):
        return x * params["by"], ops.sequence_pool(x, "sum")

    example = Ragged.from_sequences([[1.0], [2.0, 3.0]])
    save_function(function, {"by": np.float32(2)}, tmp_path / "f", inputs={"x": example}, platforms=["cpu"])
    doubled, sums = load_function(altered(tmp_path / "f", tmp_path / "old", without(".jax")))(x=[[1.0, 2.0], [], [4.0]])
    assert (doubled.to_list(), sums.tolist()) == ([[2, 4], [], [8]], [3, 0, 4])
    path = altered(tmp_path / "f", tmp_path / "older", without(".jax", ".stablehlo"))
    with pytest.raises(ValueError, match=r"older' was saved with JAX 0.1.0.*save_function.*read_params\(path\)"):
        load_function(path)
    assert read_params(path) == {"by": 2}


def test_the_artifact_of_format_1_opens_for_ever():
    """A small CNN with random weights. Never write this file again: add one for each new format."""
    path = Path(__file__).with_name("format-1.fnets")
    expected = [[0.184608, 0.191481, 0.623911], [0.162576, 0.182863, 0.65456], [0.189719, 0.33828, 0.472001]]
    for model in (fnets.load(path), fnets.load(path, module=fnets.load(path).module)):
        assert model.labels == ["=1+1", "naïve [red]", "01"]
        np.testing.assert_allclose(model.probabilities(["w1 w2 W3 strange w28", "", "w7"]), expected, atol=1e-5)


@pytest.mark.parametrize("change", [without(), without(".jax"), without(".jax", ".stablehlo")])
def test_a_probe_that_was_answered_with_tf32_products_loads_on_a_cpu(bow, saved, tmp_path, change):
    """Release 0.1 answered the probe on the device that saved the model."""

    def coarsen(manifest, parts):
        change(manifest, parts)
        manifest["probe_platform"] = None
        probe = unpack_arrays(parts["probe.safetensors"])
        probe["answer.result"] = np.asarray(jax.lax.reduce_precision(probe["answer.result"] * 1.002, 8, 10))
        parts["probe.safetensors"] = pack_arrays(probe)

    assert_same_answers(answers(fnets.load(altered(saved, tmp_path / "old", coarsen)), TEXTS), answers(bow, TEXTS))


@pytest.mark.slow
def test_the_artifact_of_format_2_opens_for_ever():
    """A small Tabular with an input of each kind, trained on synthetic rows."""
    path = Path(__file__).with_name("format-2.fnets")
    given = [
        ("a fine film", "ab", 52.5, 3, "film 1", [1, 4], [[0.5, -1.0], [2.0, 0.0]]),
        ("", "z", None, "new", None, [], []),
    ]
    for model in (fnets.load(path), fnets.load(path, module=fnets.load(path).module)):
        assert (model.task, list(model.inputs)[:3]) == ("regress", ["Review text", "code", "age"])
        assert model.predict(given) == pytest.approx([7.52592, 6.39768], abs=1e-4)
