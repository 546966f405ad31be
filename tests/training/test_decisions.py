"""Thresholds, abstaining, the best labels, average precision, and the confidence of spans."""

import itertools

import jax
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

import fnets
from fnets import Model, Ragged, inputs, models, ops, tasks
from tests.export.specimens import built_in, texts
from tests.support import assert_close

RNG = np.random.default_rng(0)


def noisy(labels, shares, count=400):
    """Examples with one label each, and probabilities with ties that know something of them."""
    targets = RNG.choice(len(labels), count, p=shares)
    logits = np.round(RNG.normal(size=(count, len(labels))) + 1.5 * np.eye(len(labels))[targets]) + np.log(shares)
    data = fnets.read(([f"t{n}" for n in range(count)], [labels[n] for n in targets]))
    return data, targets, (np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).astype(np.float32)


TWO, THREE = noisy(["a", "b"], [0.1, 0.9]), noisy(["a", "b", "c"], [0.2, 0.3, 0.5])
FLAGS = RNG.random((400, 3)) < [0.3, 0.15, 0.01]
SEVERAL = fnets.read(([f"t{n}" for n in range(400)], [list(np.array(list("abc"))[row]) for row in FLAGS]))
CHANCES = (1 / (1 + np.exp(3 - 2 * FLAGS - RNG.normal(size=FLAGS.shape)))).astype(np.float32)


def test_average_precision_is_that_of_scikit_learn():
    data, targets, scores = THREE
    report = tasks.Classify("abc").report(scores, data)
    assert report.average_precision == pytest.approx(average_precision_score(np.eye(3)[targets], scores))
    found = tasks.Multilabel("abc").report(CHANCES, SEVERAL).to_dict()["average_precision_by_label"]
    assert list(found.values()) == pytest.approx(average_precision_score(FLAGS, CHANCES, average=None))


def test_a_goal_for_two_labels_is_fitted_for_the_rarer_and_no_cut_does_better():
    data, targets, scores = TWO
    task = tasks.Classify("ab").with_threshold("f1", False, scores, data)
    best = max(f1_score(targets == 0, scores[:, 0] >= cut) for cut in np.unique(scores[:, 0]))
    assert list(task.thresholds) == ["a"] and task.report(scores, data).by_label["a"].f1 == pytest.approx(best)
    assert tasks.Classify("ab").with_threshold(0.2, False, None, None).thresholds == {"b": 0.2}


@pytest.mark.parametrize(("measure", "other"), [("precision", "recall"), ("recall", "precision")])
def test_a_wanted_measure_is_reached_with_the_most_of_the_other(measure, other):
    def report(spec):
        return tasks.Multilabel("abc").with_threshold(spec, False, CHANCES, SEVERAL).report(CHANCES, SEVERAL)

    found, others = report(f"{measure}=0.7"), [report(cut) for cut in np.linspace(0, 0.9, 60)]
    assert getattr(found, measure) >= 0.7
    assert getattr(found, other) >= max(getattr(x, other) for x in others if getattr(x, measure) >= 0.7)


def test_a_label_with_few_examples_gets_the_shared_threshold():
    shared, own = (tasks.Multilabel("abc").with_threshold("f1", each, CHANCES, SEVERAL) for each in (False, True))
    assert [own.thresholds[label] == shared.thresholds[label] for label in "bc"] == [False, True]
    assert own.report(CHANCES, SEVERAL).by_label["b"].f1 > shared.report(CHANCES, SEVERAL).by_label["b"].f1


def test_a_goal_out_of_reach_is_refused():
    with pytest.raises(ValueError, match="No threshold gives the label 'c' a precision of 100.0%"):
        tasks.Multilabel("abc").with_threshold({"c": "precision=1"}, False, 1 - CHANCES, SEVERAL)


