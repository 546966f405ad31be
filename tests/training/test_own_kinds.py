"""A task and an input that a user defines go through `fit`, `evaluate`, `save`, `load` and the command line."""

import copy
import json
import pickle
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets import Model, Ragged, _cli, inputs, layers, ops, tasks
from fnets._cli import commands
from fnets._core import real_arrays
from fnets._engine import Deferred
from fnets.inference import _probe, _storable
from fnets.inference._backend import JaxBackend
from fnets.runtime.arrays import pack_arrays
from tests.training.tiny import Net, fit

DATA = [("a" * n + "b" * (n % 4), str(10 + n - 2 * (n % 4))) for n in range(12)] * 10


class Letters(inputs.Input):
    name, samples = "letters", ("ab", "", "bbb")

    def __init__(self, alphabet):
        self.alphabet, self.size = alphabet, len(alphabet)

    @classmethod
    def learn(cls, values):
        return cls("".join(sorted(set("".join(values)))))

    @property
    def options(self):
        return {"alphabet": self.alphabet}

    def encode(self, values, first=0):
        return Ragged.from_sequences([np.int32(list(map(self.alphabet.index, text))) for text in values])


class Score(tasks.Task):
    name = "score"

    def __init__(self, mean):
        self.mean = mean

    @classmethod
    def learn(cls, data):
        return cls(float(np.float32(data.labels).mean()))

    @property
    def options(self):
        return {"mean": self.mean}

    def targets(self, data):
        return np.float32(data.labels)

    def finish(self, outputs, temperature):
        return outputs[:, 0] + self.mean

    def loss(self, outputs, targets):
        return (self.finish(outputs, 1) - targets) ** 2

    def metrics(self, scores, targets):
        return {"loss": np.mean((scores - targets) ** 2), "mae": np.abs(scores - targets).mean()}


@pytest.fixture(scope="module")
def model():
    return fit(Net(), DATA, task="score", inputs=Letters, epochs=25, valid_fraction=0.2)


def test_it_trains_validates_and_reports(model):
    assert (model.task, model.module) == ("score", Net(vocab_size=2, classes=1))
    assert model.predict(["aaaa", "bbb"]) == pytest.approx([14, 4], abs=0.3)
    assert model.history[model.best_epoch - 1]["valid_loss"] == min(record["valid_loss"] for record in model.history)
    report = fnets.evaluate(model, [("bba", "7"), ("ba", "10")])
    assert report.to_dict()["mae"] == pytest.approx(0.5, abs=0.2) and "mae" in repr(report)


