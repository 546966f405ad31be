"""Small SVG charts for notebooks, which need no Matplotlib."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from fnets._views.history import ByEpoch, curves_by_score
from fnets._views.html import BLUE, ORANGE, tag
from fnets._views.text import format_score, shortened
from fnets.runtime import printable

_GREY = "#7c7c7c"  # An image cannot take the page's colour, and this one can be read on white and on black.
_INKS = {"training": f"rgb({BLUE})", "validation": f"rgb({ORANGE})"}


def _text(x: float, y: float, words: str, anchor: str = "end", fill: str = _GREY) -> Markup:
    return tag("text", words, x=x, y=y, text_anchor=anchor, fill=fill, font_size=12)


def _image(parts: Sequence[Markup], description: str, width: int, height: int) -> Markup:
    """An image, because Jupyter strips inline SVG from a notebook that is not trusted."""
    svg = tag("svg", *parts, xmlns="http://www.w3.org/2000/svg", width=width, height=height, font_family="sans-serif")
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return tag("img", src=address, alt=description, width=width, height=height)


def dot_opacity(dots: int) -> float:
    """The more dots a scatter plot has, the fainter each is."""
    return float(np.clip(8 / dots**0.5, 0.2, 0.8))


def scatter(points: np.ndarray, name: str) -> Markup:
    """Predicted against expected numbers, from `[points, 2]`, with the diagonal on which they would be equal."""
    finite = points[np.isfinite(points).all(1)]
    if len(finite):
        low = finite.min()
        high = finite.max()
    else:
        low = 0
        high = 1
    shares = (finite - low) / (high - low or 1)
    dots = [tag("circle", cx=round(70 + 220 * x, 1), cy=round(252 - 220 * y, 1), r=2.5) for x, y in shares.tolist()]
    name = printable(shortened(name, 20))
    parts = [
        tag("path", d="M62 24V260H298M70 252L290 32", fill="none", stroke=_GREY),
        tag("g", *dots, fill=f"rgb({BLUE})", fill_opacity=f"{dot_opacity(len(points)):.2f}"),
        _text(62, 14, "predicted", "start"),
        _text(57, 256, f"{low:.4g}"),
        _text(57, 36, f"{high:.4g}"),
        _text(180, 292, f"expected {name}", "middle"),
        _text(70, 276, f"{low:.4g}", "middle"),
        _text(290, 276, f"{high:.4g}", "middle"),
    ]
    return _image(parts, f"Predicted against expected {name}, from {low:.4g} to {high:.4g}. ", 330, 300)


def _first_and_last(score: str, split: str, curve: ByEpoch) -> str:
    first = format_score(score, curve[min(curve)])
    last = format_score(score, curve[max(curve)])
    return f"{split} {first} to {last}"


def _chart(score: str, by_split: dict[str, ByEpoch], epochs: int, best: int) -> Markup:
    low = min(min(curve.values()) for curve in by_split.values())
    high = max(max(curve.values()) for curve in by_split.values())

    def x_of(epoch: int) -> float:
        return round(62 + 240 * (epoch - 1) / max(epochs - 1, 1), 1)

    def y_of(value: float) -> float:
        return round(150 - 115 * (value - low) / (high - low or 1), 1)

    parts = [tag("path", d="M54 28V158H310", fill="none", stroke=_GREY), _text(54, 16, score, "start")]
    for value in (low, high):
        parts.append(_text(49, y_of(value) + 4, format_score(score, value)))
    for epoch in {1, epochs}:
        parts.append(_text(x_of(epoch), 174, str(epoch), "middle"))
    if best:
        parts.append(_text(182, 174, f"epoch (best: {best})", "middle"))
        parts.append(tag("path", d=f"M{x_of(best)} 28V158", stroke=_GREY, stroke_dasharray="3 3"))
    else:
        parts.append(_text(182, 174, "epoch", "middle"))
    for number, (split, curve) in enumerate(by_split.items()):
        ink = _INKS[split]
        points = [(x_of(epoch), y_of(value)) for epoch, value in curve.items()]
        corners = " ".join(f"{x},{y}" for x, y in points)
        parts.append(tag("polyline", points=corners, fill="none", stroke=ink, stroke_width=2))
        parts.extend(tag("circle", cx=x, cy=y, r=3, fill=ink) for x, y in points)
        parts.append(_text(235 + 75 * number, 16, split, fill=ink))
    summary = ", ".join(_first_and_last(score, split, curve) for split, curve in by_split.items())
    shifted = tag("g", *parts, transform="translate(14)")  # Room for a value as wide as "100.00%".
    return _image([shifted], f"{score} by epoch: {summary}. ", 330, 182)


def curves(history: list[dict[str, Any]], best: int) -> Markup:
    """A chart for each score of training or validation. `best` is the epoch to mark, from 1, or 0."""
    charts = [_chart(score, by_split, len(history), best) for score, by_split in curves_by_score(history).items()]
    return tag("div", *charts)