def test_one_label_is_the_likeliest_that_passes_or_has_no_threshold():
    scores = np.array([[0.5, 0.3, 0.2], [0.1, 0.5, 0.4], [0.05, 0.05, 0.9]], np.float32)
    assert tasks.Classify("abc", {"c": 0.15}).decode(scores) == ["c", "c", "c"]
    assert tasks.Classify("abc", {"a": 0.6, "b": 0.45}).decode(scores) == ["c", "b", "c"]
    assert tasks.Classify("abc").with_min_confidence(0.6).decode(scores) == [None, None, "c"]
    assert tasks.Classify("abc").top_k(scores, 2)[1] == [("b", 0.5), ("c", pytest.approx(0.4))]


def test_a_report_counts_abstentions_apart():
    data, targets, scores = THREE
    task = tasks.Classify("abc").with_threshold("precision=0.9", False, scores, data)
    report, answered = task.report(scores, data), scores.max(1) > task.thresholds["a"]
    right = scores.argmax(1) == targets
    assert report.coverage == answered.mean() < 1 and report.accuracy == (right & answered).mean()
    assert report.precision == right[answered].mean() >= 0.9
    assert report.confusion.sum() == answered.sum() and "answered" in str(report)
    assert sum(own.support for own in report.by_label.values()) == len(data)


def test_advice_comes_only_where_it_would_help():
    task, (data, targets, _) = tasks.Multilabel("abc"), TWO
    advice = task.advice(CHANCES / 2, SEVERAL, task.report(CHANCES / 2, SEVERAL))
    assert "never predicts 'a', 'b'" in advice and "would raise the F1 from 0%" in advice
    sure, task = np.eye(2, dtype=np.float32)[targets], tasks.Classify("ab")
    assert task.advice(sure, data, task.report(sure, data)) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 50}, "a probability from 0 to 1"),
        ({"threshold": "precision=90"}, "a goal such as"),
        ({"threshold": {"z": 0.5}}, "A threshold is for 'z'"),
        ({"threshold": 0.3, "per_label": True}, "needs one goal"),
        ({"per_label": True}, "Give threshold too"),
        ({"threshold": "f1", "valid_fraction": 0}, "fitted on validation examples"),
    ],
)
def test_a_bad_threshold_is_refused_before_training(options, message, compilations):
    with pytest.raises(ValueError, match=message):
        fnets.fit(models.Ngram(), TWO[0], **options)
    assert not compilations


@pytest.mark.slow
def test_fit_advises_and_an_artifact_keeps_what_was_then_fitted(tmp_path):
    def hidden(count):
        return [
            (
                f"{'cue' if n % 4 == 0 else 'plain'} n{n % 5} m{n % 7}{'!' * (count > 500)}",
                "rare" if n % 12 == 0 else "usual",
            )
            for n in range(count)
        ]

    options = {"valid": hidden(240), "epochs": 1, "progress": False}
    with pytest.warns(UserWarning, match="never predicts 'rare' and a fitted threshold would raise"):
        plain = fnets.fit(models.Ngram(characters=False), hidden(600), **options)
    fitted = fnets.fit(models.Ngram(characters=False), hidden(600), threshold="recall=1", **options)
    assert fitted.thresholds == plain.with_threshold("recall=1", hidden(240)).thresholds and not plain.thresholds
    fnets.save(fitted, path := tmp_path / "m.fnets", platforms=["cpu"])
    assert fnets.load(path).predict(["cue n1 m1", "plain n1 m1"]) == ["rare", "usual"]
    assert fnets.evaluate(fnets.load(path), hidden(240)).by_label["rare"].recall == 1
    assert fnets.export.inspect(path)["thresholds"] == fitted.thresholds


def test_the_plot_has_a_curve_for_each_label():
    figure = fnets.plots.precision_recall(tasks.Classify("abc").report(THREE[2], THREE[0]), ["a", "c"])
    assert [text.get_text()[:2] for text in figure.legends[0].get_texts()] == ["a:", "c:"]
    assert figure.axes[0].lines[0].get_xdata()[-1] == 1 and figure._repr_png_().startswith(b"\x89PNG")


