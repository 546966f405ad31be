"""Plain text for terminals and files. Users' text is shown, never interpreted."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from fnets.runtime import printable

_ANY_WIDTH = 1_000_000  # Columns of a terminal, so that no cell is cut.


def shortened(value: Any, width: int = 160) -> str:
    """A text, or a list of words, labels or ids, cut to fit a table's cell. Frames show their shape."""
    if isinstance(value, Mapping):
        value = ", ".join(f"{name}: {shortened(own, width // len(value))}" for name, own in value.items())
    elif getattr(value, "ndim", 0) == 2:
        value = "{:,} frames of {}".format(*value.shape)
    if isinstance(value, list | tuple):
        text = " ".join(map(str, value))
    else:
        text = str(value)
    if len(text) <= width:
        return text
    return text[:width] + "…"


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """Columns two spaces apart: the first flush left, the others flush right."""
    from rich.console import Console  # A prediction does without these.
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for number in range(len(rows[0])):
        table.add_column(justify="right" if number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    drawn = io.StringIO()
    Console(file=drawn, width=_ANY_WIDTH, color_system=None, force_jupyter=False, force_terminal=False).print(table)
    return "\n".join(line.rstrip() for line in drawn.getvalue().splitlines())


def is_share(name: str) -> bool:
    """Whether the score of this name is shown as a percentage."""
    return name.endswith(("accuracy", "f1", "error_rate"))


def format_score(name: str, value: float) -> str:
    """An entry of a run's history: shares as percentages, and other scores with four decimals."""
    if is_share(name):
        return f"{value:.2%}"
    if name.endswith(("seconds", "bleu", "chrf")):
        return f"{value:.1f}"
    if 0 < abs(value) < 1e-3:
        return f"{value:.3g}"
    return f"{value:.4f}"


def format_scores(scores: Mapping[str, Any]) -> str:
    """The scores of an epoch, as in "loss 0.3012, valid accuracy 88.20%"."""
    parts = []
    for name, value in scores.items():
        if name not in ("epoch", "seconds") and value is not None:
            parts.append(f"{name.replace('_', ' ')} {format_score(name, value)}")
    return printable(", ".join(parts))
