"""The weights of attention, as a grid for each head."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets._core import Ragged
from fnets.plots._figures import grid_for, new_figure
from fnets.plots._names import Names, inches_for
from fnets.runtime import describe


def attention(weights: Ragged, words: Sequence[str], *, keys: Sequence[str] | None = None, sequence: int = 0) -> Any:
    """A Matplotlib figure of one sequence's attention weights: a panel for each head, and a row for each query.

    Args:
        weights: what an attention operator or layer gives with `return_weights=True`.
        words: a name for each of that sequence's queries, such as `tokenizer.tokens(text)`. With a single query for
            each sequence, a name for each key.
        keys: a name for each key, where the keys are not the queries.
        sequence: which sequence of the batch to draw, from 0.
    """
    if not isinstance(weights, Ragged):
        raise TypeError(
            f"plots.attention: 'weights' must be a Ragged, but got {describe(weights)}. Call an attention layer or "
            "operator with return_weights=True, and pass its second result."
        )
    has_one_query = weights.levels == 1
    if has_one_query:
        grid = np.array(weights[sequence][None], np.float32)
        rows: Sequence[str] = [""]
    else:
        grid = np.array(weights[sequence].to_list(), np.float32)
        rows = words
    columns = words if keys is None else keys
    if grid.ndim != 3 or grid.shape[:2] != (len(rows), len(columns)) or not grid.size:
        raise ValueError(
            f"plots.attention: sequence {sequence} has weights of shape {list(grid.shape)}, but the names are for "
            f"{len(rows)} queries and {len(columns)} keys. Give a name for each token of a sequence that is not empty."
        )
    heads = grid.shape[2]
    down, across = grid_for(heads, 1 if has_one_query else 4)
    names = Names([*rows, *columns])
    row_names = [names[word] for word in rows]
    column_names = [names[word] for word in columns]
    width = across * min(0.25 * len(columns) + 0.3, 8)
    height = down * min(0.25 * len(rows) + 0.4, 8)
    figure = new_figure(1.4 + inches_for(row_names) + width, 0.8 + inches_for(column_names) + height)
    figure.supxlabel("keys", fontsize=10)
    if not has_one_query:
        figure.supylabel("queries", fontsize=10)
    for head in range(heads):
        panel = figure.add_subplot(down, across, head + 1)
        image = panel.imshow(grid[..., head], cmap="Blues", vmin=0, vmax=grid.max(), aspect="auto")
        panel.set_xticks(range(len(columns)), column_names, rotation=90, **names.style)
        panel.set_yticks(range(len(rows)), row_names, **names.style)
        panel.tick_params(labelbottom=head >= heads - across, labelleft=head % across == 0)
        panel.set_title(f"head {head}", fontsize=10)
    figure.colorbar(image, ax=figure.axes, shrink=0.8)
    return figure
