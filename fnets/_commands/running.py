"""Running a command, and telling the user's mistakes from faults of fnets."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from fnets._commands.arguments import printable_lines
from fnets.runtime import is_refusal

# Exit statuses.
_FAULT = 1
_MISTAKE = 2
_READER_HAS_GONE = 141
_COLLECTION_THRESHOLDS = (100_000, 20, 100)


def write_utf8() -> None:
    """A terminal has its own encoding. Files and pipes get UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"fnets: warning: {printable_lines(message)}", file=sys.stderr, flush=True)


def print_error(message: str | None) -> None:
    if message is not None:
        print(f"fnets: error: {message}", file=sys.stderr)


def _leave_garbage() -> None:
    """At exit none need be collected, but for IREE's, which would report its objects as leaks."""
    if "iree.runtime" not in sys.modules:
        gc.freeze()


def _collect_garbage_rarely() -> None:
    """Importing JAX and tracing make many small objects, and little garbage."""
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    atexit.register(_leave_garbage)


def run_command(command: Callable[[], None], warn: Callable[..., None] = print_warning) -> tuple[int, str | None]:
    """The exit status, and any message."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = warn
            _collect_garbage_rarely()
            command()
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_HAS_GONE, None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, None
    except SystemExit as stop:
        return int(stop.code or 0), None
    except Exception as error:
        if os.environ.get("FNETS_TRACEBACK"):
            raise
        if isinstance(error, MemoryError):
            return _MISTAKE, f"Out of memory. {printable_lines(error)}".strip()
        if isinstance(error, OSError) or is_refusal(error):
            return _MISTAKE, printable_lines(error)
        print(printable_lines(traceback.format_exc()), file=sys.stderr)
        return _FAULT, "This is a bug in fnets, and no mistake of yours. Please report it with the traceback above."
    return 0, None
