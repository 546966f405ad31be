"""Showing a run's progress: lines on standard error, a live bar in a terminal, and a bar and curves in a notebook."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from markupsafe import Markup

from fnets._views.charts import curves
from fnets._views.html import tag
from fnets._views.text import format_scores

Draw = Callable[[int, str], None]


class Progress:
    """Shows nothing."""

    _seconds_between_draws = 0.2

    def say(self, line: str) -> None:
        pass

    def finished(self, history: list[dict[str, Any]], epochs: int, best: int) -> None:
        record = history[-1]
        self.say(f"epoch {record['epoch']}/{epochs}: {format_scores(record)} ({record['seconds']:.1f} s)")

    @contextlib.contextmanager
    def _bar(self, title: str, steps: int | None) -> Iterator[Draw]:
        of_all = f"/{steps}" if steps else ""
        yield lambda done, loss: self.say(f"{title}: step {done}{of_all}, {loss}")

    @contextlib.contextmanager
    def epoch(self, title: str, steps: int | None) -> Iterator[Callable[[int, float], None]]:
        """Gives a function to call with the steps done and the mean loss so far."""
        last = time.monotonic()

        def update(done: int, loss: float) -> None:
            nonlocal last
            if time.monotonic() - last > self._seconds_between_draws:
                last = time.monotonic()
                draw(done, f"loss {loss:.4f}")

        with self._bar(title, steps) as draw:
            yield update


class _Log(Progress):
    _seconds_between_draws = 30.0

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class _Terminal(_Log):
    _seconds_between_draws = 0.2

    @contextlib.contextmanager
    def _bar(self, title: str, steps: int | None) -> Iterator[Draw]:
        from rich import progress as bars
        from rich.console import Console

        columns = (title, bars.BarColumn(), bars.MofNCompleteColumn(), "{task.description}", bars.TimeRemainingColumn())
        options: dict[str, Any] = {"auto_refresh": False, "transient": True, "redirect_stdout": False}
        with bars.Progress(*columns, console=Console(stderr=True), **options) as bar:
            task = bar.add_task("compiling", total=steps)
            yield lambda done, loss: bar.update(task, completed=done, description=loss, refresh=True)


class _Notebook(Progress):
    """One output, redrawn in place: the curves so far, the latest lines, and the bar."""

    def __init__(self) -> None:
        self._curves = Markup()
        self._lines = [""]
        self._handle = None

    def _show(self, *bar: Any) -> None:
        from IPython.display import display

        page = tag("div", self._curves, *(tag("div", line) for line in self._lines), tag("div", *bar))
        bundle = {"text/html": str(page), "text/plain": "\n".join(self._lines)}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def say(self, line: str) -> None:
        self._lines.append(line)
        self._show()

    def finished(self, history: list[dict[str, Any]], epochs: int, best: int) -> None:
        self._curves = curves(history, best)
        self._lines = [line for line in self._lines if line and not line.startswith("epoch ")]
        super().finished(history, epochs, best)

    @contextlib.contextmanager
    def _bar(self, title: str, steps: int | None) -> Iterator[Draw]:
        def draw(done: int, loss: str) -> None:
            extent = {"value": done, "max": steps} if steps else {}
            self._show(f"{title} ", tag("progress", **extent), f" step {done}, {loss}")

        self._show(f"{title} ", tag("progress"))
        yield draw


def choose_progress(shown: bool) -> Progress:
    if not shown:
        return Progress()
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _Notebook()
    if sys.stderr.isatty():
        return _Terminal()
    return _Log()
