"""How a terminal and a notebook show a report."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from fnets._views import block, count_cell, format_score, format_scores, html_table, scatter, shortened, tag, text_table
from fnets.runtime import printable

if TYPE_CHECKING:
    from fnets.tasks._report import Mistake, Report

_MOST_LABELS_IN_A_MATRIX = 20
_MISTAKES_SHOWN = 5
_CONFUSIONS_SHOWN = 10
_TARGETS_DRAWN = 6

Table = list[list[str]]
"""Rows of cells, of which the first is the heading. A table with nothing to show has no rows at all."""


def _quoted(value: object) -> str:
    return f"'{printable(shortened(value))}'"


def _mistake_lines(mistake: "Mistake") -> list[str]:
    text = _quoted(mistake.text)
    expected = _quoted(mistake.expected)
    predicted = _quoted(mistake.predicted)
    if mistake.probability is None:
        return [f"  {mistake.origin}: {text}", f"    predicted {predicted}", f"    expected  {expected}"]
    return [
        f"  {mistake.origin}: predicted {predicted} ({mistake.probability:.0%}), expected {expected}",
        f"    {text}",
    ]


@dataclasses.dataclass(frozen=True)
class ReportView:
    """The tables of a report. Each says what it leaves out.

    Attributes:
        scores_labels: whether the report's `f1` sums up its `by_label`.
    """

    report: "Report"
    scores_labels: bool

    def text(self) -> str:
        tables = [self._scores(".2%"), self._text_matrix(), self._commonest_confusions(), self._targets()]
        parts = [self._headline()]
        parts += [text_table(table) for table in tables if table]
        if self.report.mistakes:
            lines = [f"{self._mistakes_title()}:"]
            for mistake in self.report.mistakes[:_MISTAKES_SHOWN]:
                lines += _mistake_lines(mistake)
            parts.append("\n".join(lines))
        return "\n\n".join(parts)

    def html(self) -> str:
        parts = []
        for table, flush_left in (
            (self._scores(".1%"), (0,)),
            (self._html_matrix(), (0,)),
            (self._commonest_confusions(), (0, 1)),
            (self._targets(), (0,)),
            (self._mistakes(), (0, 1, 2, 3)),
        ):
            if table:
                parts.append(html_table(table[0], table[1:], left=flush_left))
        return block(self._headline(), *parts, *self._scatter_plots())

    def _headline(self) -> str:
        report = self.report
        if not self.scores_labels:
            others = report.other_metrics
            if others:
                scores = format_scores({"accuracy": report.accuracy, **others})
            else:
                scores = format_scores({"loss": report.loss, "accuracy": report.accuracy})
            return f"{scores} on {report.examples:,} examples"
        if report.confusion is None:
            f1 = f"F1 {report.f1:.2%}"
        else:
            f1 = f"macro F1 {report.macro_f1:.2%}"
        headline = f"accuracy {report.accuracy:.2%}, {f1} on {report.examples:,} examples"
        if report.coverage is not None:
            headline += f"; {report.coverage:.2%} answered, {report.precision:.2%} of those rightly"
        return headline

    def _scores(self, style: str) -> Table:
        """A row for each label, with a dash where the denominator is zero."""
        if not self.scores_labels:
            return []

        def share(value: float, is_defined: bool) -> str:
            return format(value, style) if is_defined else "-"

        report = self.report
        heading = ["", "precision", "recall", "F1", "support"]
        if report.curves:
            heading.append("average precision")
        table = [heading]
        for number, (label, scores) in enumerate(report.by_label.items()):
            is_predicted = report.confusion is None or bool(report.confusion[:, number].any())
            is_expected = scores.support > 0
            row = [
                label,
                share(scores.precision, is_predicted),
                share(scores.recall, is_expected),
                share(scores.f1, is_predicted or is_expected),
                f"{scores.support:,}",
            ]
            if label in report.curves:
                row.append(format(report.curves[label].average_precision, style))
            elif report.curves:
                row.append("-")
            table.append(row)
        return table

    def _targets(self) -> Table:
        """A row for each numeric target, if there are several."""
        if len(self.report.by_target) < 2:
            return []
        table = [["", *self.report.other_metrics]]
        for target, scores in self.report.by_target.items():
            row = [target]
            for name, value in scores.items():
                if value is None:
                    row.append("-")
                else:
                    row.append(format_score(name, value))
            table.append(row)
        return table

    def _matrix(self) -> dict[str, list[int]]:
        """The rows of the confusion matrix by expected label, if there is a matrix that is small enough to show."""
        report = self.report
        if report.confusion is None or len(report.by_label) > _MOST_LABELS_IN_A_MATRIX:
            return {}
        return dict(zip(report.by_label, report.confusion.tolist(), strict=True))

    def _text_matrix(self) -> Table:
        matrix = self._matrix()
        if not matrix:
            return []
        table = [["expected \\ predicted", *matrix]]
        for label, counts in matrix.items():
            table.append([label, *map(str, counts)])
        return table

    def _html_matrix(self) -> Table:
        matrix = self._matrix()
        if not matrix:
            return []
        table = [["expected ↓, predicted →", *matrix]]
        for expected, counts in matrix.items():
            row = [expected]
            for predicted, count in zip(matrix, counts, strict=True):
                row.append(count_cell(count, sum(counts), right=predicted == expected))
            table.append(row)
        return table

    def _commonest_confusions(self) -> Table:
        """In place of a matrix that is too large to show."""
        confusion = self.report.confusion
        if confusion is None or self._matrix():
            return []
        pairs = [(row, column) for row, column in np.argwhere(confusion).tolist() if row != column]
        if not pairs:
            return []
        pairs.sort(key=lambda pair: -confusion[pair])
        title = "commonest confusions"
        if len(pairs) > _CONFUSIONS_SHOWN:
            title += f" ({_CONFUSIONS_SHOWN} of {len(pairs):,} pairs of labels)"
        labels = list(self.report.by_label)
        table = [[f"{title}: expected", "predicted", "examples"]]
        for expected, predicted in pairs[:_CONFUSIONS_SHOWN]:
            table.append([labels[expected], labels[predicted], f"{confusion[expected, predicted]:,}"])
        return table

    def _mistakes_title(self) -> str:
        report = self.report
        if report.mistakes[0].probability is None:
            title = "Worst mistakes"
        else:
            title = "Most confident mistakes"
        answered = 1.0 if report.coverage is None else report.coverage
        total = round(report.examples * (answered - (report.accuracy or 0)))
        if total > _MISTAKES_SHOWN:
            title += f" ({_MISTAKES_SHOWN} of {total:,})"
        return title

    def _mistakes(self) -> Table:
        shown = self.report.mistakes[:_MISTAKES_SHOWN]
        if not shown:
            return []
        heading = [self._mistakes_title().lower(), "origin", "expected", "predicted"]
        if shown[0].probability is not None:
            heading.append("probability")
        table = [heading]
        for mistake in shown:
            row = [shortened(part) for part in (mistake.text, mistake.origin, mistake.expected, mistake.predicted)]
            if mistake.probability is not None:
                row.append(f"{mistake.probability:.0%}")
            table.append(row)
        return table

    def _scatter_plots(self) -> list[str]:
        """Predicted against expected numbers, for the first targets."""
        report = self.report
        if report.points is None:
            return []
        targets = list(report.by_target)
        parts: list[str] = []
        for number, target in enumerate(targets[:_TARGETS_DRAWN]):
            parts.append(scatter(report.points[:, number], target))
        if len(targets) > _TARGETS_DRAWN:
            note = f"The first {_TARGETS_DRAWN} of {len(targets):,} targets. fnets.plots.predictions draws them all."
            parts.append(tag("p", note))
        if len(report.points) < report.examples:
            parts.append(tag("p", f"The dots are {len(report.points):,} of {report.examples:,} examples."))
        return parts
