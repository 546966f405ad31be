"""HTML for notebooks. Whatever is not `Markup` is escaped, and colours are translucent, to suit any background."""

import base64
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup, escape

from fnets._views.text import format_score, shortened
from fnets.runtime import printable

BLUE = "33,133,220"
ORANGE = "235,125,30"
# Jupyter would read dollars and backslashes as mathematics.
_PLAIN = "tex2jax_ignore mathjax_ignore"
_GREY = "#7c7c7c"  # An image cannot take the page's colour, and this one can be read on white and on black.
_SEQUENCES_SHOWN = _IDS_SHOWN = 10
_VECTORS_SHOWN = _NUMBERS_SHOWN = 3


def tag(name: str, *content: Any, **attributes: Any) -> Markup:
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items())
    # MarkupSafe would trust any object with a method `__html__`, such as a user's label.
    inner = "".join(part if isinstance(part, Markup) else escape(str(part)) for part in content)
    return Markup(f"<{name}{listed}>" if name == "img" else f"<{name}{listed}>{inner}</{name}>")


def shade(colour: str, strength: float) -> str:
    return f"background:rgba({colour},{0.65 * strength:.2f})"


def html_table(head: Sequence[Any], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> Markup:
    """The columns in `left` are flush left, and the others flush right."""

    def line(kind: str, cells: Sequence[Any]) -> Markup:
        sides = ("left" if number in left else "right" for number in range(len(cells)))
        return tag("tr", *(tag(kind, c, style=f"text-align:{side}") for c, side in zip(cells, sides, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("table", tag("thead", line("th", head)), body, style="margin:0 0 1em 0;color:inherit")


def block(title: str, *content: Any) -> str:
    return str(tag("div", tag("p", tag("b", title), style="margin:0 0 0.5em 0"), *content, class_=_PLAIN))


def count_cell(count: int, total: int, *, right: bool) -> Markup:
    """A cell of a confusion matrix."""
    if count:
        ink = shade(BLUE if right else ORANGE, 0.3 + 0.7 * count / total)
    else:
        ink = "color:rgba(128,128,128,0.55)"
    return tag("div", f"{count:,}", style=f"padding:2px 8px;{ink}")


def sequences_table(values: np.ndarray, offsets: Sequence[np.ndarray]) -> Markup:
    """The first entries of the first sequences of a batch."""
    box = "display:inline-block;margin:1px 2px;padding:0 4px;border-radius:3px;"

    def token(row: np.ndarray) -> str:
        numbers = [f"{n:.3g}" if isinstance(n, float) else str(n) for n in row.ravel()[:_NUMBERS_SHOWN].tolist()]
        return ", ".join([*numbers, "…"] if row.size > _NUMBERS_SHOWN else numbers)

    def entries(level: int, number: int) -> list[Any]:
        start, end = offsets[level][number : number + 2].tolist()
        shown = range(start, min(end, start + (_VECTORS_SHOWN if values.ndim > 1 else _IDS_SHOWN)))
        if level + 1 < len(offsets):
            parts = [tag("span", *entries(level + 1, n), style=box + "border:1px solid #8888") for n in shown]
        else:
            parts = [tag("span", token(values[n]), style=box + shade(BLUE, 0.35)) for n in shown]
        if end > shown.stop:
            return [*parts, f" … {end - shown.stop:,} more"]
        return parts or [tag("i", "empty")]

    lengths = np.diff(offsets[0]).tolist()
    rows = [[n, length, tag("span", *entries(0, n))] for n, length in enumerate(lengths[:_SEQUENCES_SHOWN])]
    if len(lengths) > _SEQUENCES_SHOWN:
        rows.append(["…", "", f"{len(lengths) - _SEQUENCES_SHOWN:,} more"])
    return html_table(["", "length", "entries"], rows, left=(2,))


def highlighted(text: str, spans: Sequence[tuple[int, int]], weights: Sequence[float]) -> Markup:
    """A text whose spans are blue where their weight is positive, and orange where it is negative."""
    lines: list[list[str]] = [[]]
    done = 0
    scale = max(map(abs, weights), default=0) or 1
    for (start, end), weight in zip([*spans, (len(text), len(text))], [*weights, 0], strict=True):
        first, *rest = text[done:start].split("\n")
        lines[-1].append(first)
        lines += ([line] for line in rest)
        style = "border-radius:3px;padding:1px;" + shade(BLUE if weight > 0 else ORANGE, abs(weight) / scale)
        if start < end:
            lines[-1].append(tag("span", text[start:end], style=style, title=f"{weight:+.2f}"))
        done = end
    # Each line takes its own direction, or a Latin word in an Arabic line would be torn apart.
    shown = (tag("div", *(line if any(line) else " "), dir="auto", style="text-align:left") for line in lines)
    return tag("div", *shown, style="white-space:pre-wrap;line-height:1.7;margin:0 0 1em 0")


def _text(x: float, y: float, words: str, anchor: str = "end", fill: str = _GREY) -> Markup:
    return tag("text", words, x=x, y=y, text_anchor=anchor, fill=fill, font_size=12)


def _image(parts: Sequence[Markup], description: str, width: int, height: int) -> Markup:
    """An image, because Jupyter strips inline SVG from a notebook that is not trusted."""
    svg = tag("svg", *parts, xmlns="http://www.w3.org/2000/svg", width=width, height=height, font_family="sans-serif")
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return tag("img", src=address, alt=description, width=width, height=height)


def scatter(points: np.ndarray, name: str) -> Markup:
    """Predictions against the truth, from `[points, 2]`, with the diagonal on which they would be equal."""
    finite = points[np.isfinite(points).all(1)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    shares = ((finite - low) / (high - low or 1)).tolist()
    name = printable(shortened(name, 20))
    opacity = min(max(8 / len(points) ** 0.5, 0.2), 0.8)
    dots = (tag("circle", cx=round(70 + 220 * x, 1), cy=round(252 - 220 * y, 1), r=2.5) for x, y in shares)
    parts = [tag("path", d="M62 24V260H298M70 252L290 32", fill="none", stroke=_GREY)]
    parts += [tag("g", *dots, fill=f"rgb({BLUE})", fill_opacity=f"{opacity:.2f}")]
    parts += [_text(62, 14, "predicted", "start"), _text(180, 292, f"expected {name}", "middle")]
    for value, x, y in ((low, 70, 256), (high, 290, 36)):
        parts += [_text(x, 276, f"{value:.4g}", "middle"), _text(57, y, f"{value:.4g}")]
    return _image(parts, f"Predicted against expected {name}, from {low:.4g} to {high:.4g}. ", 330, 300)


def _finite(history: list[dict[str, Any]], name: str) -> dict[int, float]:
    """A score by epoch, from 0, wherever it has a value that can be drawn."""
    values = (record.get(name) for record in history)
    return {epoch: value for epoch, value in enumerate(values) if value is not None and math.isfinite(value)}


def _chart(history: list[dict[str, Any]], measure: str, best: int) -> Markup:
    series = {
        (title, colour): values
        for key, title, colour in ((measure, "training", BLUE), (f"valid_{measure}", "validation", ORANGE))
        if (values := _finite(history, key))
    }
    if not series:
        return Markup()
    low, high = (extreme(extreme(values.values()) for values in series.values()) for extreme in (min, max))

    def point(epoch: int, value: float) -> tuple[float, float]:
        x = epoch / max(len(history) - 1, 1)
        y = (value - low) / (high - low or 1)
        return round(62 + 240 * x, 1), round(150 - 115 * y, 1)

    parts = [tag("path", d="M54 28V158H310", fill="none", stroke=_GREY), _text(54, 16, measure, "start")]
    parts += [_text(49, point(0, value)[1] + 4, format_score(measure, value)) for value in (low, high)]
    parts += [_text(point(n, low)[0], 174, str(n + 1), "middle") for n in {0, len(history) - 1}]
    parts.append(_text(182, 174, f"epoch (best: {best})" if best else "epoch", "middle"))
    if best:
        parts.append(tag("path", d=f"M{point(best - 1, low)[0]} 28V158", stroke=_GREY, stroke_dasharray="3 3"))
    for number, ((title, colour), values) in enumerate(series.items()):
        points = [point(*pair) for pair in values.items()]
        ink = f"rgb({colour})"
        parts.append(
            tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), fill="none", stroke=ink, stroke_width=2)
        )
        parts += [
            _text(235 + 75 * number, 16, title, fill=ink),
            *(tag("circle", cx=x, cy=y, r=3, fill=ink) for x, y in points),
        ]
    ends = ", ".join(
        f"{title} {format_score(measure, values[min(values)])} to {format_score(measure, values[max(values)])}"
        for (title, _), values in series.items()
    )
    return _image(parts, f"{measure} by epoch: {ends}. ", 330, 182)


def curves(history: list[dict[str, Any]], best: int) -> Markup:
    """A chart for each score of training or validation. `best` is the epoch to mark, from 1, or 0."""
    names = dict.fromkeys(name.removeprefix("valid_") for record in history for name in record)
    return tag("div", *(_chart(history, name, best) for name in names if name not in ("epoch", "seconds")))
