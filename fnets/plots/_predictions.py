"""Predicted against expected numbers."""

from typing import Any

from fnets._views import dot_opacity
from fnets.plots._figures import grid_for, new_figure
from fnets.plots._names import Names
from fnets.plots._reports import wrong_report


def predictions(report: Any) -> Any:
    """A Matplotlib figure of predicted against expected numbers, with a panel for each target.

    Args:
        report: what `fnets.evaluate` gives for a model whose task is "regress".
    """
    if getattr(report, "points", None) is None:
        raise wrong_report("predictions", "regresses", report)
    down, across = grid_for(len(report.by_target), 3)
    figure = new_figure(3.8 * across, 3.8 * down)
    names = Names(report.by_target)
    for number, (target, scores) in enumerate(report.by_target.items()):
        points = report.points[:, number]
        low = points.min()
        high = points.max()
        panel = figure.add_subplot(down, across, number + 1)
        panel.axline((low, low), slope=1, color="grey", linewidth=1)
        panel.scatter(points[:, 0], points[:, 1], s=10, alpha=dot_opacity(len(points)), linewidths=0)
        panel.update_datalim([(low, low), (high, high)])
        title = names[target]
        if scores.get("rmse") is not None:  # The similarities of pairs have only correlations.
            title += f": RMSE {scores['rmse']:.4g}"
        panel.set_title(title, fontsize=10, **names.style)
        panel.set(xlabel="expected", ylabel="predicted", aspect="equal")
    if len(report.points) < report.examples:
        figure.suptitle(f"{len(report.points):,} of {report.examples:,} examples", fontsize=10)
    return figure
