"""Pairs through an encoder, ranking, and heads that are solved for."""

import itertools
import json

import numpy as np
import pytest
import scipy.optimize

import fnets
from fnets._cli import commands, parser, training
from fnets.models import Encoder
from fnets.recipes._encoder.linear_probe import solve_layer
from fnets.runtime.inputs.text import kept_of_pair
from fnets.tasks import Classify, Regress
from tests.models.family_cases import write
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("standard_promotion")

QUIET = {"devices": 1, "progress": False}
PASSAGES = ["a good film", "bad", "", "films . badly"]
LABELLED = [(f"{before} {word} {after}", word) for before in "a." for word in ("good", "bad") for after in ("film", "")]


def tiny(path, *arguments, **settings):
    return write(path, "bert", *arguments, num_hidden_layers=1, **settings)


def command(*arguments):
    options = parser.make_parser().parse_args(list(map(str, arguments)))
    commands._COMMANDS[options.command](options)


def test_the_longer_text_of_a_pair_loses_tokens_first():
    for first, second, room in itertools.product(range(9), range(9), (0, 5, 6)):
        kept = [first, second]
        while sum(kept) > room:
            kept[int(kept[1] > kept[0] or (kept[0] == kept[1] and first > second))] -= 1
        assert list(np.ravel(kept_of_pair(np.array([first]), np.array([second]), room))) == kept


@pytest.mark.slow
def test_a_reranker_ranks_and_its_artifact_takes_pairs(tmp_path, capsys):
    model = fnets.pretrained(tiny(tmp_path, "Sequence"))
    pairs = [("good film", passage) for passage in PASSAGES] + [("", "")]
    scores = model.predict(pairs)
    assert_close(np.array([model.predict([pair])[0] for pair in pairs]), np.array(scores))
    ranked = model.rank("good film", iter(PASSAGES), top=3)
    assert [(one.index, one.text) for one in ranked] == [(n, PASSAGES[n]) for n in np.argsort(scores[:4])[:0:-1]]
    assert ranked[0].score == pytest.approx(max(scores[:4]), abs=1e-5)
    assert model.rank("good film", []) == []
    fnets.save(model, tmp_path / "m.fnets", platforms=["cpu"])
    (tmp_path / "p.csv").write_text("passage,query\n" + "".join(f"{b},{a}\n" for a, b in pairs[:4]))
    command("predict", tmp_path / "m.fnets", tmp_path / "p.csv", "--text=query", "--text=passage", "--json")
    assert_close(np.array([json.loads(x)["value"] for x in capsys.readouterr().out.splitlines()]), np.array(scores[:4]))
    with pytest.raises(ValueError, match="takes the inputs 'text_a', 'text_b', but example 0"):
        model.predict(PASSAGES)
    rows = [{"query": a, "passage": b, "score": score} for (a, b), score in zip(pairs[:4], scores, strict=False)]
    judged = fnets.read(rows, inputs=["query", "passage"], label="score", task="regress")
    assert fnets.evaluate(model, judged).rmse < 1e-5


@pytest.mark.slow
def test_the_files_or_the_caller_say_whether_a_head_reads_pairs(tmp_path):
    def inputs(kind, labels, pairs=None, **settings):
        return len(fnets.pretrained(write(tmp_path / kind, kind, "Sequence", labels, **settings), pairs=pairs).inputs)

    assert [inputs("bert", ["x"]), inputs("bert", ["x"], False), inputs("bert", ["x"], problem_type="regression")] == [
        2,
        1,
        1,
    ]
    assert [inputs("roberta", ["Entailment", "other"]), inputs("roberta", "ab"), inputs("bert", "ab", True)] == [
        2,
        1,
        2,
    ]
    assert inputs("bert", ["entailment", "other"]) == 2
    named = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    logit, share = (
        fnets.pretrained(tiny(tmp_path, "Sequence", **more)).predict([("a", "bad")]) for more in (named, {})
    )
    assert share[0] == pytest.approx(1 / (1 + np.exp(-logit[0])))
    with pytest.raises(ValueError, match="has no head for pairs"):
        fnets.pretrained(tiny(tmp_path), pairs=True)


