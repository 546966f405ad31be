"""A text with a tagger's spans marked. It is HTML, since a browser wraps, shapes and orders every script."""

import dataclasses
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from fnets._views import BLUE, ORANGE, Mark, block, marked, shade
from fnets.runtime import count_of, describe, printable, show

_COLOURS = (BLUE, ORANGE, "44,160,44", "148,103,189", "214,39,40", "23,190,207", "227,119,194", "188,189,34")
_TERMINAL_WIDTH = 80
_REMEDY = "Pass the text and model.spans([text])[0]."


class _TypedSpan(NamedTuple):
    start: int
    end: int
    type: str
    caption: str


@dataclasses.dataclass(frozen=True, repr=False)
class MarkedText:
    """What `plots.spans` returns. A notebook shows it in colours, and `print` writes "[Ann Lee](PER) lives here"."""

    _text: str
    _spans: list[_TypedSpan]

    def _title(self) -> str:
        if not self._text:
            return "The text is empty"
        return count_of(len(self._spans), "span")

    def to_html(self) -> str:
        """A fragment of HTML, with no scripts, in which the text and the types are escaped."""
        types = sorted({span.type for span in self._spans})
        marks = []
        for span in self._spans:
            colour = _COLOURS[types.index(span.type) % len(_COLOURS)]
            marks.append(Mark(span.start, span.end, shade(colour, 0.55), span.type, span.caption))
        return block(self._title(), marked(self._text, marks))

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        pieces = []
        done = 0
        for span in self._spans:
            pieces.append(self._text[done : span.start])
            pieces.append(f"[{self._text[span.start : span.end]}]({span.caption})")
            done = span.end
        pieces.append(self._text[done:])
        lines = [self._title()]
        for line in "".join(pieces).splitlines():
            lines.append(textwrap.fill(printable(line), _TERMINAL_WIDTH, break_on_hyphens=False))
        return "\n".join(lines)


def _as_one_text(text: Any) -> str:
    if isinstance(text, str):
        return str(text)
    if isinstance(text, Iterable):
        words = list(text)
        if all(isinstance(word, str) for word in words):
            return " ".join(words)
    raise TypeError(f"plots.spans takes one text, or a list of its words, but got {describe(text)}. {_REMEDY}")


def _is_span(span: Any) -> bool:
    if not isinstance(span, tuple | list) or len(span) < 3:
        return False
    return isinstance(span[1], Integral) and isinstance(span[2], Integral)


def _checked(text: str, span: Any) -> _TypedSpan:
    if not _is_span(span):
        raise TypeError(f"plots.spans: a span is (type, start, end), but got {show(span)}. {_REMEDY}")
    kind, start, end = span[:3]
    is_inside = 0 <= start < end <= len(text)
    has_other_words = len(span) > 3 and span[3] != text[start:end]
    if not is_inside or has_other_words:
        raise ValueError(f"plots.spans: {show(span, 80)} is not a span of the text {show(text)}. {_REMEDY}")
    caption = str(kind)
    if hasattr(span, "confidence"):
        caption += f" {span.confidence:.0%}"
    return _TypedSpan(start, end, str(kind), caption)


def _after(text: str, earlier: _TypedSpan, span: _TypedSpan) -> _TypedSpan:
    """A tagger of characters can put a letter and its accents in two spans. The earlier span keeps them."""
    if span.start >= earlier.end:
        return span
    accents = text[span.start + 1 : earlier.end]
    if accents and all(map(unicodedata.combining, accents)):
        return span._replace(start=earlier.end)
    raise ValueError(
        f"plots.spans: the spans {show(text[earlier.start : earlier.end])} and {show(text[span.start : span.end])} "
        "overlap. Show each in a call of its own."
    )


def spans(text: str | Sequence[str], spans: Iterable[Sequence[Any]]) -> MarkedText:
    """One text with its spans marked by type, which a notebook shows in colours and `print` shows in brackets.

    It is no Matplotlib figure, and needs no extra. The result's `to_html()` gives the HTML for a page of your own.

    Args:
        text: a text, or a list of words, which counts as those words with a space between each two.
        spans: `model.spans([text])[0]`, or tuples `(type, start, end)` that count characters and do not overlap.
            A span's confidence is shown if it has one.
    """
    text = _as_one_text(text)
    if not isinstance(spans, Iterable):
        raise TypeError(f"plots.spans takes a list of spans, but got {describe(spans)}. {_REMEDY}")
    ordered = sorted(_checked(text, span) for span in spans)
    for number in range(1, len(ordered)):
        ordered[number] = _after(text, ordered[number - 1], ordered[number])
    return MarkedText(text, ordered)
