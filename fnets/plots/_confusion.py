"""The confusion matrix, with the labels that do not fit gathered in one row and one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.plots._figures import matplotlib_module, new_figure
from fnets.plots._names import Names, inches_for
from fnets.plots._reports import asked_labels, wrong_report
from fnets.runtime import count_of

_MOST_LABELS = 20
_DIGIT_WIDTH = 0.085  # Inches, at 9 points. A long count gets smaller type, down to about 7 points.
_RIGHT = "tab:blue"
_WRONG = "tab:orange"
_NEITHER = "tab:gray"


def _most_confused(confusion: np.ndarray, support: np.ndarray) -> list[int]:
    """The labels of the pairs that are confused most often, side by side. The commonest labels fill any room left."""
    both_ways = np.triu(confusion + confusion.T, 1)
    pairs = np.argwhere(both_ways)
    commonest_first = np.argsort(-both_ways[both_ways > 0], kind="stable")
    shown: list[int] = []
    for pair in pairs[commonest_first].tolist():
        new = [label for label in pair if label not in shown]
        if len(shown) + len(new) <= _MOST_LABELS:
            shown += new
    others = [label for label in np.argsort(-support, kind="stable").tolist() if label not in shown]
    return (shown + others)[:_MOST_LABELS]


def _gathered(counts: np.ndarray, shown: list[int], others: list[int]) -> np.ndarray:
    """The rows `shown`, and then the sum of any other rows."""
    if not others:
        return counts[shown]
    return np.concatenate([counts[shown], counts[others].sum(0, keepdims=True)])


def _draw_cells(panel: Any, counts: np.ndarray, labels_shown: int, cell_width: float) -> None:
    """A cell is darker the more of its row it holds."""
    to_rgba = matplotlib_module("colors").to_rgba
    image = np.zeros((*counts.shape, 4))
    for row, column in np.argwhere(counts).tolist():
        is_unanswered = column == len(counts)
        if is_unanswered or row == column == labels_shown:
            colour = _NEITHER
        elif row == column:
            colour = _RIGHT
        else:
            colour = _WRONG
        count = counts[row, column]
        image[row, column] = to_rgba(colour, 0.15 + 0.6 * count / counts[row].sum())
        digits = f"{count:,}"
        size = min(9, 9 * cell_width / (_DIGIT_WIDTH * len(digits)))
        panel.text(column, row, digits, ha="center", va="center_baseline", fontsize=size)
    panel.imshow(image, aspect="auto", interpolation="nearest")
    rows, columns = counts.shape
    panel.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="0.9", linewidth=0.6)
    panel.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="0.9", linewidth=0.6)


def _draw(counts: np.ndarray, labels: list[str], extra_rows: list[str], extra_columns: list[str]) -> Any:
    names = Names(labels)
    label_names = [names[label] for label in labels]
    rows = label_names + extra_rows
    columns = label_names + extra_columns
    least_side = max(0.3, 2.4 / len(columns))  # Inches of a cell.
    cell_width = max(least_side, 0.8 * _DIGIT_WIDTH * len(f"{counts.max():,}"))
    width = 0.6 + inches_for(rows) + cell_width * len(columns)
    height = 0.7 + 0.7 * inches_for(columns) + least_side * len(rows)
    if extra_rows:
        height += 0.6  # For the titles.
    figure = new_figure(width, height)
    panel = figure.add_subplot()
    _draw_cells(panel, counts, len(labels), cell_width)
    panel.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor", **names.style)
    panel.set_yticks(range(len(rows)), rows, **names.style)
    for text in panel.get_xticklabels()[len(labels) :] + panel.get_yticklabels()[len(labels) :]:
        text.set_fontstyle("italic")
    panel.set(xlabel="predicted", ylabel="expected")
    return figure


def confusion_matrix(report: Any, labels: str | Sequence[str] | None = None) -> Any:
    """A Matplotlib figure of how often each expected label, in a row, got each predicted label, in a column.

    Right answers are blue, and wrong answers orange. Labels that are left out share a last row and column, and the
    title says so. If the model abstains, a further column counts the examples with no answer. So each example is in
    exactly one cell.

    Args:
        report: what `fnets.evaluate` gives for a model that gives one label to each example.
        labels: the labels to draw, in order. By default all or, of more than 20, the 20 that are confused most.
    """
    confusion = getattr(report, "confusion", None)
    if confusion is None:
        raise wrong_report("confusion_matrix", "gives one label to each example", report)
    all_labels = list(report.by_label)
    support = np.array([scores.support for scores in report.by_label.values()])
    if labels is not None:
        shown = [all_labels.index(label) for label in asked_labels("confusion_matrix", labels, all_labels)]
    elif len(all_labels) > _MOST_LABELS:
        shown = _most_confused(confusion, support)
    else:
        shown = list(range(len(all_labels)))
    others = sorted(set(range(len(all_labels))) - set(shown))

    by_expected = _gathered(confusion, shown, others)
    counts = _gathered(by_expected.T, shown, others).T
    extra_rows = [count_of(len(others), "other label")] if others else []
    extra_columns = list(extra_rows)
    unanswered = _gathered(support - confusion.sum(1), shown, others)
    if unanswered.any():
        counts = np.column_stack([counts, unanswered])
        extra_columns.append("no answer")
    figure = _draw(counts, [all_labels[label] for label in shown], extra_rows, extra_columns)

    if others:
        title = f"{len(shown):,} of {len(all_labels):,} labels"
        if labels is None and confusion.sum() > confusion.trace():
            title += ": those confused most"
        right = confusion.diagonal()[others].sum()
        corner = counts[len(shown), len(shown)]
        note = f"Of the {corner:,} among the others:\n{right:,} right, {corner - right:,} wrong"
        figure.axes[0].set_title(note, loc="right", fontsize=9)
        figure.suptitle(title, fontsize=10)
    return figure