def test_a_pair_is_no_single_text(tmp_path):
    model = fnets.pretrained(tiny(tmp_path, "Sequence", labels="ab"))
    with pytest.raises(ValueError, match="Text 1 is a pair.*reads single texts.*pairs=True"):
        model.predict(["a", ("a good film", "bad")])
    with pytest.raises(ValueError, match="Text 0 is a pair"):
        model.encode([("good", "bad")])
    words = [("good", "bad"), ("a", "good", "film")]
    assert model.encode(words)[0].to_list() == model.encode(["good bad", "a good film"])[0].to_list()
    assert model.encode([["good", "bad"]])[0].to_list() == model.encode(["good bad"])[0].to_list()
    with pytest.raises(TypeError, match="reads no pairs, so it cannot rank"):
        model.rank("a", PASSAGES)
    pairs = fnets.read([(("a", "good"), "a"), (("a", "bad"), "b")], inputs=["x", "y"])
    with pytest.raises(ValueError, match="This model reads single texts, but the examples are pairs"):
        fnets.fit(model.module, pairs, start_from=model)
    with pytest.raises(ValueError, match="one text or a pair of texts, but.*'n' \\(number\\)"):
        fnets.fit(Encoder.from_pretrained(tmp_path), {"x": ["a", "b"], "n": [1, 2], "label": [0, 1]}, inputs=["x", "n"])


@pytest.mark.slow
def test_pairs_are_classified_in_the_order_of_their_inputs(tmp_path):
    """The names sort the other way round, and only the order tells the labels apart."""
    table = {"query": ["good", "bad"] * 4, "answer": ["bad", "good"] * 4, "label": ["yes", "no"] * 4}
    encoder, data = Encoder.from_pretrained(tiny(tmp_path), dropout=0.0), fnets.read(table, inputs=["query", "answer"])
    model = fnets.fit(encoder, data, epochs=40, learning_rate=0.01, **QUIET)
    assert model.predict([("good", "bad"), {"answer": "good", "query": "bad"}]) == ["yes", "no"]
    assert [one.text for one in model.rank("good", ["bad"], label="yes")] == ["bad"]
    assert model.rank("good", ["bad"]) == model.rank("good", ["bad"], label="yes")
    with pytest.raises(ValueError, match="rank needs the one that a good passage has"):
        model.replace(task_spec=fnets.tasks.Classify("ab")).rank("good", ["bad"])
    further = fnets.fit(encoder, data, start_from=model, epochs=1, learning_rate=1e-6, **QUIET)
    assert further.history[0]["accuracy"] == 1


def test_a_solved_layer_is_that_of_ridge_and_of_logistic_regression():
    rng = np.random.default_rng(0)
    x = np.float32(3 + 0.01 * rng.normal(size=(40, 5)))
    plain = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    y = np.float32(plain @ rng.normal(size=(5, 2)) + 1)
    layer = solve_layer(Regress([0, 0], [1, 1]), 2, x, y, None)
    ridge = np.linalg.solve(plain.T @ plain + np.eye(5) / 3, plain.T @ (y - y.mean(0)))
    assert_close(x @ layer["w"] + layer["b"], plain @ ridge + y.mean(0), 2e-3)

    labels = np.int32(y[:, 0] + rng.normal(size=40) > 1)

    def cost(v):
        return np.logaddexp(0, (1 - 2 * labels) * (plain @ v[:5] + v[5])).sum() + v[:5] @ v[:5] / 400

    best, layer = scipy.optimize.minimize(cost, np.zeros(6)).x, solve_layer(Classify("ab"), 2, x, labels, None)
    assert_close(np.diff(x @ layer["w"] + layer["b"])[:, 0], plain @ best[:5] + best[5], 1e-2)
    shrunk = solve_layer(Classify("ab"), 2, x, labels, (x, 1 - labels))  # These held-out labels contradict the others.
    assert np.abs(shrunk["w"]).max() < np.abs(layer["w"]).max() / 5


