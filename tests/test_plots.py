"""What the plots and the views draw: values, not pixels. No model is trained."""

import json
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import font_manager

import fnets
from fnets import plots
from fnets.runtime import ScoredSpan, Span
from fnets.tasks import Classify, Multilabel, Report
from fnets.training import State

MANY = [f"l{n:02}" for n in range(77)]


def examples(labels, count=600):
    """Labelled examples, and float32 probabilities with many ties."""
    rng = np.random.default_rng(0)
    targets = rng.integers(len(labels), size=count)
    logits = np.round(rng.normal(size=(count, len(labels))) + 2 * np.eye(len(labels))[targets])
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return scores.astype(np.float32), fnets.read([(f"t{n}", labels[target]) for n, target in enumerate(targets)])


def report_of(labels, **options):
    return Classify(labels, **options).report(*examples(labels))


def words(texts):
    return [text.get_text() for text in texts]


def lines_of(panel):
    return {line.get_label(): np.array(line.get_data()).tolist() for line in panel.lines}


def cells_of(figure):
    """The counts of a confusion matrix, by the names of their row and column."""
    (panel,) = figure.axes
    rows = words(panel.get_yticklabels())
    columns = words(panel.get_xticklabels())
    cells = {}
    for text in panel.texts:
        column, row = text.get_position()
        cells[rows[row], columns[column]] = int(text.get_text().replace(",", ""))
    return cells