@pytest.mark.slow
def test_its_artifact_needs_only_the_two_classes(model, tmp_path, monkeypatch, capsys):
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert fnets.export.inspect(tmp_path / "m")["versions"]["format"] == 3 and model.columns.text == ()
    for again in (fnets.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert again.predict(["aaaa", ""]) == pytest.approx(model.predict(["aaaa", ""]), 1e-5)
    (tmp_path / "texts.txt").write_text("aaaa\n")
    monkeypatch.setattr(commands, "own_the_process", lambda: None)
    assert _cli.main(["predict", str(tmp_path / "m"), str(tmp_path / "texts.txt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"value": pytest.approx(14, abs=0.3), "input_is_cut": False}
    monkeypatch.delitem(tasks.TASKS, "score")
    with pytest.raises(ValueError, match="for the task 'score'.*define or import its class"):
        fnets.load(tmp_path / "m")


class Pair(nn.Module):
    @nn.compact
    def __call__(self, given):
        pooled = [ops.sequence_pool(layers.Embedding(9, 2)(given[name]), "sum") for name in ("title", "code")]
        return layers.Dense(2)(jnp.concatenate(pooled, 1))


@pytest.mark.slow
def test_a_model_of_several_inputs_takes_tables_dicts_and_tuples(tmp_path):
    kinds = {"title": inputs.Text(fnets.data.Tokenizer.from_words(["fine", "dull"])), "code": Letters("ab")}
    table = {"title": ["fine dull", "", "dull"], "code": ["ab", "b", ""]}
    encoded = {name: kind.encode(table[name]) for name, kind in kinds.items()}
    variables = Pair().init(jax.random.key(0), encoded)
    model = Model.from_module(Pair(), variables, inputs=kinds, task=tasks.Classify(["no", "yes"]))
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    loaded, rows = fnets.load(tmp_path / "m"), list(zip(*table.values(), strict=True))
    for given in (table, rows, [dict(zip(table, row, strict=True)) for row in rows]):
        np.testing.assert_allclose(loaded.probabilities(given), nn.softmax(Pair().apply(variables, encoded)), 1e-5)
    assert loaded.predict([]) == []
    with pytest.raises(ValueError, match="takes the inputs 'title', 'code'"):
        loaded.predict(["fine"])


def test_from_module_keeps_a_copy_and_names_mistakes():
    params, words = {"table": np.float32([[0, 9], [9, 0]])}, fnets.data.Tokenizer.from_words(["yes"])

    def logits(params, ids):
        return ops.sequence_pool(ops.embedding(ids, params["table"]), "sum")

    model = Model.from_module(logits, params, inputs=words, task="classify", labels=["no", "yes"])
    params["table"][:] = 0
    assert model.predict(["yes"]) == ["yes"]
    for change, message in [
        ({"labels": ["a", "b", "c"]}, "one logit for each of the 3 labels"),
        ({"labels": ()}, "needs labels"),
        ({"task": "clasify"}, "Did you mean 'classify'"),
        ({"task": "embed"}, r"needs its 'width'.*Embed\(width="),
        ({"inputs": "text"}, "inputs must be a tokenizer"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Model.from_module(logits, params, **{"inputs": words, "task": "classify", "labels": "ab"} | change).predict(
                ["yes"]
            )


class Logarithm(inputs.Number):
    pass


class Exponential(tasks.Regress):
    pass


class Forgetful(inputs.Number):
    name, options = "forgetful", inputs.Input.options


@pytest.mark.parametrize(
    ("kind", "task", "message"),
    [
        (Logarithm(), "regress", "Logarithm: its name 'number' stands for .*Number"),
        (inputs.Number(), Exponential(), "Exponential: its name 'regress' stands for"),
        (Forgetful(5.0), "regress", "Forgetful: .* gives other results.*`options`"),
    ],
)
def test_what_would_load_as_something_else_is_not_stored(kind, task, message, tmp_path):
    model = Model.from_module(lambda params, x: x, {}, inputs=kind, task=task)
    for store in (lambda: fnets.save(model, tmp_path / "m"), lambda: pickle.dumps(model)):
        with pytest.raises((TypeError, ValueError), match=message):
            store()


def test_a_class_may_be_defined_again_but_a_task_must_keep_its_options():
    def define():
        class Shifted(tasks.Task):
            name = "shifted"

            def __init__(self, shift=0):
                self.shift = shift

            def decode(self, scores):
                return (scores + self.shift).tolist()

        return Shifted

    earlier, _ = define(), define()
    _storable.check_kinds(earlier(), {"x": Letters("ab")})
    _storable.check_decoding(earlier(), np.zeros(2))
    with pytest.raises(ValueError, match="Shifted: .* gives other results"):
        _storable.check_decoding(earlier(1), np.zeros(2))


def test_numpy_numbers_in_options_are_stored():
    for one in (inputs.Number(np.float32(0.1), np.float32(2)), inputs.Ids(np.int64(5)), tasks.Embed(np.int64(3))):
        assert json.loads(json.dumps(_storable.stored_options(one))) == one.options


def test_own_metrics_are_reported_under_any_name_and_choose_an_epoch():
    def report(**metrics):
        task.metrics = lambda scores, targets: metrics
        return task.report(None, fnets.read(DATA))

    task = Score(0)
    found = report(f1=0.7, macro_f1=0.6, coverage=0.9, r=np.nan, loss=np.nan)
    assert (found.f1, found.macro_f1, found.coverage, found.r) == (0.7, 0.6, 0.9, None) and "f1" in repr(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["f1"] == 0.7
    assert task.merit(report(accuracy=0.9)) > task.merit(report(accuracy=0.8))
    with pytest.raises(ValueError, match="no metric called 'loss' or 'accuracy'"):
        task.merit(report(mae=1))
    with pytest.raises(ValueError, match="metric called 'points'"):
        report(points=1)


def test_only_a_search_is_forgiven_a_whole_answer_of_the_probe():
    expected, found = (Ragged.from_sequences([[1] * 5, [], [tag] * 11, [1]]) for tag in (1, 0))
    probe = pack_arrays({f"answer.{name}": x for name, x in real_arrays(expected).items()})
    artifact = SimpleNamespace(parts={_probe.PROBE_FILE: probe}, signature=SimpleNamespace(inputs=[]))
    own_search = type("OwnSearch", (tasks.Task,), {"searches": True})()
    for task, agrees in (
        (tasks.Tag("ab"), False),
        (tasks.Task(), False),
        (tasks.Transcribe("ab"), True),
        (tasks.Generate("ab"), True),
        (own_search, True),
    ):
        difference = _probe.probe_difference(artifact, task, lambda *_: found, None, _probe.COARSE_TOLERANCE)
        assert (difference is None) == agrees


def test_copies_and_embeddings_leave_a_loaded_module_unbuilt():
    module = Deferred(lambda: pytest.fail("It was built."))
    model = Model({}, module, {"x": inputs.Number()}, tasks.Classify("ab"), JaxBackend(None, {}))
    copy.copy(copy.deepcopy(model.with_threshold(0.2).with_min_confidence(0.5)))
    model.task_spec = tasks.Embed(1)
    model.run = lambda encoded, requests: np.ones((1, 1), np.float32)
    assert model.embed([1.0]).tolist() == [[1]]