@pytest.mark.slow
def test_head_only_runs_the_encoder_once_on_each_text_and_the_model_embeds(tmp_path, monkeypatch):
    encoder, seen, run = Encoder.from_pretrained(tiny(tmp_path), head_only=True), [], fnets._engine.Predictor.__call__

    def counting(self, weights, batch):
        seen.extend(len(x) for x in batch if isinstance(x, fnets.Ragged))
        return run(self, weights, batch)

    with monkeypatch.context() as patch:
        patch.setattr(fnets._engine.Predictor, "__call__", counting)
        model = fnets.fit(encoder, LABELLED, valid=[("good", "good"), ("bad", "bad")], epochs=3, **QUIET)
    assert sorted(seen) == [2, 8]
    assert len(model.history) == 3
    model = fnets.fit(encoder, LABELLED, **QUIET)
    assert model.history[0]["accuracy"] == fnets.evaluate(model, [(f"{x} ", y) for x, y in LABELLED]).accuracy == 1
    means = fnets.pretrained(tmp_path).embed(PASSAGES)
    assert_close(model.embed(PASSAGES), means / np.linalg.norm(means, axis=1, keepdims=True))
    on_four = fnets.fit(encoder, LABELLED, devices=4, progress=False)
    assert_close(on_four.probabilities(PASSAGES), model.probabilities(PASSAGES), 1e-4)


@pytest.mark.slow
def test_few_examples_start_from_a_solved_head_and_resume(tmp_path):
    encoder, options = Encoder.from_pretrained(tiny(tmp_path), dropout=0.0), QUIET | {"checkpoints": tmp_path / "run"}

    def stop(model):
        raise InterruptedError

    whole = fnets.fit(encoder, LABELLED * 6, **QUIET)
    assert whole.history[0]["accuracy"] == 1
    assert whole.settings["valid_fraction"] == 0
    with pytest.raises(InterruptedError):
        fnets.fit(encoder, LABELLED * 6, on_epoch=stop, checkpoint_seconds=0, **options)
    resumed = fnets.fit(encoder, LABELLED * 6, **options)
    assert resumed.resumed_from
    assert_close(resumed.params, whole.params, 0)
    fnets.save(whole, tmp_path / "m.fnets", platforms=["cpu"])
    assert_close(fnets.load(tmp_path / "m.fnets").embed(PASSAGES), whole.embed(PASSAGES))
    assert np.abs(
        whole.params["encoder"]["norm"]["b"] - fnets.pretrained(tmp_path).params["encoder"]["norm"]["b"]
    ).any()


@pytest.mark.slow
def test_head_only_tags_regresses_on_pairs_and_takes_a_stream(tmp_path):
    encoder = Encoder.from_pretrained(tiny(tmp_path), head_only=True, dropout=0.0)
    tagged = [{"words": ["good", "films"], "tags": ["JJ", "NN"]}, {"words": [], "tags": []}] * 4
    assert fnets.fit(encoder, tagged, epochs=40, **QUIET).predict([["good", "films"]]) == [["JJ", "NN"]]
    pairs = fnets.read([(("a", "good"), 5), (("a", "bad"), 1)] * 20, inputs=["x", "y"], task="regress")
    assert fnets.fit(encoder, pairs, **QUIET).predict([("a", "good"), ("a", "bad")]) == pytest.approx([5, 1], abs=0.05)
    streamed = fnets.fit(encoder, iter(LABELLED * 3), shuffle_buffer=8, **QUIET)
    assert streamed.predict([text for text, _ in LABELLED]) == [label for _, label in LABELLED]


def test_the_command_line_mentions_encoders_for_very_few_examples(capsys):
    training._mention_few_shot(fnets.read(LABELLED * 10))
    assert not capsys.readouterr().err
    training._mention_few_shot(fnets.read(LABELLED))
    assert "about 4 examples for each label" in capsys.readouterr().err
