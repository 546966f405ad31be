"""Models, reports and learning curves in a notebook."""

import collections
from typing import Any

import jax

from fnets._inference._display import MOST_LABELS_IN_A_MATRIX, headline
from fnets._inference._report import Report
from fnets._markup import BLUE, ORANGE, Markup, block, shade, table, tag
from fnets._names import named_leaves


def _short(value: Any, width: int = 160) -> str:
    text = value if isinstance(value, str) else " ".join(map(str, value))
    return text if len(text) <= width else text[:width] + "…"


def model_html(model: Any) -> str:
    layers = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for name, array in named_leaves(model.params).items():
        layer, _, own = name.rpartition(".")
        layers[layer][own] = array
    rows = [
        [layer, ", ".join(f"{n}{list(a.shape)}" for n, a in own.items()), f"{sum(a.size for a in own.values()):,}"]
        for layer, own in layers.items()
    ]
    total = sum(array.size for array in jax.tree.leaves(model.params))
    title = f"{'Model' if model.module is None else type(model.module).__name__}: {total:,} parameters"
    labels = tag("p", f"Task: {model.task}. ", f"Labels: {_short(', '.join(model.labels))}." * bool(model.labels))
    return block(title, table(["layer", "arrays", "parameters"], rows, left=(0, 1)), labels)


def report_html(report: Report) -> str:
    by_class = ([label, *(f"{x:.1%}" for x in s[:3]), f"{s.support:,}"] for label, s in report.by_label.items())
    parts = [table(["", "precision", "recall", "F1", "support"], by_class)]
    if report.confusion is not None and len(report.by_label) <= MOST_LABELS_IN_A_MATRIX:

        def cell(count: int, total: int, right: bool) -> Markup:
            return tag(
                "div", f"{count:,}", style="padding:2px 8px;" + shade(BLUE if right else ORANGE, count / max(total, 1))
            )

        rows = (
            [label, *(cell(count, sum(row), j == i) for j, count in enumerate(row))]
            for i, (label, row) in enumerate(zip(report.by_label, report.confusion.tolist(), strict=True))
        )
        parts.append(table(["expected ↓, predicted →", *report.by_label], rows))
    if report.mistakes:
        worst = (
            [_short(m.text), _short(m.expected), _short(m.predicted), f"{m.probability:.0%}"]
            for m in report.mistakes[:5]
        )
        parts.append(table(["most confident mistakes", "expected", "predicted", "probability"], worst, left=(0, 1, 2)))
    return block(headline(report), *parts)


def _chart(history: list[dict[str, Any]], measure: str, style: str) -> Markup:
    series = {
        (title, colour): [record[key] for record in history]
        for key, title, colour in ((measure, "training", BLUE), (f"valid_{measure}", "validation", ORANGE))
        if history[0].get(key) is not None
    }
    low, high = (extreme(extreme(values) for values in series.values()) for extreme in (min, max))

    def place(epoch: int, value: float) -> tuple[float, float]:
        return round(62 + 240 * epoch / max(len(history) - 1, 1), 1), round(
            150 - 115 * (value - low) / (high - low or 1), 1
        )

    def text(x: float, y: float, words: str, anchor: str = "end", fill: str = "currentColor") -> Markup:
        return tag("text", words, x=x, y=y, text_anchor=anchor, fill=fill, font_size=12)

    parts = [tag("path", d="M54 28V158H310", fill="none", stroke="#888"), text(54, 16, measure, "start")]
    parts += [text(49, place(0, value)[1] + 4, f"{value:{style}}") for value in (low, high)]
    parts += [text(place(n, low)[0], 174, str(n + 1), "middle") for n in {0, len(history) - 1}] + [
        text(182, 174, "epoch", "middle")
    ]
    for number, ((title, colour), values) in enumerate(series.items()):
        points, ink = [place(*pair) for pair in enumerate(values)], f"rgb({colour})"
        parts.append(
            tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), fill="none", stroke=ink, stroke_width=2)
        )
        parts += [
            text(235 + 75 * number, 16, title, fill=ink),
            *(tag("circle", cx=x, cy=y, r=3, fill=ink) for x, y in points),
        ]
    return tag("svg", *parts, width=330, height=182, role="img", aria_label=f"{measure} by epoch")


def curves_html(history: list[dict[str, Any]]) -> Markup:
    return tag("div", _chart(history, "loss", ".3f"), _chart(history, "accuracy", ".1%"))