def test_learning_curves_have_a_panel_for_each_score():
    history = [
        {"epoch": 1, "loss": 0.9, "accuracy": 0.5, "seconds": 3, "valid_loss": 0.8, "valid_$\\x{$": None},
        {"epoch": 2, "loss": 0.4, "accuracy": 0.8, "seconds": 1, "valid_loss": np.inf, "valid_$\\x{$": 7.0},
    ]
    figure = plots.learning_curves(State(None, history=history, best_epoch=1))
    best = {"best epoch: 1": [[1, 1], [0, 1]]}
    assert {panel.get_title(): lines_of(panel) for panel in figure.axes} == {
        "loss": {"training": [[1, 2], [0.9, 0.4]], "validation": [[1], [0.8]], **best},
        "accuracy": {"training": [[1, 2], [0.5, 0.8]], **best},
        "$\\x{$": {"validation": [[2], [7.0]], **best},
    }
    assert figure._repr_png_().startswith(b"\x89PNG")
    unvalidated = plots.learning_curves(SimpleNamespace(history=[{"loss": 1.0}]))
    assert words(unvalidated.legends[0].get_texts()) == ["training"]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (State(None), "history is empty.*Trainer.train"),
        ([{"loss": 1.0}], "Pass the model that fnets.fit returns"),
        (State(None, history=[{"loss": np.nan}]), "no finite value"),
    ],
)
def test_learning_curves_need_a_history(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plots.learning_curves(run)


@pytest.mark.parametrize("min_confidence", [None, 0.15, 1.0])
@pytest.mark.parametrize(("labels", "asked"), [(MANY[:3], None), (MANY, None), (MANY, ["l70", "l03", "l70"])])
def test_each_example_is_in_its_cell_of_the_confusion_matrix(labels, asked, min_confidence):
    scores, data = examples(labels)
    task = Classify(labels, min_confidence=min_confidence)
    figure = plots.confusion_matrix(task.report(scores, data), asked)
    shown = [name for name in words(figure.axes[0].get_yticklabels()) if name in labels]
    others = f"{len(labels) - len(shown)} other labels"
    names = dict.fromkeys(labels, others) | {label: label for label in shown} | {None: "no answer"}
    cells = {}
    right = 0
    for expected, predicted in zip(data.labels, task.decode(scores), strict=True):
        cell = names[expected], names[predicted]
        cells[cell] = cells.get(cell, 0) + 1
        right += expected == predicted and expected not in shown
    assert cells_of(figure) == cells
    if len(labels) == 3:
        assert shown == labels and not figure.get_suptitle()
    else:
        assert len(shown) == 20 if asked is None else shown == ["l70", "l03"]
        assert figure.get_suptitle().startswith(f"{len(shown)} of 77 labels")
        assert (
            figure.axes[0].get_title("right").endswith(f"{right} right, {cells.get((others, others), 0) - right} wrong")
        )


def test_the_confusion_matrix_starts_with_the_labels_that_are_confused_most():
    answers = [(n, n) for n in range(77)] + [(60, 40)] * 2 + [(40, 60)] * 2 + [(75, 76)] * 3 + [(30, 30)] * 9
    data = fnets.read([("text", MANY[expected]) for expected, _ in answers])
    report = Classify(MANY).report(np.eye(77)[[predicted for _, predicted in answers]], data)
    rows = words(plots.confusion_matrix(report).axes[0].get_yticklabels())
    assert rows[:5] == ["l40", "l60", "l75", "l76", "l30"]


@pytest.mark.parametrize("plot", [plots.confusion_matrix, plots.precision_recall])
def test_any_labels_are_drawn_as_distinct_text_inside_the_figure(plot):
    labels = ["$\\oops{$", "_a\x1bb", *(f"{'long ' * 9}{n}{' name' * 9}" for n in (1, 2))]
    figure = plot(report_of(labels))
    figure.draw_without_rendering()
    assert all(figure.bbox_inches.contains(*corner) for corner in figure.get_tightbbox().corners())
    texts = figure.legends[0].get_texts() if figure.legends else figure.axes[0].get_yticklabels()
    names = {text.split(":")[0] for text in words(texts)}
    assert len(names) == 4 and {"$\\oops{$", "_a\\x1bb"} < names and max(map(len, names)) < 45


def test_a_letter_comes_from_any_installed_font_or_else_is_escaped(monkeypatch):
    bundled = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    with pytest.warns(UserWarning, match="no font with '卡'.*Install a font"):
        figure = plots.confusion_matrix(report_of(["ⓐ", "卡"]))
    assert words(figure.axes[0].get_yticklabels()) == ["ⓐ", "\\u5361"]  # Only Matplotlib's STIX fonts have the first.
    with warnings.catch_warnings(action="error"):
        figure.draw_without_rendering()


@pytest.mark.parametrize(
    "options", [{}, {"min_confidence": 0.8}, {"thresholds": {"a": 0.2}}, {"thresholds": dict.fromkeys("abc", 0.6)}]
)
def test_the_coverage_curve_is_what_each_minimum_confidence_scores(options):
    scores, data = examples("abc")
    task = Classify("abc", **options)
    report = task.report(scores, data)

    def scored(min_confidence):
        found = task.with_min_confidence(min_confidence).report(scores, data)
        return found.coverage, found.precision

    curve = report.coverage_curve
    points = list(zip(curve.coverage, curve.precision, strict=True))
    assert list(map(scored, curve.min_confidence)) == points
    assert set(map(scored, [0, *np.unique(scores[scores > 0.2])])) == {*points, (0, 0)}

    (panel,) = plots.precision_coverage(report).axes
    everything, rings, now = (list(map(tuple, line.get_xydata())) for line in panel.lines)
    (top,) = panel.child_axes
    assert everything == points and now == [(report.coverage or 1, report.precision)]
    assert len(rings) > 4 and [scored(float(value)) for value in words(top.get_xticklabels())] == rings
    assert list(top.get_xticks()) == [coverage for coverage, _ in rings]


def test_the_coverage_curve_has_round_values_and_keeps_ties_together():
    confidence = np.array([1, 1, 0.8, 0.8, 0.62, 0.57], np.float32)
    data = fnets.read([("text", label) for label in "aaabab"])
    report = Classify("ab").report(np.stack([confidence, 1 - confidence], 1), data)
    assert report.coverage_curve.min_confidence.tolist() == [0, 0.6, 0.7, 0.9]
    assert report.coverage_curve.precision.tolist() == [4 / 6, 4 / 5, 3 / 4, 1]
    assert "coverage_curve" not in json.loads(json.dumps(report.to_dict()))


def test_a_model_that_answers_nothing_has_no_mark():
    figure = plots.precision_coverage(report_of("abc", min_confidence=1))
    assert words(figure.legends[0].get_texts()) == ["now: no example is answered"]
    with pytest.raises(ValueError, match="no example passes.*with_threshold"):
        plots.precision_coverage(report_of("abc", thresholds=dict.fromkeys("abc", 1)))


def test_a_wrong_report_or_label_is_refused_with_the_remedy():
    several = Multilabel("abc").report(*examples("abc"))
    for plot in (plots.confusion_matrix, plots.precision_coverage):
        with pytest.raises(TypeError, match="any number of labels. Call plots.precision_recall"):
            plot(several)
        with pytest.raises(TypeError, match="Pass what fnets.evaluate returns"):
            plot(None)
    for plot in (plots.confusion_matrix, plots.precision_recall):
        with pytest.raises(ValueError, match="label 'z'. Choose from 'a', 'b', 'c'"):
            plot(report_of("abc"), "z")
        with pytest.raises(ValueError, match="'labels' is empty"):
            plot(report_of("abc"), [])


def test_views_say_how_many_labels_they_leave_out():
    report = report_of(MANY)
    assert plots.precision_recall(report).axes[0].get_title() == "10 of 77 labels: the commonest"
    assert plots.precision_recall(report, "l05").axes[0].get_title() == "1 of 77 labels"
    assert plots.precision_recall(report_of("abc")).axes[0].get_title() == ""
    pairs = np.count_nonzero(report.confusion) - np.count_nonzero(report.confusion.diagonal())
    for view in (repr(report), report._repr_html_()):
        assert f"10 of {pairs} pairs of labels" in view
    model = fnets.Model.from_module(lambda params, x: x, {}, inputs=fnets.inputs.Ids(5), task="classify", labels=MANY)
    assert "The first 10 of 77 labels: l00," in model._repr_html_()


def test_views_of_numbers_say_what_they_leave_out():
    by_target = {f"y{n}": {"rmse": 1.0} for n in range(7)}
    report = Report(9, other_metrics={"rmse": 1.0}, by_target=by_target, points=np.ones((4, 7, 2)).cumsum(0))
    assert "6 of 7 targets" in report._repr_html_() and "4 of 9 examples" in report._repr_html_()
    assert plots.predictions(report).get_suptitle() == "4 of 9 examples"


def test_the_similarities_of_pairs_are_drawn_without_an_rmse():
    report = Report(4, by_target={"score": {"pearson": 1.0}}, points=np.ones((4, 1, 2)).cumsum(0))
    assert plots.predictions(report).axes[0].get_title() == "score"


def marks_of(shown):
    return re.findall(r'<span style="[^"]*rgba\(([\d,]+),0[^>]*>([^<]*)<small[^>]*>([^<]*)', shown._repr_html_())


def test_spans_are_marked_by_type():
    found = [Span("PER", 0, 7, "Ann Lee"), ScoredSpan("LOC", 18, 22, "Rome", 0.5), ("PER", 12, 14)]
    shown = plots.spans(["Ann", "Lee", "met", "Bo", "in", "Rome", "."], found)
    assert str(shown) == "3 spans\n[Ann Lee](PER) met [Bo](PER) in [Rome](LOC 50%) ."
    colours, texts, captions = zip(*marks_of(shown), strict=True)
    assert texts == ("Ann Lee", "Bo", "Rome") and captions == ("PER", "PER", "LOC 50%")
    assert colours[0] == colours[1] != colours[2]


def test_any_text_can_be_marked():
    assert str(plots.spans("", [])) == "The text is empty"
    assert str(plots.spans("Nobody came.", [])) == "0 spans\nNobody came."
    long = str(plots.spans("word " * 500, [("X", 2490, 2494)]))
    assert max(map(len, long.splitlines())) <= 80 and long.count("word") == 500 and "[word](X)" in long
    assert plots.spans("في New\nYork", [("LOC", 3, 11)]).to_html().count('dir="auto"') == 2
    assert str(plots.spans("ที่ก", [("A", 0, 1), ("B", 1, 3), ("C", 1, 4)])).endswith("(B)[ก](C)")
    hostile = '"><img src=x>\x1b[2J'
    shown = plots.spans(hostile * 2, [(hostile, 0, len(hostile))])
    assert "<img" not in shown.to_html() and "\x1b" not in str(shown)


@pytest.mark.parametrize(
    ("text", "found", "message"),
    [
        ("Ann Lee", [[Span("PER", 0, 3, "Ann")]], r"a span is \(type, start, end\).*\[0\]"),
        ("Ann Lee", [Span("PER", 0, 3, "Bob")], "not a span of the text 'Ann Lee'"),
        ("Ann Lee", [("PER", 4, 9)], "not a span of the text"),
        ("Ann Lee", [("PER", 0, 7), ("FIRST", 0, 3)], "'Ann' and 'Ann Lee' overlap"),
        ("Ann Lee", None, "a list of spans"),
        (np.zeros((3, 2)), [], "takes one text"),
    ],
)
def test_spans_that_do_not_fit_the_text_are_refused(text, found, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plots.spans(text, found)
