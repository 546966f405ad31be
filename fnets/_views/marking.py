"""A text in HTML, with some of its spans in colour."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from fnets._views.html import BLUE, ORANGE, shade, tag


class Mark(NamedTuple):
    """How `text[start:end]` is shown: its background, its tooltip, and any caption in small letters after it."""

    start: int
    end: int
    background: str
    tooltip: str
    caption: str = ""


def _marked_lines(words: str, mark: Mark) -> list[Markup]:
    """An element for each line of a span. The last has the caption."""
    contents: list[list[Any]] = [[line] for line in words.split("\n")]
    if mark.caption:
        # With a direction of its own, the caption does not decide the direction of its line.
        contents[-1].append(tag("small", mark.caption, dir="ltr", style="font-weight:bold;padding:0 4px"))
    style = f"border-radius:3px;padding:1px;{mark.background}"
    return [tag("span", *content, style=style, title=mark.tooltip) for content in contents]


def marked(text: str, marks: Sequence[Mark]) -> Markup:
    """The text with its line breaks, wrapped to the page. The marks are in order, and do not overlap."""
    lines: list[list[str]] = [[]]

    def write(pieces: Sequence[str]) -> None:
        """The first piece continues the last line, and each other piece starts a line."""
        lines[-1].append(pieces[0])
        lines.extend([piece] for piece in pieces[1:])

    done = 0
    for mark in marks:
        write(text[done : mark.start].split("\n"))
        write(_marked_lines(text[mark.start : mark.end], mark))
        done = mark.end
    write(text[done:].split("\n"))

    shown = []
    for line in lines:
        if not any(line):
            line.append(" ")  # An empty element would have no height.
        # Each line takes its own direction, or a Latin word in an Arabic line would be torn apart.
        shown.append(tag("div", *line, dir="auto", style="text-align:left"))
    return tag("div", *shown, style="white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.7;margin:0 0 1em 0")


def highlighted(text: str, spans: Sequence[tuple[int, int]], weights: Sequence[float]) -> Markup:
    """A text whose spans are blue where their weight is positive, and orange where it is negative."""
    strongest = max(map(abs, weights), default=0) or 1
    marks = []
    for (start, end), weight in zip(spans, weights, strict=True):
        colour = BLUE if weight > 0 else ORANGE
        marks.append(Mark(start, end, shade(colour, abs(weight) / strongest), f"{weight:+.2f}"))
    return marked(text, marks)
