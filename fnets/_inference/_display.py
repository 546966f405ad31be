"""Results as plain text for a terminal. Users' text is shown, never interpreted."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from fnets._inference._report import Report
from fnets._messages import printable, show

MOST_LABELS_IN_A_MATRIX = 20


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


def report_text(report: Report) -> str:
    by_class = [[label, *(f"{x:.2%}" for x in scores[:3]), scores.support] for label, scores in report.by_label.items()]
    parts = [
        headline(report),
        table([["", "precision", "recall", "F1", "support"], *by_class]),
    ]
    if report.confusion is not None and len(report.by_label) <= MOST_LABELS_IN_A_MATRIX:
        counts = ([label, *row] for label, row in zip(report.by_label, report.confusion.tolist(), strict=True))
        parts.append(table([["expected \\ predicted", *report.by_label], *counts]))
    if report.mistakes:
        lines = (
            f"  {m.origin}: {show(m.predicted)} ({m.probability:.0%}) for {show(m.expected)}: {show(m.text)}"
            for m in report.mistakes[:3]
        )
        parts.append("\n".join(["Most confident mistakes:", *lines]))
    return "\n\n".join(parts)
