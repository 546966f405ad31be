"""Showing progress on standard error: a live bar in a terminal or a notebook, and a line for each epoch anywhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30.0


def describe_epoch(record: dict[str, Any], epochs: int) -> str:
    scores = (
        f"{name.replace('_', ' ')} {record[name]:{style}}"
        for prefix in ("", "valid_")
        for name, style in ((f"{prefix}loss", ".4f"), (f"{prefix}accuracy", ".2%"), (f"{prefix}f1", ".2%"))
        if record.get(name) is not None
    )
    return f"epoch {record['epoch']}/{epochs}: {', '.join(scores)} ({record['seconds']:.1f} s)"


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def say(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def epoch(self, title: str, steps: int | None) -> Iterator[Callable[[int, float], None]]:
        """Gives a function to call with the steps done and the mean loss so far."""
        console = Console(stderr=True)
        live = self._shown and console.is_terminal
        columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        bar = Bar(
            *columns, TimeRemainingColumn(), console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        task, last = bar.add_task("compiling", total=steps), time.monotonic()

        def update(done: int, loss: float) -> None:
            nonlocal last
            if time.monotonic() - last > (_SECONDS_BETWEEN_REDRAWS if live else _SECONDS_BETWEEN_LINES):
                last = time.monotonic()
                if live:
                    bar.update(task, completed=done, description=f"loss {loss:.4f}", refresh=True)
                else:
                    self.say(f"{title}: step {done}{f'/{steps}' if steps else ''}, loss {loss:.4f}")

        with bar if live else contextlib.nullcontext():
            yield update
