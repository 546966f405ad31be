"""Figures, drawn with Matplotlib. They need the extra `plots`."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._extras import import_extra
from fnets._inference._display import printable
from fnets._ragged import Ragged, expect_ragged

__all__ = ["attention"]


def attention(weights: Ragged, words: Sequence[str], *, keys: Sequence[str] | None = None, sequence: int = 0) -> Any:
    """A Matplotlib figure of one sequence's attention weights: a panel for each head, and a row for each query.

    Args:
        weights: what an attention operator or layer gives with `return_weights=True`.
        words: a name for each of that sequence's queries, such as `tokenizer.tokens(text)`. With a single query for
            each sequence, a name for each key.
        keys: a name for each key, where the keys are not the queries.
    """
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    single = expect_ragged(weights, "plots.attention", "'weights'").levels == 1
    grid = np.array(weights[sequence][None] if single else weights[sequence].to_list(), np.float32)
    rows, columns = [""] if single else words, words if keys is None else keys
    if grid.ndim != 3 or grid.shape[:2] != (len(rows), len(columns)) or not grid.size:
        raise ValueError(
            f"plots.attention: sequence {sequence} has weights of shape {list(grid.shape)}, but the names are for "
            f"{len(rows)} queries and {len(columns)} keys. Give a name for each token of a sequence that is not empty."
        )
    heads = grid.shape[2]
    across = 1 if single else min(heads, 4)
    down = -(-heads // across)
    size = (1.5 + across * min(0.25 * len(columns) + 0.3, 8), 1 + down * min(0.25 * len(rows) + 0.4, 8))
    figure = figures.Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    for head, panel in enumerate(panels[:heads]):
        image = panel.imshow(grid[..., head], cmap="Blues", vmin=0, vmax=grid.max())
        below, beside = (list(map(printable, names)) for names in (columns, rows))
        panel.set_xticks(range(len(below)), below * (head >= heads - across), rotation=90, parse_math=False)
        panel.set_yticks(range(len(beside)), beside * (head % across == 0), parse_math=False)
        panel.set_title(f"head {head}", fontsize=10)
    for panel in panels[heads:]:
        panel.remove()
    figure.colorbar(image, ax=panels[:heads], shrink=0.8)

    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    figure._repr_png_ = png  # So that a notebook shows it without pyplot's global state.
    return figure
