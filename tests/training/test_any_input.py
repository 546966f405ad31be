"""Regression, several inputs and sequences of floats, from reading to a loaded artifact."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats

import fnets
from fnets import Ragged, _cli, inputs, models, tasks
from fnets._cli import commands
from tests.export.specimens import MODULES
from tests.training.tiny import Net, assert_same_weights, examples, fit

pytestmark = pytest.mark.usefixtures("standard_promotion")
KINDS = {"Review text": "text", "code": "characters", "age": "number", "user": "category", "film": "category"}
KINDS |= {"clicks": "ids", "trace": "vectors"}
SCORED = [(text, 1000.0 + 50 * (label == "pos")) for text, label in examples(96)]


def rows(count, seed=0):
    """The rating needs the text, the number, and which user likes which film."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        user, film, is_fine, age = *rng.integers(0, 6, 2).tolist(), rng.random() < 0.5, rng.normal(40, 10)
        yield {
            "Review text": "a fine film" if is_fine else "dull",
            "code": "abc"[: rng.integers(4)],
            "age": age if rng.random() < 0.9 else (age := 40) and None,
            "user": user,
            "film": f"film {film}",
            "clicks": rng.integers(0, 5, rng.integers(3)).tolist(),
            "trace": rng.normal(size=(rng.integers(3), 2)).tolist(),
            "rating": 2 * (user % 2 == film % 2) + is_fine + age / 10,
        }


