"""Making a figure without pyplot's global state."""

import io
import math
from types import ModuleType
from typing import Any

from fnets.runtime import import_extra


def matplotlib_module(name: str) -> ModuleType:
    return import_extra(f"matplotlib.{name}", "plots", "Plotting")


def new_figure(width: float, height: float) -> Any:
    """A figure of so many inches, which a notebook shows by itself."""
    figure = matplotlib_module("figure").Figure(figsize=(width, height), layout="constrained")

    def png() -> bytes:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", bbox_inches="tight")
        return buffer.getvalue()

    figure._repr_png_ = png
    return figure


def grid_for(panels: int, most_across: int) -> tuple[int, int]:
    """The rows and the columns that so many panels fill."""
    across = min(panels, most_across)
    return math.ceil(panels / across), across


def show_percentages(axis: Any) -> None:
    axis.set_major_formatter(matplotlib_module("ticker").PercentFormatter(xmax=1))
