import base64
import itertools
import json
import re
from xml.etree import ElementTree

import flax.linen as nn
import numpy as np
import pytest

import fnets
from fnets._views.charts import curves
from fnets.tasks import Classify, Multilabel
from tests.training.tiny import Net, examples, fit

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


def test_a_report_counts_what_happened():
    data = fnets.read([("a", "x"), ("b", "x"), ("c", "y"), ("d", "y"), ("e", "y")])
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.8, 0.2], [0.3, 0.7], [0.1, 0.9]])
    report = Classify(["x", "y"]).report(probabilities, data)
    assert (report.examples, report.accuracy, report.confusion.tolist()) == (5, 0.6, [[1, 1], [1, 2]])
    assert report.by_label["y"] == pytest.approx((2 / 3, 2 / 3, 2 / 3, 3))
    assert report.loss == pytest.approx(-np.log([0.9, 0.4, 0.2, 0.7, 0.9]).mean())
    assert [(m.text, m.predicted, m.origin) for m in report.mistakes] == [("c", "x", "row 2"), ("b", "y", "row 1")]
    assert json.loads(json.dumps(report.to_dict()))["by_label"]["x"]["support"] == 2


def test_a_shown_report_says_what_it_leaves_out():
    labels, targets = [f"l{n}" for n in range(30)], np.array([0] * 4 + [1] * 4)
    data = fnets.read([("word " * 20 + "cause", labels[n]) for n in targets])
    report = Classify(labels).report(np.eye(30)[[0, 2, 2, 2, 0, 0, 0, 0]], data)
    rows = [line.split() for line in repr(report).splitlines()]
    assert ["l1", "-", "0.00%", "0.00%", "4", "50.00%"] in rows and ["l2", "0.00%", "-", "0.00%", "0", "-"] in rows
    assert ["l3", "-", "-", "-", "0", "-"] in rows and rows.index(["l1", "l0", "4"]) + 1 == rows.index(
        ["l0", "l2", "3"]
    )
    for shown in (repr(report), report._repr_html_()):
        assert all(part in shown for part in ("(5 of 7)", "cause", "row 1", "commonest confusions"))


def test_the_curves_are_images_which_an_untrusted_notebook_keeps():
    page = curves([{"loss": 0.9, "accuracy": 0.5}, {"loss": 0.4, "accuracy": 0.8}], best=1)
    assert set(re.findall(r"<(\w+)", page)) == {"div", "img"} and "training 0.9000 to 0.4000" in page
    svg = ElementTree.fromstring(base64.b64decode(re.findall(r'base64,([^"]+)', page)[0]))
    assert svg.tag == "{http://www.w3.org/2000/svg}svg" and "epoch (best: 1)" in svg.itertext()


def test_labels_that_are_nearly_all_distinct_are_reported():
    table = {"text": [text for text, _ in examples(20)], "Ticket": [f"T{n}" for n in range(20)]}
    with pytest.warns(UserWarning, match="20 labels for 20 examples.*validation. Is 'Ticket' the column of labels"):
        fit(data=table, epochs=1, valid_fraction=0.1)


@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
def test_probabilities_in_place_of_logits_are_refused(name):
    class Squashed(Net):
        def __call__(self, words, train=False):
            return getattr(nn, name)(super().__call__(words, train))

    with pytest.raises(ValueError, match=f"ends in a {name}"):
        fit(Squashed(), epochs=1)


def test_calibration_finds_the_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 3))
    overconfident = np.exp(3 * logits) / np.exp(3 * logits).sum(1, keepdims=True)
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    data = fnets.read([("text", "abc"[n]) for n in targets])
    assert Classify("abc").calibrate(overconfident, data) == pytest.approx(3, rel=0.1)
    flags = logits + rng.logistic(size=logits.shape) > 0
    data = fnets.read([("text", list(itertools.compress("abc", row))) for row in flags])
    assert Multilabel("abc").calibrate(1 / (1 + np.exp(-3 * logits)), data) == pytest.approx(3, rel=0.1)


