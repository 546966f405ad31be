"""Reading and writing files, as several commands do."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from fnets._examples import Columns
from fnets.inference import save
from fnets.runtime import as_names, check_writable, show_all, show_path

_READING: tuple[str, ...] = ("text", "label", "sentence", "encoding", "format", "separator", "quoting", "header")
_READING += ("label_separator", "label_names", "merge_labels")
_READING += ("series", "sheet", "decimal", "day_first", "offsets", "overlaps")
_INPUTS = {"file": "FILE", "valid": "--valid", "test": "--test", "tokenizer": "--tokenizer", "vectors": "--vectors"}


def reading_options(options: Namespace, trained: Columns, task: str | None = None) -> dict[str, Any]:
    """Several --label need a task or a model that can take them."""
    reading = {name: value for name, value in vars(options).items() if name in _READING}
    labels = reading.get("label")
    if labels and not (task or trained.task or isinstance(trained.label, tuple)):
        if len(labels) > 1:
            raise ValueError(
                f"--label names {show_all(labels)}, but the task takes one column. Give one, or add --task multilabel "
                "or --task regress."
            )
        reading["label"] = labels[0]
    return reading


def check_output(options: Namespace) -> None:
    """Refuse, before any work, an output that cannot be written or is an input. A model may replace its source."""
    if not getattr(options, "process_id", None):  # Of several processes, only the first writes.
        check_writable(options.output)
    for name, flag in _INPUTS.items():
        files = as_names(getattr(options, name, None) or ())
        if any(Path(file).resolve() == Path(options.output).resolve() for file in files):
            raise ValueError(
                f"The output {show_path(options.output)} is also given as {flag}, and would replace it. Choose another."
            )


def save_and_report(model: Any, path: str) -> None:
    save(model, path)
    size = os.path.getsize(path)
    if size >= 1e6:
        shown = f"{size / 1e6:.1f} MB"
    else:
        shown = f"{size / 1e3:.0f} kB"
    print(f"Saved {show_path(path)} ({shown}).", file=sys.stderr)
