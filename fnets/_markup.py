"""HTML for notebooks. Whatever is not `Markup` is escaped, and colours are translucent, to suit any background."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

BLUE, ORANGE = "33,133,220", "235,125,30"
# Jupyter would read dollars and backslashes as mathematics.
_PLAIN = "tex2jax_ignore mathjax_ignore"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *content: Any, **attributes: Any) -> Markup:
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    inner = "".join(part if isinstance(part, Markup) else html.escape(str(part)) for part in content)
    return Markup(f"<{name}{listed}>" + f"{inner}</{name}>" * (name != "img"))


def shortened(value: Any, width: int = 160) -> str:
    """A text, or a list of words, labels or ids, cut to fit a table's cell."""
    text = value if isinstance(value, str) else " ".join(map(str, value))
    return text if len(text) <= width else text[:width] + "…"


def shade(colour: str, strength: float) -> str:
    return f"background:rgba({colour},{0.65 * strength:.2f})"


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> Markup:
    """The columns in `left` are flush left, and the others flush right."""

    def line(kind: str, cells: Sequence[Any]) -> Markup:
        sides = ("left" if number in left else "right" for number in range(len(cells)))
        return tag("tr", *(tag(kind, c, style=f"text-align:{side}") for c, side in zip(cells, sides, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("table", tag("thead", line("th", head)), body, style="margin:0 0 1em 0;color:inherit")


def block(title: str, *content: Any) -> str:
    return str(tag("div", tag("p", tag("b", title), style="margin:0 0 0.5em 0"), *content, class_=_PLAIN))
