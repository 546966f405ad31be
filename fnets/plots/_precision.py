"""What a classifier's precision costs in recall, or in coverage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.plots._figures import new_figure, show_percentages
from fnets.plots._names import Names, inches_for
from fnets.plots._reports import asked_labels, wrong_report

_COLOURS = 10  # Matplotlib has so many.
_DASHES = ("-", "--", ":", "-.")
_TICKS = 10  # Of the minimum confidence, at even steps of the coverage.
_LONGEST_TICK = 10  # Characters. A longer value only parts two confidences that differ by a rounding error.
_TICK_LEEWAY = 0.025  # Of the coverage. Within it, a tick moves to a rounder minimum confidence.


def precision_recall(report: Any, labels: str | Sequence[str] | None = None) -> Any:
    """A Matplotlib figure of precision against recall for each label, with a dot where the model now decides.

    Args:
        report: what `fnets.evaluate` gives for a model that classifies, with one label or several.
        labels: the labels to draw. By default the ten commonest. The title says if any are left out.
    """
    if not getattr(report, "curves", None):
        raise wrong_report("precision_recall", "classifies", report)
    if labels is None:
        commonest_first = sorted(report.curves, key=lambda label: -report.by_label[label].support)
        shown = commonest_first[:_COLOURS]
    else:
        shown = asked_labels("precision_recall", labels, report.curves)
    names = Names(shown)
    entries = [f"{names[label]}: {report.curves[label].average_precision:.1%}" for label in shown]
    figure = new_figure(6.2 + inches_for(entries), max(4.2, 0.23 * len(shown) + 0.5))
    panel = figure.add_subplot()
    lines = []
    for number, label in enumerate(shown):
        curve = report.curves[label]
        colour = f"C{number % _COLOURS}"
        dashes = _DASHES[number // _COLOURS % len(_DASHES)]
        recall = [0, *curve.recall]
        precision = [curve.precision[0], *curve.precision]
        lines += panel.step(recall, precision, where="pre", linewidth=1.3, color=colour, linestyle=dashes)
        now = report.by_label[label]
        if now.recall:
            panel.plot(now.recall, now.precision, "o", color=colour)
    panel.set(xlabel="recall (a dot marks where the model now decides)", ylabel="precision")
    panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if len(shown) < len(report.by_label):
        title = f"{len(shown):,} of {len(report.by_label):,} labels"
        if labels is None:
            title += ": the commonest"
        panel.set_title(title, fontsize=10)
    legend = figure.legend(lines, entries, title="average precision", loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set(**names.style)
    return figure


def _in_full(min_confidence: float) -> str:
    """With every decimal, since a rounded value would give another point."""
    return np.format_float_positional(min_confidence, trim="-")


def _points_with_ticks(curve: Any) -> list[int]:
    """Points of a coverage curve that are far enough apart to name, and whose minimum confidence is round."""
    points = [0]
    for target in np.arange(_TICKS - 1, 0, -1) / _TICKS:
        distance = np.abs(curve.coverage - target)
        near = np.flatnonzero(distance <= max(_TICK_LEEWAY, distance.min()))
        point = min(near.tolist(), key=lambda n: (len(_in_full(curve.min_confidence[n])), distance[n]))
        has_room = curve.coverage[points[-1]] - curve.coverage[point] >= 2 * _TICK_LEEWAY
        if has_room and len(_in_full(curve.min_confidence[point])) <= _LONGEST_TICK:
            points.append(point)
    return points


def precision_coverage(report: Any) -> Any:
    """A Matplotlib figure of the accuracy on the answered examples against the share that is answered.

    A higher minimum confidence answers fewer examples. The top axis has the value to give `with_min_confidence` for
    each ringed point, and a diamond marks where the model now decides. `report.coverage_curve` has all the points.
    Choose the value on examples that were not trained on. On new data the figures will be a little higher or lower.

    Args:
        report: what `fnets.evaluate` gives for a model that gives one label to each example.
    """
    curve = getattr(report, "coverage_curve", None)
    if curve is None:
        raise wrong_report("precision_coverage", "gives one label to each example", report)
    if not len(curve.coverage):
        raise ValueError(
            "plots.precision_coverage: no example passes the model's thresholds, so no minimum confidence gives an "
            "answer. Lower them with model.with_threshold, and evaluate again."
        )
    figure = new_figure(7.5, 4.6)
    panel = figure.add_subplot()
    # Only the dots can be had, since answers of equal confidence are withheld together.
    panel.plot(curve.coverage, curve.precision, ".:", markersize=4, linewidth=0.7, color="C0")
    ticks = _points_with_ticks(curve)
    panel.plot(curve.coverage[ticks], curve.precision[ticks], "o", color="black", markerfacecolor="none")
    panel.vlines(curve.coverage[ticks], 0, 1, transform=panel.get_xaxis_transform(), color="0.85", zorder=0)
    top = panel.secondary_xaxis("top")
    top.set_xticks(curve.coverage[ticks], list(map(_in_full, curve.min_confidence[ticks])), rotation=45, ha="left")
    top.set_xlabel("value for with_min_confidence")

    coverage = report.confusion.sum() / report.examples
    if coverage:
        now = f"now: {coverage:.1%} answered, {report.precision:.1%} of those rightly"
        panel.plot(coverage, report.precision, "D", color="C1", label=now)
    else:
        panel.plot([], [], " ", label="now: no example is answered")
    figure.legend(loc="outside lower center", frameon=False)
    panel.set_xlabel(f"coverage: the share of {report.examples:,} examples that is answered")
    panel.set_ylabel("precision: the accuracy on the answered")
    panel.set_xlim(-0.02, 1.02)
    lowest = curve.precision.min()
    margin = max(0.05 * (1 - lowest), 0.002)
    panel.set_ylim(lowest - margin, 1 + margin)
    panel.grid(axis="y", color="0.92")
    show_percentages(panel.xaxis)
    show_percentages(panel.yaxis)
    return figure
