"""HTML for notebooks. Whatever is not `Markup` is escaped, and colours are translucent, to suit any background."""

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup, escape

BLUE = "33,133,220"
ORANGE = "235,125,30"
# Jupyter would read dollars and backslashes as mathematics.
_PLAIN = "tex2jax_ignore mathjax_ignore"


def _escaped(part: Any) -> Markup:
    if isinstance(part, Markup):
        return part
    return escape(str(part))  # MarkupSafe would trust any object with a method `__html__`, such as a user's label.


def tag(name: str, *content: Any, **attributes: Any) -> Markup:
    """An element. The attribute `class_` is written as "class", and `font_size` as "font-size"."""
    opening = name
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        opening += f' {attribute}="{escape(str(value))}"'
    if name == "img":
        return Markup(f"<{opening}>")
    inner = "".join(map(_escaped, content))
    return Markup(f"<{opening}>{inner}</{name}>")


def shade(colour: str, strength: float) -> str:
    """The style of a background, with a strength from 0 to 1."""
    return f"background:rgba({colour},{0.65 * strength:.2f})"


def html_table(head: Sequence[Any], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> Markup:
    """The columns in `left` are flush left, and the others flush right."""

    def table_row(kind: str, contents: Sequence[Any]) -> Markup:
        cells = []
        for column, content in enumerate(contents):
            side = "left" if column in left else "right"
            cells.append(tag(kind, content, style=f"text-align:{side}"))
        return tag("tr", *cells)

    heading = tag("thead", table_row("th", head))
    body = tag("tbody", *(table_row("td", row) for row in rows))
    return tag("table", heading, body, style="margin:0 0 1em 0;color:inherit")


def block(title: str, *content: Any) -> str:
    """A whole view, as `_repr_html_` returns it: a bold title over the content."""
    heading = tag("p", tag("b", title), style="margin:0 0 0.5em 0")
    return str(tag("div", heading, *content, class_=_PLAIN))


def count_cell(count: int, total: int, *, right: bool) -> Markup:
    """A cell of a confusion matrix, whose row holds `total` examples."""
    if count:
        colour = BLUE if right else ORANGE
        ink = shade(colour, 0.3 + 0.7 * count / total)
    else:
        ink = "color:rgba(128,128,128,0.55)"
    return tag("div", f"{count:,}", style=f"padding:2px 8px;{ink}")
