"""Running a command, and telling the user's mistakes from faults of fnets."""

import argparse
import atexit
import dis
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fnets._cli.parser import make_parser, printable_lines

# Exit statuses.
_FAULT = 1
_MISTAKE = 2
_READER_HAS_GONE = 141
_COLLECTION_THRESHOLDS = (100_000, 20, 100)
_RAISE = dis.opmap["RAISE_VARARGS"]
_PACKAGE = Path(__file__).parents[1]


def _is_refusal(error: BaseException) -> bool:
    """Whether a `raise` in fnets made the error. One that an operation or a library raised there was not foreseen."""
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    assert place is not None
    code = place.tb_frame.f_code
    return Path(code.co_filename).is_relative_to(_PACKAGE) and code.co_code[place.tb_lasti] == _RAISE


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    from fnets._cli.process import heal_compilation_cache

    if not heal_compilation_cache(str(message)):
        print(f"fnets: warning: {printable_lines(message)}", file=sys.stderr, flush=True)


def _collect_garbage_rarely() -> None:
    """Importing JAX and tracing make many small objects, and little garbage. At exit, none need be collected."""
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    atexit.register(gc.freeze)


def _run(options: argparse.Namespace) -> tuple[int, str | None]:
    """The exit status, and any message."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _warn
            _collect_garbage_rarely()
            from fnets._cli.commands import run

            run(options)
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
        is_usual = isinstance(error, ValueError | TypeError | ImportError | FloatingPointError)
        if isinstance(error, OSError) or (is_usual and _is_refusal(error)):
            return _MISTAKE, printable_lines(error)
        print(printable_lines(traceback.format_exc()), file=sys.stderr)
        return _FAULT, "This is a bug in fnets, and no mistake of yours. Please report it with the traceback above."
    return 0, None


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    status, message = _run(options)
    if status and getattr(options, "coordinator", None):
        from fnets._cli.cluster import leave

        leave(status, message)
    if message is not None:
        print(f"fnets: error: {message}", file=sys.stderr)
    return status