def paths_of(emissions, w):
    """Every path with its probability."""
    paths = np.array(list(itertools.product(range(w.shape[1]), repeat=len(emissions))))
    moves = w[2 + paths[:, :-1], paths[:, 1:]].sum(1) + w[0, paths[:, 0]] + w[1, paths[:, -1]]
    weights = np.exp(emissions[np.arange(len(emissions)), paths].sum(1) + moves)
    return paths, weights / weights.sum()


def test_marginals_are_sums_over_all_paths():
    sequences, w = [RNG.normal(size=(n, 3)).astype(np.float32) for n in (4, 0, 1)], RNG.normal(size=(5, 3))
    found = jax.jit(ops.crf_marginals)(Ragged.from_sequences(sequences), w.astype(np.float32))
    for number in (0, 2):
        paths, probabilities = paths_of(sequences[number], w)
        assert_close(found[number], np.einsum("p,ptk->tk", probabilities, np.eye(3)[paths]))


def test_a_span_is_no_surer_than_its_boundary():
    logits = np.log(np.array([[1e-4, 1, 1e-4], [0.6, 1e-4, 0.4], [1, 1e-4, 1e-4]], np.float32))
    words = inputs.Words(fnets.data.Tokenizer.from_words(["ann", "lee"]))

    def net(table, ids):
        return ops.embedding(ops.sequence_pool(ids, "first"), table)

    model = Model.from_module(net, logits, inputs=words, task=tasks.Tag(["O", "B-X", "I-X"], "IOB2"), devices=1)
    (doubted,), (sure,), none = model.with_span_confidence().spans(["ann lee", "ann .", ""])
    assert doubted[:4] == ("X", 0, 3, "ann") and not none
    assert [doubted.confidence, sure.confidence] == pytest.approx([0.6, 1], abs=1e-3)


@pytest.mark.slow
def test_confidences_are_saved_and_change_no_tag(tmp_path):
    model, given = built_in("Tagger"), texts([9, 0, 20])
    fnets.save(confident := model.with_span_confidence(), tmp_path / "m.fnets", platforms=["cpu"])
    ours, theirs = confident.spans(given), fnets.load(tmp_path / "m.fnets").spans(given)
    assert [[span[:4] for span in own] for own in theirs] == model.spans(given) and any(theirs)
    assert [x.confidence for own in theirs for x in own] == pytest.approx([x[4] for own in ours for x in own], abs=1e-5)


def test_a_least_confidence_withholds_an_answer_and_never_gives_another():
    scores, task = np.float32([[0.6, 0.4], [0.9, 0.1]]), tasks.Classify(["no", "yes"], {"yes": 0.2})
    assert task.with_min_confidence(0.1).decode(scores) == ["yes", "no"]
    again = tasks.make_task(tasks.Classify, task.labels, task.with_min_confidence(0.5).options)
    assert again.decode(scores) == [None, "no"]
    assert tasks.Multilabel("ab", {"b": 0.05}).with_min_confidence(0.3).decode(scores) == [["a", "b"], ["a"]]


def test_the_likeliest_labels_get_a_column_beside_the_answer():
    task = tasks.Classify("ab", {"b": 0.2}).with_top(2)
    cells = task.cells(task.records([""], np.float32([[0.75, 0.25]]))[0])
    assert dict(zip(task.headings(), cells, strict=True)) == {
        "label": "b",
        "p(a)": "0.75",
        "p(b)": "0.25",
        "top": "a|b",
    }


def test_tags_lie_on_frames_or_on_characters_too():
    task = tasks.Tag(["O", "B-X"])
    assert task.records([np.zeros((0, 3))], Ragged.from_sequences([[]])) == [{"tags": [], "spans": []}]
    (record,) = task.records(["e\u0301b c"], Ragged.from_sequences([[1, 0, 0, 1]]))
    assert record["words"] == ["e\u0301", "b", " ", "c"]
    assert [(span["start"], span["end"]) for span in record["spans"]] == [(0, 2), (4, 5)]
    with pytest.raises(ValueError, match="not one for each word or for each character"):
        task.spans("abc", ["O", "O"])
    assert tasks.Tag([0, 1, 2]).labels == ["0", "1", "2"]
