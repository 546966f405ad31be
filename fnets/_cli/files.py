"""Reading and writing files, as several commands do."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from fnets.inference import save
from fnets.runtime import as_names, check_writable, show_path

_INPUTS = {"file": "FILE", "valid": "--valid", "test": "--test", "tokenizer": "--tokenizer", "vectors": "--vectors"}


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


def _report(path: str, size: int) -> None:
    if size >= 1e6:
        shown = f"{size / 1e6:.1f} MB"
    else:
        shown = f"{size / 1e3:.0f} kB"
    print(f"Saved {show_path(path)} ({shown}).", file=sys.stderr)


def save_and_report(model: Any, path: str) -> None:
    save(model, path)
    _report(path, os.path.getsize(path))


def report_folder(path: str) -> None:
    _report(path, sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file()))
