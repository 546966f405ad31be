"""How a Ragged shows itself, as text and in a notebook."""

from typing import Any

import jax
import numpy as np

from fnets._inputs import is_array
from fnets._markup import BLUE, block, shade, table, tag
from fnets._shapes import is_traced

_SHOWN = 10


def _summary(x: Any) -> str:
    return f"{len(x):,} sequences, {int(x.offsets[-1][-1]):,} tokens of {x.dtype}{list(x.row_shape) or ''}"


def as_text(x: Any) -> str:
    leaves = jax.tree.leaves(x)
    if not all(map(is_array, leaves)) or len(leaves) <= x.levels:  # JAX puts other things in a pytree too.
        return f"Ragged({x._store!r}, {x.offsets!r})"
    if is_traced(x):
        return f"Ragged(traced, {x.offsets[0].shape[0] - 1} sequences of {x.dtype}{list(x.row_shape) or ''})"
    if not x.row_shape and max(int(x.offsets[-1][-1]), len(x)) <= 24:
        return f"Ragged({x.to_list()}, {x.dtype})"
    lengths = np.array2string(np.asarray(x.lengths), separator=", ", threshold=12, formatter={"int": str})
    return f"Ragged({_summary(x)}, lengths {lengths})"


def as_html(x: Any) -> str:
    values, offsets = np.asarray(x.values), [np.asarray(level) for level in x.offsets]
    box = "display:inline-block;margin:1px 2px;padding:0 4px;border-radius:3px;"

    def token(row: np.ndarray) -> str:
        numbers = [f"{n:.3g}" if isinstance(n, float) else str(n) for n in row.ravel()[:3].tolist()]
        return ", ".join(numbers + ["…"] * (row.size > 3))

    def entries(level: int, number: int) -> list[Any]:
        start, end = offsets[level][number : number + 2].tolist()
        shown = range(start, min(end, start + (3 if x.row_shape else _SHOWN)))
        if level + 1 < len(offsets):
            parts = [tag("span", *entries(level + 1, n), style=box + "border:1px solid #8888") for n in shown]
        else:
            parts = [tag("span", token(values[n]), style=box + shade(BLUE, 0.35)) for n in shown]
        return [*parts, f" … {end - shown.stop:,} more" * (end > shown.stop)] if parts else [tag("i", "empty")]

    rows = [[n, x.lengths[n], tag("span", *entries(0, n))] for n in range(min(len(x), _SHOWN))]
    rest = [["…", "", f"{len(x) - _SHOWN:,} more"]] * (len(x) > _SHOWN)
    return block(f"Ragged: {_summary(x)}", table(["", "length", "entries"], rows + rest, left=(2,)))
