"""Models, reports and learning curves in a notebook."""

import base64
import collections
from typing import Any

import jax

from fnets._inference._display import (
    MOST_LABELS_IN_A_MATRIX,
    commonest_confusions,
    headline,
    score_rows,
    worst_mistakes,
)
from fnets._inference._report import Report
from fnets._markup import BLUE, ORANGE, Markup, block, shade, shortened, table, tag
from fnets._names import named_leaves

_GREY = "#7c7c7c"  # An image cannot take the page's colour, and this one can be read on white and on black.


def model_html(model: Any) -> str:
    layers = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for name, array in named_leaves(model.params).items():
        layer, _, own = name.rpartition(".")
        layers[layer or own][own] = array
    rows = [
        [layer, ", ".join(f"{n}{list(a.shape)}" for n, a in own.items()), f"{sum(a.size for a in own.values()):,}"]
        for layer, own in layers.items()
    ]
    total = sum(array.size for array in jax.tree.leaves(model.params))
    title = f"{'Model' if model.module is None else type(model.module).__name__}: {total:,} parameters"
    facts = [f"Task: {model.task}."] + [f"Labels: {shortened(', '.join(model.labels))}."] * bool(model.labels)
    if model.best_epoch and (accuracy := model.history[model.best_epoch - 1].get("valid_accuracy")) is not None:
        facts.append(f"Validation accuracy: {accuracy:.1%}, at epoch {model.best_epoch}.")
    return block(title, table(["layer", "arrays", "parameters"], rows, left=(0, 1)), tag("p", " ".join(facts)))


def _count(count: int, total: int, right: bool) -> Markup:
    ink = shade(BLUE if right else ORANGE, 0.3 + 0.7 * count / total) if count else "color:rgba(128,128,128,0.55)"
    return tag("div", f"{count:,}", style=f"padding:2px 8px;{ink}")


def report_html(report: Report) -> str:
    parts = [table(["", "precision", "recall", "F1", "support"], score_rows(report, ".1%"))]
    if report.confusion is not None and len(report.by_label) <= MOST_LABELS_IN_A_MATRIX:
        rows = (
            [label, *(_count(count, sum(row), j == i) for j, count in enumerate(row))]
            for i, (label, row) in enumerate(zip(report.by_label, report.confusion.tolist(), strict=True))
        )
        parts.append(table(["expected ↓, predicted →", *report.by_label], rows))
    elif report.confusion is not None and (confusions := commonest_confusions(report)):
        parts.append(table(confusions[0], confusions[1:], left=(0, 1)))
    if report.mistakes:
        title, mistakes = worst_mistakes(report)
        worst = (
            [*map(shortened, (m.text, m.origin, m.expected, m.predicted)), f"{m.probability:.0%}"] for m in mistakes
        )
        parts.append(table([title.lower(), "origin", "expected", "predicted", "probability"], worst, left=range(4)))
    return block(headline(report), *parts)


def _chart(history: list[dict[str, Any]], measure: str, style: str, best: int) -> Markup:
    """An image, because Jupyter strips inline SVG from a notebook that is not trusted."""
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

    def text(x: float, y: float, words: str, anchor: str = "end", fill: str = _GREY) -> Markup:
        return tag("text", words, x=x, y=y, text_anchor=anchor, fill=fill, font_size=12)

    parts = [tag("path", d="M54 28V158H310", fill="none", stroke=_GREY), text(54, 16, measure, "start")]
    parts += [text(49, place(0, value)[1] + 4, f"{value:{style}}") for value in (low, high)]
    parts += [text(place(n, low)[0], 174, str(n + 1), "middle") for n in {0, len(history) - 1}]
    parts.append(text(182, 174, f"epoch (best: {best})" if best else "epoch", "middle"))
    if best:
        parts.append(tag("path", d=f"M{place(best - 1, low)[0]} 28V158", stroke=_GREY, stroke_dasharray="3 3"))
    for number, ((title, colour), values) in enumerate(series.items()):
        points, ink = [place(*pair) for pair in enumerate(values)], f"rgb({colour})"
        parts.append(
            tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), fill="none", stroke=ink, stroke_width=2)
        )
        parts += [
            text(235 + 75 * number, 16, title, fill=ink),
            *(tag("circle", cx=x, cy=y, r=3, fill=ink) for x, y in points),
        ]
    svg = tag("svg", *parts, xmlns="http://www.w3.org/2000/svg", width=330, height=182, font_family="sans-serif")
    ends = ", ".join(f"{title} {values[0]:{style}} to {values[-1]:{style}}" for (title, _), values in series.items())
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return tag("img", src=address, alt=f"{measure} by epoch: {ends}. ", width=330, height=182)


def curves_html(history: list[dict[str, Any]], best: int) -> Markup:
    """`best` is the epoch to mark, from 1, or 0."""
    return tag("div", _chart(history, "loss", ".3f", best), _chart(history, "accuracy", ".1%", best))