def waves(count, seed=0):
    """Slow and fast ones, far from zero and of any length."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        time = np.arange(rng.integers(8, 30))[:, None] * (0.3 + 1.7 * (number % 2)) + rng.random((1, 2)) * 6
        yield 500 + 20 * np.sin(time), ["slow", "fast"][number % 2]


@pytest.fixture(scope="module")
def mixed():
    module = models.Tabular(embedding=8, hidden=16, dropout=0)
    options = {"inputs": KINDS, "task": "regress", "epochs": 8, "learning_rate": 0.02, "progress": False}
    return fnets.fit(module, list(rows(600)), **options, devices=1)


@pytest.fixture(scope="module")
def saved(mixed, tmp_path_factory):
    fnets.save(mixed, path := tmp_path_factory.mktemp("mixed") / "m.fnets", platforms=["cpu"])
    return path


@pytest.mark.slow
def test_the_joining_net_learns_from_each_input_and_from_pairs_of_categories(mixed):
    assert fnets.evaluate(mixed, list(rows(200, 1))).rmse < 0.3  # Without any one of the three, it is 0.5 or more.


@pytest.mark.slow
def test_in_a_fresh_process_each_example_gets_its_own_answer_in_any_form(mixed, saved):
    given = list(rows(20, 2))
    given[0] |= {"user": "new", "film": None, "age": "NA", "code": "é", "Review text": "", "trace": [], "clicks": []}
    expected, table = mixed.predict(given), pd.DataFrame(given).iloc[:, ::-1]
    for form in (table, table.to_dict("list"), [tuple(row[name] for name in KINDS) for row in given]):
        assert mixed.predict(form) == expected
    assert np.isfinite(expected).all() and mixed.predict([]) == []
    lines = "\n".join(map(json.dumps, given[:0:-1] + given[:1]))
    out = subprocess.check_output([sys.executable, "-m", "fnets", "predict", saved, "--json"], input=lines, text=True)
    assert [json.loads(line)["value"] for line in out.splitlines()][::-1] == pytest.approx(expected, abs=1e-4)


def test_a_missing_number_is_the_mean_and_an_unseen_category_has_the_id_0():
    whole, gappy = inputs.Number.learn([1e9 + 1, 1e9 + 3]), inputs.Number.learn(["1", "", 3])
    assert whole.encode([1e9 + 4, None]).tolist() == [[2], [0]]
    assert gappy.encode([4, np.nan]).tolist() == [[2, 0], [0, 1]]
    assert inputs.Category.learn(["a", 7, 7]).encode([7.0, " a", "b", None]).tolist() == [1, 2, 0, 0]
    assert inputs.Characters.learn(["éab", "é"]).encode(["e\u0301bz😀", ""]).to_list() == [[0, 2, 3, 3], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "old"}, r"The input 'age': Example 1 \(from 0\) is 'old', which is not a number"),
        ({"trace": [[1.0, np.nan]]}, "'trace': Example 1 .* has nan in frame 0, feature 1"),
        ({"trace": [[1.0, 2.0, 3.0]]}, "'trace': Example 1 .* the width is 2"),
        ({"clicks": [99]}, "word id 99 in sequence 1"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(mixed, change, message):
    first, second = rows(2)
    with pytest.raises(ValueError, match=message):
        mixed.predict([first, second | change])


@pytest.mark.slow
def test_devices_and_checkpoints_change_nothing_for_several_inputs(tmp_path):
    data = fnets.read(list(rows(50)), inputs=["Review text", "age", "trace"], task="regress")
    options = {"module": models.Tabular(embedding=4, hidden=4, dropout=0), "data": data, "learning_rate": 1e-3}

    def crash(_):
        raise KeyboardInterrupt

    one = fit(**options)
    assert_same_weights(fit(**options, devices=3), one, 1e-3)
    with pytest.raises(KeyboardInterrupt):
        fit(**options, checkpoints=tmp_path, checkpoint_seconds=0, on_epoch=crash)
    resumed = fit(**options, checkpoints=tmp_path)
    assert resumed.resumed_from == 7
    assert_same_weights(resumed, one)


@pytest.mark.slow
@pytest.mark.parametrize("module", [models.Ngram(), models.BOW(dropout=0)], ids=["ngram", "bow"])
def test_targets_come_back_in_the_users_units(module, tmp_path):
    model = fnets.fit(module, SCORED, task="regress", progress=False)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    found = fnets.load(tmp_path / "m").predict(["the film was superb", "the film was dull"])
    assert found == pytest.approx([1050, 1000], abs=12) and type(found[0]) is float


@pytest.mark.slow
def test_several_targets_and_streams():
    table = {
        "text": [text for text, _ in SCORED],
        "price": [y for _, y in SCORED],
        "<b>": [-y / 1e4 for _, y in SCORED],
    }
    model = fit(data=fnets.read(table, text="text", label=["price", "<b>"], task="regress"), epochs=8)
    assert model.predict(["superb"])[0] == pytest.approx([1050, -0.105], rel=0.01)
    with pytest.warns(UserWarning, match="also occur"):
        report = fnets.evaluate(model, table)
    assert report.by_target["price"]["rmse"] > 100 * report.by_target["<b>"]["rmse"]
    assert "<b>" in repr(report) and "&lt;b&gt;" in report._repr_html_() and report._repr_html_().count("<img") == 2
    assert fnets.plots.predictions(report)._repr_png_().startswith(b"\x89PNG")
    streamed = fit(data=SCORED, task="regress", shuffle_buffer=96, epochs=8)
    assert streamed.predict(["superb"]) == pytest.approx([1050], abs=12)


def test_the_scores_are_scipys():
    rng = np.random.default_rng(0)
    expected, predicted = rng.integers(0, 5, 50), rng.normal(size=50).round(1)
    data = fnets.read([("a", y) for y in expected], task="regress")
    found = tasks.Regress().report(predicted, data).to_dict()
    errors = predicted - expected
    assert [found[name] for name in ("rmse", "mae", "pearson", "spearman")] == pytest.approx(
        [
            np.mean(errors**2) ** 0.5,
            np.abs(errors).mean(),
            scipy.stats.pearsonr(predicted, expected)[0],
            scipy.stats.spearmanr(predicted, expected)[0],
        ]
    )
    assert (
        json.loads(json.dumps(tasks.Regress().report(np.zeros(50), data).to_dict(), allow_nan=False))["pearson"] is None
    )


def test_scores_that_are_read_as_classes_can_still_be_regressed_on():
    data = fnets.read([(text, n % 24 / 4) for n, (text, _) in enumerate(examples(96))], task="classify")
    assert fnets.fitting.prepare(None, data, "regress").examples.task.mean == pytest.approx([2.875])


SMALL = {"embedding": 8, "dense": 8}
FOR_FRAMES = [models.LSTM(hidden=8, **SMALL), models.GRU(hidden=8, **SMALL), models.CNN(hidden=8, **SMALL)]


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize("module", [models.TCN(filters=8, depth=2), *FOR_FRAMES])
def test_nets_learn_from_frames_and_their_artifacts_standardise_them(module, tmp_path):
    model = fit(module, list(waves(96)), epochs=8, learning_rate=0.02)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    loaded, (frames, labels) = fnets.load(tmp_path / "m"), zip(*waves(20, 1), strict=True)
    assert loaded.predict(frames) == loaded.predict(Ragged.from_sequences(frames)) == list(labels)
    together = loaded.probabilities([*frames, []])
    np.testing.assert_allclose(together[[3, -1]], [model.probabilities([x])[0] for x in (frames[3], [])], atol=1e-5)


@pytest.mark.parametrize("module", [models.Attention(), models.BOW(), models.Tagger(classes=2), models.Tabular()])
def test_the_other_nets_take_frames_too(module):
    frames = Ragged.from_sequences([np.ones((3, 2), np.float32), np.ones((0, 2), np.float32)])
    logits, _ = jax.eval_shape(module.clone(classes=2).init_with_output, jax.random.key(0), frames)
    assert logits[0].row_shape == (2,) if isinstance(logits, tuple) else logits.shape == (2, 2)


@pytest.mark.slow
def test_a_label_for_each_frame():
    data = [(frames, np.where(frames[:, 0] > 500, "high", "low").tolist()) for frames, _ in waves(64)]
    model = fit(models.TCN(filters=8, depth=1), data, epochs=6)
    given = [[[520, 500], [519, 500], [480, 500], [481, 490]], []]
    assert model.predict(given) == [["high", "high", "low", "low"], []]
    assert model.spans(given)[0][2][:3] == ("low", 2, 3)


def test_a_net_that_cannot_take_the_inputs_names_one_that_can():
    for data, better in [(list(waves(4)), "TCN"), (fnets.read(list(rows(9)), inputs=KINDS, task="regress"), "Tabular")]:
        with pytest.raises(ValueError, match=f"Ngram cannot take these examples.*Use the model {better}"):
            fnets.fit(models.Ngram(), data)
    with pytest.raises(ValueError, match="Every target is 1.0"):
        fit(Net(), [("a", 1), ("b", 1)], task="regress")


@pytest.mark.slow
def test_the_command_line_trains_on_a_table_and_matches_columns_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(commands, "own_the_process", lambda: None)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(rows(300)).to_csv("train.csv", index=False)
    pd.DataFrame(rows(9, 1)).iloc[:, ::-1].to_csv("test.csv", sep=";", index=False)

    def run(line):
        return _cli.main(line.split()), *capsys.readouterr()

    status, out, errors = run(
        "train train.csv -o m --task regress --input age --input user:category --test test.csv --json"
    )
    assert status == 0 and "inputs 'age' (number), 'user' (category), labels from 'rating'" in errors
    assert json.loads(run("evaluate m test.csv --json")[1])["rmse"] == pytest.approx(json.loads(out)["test"]["rmse"])
    table = list(csv.DictReader(io.StringIO(run("predict m test.csv --csv")[1])))
    assert [float(row["value"]) for row in table] == pytest.approx(fnets.load("m").predict(table), 1e-5)
    assert "Tabular" in run("inspect m")[1]
    Path("bad.csv").write_text("user,age\n1,40\n2,old\n")
    assert "input 'age' in line 3 of 'bad.csv' is 'old'" in run("predict m bad.csv")[2]
    assert "Did you mean 'number'" in run("train train.csv -o m --input age:numbr")[2]


@pytest.mark.slow
def test_views_show_each_input(mixed):
    data = fnets.read(list(rows(9)), inputs=KINDS, task="regress")
    assert "frames of 2" in data._repr_html_() and "standard deviation" in data._repr_html_()
    assert "age (number)" in mixed._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CNN", "GRU", "LSTM", "Attention", "TCN", "Tabular", "Encoder"])
def test_every_net_for_whole_texts_can_regress(name):
    module = MODULES[name].clone(classes=None, dropout=0, vocab_size=32 if name == "Encoder" else None)
    if name == "Encoder":
        module = fnets.recipes.Recipe(module)
    model = fit(module, SCORED, task="regress", epochs=20, learning_rate=0.02, vocab_size=13, schedule="linear")
    like_the_training_texts = ["the film was superb n1", "the film was dull n2"]
    assert model.predict(like_the_training_texts) == pytest.approx([1050, 1000], abs=15)


def test_targets_are_matched_by_their_names():
    task, table = tasks.Regress(names=["a", "b"]), [{"x": "one", "a": 1, "b": 10}, {"x": "two", "a": 2, "b": 20}]
    data = fnets.read(table, text="x", label=["b", "a"], task="regress")
    assert task.targets(data[1:]).tolist() == [[2, 20]] and task.report(np.float32([[1, 10], [2, 20]]), data).rmse == 0
    with pytest.raises(ValueError, match="2 targets, but got 3 means"):
        tasks.Regress([0, 0, 0], names=["a", "b"])


def test_empty_examples_keep_the_levels_of_their_ids():
    assert [inputs.Ids(5, levels=2).encode(given).levels for given in ([], [[]], [[[]]])] == [2, 2, 2]


def test_messages_count_from_first():
    with pytest.raises(TypeError, match="Text 11 is"):
        inputs.Characters("a").encode(["a", 3], 10)
    with pytest.raises(ValueError, match="Text 10 is a pair"):
        inputs.Text(fnets.data.Tokenizer.from_words(["a"])).encode([("a a", "a")], 10)


def test_characters_warn_of_texts_that_are_largely_unknown():
    def count(_, x):
        return fnets.ops.sequence_pool(fnets.ops.embedding(x, np.eye(4, 2, dtype=np.float32)), "sum")

    model = fnets.Model.from_module(count, {}, inputs=inputs.Characters("abc"), task="classify", labels="xy")
    assert model.predict(["aab", "", "b" * 20 + "!"]) == ["x", "x", "y"]
    with pytest.warns(UserWarning, match=r"In 2 of 4 texts, over 10% .* first in text 2 .* letter case"):
        model.predict(["ab", "", "Abc", "ABC"])


@pytest.mark.parametrize(
    "make",
    [
        tasks.Classify,
        tasks.Tag,
        tasks.Transcribe,
        inputs.Category,
        lambda names: fnets.Model.from_module(Net(), {}, inputs=inputs.Ids(3), task="classify", labels=names),
    ],
)
def test_names_that_stand_for_numbers_cannot_be_a_set(make):
    with pytest.raises(TypeError, match="is a set, which has no order"):
        make({"a", "b"})


def test_a_state_in_place_of_its_parameters_is_refused_at_once():
    state = fnets.Trainer(lambda w, x: w * x, optax.sgd(0.1)).init(np.float32(1))
    with pytest.raises(TypeError, match=r"pass state\.params"):
        fnets.Model.from_module(Net(), state, inputs=inputs.Ids(3), task="classify", labels="ab")


def test_errors_about_tables_of_numbers_name_the_remedy():
    table = pd.DataFrame({"wind": [1.5, 2.5], "rain": [0.5, 0.0], "label": ["a", "b"]})
    with pytest.raises(ValueError, match=r"row 0 is a whole table.*\.to_numpy\(\)"):
        fnets.read(([table[["wind", "rain"]]] * 2, ["a", "b"]))
    with pytest.raises(ValueError, match="give --input for each"):
        fnets.read(table)
