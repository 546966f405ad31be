"""Figures, drawn with Matplotlib. They need the extra `plots`."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len

from fnets._core import Ragged
from fnets._views import shortened
from fnets.runtime import as_names, describe, import_extra, printable, show, show_all

__all__ = ["attention", "precision_recall", "predictions"]

_LONGEST = 30  # Characters of a name.
_MOST_CURVES = 10  # Matplotlib has as many colours.


def attention(weights: Ragged, words: Sequence[str], *, keys: Sequence[str] | None = None, sequence: int = 0) -> Any:
    """A Matplotlib figure of one sequence's attention weights: a panel for each head, and a row for each query.

    Args:
        weights: what an attention operator or layer gives with `return_weights=True`.
        words: a name for each of that sequence's queries, such as `tokenizer.tokens(text)`. With a single query for
            each sequence, a name for each key.
        keys: a name for each key, where the keys are not the queries.
        sequence: which sequence of the batch to draw, from 0.
    """
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    if not isinstance(weights, Ragged):
        raise TypeError(
            f"plots.attention: 'weights' must be a Ragged, but got {describe(weights)}. Call an attention layer or "
            "operator with return_weights=True, and pass its second result."
        )
    single = weights.levels == 1
    grid = np.array(weights[sequence][None] if single else weights[sequence].to_list(), np.float32)
    rows = [""] if single else words
    columns = words if keys is None else keys
    if grid.ndim != 3 or grid.shape[:2] != (len(rows), len(columns)) or not grid.size:
        raise ValueError(
            f"plots.attention: sequence {sequence} has weights of shape {list(grid.shape)}, but the names are for "
            f"{len(rows)} queries and {len(columns)} keys. Give a name for each token of a sequence that is not empty."
        )
    heads = grid.shape[2]
    across = 1 if single else min(heads, 4)
    down = -(-heads // across)
    beside, below = (list(map(_name, names)) for names in (rows, columns))
    left, bottom = (0.1 * max(map(cell_len, names)) for names in (beside, below))  # Inches for the longest name.
    width = across * min(0.25 * len(columns) + 0.3, 8)
    height = down * min(0.25 * len(rows) + 0.4, 8)
    size = (1.3 + left + width, 0.7 + bottom + height)
    figure = figures.Figure(figsize=size, layout="constrained")
    figure.supxlabel("keys", fontsize=10)
    if not single:
        figure.supylabel("queries", fontsize=10)
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    for head, panel in enumerate(panels[:heads]):
        is_lowest = head >= heads - across
        is_leftmost = head % across == 0
        image = panel.imshow(grid[..., head], cmap="Blues", vmin=0, vmax=grid.max(), aspect="auto")
        panel.set_xticks(range(len(below)), below if is_lowest else [], rotation=90, parse_math=False)
        panel.set_yticks(range(len(beside)), beside if is_leftmost else [], parse_math=False)
        panel.set_title(f"head {head}", fontsize=10)
    for panel in panels[heads:]:
        panel.remove()
    figure.colorbar(image, ax=panels[:heads], shrink=0.8)
    return _for_notebooks(figure)


def predictions(report: Any) -> Any:
    """A Matplotlib figure of predicted against expected numbers, with a panel for each target.

    Args:
        report: what `fnets.evaluate` gives for a model whose task is "regress".
    """
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    if getattr(report, "points", None) is None:
        raise _wrong_report("predictions", "regresses", report)
    across = min(len(report.by_target), 3)
    down = -(-len(report.by_target) // across)
    figure = figures.Figure(figsize=(3.8 * across, 3.8 * down), layout="constrained")
    for number, (name, scores) in enumerate(report.by_target.items()):
        points = report.points[:, number]
        panel = figure.add_subplot(down, across, number + 1)
        panel.axline((points.min(), points.min()), slope=1, color="grey", linewidth=1)
        panel.scatter(*points.T, s=10, alpha=min(max(8 / len(points) ** 0.5, 0.2), 0.8), linewidths=0)
        panel.update_datalim([(points.min(),) * 2, (points.max(),) * 2])
        panel.set_title(f"{_name(name)}: RMSE {scores['rmse']:.4g}", fontsize=10, parse_math=False)
        panel.set(xlabel="expected", ylabel="predicted", aspect="equal")
    return _for_notebooks(figure)


def precision_recall(report: Any, labels: str | Sequence[str] | None = None) -> Any:
    """A Matplotlib figure of precision against recall for each label, with a dot where the model now decides.

    Args:
        report: what `fnets.evaluate` gives for a model that classifies, with one label or several.
        labels: those to draw. By default the ten commonest.
    """
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    if not getattr(report, "curves", None):
        raise _wrong_report("precision_recall", "classifies", report)
    commonest = sorted(report.curves, key=lambda label: -report.by_label[label].support)[:_MOST_CURVES]
    figure = figures.Figure(figsize=(7.5, 4.2), layout="constrained")
    panel = figure.add_subplot()
    lines = []
    names = []
    for label in commonest if labels is None else map(str, as_names(labels)):
        if label not in report.curves:
            raise ValueError(
                f"No example has the label {show(label)}. Choose from {show_all(list(report.curves), 10)}."
            )
        curve = report.curves[label]
        now = report.by_label[label]
        lines += panel.step([0, *curve.recall], [curve.precision[0], *curve.precision], where="pre", linewidth=1.3)
        if now.recall:
            panel.plot(now.recall, now.precision, "o", color=lines[-1].get_color())
        names.append(f"{_name(label)}: {curve.average_precision:.1%}")
    panel.set(xlabel="recall", ylabel="precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend = figure.legend(lines, names, title="average precision", loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _for_notebooks(figure)


def _name(text: str) -> str:
    return printable(shortened(text, _LONGEST))


def _wrong_report(plot: str, does: str, report: Any) -> TypeError:
    if getattr(report, "curves", None):
        found = "that of a model that classifies. Call plots.precision_recall"
    elif getattr(report, "points", None) is not None:
        found = "that of a model that regresses. Call plots.predictions"
    elif hasattr(report, "by_label"):
        found = "that of another task, which has no plot. Print it for its scores"
    else:
        found = f"{describe(report)}. Pass what fnets.evaluate returns"
    return TypeError(f"plots.{plot} takes the report of a model that {does}, but got {found}.")


def _for_notebooks(figure: Any) -> Any:
    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png", bbox_inches="tight")
        return buffer.getvalue()

    figure._repr_png_ = png  # So that a notebook shows it without pyplot's global state.
    return figure
