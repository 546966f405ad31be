"""Results as plain text for a terminal. Users' text is shown, never interpreted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len

from fnets._inference._report import Mistake, Report, Scores
from fnets._messages import printable, show

MOST_LABELS_IN_A_MATRIX = 20
_MISTAKES_SHOWN = 5
_CONFUSIONS_SHOWN = 10


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Columns two spaces apart: the first flush left, the others flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def fill(number: int, cell: str) -> str:
        space = " " * (widths[number] - cell_len(cell))
        return space + cell if number else cell + space

    return "\n".join("  ".join(fill(*pair) for pair in enumerate(row)).rstrip() for row in cells)


def headline(report: Report) -> str:
    overall = f"macro F1 {report.macro_f1:.2%}" if report.confusion is not None else f"F1 {report.f1:.2%}"
    return f"accuracy {report.accuracy:.2%}, {overall} on {report.examples:,} examples"


def score_rows(report: Report, style: str) -> list[list[str]]:
    """A row for each label, with a dash for a share of nothing."""
    answered = [None] * len(report.by_label) if report.confusion is None else report.confusion.sum(0).tolist()

    def shares(scores: Scores, answers: int | None) -> list[str]:
        defined = (answers != 0, scores.support, scores.support or answers != 0)
        return [f"{x:{style}}" if known else "-" for x, known in zip(scores[:3], defined, strict=True)]

    pairs = zip(report.by_label.items(), answered, strict=True)
    return [[label, *shares(scores, answers), f"{scores.support:,}"] for (label, scores), answers in pairs]


def commonest_confusions(report: Report) -> list[list[str]]:
    """A table with its heading, for a matrix too large to show. Empty if nothing was confused."""
    assert report.confusion is not None
    labels, cells = list(report.by_label), np.argwhere(report.confusion).tolist()
    wrong = sorted((-report.confusion[i, j], i, j) for i, j in cells if i != j)[:_CONFUSIONS_SHOWN]
    rows = [[labels[i], labels[j], f"{-count:,}"] for count, i, j in wrong]
    return rows and [["commonest confusions: expected", "predicted", "examples"], *rows]


def worst_mistakes(report: Report) -> tuple[str, list[Mistake]]:
    """A title, and the mistakes to show."""
    shown, total = report.mistakes[:_MISTAKES_SHOWN], round(report.examples * (1 - report.accuracy))
    return "Most confident mistakes" + f" ({len(shown)} of {total:,})" * (total > len(shown)), shown


def report_text(report: Report) -> str:
    parts = [headline(report), table([["", "precision", "recall", "F1", "support"], *score_rows(report, ".2%")])]
    if report.confusion is not None and len(report.by_label) <= MOST_LABELS_IN_A_MATRIX:
        counts = ([label, *row] for label, row in zip(report.by_label, report.confusion.tolist(), strict=True))
        parts.append(table([["expected \\ predicted", *report.by_label], *counts]))
    elif report.confusion is not None and (confusions := commonest_confusions(report)):
        parts.append(table(confusions))
    if report.mistakes:
        title, mistakes = worst_mistakes(report)
        lines = (
            f"  {m.origin}: {show(m.predicted)} ({m.probability:.0%}) for {show(m.expected)}\n    {show(m.text, 160)}"
            for m in mistakes
        )
        parts.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join(parts)
