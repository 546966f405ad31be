"""What each release offered and stored keeps working. `record.py` wrote the folders beside this file."""

import dataclasses
import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import fnets
from tests.compatibility import runs
from tests.manual import examples_in, names_in_the_reference, pages_of, run_examples

pytestmark = pytest.mark.filterwarnings("ignore:.*answers were cut off")  # Seq2Seq has hardly been trained.
ROOT = Path(__file__).parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))

UPGRADES = {'task="match", epochs=50)': 'task="match", epochs=50, min_count=1)'}  # The changelog has each step.


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each(name, having=lambda entry: True, having_name=None):
    cases = [(release, key) for release in RELEASES for key, entry in recorded(release, name).items() if having(entry)]
    cases = [(release, key) for release, key in cases if having_name is None or key in having_name]
    cases.sort(key=lambda case: case[1])  # Neighbours share their compilations.
    return pytest.mark.parametrize(("release", "name"), cases, ids=[f"{release.name}-{key}" for release, key in cases])


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def assert_same_answers(model, name, expected, tolerance):
    found = runs.answers(model, name)
    if model.task in ("tag", "generate", "transcribe"):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=1e-7)


def upgraded(lines):
    text = "\n".join(lines)
    for old, new in UPGRADES.items():
        text = text.replace(old, new)
    return text.splitlines()


def is_part_of(lines, page):
    """Whether the page has all these lines, in their order."""
    remaining = iter(page)
    return all(line in remaining for line in lines)


def pages_that_changed():
    """The examples of the last release that today's manual does not repeat. tests/test_docs.py runs the others."""
    today = [examples_in(page) for page in pages_of(ROOT)]
    pages = {name: upgraded(lines) for name, lines in recorded(RELEASES[-1], "examples").items()}
    return {name: lines for name, lines in pages.items() if not any(is_part_of(lines, page) for page in today)}


def can_be_imported(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_each_name_in_the_last_releases_reference_exists_or_is_in_the_changelog():
    names = recorded(RELEASES[-1], "names")
    changes = (ROOT / "CHANGELOG.md").read_text().partition(f"## {RELEASES[-1].name}")[0]
    unlisted = set(names) - set(names_in_the_reference(ROOT))  # The reference shows only one path to each name.
    gone = {name for name in unlisted if not can_be_imported(name)}
    assert "fnets.Model.predict" in names
    assert not can_be_imported("fnets.data.no_such_name")
    assert [name for name in sorted(gone) if f"`{name}`" not in changes] == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lines"), pages_that_changed().items(), ids=list(pages_that_changed()))
def test_the_examples_of_the_manual_still_run(name, lines):
    run_examples("\n".join(lines), f"{name} of {RELEASES[-1].name}")


@pytest.mark.thinned("0.1.0-bow", "0.2.0-tabular")
@each("results")
def test_an_artifact_gives_the_same_answers_by_its_program_and_by_its_module(release, name):
    expected = recorded(release, "results")[name]
    model = fnets.load(release / f"{name}.fnets")
    assert_same_answers(model, name, expected["answers"], 1e-5)
    assert_same_answers(fnets.load(release / f"{name}.fnets", module=model.module), name, expected["answers"], 1e-5)
    assert model.thresholds == expected.get("thresholds", {})


@each("results")
def test_an_artifact_keeps_all_that_it_holds_in_todays_format(release, name):
    """A pickle is the artifact written again, with the same program."""
    model = fnets.load(release / f"{name}.fnets")
    again = pickle.loads(pickle.dumps(model))
    for part in ("labels", "task", "module", "columns", "settings", "history", "temperature", "tokenizer"):
        assert getattr(again, part) == getattr(model, part), part
    assert again.task_spec.options == model.task_spec.options
    assert [one.options for one in again.inputs.values()] == [one.options for one in model.inputs.values()]


@pytest.mark.slow
@each("results", having_name=("ngram", "bow-ids", "bow-threshold", "embedder", "tabular"))
def test_an_artifact_is_exported_again_from_its_module(release, name, tmp_path):
    module = fnets.load(release / f"{name}.fnets").module
    fnets.save(fnets.load(release / f"{name}.fnets", module=module), tmp_path / "again.fnets", platforms=["cpu"])
    assert_same_answers(fnets.load(tmp_path / "again.fnets"), name, recorded(release, "results")[name]["answers"], 1e-5)
    assert fnets.export.inspect(tmp_path / "again.fnets")["versions"]["format"] == 3


def with_the_checkpoint(release, name, folder):
    (folder / "run").mkdir()
    shutil.copy(release / f"{name}.checkpoint", folder / "run" / "step-000000004.checkpoint")
    return folder


@pytest.mark.thinned("0.1.0-bow-ids", "0.2.0-ngram-grown")
@each("results", having=lambda result: "losses" in result)
def test_a_checkpoint_resumes_to_the_same_model(release, name, tmp_path):
    expected, model = recorded(release, "results")[name], runs.train(name, with_the_checkpoint(release, name, tmp_path))
    assert model.resumed_from == 4
    assert [epoch["loss"] for epoch in model.history] == pytest.approx(expected["losses"], rel=1e-3)
    if release == RELEASES[0]:  # It calibrated on any number of examples, where these runs have only six.
        model = dataclasses.replace(model, temperature=fnets.load(release / f"{name}.fnets").temperature)
    assert_same_answers(model, name, expected["answers"], 1e-3)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)  # The first had no Trainer.
def test_a_checkpoint_of_the_trainer_resumes_to_the_same_parameters(release, tmp_path):
    state = runs.train_a_loss(with_the_checkpoint(release, "trainer", tmp_path))
    assert state.resumed_from == 4
    for name, expected in recorded(release, "trainer").items():
        np.testing.assert_allclose(state.params[name], expected, atol=1e-5)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_function_gives_the_same_results(release):
    result = fnets.export.load_function(release / "function.fnets")(ids=[[0, 1], [], [2]], scale=[1, 1, 10])
    assert result["greatest"].tolist() == [[5, 6], [0, 0], [30, 40]]
    assert result["vectors"].to_list() == [[[1, 6], [5, 2]], [], [[3, 4]]]


@pytest.mark.parametrize("path", ["inputs._tokens\nText", "inputs._values\nNumber", "tasks._classify\nClassify"])
def test_the_classes_that_a_pickled_model_of_0_2_names_are_found(path):
    assert pickle.loads(f"cfnets.{path}\n.".encode()).name in ("text", "number", "classify")