def test_probabilities_use_the_temperature():
    model = fit(valid_fraction=0.25)
    temperature, calibrated = model.temperature, model.probabilities(["fine"])[0]
    model.temperature = 1.0
    raw = model.probabilities(["fine"])[0]
    assert temperature != 1 and np.diff(np.log(raw)) == pytest.approx(temperature * np.diff(np.log(calibrated)), 1e-3)


def test_what_would_mislead_is_reported():
    model = fit()
    with pytest.warns(UserWarning, match="1 of 3 texts have no word that the model knows, first text 2"):
        model.predict(["", "zzz fine", "zzz qqq"])
    with pytest.raises(ValueError, match="label 'odd' at row 1"):
        fnets.evaluate(model, [("fine", "pos"), ("dull", "odd")])
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        model.predict("fine")


def test_labels_take_the_spelling_of_the_training_data():
    other = [("fine", "POS"), ("dull", "neg"), ("flat", "N eg")]
    with pytest.warns(UserWarning, match="Read 'POS' as 'pos'; the first is row 0"):
        model = fit(valid=other[:2], valid_fraction=None)
    with pytest.warns(UserWarning, match="Read 'N eg' as 'neg', 'POS' as 'pos'"):
        assert fnets.evaluate(model, other[::2]).confusion.tolist() == [[1, 0], [0, 1]]


def test_an_explanation_points_at_the_telling_word():
    explanation = fit(epochs=4).explain("the plot was superb")
    start, end = explanation.spans[int(np.argmax(explanation.weights))]
    assert (explanation.label, explanation.text[start:end]) == ("pos", "superb")


def test_views_give_the_score_and_a_direction_to_each_line():
    model = fit(valid_fraction=0.25)
    accuracy = model.history[model.best_epoch - 1]["valid_accuracy"]
    assert f"Validation accuracy: {accuracy:.1%}" in model._repr_html_()
    assert model.explain("a fine film\nلا 2FA")._repr_html_().count('dir="auto"') == 2


def test_users_text_stays_text_in_every_view():
    model = fit(data=[("fine", HOSTILE), ("dull", "plain")] * 8)
    report = fnets.evaluate(model, [(f"dull {HOSTILE}", HOSTILE), ("fine fine", "plain")])
    for shown in (model, report, model.explain(f"fine {HOSTILE}")):
        assert "<img" not in shown._repr_html_() and "&lt;" in shown._repr_html_()
        assert "\x1b" not in repr(shown)


def test_a_ragged_shows_its_sequences():
    page = fnets.Ragged.from_sequences([[[41, 7], []], [[9] * 30]])._repr_html_()
    assert "2 sequences, 32 tokens" in page and ">41<" in page and "empty" in page and "20 more" in page


def test_attention_plots_take_any_words():
    x = fnets.Ragged.from_sequences([np.eye(2, 4, dtype=np.float32)])
    weights = fnets.ops.scaled_dot_product_attention(x, x, x, heads=2, return_weights=True)[1]
    figure = fnets.plots.attention(weights, ["$\\oops{$", "b"])
    assert figure._repr_png_().startswith(b"\x89PNG")
    np.testing.assert_allclose(figure.axes[0].images[0].get_array().sum(1), 1, rtol=1e-6)
    figure = fnets.plots.attention(weights, ["Rückerstattungsantrag", "b"])
    figure.draw_without_rendering()
    assert all(figure.bbox_inches.contains(*corner) for corner in figure.get_tightbbox().corners())
    assert (figure.get_supxlabel(), figure.get_supylabel()) == ("keys", "queries")
    with pytest.raises(TypeError, match="return_weights=True"):
        fnets.plots.attention(None, ["a"])
    with pytest.raises(ValueError, match="names are for 3 queries"):
        fnets.plots.attention(weights, ["a", "b", "c"])
